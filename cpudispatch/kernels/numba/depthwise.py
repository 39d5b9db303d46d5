"""`jit_<isa>_dw_numba`: vectors of channels, and seven pixels that share each load of the weights."""

import math
from typing import Any

import numpy as np

from ... import simd
from ...problem import ConvNode
from ..plain.kernel import kernel
from .common import REAL, lacks_generated_code, seconds
from .gemm import Array

_PIXELS = 7


def _decline(node: ConvNode) -> str | None:
    if node.groups == node.in_channels == node.out_channels:
        return None
    sizes = f"{node.in_channels} inputs, {node.out_channels} outputs and {node.groups} groups"
    return f"needs a group for each input and output, got {sizes}"


def _estimate(node: ConvNode, lanes: int, step: int) -> float:
    is_usual = (node.kernel_size[-1], node.stride[-1], node.dilation[-1]) == (3, step, 1)
    if step and not is_usual:
        return math.inf
    vectors = node.batch * math.prod(node.output_size) * -(-node.groups // lanes)
    return seconds(vectors * (node.depth * (0.7 if step else 1.5) + 4))


@kernel(
    ConvNode,
    dtypes=REAL,
    flags="jit_dw",
    named_by_flags=True,
    rank=3,
    variants=[{"step": step} for step in (0, 1, 2)],
    when=_decline,
    estimate=_estimate,
    default=lacks_generated_code,
)
def depthwise(
    x: Array,
    w: Array,
    y: Array,
    stride: Any,
    dilation: Any,
    padding: Any,
    groups: int,
    bias: Array,
    bounds: Any,
    step: int,
) -> None:
    """With a `step` it has code for three taps at that stride, in which neighbouring pixels share loads."""
    (depth, height, width, _), lanes = y.shape, simd.lanes(x)
    general = w.shape[2], stride[2], dilation[2], min(width, _PIXELS)
    whole = groups - groups % lanes if step > 0 and general == (3, step, 1, _PIXELS) else 0
    for d, h in np.ndindex(depth, height):
        for first in range(0, width, _PIXELS):
            i = max(0, min(first, width - _PIXELS))  # the last strip overlaps the one before
            corner = d * stride[0] - padding[0], h * stride[1] - padding[1], i * stride[2] - padding[2]
            is_near = corner[2] >= -1 and corner[2] + (_PIXELS - 1) * step + 1 < x.shape[2]
            window, out = (x, corner, dilation), y[d, h, i:]
            for c in range(0, whole * is_near, lanes):
                strip(window, w, out, bias, bounds, (3, step, 1, _PIXELS), True, c, lanes)
            for c in range(whole * is_near, groups, lanes):
                strip(window, w, out, bias, bounds, general, False, c, groups - c)


def strip(
    window: Any, w: Array, y: Array, bias: Array, bounds: Any, along: Any, is_near: bool, c: int, count: int
) -> None:
    """`count` channels from `c` on. If the strip `is_near`, only its first and last input can be padding."""
    (x, (front, top, left), gaps), (taps, step, gap, pixels) = window, along
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = simd.load(bias, c, count)

    def read(d: Any, h: Any, pixel: int, tap: int) -> Any:
        at = min(pixel, pixels - 1) * step + tap * gap  # a short line repeats its last pixel
        if (is_near and 0 < at < (_PIXELS - 1) * step + 2) or 0 <= left + at < x.shape[2]:
            return simd.load(x, (d, h, np.uintp(left + at), c), count)
        return simd.zeros(x)

    for t in range(w.shape[0]):
        for u in range(w.shape[1]):
            d, h = np.uintp(front + t * gaps[0]), np.uintp(top + u * gaps[1])
            if d >= np.uintp(x.shape[0]) or h >= np.uintp(x.shape[1]):
                continue
            for v in range(taps):
                weight = simd.load(w, (t, u, v, 0, c), count)
                s0, s1 = simd.fma(read(d, h, 0, v), weight, s0), simd.fma(read(d, h, 1, v), weight, s1)
                s2, s3 = simd.fma(read(d, h, 2, v), weight, s2), simd.fma(read(d, h, 3, v), weight, s3)
                s4, s5 = simd.fma(read(d, h, 4, v), weight, s4), simd.fma(read(d, h, 5, v), weight, s5)
                s6 = simd.fma(read(d, h, 6, v), weight, s6)
    for pixel, sums in enumerate((s0, s1, s2, s3, s4, s5, s6)):
        simd.store(y, (min(pixel, pixels - 1), c), simd.clip(sums, *bounds), count)
