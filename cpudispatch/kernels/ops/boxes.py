"""The kernels of non-maximum suppression, which holds each box against those that were kept.

Many boxes are sorted into *cells* by where they begin along one axis. A cell is wider than any box, so a box
can overlap only those in its own cell and the two beside it. Detectors move the boxes of each class far apart
to suppress all classes in one call, and then a box meets little more than its own class.
"""

from __future__ import annotations

import math

import numpy as np

from ...compile.compiler import Generator
from ...compile.value import INDEX, INT32, Value
from ...compile.vector import Builder

BOX_NUMBERS = 5  # the low corner, the high corner and the area
MAX_CELLS = 1024
_FLOAT32 = np.dtype(np.float32)
_WIDTH_MARGIN = 1.001  # far more than rounding can take


@Generator
def lay_cells(k: Builder) -> None:
    """From float32 boxes, write where the first cell begins and 1 / its width. Gives the cells' count."""
    boxes, grid, count = k.arguments(2, 1, returns=True)
    k = k.with_lanes(1)
    found = [k.splat(math.inf), k.splat(-math.inf), k.splat(0)]
    with k.loop(count * (4 * BOX_NUMBERS), step=4 * BOX_NUMBERS, carry=found) as at:
        low, high = (k.load(boxes + (at + 4 * number), dtype=_FLOAT32) for number in (0, 2))
        found[:] = k.at_most(found[0], low), k.at_least(found[1], low), k.at_least(found[2], high - low)
    lowest, highest, widest = found
    scale = 1 / k.at_least(widest * _WIDTH_MARGIN, (highest - lowest) / (MAX_CELLS - 1))
    k.store(lowest, grid)
    k.store(scale, grid + k.itemsize)
    k.give(_cell(k, highest, grid) + 1)


@Generator
def cell_of(k: Builder) -> None:
    box, grid = k.arguments(2, returns=True)
    k = k.with_lanes(1)
    k.give(_cell(k, k.load(box, dtype=_FLOAT32), grid))


def _cell(k: Builder, low: Value, grid: Value) -> Value:
    """NaN, which overlaps nothing, is in the first. With an infinite box, so are all."""
    place = (low - k.load(grid)) * k.load(grid + k.itemsize)
    place = k.at_most(k.select(place > 0, place, 0), MAX_CELLS - 1)
    return k.wrap(k.ir.extract_element(place.raw, INT32(0))).cast("fptosi", INDEX)


@Generator
def overlaps_any(k: Builder) -> None:
    """Whether the intersection over the union with some kept box is above the limit.

    `kept` has a row of `pitch` bytes for each of a box's numbers.
    """
    box, kept, limit, count, pitch = k.arguments(3, 2, returns=True)
    own, most = [k.broadcast(box + number * k.itemsize) for number in range(BOX_NUMBERS)], k.broadcast(limit)
    hits = [k.splat(0)]
    with k.loop(count, step=k.lanes, carry=hits) as at:
        others = [
            k.load(kept + (pitch * number + at * k.itemsize), count - at) for number in range(BOX_NUMBERS)
        ]
        height, width = (k.at_most(own[i + 2], others[i + 2]) - k.at_least(own[i], others[i]) for i in (0, 1))
        shared = height * width
        is_hit = (height > 0) & (width > 0) & (shared / (own[4] + others[4] - shared) > most)
        hits[0] = k.select(is_hit, k.splat(1), hits[0])
    k.give(k.any(hits[0] > 0))
