"""Finding the outputs that Winograd's algorithm would round too coarsely, and must leave to the plain sum.

Its error is relative to a whole tile and a whole filter. That is about as good as relative to an output's own
terms, unless the tile holds far more *energy* than the output's window, or one tap outweighs another.

Energy is the sum of the squares of the inputs, each times its channel's *gain*: the sum of the absolute
weights that read the channel. So a channel in large units hides no outlier in another.
"""

import itertools
from functools import reduce
from operator import and_

import numpy as np
from llvmlite import ir

from ....compile.compiler import Generator
from ....compile.value import INDEX, INT32, Value
from ....compile.vector import Builder
from .transforms import Filter

# A tile may have this many times a window's energy. On even data it has 2 to 16 times as much.
MAX_SPREAD, MAX_ROUNDED_SPREAD = 4096, 256
MAX_TAP_RATIO = 64  # between the sums of the absolute weights of two taps of one output
MASK_ROW = 8  # bits for each row of a tile, in a mask of its pixels or outputs


def _add(a: Value, b: Value) -> Value:
    return a + b


def _floor(k: Builder) -> float:
    """Counts as the least square of anything, so that what underflows is never trusted: 2⁻⁸⁴ in float32."""
    return 2.0 ** (np.finfo(k.dtype).minexp * 2 // 3)


def _totals(k: Builder, vectors: list[Value]) -> list[Value]:
    """Vectors in which each lane is the sum of all lanes of one of these. Two share each step."""
    for distance in (16, 8, 4, 2, 1):
        if distance < k.lanes:
            own = [lane + k.lanes * bool(lane & distance) for lane in range(k.lanes)]
            other = [pick ^ distance for pick in own]
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [k.shuffle(a, b, own) + k.shuffle(a, b, other) for a, b in pairs]
    return vectors


@Generator
def weigh_filters(k: Builder, taps: int) -> None:
    """Write each input's gain in one panel. Tells if a filter's taps are uneven, tiny or not finite."""
    panel, gains, inputs, row_bytes, tap_bytes = k.arguments(2, 3, returns=True)
    is_uneven = [k.any(k.splat(0) > 0)]
    with k.loop(row_bytes, step=k.vector_bytes, carry=is_uneven) as column:
        sums = [k.splat(0) for _ in range(taps)]
        with k.loop(inputs, carry=sums) as row:
            start, place = panel + (row * row_bytes + column), gains + row * k.itemsize
            sizes = [k.unary("fabs", k.load(start + tap_bytes * tap)) for tap in range(taps)]
            sums[:] = map(_add, sums, sizes)
            gain = k.across(sum(sizes[1:], sizes[0]), _add)
            k.store(gain + k.select(column > 0, k.broadcast(place), 0), place, 1)
        least, most = sums[0], sums[0]
        for size in sums[1:]:
            least, most = k.at_most(least, size), k.at_least(size, most)
        limits, total = np.finfo(k.dtype), sum(sums[1:], sums[0])
        is_even = (most <= least * MAX_TAP_RATIO) & (least >= float(limits.tiny / limits.eps))
        is_uneven[0] |= k.any(~(is_even & (total <= float(limits.max * limits.eps)) | total.equals(0)))
    k.give(is_uneven[0])


@Generator
def add_gains(k: Builder) -> None:
    """Add up `count` rows of `size` bytes, which is whole vectors."""
    rows, target, count, size = k.arguments(2, 2)
    with k.loop(size, step=k.vector_bytes) as offset:
        total = [k.splat(0)]
        with k.loop(count, carry=total) as row:
            total[0] += k.load(rows + (row * size + offset))
        k.store(total[0], target + offset)


class _Tile:
    """The input of one tile and one group. It may read the rest of each pixel's last vector."""

    def __init__(self, k: Builder, shape: Filter, is_rounded: bool) -> None:
        self._k, self._shape, self._is_rounded = k, shape, is_rounded
        self._source, self._squares, self._gains, self.masks, self._channels, *integers = k.arguments(4, 5)
        self._strides, self._valid = integers[:2], integers[2:]
        self._outputs = [points - taps + 1 for points, taps in zip(shape.points, shape.taps, strict=True)]
        self._spread = MAX_ROUNDED_SPREAD if is_rounded else MAX_SPREAD
        self._energies = k.local(MASK_ROW * (shape.points[0] + 1) * k.itemsize)
        self._limit = k.splat(0)  # its lanes add up to the least energy of a window

    def _pixel(self, row: Value | int, column: Value | int) -> Value:
        return self._source + (self._strides[0] * row + self._strides[1] * column)

    def _is_used(self, channel: Value) -> Value:
        k = self._k
        lanes = k.wrap(ir.VectorType(INT32, k.lanes)(list(range(k.lanes))))
        return lanes < k.spread((self._channels - channel).cast("trunc", INT32))

    def _add_energy(self, energy: Value, squares: Value, channel: Value) -> Value:
        """Rounding to int16 is relative to the inputs as they are, so there every gain is 1."""
        k = self._k
        gain = k.splat(1) if self._is_rounded else k.load(self._gains + channel * k.itemsize)
        return k.select(self._is_used(channel), k.fma(squares * gain, gain, energy), energy)

    def may_have_outliers(self) -> Value:
        """The quick test. Every window holds one of a few pixels, which mostly have energy enough alone."""
        k, shape = self._k, self._shape
        # The last window's centre is the last place that is sure not to be padding.
        along = [
            [k.at_most(valid + ((taps - 1) // 2 - 1), at + taps - 1) for at in range(0, outputs, taps)]
            for outputs, taps, valid in zip(self._outputs, shape.taps, self._valid, strict=True)
        ]
        probes = [self._pixel(*place) for place in itertools.product(*along)]
        energies = [k.splat(_floor(k)), *(k.splat(0) for _ in probes)]
        with k.loop(self._channels, step=k.lanes, carry=energies) as channel:
            offset = channel * k.itemsize
            squares = [k.load(self._squares + offset) + _floor(k)]
            squares += [x * x for x in (k.load(at + offset) for at in probes)]
            energies[:] = [self._add_energy(*pair, channel) for pair in zip(energies, squares, strict=True)]
        self._limit = energies[0] * (1 / self._spread)
        margins = _totals(k, [energy - self._limit for energy in energies[1:]])
        return k.any(~reduce(and_, [margin > 0 for margin in margins]))

    def find_outliers(self) -> list[Value]:
        """The masks of the outputs in doubt, and of those whose windows are not all zeros."""
        k, line, (down, across) = self._k, self._k.with_lanes(MASK_ROW), self._shape.taps
        with k.loop(self._shape.points[0] + 1) as row:
            line.store(line.splat(0), self._energies + row * (MASK_ROW * k.itemsize))
        pixels = [k.index(0)]  # that are not zero
        with k.loop(self._shape.points[0], carry=pixels) as row:
            columns = range(self._shape.points[1])
            energies, sizes = ([k.splat(0) for _ in columns] for _ in range(2))
            found = [energies, sizes]
            with k.loop(self._channels, step=k.lanes, carry=found) as channel:
                for column in columns:
                    x = k.load(self._pixel(row, column) + channel * k.itemsize)
                    found[0][column] = self._add_energy(found[0][column], x * x, channel)
                    found[1][column] += k.select(self._is_used(channel), k.unary("fabs", x), 0)
            for column, (energy, size) in enumerate(zip(*found, strict=True)):
                place = row * MASK_ROW + column
                k.store(k.across(energy, _add), self._energies + place * k.itemsize, 1)
                pixels[0] |= k.any(size.differs(0)).cast("zext", INDEX) << place

        total = k.across(self._limit, _add)
        doubtful, limit = k.index(0), k.shuffle(total, total, [0] * MASK_ROW)
        occupied, taps = k.index(0), [i * MASK_ROW + j for i in range(down) for j in range(across)]
        for tap in taps:
            occupied |= pixels[0] >> tap
        for first in range(0, self._outputs[0] * MASK_ROW, MASK_ROW):
            terms = [line.load(self._energies + (first + tap) * k.itemsize) for tap in taps]
            is_doubtful = ~(sum(terms[1:], terms[0]) > limit)
            doubtful |= (
                k.wrap(k.ir.bitcast(is_doubtful.raw, ir.IntType(MASK_ROW))).cast("zext", INDEX) << first
            )
        return [k.select(pixels[0].differs(0), doubtful, 0), occupied]  # a tile of zeros is exact


@Generator
def screen_tile(k: Builder, shape: Filter, is_rounded: bool) -> None:
    """Write two masks of a tile's outputs: those that need the plain sum, and those that may have terms.

    It takes the tile, its squares, the gains and the masks; the channels, two strides, and the valid rows
    and columns. A NaN or an infinity, or a value whose square overflows, puts all of the tile in doubt.
    """
    tile, masks = _Tile(k, shape, is_rounded), [k.index(0), k.index(-1)]
    with k.when(tile.may_have_outliers(), carry=masks):
        masks[:] = tile.find_outliers()
    for i, mask in enumerate(masks):
        k.write(mask, tile.masks + 8 * i)
