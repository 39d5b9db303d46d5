"""An LSTM or a GRU as one resumable step."""

from __future__ import annotations

import math

import numpy as np

from ...base.symbols import example, upper
from ...compile.drivers import ceil_div
from ...kernels.ops.recurrent import recurrent_step
from ...kernels.ops.recurrent_driver import TABLE_BYTES, recur
from ...runtime.program import SUSPEND_SECONDS
from ..launches import DriverLaunch
from ..recurrence import Recurrence
from ..views import View
from .context import Lowering, lowers

_SECONDS_PER_WEIGHT = 5e-11
_SECONDS_PER_STEP = 5e-8  # the latency of the gates' functions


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
    scratch = TABLE_BYTES + 6 * units * dtype.itemsize
    lowering.launch(DriverLaunch(recur, args | numbers, items, seconds, scratch, resumes=resumes))
    return y
