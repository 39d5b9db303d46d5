"""The kernel of non-maximum suppression, which holds one box against all that were kept."""

from __future__ import annotations

from ...compile.compiler import Generator
from ...compile.vector import Builder

BOX_NUMBERS = 5  # the low corner, the high corner and the area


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
