"""8-bit products by `pmaddubsw`, kept exact, for x86 CPUs without VNNI. It is a quarter faster than int16.

That instruction adds two products of an unsigned byte and a signed one, and saturates. It cannot, whatever
the weights, if the two inputs are together at most 256. Real activations crowd around their zero point, so
nearly all pairs are like that once the zero point has been *shifted* low enough. `sift` sets the other pairs
aside, and the tile multiplies those few as int16.

A sifted run takes as much room as in int16: its bytes, with zeros for what was set
aside; a header of two int32, the count and the shift; and for each pair aside, its number and its two int16.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir

from .compiler import Generator
from .dots import Pairs, Quads, multiply_bytes
from .epilogue import Region, Sums
from .tile import ByRows, Tile
from .value import INDEX, INT32, Value, element_type
from .vector import Builder, typed

UNIT = 16  # a run is a multiple of so many elements
TOO_MANY = 1 << 40  # what `sift` returns at once when a run has no room for its pairs
_MAX_PAIR = 256  # times -128 it is the lowest int16
_CENTRE = 80  # the highest zero point after the shift: 80 steps fit below it, and 96 for a pair above
_ENTRY = 8  # bytes of the header, and of a pair that is aside
_UINT8, _INT8, _INT16 = map(np.dtype, (np.uint8, np.int8, np.int16))
_PAIRS = Pairs(False)


@Generator
def sift(k: Builder, dtype: np.dtype, stored: np.dtype) -> None:
    """Sift `runs` runs of `depth` elements, and count the pairs aside. They may be `stored` as int16."""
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
            with k.when(last > 2 * depth):
                k.give(k.index(TOO_MANY))
                k.ir.position_at_end(k.ir.append_basic_block())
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
    """Four products of sifted bytes and signed ones."""

    def add(self, k: Builder, x: Value, w: Value, total: Value) -> Value:
        return self.add_row(k, x, [w], [total])[0]

    def add_row(self, k: Builder, x: Value, weights: list[Value], totals: list[Value]) -> list[Value]:
        products = [multiply_bytes(k, x, w) for w in weights]
        return _PAIRS.add_row(k, products[0].like(1), products, totals)


class _Sifted(ByRows):
    def __init__(self, k: Builder, tile: Tile) -> None:
        vectors = len(k.counts(tile.columns))
        # Beside the sums go a row of weights, an input, a product, and the ones by which that is widened.
        rows = min(tile.rows, (k.isa.registers - vectors - 3) // vectors)
        quads: dict[str, Any] = {"dot": _Bytes(False, False), "input_dtype": _UINT8, "wide_dtype": _INT8}
        super().__init__(k, replace(tile, rows=rows, prefetch_lines=2 * tile.prefetch_lines, **quads))
        walk = self.walk
        walk.depth, walk.words, walk.ahead_step = walk.depth >> 1, walk.words >> 1, 2 * walk.ahead_step
        self.pair_row = 2 * tile.panel_width  # bytes
        self.offsets = walk.spare + walk.words * (2 * self.pair_row)

    def _widen(self, panel: Value) -> Value:
        """Weave the rows of pairs into rows of quads. After them go the sums that undo the shift."""
        k, walk, vectors = self.k, self.walk, range(len(self.counts))
        self.to_pairs = panel.cast("ptrtoint", INDEX) - walk.spare.cast("ptrtoint", INDEX)
        halves = ir.VectorType(element_type(_INT16), k.lanes)
        weave = [lane + side for lane in range(k.lanes) for side in (0, k.lanes)]
        with k.loop(walk.words * (2 * self.pair_row), step=2 * self.pair_row) as at:
            for j in vectors:
                first, second = (
                    k.read(panel + at + (row + 2 * j * k.lanes), halves) for row in (0, self.pair_row)
                )
                k.write(k.shuffle(first, second, weave), walk.spare + at + j * k.vector_bytes)
        shift, sums = k.read(walk.a + 4 * walk.depth + 4, INT32), [k.splat(0) for _ in vectors]
        with k.when(shift.differs(0), carry=sums), k.loop(walk.words, carry=sums) as word:
            weights = list(self._load_row(walk.spare + word * (2 * self.pair_row)))
            sums[:] = self.tile.dot.add_row(k, weights[0].like(1), weights, sums)
        for j in vectors:
            k.store(sums[j] * k.spread(shift), self.offsets + j * k.vector_bytes)
        return walk.spare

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
def by_sifted_rows(k: Builder, tile: Tile) -> None:
    """For a tile that widens int8 panels to pairs: the kernel that gives the same from its A sifted."""
    _Sifted(k, tile).emit()
