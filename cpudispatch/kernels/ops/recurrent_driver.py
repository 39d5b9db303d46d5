"""The driver of a recurrence: an item takes a few rows of the batch through all steps in one direction."""

from __future__ import annotations

import numpy as np

from ...compile.drivers import Record, call, fields, helper, pointer, task
from ...runtime.program import is_resumed, resolve, suspend

TABLE_BYTES = 256  # four addresses for each of up to eight rows


@helper
def _fill(target: int, source: int, size: int) -> None:
    """With zeros, where there is no source."""
    for word in range(size // 8):
        pointer(target, np.int64)[word] = pointer(source, np.int64)[word] if source else 0


@task(
    fields(
        "kernel y shares weights bias initial lengths failed backwards "
        "steps batch directions rows depth units gates progress budget"
    )
)
def recur(args: Record, frame: int, item: int, scratch: int) -> None:
    """`units` counts a row's bytes. Rows that have ended, or that the batch lacks, work in the scratch.

    With a `budget` it suspends after that many steps. `progress` has each item's next step.
    """
    direction, first = item % args.directions, item // args.directions * args.rows
    rows, units, plane = (
        min(args.rows, args.batch - first),
        args.units,
        args.directions * args.batch * args.units,
    )
    own = (direction * args.batch + first) * units
    y, initial = resolve(frame, args.y) + own, resolve(frame, args.initial) + own
    lengths, table = pointer(resolve(frame, args.lengths) + 4 * first, np.int32), pointer(scratch, np.int64)
    is_backwards, last, idle = args.backwards >> direction & 1, y + args.steps * plane, scratch + TABLE_BYTES
    weights = resolve(frame, args.weights) + direction * args.gates * args.depth * units

    progress = pointer(resolve(frame, args.progress) + 8 * item, np.int64)
    start, longest = progress[0] if args.budget and is_resumed(frame) else 0, 0
    _fill(idle, 0, 6 * units)
    for row in range(rows):
        if lengths[row] < 0 or lengths[row] > args.steps:
            pointer(resolve(frame, args.failed), np.int64)[0] = 1
            return
        longest = max(longest, lengths[row])
        if start == 0:
            _fill(last + plane + row * units, initial + plane + row * units if lengths[row] else 0, units)
            for step in range(lengths[row], args.steps):
                _fill(y + step * plane + row * units, 0, units)

    end = min(longest, start + args.budget) if args.budget else longest
    progress[0] = end
    for step in range(start, end):
        for row in range(args.rows):
            shares, old, new, cell = idle, idle, idle + 4 * units, idle + 5 * units
            if row < rows and step < lengths[row]:
                time = lengths[row] - 1 - step if is_backwards else step
                place = (time * args.batch + first + row) * args.directions + direction
                shares = resolve(frame, args.shares) + place * args.gates * units
                new, cell = y + time * plane + row * units, last + plane + row * units
                old = initial + row * units if step == 0 else new + plane if is_backwards else new - plane
            table[4 * row], table[4 * row + 1], table[4 * row + 2], table[4 * row + 3] = (
                shares,
                old,
                new,
                cell,
            )
        call(args.kernel, scratch, weights, resolve(frame, args.bias) + direction * units, args.depth, units)
    if end < longest:
        suspend(frame)
        return

    for row in range(rows):
        time = 0 if is_backwards else lengths[row] - 1
        _fill(last + row * units, y + time * plane + row * units if lengths[row] else 0, units)
