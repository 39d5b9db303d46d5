"""The kernels of matrix products: C = clip(bias + A · B + addend), for a block of rows and several panels.

A *panel* is the columns of B that one register tile covers. Both kernels take the same arguments:
`a, b, c, bias, addend, bounds, strides, spare, rows, panels, depth`. `bias`, `addend` and `bounds` (low,
high) may be 0, and `addend` lies like C and may be C. `strides` points to the integers that `STRIDES` names,
and `spare` to room for one widened panel.

They differ from `brgemm` in walking a matrix by its strides, where that one looks up pixels and taps.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..base.dtypes import is_bfloat16
from ..machine.isa import CACHE_LINE
from . import dots
from .brgemm import clip
from .compiler import Generator
from .value import Value
from .vector import Builder

UNROLL = 4
BAND = 8  # rows of an unpacked B that are read side by side: as many as a hardware prefetcher follows

# In bytes. A step is one word along the depth. While a panel is at work the memory from `ahead` bytes past
# its start is prefetched, `ahead_step` bytes further for every UNROLL steps.
STRIDES = ("a_row", "a_step", "b_step", "b_column", "b_panel", "c_row", "ahead", "ahead_step")

_Sums = list[list[Value]]


@dataclass(frozen=True)
class Tile:
    """The part of C that stays in registers, and how A and B are stored."""

    rows: int
    columns: int
    input_dtype: np.dtype
    weight_dtype: np.dtype
    output_dtype: np.dtype
    panel_width: int = 0  # of packed B, whose A is dense along the depth; 0 if both have any step
    group: int = 1  # elements in a word; see `dots`
    prefetch_lines: int = 0  # for every UNROLL steps
    streams: int = 1  # parts of a packed panel's depth that are read side by side; then each is prefetched
    # What a packed panel is widened to before its first tile, where so many use it that this pays.
    wide_dtype: np.dtype | None = None


def down_rows(
    k: Builder, height: int, count: Value, one_tile: Callable[[list[Value]], None], carry: list | None = None
) -> None:
    """Call `one_tile` with the numbers of each tile's rows, until `count` rows are covered.

    Tiles have `height` rows or one fewer, so that no short tail runs at a fraction of the speed. What the
    last tile still has too many of repeats the last row.
    """
    tiles = (count + (height - 1)) // height
    in_full_tiles = k.at_least(count - tiles * (height - 1), 0) * height
    with k.loop(in_full_tiles, step=height, carry=carry) as top:
        one_tile([top + row for row in range(height)])
    if height > 1:
        with k.loop(count, start=in_full_tiles, step=height - 1, carry=carry) as top:
            one_tile([k.at_most(top + row, count - 1) for row in range(height - 1)])


class _Block:
    """A kernel's arguments, its walk over the tiles and its stores."""

    def __init__(self, k: Builder, tile: Tile) -> None:
        self.k, self.tile = k, tile
        arguments = k.arguments(8, 3)
        self.a, self.b, self.c, self.bias, self.addend, self.bounds, self._strides = arguments[:7]
        self._spare, self.rows, self.panels, self.depth = arguments[7:]
        self.counts = k.counts(tile.columns)

    def stride(self, name: str) -> Value:
        return self.k.load_index(self._strides + 8 * STRIDES.index(name))

    def walk(self, one_tile: Callable[[list[Value], Value, Value, Value], Value]) -> None:
        """Call `ahead = one_tile(rows, first column, panel's address, ahead)` down each panel."""
        with self.k.loop(self.panels) as panel:
            column, weights = panel * self.tile.columns, self.b + panel * self.stride("b_panel")
            ahead = [weights + self.stride("ahead")]
            if self.tile.wide_dtype is not None:
                weights = self._widen(weights)

            def next_tile(rows: list[Value]) -> None:
                ahead[0] = one_tile(rows, column, weights, ahead[0])

            down_rows(self.k, self.tile.rows, self.rows, next_tile, ahead)

    def _widen(self, panel: Value) -> Value:
        k, tile = self.k, self.tile
        vectors = tile.panel_width // k.lanes
        with k.loop(self.depth) as step:
            row = panel + step * (tile.panel_width * tile.group * tile.weight_dtype.itemsize)
            for j, w in enumerate(_load_row(k, tile, row)):
                k.write(w, self._spare + (step * vectors + j) * k.vector_bytes)
        return self._spare

    def start(self, column: Value) -> list[Value]:
        """The bias of a tile's columns, or zeros."""
        k = self.k
        values = [k.splat(0) for _ in self.counts]
        with k.when(self.bias.differs(0), carry=values):
            first = self.bias + column * k.itemsize
            values[:] = [k.load(first + j * k.vector_bytes, n) for j, n in enumerate(self.counts)]
        return values

    def places(self, base: Value, rows: list[Value], column: Value) -> _Sums:
        """The address of each of a tile's vectors, in a matrix that lies like C."""
        size, c_row = self.tile.output_dtype.itemsize, self.stride("c_row")
        starts = [base + column * size + row * c_row for row in rows]
        return [[start + j * self.k.lanes * size for j in range(len(self.counts))] for start in starts]

    def store(self, sums: _Sums, rows: list[Value], column: Value) -> None:
        k, dtype = self.k, self.tile.output_dtype
        with k.when(self.addend.differs(0), carry=sums):
            for row, places in zip(sums, self.places(self.addend, rows, column), strict=True):
                row[:] = [x + k.load(at, n, dtype) for x, at, n in zip(row, places, self.counts, strict=True)]
        clip(k, sums, self.bounds)
        for row, places in zip(sums, self.places(self.c, rows, column), strict=True):
            parts = list(zip(row, places, self.counts, strict=True))
            # Two vectors of sums narrow to one whole vector, which takes half the shuffles.
            while is_bfloat16(dtype) and len(parts) > 1 and parts[1][2] == k.lanes:
                (low, at, _), (high, _, _), *parts = parts
                k.store(k.shuffle(low, high, range(2 * k.lanes)), at, dtype=dtype)
            for x, at, n in parts:
                k.store(x, at, n, dtype)


def _load_row(k: Builder, tile: Tile, weights: Value) -> Iterator[Value]:
    """The words of B that one step takes. Each is loaded when it is asked for."""
    dtype, group = tile.weight_dtype, tile.group
    for j, count in enumerate(k.counts(tile.columns)):
        at = weights + j * k.lanes * group * dtype.itemsize
        if group > 1:
            yield dots.load_words(k, at, dtype, group)
        else:  # a packed panel is padded to whole vectors
            yield k.load(at, k.lanes if tile.panel_width else count, dtype)


def _add_step(k: Builder, tile: Tile, sums: _Sums, inputs: list[Value], weights: Value) -> None:
    """Add one step of the depth to `sums`: the word at each of `inputs` times the row at `weights`."""
    a_type, group = tile.input_dtype, tile.group

    def add(x: Value, w: Value, total: Value) -> Value:
        if group == 4:
            return dots.add_quads(k, *((x, w) if a_type.kind == "u" else (w, x)), total)
        return dots.add_pairs(k, x, w, total) if group == 2 else k.fma(x, w, total)

    # The shorter side of the tile waits in registers while the longer one passes.
    xs = (
        dots.broadcast_word(k, at, a_type, group) if group > 1 else k.broadcast(at, a_type) for at in inputs
    )
    ws = _load_row(k, tile, weights)
    if len(sums) < len(sums[0]):
        held = list(xs)
        for j, w in enumerate(ws):
            for row, x in zip(sums, held, strict=True):
                row[j] = add(x, w, row[j])
    else:
        held = list(ws)
        for row, x in zip(sums, xs, strict=True):
            row[:] = [add(x, w, total) for w, total in zip(held, row, strict=True)]


@Generator
def by_rows(k: Builder, tile: Tile) -> None:
    """For a B that is dense along its rows, packed or not: each element of A meets vectors of a row."""
    block = _Block(k, tile)
    if tile.wide_dtype is not None:
        tile = replace(tile, weight_dtype=tile.wide_dtype)
    a_step: Value | int = tile.group * tile.input_dtype.itemsize
    b_step: Value | int = tile.group * tile.weight_dtype.itemsize * tile.panel_width
    if not tile.panel_width:
        a_step, b_step = block.stride("a_step"), block.stride("b_step")
    unrolled = block.depth & -UNROLL if tile.streams == 1 else block.depth // tile.streams * tile.streams

    def in_order(state: list, sources: list[Value]) -> None:
        ahead_step = block.stride("ahead_step")
        with k.loop(unrolled, step=UNROLL, carry=state) as i:
            sums, weights, ahead = state
            for line in range(tile.prefetch_lines):
                k.prefetch(ahead + line * CACHE_LINE, level=2)
            for u in range(UNROLL):
                offset = i * a_step + u * a_step
                _add_step(k, tile, sums, [source + offset for source in sources], weights + u * b_step)
            state[1:] = weights + UNROLL * b_step, ahead + ahead_step

    def in_streams(state: list, sources: list[Value]) -> None:
        """One core draws more from memory by several streams than by one, however far that is prefetched."""
        part, distance, panel = block.depth // tile.streams, block.stride("ahead"), state[1]
        with k.loop(part, carry=state[0]) as i:
            for stream in range(tile.streams):
                step = part * stream + i
                weights = panel + step * b_step
                for line in range(tile.prefetch_lines):
                    k.prefetch(weights + distance + line * CACHE_LINE, level=1)
                _add_step(k, tile, state[0], [source + step * a_step for source in sources], weights)
        state[1] = panel + unrolled * b_step

    def one_tile(rows: list[Value], column: Value, weights: Value, ahead: Value) -> Value:
        if tile.panel_width:
            for places in block.places(block.c, rows, column):
                for at in places[:: max(1, CACHE_LINE // (k.lanes * tile.output_dtype.itemsize))]:
                    k.prefetch(at)
        a_row = block.stride("a_row")
        sources = [block.a + row * a_row for row in rows]
        start = block.start(column)
        state: list = [[list(start) for _ in rows], weights, ahead]
        (in_order if tile.streams == 1 else in_streams)(state, sources)
        with k.loop(block.depth, start=unrolled, carry=state) as i:
            _add_step(k, tile, state[0], [source + i * a_step for source in sources], state[1])
            state[1] += b_step
        block.store(state[0], rows, column)
        return state[2]

    if tile.rows == 1 and not tile.panel_width and tile.output_dtype == k.dtype:
        _add_band(k, block)
    block.walk(one_tile)


def _add_band(k: Builder, block: _Block) -> None:
    """Do the usual call of a vector times a large B, which only adds BAND rows to C, and leave no panels.

    The vector's elements stay in registers, and the rows are read strictly side by side.
    """
    tile, count = block.tile, [block.panels]
    only_adds = block.addend.equals(block.c) & block.bias.equals(0) & block.bounds.equals(0)
    with k.when(only_adds & block.depth.equals(BAND) & block.rows.equals(1), carry=count):
        xs = [k.broadcast(block.a + block.stride("a_step") * i, tile.input_dtype) for i in range(BAND)]
        lines = [block.b + block.stride("b_step") * i for i in range(BAND)]
        with k.loop(block.panels * tile.columns, step=tile.columns) as left:
            for j, n in enumerate(block.counts):
                column = left + j * k.lanes
                total = k.load(block.c + column * k.itemsize, n)
                for x, line in zip(xs, lines, strict=True):
                    w = k.load(line + column * tile.weight_dtype.itemsize, n, tile.weight_dtype)
                    total = k.fma(x, w, total)
                k.store(total, block.c + column * k.itemsize, n)
        count[0] = k.index(0)
    block.panels = count[0]


@Generator
def by_columns(k: Builder, tile: Tile) -> None:
    """For an A and a B that are both dense along the depth: each element of C is a dot product of vectors."""
    block = _Block(k, tile)
    whole = block.depth & -k.lanes

    def one_tile(rows: list[Value], column: Value, weights: Value, ahead: Value) -> Value:
        a_row, b_column = block.stride("a_row"), block.stride("b_column")
        sources = [block.a + row * a_row for row in rows]
        columns = [weights + b_column * j for j in range(tile.columns)]
        partial = [[k.splat(0) for _ in columns] for _ in rows]

        def add(i: Value, count: int) -> None:
            x = [k.load(at + i * tile.input_dtype.itemsize, count, tile.input_dtype) for at in sources]
            for j, at in enumerate(columns):
                w = k.load(at + i * tile.weight_dtype.itemsize, count, tile.weight_dtype)
                for totals, xi in zip(partial, x, strict=True):
                    totals[j] = k.fma(xi, w, totals[j])

        with k.loop(whole, step=k.lanes, carry=partial) as i:
            add(i, k.lanes)
        with k.loop(block.depth, start=whole, carry=partial) as i:
            add(i, 1)
        start = block.start(column)
        sums = [
            [bias + _lane_totals(k, row[j * k.lanes : (j + 1) * k.lanes]) for j, bias in enumerate(start)]
            for row in partial
        ]
        block.store(sums, rows, column)
        return ahead

    block.walk(one_tile)


def _lane_totals(k: Builder, vectors: list[Value]) -> Value:
    """The vector whose lane i is the sum of all lanes of `vectors[i]`."""
    for _ in range(k.lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], k.splat(0)], strict=False)
        vectors = [
            k.shuffle(a, b, range(0, 2 * k.lanes, 2)) + k.shuffle(a, b, range(1, 2 * k.lanes, 2))
            for a, b in pairs
        ]
    return vectors[0]
