"""`jit_<isa>_winograd_numba`: F(4×4, 3×3) on the points 0, ±A, ±B and ∞.

A 6×6 tile of input and a filter are each transformed into 36 planes. Each plane is a matrix product over the
channels, and the products transform back into 4×4 outputs. The rounding error is relative to the whole tile,
so an output whose own window is far smaller than that gets the plain sum instead.
"""

from typing import Any

import numpy as np

from ... import simd
from ...problem import ConvNode
from ..plain.kernel import kernel
from .common import ROWS, TILES, seconds, tile_seconds
from .gemm import Array, multiply, panels_for
from .gemm import pack as pack_matrix

A, B = 11 / 16, 3 / 2
AA, BB = A * A, B * B
# The packed weights are the 36 planes, then the 9 plain taps, and then the sum of each channel's sizes.
PLAIN, GAINS = 36, 45
BATCH = 5 * ROWS  # tiles that share a pass over the weights
MAX_SPREAD = 128  # of a tile's size over a window's; on even data it is 4
MAX_TAP_RATIO = 64
_MAX_CHANNELS = 4096  # beyond these, the error passes 2e-5 of the largest output


def of_filter(g0: Any, g1: Any, g2: Any) -> Any:
    a, b = (g0 + AA * g2) * (0.5 / AA / (AA - BB)), (g0 + BB * g2) * (0.5 / BB / (BB - AA))
    da, db = g1 * (0.5 / A / (AA - BB)), g1 * (0.5 / B / (BB - AA))
    return g0 * (1 / AA / BB), a + da, a - da, b + db, b - db, g2


def of_input(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> Any:
    a, b = simd.fma(-BB, d2, d4), simd.fma(-AA, d2, d4)
    da, db = simd.fma(-BB, d1, d3), simd.fma(-AA, d1, d3)
    first, last = simd.fma(AA * BB, d0, simd.fma(-BB, d2, b)), simd.fma(-AA, da, simd.fma(-BB, d3, d5))
    return first, simd.fma(A, da, a), simd.fma(-A, da, a), simd.fma(B, db, b), simd.fma(-B, db, b), last


def to_output(m0: Any, m1: Any, m2: Any, m3: Any, m4: Any, m5: Any) -> Any:
    a, da, b, db = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    last = simd.fma(A * AA, da, simd.fma(B * BB, db, m5))
    return m0 + a + b, simd.fma(A, da, B * db), simd.fma(AA, a, BB * b), last


def pack(w: Array, packed: Array, vectors: int) -> None:
    (_, count, channels, width), lanes, limits = packed.shape, simd.lanes(w), np.finfo(w.dtype)
    for tap in range(9):
        pack_matrix(w[tap // 3, tap % 3], packed[PLAIN + tap], vectors)
    flat = packed.reshape(len(packed), count * channels * width)
    for at in range(0, flat.shape[1], lanes):
        for i in range(3):
            taps = (
                simd.load(flat, (PLAIN + i, at)),
                simd.load(flat, (PLAIN + 3 + i, at)),
                simd.load(flat, (PLAIN + 6 + i, at)),
            )
            for j, v in enumerate(of_filter(*taps)):
                simd.store(flat, (6 * j + i, at), v)
        for j in range(0, 36, 6):
            taps = simd.load(flat, (j, at)), simd.load(flat, (j + 1, at)), simd.load(flat, (j + 2, at))
            for i, v in enumerate(of_filter(*taps)):
                simd.store(flat, (j + i, at), v)

    # A tap that far outweighs another would drown it where it meets only zeros. Then nothing is trusted.
    is_even = True
    for o in range(0, w.shape[3], lanes):
        least, most = simd.zeros(w) + np.inf, simd.zeros(w)
        for tap in range(9):
            size = simd.zeros(w)
            for c in range(channels):
                size += simd.abs(simd.load(packed, (PLAIN + tap, o // width, c, o % width)))
            least, most = simd.minimum(least, size), simd.maximum(most, size)
        is_usual = (least >= limits.tiny / limits.eps) & (most <= limits.max * limits.eps)
        is_even &= simd.all((most <= least * MAX_TAP_RATIO) & is_usual | (most == 0))
    for c in range(channels):
        size = simd.zeros(w)
        for tap, p in np.ndindex(9, count):
            for o in range(0, width, lanes):
                size += simd.abs(simd.load(packed, (PLAIN + tap, p, c, o)))
        flat[GAINS, c] = simd.sum(size) if is_even else np.nan


def weigh(x: Array, gains: Array, sizes: Array) -> None:
    """Each pixel's size: its absolute values, each times the sum of the absolute weights that read it."""
    for h, w in np.ndindex(sizes.shape):
        size = simd.zeros(x)
        for c in range(0, len(gains), simd.lanes(x)):
            count = len(gains) - c
            size = simd.fma(simd.abs(simd.load(x, (h, w, c), count)), simd.load(gains, c, count), size)
        sizes[h, w] = simd.sum(size)


def transform_input(x: Array, top: int, left: int, planes: Array, tile: int) -> None:
    """A tile that passes the edge repeats the last pixel, which reaches no output that is kept."""
    height, width, channels = x.shape
    w1, w2, last = left + 1, left + 2, width - 1
    w3, w4, w5 = min(left + 3, last), min(left + 4, last), min(left + 5, last)
    for c in range(0, channels, simd.lanes(x)):
        n = channels - c
        for i in range(6):
            line = x[min(top + i, height - 1)]
            d0, d1, d2 = (
                simd.load(line, (left, c), n),
                simd.load(line, (w1, c), n),
                simd.load(line, (w2, c), n),
            )
            d3, d4, d5 = simd.load(line, (w3, c), n), simd.load(line, (w4, c), n), simd.load(line, (w5, c), n)
            for j, v in enumerate(of_input(d0, d1, d2, d3, d4, d5)):
                simd.store(planes, (6 * i + j, tile, c), v, n)
        for j in range(6):
            for i, v in enumerate(of_input(*six(planes, j, 6, tile, c))):
                simd.store(planes, (6 * i + j, tile, c), v, n)


def six(planes: Array, first: int, step: int, tile: int, c: int) -> Any:
    """What lies beyond the channels is read too. It is in the scratch, and is never stored."""
    return (
        simd.load(planes, (first, tile, c)),
        simd.load(planes, (first + step, tile, c)),
        simd.load(planes, (first + 2 * step, tile, c)),
        simd.load(planes, (first + 3 * step, tile, c)),
        simd.load(planes, (first + 4 * step, tile, c)),
        simd.load(planes, (first + 5 * step, tile, c)),
    )


def transform_output(
    planes: Array, tile: int, y: Array, top: int, left: int, bias: Array, bounds: Any
) -> None:
    height, width, outputs = y.shape
    for o in range(0, outputs, simd.lanes(y)):
        n = outputs - o
        for j in range(6):
            for i, v in enumerate(to_output(*six(planes, j, 6, tile, o))):
                simd.store(planes, (6 * i + j, tile, o), v, n)
        start = simd.load(bias, o, n)
        for i in range(min(4, height - top)):
            for j, v in enumerate(to_output(*six(planes, 6 * i, 1, tile, o))):
                if left + j < width:
                    simd.store(y, (top + i, left + j, o), simd.clip(v + start, *bounds), n)


def total(sizes: Array, top: int, left: int, side: int) -> Any:
    result = sizes.dtype.type(0)
    for h in range(top, min(top + side, sizes.shape[0])):
        for w in range(left, min(left + side, sizes.shape[1])):
            result += sizes[h, w]
    return result


def plain_sum(
    x: Array, packed: Array, y: Array, h: int, w: int, bias: Array, bounds: Any, vectors: int
) -> None:
    _, count, channels, width = packed.shape
    for p in range(count):
        sums = simd.load(bias, p * width, len(bias) - p * width, vectors)
        for tap, c in np.ndindex(9, channels):
            weights = simd.load(packed, (PLAIN + tap, p, c, 0), vectors=vectors)
            sums = simd.fma(x[h + tap // 3, w + tap % 3, c], weights, sums)
        simd.store(y, (h, w, p * width), simd.clip(sums, *bounds), len(bias) - p * width)


def _packed_for(node: ConvNode, w: tuple[int, ...], dtype: np.dtype, lanes: int, vectors: int) -> Any:
    return (GAINS + 1, *panels_for(node, w[2:], dtype, lanes, vectors)[0]), dtype


def _scratch_for(node: ConvNode, x: tuple[int, ...], y: tuple[int, ...], dtype: np.dtype, lanes: int) -> Any:
    return (36 * (BATCH + 1) * (x[2] + y[2]) + x[0] * x[1] + lanes,), dtype


def _decline(node: ConvNode) -> str | None:
    if node.kernel_size != (3, 3):
        return f"needs a 3×3 kernel, got {node.kernel_size}"
    return None if node.weight_shape[1] <= _MAX_CHANNELS else f"needs at most {_MAX_CHANNELS} input channels"


def _estimate(node: ConvNode, dtype: np.dtype, lanes: int, registers: int, vectors: int) -> float:
    (height, width), inputs, outputs = (
        node.output_size,
        node.weight_shape[1],
        node.out_channels // node.groups,
    )
    tiles = -(-height // 4) * -(-width // 4)
    transforms = tiles * (600 + 150 * (-(-inputs // lanes) + -(-outputs // lanes)))
    streaming = 36 * inputs * outputs * dtype.itemsize / 20
    products = 36 * tile_seconds(tiles, inputs, outputs, dtype, lanes, registers, vectors)
    return max(1, node.batch) * node.groups * (products + seconds(transforms + streaming))


@kernel(
    ConvNode,
    dtypes=["float32", "float64"],
    flags="jit_winograd",
    named_by_flags=True,
    each_group=True,
    variants=TILES,
    unit=4,
    min_columns=256,
    pack=pack,
    packed=_packed_for,
    scratch=_scratch_for,
    when=_decline,
    estimate=_estimate,
    default=lambda node: False,
)
def winograd(
    x: Array, packed: Array, y: Array, bias: Array, bounds: Any, scratch: Array, vectors: int
) -> None:
    (height, width, outputs), channels, limits = y.shape, x.shape[2], np.finfo(x.dtype)
    rows = BATCH + 1  # an odd number, so that the planes do not all fall into the same cache sets
    ends = 36 * rows * channels, 36 * rows * (channels + outputs)
    inputs = scratch[: ends[0]].reshape(36, rows, channels)
    products = scratch[ends[0] : ends[1]].reshape(36, rows, outputs)
    sizes = scratch[ends[1] : ends[1] + x.shape[0] * x.shape[1]].reshape(x.shape[:2])
    gains, no_bounds = packed[GAINS].reshape(-1)[:channels], (x.dtype.type(-np.inf), x.dtype.type(np.inf))
    weigh(x, gains, sizes)
    floor = max(gains.sum(), 1) * (limits.tiny / limits.eps)  # nothing near underflow is trusted

    across = (width + 3) // 4
    tiles = (height + 3) // 4 * across
    for first in range(0, tiles, BATCH):
        count = min(BATCH, tiles - first)
        for tile in range(count):
            transform_input(x, (first + tile) // across * 4, (first + tile) % across * 4, inputs, tile)
        whole = count + -count % ROWS if count % ROWS > 1 else count  # spare rows cost less than single ones
        for plane in range(36):
            multiply(
                inputs[plane, :whole], packed[plane], products[plane, :whole], bias[:0], no_bounds, vectors
            )
        for tile in range(count):
            top, left = (first + tile) // across * 4, (first + tile) % across * 4
            transform_output(products, tile, y, top, left, bias, bounds)
            size = total(sizes, top, left, 6)
            if size == 0:
                continue
            least = max(size / MAX_SPREAD, floor) if size < limits.max * limits.eps**2 else np.nan
            for h in range(top, min(top + 4, height)):
                for w in range(left, min(left + 4, width)):
                    if not (sizes[h + 1, w + 1] > least or total(sizes, h, w, 3) > least):
                        plain_sum(x, packed, y, h, w, bias, bounds, vectors)
