"""The batch-reduce GEMM under every convolution and product: C = clip(bias + Σ A_tap · B_tap + addend)."""

from dataclasses import dataclass

import numpy as np

from ..machine.isa import CACHE_LINE
from .compiler import Generator
from .value import Value
from .vector import Builder

UNROLL = 4


@dataclass(frozen=True)
class Tile:
    """The part of C that stays in registers, and how its panel of B is stored."""

    rows: int
    columns: int  # elements, at most the panel's width
    panel_width: int  # elements from one row of B to the next
    weight_dtype: np.dtype


@Generator
def brgemm(k: Builder, tile: Tile) -> None:
    """Multiply `count` rows of A by one panel of B.

    `rows` holds a pair of offsets for each row, into `a` and into `c` and `addend`; so a tile may span lines
    of an image. `taps` holds an offset into `a` for each run of `depth` elements. B has all taps in order.
    `bias`, `addend` and `bounds` (low, high) may be 0. Meanwhile the memory from `ahead` on is prefetched,
    `ahead_step` bytes further for every UNROLL rows of B.
    """
    a, b, c, rows, taps, bias, addend, bounds, ahead, count, tap_count, depth, ahead_step = k.arguments(9, 4)
    counts = k.counts(tile.columns)
    b_vector = k.lanes * tile.weight_dtype.itemsize
    b_row = tile.panel_width * tile.weight_dtype.itemsize
    # There are many ragged widths, and each serves only a layer's last panel. So these kernels are kept
    # small, which makes them compile five times as fast.
    is_ragged = tile.columns % k.lanes > 0
    unrolled_depth = 0 if is_ragged else depth & -UNROLL

    def multiply(sums: list[list[Value]], sources: list[Value], offset: Value, weights: Value) -> None:
        w = [k.load(weights + j * b_vector, dtype=tile.weight_dtype) for j in range(len(counts))]
        for row, source in enumerate(sources):
            x = k.broadcast(source + offset)
            sums[row] = [k.fma(x, wj, total) for wj, total in zip(w, sums[row], strict=True)]

    def each_vector(base: Value, entries: list[Value]) -> list[list[Value]]:
        starts = [base + k.load_index(entry + 8) for entry in entries]
        return [[start + j * k.vector_bytes for j in range(len(counts))] for start in starts]

    def one_tile(entries: list[Value], ahead: Value) -> Value:
        for row in each_vector(c, entries):
            for address in row[:: max(1, CACHE_LINE // k.vector_bytes)]:
                k.prefetch(address)
        start = [k.splat(0) for _ in counts]
        with k.when(bias.differs(0), carry=start):
            start[:] = [k.load(bias + j * k.vector_bytes, n) for j, n in enumerate(counts)]

        state: list = [[list(start) for _ in entries], b, ahead]
        with k.loop(tap_count, carry=state) as tap:
            origin = a + k.load_index(taps + tap * 8)
            sources = [origin + k.load_index(entry) for entry in entries]
            if not is_ragged:
                with k.loop(unrolled_depth * k.itemsize, step=UNROLL * k.itemsize, carry=state) as offset:
                    sums, weights, ahead = state
                    for line in range(0, 2 * b_row, CACHE_LINE):
                        k.prefetch(ahead + line, level=2)
                    for u in range(UNROLL):
                        multiply(sums, sources, offset + u * k.itemsize, weights + u * b_row)
                    state[1:] = weights + UNROLL * b_row, ahead + ahead_step
            with k.loop(depth, start=unrolled_depth, carry=state) as i:
                multiply(state[0], sources, i * k.itemsize, state[1])
                state[1] += b_row
        sums, _, ahead = state

        with k.when(addend.differs(0), carry=sums):
            for row, addresses in zip(sums, each_vector(addend, entries), strict=True):
                row[:] = [x + k.load(at, n) for x, at, n in zip(row, addresses, counts, strict=True)]
        clip(k, sums, bounds)
        for row, addresses in zip(sums, each_vector(c, entries), strict=True):
            for x, address, n in zip(row, addresses, counts, strict=True):
                k.store(x, address, n)
        return ahead

    # Tiles have `tile.rows` rows or one fewer, so that no short tail runs at a fraction of the speed.
    # What the last tile still has too many of repeats the last row.
    cursor, done, height = [ahead], k.index(0), tile.rows
    if tile.rows > 1 and not is_ragged:
        tiles = (count + (tile.rows - 1)) // tile.rows
        done, height = k.at_least(count - tiles * (tile.rows - 1), 0) * tile.rows, tile.rows - 1
        with k.loop(done, step=tile.rows, carry=cursor) as first:
            entry = rows + first * 16
            cursor[0] = one_tile([entry + row * 16 for row in range(tile.rows)], cursor[0])
    with k.loop(count, start=done, step=height, carry=cursor) as first:
        entries = [rows + k.at_most(first + row, count - 1) * 16 for row in range(height)]
        cursor[0] = one_tile(entries, cursor[0])


def clip(k: Builder, sums: list[list[Value]], bounds: Value) -> None:
    """Clamp `sums` in place to the two numbers at `bounds`, unless that address is 0."""
    with k.when(bounds.differs(0), carry=sums):
        low, high = k.broadcast(bounds), k.broadcast(bounds + k.itemsize)
        for row in sums:
            row[:] = [k.at_most(k.at_least(x, low), high) for x in row]
