"""The kernel that reads an image between its pixels. A row is the channels at one point."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from ...compile.compiler import Generator
from ...compile.value import INDEX, INT32, Value
from ...compile.vector import Builder
from .frame import WORD, Rows
from .scalar_functions import floor, nearest_even

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # along each axis
MAX_SIZE = 1 << 30  # of an axis, so that a pixel's number fits in int32

_CUBIC_SLOPE = -0.75  # of the cubic kernel at distance 1, as ONNX defines it
_VECTORS = 4  # of channels that share the finding of a tap
_MAX_JOINT_TAPS = 4
# The offset of a pixel outside the image. A sum of offsets that holds one is below half of this.
_OUTSIDE = -(1 << 56)


class Sampling(NamedTuple):
    mode: str  # one of `TAPS`
    padding: str = "zeros"  # or "border" or "reflection"
    # Coordinates count pixels, unless this says how far beyond the outermost pixels' centres -1 and 1 lie.
    margin: float | None = None


@Generator
def sample_rows(k: Builder, width: int, how: Sampling, rank: int, has_factor: bool) -> None:
    """The operands are the result, the image, a coordinate for each axis, and perhaps a factor.

    The parameters are the axes' sizes, then their strides. Taps are worked out for a vector of points at
    once, and wait on the stack.
    """
    rows, taps = Rows(k, 2 + rank + has_factor, width), TAPS[how.mode]
    # The last axes share one list, of all combinations of their taps. Each other axis is a loop.
    loops = next(axis for axis in range(rank) if taps ** (rank - axis) <= _MAX_JOINT_TAPS)
    entries = loops * taps + taps ** (rank - loops)
    offsets, weights = k.local(entries * k.lanes * WORD), k.local(entries * k.vector_bytes)
    zeros = k.local(_VECTORS * k.vector_bytes)
    for vector in range(_VECTORS):
        k.write(k.splat(0), zeros + vector * k.vector_bytes)

    def list_taps(first: Value) -> None:
        axes = []
        for axis in range(rank):
            size, stride = rows.parameter(axis), rows.parameter(rank + axis)
            found = _taps(k, how, rows.column(2 + axis, first), size)
            axes.append([(_offset(k, pixel, size, stride), weight) for pixel, weight in found])
        *others, joint = axes[loops:]
        if has_factor:
            joint = [(offset, weight * rows.column(2 + rank, first)) for offset, weight in joint]
        for along in reversed(others):
            joint = [(a + b, v * w) for a, v in along for b, w in joint]
        for number, (offset, weight) in enumerate(chain(*axes[:loops], joint)):
            k.write(offset, offsets + number * k.lanes * WORD)
            k.write(weight, weights + number * k.vector_bytes)

    def add_taps(
        totals: list[Value], start: Value, lane: Value, outer: Sequence[tuple[Value, Value]]
    ) -> None:
        def entry(number: Value | int) -> tuple[Value, Value]:
            place = lane + (number + len(outer) * taps) * k.lanes
            offset, weight = k.load_index(offsets + place * WORD), k.broadcast(weights + place * k.itemsize)
            return (outer[-1][0] + offset, outer[-1][1] * weight) if outer else (offset, weight)

        if len(outer) < loops:
            with k.loop(taps, carry=totals) as tap:
                add_taps(totals, start, lane, [*outer, entry(tap)])
            return
        for offset, weight in map(entry, range(entries - loops * taps)):
            source = k.select(offset > _OUTSIDE // 2, start + offset, zeros)
            for number, total in enumerate(totals):
                totals[number] = k.fma(rows.load(k, source + number * k.vector_bytes), weight, total)

    with k.loop(rows.count, step=k.lanes) as first:
        list_taps(first)
        with k.loop(k.at_most(rows.count - first, k.lanes)) as lane:
            y, x, *_ = rows.addresses(first + lane)

            def compute(at: Value, vectors: int) -> None:
                totals = [k.splat(0)] * vectors
                add_taps(totals, x + at * k.itemsize, lane, ())
                for number, total in enumerate(totals):
                    rows.store(total, y + at * k.itemsize + number * k.vector_bytes)

            rows.in_groups(_VECTORS, compute)


def _taps(k: Builder, how: Sampling, position: Value, size: Value) -> list[tuple[Value, Value]]:
    """Along one axis, the pixels around each point and their weights. A pixel may lie outside, or be NaN."""
    last, margin = k.spread((size - 1).cast("sitofp", k.vector.element)), how.margin or 0
    extent = last + 2 * margin
    if how.margin is not None:
        position = (position + 1) * (extent * 0.5) - margin
    taps = _neighbours(k, how.mode, position)
    if how.padding == "reflection":
        period = k.at_least(extent * 2, 1)

        def reflected(x: Value) -> Value:
            return extent - k.unary("fabs", x - floor(k, x / period) * period - extent)

        taps = [(reflected(pixel + margin) - margin, weight) for pixel, weight in taps]
    if how.padding != "zeros":
        taps = [(k.at_most(k.at_least(pixel, 0), last), weight) for pixel, weight in taps]
    return taps


def _neighbours(k: Builder, mode: str, position: Value) -> list[tuple[Value, Value]]:
    if mode == "nearest":
        return [(nearest_even(k, position), k.splat(1))]
    below = floor(k, position)
    past = k.select(position > below, position - below, 0)  # also for NaN and infinity
    short = 1 - past
    if mode == "linear":
        return [(below, short), (below + 1, past)]
    near = [(gap * (_CUBIC_SLOPE + 2) - (_CUBIC_SLOPE + 3)) * gap * gap + 1 for gap in (past, short)]
    far = past * short * _CUBIC_SLOPE
    return [(below - 1, far * short), (below, near[0]), (below + 1, near[1]), (below + 2, far * past)]


def _offset(k: Builder, pixel: Value, size: Value, stride: Value) -> Value:
    """Only integers decide what is inside, since a float may not hold the size."""
    number = k.select((pixel >= 0) & (pixel < MAX_SIZE), pixel, MAX_SIZE).cast("fptosi", INT32)
    is_inside = number < k.spread(size.cast("trunc", INT32))
    return k.select(is_inside, number.cast("zext", INDEX) * k.spread(stride), _OUTSIDE)
