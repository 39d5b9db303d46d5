"""Operators that move or relabel elements and compute nothing. They take any type."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ...base.symbols import is_late, larger, smaller, surely_equal
from ...graph import tables
from ...graph.builder import INT64, GraphBuilder, Span
from ...graph.limits import check_table_rows
from ...graph.tensors import Shape, Tensor, is_zero, literal
from .registry import STORABLE, Call, Declined, normal_axes, operator, same_type


@operator("Identity", types=None, is_free=True)
def identity(g: GraphBuilder, call: Call) -> Tensor:
    return call.x


@operator("Dropout", settings=(2,))
def dropout(g: GraphBuilder, call: Call) -> list[Tensor]:
    if any(call.setting(2) or ()):  # training
        raise Declined
    call.dismiss("is_test", "ratio", "seed", 1)
    mask = literal(1, np.dtype(bool) if call.opset >= 10 else call.x.dtype)
    return [call.x, g.expand(mask, call.x.shape)]


@operator("Shape", types=None, is_free=True)
def shape(g: GraphBuilder, call: Call) -> Tensor:
    return g.sizes(call.x.shape[call.attribute("start", 0) : call.attribute("end")])


@operator("Size", types=None, is_free=True)
def size(g: GraphBuilder, call: Call) -> Tensor:
    return g.sizes(call.x.size)


@operator("Reshape", types=STORABLE, settings=(1,))
def reshape(g: GraphBuilder, call: Call) -> Tensor:
    return g.reshape(call.x, reshaped_sizes(call, call.x.shape, call.required_sizes(1, "shape")))


def reshaped_sizes(call: Call, old: Shape, wanted: Sequence[int]) -> list[int]:
    sizes, count = list(wanted), math.prod(old)
    if not call.attribute("allowzero"):
        for axis, (size, length) in enumerate(zip(wanted, old, strict=False)):
            if not surely_equal(size, length) and size == 0:
                sizes[axis] = length
    if sizes.count(-1) == 1:
        known = math.prod(size for size in sizes if size != -1)
        # Where a late size is 0, so is the count, and the formula says what the other sizes suggest.
        if (is_late(known) or known > 0) and count % known == 0:
            sizes[sizes.index(-1)] = count // known
    if math.prod(sizes) != count or any(size < 0 for size in sizes):
        raise ValueError(f"cannot reshape {old} to {tuple(sizes)}")
    return sizes


@operator("Flatten", types=STORABLE)
def flatten(g: GraphBuilder, call: Call) -> Tensor:
    return g.reshape(call.x, flattened_shape(call, call.x.shape))


def flattened_shape(call: Call, old: Shape) -> Shape:
    axis = call.attribute("axis", 1)
    if axis != len(old):
        (axis,) = normal_axes([axis], len(old))
    return math.prod(old[:axis]), math.prod(old[axis:])


@operator("Squeeze", types=STORABLE, settings=(1,))
def squeeze(g: GraphBuilder, call: Call) -> Tensor:
    x, named = call.x, call.setting(1, "axes")
    axes = normal_axes(named, x.ndim) if named else [axis for axis in range(x.ndim) if x.shape[axis] == 1]
    if any(x.shape[axis] != 1 for axis in axes):
        raise ValueError(f"cannot remove axes {named} from shape {x.shape}")
    return g.reshape(x, [length for axis, length in enumerate(x.shape) if axis not in axes])


@operator("Unsqueeze", types=STORABLE, settings=(1,))
def unsqueeze(g: GraphBuilder, call: Call) -> Tensor:
    sizes, named = list(call.x.shape), call.required_setting(1, "axes")
    for axis in sorted(normal_axes(named, len(sizes) + len(named))):
        sizes.insert(axis, 1)
    return g.reshape(call.x, sizes)


@operator("Transpose", types=STORABLE)
def transpose(g: GraphBuilder, call: Call) -> Tensor:
    return g.transpose(call.x, call.attribute("perm") or range(call.x.ndim)[::-1])


@operator("Expand", types=STORABLE, settings=(1,))
def expand(g: GraphBuilder, call: Call) -> Tensor:
    return g.expand(call.x, tuple(call.required_sizes(1, "shape")))


@operator("Tile", types=STORABLE, settings=(1,))
def tile(g: GraphBuilder, call: Call) -> Tensor:
    x, repeats = call.x, call.required_sizes(1, "repeats")
    if call.opset < 6:
        raise Declined
    if len(repeats) != x.ndim or any(times < 0 for times in repeats):
        raise ValueError(f"repeats {repeats} do not fit shape {x.shape}")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = g.reshape(x, [extent for length in x.shape for extent in (1, length)])
    tiled = g.expand(spaced, tuple(extent for pair in pairs for extent in pair))
    return g.reshape(tiled, [times * length for times, length in pairs])


@operator("DepthToSpace", types=STORABLE)
def depth_to_space(g: GraphBuilder, call: Call) -> Tensor:
    block, (n, c, h, w) = _block(call), call.x.shape
    c //= block * block
    if call.choice("mode", "DCR", "CRD") == "DCR":
        cells = g.transpose(g.reshape(call.x, (n, block, block, c, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        cells = g.transpose(g.reshape(call.x, (n, c, block, block, h, w)), (0, 1, 4, 2, 5, 3))
    return g.reshape(cells, (n, c, h * block, w * block))


@operator("SpaceToDepth", types=STORABLE)
def space_to_depth(g: GraphBuilder, call: Call) -> Tensor:
    block, (n, c, h, w) = _block(call), call.x.shape
    h, w = h // block, w // block
    order = (0, 3, 5, 1, 2, 4) if call.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    cells = g.transpose(g.reshape(call.x, (n, c, h, block, w, block)), order)
    return g.reshape(cells, (n, c * block * block, h, w))


def _block(call: Call) -> int:
    block = call.attribute("blocksize")
    if block < 1 or call.x.ndim != 4:
        raise ValueError(f"blocksize {block} does not fit shape {call.x.shape}")
    return block


@operator("Concat", types=STORABLE)
def concat(g: GraphBuilder, call: Call) -> Tensor:
    return g.concat(call.tensors(), call.axis(1))


@operator("Split", types=STORABLE, settings=(1,))
def split(g: GraphBuilder, call: Call) -> list[Tensor]:
    axis = call.axis(0)
    return [
        g.slice(call.x, {axis: span})
        for span in split_spans(call, call.x.shape, axis, call.sizes(1, "split"))
    ]


def split_spans(call: Call, old: Shape, axis: int, sizes: list[int] | None) -> list[Span]:
    length, count = old[axis], len(call.node.outputs)
    if (declared := call.attribute("num_outputs", count)) != count:
        raise ValueError(f"num_outputs is {declared}, but it has {count} outputs")
    if not sizes:
        part = -(-length // count)
        sizes = [part] * (count - 1) + [length - part * (count - 1)]
    if len(sizes) != count or sum(sizes) != length or any(size < 0 for size in sizes):
        raise ValueError(f"cannot split axis {axis} of shape {old} into {count} parts of sizes {sizes}")
    return [Span(end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@operator("Slice", types=STORABLE, settings=(1, 2, 3, 4))
def slice_(g: GraphBuilder, call: Call) -> Tensor:
    starts, ends = call.required_sizes(1, "starts"), call.required_sizes(2, "ends")
    return g.slice(call.x, slice_spans(call.x.shape, starts, ends, call.setting(3, "axes"), call.setting(4)))


def slice_spans(
    sizes: Shape, starts: list[int], ends: list[int], axes: list[int] | None, steps: list[int] | None
) -> dict[int, Span]:
    axes = normal_axes(axes or range(len(starts)), len(sizes))
    steps = steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ValueError(f"starts {starts}, ends {ends}, axes {axes} and steps {steps} do not make a slice")
    spans = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length, back = sizes[axis], int(step < 0)
        # Unlike Python, ONNX moves a start before the beginning onto it, in either direction.
        start, end = _position(start, length, 0, length - back), _position(end, length, -back, length - back)
        count = larger(-((start - end) // step), 0)
        spans[axis] = Span(start, 0 if is_zero(length) else count, step)
    return spans


def _position(index: int, length: int, low: int, high: int) -> int:
    """Exporters write the largest integers for "to the end", which no formula should hold."""
    if index < 0:
        return low if index < -(2**60) else smaller(larger(index + length, low), high)
    return high if index > 2**60 else smaller(index, high)


@operator("Gather", types=STORABLE)
def gather(g: GraphBuilder, call: Call) -> Tensor:
    if call[1].dtype.name not in ("int32", "int64"):
        raise ValueError(f"indices must be int32 or int64, got {call[1].dtype}")
    return g.gather(call.x, call[1], call.axis(0))


@operator("Pad", types=STORABLE, settings=(1, 3))
def pad(g: GraphBuilder, call: Call) -> Tensor:
    x, mode = call.x, call.attribute("mode", "constant")
    pads = call.attribute("paddings") or call.required_sizes(1, "pads")
    axes = normal_axes(call.setting(3) or range(x.ndim), x.ndim)
    if len(pads) != 2 * len(axes):
        raise ValueError(f"pads {pads} must have two numbers for each of {len(axes)} axes")
    padding = [(0, 0)] * x.ndim
    crops = {}
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        padding[axis] = (max(before, 0), max(after, 0))
        crops[axis] = Span(max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        if crops[axis].length < 0:
            raise Declined
    x = g.slice(x, crops)
    if mode == "constant":
        fill = call.optional(2) or literal(call.attribute("value", 0), x.dtype)
        same_type(x, fill)
        return g.pad(x, padding, fill)
    if mode not in ("edge", "reflect", "wrap"):
        raise ValueError(f"mode must be constant, edge, reflect or wrap, got {mode!r}")
    call.dismiss("value", 2)
    for axis, pair in reversed(list(enumerate(padding))):
        if any(pair):
            length = x.shape[axis]
            if length == 0:
                raise ValueError(f"cannot extend the empty axis {axis} of shape {x.shape}")
            check_table_rows(length + sum(pair))
            x = g.gather(
                x, g.table(tables.padded_positions, (length + sum(pair),), INT64, length, pair, mode), axis
            )
    return x
