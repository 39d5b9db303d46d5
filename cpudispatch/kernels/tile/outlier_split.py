"""8-bit products by `pmaddubsw`, kept exact, for x86 CPUs without VNNI. It is a quarter faster than int16.

That instruction adds two products of an unsigned byte and a signed one, and saturates. It cannot, whatever
the weights, if the two inputs are together at most 255. Real activations crowd around their zero point, so
nearly all pairs are like that once the zero point has been *shifted* low enough. `split_outliers` sets the
other pairs aside, and the tile multiplies those few as int16. Where a panel's weights have seven bits, as
quantizers make them with `reduce_range`, two results are added in int16 before they are widened, which gains
a tenth.

A split run takes as much room as in int16. It has its bytes, with zeros for what was set aside; a header of
two int32, the count and the shift; and for each pair aside, its number and its two int16.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from ...compile.compiler import Generator
from ...compile.value import INDEX, INT32, Value, element_type
from ...compile.vector import Builder, typed
from .dots import Pairs, Quads, multiply_bytes
from .epilogue import Region, Sums
from .generator import UNROLL, ByRows, Tile

UNIT = 16  # a run is a multiple of so many elements
TOO_MANY = 1 << 40  # what `split_outliers` returns at once when a run has no room for its pairs
_MAX_PAIR = 255
_NARROW = 64  # the largest size of weights with which two results fit in int16
_CENTRE = 80  # the highest zero point after the shift: 80 steps fit below it, and 95 for a pair above
_ENTRY = 8  # bytes of the header, and of a pair that is aside
_UINT8, _INT8, _INT16 = map(np.dtype, (np.uint8, np.int8, np.int16))
_PAIRS = Pairs(False)


@Generator
def split_outliers(k: Builder, dtype: np.dtype, stored: np.dtype) -> None:
    """Split `runs` runs of `depth` elements, and count the pairs aside. They may be `stored` as int16."""
    source, target, zero, runs, depth, source_pitch, pitch = k.arguments(3, 4, returns=True)
    zero = k.read(zero, element_type(dtype)).cast("sext" if dtype.kind == "i" else "zext", INT32)
    shift, total = k.at_least(zero - _CENTRE, int(np.iinfo(dtype).min)), [k.index(0)]

    def shifted(start: Value, at: Value, count: int) -> Value:
        shorts = typed(k.with_lanes(count), _INT16)
        x = shorts.load(start + at * stored.itemsize, dtype=stored)
        return x - shorts.spread(shift.cast("trunc", element_type(_INT16)))

    def some(count: int, at: Value, start: Value, place: Value, end: list[Value]) -> None:
        half, x = k.with_lanes(count // 2), shifted(start, at, count)
        pairs = k.wrap(k.ir.bitcast(x.raw, half.vector))
        # As unsigned numbers, negative elements are too large.
        is_aside = (pairs & 0xFFFF) + (pairs >> 16 & 0xFFFF) > _MAX_PAIR
        kept = k.wrap(k.ir.bitcast(k.select(~is_aside, pairs, 0).raw, x.raw.type))
        k.write(k.at_most(k.at_least(kept, 0), 255).cast("trunc", element_type(_UINT8)), place + at)
        bits = [k.wrap(k.ir.bitcast(is_aside.raw, ir.IntType(half.lanes))).cast("zext", INDEX)]
        with k.when(bits[0].differs(0), carry=end):
            last = end[0] + _ENTRY * k.wrap(k.ir.ctpop(bits[0].raw))
            with k.ir.if_then((last > 2 * depth).raw):
                k.give(k.index(TOO_MANY))
            with k.loop(last, start=end[0], step=_ENTRY, carry=bits) as entry:
                number = (at >> 1) + k.wrap(k.ir.cttz(bits[0].raw, ir.IntType(1)(1)))
                k.write(number.cast("trunc", INT32), place + entry)
                k.write(shifted(start, 2 * number, 2), place + entry + 4)
                bits[0] &= bits[0] - 1
            end[0] = last

    with k.loop(runs, carry=total) as run:
        start, place, end = source + run * source_pitch, target + run * pitch, [depth + _ENTRY]
        bulk = depth & -(2 * UNIT)
        with k.loop(bulk, step=2 * UNIT, carry=end) as at:
            some(2 * UNIT, at, start, place, end)
        with k.when(bulk < depth, carry=end):
            some(UNIT, bulk, start, place, end)
        count = (end[0] - depth) // _ENTRY - 1
        k.write(count.cast("trunc", INT32), place + depth)
        k.write(shift, place + depth + 4)
        total[0] += count
    k.give(total[0])


@dataclass(frozen=True)
class _Bytes(Quads):
    """Four products of split bytes and signed ones."""

    def add(self, k: Builder, x: Value, w: Value, total: Value) -> Value:
        return self.add_row(k, x, [w], [total])[0]

    def add_row(self, k: Builder, x: Value, weights: list[Value], totals: list[Value]) -> list[Value]:
        return _widened(k, [multiply_bytes(k, x, w) for w in weights], totals)


def _widened(k: Builder, shorts: list[Value], totals: list[Value]) -> list[Value]:
    """Each total plus the two int16 in its lane."""
    return _PAIRS.add_row(k, shorts[0].like(1), shorts, totals)


class _Split(ByRows):
    def __init__(self, k: Builder, tile: Tile) -> None:
        quads: dict[str, Any] = {"dot": _Bytes(False, False), "input_dtype": _UINT8, "wide_dtype": _INT8}
        super().__init__(k, replace(tile, prefetch_lines=2 * tile.prefetch_lines, **quads))
        self.together = 1  # words whose results are added in int16
        walk = self.walk
        walk.depth, walk.words, walk.ahead_step = walk.depth >> 1, walk.words >> 1, 2 * walk.ahead_step
        self.pair_row = 2 * tile.panel_width  # bytes
        self.offsets = walk.spare + walk.words * (2 * self.pair_row)

    def _widen(self, panel: Value) -> Value:
        """Weave the rows of pairs into rows of quads, and see whether the weights are narrow."""
        k, walk, width = self.k, self.walk, self.tile.panel_width
        self.to_pairs = panel.cast("ptrtoint", INDEX) - walk.spare.cast("ptrtoint", INDEX)
        pairs, octets = typed(k.with_lanes(width), _INT16), typed(k.with_lanes(2 * width), _INT8)
        weave, ends = [column + side for column in range(width) for side in (0, width)], [octets.splat(0)] * 2
        with k.loop(walk.words * (2 * self.pair_row), step=2 * self.pair_row, carry=ends) as at:
            places = panel + at, panel + at + self.pair_row
            for x in map(octets.load, places):
                ends[:] = k.at_most(ends[0], x), k.at_least(ends[1], x)
            k.write(k.shuffle(pairs.load(places[0]), pairs.load(places[1]), weave), walk.spare + at)
        self.is_narrow = ~octets.any((ends[0] < -_NARROW) | (ends[1] > _NARROW))
        self._store_offsets()
        return walk.spare

    def _store_offsets(self) -> None:
        """After the quads goes what the shift takes from each column's sums."""
        k, walk, vectors = self.k, self.walk, range(len(self.counts))
        shift, sums = k.read(walk.a + 4 * walk.depth + 4, INT32), [k.splat(0) for _ in vectors]
        with k.when(shift.differs(0), carry=sums), k.loop(walk.words, carry=sums) as word:
            weights = list(self._load_row(walk.spare + word * (2 * self.pair_row)))
            sums[:] = self.tile.dot.add_row(k, weights[0].like(1), weights, sums)
        for j in vectors:
            k.store(sums[j] * k.spread(shift), self.offsets + j * k.vector_bytes)

    def _down_panel(self, column: Value | int, weights: Value, ahead: list[Value]) -> None:
        k, tile, vectors = self.k, self.tile, len(self.counts)
        for together, is_chosen in ((1, ~self.is_narrow), (2, self.is_narrow)):
            # Beside the sums go each word's weights and input, the ones, and products that replace no input.
            room = k.isa.registers - together * (vectors + 1) - 1 - (vectors + together - 2)
            self.tile, self.together = replace(tile, rows=min(tile.rows, max(1, room // vectors))), together
            with k.when(is_chosen):
                super()._down_panel(column, weights, list(ahead))

    def _add_words(self, sums: Sums, sources: list[Value], start: Value, weights: Value) -> None:
        k, dot, (_, b_step) = self.k, self.tile.dot, self._steps()
        for first in range(0, UNROLL, self.together):
            words = range(first, first + self.together)
            columns = list(zip(*(self._load_row(weights + word * b_step) for word in words), strict=True))
            for row, source in zip(sums, sources, strict=True):
                xs = [dot.broadcast(k, source + (start + 4 * word), _UINT8) for word in words]
                shorts = [reduce(Value.__add__, map(partial(multiply_bytes, k), xs, ws)) for ws in columns]
                row[:] = _widened(k, shorts, row)

    def _start(self, region: Region) -> Sums:
        k = self.k
        return [
            [x + k.load(self.offsets + j * k.vector_bytes) for j, x in enumerate(row)]
            for row in super()._start(region)
        ]

    def _add_run(self, state: list[Any], sources: list[Value]) -> None:
        k, pairs = self.k, state[1] + self.to_pairs
        super()._add_run(state, sources)
        headers = [source + 4 * self.walk.depth for source in sources]
        for sums, header in zip(state[0], headers, strict=True):
            with k.loop(k.read(header, INT32).cast("zext", INDEX), carry=sums) as i:
                entry = header + (i + 1) * _ENTRY
                row = pairs + k.read(entry, INT32).cast("zext", INDEX) * self.pair_row
                weights = [_PAIRS.load(k, row + 2 * j * k.lanes, _INT8, k.lanes) for j in range(len(sums))]
                sums[:] = _PAIRS.add_row(k, _PAIRS.broadcast(k, entry + 4, _INT16), weights, sums)


@Generator
def by_split_rows(k: Builder, tile: Tile) -> None:
    """For a tile that widens int8 panels to pairs: the kernel that gives the same from its A split."""
    _Split(k, tile).emit()
