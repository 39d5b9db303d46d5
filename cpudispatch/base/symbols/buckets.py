"""The ranges of sizes that share a plan."""

from __future__ import annotations

from typing import NamedTuple


class Range(NamedTuple):
    """What a scope knows of a symbol. `example` belongs to the range, and `value` to the call at hand."""

    lower: int
    upper: int
    example: int
    value: int | None  # None for a late symbol


def bucket(value: int) -> Range:
    """The sizes that share a plan with this one: from above a power of two up to the next.

    The example is seven eighths of the upper end, where the usual sides of images are: 224, 112, 56.
    """
    if value <= 2:
        return Range(value, value, value, value)
    top = 1 << (value - 1).bit_length()
    return Range(top // 2 + 1, top, top - top // 8, value)


def wide_bucket(value: int) -> Range:
    """As `bucket`, but from 5 to 64, and from there on a factor of eight wide."""
    if value <= 4:
        return bucket(value)
    top = 8 ** max(-(-(value - 1).bit_length() // 3), 2)
    return Range(5 if top == 64 else top // 8 + 1, top, top * 7 // 16, value)
