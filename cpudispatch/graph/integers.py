"""Tensors of integers that stand for floats: `(steps - zero) * scale`.

"quantize" and "dequantize" are single functions of a formula, so that passes can find them. Their operands
are the tensor, the scale and the zero point, the last two as float32.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..base.dtypes import is_8bit
from .builder import GraphBuilder, broadcast, new_tensor
from .ops import Elementwise, Layer, Op, single_function
from .tensors import Tensor, derived

FLOAT32 = np.dtype(np.float32)
# float32 holds a bias up to here exactly, which matters to kernels that add up in floats.
MAX_SUM_BIAS = 2**24
# At this depth, products of 255 by 255 and such a bias still add up within int32.
MAX_DEPTH = (2**31 - MAX_SUM_BIAS) // 255**2


class Grid(NamedTuple):
    """What the 8-bit values of a whole tensor stand for."""

    scale: np.float32
    zero: int
    dtype: np.dtype


def quantize(g: GraphBuilder, x: Tensor, scale: Tensor, zero: Tensor, dtype: np.dtype) -> Tensor:
    """A float32 tensor as integers of 8 or 16 bits."""
    if x.constant and scale.constant and zero.constant:
        return derived(quantized, x.shape, dtype, x, scale, zero, dtype)
    return _applied(g, "quantize", dtype, x, scale, zero)


def dequantize(g: GraphBuilder, steps: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    if steps.constant and scale.constant and zero.constant:
        return derived(dequantized, steps.shape, FLOAT32, steps, scale, zero)
    steps = steps if steps.dtype.kind in "iu" else g.cast(steps, FLOAT32)  # no kernel reads single nibbles
    return _applied(g, "dequantize", FLOAT32, steps, scale, zero)


def _applied(g: GraphBuilder, function: str, dtype: np.dtype, *operands: Tensor) -> Tensor:
    y = new_tensor(broadcast(*(operand.shape for operand in operands)), dtype)
    g.ops.append(single_function(function, operands, y, (g.origin,)))
    return y


def quantized(x: np.ndarray, scale: np.ndarray, zero: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NaN gives the lowest value, as in the kernels."""
    limits = np.iinfo(dtype)
    return np.fmin(np.fmax(np.rint(x / scale) + zero, limits.min), limits.max).astype(dtype)


def dequantized(steps: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    return (steps.astype(FLOAT32) - zero) * scale


def grid_of(op: Op | None, function: str) -> Grid | None:
    """If the operation is this conversion, of 8 bits, with one constant scale above 0 and one zero point."""
    if not isinstance(op, Elementwise) or op.function != function:
        return None
    x, scale, zero = op.operands[0], op.operands[1].scalar(), op.operands[2].scalar()
    dtype = op.y.dtype if function == "quantize" else x.dtype
    if (
        scale is None
        or zero is None
        or x.ndim != op.y.ndim
        or not (is_8bit(dtype) and 2**-60 < scale < 2**60)
    ):
        return None
    return Grid(np.float32(scale), int(zero), dtype)


def depth_of(layer: Layer) -> int:
    """At least as many as the products in one of its sums."""
    return math.prod(layer.weights.shape) // max(int(layer.y.shape[layer.channel_axis]), 1)


def can_join_sums(layer: Layer, bias: Tensor) -> bool:
    """Whether an int32 bias can be added to the layer's sums without a wrap or a rounding."""
    return depth_of(layer) <= MAX_DEPTH and is_small_bias(bias)


def is_small_bias(bias: Tensor) -> bool:
    """Whether it is a constant within `MAX_SUM_BIAS`."""
    return bool(bias.constant and np.abs(bias.array().astype(np.int64)).max(initial=0) <= MAX_SUM_BIAS)
