"""A node as a line of the verbose log of oneDNN 3.6 and later.

The few things about a node that oneDNN has no field for go into the auxiliary one, as `key:value`, so
`cpudispatch.logs` can rebuild the same node.
"""

import math
from functools import lru_cache

import numpy as np

from .activation import Activation, clip_bounds
from .node import Node

# NumPy's names and oneDNN's. A type that oneDNN lacks keeps NumPy's name.
TYPE_NAMES = {
    "float64": "f64",
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "int32": "s32",
    "int8": "s8",
    "uint8": "u8",
}
# The activations that are one fixed post-op. The others have constants.
POST_OPS = {
    "relu": "eltwise_relu",
    "sigmoid": "eltwise_logistic",
    "tanh": "eltwise_tanh",
    "silu": "eltwise_swish:1",
    "gelu": "eltwise_gelu_erf",
    "hardswish": "eltwise_hardswish:0.166667:0.5",
}
# The precisions, as oneDNN calls its permissions to round.
FPMATH = {"high": "attr-fpmath:tf32", "medium": "attr-fpmath:bf16"}
CHANGING_WEIGHTS = "constant_weights:0"
STRICT = "strict:1"
PADDING_MODE = "padding_mode:"
WEIGHT_BLOCKS = "weight_blocks:"

PREFIX = "onednn_verbose,v1,"
TEMPLATE = (
    "operation,engine,primitive,implementation,prop_kind,memory_descriptors,attributes,auxiliary,"
    "problem_desc,exec_time"
)


@lru_cache(maxsize=1024)
def describe(node: Node, impl_name: str, arithmetic: str) -> str:
    """All of an execution's line but its time."""
    fields = (
        "primitive,exec,cpu",
        node.log_kind,
        impl_name,
        node.log_propagation,
        _tensors(node),
        _attributes(node),
        _auxiliary(node, impl_name, arithmetic),
        node.descriptor,
    )
    return PREFIX + ",".join(fields)


def _tensors(node: Node) -> str:
    source, weights, result = node.log_layouts
    # The property `a` says that the library chose the layout, as it does for weights packed ahead.
    tensors = (
        _tensor("src", node.dtype, "", source),
        _tensor("wei", node.weight_dtype, "a" if node.constant_weights else "", weights),
        _tensor("dst", node.output_dtype, "", result),
    )
    return " ".join(tensors)


def _tensor(name: str, dtype: np.dtype, properties: str, layout: str) -> str:
    return f"{name}:{TYPE_NAMES.get(dtype.name, dtype.name)}:{properties}:blocked:{layout}::f0"


def _attributes(node: Node) -> str:
    post_ops = ["sum"] if node.residual else []
    if node.activation is not None:
        post_ops.append(_post_op(node.activation))
    attributes = FPMATH.get(node.precision), f"attr-post-ops:{'+'.join(post_ops)}" if post_ops else None
    return " ".join(filter(None, attributes))


def _post_op(activation: Activation) -> str:
    if isinstance(activation, tuple) and activation[0] == "leaky_relu":
        return f"eltwise_relu:{activation[1]!r}"
    if isinstance(activation, str) and activation in POST_OPS:
        return POST_OPS[activation]
    low, high = clip_bounds(activation) or (-math.inf, math.inf)
    return f"eltwise_clip:{low!r}:{high!r}"


def _auxiliary(node: Node, impl_name: str, arithmetic: str) -> str:
    items = node.log_notes(impl_name)
    if node.has_weights and not node.constant_weights:
        items.append(CHANGING_WEIGHTS)
    if node.strict:
        items.append(STRICT)
    if node.padding_mode != "zeros":
        items.append(PADDING_MODE + node.padding_mode)
    if node.blocks:
        items.append(f"{WEIGHT_BLOCKS}{node.blocks}")
    if node.may_round or node.blocks:
        items.append(f"arithmetic:{arithmetic}")
    return " ".join(items)
