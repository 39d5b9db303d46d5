"""The tile under every product and convolution: C = epilogue(A · B), with a few rows of C in registers.

It is composed of three independent parts. `addressing` says where the rows of A and C are, `dots` how
operands are multiplied, and `epilogue` what becomes of the sums. A *panel* is the columns of B that one tile
covers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...compile.compiler import Generator
from ...compile.value import Value
from ...compile.vector import Builder, Count
from ...machine.isa import CACHE_LINE
from .addressing import Addressing, Strided
from .dots import Dot
from .epilogue import USUAL, Epilogue, Finisher, Region, Sums

UNROLL = 4
MIN_SLICE = 32  # words; `nonzeros` takes no shorter run
BAND = 8  # rows of an unpacked B that are read side by side: as many as a hardware prefetcher follows


@dataclass(frozen=True)
class Tile:
    """The part of C that stays in registers, the three parts, and how A and B are stored."""

    rows: int
    columns: int
    addressing: type[Addressing]
    dot: Dot
    epilogue: Epilogue
    input_dtype: np.dtype
    weight_dtype: np.dtype
    # Of packed B, whose A is dense along the depth; 0 if both have any step. A wider tile reads several
    # panels side by side, and `ahead_step` leads from one to the next.
    panel_width: int = 0
    prefetch_lines: int = 0  # for every UNROLL words
    streams: int = 1  # parts of a packed panel's depth that are read side by side; then each is prefetched
    # What a packed panel is widened to before its first tile, where so many use it that this pays.
    wide_dtype: np.dtype | None = None
    is_small: bool = False  # one height and no unrolling, which compiles five times as fast
    is_masked: bool = False  # for one panel of a matrix with any number of columns, up to `columns`


class _Emitter:
    """What the two forms of the tile share: the walk over panels and rows, and the way into the epilogue."""

    def __init__(self, k: Builder, tile: Tile) -> None:
        self.k, self.tile = k, tile
        self.walk: Any = tile.addressing(k)
        self.finisher = Finisher(k, tile.epilogue, self.walk.operands)
        self.counts: list[Count] = list(k.counts(tile.columns))
        if tile.is_masked:
            walk: Any = self.walk
            self.counts = [walk.columns - first for first in range(0, tile.columns, k.lanes)]

    @property
    def heights(self) -> tuple[int, ...]:
        rows = self.tile.rows
        return (rows,) if self.tile.is_small or rows == 1 else (rows, rows - 1)

    def region(self, rows: list[Value], column: Value | int) -> Region:
        offset = column * self.tile.epilogue.output_dtype.itemsize
        return Region([place + offset for place in self.walk.places(rows)], self.counts, column, rows)


class ByRows(_Emitter):
    """For a B that is dense along its rows, packed or not: each word of A meets the vectors of a row."""

    def emit(self) -> None:
        tile, walk = self.tile, self.walk
        is_plain = tile.epilogue == Epilogue(USUAL, self.k.dtype, self.k.dtype)
        if tile.rows == 1 and is_plain and not (tile.panel_width or tile.is_masked):
            self._add_band()
        with walk.panels(tile.columns) as (column, offset):
            weights = walk.b + offset
            if tile.wide_dtype is not None:
                weights = self._widen(weights)
                self.tile = replace(tile, weight_dtype=tile.wide_dtype)
            self._down_panel(column, weights, [walk.ahead + offset])

    def _down_panel(self, column: Value | int, weights: Value, ahead: list[Value]) -> None:
        def next_tile(rows: list[Value]) -> None:
            ahead[0] = self._one_tile(rows, column, weights, ahead[0])

        self.walk.down_rows(self.heights, next_tile, ahead)

    def _steps(self) -> tuple[Value | int, Value | int]:
        """From one word to the next in A, and in B."""
        tile, group = self.tile, self.tile.dot.group
        if not tile.panel_width:
            return self.walk.stride("a_step"), self.walk.stride("b_step")
        return group * tile.input_dtype.itemsize, group * tile.weight_dtype.itemsize * tile.panel_width

    def _widen(self, panel: Value) -> Value:
        k, vectors = self.k, self.tile.panel_width // self.k.lanes
        with k.loop(self.walk.words) as word:
            for j, w in enumerate(self._load_row(panel + word * self._steps()[1])):
                k.write(w, self.walk.spare + (word * vectors + j) * k.vector_bytes)
        return self.walk.spare

    def _one_tile(self, rows: list[Value], column: Value | int, weights: Value, ahead: Value) -> Value:
        k, tile = self.k, self.tile
        region = self.region(rows, column)
        if tile.panel_width:
            for addresses in self.finisher.addresses(region):
                for at in addresses[:: max(1, CACHE_LINE // (k.lanes * tile.epilogue.output_dtype.itemsize))]:
                    k.prefetch(at)
        state: list[Any] = [tile.dot.arranged(k, self._start(region)), weights, ahead]
        with self.walk.runs(rows, state) as sources:
            self._add_run(state, sources)
        if tile.panel_width and tile.dot.group == 1 and state[0][0][0].is_float:
            # A sum that underflows to -0 becomes 0 if a zero is added to it, which `nonzeros` leaves out.
            with k.when(self.walk.depth >= MIN_SLICE, carry=state[0]):
                state[0][:] = [[x + 0 for x in row] for row in state[0]]
        # The places are worked out again, so that they hold no registers meanwhile.
        self.finisher.store(tile.dot.arranged(k, state[0])[: len(rows)], self.region(rows, column))
        return state[2]

    def _start(self, region: Region) -> Sums:
        return self.finisher.start(region)

    def _add_run(self, state: list[Any], sources: list[Value]) -> None:
        """`state` is the sums, where the weights go on, and where prefetching does."""
        a_step, b_step = self._steps()
        done: Value | int = 0
        if not self.tile.is_small:
            done = (self._in_order if self.tile.streams == 1 else self._in_streams)(state, sources)
        with self.k.loop(self.walk.depth, start=done, carry=state) as word:
            self._add_word(state[0], [source + word * a_step for source in sources], state[1])
            state[1] += b_step

    def _in_order(self, state: list[Any], sources: list[Value]) -> Value:
        """Add most of a run. Returns how many words that was."""
        k, words, (a_step, b_step) = self.k, self.walk.depth & -UNROLL, self._steps()
        with k.loop(words, step=UNROLL, carry=state) as word:
            sums, weights, ahead = state
            for line in range(self.tile.prefetch_lines):
                k.prefetch(ahead + line * CACHE_LINE, level=2)
            self._add_words(sums, sources, word * a_step, weights)
            state[1:] = weights + UNROLL * b_step, ahead + self.walk.ahead_step
        return words

    def _add_words(self, sums: Sums, sources: list[Value], start: Value, weights: Value) -> None:
        """UNROLL of them, `start` bytes into the run."""
        a_step, b_step = self._steps()
        for u in range(UNROLL):
            offset = start + u * a_step
            self._add_word(sums, [source + offset for source in sources], weights + u * b_step)

    def _in_streams(self, state: list[Any], sources: list[Value]) -> Value:
        """One core draws more from memory by several streams than by one, however far that is prefetched."""
        k, streams, (a_step, b_step) = self.k, self.tile.streams, self._steps()
        part, panel, ahead = self.walk.depth // streams, state[1], state[2]
        with k.loop(part, carry=state[0]) as i:
            for stream in range(streams):
                word = part * stream + i
                for line in range(self.tile.prefetch_lines):
                    k.prefetch(ahead + word * b_step + line * CACHE_LINE)
                self._add_word(
                    state[0], [source + word * a_step for source in sources], panel + word * b_step
                )
        state[1] = panel + part * streams * b_step
        return part * streams

    def _load_row(self, weights: Value) -> Iterator[Value]:
        """A row of words of B. Each vector is loaded when it is asked for."""
        k, tile = self.k, self.tile
        for j, count in enumerate(self.counts):
            panel, column = divmod(j * k.lanes, tile.panel_width or tile.columns)
            at = weights + column * tile.dot.group * tile.weight_dtype.itemsize
            at += self.walk.ahead_step * panel if panel else 0
            # A packed panel is padded to whole vectors.
            yield tile.dot.load(k, at, tile.weight_dtype, k.lanes if tile.panel_width else count)

    def _add_word(self, sums: Sums, inputs: list[Value], weights: Value) -> None:
        """Add the word at each of `inputs` times the row at `weights`."""
        k, dot = self.k, self.tile.dot
        xs = (dot.broadcast(k, at, self.tile.input_dtype) for at in inputs)
        dot.add_word(k, xs, self._load_row(weights), sums)

    def _add_band(self) -> None:
        """Do all columns of the usual call for a vector times a large B, which only adds BAND rows to C.

        The vector's elements stay in registers, and the rows are read strictly side by side.
        """
        k, tile, walk, remaining = self.k, self.tile, self.walk, [self.walk.columns]
        is_usual = self.finisher.only_accumulates() & walk.depth.equals(BAND) & walk.rows.equals(1)
        with k.when(is_usual, carry=remaining):
            xs = [k.broadcast(walk.a + walk.stride("a_step") * i, tile.input_dtype) for i in range(BAND)]
            lines = [walk.b + walk.stride("b_step") * i for i in range(BAND)]
            with k.loop(walk.columns, step=tile.columns) as left:
                for j, n in enumerate(self.counts):
                    column = left + j * k.lanes
                    total = k.load(walk.c + column * k.itemsize, n)
                    for x, line in zip(xs, lines, strict=True):
                        w = k.load(line + column * tile.weight_dtype.itemsize, n, tile.weight_dtype)
                        total = k.fma(x, w, total)
                    k.store(total, walk.c + column * k.itemsize, n)
            remaining[0] = k.index(0)
        walk.columns = remaining[0]


class _ByColumns(_Emitter):
    """For an A and a B that are both dense along the depth: each element of C is a dot product of vectors."""

    def emit(self) -> None:
        with self.walk.panels(self.tile.columns) as (column, offset):
            self.walk.down_rows(self.heights, lambda rows: self._one_tile(rows, column, self.walk.b + offset))

    def _one_tile(self, rows: list[Value], column: Value, weights: Value) -> None:
        k, tile = self.k, self.tile
        walk: Strided = self.walk
        numbers = [k.index(j) for j in range(tile.columns)]
        numbers = [k.at_most(j, walk.columns - 1) for j in numbers] if tile.is_masked else numbers
        columns = [weights + walk.stride("b_column") * j for j in numbers]
        partial = [[k.splat(0) for _ in columns] for _ in rows]

        def add(sources: list[Value], i: Value, count: int) -> None:
            x = [k.load(at + i * tile.input_dtype.itemsize, count, tile.input_dtype) for at in sources]
            for j, at in enumerate(columns):
                w = k.load(at + i * tile.weight_dtype.itemsize, count, tile.weight_dtype)
                for totals, xi in zip(partial, x, strict=True):
                    totals[j] = k.fma(xi, w, totals[j])

        whole = walk.depth & -k.lanes
        with walk.runs(rows, partial) as sources:
            with k.loop(whole, step=k.lanes, carry=partial) as i:
                add(sources, i, k.lanes)
            with k.loop(walk.depth, start=whole, carry=partial) as i:
                add(sources, i, 1)
        starts = range(0, tile.columns, k.lanes)
        sums = [[_lane_totals(k, row[j : j + k.lanes]) for j in starts] for row in partial]
        self.finisher.store(sums, self.region(rows, column))


def _lane_totals(k: Builder, vectors: list[Value]) -> Value:
    """The vector whose lane i is the sum of all lanes of `vectors[i]`."""
    for _ in range(k.lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], k.splat(0)], strict=False)
        vectors = [
            k.shuffle(a, b, range(0, 2 * k.lanes, 2)) + k.shuffle(a, b, range(1, 2 * k.lanes, 2))
            for a, b in pairs
        ]
    return vectors[0]


@Generator
def by_rows(k: Builder, tile: Tile) -> None:
    """The tile. `addressing` describes its arguments."""
    ByRows(k, tile).emit()


@Generator
def by_columns(k: Builder, tile: Tile) -> None:
    """The tile for an unpacked B that is stored transposed."""
    _ByColumns(k, tile).emit()
