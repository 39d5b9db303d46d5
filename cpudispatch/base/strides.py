"""The strides of dense arrays, whose extents may be symbolic."""

from collections.abc import Sequence


def dense_strides(shape: Sequence[int], itemsize: int, order: Sequence[int] | None = None) -> tuple[int, ...]:
    """In bytes. `order` lists the axes from the outermost to the innermost, and is C's by default."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)
