"""The step that copies a box of any rank, with any strides on either side."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...base.dtypes import storage_type
from ...base.strides import dense_strides
from ...base.symbols import example, surely_equal
from ...compile.drivers import Record, call, ceil_div, fields, helper, pointer, record_at, task
from ...machine.isa import Isa
from ...runtime.program import Step, resolve
from ..extents import balanced, table
from ..operands import Ref
from . import moves

# An item is about this many copied elements' worth of work: a few microseconds, well above a claim's cost.
ITEM_ELEMENTS = 8192
SECONDS_PER_ELEMENT = 2e-10
# A transposition reads part of many cache lines. This many columns of them stay in L1 until they are used up.
_TRANSPOSED_COLUMNS = 256
_MOST_LANES = 16  # of the kernel, which needs so many rows or columns to use vectors

# An item takes a `part` of each axis. `of` and `to` are the strides of source and target.
_AXIS = fields("extent part of to")
_AXIS_BYTES = _AXIS.itemsize


@helper
def _count(axis: Record, item: int) -> tuple[int, int, int]:
    """An item's start and extent along one axis, and what is left of its number for the slower axes."""
    if axis.extent <= axis.part:
        return 0, axis.extent, item
    rest, index = divmod(item, ceil_div(axis.extent, axis.part))
    return index * axis.part, min(axis.part, axis.extent - index * axis.part), rest


@task(fields("kernel source target outer outer_count", planes=_AXIS, rows=_AXIS, columns=_AXIS))
def _copy_box(args: Record, frame: int, item: int, scratch: int) -> None:
    p, r, c = args.planes, args.rows, args.columns
    column, columns, item = _count(c, item)
    row, rows, item = _count(r, item)
    plane, planes, item = _count(p, item)
    source = resolve(frame, args.source) + plane * p.of + row * r.of + column * c.of
    target = resolve(frame, args.target) + plane * p.to + row * r.to + column * c.to
    for number in range(args.outer_count - 1, -1, -1):
        axis = record_at(args.outer + number * _AXIS_BYTES, _AXIS)
        item, position = divmod(item, axis.extent)
        source += position * axis.of
        target += position * axis.to
    call(args.kernel, source, target, planes, rows, columns, p.of, r.of, c.of, p.to, r.to, c.to)


class BoxSide(NamedTuple):
    """One side of a copy. The strides are in bytes."""

    ref: Ref
    strides: Sequence[int]


def copy_step(isa: Isa, itemsize: int, extents: Sequence[int], source: BoxSide, target: BoxSide) -> Step:
    """The last axis is the inner loop. It is fast if each side is dense along one of the last two."""
    axes = [*[(1, 0, 0)] * (3 - len(extents)), *zip(extents, source.strides, target.strides, strict=True)]
    is_straight = all(surely_equal(step, itemsize) or surely_equal(step, 0) for step in axes[-1][1:])
    planes, rows, columns = (max(example(extent), 1) for extent, _, _ in axes[-3:])
    width = _part(columns, ITEM_ELEMENTS if is_straight else _TRANSPOSED_COLUMNS, 64)
    height = _part(rows, ITEM_ELEMENTS // min(columns, width), 1 if is_straight else _MOST_LANES)
    depth = _part(planes, ITEM_ELEMENTS // (min(rows, height) * min(columns, width)), 1)
    parts = [*[1] * (len(axes) - 3), depth, height, width]
    *outer, p, r, c = cuts = [(n, part, of, to) for (n, of, to), part in zip(axes, parts, strict=True)]
    bits = storage_type(itemsize)
    args: dict[str, Any] = {
        "kernel": moves.copier(isa, bits, bits),
        "source": source.ref,
        "target": target.ref,
        "outer": table(outer) if outer else 0,
        "outer_count": len(outer),
    }
    for name, axis in (("planes", p), ("rows", r), ("columns", c)):
        args[name] = dict(zip(("extent", "part", "of", "to"), axis, strict=True))
    items = math.prod(ceil_div(extent, part) for extent, part, _, _ in cuts)
    elements = max(example(math.prod(extents[:-1])), 1) * max(columns, 8)
    return Step(_copy_box, args, items, elements * SECONDS_PER_ELEMENT)


def _part(usual: int, limit: int, unit: int) -> int:
    """An item's share of an axis. One that is whole at its usual extent has room to grow."""
    return limit + unit - 1 if usual <= limit else balanced(usual, limit, unit)


def reorder_step(
    isa: Isa, shape: Sequence[int], dtype: np.dtype, first: Ref, last: Ref, *, to_last: bool
) -> Step:
    """Copy between an array with channels first, which has this shape, and one with channels last."""
    images, channels, *size = shape
    image, channel, *spatial = dense_strides(shape, dtype.itemsize)
    by_image, *by_pixel, by_channel = dense_strides((images, *size, channels), dtype.itemsize)
    # The lines of the caller's array are the inner loop.
    extents = (images, *size[:-1], channels, size[-1])
    planar = BoxSide(first, (image, *spatial[:-1], channel, spatial[-1]))
    interleaved = BoxSide(last, (by_image, *by_pixel[:-1], by_channel, by_pixel[-1]))
    source, target = (planar, interleaved) if to_last else (interleaved, planar)
    return copy_step(isa, dtype.itemsize, extents, source, target)


@task(fields("source target count"))
def copy_words(args: Record, frame: int, item: int, scratch: int) -> None:
    source = pointer(resolve(frame, args.source), np.int64)
    target = pointer(resolve(frame, args.target), np.int64)
    for i in range(args.count):
        target[i] = source[i]
