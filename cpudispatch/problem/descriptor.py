"""Nodes as text: oneDNN's problem descriptors, and a lossless key built on them.

    mb1_ic64oc64_ih56oh56kh3ph1    a convolution; "deconv:" in front makes it a transposed one
    mb8ic512oc100                  a fully connected layer (oneDNN's inner product)
    128x768:768x3072               a matrix product

A descriptor gives sizes only. A key adds the types, the layout and whatever is fused.
"""

from typing import Any

from ..base.precision import HIGHEST
from ..errors import ArgumentError, ArgumentTypeError
from .conv_transpose import MARK
from .node import KINDS, Node
from .notation import EXAMPLES

MAX_LENGTH = 1000  # characters in a descriptor or a key

_SWITCHES = (
    "channels_last",
    "transpose_a",
    "transpose_b",
    "constant_weights",
    "residual",
    "strict",
    "symmetric",
)


def parse_problem(text: str, *, transposed: bool = False, **options: Any) -> Node:
    """Return the node for a descriptor, as the logs print it or as benchdnn lets people shorten it.

    `transposed` reads a convolution as oneDNN's deconvolution. `options` are keywords of the nodes. The
    caller need not know the kind of problem: `weight_dtype` and `constant_weights` also serve a matrix
    product, and a keyword that only other kinds have is ignored.
    """
    body = _checked_text(text)
    if transposed:
        body = MARK + body.removeprefix(MARK)
    try:
        for kind in KINDS.values():
            if node := kind.parse(body, options):
                return node
        raise ArgumentError(EXAMPLES)
    except ArgumentError as error:
        raise ArgumentError(f"bad problem {text!r}: {error}") from None


def _checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"a problem must be a str, got {text!r}")
    if len(text) > MAX_LENGTH:
        raise ArgumentError(f"a problem has at most {MAX_LENGTH} characters, got {len(text)}")
    return text.strip()


def node_key(node: Node) -> str:
    """One line that equal nodes share and that no other node has. Tuning files depend on its form.

    >>> from cpudispatch import GemmNode
    >>> node_key(GemmNode(8, 32, 16, is_rhs_constant=True, activation=("leaky_relu", 0.1)))
    'matmul 8x16:16x32 float32 constant_weights leaky_relu:0.1'
    """
    types = node.dtype.name if node.dtype == node.weight_dtype else f"{node.dtype}:{node.weight_dtype}"
    if node.is_requantized:
        types = f"{node.dtype}:{node.weight_dtype}:{node.output_dtype}"
    words = [node.kind, node.key_sizes, types, *(name for name in _SWITCHES if getattr(node, name, False))]
    if node.padding_mode != "zeros":
        words.append(f"padding_mode:{node.padding_mode}")
    if node.blocks:
        words.append(f"weight_blocks:{node.blocks}")
    if node.precision != HIGHEST:
        words.append(f"precision:{node.precision}")
    if node.zeros is not None:
        words.append(f"zeros:{node.zeros}")
    if node.activation is not None:
        words.append(
            node.activation if isinstance(node.activation, str) else ":".join(map(str, node.activation))
        )
    return " ".join(words)


def parse_key(key: str) -> Node:
    """The inverse of `node_key`."""
    words = _checked_text(key).split()
    try:
        kind, sizes, types, *rest = words
        options: dict[str, Any] = {"constant_weights": False, "precision": HIGHEST}
        options |= zip(("dtype", "weight_dtype", "output_dtype"), types.split(":"), strict=False)
        for word in rest:
            name, *constants = word.split(":")
            if name in ("padding_mode", "precision", "weight_blocks"):
                options[name] = "".join(constants)
            elif name == "zeros":
                options[name] = float("".join(constants))
            else:
                options |= (
                    {name: True} if name in _SWITCHES else {"activation": (name, *map(float, constants))}
                )
        if kind not in KINDS:
            raise ArgumentError(f"it must start with one of {', '.join(KINDS)}")
        if not (node := KINDS[kind].parse_key_sizes(sizes, options)):
            raise ArgumentError(f"{sizes!r} are no sizes of a {kind}")
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"bad node key {key!r}: {error}") from None
    if node_key(node) != " ".join(words):
        raise ArgumentError(f"bad node key {key!r}: the nearest valid one is {node_key(node)!r}")
    return node
