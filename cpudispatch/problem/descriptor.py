"""Nodes as text: oneDNN's problem descriptors, and a lossless key built on them.

    mb1_ic64oc64_ih56oh56kh3ph1    a convolution; "deconv:" in front makes it a transposed one
    mb8ic512oc100                  a fully connected layer (oneDNN's inner product)
    128x768:768x3072               a matrix product

A descriptor gives sizes only. A key adds the types, the layout and whatever is fused.
"""

import re
from math import prod
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError
from .nodes import ConvNode, ConvTransposeNode, FullyConnectedNode, GemmNode, Node

MAX_LENGTH = 1000  # characters in a descriptor or a key

_AXES = "dhw"
# Input, output, kernel, stride, dilation (counted from 0) and leading padding.
_AXIS_LETTERS = "ioksdp"
_KEYS = {"mb", "g", "ic", "oc"} | {letter + axis for letter in _AXIS_LETTERS for axis in _AXES}
_PAIR = re.compile(r"([a-z]+)(-?[0-9]+)")
_PAIRS = re.compile(r"(?:_*[a-z]+-?[0-9]+)+_*")
_SHAPE = r"[0-9]+(?:x[0-9]+)*"
_MATMUL = re.compile(rf"({_SHAPE}):({_SHAPE})(?::({_SHAPE}))?(?:_*n.*)?")
_OLD_MATMUL = re.compile(r"(?:m?b([0-9]+))?_*m([0-9]+)_*n([0-9]+)_*k([0-9]+)(?:_*n.*)?")
_EXAMPLES = "expected one like mb1_ic64oc64_ih56oh56kh3ph1, mb8ic512oc100 or 128x768:768x3072"


def parse_problem(text: str, *, transposed: bool = False, **options: Any) -> Node:
    """Return the node for a descriptor, as the logs print it or as benchdnn lets people shorten it.

    `transposed` reads a convolution as oneDNN's deconvolution. `options` are keywords of the nodes. The
    caller need not know the kind of problem: `weight_dtype` and `constant_weights` also serve a matrix
    product, and a keyword that only other kinds have is ignored.
    """
    body = _checked_text(text)
    try:
        if match := _MATMUL.fullmatch(body):
            return _matmul(*(_shape(part) for part in match.groups() if part), options=options)
        if match := _OLD_MATMUL.fullmatch(body):
            *batch, m, n, k = (int(size) for size in match.groups() if size)
            return _matmul((*batch, m, k), (*batch, k, n), options=options)
        transposed = transposed or body.startswith("deconv:")
        sizes = _read_pairs(body.removeprefix("deconv:"))
        if transposed or sizes.keys() - {"mb", "ic", "oc", "id", "ih", "iw"}:
            return _convolution(sizes, transposed, options)
        return _inner_product(sizes, options)
    except ArgumentError as error:
        raise ArgumentError(f"bad problem {text!r}: {error}") from None


def format_problem(node: Node) -> str:
    """Return a node's descriptor as oneDNN prints it today. A transposed convolution is not marked."""
    if isinstance(node, GemmNode):
        right_batch = (1,) * len(node.batch) if node.is_rhs_constant else node.batch
        return f"{_join((*node.batch, node.m, node.k))}:{_join((*right_batch, node.k, node.n))}"
    if isinstance(node, FullyConnectedNode):
        channels, *size = node.input_shape[1:]
        if node.channels_last:
            *size, channels = node.input_shape[1:]
        if len(size) > len(_AXES):
            channels, size = node.in_features, []
        spatial = "".join(f"i{axis}{extent}" for axis, extent in zip(_AXES[-len(size) :], size, strict=False))
        return f"mb{node.batch}ic{channels}{spatial}oc{node.out_features}"

    groups = f"g{node.groups}" if node.groups > 1 else ""
    parts = [f"{groups}mb{node.batch}", f"ic{node.in_channels}oc{node.out_channels}"]
    for index, axis in enumerate(_AXES[-node.rank :]):
        taps = node.kernel_size[index]
        values = (
            node.input_size[index],
            node.output_size[index],
            taps,
            node.stride[index],
            node.dilation[index] - 1 if taps > 1 else 0,
            node.padding[index][0],
        )
        parts.append("".join(f"{key}{axis}{value}" for key, value in zip(_AXIS_LETTERS, values, strict=True)))
    return "_".join(parts)


def _checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"a problem must be a str, got {text!r}")
    if len(text) > MAX_LENGTH:
        raise ArgumentError(f"a problem has at most {MAX_LENGTH} characters, got {len(text)}")
    return text.strip()


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def _join(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """The options for a kind of node that is no matrix product and also lacks `names`."""
    lacking = ("transpose_a", "transpose_b", "is_rhs_constant", "rhs_dtype", *names)
    return {name: value for name, value in options.items() if name not in lacking}


def _matmul(*shapes: tuple[int, ...], options: dict[str, Any]) -> GemmNode:
    left, right, *result = shapes
    if len(left) < 2 or len(left) != len(right):
        raise ArgumentError("both sides need the same number of axes, and at least two")
    if left[-1] != right[-2]:
        raise ArgumentError(f"the left side has {left[-1]} columns, but the right side has {right[-2]} rows")
    batch = []
    for a, b in zip(left[:-2], right[:-2], strict=True):
        if a != b and 1 not in (a, b):
            raise ArgumentError(f"the batch sizes {a} and {b} do not broadcast")
        batch.append(b if a == 1 else a)

    renamed = {"weight_dtype": "rhs_dtype", "constant_weights": "is_rhs_constant"}
    options = {renamed.get(k, k): v for k, v in options.items() if k not in ("channels_last", "strict")}
    # A constant right side is one matrix for the whole batch, and a node shares a matrix in no other way.
    shared = prod(right[:-2]) == 1
    constant = options.pop("is_rhs_constant", prod(batch) != 1) and shared
    node = GemmNode(left[-2], right[-1], left[-1], batch=batch, is_rhs_constant=constant, **options)
    if result and result[0] != node.output_shape:
        raise ArgumentError(f"the result is {_join(node.output_shape)}, not {_join(result[0])}")
    return node


def _read_pairs(text: str) -> dict[str, int]:
    text = text.partition("n")[0]  # no key has this letter, which starts the problem's name
    if not _PAIRS.fullmatch(text):
        raise ArgumentError(_EXAMPLES)
    sizes: dict[str, int] = {}
    for key, value in _PAIR.findall(text):
        if key not in _KEYS:
            raise ArgumentError(f"{key!r} is no key of a descriptor; {_EXAMPLES}")
        if key in sizes:
            raise ArgumentError(f"{key} is given twice")
        lowest = 1 if key[0] in "gks" else 0
        if int(value) < lowest:
            raise ArgumentError(f"{key} must be at least {lowest}, got {value}")
        sizes[key] = int(value)
    if "ic" not in sizes or "oc" not in sizes:
        raise ArgumentError("it needs both ic and oc")
    return {"mb": 2} | sizes  # benchdnn's default


def _read_axes(sizes: dict[str, int], required: str) -> list[dict[str, int]]:
    """The values of each spatial axis by letter. An axis that is left out copies the one before it."""
    axes: list[dict[str, int]] = []
    for axis in _AXES:
        given = {letter: sizes[letter + axis] for letter in _AXIS_LETTERS if letter + axis in sizes}
        if given and (missing := [letter + axis for letter in required if letter not in given]):
            raise ArgumentError(f"it needs {' and '.join(missing)}")
        if given or axes:
            axes.append(given or axes[-1])
    return axes


def _input_shape(sizes: dict[str, int], axes: list[dict[str, int]], options: dict[str, Any]) -> list[int]:
    size = [axis["i"] for axis in axes]
    if options.get("channels_last"):
        return [sizes["mb"], *size, sizes["ic"]]
    return [sizes["mb"], sizes["ic"], *size]


def _inner_product(sizes: dict[str, int], options: dict[str, Any]) -> FullyConnectedNode:
    shape = _input_shape(sizes, _read_axes(sizes, "i"), options)
    weight_shape = (sizes["oc"], prod(shape[1:]))
    return FullyConnectedNode(shape, weight_shape, **_without(options, "strict", "residual"))


def _convolution(sizes: dict[str, int], transposed: bool, options: dict[str, Any]) -> Node:
    axes = _read_axes(sizes, "ik")
    if not axes:
        raise ArgumentError("a convolution needs a spatial axis, such as ih56kh3")
    groups, inputs, outputs = sizes.get("g", 1), sizes["ic"], sizes["oc"]
    if inputs % groups or outputs % groups:
        raise ArgumentError(f"g{groups} must divide both ic{inputs} and oc{outputs}")
    shape = _input_shape(sizes, axes, options)
    kernel = [axis["k"] for axis in axes]
    stride = [axis.get("s", 1) for axis in axes]
    options = _without(options)

    node: ConvNode | ConvTransposeNode
    if transposed:
        padding, dilation, extra = zip(*map(_transposed_axis, axes), strict=True)
        weight_shape = (inputs, outputs // groups, *kernel)
        node = ConvTransposeNode(
            shape, weight_shape, stride, padding, dilation, groups, output_padding=extra, **options
        )
    else:
        padding, dilation = zip(*map(_forward_axis, axes), strict=True)
        node = ConvNode(
            shape, (outputs, inputs // groups, *kernel), stride, padding, dilation, groups, **options
        )
    for axis, length in zip(axes, node.output_size, strict=True):
        if axis.get("o", length) != length:
            raise ArgumentError(f"an output of {axis['o']} is too small for its input, which gives {length}")
    return node


def _forward_axis(axis: dict[str, int]) -> tuple[tuple[int, int], int]:
    """Padding and dilation. End padding is implied; of those that fit, we prefer the symmetric one."""
    stride, dilation = axis.get("s", 1), axis.get("d", 0) + 1
    if "o" not in axis:
        return (axis.get("p", 0),) * 2, dilation
    total = (axis["o"] - 1) * stride + (axis["k"] - 1) * dilation + 1 - axis["i"]
    before = axis.get("p", max(total // 2, 0))
    least = total - before
    return (before, before if least <= before < least + stride else max(least, 0)), dilation


def _transposed_axis(axis: dict[str, int]) -> tuple[tuple[int, int], int, int]:
    """Padding, dilation and output padding, which a descriptor shows only as less end padding."""
    stride, dilation = axis.get("s", 1), axis.get("d", 0) + 1
    if "o" not in axis:
        return (axis.get("p", 0),) * 2, dilation, 0
    total = (axis["i"] - 1) * stride + (axis["k"] - 1) * dilation + 1 - axis["o"]
    before = axis.get("p", max(total // 2, 0))
    net = total - before
    after = before if net <= before < net + stride else max(net, 0)
    if axis["k"] == 1:
        dilation = after - net + 1  # it moves no tap, but must exceed the output padding
    return (before, after), dilation, after - net


_KINDS = {ConvNode: "conv", ConvTransposeNode: "deconv", GemmNode: "matmul", FullyConnectedNode: "fc"}
_SWITCHES = ("channels_last", "transpose_a", "transpose_b", "constant_weights", "residual", "strict")


def node_key(node: Node) -> str:
    """One line that equal nodes share and that no other node has. Tuning files depend on its form.

    >>> node_key(GemmNode(8, 32, 16, is_rhs_constant=True, activation=("leaky_relu", 0.1)))
    'matmul 8x16:16x32 float32 constant_weights leaky_relu:0.1'
    """
    if isinstance(node, FullyConnectedNode):
        sizes = f"{_join(node.input_shape)}:{_join(node.weight_shape)}"
    else:
        sizes = format_problem(node)
    types = node.dtype.name if node.dtype == node.weight_dtype else f"{node.dtype}:{node.weight_dtype}"
    words = [_KINDS[type(node)], sizes, types, *(name for name in _SWITCHES if getattr(node, name, False))]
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
        dtype, _, weight_dtype = types.partition(":")
        options: dict[str, Any] = {
            "dtype": dtype,
            "weight_dtype": weight_dtype or None,
            "constant_weights": False,
        }
        for word in rest:
            name, *constants = word.split(":")
            options |= {name: True} if name in _SWITCHES else {"activation": (name, *map(float, constants))}
        if kind == "fc":
            node: Node = FullyConnectedNode(*map(_shape, sizes.split(":")), **options)
        else:
            node = parse_problem(sizes, transposed=kind == "deconv", **options)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"bad node key {key!r}: {error}") from None
    if node_key(node) != " ".join(words):
        raise ArgumentError(f"bad node key {key!r}: the nearest valid one is {node_key(node)!r}")
    return node
