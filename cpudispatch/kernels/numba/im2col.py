"""`gemm_<isa>_numba` for convolutions: gather some pixels' windows into rows, and multiply those."""

import math
from typing import Any

import numpy as np

from ... import simd
from ...problem import ConvNode
from ..plain.kernel import kernel
from .common import ROWS, reals, seconds
from .gemm import Array, multiply
from .pointwise import ON_PANELS, estimate

_GATHERED = 8 * ROWS  # windows at a time


def _rows_for(node: ConvNode, w: tuple[int, ...], dtype: np.dtype) -> Any:
    return (_GATHERED, math.prod(w[:-1]) * reals(dtype)), np.empty(0, dtype).real.dtype


def _estimate(node: ConvNode, dtype: np.dtype, lanes: int, registers: int, vectors: int) -> float:
    taps = node.batch * node.groups * math.prod(node.output_size) * math.prod(node.kernel_size)
    return estimate(node, dtype, lanes, registers, vectors) + seconds(
        taps * (8 + 2 * node.weight_shape[1] / lanes)
    )


@kernel(ConvNode, flags="gemm", min_columns=128, scratch=_rows_for, estimate=_estimate, **ON_PANELS)
def im2col(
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
    (depth, height, width, outputs), channels, real = y.shape, panels.shape[4], panels.dtype
    image, sums = x.view(real), y.reshape(depth * height * width, outputs).view(real)
    weights = panels.reshape(len(panels), scratch.shape[1], panels.shape[5])
    deep, high, wide, run = panels.shape[1:5]
    if dilation[2] == 1:  # the taps of a line lie end to end
        wide, run = 1, wide * run
    lines = image.reshape(x.shape[0], x.shape[1], x.shape[2] * channels)
    for first in range(0, len(sums), _GATHERED):
        count = min(_GATHERED, len(sums) - first)
        for row in range(count):
            line, w = divmod(first + row, width)
            d, h = divmod(line, height)
            for tap, (i, j, k) in enumerate(np.ndindex(deep, high, wide)):
                source = lines[d * stride[0] + i * dilation[0], h * stride[1] + j * dilation[1]]
                start = (w * stride[2] + k * dilation[2]) * channels
                for c in range(0, run, simd.lanes(image)):
                    simd.store(scratch, (row, tap * run + c), simd.load(source, start + c, run - c), run - c)
        multiply(scratch[:count], weights, sums[first : first + count], bias.view(real), bounds, vectors)
