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


def _estimate(node: ConvNode, lanes: int) -> float:
    return seconds(node.batch * math.prod(node.output_size) * -(-node.groups // lanes) * (node.depth + 4))


@kernel(
    ConvNode,
    dtypes=REAL,
    flags="jit_dw",
    named_by_flags=True,
    rank=3,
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
    groups: int,
    bias: Array,
    bounds: tuple[Any, Any],
) -> None:
    (depth, height, width, _), lanes = y.shape, simd.lanes(x)
    for d in range(depth):
        for h in range(height):
            for i in range(0, width, _PIXELS):
                at = d, h, max(0, min(i, width - _PIXELS))  # the last strip overlaps the one before
                for c in range(0, groups - lanes + 1, lanes):
                    strip(x, w, y, stride, dilation, bias, bounds, at, c, lanes)
                if groups % lanes:
                    strip(
                        x, w, y, stride, dilation, bias, bounds, at, groups - groups % lanes, groups % lanes
                    )


def strip(
    x: Array,
    w: Array,
    y: Array,
    stride: Any,
    dilation: Any,
    bias: Array,
    bounds: Any,
    at: Any,
    c: int,
    count: int,
) -> None:
    """`count` channels from `c` on. A line that is shorter than a strip repeats its last pixel."""
    (d, h, i), last, pixels = at, y.shape[2] - 1, x.reshape(x.size)
    step, (_, height, width, channels) = stride[2] * x.shape[3], x.shape
    p0, p1, p2, p3 = i * step, min(i + 1, last) * step, min(i + 2, last) * step, min(i + 3, last) * step
    p4, p5, p6 = min(i + 4, last) * step, min(i + 5, last) * step, min(i + 6, last) * step
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = simd.load(bias, c, count)
    for t in range(w.shape[0]):
        for u in range(w.shape[1]):
            line = (d * stride[0] + t * dilation[0]) * height + h * stride[1] + u * dilation[1]
            for v in range(w.shape[2]):
                tap, weight = (
                    (line * width + v * dilation[2]) * channels + c,
                    simd.load(w, (t, u, v, 0, c), count),
                )
                s0 = simd.fma(simd.load(pixels, np.uintp(tap + p0), count), weight, s0)
                s1 = simd.fma(simd.load(pixels, np.uintp(tap + p1), count), weight, s1)
                s2 = simd.fma(simd.load(pixels, np.uintp(tap + p2), count), weight, s2)
                s3 = simd.fma(simd.load(pixels, np.uintp(tap + p3), count), weight, s3)
                s4 = simd.fma(simd.load(pixels, np.uintp(tap + p4), count), weight, s4)
                s5 = simd.fma(simd.load(pixels, np.uintp(tap + p5), count), weight, s5)
                s6 = simd.fma(simd.load(pixels, np.uintp(tap + p6), count), weight, s6)
    for pixel, sums in enumerate((s0, s1, s2, s3, s4, s5, s6)):
        simd.store(y, (d, h, min(i + pixel, last), c), simd.clip(sums, *bounds), count)
