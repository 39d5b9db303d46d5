"""Where a tensor lies in memory: a buffer, an offset and strides.

Every tensor is such a view, so transposing, slicing and most reshaping move no data, and
"channels last" is no more than a choice of strides. A copy is made only for a kernel that needs
another order.

Extents, strides and offsets may be symbolic. Nothing here leaves a guard: what is not sure counts as false.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from ..base.strides import dense_strides
from ..base.symbols import lower, surely_equal, upper
from .tensors import Shape, Tensor, is_one, is_zero

Order = tuple[int, ...]
"""Axes from the outermost in memory to the innermost."""


@dataclass(eq=False)
class Buffer:
    """A block of memory: the caller's array number `argument`, a constant, or else part of the arena."""

    nbytes: int
    argument: int | None = None
    constant: Tensor | None = None
    start: int = 0  # in that array

    @property
    def in_arena(self) -> bool:
        return self.argument is None and self.constant is None


class View(NamedTuple):
    """The offset and the strides are in bytes."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def allocate(cls, shape: Shape, dtype: np.dtype, order: Order | None = None) -> View:
        """A dense view of a new buffer, in C order unless another is given."""
        strides = dense_strides(shape, dtype.itemsize, order)
        return cls(Buffer(math.prod(shape) * dtype.itemsize), dtype, shape, strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def stored_size(self) -> int:
        """The number of elements, without those that a broadcast repeats."""
        pairs = zip(self.shape, self.strides, strict=True)
        return math.prod(length for length, stride in pairs if not is_zero(stride))

    @property
    def has_dense_rows(self) -> bool:
        """Whether the innermost axis that has more than one element is dense."""
        axes = [axis for axis in self.order if not is_one(self.shape[axis])]
        return not axes or self.is_dense_along(axes[-1])

    def is_dense_along(self, axis: int) -> bool:
        return surely_equal(self.strides[axis], self.dtype.itemsize)

    def is_uniform_along(self, axis: int) -> bool:
        return is_zero(self.strides[axis])

    def lies_at(self, other: View) -> bool:
        """Whether the two are the same elements in the same places."""
        return self.buffer is other.buffer and surely_equal(self[2:], other[2:])

    @property
    def order(self) -> Order:
        """The order in memory. Axes whose stride says nothing keep their logical place.

        Kernels rely on a dense axis coming after the others that move. The rest of the order only affects
        speed. It goes by the largest strides, since an example with an extent of 1 or 0 makes them tie.
        """
        moving = [axis for axis, n in enumerate(self.shape) if not (is_one(n) or self.is_uniform_along(axis))]
        by_stride = iter(
            sorted(moving, key=lambda axis: (self.is_dense_along(axis), -_largest(self.strides[axis])))
        )
        return tuple(next(by_stride) if axis in moving else axis for axis in range(len(self.shape)))

    def is_dense(self, order: Order | None = None) -> bool:
        wanted = dense_strides(self.shape, self.dtype.itemsize, order)
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return all(a is b or is_one(length) or surely_equal(a, b) for length, a, b in axes)

    def transposed(self, axes: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in axes)
        return View(self.buffer, self.dtype, shape, tuple(self.strides[axis] for axis in axes), self.offset)

    def sliced(self, starts: Sequence[int], shape: Shape, steps: Sequence[int] | None = None) -> View:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = self.strides
        if steps is not None:
            strides = tuple(step * stride for step, stride in zip(steps, strides, strict=True))
        return View(self.buffer, self.dtype, shape, strides, offset)

    def along(self, axis: int, start: int, length: int) -> View:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return View(self.buffer, self.dtype, shape, self.strides, self.offset + start * self.strides[axis])

    def restrided(self, shape: Sequence[int], strides: Sequence[int]) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset)

    def with_unit_axis(self) -> View:
        return self.restrided((*self.shape, 1), (*self.strides, self.dtype.itemsize))

    def broadcast(self, shape: Shape) -> View:
        kept = [0 if is_one(n) else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        strides = (0,) * (len(shape) - len(self.shape)) + tuple(kept)
        return View(self.buffer, self.dtype, shape, strides, self.offset)

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements with another shape; None if no strides can say that."""
        strides = [0] * len(shape)
        for old_axes, new_axes in _matching_axes(self.shape, shape):
            for outer, inner in zip(old_axes, old_axes[1:], strict=False):
                if not surely_equal(self.strides[outer], self.strides[inner] * self.shape[inner]):
                    return None
            stride = self.strides[old_axes[-1]] if old_axes else self.dtype.itemsize
            for axis in reversed(new_axes):
                strides[axis] = stride
                stride *= shape[axis]
        return View(self.buffer, self.dtype, shape, tuple(strides), self.offset)

    def order_for_reshape(self, shape: Shape) -> Order:
        """The order nearest to this one in which a dense copy can take `shape`.

        A channel shuffle or a depth-to-space thus leaves the channels last.
        """
        groups = [old_axes for old_axes, _ in _matching_axes(self.shape, shape) if old_axes]
        groups.sort(key=lambda axes: -min(_largest(self.strides[axis]) or math.inf for axis in axes))
        units = [axis for axis, length in enumerate(self.shape) if is_one(length)]
        return (*units, *(axis for axes in groups for axis in axes))


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


def _largest(stride: int) -> int:
    return max(upper(stride), -lower(stride))


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in two shapes, less those of length 1."""
    old_axes, new_axes = ([axis for axis, n in enumerate(shape) if not is_one(n)] for shape in (old, new))
    old_sizes = accumulate((old[axis] for axis in old_axes[:-1]), mul)
    new_sizes = list(accumulate((new[axis] for axis in new_axes[:-1]), mul))
    old_start = new_start = 0
    for old_end, size in enumerate(old_sizes, 1):
        for new_end, other in enumerate(new_sizes[new_start:], new_start + 1):
            if surely_equal(size, other):
                yield old_axes[old_start:old_end], new_axes[new_start:new_end]
                old_start, new_start = old_end, new_end
                break
    yield old_axes[old_start:], new_axes[new_start:]
