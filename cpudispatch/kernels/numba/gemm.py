"""`gemm_<isa>_numba`: a tile of six rows by a few vectors stays in registers while the depth goes by.

`b` is packed into panels as wide as the tile. Complex matrices are multiplied as real ones of twice the
depth and width: `a` and `y` as they lie, and `b` with each p + qi written as [[p, q], [-q, p]].
"""

from typing import Any

import numpy as np

from ... import simd
from ...problem import GemmNode
from ..plain.kernel import kernel
from .common import ALL, ROWS, TILES, lacks_generated_code, reals, tile_seconds

Array = np.ndarray
# NumPy's BLAS reads a thin complex matrix once, where we would also pack it.
_LEAST_COMPLEX_SIDE = 32


def panels_for(node: Any, w: tuple[int, ...], dtype: np.dtype, lanes: int, vectors: int) -> Any:
    *taps, depth, columns = w
    width, real = vectors * lanes, np.empty(0, dtype).real.dtype
    return (-(-columns * reals(dtype) // width), *taps, depth * reals(dtype), width), real


def pack(b: Array, panels: Array, vectors: int) -> None:
    (count, _, width), parts = panels.shape, b.itemsize // panels.itemsize
    for k in range(len(b)):
        row = b[k].view(panels.dtype)
        for p in range(count):
            simd.store(panels, (p, parts * k, 0), simd.load(row, p * width, len(row) - p * width, vectors))
            if parts == 2:
                first, second = panels[p, 2 * k], panels[p, 2 * k + 1]
                for j in range(vectors * simd.lanes(panels) // 2):
                    second[2 * j], second[2 * j + 1] = -first[2 * j + 1], first[2 * j]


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


def _estimate(node: GemmNode, dtype: np.dtype, lanes: int, registers: int, vectors: int) -> float:
    return node.batch_size * tile_seconds(node.m, node.k, node.n, dtype, lanes, registers, vectors)


def _is_default(node: GemmNode, dtype: np.dtype) -> bool:
    is_thin = dtype.kind == "c" and min(node.m, node.n, node.k) < _LEAST_COMPLEX_SIDE
    return lacks_generated_code(node, dtype) and not is_thin


@kernel(
    GemmNode,
    dtypes=ALL,
    flags="gemm",
    named_by_flags=True,
    variants=TILES,
    unit=ROWS,
    pack=pack,
    packed=panels_for,
    estimate=_estimate,
    default=_is_default,
)
def gemm(a: Array, panels: Array, y: Array, bias: Array, bounds: tuple[Any, Any], vectors: int) -> None:
    real = panels.dtype
    multiply(a.view(real), panels, y.view(real), bias.view(real), bounds, vectors)
