"""From the text of a logged call to our terms: its flags, its node, and a name that all releases share."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, NamedTuple

from ..errors import Error
from ..impl_type import ImplDescType, parse_impl_name
from ..problem import (
    KINDS,
    ConvBackward,
    ConvBackwardDataNode,
    ConvBackwardWeightsNode,
    Convolution,
    GemmNode,
    Node,
    log_line,
)
from ..problem.activation import Activation, as_activation
from ..problem.convolution import TWO_AXES
from ..problem.descriptor import parse_problem
from .events import REMEMBERED_CALLS, Execution

_GRADIENTS = {kind.log_propagation: kind for kind in (ConvBackwardDataNode, ConvBackwardWeightsNode)}
_NODE_TYPES = {kind.log_kind: kind for kind in KINDS.values() if not issubclass(kind, ConvBackward)}
_NODE_TYPES["gemm_api"] = GemmNode
_DTYPES = {theirs: ours for ours, theirs in log_line.TYPE_NAMES.items()} | {"s16": "int16"}
_ACTIVATIONS = {post_op: name for name, post_op in log_line.POST_OPS.items()} | {
    "eltwise_hardswish": "hardswish"
}
_CHANNELS_LAST = ("acb", "acdb", "acdeb", "nwc", "nhwc", "ndhwc")
# How PyTorch and the older releases make a 1-D convolution 2-D. Some print a meaningless dilation.
_UNIT_HEIGHT = re.compile(r"(oc\d+)_ih1oh1kh1sh1dh\d+ph0(?=_iw)")
# The names of a tensor in release 0.x.
_OLD_NAMES = {"src": ("fsrc", "in"), "wei": ("fwei",), "dst": ("fdst", "out")}


class MemoryDescriptor(NamedTuple):
    """A memory descriptor, in oneDNN's words. What a log does not say is empty."""

    dtype: str = ""
    layout: str = ""
    library_chose_layout: bool = False


def tensor_of(call: Execution, name: str) -> MemoryDescriptor:
    """The tensor called "src", "wei" or "dst", however the release spells it."""
    for text in call.tensors.split():
        if match := re.match(rf"{name}[_:](\w+):(\w*):\w*:(\w*)", text):
            return MemoryDescriptor(match[1], match[3], "a" in match[2])
        label, _, description = text.partition(":")
        if label in _OLD_NAMES[name]:
            typed = re.fullmatch(r"(b?[fsu]\d+)_(.*)", description)
            return MemoryDescriptor(typed[1], typed[2]) if typed else MemoryDescriptor("", description)
    return MemoryDescriptor()


_flags_of = lru_cache(maxsize=REMEMBERED_CALLS)(parse_impl_name)


def impl_type_of(call: Execution) -> ImplDescType:
    # GPU kernels use the same words, as in `ocl:ref:any`, but the flags describe CPU code.
    return _flags_of(call.impl_name) if call.on_cpu else ImplDescType.unknown


def has_shapes(call: Execution) -> bool:
    """Whether this is a kind of primitive that a node describes."""
    return call.kind in _NODE_TYPES


def node_of(call: Execution, *, backward: bool = False) -> Node | None:
    """The node of a convolution or product on the CPU, or None. A gradient has one only with `backward`."""
    if not has_shapes(call) or (call.is_backward and not backward) or not call.on_cpu:
        return None
    try:
        return rebuild(call)
    except Error:
        return None


def rebuild(call: Execution, **overrides: Any) -> Node:
    """The node of a call that `has_shapes`. Raises one of our errors if no node can express it."""
    source, weights, result = (tensor_of(call, name) for name in ("src", "wei", "dst"))
    dtype, weight_dtype = _untyped_operands(call)
    fused = fusion_of(call)
    auxiliary = call.auxiliary.split()
    options: dict[str, Any] = {
        "dtype": _numpy_name(source.dtype) or dtype,
        "weight_dtype": _numpy_name(weights.dtype) or weight_dtype,
        "activation": fused.activation,
        "residual": fused.residual,
        "precision": call.precision,
    }
    if {source.dtype, weights.dtype, result.dtype} <= {"u8", "s8"}:
        options["output_dtype"] = _numpy_name(result.dtype)
    if blocks := re.search(rf"{log_line.WEIGHT_BLOCKS}(\w+)", call.auxiliary):
        options["weight_blocks"] = blocks[1]
    if mode := re.search(rf"{log_line.PADDING_MODE}(\w+)", call.auxiliary):
        options["padding_mode"] = mode[1]
    if _NODE_TYPES[call.kind] is GemmNode:
        options |= {"transpose_a": _is_transposed(source), "transpose_b": _is_transposed(weights)}
        # A blocked layout, which has digits, can only have been packed ahead.
        if weights.library_chose_layout or re.search(r"\d", weights.layout):
            options["constant_weights"] = True
    else:
        # A layout that the library chose says nothing about the one that the program uses.
        options["channels_last"] = source.layout in _CHANNELS_LAST and not source.library_chose_layout
        options["constant_weights"] = log_line.CHANGING_WEIGHTS not in auxiliary
        options["strict"] = log_line.STRICT in auxiliary
    node = _parse(call, **(options | overrides))
    if not call.is_backward:
        return node
    if not isinstance(node, Convolution) or call.propagation not in _GRADIENTS:
        raise Error(f"cpudispatch has no {call.propagation} pass for {call.kind}")
    return _GRADIENTS[call.propagation](node.with_options(constant_weights=False))  # as in training


def _parse(call: Execution, **options: Any) -> Node:
    problem = call.problem
    if TWO_AXES not in call.auxiliary:
        problem = _UNIT_HEIGHT.sub(r"\1", problem)
    node = parse_problem(problem, transposed=call.kind == "deconvolution", **options)
    if not isinstance(node, _NODE_TYPES[call.kind]):
        raise Error(f"{call.problem!r} is no problem of a {call.kind}")
    return node


def _numpy_name(dtype: str) -> str:
    if dtype in _DTYPES:
        return _DTYPES[dtype]
    # We log NumPy's name where oneDNN has none. oneDNN's other names must not get through: its `u4` is
    # four bits, and NumPy's is four bytes.
    if dtype and not re.fullmatch(r"bool|(?:u?int|float|complex)\d+", dtype):
        raise Error(f"cpudispatch has no type like {dtype}")
    return dtype


def _untyped_operands(call: Execution) -> tuple[str, str]:
    """Release 0.x prints no types here, but names its low-precision kernels for them."""
    if re.search(r"int8|[su]8s32", call.impl_name):
        return "int8" if "s8s8" in call.impl_name else "uint8", "int8"
    return ("bfloat16", "bfloat16") if "bf16" in call.impl_name else ("float32", "float32")


def _is_transposed(matrix: MemoryDescriptor) -> bool:
    """Whether a plain layout stores the last axis outside the one before it."""
    if not re.fullmatch(r"[a-z]{2,}", matrix.layout):
        return False
    *_, rows, columns = sorted(matrix.layout)
    return matrix.layout.index(columns) < matrix.layout.index(rows)


class Fusion(NamedTuple):
    """The leading post-ops that a node can express, and those that are left."""

    residual: bool
    activation: Activation
    left_out: tuple[str, ...]


def fusion_of(call: Execution) -> Fusion:
    post_ops = call.post_ops
    residual = post_ops[:1] in (("sum",), ("sum:1",)) and call.kind != "inner_product"
    post_ops = post_ops[residual:]
    activation = _activation(post_ops[0]) if post_ops else None
    return Fusion(residual, activation, post_ops[activation is not None :])


def _activation(post_op: str) -> Activation:
    if post_op in _ACTIVATIONS:
        return _ACTIVATIONS[post_op]
    name, *constants = post_op.removeprefix("eltwise_").split(":")
    try:
        match name, [float(constant) for constant in constants]:
            case "relu", [slope]:
                return as_activation(("leaky_relu", slope))
            case "bounded_relu", [high]:
                return as_activation(("clip", 0, high))
            case "clip" | "clip_v2", [low, high]:
                return as_activation(("clip", low, high))
    except ValueError:
        pass  # Constants that are garbled make it one more post-op that we cannot express.
    return None


@lru_cache(maxsize=REMEMBERED_CALLS)
def _sizes_of(call: Execution) -> Node | None:
    """A node with the sizes of a call, whatever its direction and types."""
    try:
        return _parse(call) if has_shapes(call) else None
    except Error:
        return None


def flops_of(call: Execution) -> int | None:
    """The arithmetic in one call. Each backward pass has as much as the forward one."""
    node = _sizes_of(call)
    return node.flops if node else None


def problem_name(call: Execution) -> str:
    """The problem as today's oneDNN prints it, with its direction if backward; or OpenVINO's layer."""
    if not call.problem:
        return call.layer
    if node := _sizes_of(call):
        name = node.descriptor
    elif re.fullmatch(r"mb\d+ic\d+(?:i[dhw]\d+)*", call.problem):
        name = "x".join(re.findall(r"\d+", call.problem))
    else:
        # Pooling gained a dilation in release 2.0.
        name = re.sub(r"d[dhw]0(?=p)", "", call.problem)
    return f"{name} {call.propagation}" if call.is_backward else name
