"""The kernel of 8-bit convolution: `brgemm`'s tables of pixels and taps, with exact integer products.

The patch holds int16, less the input's zero point. Weights stay 8 bits wide in memory; they are widened and
centred as they are loaded.
"""

from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from . import dots
from .compiler import Generator
from .gemm import down_rows
from .value import Value
from .vector import Builder

_INT16 = np.dtype(np.int16)
_UINT16 = np.dtype(np.uint16)
_UNROLL = 2


@dataclass(frozen=True)
class Tile:
    """The sums that stay in registers, and how their panel is stored."""

    rows: int
    columns: int
    panel_width: int
    weight_dtype: np.dtype
    has_weight_zero: bool
    is_depthwise: bool


@Generator
def convolve(k: Builder, tile: Tile) -> None:
    """Multiply `count` pixels by one panel, and store the sums.

    `rows` holds a pair of offsets for each pixel, into `patch` and into `sums`. `taps` holds an offset into
    `patch` for each run of `depth` elements, which in the panel begins with a new pair. A depthwise tap is
    instead one element for each column, in the patch as in the panel.
    """
    patch, panel, sums, rows, taps, weight_zero, count, tap_count, depth = k.arguments(6, 3)
    counts = k.counts(tile.columns)
    halves = ir.VectorType(ir.IntType(16), 2 * k.lanes)

    def as_pairs(x: Value) -> Value:
        return k.wrap(k.ir.bitcast(x.raw, halves))

    zeros = []
    if tile.has_weight_zero:
        zeros = [k.load(weight_zero + j * k.vector_bytes, n) & 0xFFFF for j, n in enumerate(counts)]
        zeros = [as_pairs(zero | zero << 16) for zero in zeros]

    def centred(weights: list[Value]) -> list[Value]:
        return [w - zero for w, zero in zip(weights, zeros, strict=True)] if zeros else weights

    def add_step(state: list, inputs: list[Value], *, is_half: bool = False) -> None:
        """Add a pair of the depth. If only half of one is left, its other input counts as 0."""
        totals, weights = state
        w = centred(
            [dots.load_words(k, weights + 2 * j * k.lanes, tile.weight_dtype, 2) for j in range(len(counts))]
        )
        for row, at in enumerate(inputs):
            x = as_pairs(k.broadcast(at, _UINT16)) if is_half else dots.broadcast_word(k, at, _INT16, 2)
            totals[row] = [dots.add_pairs(k, x, wj, total) for wj, total in zip(w, totals[row], strict=True)]
        state[1] = weights + 2 * tile.panel_width

    def add_run(state: list, sources: list[Value]) -> None:
        unrolled, paired = (depth & -2 * _UNROLL) * 2, (depth & -2) * 2  # in bytes of the patch
        with k.loop(unrolled, step=4 * _UNROLL, carry=state) as offset:
            for u in range(_UNROLL):
                add_step(state, [source + offset + 4 * u for source in sources])
        with k.when(unrolled < paired, carry=state):
            add_step(state, [source + unrolled for source in sources])
        with k.when((depth & 1).differs(0), carry=state):
            add_step(state, [source + paired for source in sources], is_half=True)

    def add_channels(state: list, sources: list[Value]) -> None:
        """Each lane's pair is one input and a 0."""
        totals, weights = state
        w = centred(
            [as_pairs(k.load(weights + j * k.lanes, dtype=tile.weight_dtype)) for j in range(len(counts))]
        )
        for row, source in zip(totals, sources, strict=True):
            for j, n in enumerate(counts):
                x = as_pairs(k.load(source + 2 * j * k.lanes, n, _UINT16))
                row[j] = dots.add_pairs(k, x, w[j], row[j])
        state[1] = weights + tile.panel_width

    def one_tile(pixels: list[Value]) -> None:
        entries = [rows + pixel * 16 for pixel in pixels]
        state: list = [[[k.splat(0) for _ in counts] for _ in entries], panel]
        with k.loop(tap_count, carry=state) as tap:
            origin = patch + k.load_index(taps + tap * 8)
            (add_channels if tile.is_depthwise else add_run)(
                state, [origin + k.load_index(e) for e in entries]
            )
        for row, entry in zip(state[0], entries, strict=True):
            start = sums + k.load_index(entry + 8)
            for j, n in enumerate(counts):
                k.store(row[j], start + j * k.vector_bytes, n)

    down_rows(k, tile.rows, count, one_tile)


@Generator
def centre(k: Builder, input_dtype: np.dtype) -> None:
    """Subtract the number at `zero_point` from the whole vectors that cover `size` bytes of a patch."""
    patch, zero_point, size = k.arguments(2, 1)
    zero = k.broadcast(zero_point, input_dtype)
    with k.loop(size, step=k.vector_bytes) as offset:
        k.store(k.load(patch + offset) - zero, patch + offset)
