"""The kernel of RoiAlign, which pools samples from the bins of regions. A row is the channels of one bin."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...compile.compiler import Generator
from ...compile.value import INDEX, INT32, Value
from ...compile.vector import Builder
from .frame import Rows, maximum
from .scalar_functions import floor

_VECTORS = 8  # of channels that share the finding of a sample


class _Samples:
    """Those of one bin along one axis. Every lane of a vector holds the same number."""

    def __init__(self, rows: Rows, axis: int, region: Value, bin_number: Value, is_shifted: bool) -> None:
        k = self._k = rows.k
        self._size, self._stride, bins = (rows.parameter(3 + 3 * axis + i) for i in range(3))
        wanted, self._length = rows.parameter(2), self._float(self._size)
        low, high = (k.broadcast(region + (corner - axis) * k.itemsize) for corner in (1, 3))
        extent = (high - low if is_shifted else k.at_least(high - low, 1)) / self._float(bins)
        self._start = (low - 0.5 if is_shifted else low) + k.broadcast(bin_number) * extent
        self.count = k.select(wanted > 0, self._float(wanted), k.select(extent > 0, -floor(k, -extent), 0))
        self._spacing = extent / self.count
        # Samples whose count follows from the extent are over half a pixel apart. So however large a region
        # is, only so many of them can meet the image.
        visited = k.at_most(self.count, self._float(k.select(wanted > 0, wanted, 2 * self._size + 8)))
        first = k.at_most(floor(k, (-1 - self._start) / self._spacing) - 1, self.count - visited)
        self._first, self._visited = k.select(first > 0, first, 0), self._integer(visited)

    def _float(self, number: Value) -> Value:
        return self._k.spread(number.cast("sitofp", self._k.vector.element))

    def _integer(self, x: Value) -> Value:
        return self._k.wrap(self._k.ir.extract_element(x.raw, INT32(0))).cast("fptosi", INDEX)

    @contextmanager
    def each(self, carry: list[Any]) -> Iterator[list[tuple[Value, Value]]]:
        """For each sample that meets the image: the offsets and the weights of the pixels on either side."""
        k = self._k
        with k.loop(self._visited, carry=carry) as number:
            position = self._start + (self._first + self._float(number) + 0.5) * self._spacing
            meets = k.any((position >= -1) & (position <= self._length)) & (self._size > 0)
            with k.when(meets, carry=carry):
                position = k.at_most(k.at_least(position, 0), self._length - 1)
                below = k.at_most(self._integer(position), self._size - 1)
                above, past = k.at_most(below + 1, self._size - 1), position - self._float(below)
                yield [(below * self._stride, 1 - past), (above * self._stride, past)]


@Generator
def region_rows(k: Builder, width: int, mode: str, is_shifted: bool) -> None:
    """The operands are the result, the images, the region, its image's number, the bin's row and column, and
    a flag to raise if there is no such image.

    The parameters are the images' count and stride, the samples along a side of a bin (0 for about one to a
    pixel), and for both axes the size, the stride and the number of bins. A sample outside the image is 0.
    """
    rows = Rows(k, 7, width)
    with rows.each_row() as (y, x, region, image_number, *bin_numbers, flag):
        image = k.load_index(image_number)
        is_inside = (image >= 0) & (image < rows.parameter(0))
        with k.when(~is_inside):
            k.write(k.index(1), flag)
        down, across = (_Samples(rows, axis, region, at, is_shifted) for axis, at in enumerate(bin_numbers))
        count = k.at_least(down.count * across.count, 1)

        def compute(at: Value, vectors: int) -> None:
            start = x + (image * rows.parameter(1) + at * k.itemsize)
            # The totals, and how many samples they have seen.
            state: list[Any] = [[k.splat(0 if mode == "avg" else -float("inf"))] * vectors, k.index(0)]
            with down.each(state) as lines, across.each(state) as columns:
                for line, line_weight in lines:
                    for column, column_weight in columns:
                        state[0] = combined(state[0], start + (line + column), line_weight * column_weight)
                state[1] += 1
            has_zeros = k.spread(state[1].cast("sitofp", k.vector.element)) < count
            for number, total in enumerate(state[0]):
                total = total / count if mode == "avg" else k.select(has_zeros, k.at_least(total, 0), total)
                rows.store(total, y + at * k.itemsize + number * k.vector_bytes)

        def combined(totals: list[Value], pixel: Value, weight: Value) -> list[Value]:
            """ONNX takes the largest of the weighted pixels, without adding up the four of a sample."""
            values = (rows.load(k, pixel + number * k.vector_bytes) for number in range(len(totals)))
            return [
                k.fma(value, weight, total) if mode == "avg" else maximum(k, total, value * weight)
                for value, total in zip(values, totals, strict=True)
            ]

        with k.when(is_inside):
            rows.in_groups(_VECTORS, compute)
