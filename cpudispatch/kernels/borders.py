"""The drivers' helper for borders. Its axis is any record with a `size` and a `mode` of `problem.borders`."""

from ..compile.drivers import Record, helper
from ..problem.borders import CONSTANT, NEAREST, REFLECT, WRAP


@helper
def source_of(axis: Record, i: int) -> tuple[int, int, int]:
    """The element that stands at place `i`, or -1 for the fill; and the step and length of its run."""
    n = axis.size
    if 0 <= i < n:
        return i, 1, n - i
    if axis.mode == CONSTANT or axis.mode == NEAREST or n == 1:
        return -1 if axis.mode == CONSTANT else 0 if i < 0 else n - 1, 0, -i if i < 0 else 1 << 40
    period = n if axis.mode == WRAP else 2 * n if axis.mode == REFLECT else 2 * n - 2
    at = i % period
    if at < n:
        return at, 1, n - at
    return period - at - (1 if axis.mode == REFLECT else 0), -1, period - at
