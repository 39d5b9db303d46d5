"""Operations that choose elements: NonZero, TopK and non-maximum suppression."""

from __future__ import annotations

import math

import numpy as np

from ...base.symbols import example, upper
from ...compile.drivers import ceil_div
from ...kernels.ops.boxes import BOX_NUMBERS, MAX_CELLS, cell_of, lay_cells, overlaps_any
from ...kernels.ops.choosing import (
    BOXES_FOR_CELLS,
    PROGRESS_BYTES,
    find_best,
    list_positions,
    suppress,
)
from ...runtime.program import SUSPEND_SECONDS
from ..choosing import Best, Positions, Suppress
from ..launches import DriverLaunch
from ..views import View
from .context import Lowering, lowers

_SECONDS_PER_ELEMENT = 2e-9
# These only set how often a long step suspends, so they are on the slow side.
_SECONDS_PER_SINK = 2e-7  # in a heap that fits in the cache
_CACHED_LEVELS, _SECONDS_PER_MISSED_LEVEL = 16, 6e-7
_SECONDS_PER_PAIR = 4e-10

_INT64 = np.dtype(np.int64)


@lowers(Positions)
def _positions(lowering: Lowering, op: Positions) -> View:
    y = View.allocate(op.y.shape, op.y.dtype)
    args = {"x": lowering.dense(lowering.view(op.x)), "y": y, "length": op.x.size}
    lowering.launch(DriverLaunch(list_positions, args, 1, example(op.x.size) * _SECONDS_PER_ELEMENT))
    return y


def _sink_seconds(count: int) -> float:
    return _SECONDS_PER_SINK + max(upper(count).bit_length() - _CACHED_LEVELS, 0) * _SECONDS_PER_MISSED_LEVEL


@lowers(Best)
def _best(lowering: Lowering, op: Best) -> View:
    y, (*rows, length) = View.allocate(op.y.shape, op.y.dtype), op.x.shape
    args = {"x": lowering.dense(lowering.view(op.x)), "y": y, "length": length, "count": op.y.shape[-1]}
    seconds, items = example(op.x.size + 30 * op.y.size) * _SECONDS_PER_ELEMENT, math.prod(rows)
    budget = math.ceil(SUSPEND_SECONDS / _sink_seconds(op.y.shape[-1]))
    if resumes := upper(length) > budget:
        args |= {"progress": View.allocate((items,), _INT64), "budget": budget}
    lowering.launch(DriverLaunch(find_best, args, items, seconds, resumes=resumes))
    return y


@lowers(Suppress)
def _suppress(lowering: Lowering, op: Suppress) -> View:
    y, (images, classes, length), most = View.allocate(op.y.shape, op.y.dtype), op.keys.shape, op.y.shape[-1]
    views = {
        name: lowering.dense(lowering.view(getattr(op, name))) for name in ("boxes", "keys", "floor", "limit")
    }
    kernel, items = overlaps_any(lowering.isa, op.boxes.dtype), images * classes
    args = {"kernel": kernel, "y": y, "classes": classes, "length": length, "most": most, **views}
    seconds = 10 * example(op.keys.size) * _SECONDS_PER_ELEMENT
    cells, room = 1, most
    if upper(most) >= BOXES_FOR_CELLS:
        cells, room = MAX_CELLS, length
        args |= {
            "lay_cells": lay_cells(lowering.isa, np.float64),
            "cell_of": cell_of(lowering.isa, np.float64),
        }
    spans = PROGRESS_BYTES + 8 * length
    args |= {"room": room, "spans_offset": spans, "kept_offset": spans + 16 * cells}
    words = PROGRESS_BYTES // 8 + length + 2 * cells + ceil_div(BOX_NUMBERS * room, 2)
    # How long it takes depends on the boxes, so no estimate can cut it into launches.
    pairs, per_sink = (int(time / _SECONDS_PER_PAIR) for time in (SUSPEND_SECONDS, _sink_seconds(length)))
    if resumes := upper(items) * upper(length) * (upper(most) + per_sink) > 4 * pairs:
        state = View.allocate((items, words), _INT64)
        args |= {"state": state, "state_bytes": 8 * words, "pairs_per_sink": per_sink}
        args |= {"budget": ceil_div(pairs, max(upper(items), 1))}
    lowering.launch(
        DriverLaunch(suppress, args, items, seconds, 0 if resumes else upper(8 * words), resumes=resumes)
    )
    return y
