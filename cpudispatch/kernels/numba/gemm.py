"""`gemm_<isa>_numba`: a tile of six rows by a few vectors stays in registers while the depth goes by.

`b` is packed into panels as wide as the tile. The convolutions share `pack` and `multiply`, and multiply
complex matrices as real ones of twice the depth and width, with each weight p + qi as [[p, q], [-q, p]].
"""

from typing import Any

import numpy as np

from ... import simd
from ...problem import GemmNode
from ..plain.kernel import kernel
from .common import REAL, ROWS, TILES, lacks_generated_code, reals, tile_seconds

Array = np.ndarray


def panels_for(node: Any, w: tuple[int, ...], dtype: np.dtype, lanes: int, vectors: int) -> Any:
    *taps, depth, columns = w
    width, real = vectors * lanes, np.empty(0, dtype).real.dtype
    return (-(-columns * reals(dtype) // width), *taps, depth * reals(dtype), width), real


def pack(b: Array, panels: Array, vectors: int) -> None:
    count, depth, width = panels.shape
    for k in range(len(b)):
        row = b[k].view(panels.dtype)
        for p in range(count):
            w = simd.load(row, p * width, len(row) - p * width, vectors)
            if depth == len(b):
                simd.store(panels, (p, k, 0), w)
            else:
                simd.store(panels, (p, 2 * k, 0), w)
                simd.store(panels, (p, 2 * k + 1, 0), simd.times_i(w))


def multiply(a: Array, panels: Array, y: Array, bias: Array, bounds: tuple[Any, Any], vectors: int) -> None:
    """y = clip(a @ b + bias), of real matrices."""
    (m, n), (count, depth, width), (low, high) = y.shape, panels.shape, bounds
    for p in range(count):
        j = p * width
        start = simd.load(bias, j, len(bias) - j, vectors)
        for i in range(0, m - ROWS + 1, ROWS):
            s0 = s1 = s2 = s3 = s4 = s5 = start
            for k in range(depth):
                w = simd.load(panels, (p, k, 0), vectors=vectors)
                s0, s1 = simd.fma(a[i, k], w, s0), simd.fma(a[i + 1, k], w, s1)
                s2, s3 = simd.fma(a[i + 2, k], w, s2), simd.fma(a[i + 3, k], w, s3)
                s4, s5 = simd.fma(a[i + 4, k], w, s4), simd.fma(a[i + 5, k], w, s5)
            for row, sums in enumerate((s0, s1, s2, s3, s4, s5)):
                simd.store(y, (i + row, j), simd.clip(sums, low, high), n - j)
        for i in range(m - m % ROWS, m):
            sums = start
            for k in range(depth):
                sums = simd.fma(a[i, k], simd.load(panels, (p, k, 0), vectors=vectors), sums)
            simd.store(y, (i, j), simd.clip(sums, low, high), n - j)


def estimate(node: GemmNode, dtype: np.dtype, lanes: int, registers: int, vectors: int) -> float:
    return max(1, node.batch_size) * tile_seconds(node.m, node.k, node.n, dtype, lanes, registers, vectors)


@kernel(
    GemmNode,
    dtypes=REAL,
    flags="gemm",
    named_by_flags=True,
    variants=TILES,
    unit=ROWS,
    pack=pack,
    packed=panels_for,
    estimate=estimate,
    default=lacks_generated_code,
)
def gemm(a: Array, panels: Array, y: Array, bias: Array, bounds: tuple[Any, Any], vectors: int) -> None:
    multiply(a, panels, y, bias, bounds, vectors)
