"""The kernel of pools, linear interpolation, and reductions across rows: a row from a window of rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...compile.compiler import Generator
from ...compile.value import Value
from ...compile.vector import Builder, typed
from ...machine.isa import CACHE_LINE
from .frame import WORD, Rows, combiner, narrowed

# Vectors that go through the taps together, which hides the latency and shares the loops' cost.
VECTORS = 4
# Hardware does not foresee a walk over some of the channels, so the input is asked for this many taps ahead.
PREFETCH_TAPS = 24


class _Axis(NamedTuple):
    taps: Value
    step: Value  # bytes from tap to tap
    weights: Value | None


@Generator
def window_rows(k: Builder, width: int, combine: str, axes: int, is_long: bool, prefetches: bool) -> None:
    """The operands are the result, the input, and for each axis a table and perhaps weights.

    A table's entry holds the position of the first tap and the number of taps. "blend" has a weight for each
    tap and "sum" one for the total. The parameters are the axes' steps, then their strides. `is_long` adds
    up in float64. `prefetches` is for an input with gaps.
    """
    is_weighted = combine in ("sum", "blend")
    rows = Rows(k, 2 + axes * (1 + is_weighted), width)
    steps = [rows.parameter(axis) for axis in range(axes)]
    strides = [rows.parameter(axes + axis) for axis in range(axes)]
    ahead = steps[-1] * PREFETCH_TAPS
    wide = typed(k, "float64") if is_long else k
    reduce, neutral = combiner(wide, combine)

    def visit(totals: list[Value], start: Value, window: Sequence[_Axis], weight: Value | None) -> None:
        if not window:
            for number, total in enumerate(totals):
                if prefetches and number * k.vector_bytes % CACHE_LINE == 0:
                    k.prefetch(start + ahead + number * k.vector_bytes)
                x = rows.load(wide, start + number * k.vector_bytes, k.dtype)
                totals[number] = reduce(total, x) if weight is None else k.fma(x, weight, total)
            return
        count, step, weights = window[0]
        with k.loop(count, carry=totals) as tap:
            if combine == "blend" and weights is not None:
                own = k.broadcast(weights + tap * k.itemsize)
                weight = own if weight is None else weight * own
            visit(totals, start + tap * step, window[1:], weight)

    with rows.each_row() as (y, x, *operands):
        window = []
        for axis, step in enumerate(steps):
            table, weights = operands[2 * axis : 2 * axis + 2] if is_weighted else (operands[axis], None)
            x = x + k.load_index(table) * strides[axis]
            window.append(_Axis(k.load_index(table + WORD), step, weights))

        def compute(at: Value, vectors: int) -> None:
            totals = [neutral] * vectors
            visit(totals, x + at * k.itemsize, window, None)
            for number, total in enumerate(totals):
                total = narrowed(k, total)
                for axis in window:
                    if combine == "sum" and axis.weights is not None:
                        total = total * k.broadcast(axis.weights)
                rows.store(total, y + at * k.itemsize + number * k.vector_bytes)

        rows.in_groups(VECTORS, compute)
