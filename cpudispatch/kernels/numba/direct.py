"""`jit_<isa>_numba`: the tile of `gemm.py`, whose six rows are windows that are read where they lie."""

import math
from typing import Any

import numpy as np

from ... import simd
from ...problem import ConvNode
from ..plain.kernel import kernel
from .common import ROWS
from .gemm import Array
from .pointwise import ON_PANELS, estimate


def _table_for(node: ConvNode, w: tuple[int, ...], y: tuple[int, ...]) -> Any:
    """Unsigned, so that Numba need not look for negative indices."""
    return (math.prod(y[:-1]) + math.prod(w[:-2]),), np.uint32


def list_offsets(table: Array, extents: tuple[int, ...], steps: tuple[int, ...], x: Array) -> Array:
    """Where in the flat `x` each point of a grid lies."""
    (_, height, width, channels), at = x.shape, 0
    for d in range(extents[0]):
        for h in range(extents[1]):
            for w in range(extents[2]):
                table[at] = ((d * steps[0] * height + h * steps[1]) * width + w * steps[2]) * channels
                at += 1
    return table[:at]


def _estimate(node: ConvNode, dtype: np.dtype, lanes: int, registers: int, vectors: int) -> float:
    return 1.02 * estimate(node, dtype, lanes, registers, vectors)  # for the tables


@kernel(ConvNode, flags="jit", scratch=_table_for, estimate=_estimate, **ON_PANELS)
def direct(
    x: Array,
    panels: Array,
    y: Array,
    stride: Any,
    dilation: Any,
    bias: Array,
    bounds: tuple[Any, Any],
    scratch: Array,
    vectors: int,
) -> None:
    (count, deep, high, wide, run, width), (low, top), real = panels.shape, bounds, panels.dtype
    if dilation[2] == 1:  # the taps of a line lie end to end
        wide, run = 1, wide * run
    image, starts = x.view(real), bias.view(real)
    windows = list_offsets(scratch, y.shape[:3], stride, image)
    taps = list_offsets(scratch[len(windows) :], (deep, high, wide), dilation, image)
    a, m, n = image.reshape(image.size), len(windows), len(starts)
    weights, sums = panels.reshape(count, len(taps), run, width), y.view(real).reshape(m, n)
    for p in range(count):
        j = p * width
        start = simd.load(starts, j, n - j, vectors)
        for i in range(0, m - ROWS + 1, ROWS):
            s0 = s1 = s2 = s3 = s4 = s5 = start
            a0, a1, a2 = a[windows[i] :], a[windows[i + 1] :], a[windows[i + 2] :]
            a3, a4, a5 = a[windows[i + 3] :], a[windows[i + 4] :], a[windows[i + 5] :]
            for t in range(len(taps)):
                for c in range(run):
                    k, w = taps[t] + c, simd.load(weights, (p, t, c, 0), vectors=vectors)
                    s0, s1, s2 = simd.fma(a0[k], w, s0), simd.fma(a1[k], w, s1), simd.fma(a2[k], w, s2)
                    s3, s4, s5 = simd.fma(a3[k], w, s3), simd.fma(a4[k], w, s4), simd.fma(a5[k], w, s5)
            for row, total in enumerate((s0, s1, s2, s3, s4, s5)):
                simd.store(sums, (i + row, j), simd.clip(total, low, top), n - j)
        for i in range(m - m % ROWS, m):
            total, a0 = start, a[windows[i] :]
            for t in range(len(taps)):
                for c in range(run):
                    total = simd.fma(
                        a0[taps[t] + c], simd.load(weights, (p, t, c, 0), vectors=vectors), total
                    )
            simd.store(sums, (i, j), simd.clip(total, low, top), n - j)
