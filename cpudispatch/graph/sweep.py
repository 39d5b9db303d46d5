"""Runs a row kernel over views of any rank and strides. One driver thus serves every kind of operation."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ..base.dtypes import storage_type
from ..codegen import moves
from ..codegen.compiler import Generator
from ..machine.isa import Isa
from ..runtime.native import Record, call, ceil_div, fields, pointer, task
from ..runtime.program import Step, resolve
from .views import Order, View

# An item is about this many copied elements' worth of work: a few microseconds, well above a claim's cost.
ITEM_ELEMENTS = 8192
SECONDS_PER_ELEMENT = 2e-10
# A transposition reads part of many cache lines. This many columns of them stay in L1 until they are used up.
TILE_COLUMNS = 256
TILE_ROWS = 32

ARGS = fields(
    "kernel is_copy operands axes refs extents strides parameters rows item_rows pieces piece_length"
)


@task(ARGS)
def sweep_task(args: Record, frame: int, item: int, scratch: int) -> None:
    """An item is a piece of each of `item_rows` rows. `strides` has a row for each axis."""
    refs, extents = pointer(args.refs, np.int64), pointer(args.extents, np.int64)
    strides, starts = pointer(args.strides, np.int64), pointer(scratch, np.int64)
    operands, last = args.operands, args.axes - 1
    row_strides, column_strides = (last - 1) * operands, last * operands

    column = item % args.pieces * args.piece_length
    length = min(args.piece_length, extents[last] - column)
    row = item // args.pieces * args.item_rows
    stop = min(row + args.item_rows, args.rows)
    while row < stop:
        for operand in range(operands):
            starts[operand] = resolve(frame, refs[operand]) + column * strides[column_strides + operand]
        rest = row
        for axis in range(last - 1, -1, -1):
            rest, position = rest // extents[axis], rest % extents[axis]
            for operand in range(operands):
                starts[operand] += position * strides[axis * operands + operand]
        # One call takes the rows that are evenly spaced.
        count = min(stop - row, extents[last - 1] - row % extents[last - 1])
        if args.is_copy:
            to_row, from_row = strides[row_strides], strides[row_strides + 1]
            to_column, from_column = strides[column_strides], strides[column_strides + 1]
            call(
                args.kernel,
                starts[1],
                starts[0],
                1,
                count,
                length,
                0,
                from_row,
                from_column,
                0,
                to_row,
                to_column,
            )
        else:
            call(args.kernel, scratch, args.strides + 8 * row_strides, args.parameters, count, length)
        row += count


def loop_nest(views: Sequence[View], order: Order, *, whole_rows: bool = False) -> list[View]:
    """Views of one shape, with their axes in `order` and as few as all of them allow.

    With `whole_rows` the innermost axis stays as it is.
    """
    shape = views[0].shape
    extents: list[int] = []
    strides: list[list[int]] = []
    for axis in order:
        is_row = whole_rows and axis == order[-1]
        if shape[axis] == 1 and not is_row:
            continue
        steps = [view.strides[axis] for view in views]
        if extents and not is_row and strides[-1] == [step * shape[axis] for step in steps]:
            extents[-1] *= shape[axis]
            strides[-1] = steps
        else:
            extents.append(shape[axis])
            strides.append(steps)
    if not extents:
        return [view.restrided((), ()).with_unit_axis() for view in views]
    return [
        view.restrided(extents, steps) for view, steps in zip(views, zip(*strides, strict=True), strict=True)
    ]


@dataclass(frozen=True)
class Sweep:
    """A kernel over the rows of `views`, the first of which is the result.

    `cost` is the time for an element, in copies of one. `whole_rows` keeps a row from being split.
    """

    generator: Generator
    isa: Isa
    dtype: np.dtype
    details: tuple[Hashable, ...]
    views: Sequence[View]
    parameters: tuple[int, ...] = ()
    cost: float = 1
    whole_rows: bool = False

    def step(self, ref: Callable[[View], int]) -> Step:
        extents = [1, *self.views[0].shape]
        strides = [[0] * len(self.views), *zip(*(view.strides for view in self.views), strict=True)]
        rows, length = math.prod(extents[:-1]), extents[-1]
        is_copy = self.generator is moves.copy
        width = () if is_copy else (min(length, self.isa.lanes(self.dtype)),)
        item_rows, piece_length = self._item_shape(length, is_copy)
        pieces = ceil_div(length, piece_length)
        args = {
            "kernel": self.generator(self.isa, self.dtype, *width, *self.details),
            "is_copy": is_copy,
            "operands": len(self.views),
            "axes": len(extents),
            "refs": np.array([ref(view) for view in self.views], np.int64),
            "extents": np.array(extents, np.int64),
            "strides": np.array(strides, np.int64),
            "parameters": np.array(self.parameters, np.int64),
            "rows": rows,
            "item_rows": item_rows,
            "pieces": pieces,
            "piece_length": piece_length,
        }
        seconds = rows * max(length, 8) * self.cost * SECONDS_PER_ELEMENT
        return Step(sweep_task, args, ceil_div(rows, item_rows) * pieces, seconds, 8 * len(self.views))

    def _item_shape(self, length: int, is_copy: bool) -> tuple[int, int]:
        if (
            is_copy
            and self.views[1].strides[-1] not in (0, self.dtype.itemsize)
            and len(self.views[0].shape) > 1
        ):
            piece = min(length, TILE_COLUMNS)
            return TILE_ROWS * (TILE_COLUMNS // piece), piece
        elements = max(int(ITEM_ELEMENTS / self.cost), 256)
        if self.whole_rows or length <= elements:
            return max(elements // length, 1), length
        # Near-equal pieces, which start on cache lines.
        return 1, ceil_div(length, 64 * ceil_div(length, elements)) * 64


def copy(source: View, target: View, isa: Isa) -> Sweep:
    """A copy between any two views of one shape."""
    itemsize = target.dtype.itemsize
    views = loop_nest([target, source], target.order)
    if views[1].strides[-1] not in (0, itemsize):
        # The kernel transposes if the source is dense along the rows' axis.
        *outer, columns = range(len(views[0].shape))
        outer.sort(key=lambda axis: views[1].strides[axis] == itemsize)
        views = [view.transposed([*outer, columns]) for view in views]
    dtype = storage_type(itemsize)
    return Sweep(moves.copy, isa, dtype, (dtype, dtype), views)
