"""8-bit products by `pmaddubsw`, kept exact, for x86 CPUs without VNNI. It is a quarter faster than int16.

That instruction adds two products of an unsigned byte and a signed one, and saturates. It cannot, whatever
the weights, if the two inputs are together at most 255. Real activations crowd around their zero point, so
nearly all pairs are like that once the zero point has been *shifted* low enough. `split_outliers` sets the
other pairs aside, and the tile multiplies those few as int16.

Widening each result takes a multiplier too. But the results of two or four words can be added in int16 first,
where all inputs that meet in it are together at most 255, as they mostly are after a ReLU. That gains 15% or
25%. Twice as many can be added where a panel's weights have seven bits, as they do with `reduce_range`.

A split run takes as much room as in int16. It has its bytes, with zeros for what was set aside; a header of
two int32; and for each pair aside, its number and its two int16. The first of the header is the count of
those pairs, with a flag for each number of words that cannot be added. The second is the shift.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir

from ...compile.compiler import Generator
from ...compile.value import INDEX, INT32, Value, element_type
from ...compile.vector import Builder, typed
from .dots import Pairs, Quads, added_in_place, multiply_bytes, settled
from .epilogue import Region, Sums
from .generator import UNROLL, ByRows, Tile

UNIT = 16  # a run is a multiple of so many elements
TOO_MANY = 1 << 40  # what `split_outliers` returns at once when a run has no room for its pairs
_MAX_PAIR = 255
_NARROW = 64  # the largest size of weights with which twice as many results fit in int16
_NOT_TWO, _NOT_FOUR = 1 << 29, 1 << 28
_COUNT = _NOT_FOUR - 1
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

    def narrowed(x: Value) -> list[Value]:
        """As bytes, and the sum of each pair of those."""
        octets = k.at_most(k.at_least(x, 0), 255).cast("trunc", element_type(_UINT8))
        pairs = k.wrap(k.ir.bitcast(octets.raw, ir.VectorType(element_type(_INT16), x.raw.type.count // 2)))
        return [octets, (pairs & 255) + (pairs >> 8 & 255)]

    def set_aside(x: Value, at: Value, start: Value, place: Value, end: Value) -> list[Value]:
        """What is left of `x`, `narrowed`, and the new end of the entries."""
        half = k.with_lanes(x.raw.type.count // 2)
        pairs = k.wrap(k.ir.bitcast(x.raw, half.vector))
        # As unsigned numbers, negative elements are too large.
        is_aside = (pairs & 0xFFFF) + (pairs >> 16 & 0xFFFF) > _MAX_PAIR
        kept = k.wrap(k.ir.bitcast(k.select(~is_aside, pairs, 0).raw, x.raw.type))
        state = [end, k.wrap(k.ir.bitcast(is_aside.raw, ir.IntType(half.lanes))).cast("zext", INDEX)]
        with k.while_nonzero(state):
            entry, bits = state
            with k.ir.if_then((entry + _ENTRY > 2 * depth).raw):
                k.give(k.index(TOO_MANY))
            number = (at >> 1) + k.wrap(k.ir.cttz(bits.raw, ir.IntType(1)(1)))
            k.write(number.cast("trunc", INT32), place + entry)
            k.write(shifted(start, 2 * number, 2), place + entry + 4)
            state[:] = entry + _ENTRY, bits & bits - 1
        return [*narrowed(kept), state[0]]

    def some(count: int, at: Value, start: Value, place: Value, state: list[Value]) -> None:
        """`state` is the end of the entries, and the bits of all sums over two words and over four."""
        half, x = k.with_lanes(count // 2), shifted(start, at, count)
        found = [*narrowed(x), state[0]]
        low, high = (k.shuffle(x, x, range(first, first + half.lanes)) for first in (0, half.lanes))
        with k.when(half.any(((low | high | found[1]) & ~_MAX_PAIR).differs(0)), carry=found):
            found[:] = set_aside(x, at, start, place, state[0])
        octets, sums, state[0] = found
        k.write(octets, place + at)
        for i in (1, 2):
            sums += k.shuffle(sums, sums, [lane ^ 1 << i for lane in range(half.lanes)])
            state[i] |= k.shuffle(sums, sums, [lane % half.lanes for lane in range(UNIT)])

    with k.loop(runs, carry=total) as run:
        start, place, wide = (
            source + run * source_pitch,
            target + run * pitch,
            typed(k.with_lanes(UNIT), _INT16),
        )
        state = [depth + _ENTRY, wide.splat(0), wide.splat(0)]
        bulk = depth & -(2 * UNIT)
        with k.loop(bulk, step=2 * UNIT, carry=state) as at:
            some(2 * UNIT, at, start, place, state)
        with k.when(bulk < depth, carry=state):
            some(UNIT, bulk, start, place, state)
        count = header = (state[0] - depth) // _ENTRY - 1
        for flag, bits in zip((_NOT_TWO, _NOT_FOUR), state[1:], strict=True):
            header |= k.select(wide.any(bits > _MAX_PAIR), k.index(flag), 0)
        k.write(header.cast("trunc", INT32), place + depth)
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
        # Each sum has a second in int16. Beside them go a word's weights, the input and a product.
        vectors = len(k.counts(tile.columns))
        rows = min(tile.rows, max(1, (k.isa.registers - vectors - 2) // (2 * vectors)))
        super().__init__(k, replace(tile, rows=rows, prefetch_lines=2 * tile.prefetch_lines, **quads))
        self.together = 1  # words whose results are added in int16
        walk = self.walk
        walk.depth, walk.words, walk.ahead_step = walk.depth >> 1, walk.words >> 1, 2 * walk.ahead_step
        self.pair_row = 2 * tile.panel_width  # bytes
        self.ones = walk.spare + walk.words * (2 * self.pair_row)  # there is no register for them
        self.offsets = self.ones + k.vector_bytes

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
        k.write(typed(k.widened(2), _INT16).splat(1), self.ones)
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

    def _add_words(self, sums: Sums, sources: list[Value], start: Value, weights: Value) -> None:
        k, dot, (_, b_step) = self.k, self.tile.dot, self._steps()
        shorts: Sums = [[] for _ in sums]
        for word in range(UNROLL):
            row = list(self._load_row(weights + word * b_step))
            for totals, so_far, source in zip(sums, shorts, sources, strict=True):
                x = dot.broadcast(k, source + (start + 4 * word), _UINT8)
                products = [multiply_bytes(k, x, w) for w in row]
                so_far[:] = (
                    added_in_place(k, so_far, products)
                    if word % self.together
                    else [settled(k, x, in_order=True) for x in products]
                )
                if (word + 1) % self.together == 0:
                    totals[:] = _PAIRS.add_row(k, k.read(self.ones, so_far[0].raw.type), so_far, totals)

    def _start(self, region: Region) -> Sums:
        k = self.k
        return [
            [x + k.load(self.offsets + j * k.vector_bytes) for j, x in enumerate(row)]
            for row in super()._start(region)
        ]

    def _add_run(self, state: list[Any], sources: list[Value]) -> None:
        """A run is whole groups of UNROLL words."""
        k, pairs = self.k, state[1] + self.to_pairs
        places = [source + 4 * self.walk.depth for source in sources]
        headers = reduce(Value.__or__, (k.read(place, INT32) for place in places))
        takes_two, takes_four = ((headers & flag).equals(0) for flag in (_NOT_TWO, _NOT_FOUR))
        takes_two, takes_four = takes_two | self.is_narrow, takes_four | takes_two & self.is_narrow
        for self.together, is_chosen in ((1, ~takes_two), (2, takes_two & ~takes_four), (4, takes_four)):
            with k.when(is_chosen, carry=state):
                self._in_order(state, sources)
        with k.when((headers & _COUNT).differs(0), carry=state[0]):
            for sums, place in zip(state[0], places, strict=True):
                self._add_aside(sums, place, pairs)

    def _add_aside(self, sums: list[Value], header: Value, pairs: Value) -> None:
        k = self.k
        with k.loop((k.read(header, INT32) & _COUNT).cast("zext", INDEX), carry=sums) as i:
            entry = header + (i + 1) * _ENTRY
            row = pairs + k.read(entry, INT32).cast("zext", INDEX) * self.pair_row
            weights = [_PAIRS.load(k, row + 2 * j * k.lanes, _INT8, k.lanes) for j in range(len(sums))]
            sums[:] = _PAIRS.add_row(k, _PAIRS.broadcast(k, entry + 4, _INT16), weights, sums)


@Generator
def by_split_rows(k: Builder, tile: Tile) -> None:
    """For a tile that widens int8 panels to pairs: the kernel that gives the same from its A split."""
    _Split(k, tile).emit()
