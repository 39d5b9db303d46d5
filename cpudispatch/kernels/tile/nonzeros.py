"""The tile that leaves out the products with an input of zero. After a ReLU that is half of them.

Rows have their zeros in different places, so it is one row high, and as wide as several panels. Each weight
is then loaded for a single product, and has to be in L1. So all rows pass one *slice* of the depth before the
next begins, and their sums wait in `spare`. A row's part of a slice is compared with zero, which gives a word
of bits, and the loop takes one set bit at a time.

Products are added in the dense tile's order, and adding 0 times a finite weight changes no sum but -0, which
both tiles turn into 0. So they give the same bits. Of int16, it leaves out the pairs that are both zero.
"""

import math
from functools import partial
from typing import Any

from llvmlite import ir

from ...compile.compiler import Generator
from ...compile.value import INDEX, Value
from ...compile.vector import Builder
from ...machine.isa import CACHE_LINE
from .generator import ByRows, Tile

# One run in so many is counted, of a few and of many. Primes do not keep meeting one column of an image.
_SAMPLED = (11, 47)
_ROWS_AHEAD = 3  # whose outputs are prefetched


def spare_bytes(rows: int, sums_bytes: int) -> int:
    """A line for the count of inputs that were skipped, the sums that all rows start with, and each row's."""
    return CACHE_LINE + (1 + rows) * sums_bytes


def _bits(k: Builder, x: Value) -> Value:
    """One for each lane that is not zero. NaN is not."""
    return k.wrap(k.ir.bitcast(x.differs(0).raw, ir.IntType(x.raw.type.count))).cast("zext", INDEX)


def _lowest(k: Builder, bits: Value) -> Value:
    return k.wrap(k.ir.cttz(bits.raw, ir.IntType(1)(1)))


class _Nonzeros(ByRows):
    def __init__(self, k: Builder, tile: Tile, words: int) -> None:
        super().__init__(k, tile)
        self.words, self.row_bytes = words // tile.streams, tile.panel_width * k.itemsize
        self.sums_bytes, self.first_sums = tile.columns * k.itemsize, self.walk.spare + CACHE_LINE
        self.part = self.walk.depth // tile.streams

    def emit(self) -> None:
        k, walk = self.k, self.walk
        for j, x in enumerate(self._start(self.region([k.index(0)], 0))[0]):
            k.store(x, self.first_sums + j * k.vector_bytes)
        state = [k.index(0), k.index(0)]  # the words of earlier runs, and the inputs that were multiplied
        with walk.origins(state) as origin:
            with k.loop(self.part, step=self.words, carry=state) as front:
                state[1] = self._add_slice(origin, state[0], front, state[1])
            state[0] += walk.depth
        k.write(walk.rows * walk.words - state[1], walk.spare)

    def _add_slice(self, origin: Value, done: Value, front: Value, count: Value) -> Value:
        """A run's last slice starts early, so that it is whole, and leaves out the words that are done."""
        k, walk, streams = self.k, self.walk, self.tile.streams
        first = k.at_most(front, self.part - self.words)
        wanted = k.index(-1) << (front - first) * streams
        origin += first * k.itemsize
        panels = self._panels(walk.b + (done + first) * self.row_bytes)
        is_last = done + (front + self.words) * streams >= walk.words
        ahead = k.select(is_last, walk.ahead, panels[0] + self.words * self.row_bytes)
        share = (walk.rows + (self.words * self.row_bytes - 1)) // k.at_least(walk.rows, 1)
        pitch = k.select((done | front).equals(0), k.index(0), self.sums_bytes)

        def number(row: Value) -> Value:
            return k.at_most(row, walk.rows - 1)

        # A row's bits are found one row early, so that its loop need not wait for them. They wait in memory,
        # or LLVM would keep all the vectors that they are made of.
        state, next_bits = [count], walk.spare + 8
        k.write(self._find(walk.source(origin, k.index(0))), next_bits)
        with k.loop(walk.rows, carry=state) as row:
            bits = k.load_index(next_bits) & wanted
            k.write(self._find(walk.source(origin, number(row + 1))), next_bits)
            if self.tile.prefetch_lines:
                with k.loop(share, step=CACHE_LINE) as at:
                    for panel in self._panels(ahead + (row * share + at)):
                        k.prefetch(panel, level=2)
            waiting = self.first_sums + (row + 1) * pitch
            sums = [k.load(waiting + j * k.vector_bytes) for j in range(len(self.counts))]
            sums, state[0] = self._add_nonzeros([sums, state[0], bits], walk.source(origin, row), panels)
            with k.when(~is_last):
                for j, x in enumerate(sums):
                    k.store(x, self.first_sums + ((row + 1) * self.sums_bytes + j * k.vector_bytes))
            with k.when(is_last):
                self._finish_row(sums, row, number(row + _ROWS_AHEAD))
        return state[0]

    def _panels(self, weights: Value) -> list[Value]:
        return [weights + self.walk.ahead_step * i for i in range(self.tile.columns // self.tile.panel_width)]

    def _prefetch(self, address: Value, size: int) -> None:
        for at in range(0, size, CACHE_LINE):
            self.k.prefetch(address + at)

    def _find(self, source: Value) -> Value:
        """The bits of a row's slice. Streams take turns, as they do in the dense tile."""
        k, streams = self.k, self.tile.streams
        wide = k.with_lanes(self.words)
        x = k.join([wide.load(source + self.part * (i * k.itemsize)) for i in range(streams)], self.words)
        return _bits(
            k, k.shuffle(x, x, [i * self.words + j for j in range(self.words) for i in range(streams)])
        )

    def _add_nonzeros(self, state: list[Any], source: Value, panels: list[Value]) -> list[Any]:
        """`state` is the sums, the count of inputs multiplied, and the bits. Returns the first two."""
        k, tile, streams = self.k, self.tile, self.tile.streams
        # `Dot.add` ties each of SSE's sums to a register of its own choice, and they spill.
        add = k.fma if tile.dot.group == 1 else partial(tile.dot.add, k)
        with k.while_nonzero(state):
            sums, count, bits = state
            bit = _lowest(k, bits)
            word = (bit & streams - 1) * self.part + bit // streams
            x = tile.dot.broadcast(k, source + word * k.itemsize, tile.input_dtype)
            rows = [panel + word * self.row_bytes for panel in panels]
            places = (row + at for row in rows for at in range(0, self.row_bytes, k.vector_bytes))
            weights = (tile.dot.load(k, at, tile.weight_dtype, k.lanes) for at in places)
            sums = [add(x, w, total) for w, total in zip(weights, sums, strict=True)]
            state[:] = sums, count + 1, bits & bits - 1
        return state[:2]

    def _finish_row(self, sums: list[Value], row: Value, later: Value) -> None:
        word, (place,) = self.finisher.operands.index, self.walk.places([later])
        size = self.tile.columns * self.tile.epilogue.output_dtype.itemsize
        self._prefetch(place, size)
        with self.k.when(word("residual").differs(0)):
            self._prefetch(place + (word("residual") - word("target")), size)
        self.finisher.store([[x + 0 for x in sums]], self.region([row], 0))


@Generator
def by_nonzeros(k: Builder, tile: Tile, words: int) -> None:
    """For a packed B whose panels are `ahead_step` apart, in slices of so many `words`. No run is shorter."""
    _Nonzeros(k, tile, words).emit()


@Generator
def count_nonzeros(k: Builder, group: int) -> None:
    """Estimate how many elements of some runs are in a word that is not zero. A lane holds `group` of them.

    It has the arguments of `split_outliers`.
    """
    source, _, _, runs, depth, pitch, _ = k.arguments(3, 4, returns=True)
    integer, whole = ir.IntType(8 * k.itemsize), depth // group & -k.lanes
    state = [k.splat(0).cast("bitcast", integer), k.index(0)]  # the count in each lane, and of all words
    middle, step = runs >> 1, k.select(runs < 4 * _SAMPLED[1], k.index(_SAMPLED[0]), _SAMPLED[1])
    with k.loop(runs, start=middle - middle // step * step, step=step, carry=state) as run:
        with k.loop(whole * k.itemsize, step=k.vector_bytes, carry=state) as at:
            state[0] -= k.load(source + run * pitch + at).differs(0).cast("sext", integer)
        state[1] += whole
    count = k.wrap(k.ir.extract_element(k.across(state[0], Value.__add__).raw, INDEX(0))).cast("zext", INDEX)
    k.give(count * runs * depth // k.at_least(state[1], 1))


@Generator
def are_finite(k: Builder) -> None:
    """Whether `size` bytes, which are whole vectors, hold no NaN and no infinity."""
    values, size = k.arguments(1, 1, returns=True)
    found = [k.splat(0).differs(0).cast("sext", ir.IntType(8 * k.itemsize))]
    with k.loop(size, step=k.vector_bytes, carry=found) as at:
        is_finite = k.unary("fabs", k.load(values + at)) < math.inf
        found[0] |= (~is_finite).cast("sext", ir.IntType(8 * k.itemsize))
    k.give(~k.any(found[0].differs(0)))
