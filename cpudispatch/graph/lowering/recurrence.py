"""Runs a recurrence: an item takes a few rows of the batch through all steps in one direction."""

from __future__ import annotations

import math

import numpy as np

from ...base.symbols import example, upper
from ...codegen.ops.recurrent import recurrent_step
from ...runtime.native import Record, call, ceil_div, fields, helper, pointer, task
from ...runtime.program import SUSPEND_SECONDS, is_resumed, resolve, suspend
from ..launches import Task
from ..recurrence import Recurrence
from ..views import View
from .context import Lowering, lowers

_TABLE_BYTES = 256  # four addresses for each of up to eight rows
_SECONDS_PER_WEIGHT = 5e-11
_SECONDS_PER_STEP = 5e-8  # the latency of the gates' functions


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
    is_backwards, last, idle = args.backwards >> direction & 1, y + args.steps * plane, scratch + _TABLE_BYTES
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


@lowers(Recurrence)
def _recurrence(lowering: Lowering, op: Recurrence) -> View:
    steps, batch, directions, gates, units = op.shares.shape
    isa, dtype, depth = lowering.isa, op.y.dtype, op.weights.shape[-1]
    lanes, rows = isa.lanes(dtype), min(isa.registers // 8, 1 << max(example(batch), 1).bit_length() - 1)
    weights = lowering.dense(lowering.view(op.weights)).reshaped(
        (directions, gates, units // lanes, lanes, depth)
    )
    assert weights is not None
    y, items = View.allocate(op.y.shape, dtype), directions * ceil_div(batch, rows)
    step_seconds = rows * (op.weights.size // directions * _SECONDS_PER_WEIGHT + _SECONDS_PER_STEP)
    budget = math.ceil(SUSPEND_SECONDS / step_seconds)
    resumes = upper(steps) > budget
    args = {
        name: lowering.dense(lowering.view(getattr(op, name)))
        for name in ("shares", "bias", "initial", "lengths")
    }
    numbers = {
        "kernel": recurrent_step(isa, dtype, op.kind, rows),
        "y": y,
        "weights": lowering.dense(weights, (0, 2, 4, 1, 3)),
        "failed": lowering.flag(
            f"node {op.origins[0].name!r} got sequence_lens that are not from 0 to", steps
        ),
        "backwards": sum(flag << direction for direction, flag in enumerate(op.backwards)),
        "steps": steps,
        "batch": batch,
        "directions": directions,
        "rows": rows,
        "depth": depth,
        "units": units * dtype.itemsize,
        "gates": gates,
        "progress": View.allocate((items,), np.dtype(np.int64)),
        "budget": budget if resumes else 0,
    }
    seconds = example(steps * batch) * directions * step_seconds / rows
    scratch = _TABLE_BYTES + 6 * units * dtype.itemsize
    lowering.launch(Task(recur, args | numbers, items, seconds, scratch, resumes=resumes))
    return y
