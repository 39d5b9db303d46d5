"""The driver that runs a row kernel over views of any rank and strides. It serves every kind of operation."""

from __future__ import annotations

import numpy as np

from ...compile.drivers import Record, call, fields, pointer, task
from ...runtime.program import resolve

ARGS = fields(
    "kernel short_kernel lanes operands axes refs extents strides parameters"
    " first_row rows item_rows pieces piece_length"
)


@task(ARGS)
def strided_loop_task(args: Record, frame: int, item: int, scratch: int) -> None:
    """An item is a piece of each of `item_rows` rows. `strides` has a row for each axis."""
    refs, extents = pointer(args.refs, np.int64), pointer(args.extents, np.int64)
    strides, starts = pointer(args.strides, np.int64), pointer(scratch, np.int64)
    operands, last = args.operands, args.axes - 1
    row_strides, column_strides = (last - 1) * operands, last * operands

    kernel = args.short_kernel if extents[last] < args.lanes else args.kernel
    column = item % args.pieces * args.piece_length
    length = min(args.piece_length, extents[last] - column)
    row = args.first_row + item // args.pieces * args.item_rows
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
        call(kernel, scratch, args.strides + 8 * row_strides, args.parameters, count, length)
        row += count
