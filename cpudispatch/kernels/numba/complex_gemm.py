"""`gemm_<isa>_numba` for complex matrices: (p + qi) · b is p · b + i · (q · b).

So a tile keeps two real sums for each of three rows, and `b` is packed as the real numbers that it holds.
"""

from typing import Any

import numpy as np

from ... import simd
from ...problem import GemmNode
from ..plain.kernel import kernel
from .common import COMPLEX, TILES, lacks_generated_code
from .gemm import Array, estimate, pack, panels_for

# NumPy's BLAS reads a thin matrix once, where we would also pack it.
_LEAST_SIDE = 32


def _panels_for(node: GemmNode, w: tuple[int, int], dtype: np.dtype, lanes: int, vectors: int) -> Any:
    return panels_for(node, (w[0], 2 * w[1]), np.empty(0, dtype).real.dtype, lanes, vectors)


def _is_default(node: GemmNode, dtype: np.dtype) -> bool:
    return lacks_generated_code(node, dtype) and min(node.m, node.n, node.k) >= _LEAST_SIDE


@kernel(
    GemmNode,
    dtypes=COMPLEX,
    flags="gemm",
    named_by_flags=True,
    variants=TILES,
    unit=3,
    pack=pack,
    packed=_panels_for,
    estimate=estimate,
    default=_is_default,
)
def complex_gemm(a: Array, panels: Array, y: Array, vectors: int) -> None:
    (count, depth, width), out = panels.shape, y.view(panels.dtype)
    for i in range(0, len(a), 3):
        rows = i, min(i + 1, len(a) - 1), min(i + 2, len(a) - 1)  # the last may repeat
        a0, a1, a2 = a[rows[0]], a[rows[1]], a[rows[2]]
        for p in range(count):
            p0 = q0 = p1 = q1 = p2 = q2 = simd.zeros(out, vectors)
            for k in range(depth):
                w = simd.load(panels, (p, k, 0), vectors=vectors)
                p0, q0 = simd.fma(a0[k].real, w, p0), simd.fma(a0[k].imag, w, q0)
                p1, q1 = simd.fma(a1[k].real, w, p1), simd.fma(a1[k].imag, w, q1)
                p2, q2 = simd.fma(a2[k].real, w, p2), simd.fma(a2[k].imag, w, q2)
            for row, (by_real, by_imag) in enumerate(((p0, q0), (p1, q1), (p2, q2))):
                sums = by_real + simd.times_i(by_imag)
                simd.store(out, (rows[row], p * width), sums, out.shape[1] - p * width)
