"""Winograd's transforms of one tile, vectorised over channels.

Each is `left @ tile @ right.T`, in two passes through a small buffer, so that a pass fits in registers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np

from ....compile.compiler import Generator
from ....compile.value import Value
from ....compile.vector import Builder
from ...tile.epilogue import Epilogue, Finisher, Region
from .toom_cook import Matrix, Transforms, transforms

_SLICE = 256  # bytes of channels that go through the buffer together


@dataclass(frozen=True)
class Filter:
    """The points and taps along the height and the width."""

    points: tuple[int, int]
    taps: tuple[int, int]
    is_whole: bool = False  # for integers

    @property
    def matrices(self) -> tuple[Transforms, Transforms]:
        down, across = (transforms(*axis, self.is_whole) for axis in zip(self.points, self.taps, strict=True))
        return down, across

    @property
    def divisor(self) -> int:
        return math.prod(axis.divisor for axis in self.matrices)

    @property
    def lost_bits(self) -> int:
        """Sums wrap, so a result is exact only if it leaves this many of 32 bits for the divisor's twos."""
        return (self.divisor & -self.divisor).bit_length() - 1


def _dot(k: Builder, row: Sequence[Fraction], values: Sequence[Value]) -> Value:
    terms = sorted(((c, x) for c, x in zip(row, values, strict=True) if c), key=lambda term: term[0] != 1)
    (first, total), *rest = terms
    total = total if first == 1 else total * float(first)
    for c, x in rest:
        total = _add_multiple(k, total, c, x)
    return total


def _add_multiple(k: Builder, total: Value, c: Fraction, x: Value) -> Value:
    if abs(c) == 1:
        return total + x if c == 1 else total - x
    return k.fma(x, float(c), total)


def _evaluate(k: Builder, matrix: Matrix, values: list[Value]) -> list[Value]:
    """`matrix @ values`, where rows 1 and 2, 3 and 4 ... belong to ±p, and differ only in some signs."""
    results = [_dot(k, matrix[0], values)]
    for plus, minus in zip(matrix[1:-1:2], matrix[2:-1:2], strict=True):
        even = _dot(k, [a if a == b else Fraction(0) for a, b in zip(plus, minus, strict=True)], values)
        flipping = [a if a != b else Fraction(0) for a, b in zip(plus, minus, strict=True)]
        factor = next(c for c in reversed(flipping) if c)
        odd = _dot(k, [c / factor for c in flipping], values)
        results += [_add_multiple(k, even, factor, odd), _add_multiple(k, even, -factor, odd)]
    return [*results, _dot(k, matrix[-1], values)] if len(matrix) > 1 else results


def _interpolate(k: Builder, matrix: Matrix, values: list[Value]) -> list[Value]:
    """`matrix @ values`, where the columns pair up: even rows add a pair's values, odd rows subtract them."""
    if len(values) == 1:
        return values
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    folded = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _dot(k, [row[0], *row[1:-1:2], row[-1]], [values[0], *folded[i % 2], values[-1]])
        for i, row in enumerate(matrix)
    ]


class _Sandwich:
    """The two passes."""

    def __init__(self, k: Builder, apply: Callable[..., list[Value]], left: Matrix, right: Matrix) -> None:
        self._k, self._apply, self._left, self._right = k, apply, left, right
        self._columns = len(right[0])
        self._buffer = k.local(len(left) * self._columns * _SLICE)

    def down(
        self,
        source: Value,
        strides: tuple[Value, Value],
        size: Value,
        count: int | None = None,
        dtype: np.dtype | None = None,
        shift: int = 0,
        squares: Value | None = None,
    ) -> None:
        """Transform each column of a tile of `dtype` plus `shift`, to `size` bytes of channels.

        `squares` gets each channel's sum of squares, which costs least while the inputs are in registers.
        """
        k = self._k
        growth = k.itemsize // (dtype or k.dtype).itemsize
        rows = [strides[0] * row for row in range(len(self._left[0]))]
        with k.loop(size, step=k.vector_bytes) as offset:
            total = [] if squares is None else [k.splat(0)]
            with k.loop(self._columns, carry=total) as column:
                top = source + (offset // growth + column * strides[1])
                inputs = [k.load(top + row, count, dtype) for row in rows]
                if total:
                    total[0] += reduce(lambda sum_, x: k.fma(x, x, sum_), inputs[1:], inputs[0] * inputs[0])
                values, place = self._apply(k, self._left, inputs), self._buffer + (offset + column * _SLICE)
                for row, (x, factors) in enumerate(zip(values, self._left, strict=True)):
                    x = x + float(shift * sum(factors)) if shift * sum(factors) else x
                    k.store(x, place + row * self._columns * _SLICE)
            if squares is not None:
                k.store(total[0], squares + offset)

    def across(self, row: Value, offset: Value) -> list[Value]:
        """One row of the result."""
        start = self._buffer + (row * (self._columns * _SLICE) + offset)
        return self._apply(
            self._k, self._right, [self._k.load(start + j * _SLICE) for j in range(self._columns)]
        )


@Generator
def to_planes(k: Builder, shape: Filter, operand: str, dtype: np.dtype) -> None:
    """Transform a tile of "data", or a "weight" filter: `size` bytes of whole vectors go to each plane.

    Unsigned bytes are made signed, less 128, which halves the largest result. Of data in floats, each
    channel's sum of squares goes to `squares`.
    """
    source, planes, squares, size, row_stride, column_stride, plane_stride = k.arguments(3, 4)
    left, right = (getattr(matrices, operand) for matrices in shape.matrices)
    sandwich = _Sandwich(k, _evaluate, left, right)
    with k.loop(size, step=_SLICE) as first:
        part = k.at_most(size - first, _SLICE)
        start, shift = source + first // (k.itemsize // dtype.itemsize), -128 if dtype.kind == "u" else 0
        totals = squares + first if operand == "data" and not shape.is_whole else None
        sandwich.down(start, (row_stride, column_stride), part, None, dtype, shift, totals)
        with k.loop(len(left)) as row:
            start = planes + (first + row * plane_stride * len(right))
            targets = [start + plane_stride * column for column in range(len(right))]
            with k.loop(part, step=k.vector_bytes) as offset:
                for x, target in zip(sandwich.across(row, offset), targets, strict=True):
                    k.store(x, target + offset)


@Generator
def from_planes(k: Builder, shape: Filter, epilogue: Epilogue, count: int, checks: bool) -> None:
    """Transform a tile of products to `rows` by `columns` outputs, from channel `skipped` on.

    `size` is in bytes of whole vectors, of which `count` lanes are used. With `checks`, it tells if a sum
    was not finite. Integers come in `slices` sets of planes, each from so little of the depth that its result
    is exact.
    """
    planes, sums, operands, *integers = k.arguments(3, 9, returns=True)
    skipped, size, plane_stride, rows, columns, row_stride, column_stride, slices, slice_stride = integers
    left, right = (matrices.output for matrices in shape.matrices)
    sandwich, finisher = _Sandwich(k, _interpolate, left, right), Finisher(k, epilogue, operands)
    partial, strides = (
        k.local(len(left) * len(right) * _SLICE * shape.is_whole),
        (plane_stride * shape.points[1], plane_stride),
    )
    # Columns past the last fall on it, and it is stored after them.
    places = [k.at_most(k.index(column), columns - 1) * column_stride for column in range(len(right))][::-1]

    def finish(values: list[Value], row: Value, offset: Value) -> None:
        channel = offset // k.itemsize
        line = sums + (row * row_stride + channel * epilogue.output_dtype.itemsize)
        finisher.store(
            [[x] for x in reversed(values)], Region([line + at for at in places], [count], skipped + channel)
        )

    def add_slice(values: list[Value], index: Value, row: Value, first: Value, offset: Value) -> None:
        odd = shape.divisor >> shape.lost_bits
        inverse = (pow(odd, -1, 1 << 32) + (1 << 31)) % (1 << 32) - (1 << 31)
        values = [x * inverse >> shape.lost_bits for x in values]
        waiting = [partial + ((row * len(right) + j) * _SLICE + offset) for j in range(len(right))]
        with k.when(index > 0, carry=values):
            values[:] = [x + k.load(at) for x, at in zip(values, waiting, strict=True)]
        with k.when(index + 1 < slices):
            for x, at in zip(values, waiting, strict=True):
                k.store(x, at)
        with k.when(slices.equals(index + 1)):
            finish(values, row, first + offset)

    poison = [k.splat(0)]  # zero, until it meets a NaN or an infinity
    with (
        k.loop(size, step=_SLICE, carry=poison) as first,
        k.loop(slices if shape.is_whole else 1, carry=poison) as index,
    ):
        part = k.at_most(size - first, _SLICE)
        sandwich.down(planes + (index * slice_stride + first), strides, part, count)
        with k.loop(rows, carry=poison) as row, k.loop(part, step=k.vector_bytes, carry=poison) as offset:
            values = sandwich.across(row, offset)
            if shape.is_whole:
                add_slice(values, index, row, first, offset)
            else:
                if checks:
                    poison[0] = k.fma(sum(values[1:], values[0]), 0, poison[0])
                finish(values, row, first + offset)
    k.give(k.any(poison[0].differs(0)))
