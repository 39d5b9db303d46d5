"""Where a tensor lies in memory: a buffer, an offset and strides.

Every tensor is such a view, so transposing, slicing and most reshaping move no data, and
"channels last" is no more than a choice of strides. A copy is made only for a kernel that needs
another order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .tensors import Shape, Tensor

Order = tuple[int, ...]
"""Axes from the outermost in memory to the innermost."""


@dataclass(eq=False)
class Buffer:
    """A block of memory: the caller's array number `argument`, a constant, or else part of the arena."""

    nbytes: int
    argument: int | None = None
    constant: Tensor | None = None

    @property
    def in_arena(self) -> bool:
        return self.argument is None and self.constant is None


@dataclass(frozen=True)
class View:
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
    def stored_size(self) -> int:
        """The number of elements, without those that a broadcast repeats."""
        return math.prod(length for length, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def inner_stride(self) -> int:
        """The stride of the innermost axis that has more than one element."""
        strides = [self.strides[axis] for axis in self.order if self.shape[axis] > 1]
        return strides[-1] if strides else self.dtype.itemsize

    @property
    def order(self) -> Order:
        """The order in memory. Axes whose stride says nothing keep their logical place."""
        moving = [axis for axis, length in enumerate(self.shape) if length > 1 and self.strides[axis]]
        by_stride = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(by_stride) if axis in moving else axis for axis in range(len(self.shape)))

    def is_dense(self, order: Order | None = None) -> bool:
        wanted = dense_strides(self.shape, self.dtype.itemsize, order)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True))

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
        kept = (0 if length == 1 else stride for length, stride in zip(self.shape, self.strides, strict=True))
        strides = (0,) * (len(shape) - len(self.shape)) + tuple(kept)
        return View(self.buffer, self.dtype, shape, strides, self.offset)

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements with another shape; None if no strides can say that."""
        strides = [0] * len(shape)
        for old_axes, new_axes in _matching_axes(self.shape, shape):
            for outer, inner in zip(old_axes, old_axes[1:], strict=False):
                if self.strides[outer] != self.strides[inner] * self.shape[inner]:
                    return None
            stride = self.strides[old_axes[-1]]
            for axis in reversed(new_axes):
                strides[axis] = stride
                stride *= shape[axis]
        return View(self.buffer, self.dtype, shape, tuple(strides), self.offset)

    def order_for_reshape(self, shape: Shape) -> Order:
        """The order nearest to this one in which a dense copy can take `shape`.

        A channel shuffle or a depth-to-space thus leaves the channels last.
        """
        groups = [old_axes for old_axes, _ in _matching_axes(self.shape, shape)]
        groups.sort(key=lambda axes: -min(abs(self.strides[axis]) or math.inf for axis in axes))
        units = [axis for axis, length in enumerate(self.shape) if length == 1]
        return (*units, *(axis for axes in groups for axis in axes))


def dense_strides(shape: Shape, itemsize: int, order: Order | None = None) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in two shapes, less those of length 1."""
    new_axes = (axis for axis, length in enumerate(new) if length != 1)
    old_run: list[int] = []
    new_run: list[int] = []
    old_size = new_size = 1
    for axis, length in enumerate(old):
        if length == 1:
            continue
        old_run.append(axis)
        old_size *= length
        while new_size < old_size:
            new_run.append(next(new_axes))
            new_size *= new[new_run[-1]]
        if new_size == old_size:
            yield old_run, new_run
            old_run, new_run = [], []
