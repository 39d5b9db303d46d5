"""The kernels of matrix products: C = clip(bias + A · B + addend), for a block of rows and several panels.

A *panel* is the columns of B that one register tile covers. Both kernels take the same arguments:
`a, b, c, bias, addend, bounds, strides, rows, panels, depth`. `bias`, `addend` and `bounds` (low, high) may
be 0, `addend` lies like C and may be C, and `strides` points to the integers that `STRIDES` names.

They differ from `brgemm` in walking a matrix by its strides, where that one looks up pixels and taps.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import dots
from .brgemm import clip
from .compiler import Generator
from .value import Value
from .vector import Builder

UNROLL = 4
LINE = 64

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


class _Block:
    """A kernel's arguments, its walk over the tiles and its stores."""

    def __init__(self, k: Builder, tile: Tile) -> None:
        self.k, self.tile = k, tile
        self.a, self.b, self.c, self.bias, self.addend, self.bounds, self._strides, *extents = k.arguments(
            7, 3
        )
        self.rows, self.panels, self.depth = extents
        self.counts = k.counts(tile.columns)

    def stride(self, name: str) -> Value:
        return self.k.load_index(self._strides + 8 * STRIDES.index(name))

    def walk(self, one_tile: Callable[[list[Value], Value, Value, Value], Value]) -> None:
        """Call `ahead = one_tile(rows, first column, panel's address, ahead)` down each panel.

        Tiles have `tile.rows` rows or one fewer, so that no short tail runs at a fraction of the speed.
        What the last tile still has too many of repeats the last row.
        """
        k, height = self.k, self.tile.rows
        tiles = (self.rows + (height - 1)) // height
        in_full_tiles = k.at_least(self.rows - tiles * (height - 1), 0) * height
        with k.loop(self.panels) as panel:
            column, weights = panel * self.tile.columns, self.b + panel * self.stride("b_panel")
            ahead = [weights + self.stride("ahead")]
            with k.loop(in_full_tiles, step=height, carry=ahead) as top:
                ahead[0] = one_tile([top + row for row in range(height)], column, weights, ahead[0])
            if height > 1:
                with k.loop(self.rows, start=in_full_tiles, step=height - 1, carry=ahead) as top:
                    rows = [k.at_most(top + row, self.rows - 1) for row in range(height - 1)]
                    ahead[0] = one_tile(rows, column, weights, ahead[0])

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
            for x, at, n in zip(row, places, self.counts, strict=True):
                k.store(x, at, n, dtype)


def add_step(k: Builder, tile: Tile, sums: _Sums, inputs: list[Value], weights: Value) -> None:
    """Add one step of the depth to `sums`: the word at each of `inputs` times the row at `weights`."""
    a_type, b_type, group = tile.input_dtype, tile.weight_dtype, tile.group
    counts = k.counts(tile.columns)
    places = [weights + j * k.lanes * group * b_type.itemsize for j in range(len(counts))]
    if group > 1:
        w = [dots.load_words(k, at, b_type, group) for at in places]
    else:  # a packed panel is padded to whole vectors
        w = [
            k.load(at, None if tile.panel_width else n, b_type) for at, n in zip(places, counts, strict=True)
        ]

    def add(x: Value, wj: Value, total: Value) -> Value:
        if group == 4:
            return dots.add_quads(k, *((x, wj) if a_type.kind == "u" else (wj, x)), total)
        return dots.add_pairs(k, x, wj, total) if group == 2 else k.fma(x, wj, total)

    for row, at in enumerate(inputs):
        x = dots.broadcast_word(k, at, a_type, group) if group > 1 else k.broadcast(at, a_type)
        sums[row] = [add(x, wj, total) for wj, total in zip(w, sums[row], strict=True)]


@Generator
def by_rows(k: Builder, tile: Tile) -> None:
    """For a B that is dense along its rows, packed or not: each element of A meets vectors of a row."""
    block = _Block(k, tile)
    a_step: Value | int = tile.group * tile.input_dtype.itemsize
    b_step: Value | int = tile.group * tile.weight_dtype.itemsize * tile.panel_width
    if not tile.panel_width:
        a_step, b_step = block.stride("a_step"), block.stride("b_step")
    unrolled = block.depth & -UNROLL

    def one_tile(rows: list[Value], column: Value, weights: Value, ahead: Value) -> Value:
        if tile.panel_width:
            for places in block.places(block.c, rows, column):
                for at in places[:: max(1, LINE // (k.lanes * tile.output_dtype.itemsize))]:
                    k.prefetch(at)
        a_row, ahead_step = block.stride("a_row"), block.stride("ahead_step")
        sources = [block.a + row * a_row for row in rows]
        start = block.start(column)
        state: list = [[list(start) for _ in rows], weights, ahead]
        with k.loop(unrolled, step=UNROLL, carry=state) as i:
            sums, weights, ahead = state
            for line in range(tile.prefetch_lines):
                k.prefetch(ahead + line * LINE, level=2)
            for u in range(UNROLL):
                offset = i * a_step + u * a_step
                add_step(k, tile, sums, [source + offset for source in sources], weights + u * b_step)
            state[1:] = weights + UNROLL * b_step, ahead + ahead_step
        with k.loop(block.depth, start=unrolled, carry=state) as i:
            add_step(k, tile, state[0], [source + i * a_step for source in sources], state[1])
            state[1] += b_step
        block.store(state[0], rows, column)
        return state[2]

    block.walk(one_tile)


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
