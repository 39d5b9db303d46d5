"""Folds arithmetic with one constant per output channel into a layer's weights and bias.

That covers BatchNorm, a bias in a node of its own, and Caffe's Scale.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from ...base.dtypes import is_half
from ...base.snapshots import release_pages
from ..graph import Graph
from ..ops import Conv, Layer, Op
from ..tensors import Tensor, derived, literal
from .matching import is_per_channel, next_step

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


# Folding may scale the products, and so every partial sum, up by this much at most. It may take neither the
# largest weight nor the bias beyond the square root of the type's range.
MAX_GAIN = 2.0**16


def fold_affine(graph: Graph) -> None:
    for layer in graph.ops(Layer):
        if not layer.has_constant_weights or layer.y.dtype.kind != "f":
            continue
        if not isinstance(layer, Conv) and layer.weights.ndim != 2:
            continue
        ops: list[Op] = [layer]
        reach = _Reach(layer)
        while step := next_step(graph, ops[-1].y, *_ARITHMETIC):
            op, operand = step
            folded = _folded(layer, str(op.function), operand)
            if folded is None or not reach.admits(str(op.function), operand.array()):
                break
            layer = folded
            ops.append(op)
        if len(ops) > 1:
            graph.fuse(ops, layer)


class _Reach:
    """Tells whether folding one more step could overflow or underflow where the graph as written does not."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self._limit = layer, float(np.finfo(layer.y.dtype).max) ** 0.5
        self._least = self._most = 1.0  # of the factors so far
        self._bias = _largest(layer.bias.array()) if layer.bias else 0.0

    @cached_property
    def _weight(self) -> float:
        largest = _largest(weights := self._layer.weights.array())
        release_pages(weights)
        return largest or 1.0

    def admits(self, function: str, operand: np.ndarray) -> bool:
        if function in ("add", "sub"):
            self._bias += _largest(operand)
            return self._bias <= self._limit
        with np.errstate(all="ignore"):
            factors = np.abs(_ARITHMETIC[function](1, operand.astype(np.float64)))
        self._least *= float(factors.min(where=factors != 0, initial=1))
        self._most *= _largest(factors)
        self._bias *= _largest(factors)
        return (
            self._most <= MAX_GAIN
            and self._bias <= self._limit
            and self._most * self._weight <= self._limit
            and self._least * self._weight >= 1 / self._limit
        )


def _largest(array: np.ndarray) -> float:
    """The largest magnitude, or NaN."""
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))


def _folded(layer: Layer, function: str, operand: Tensor) -> Layer | None:
    y, weights, bias = layer.y, layer.weights, layer.bias
    axis = layer.channel_axis
    if operand.constant is None or not is_per_channel(layer, operand):
        return None
    arithmetic = _ARITHMETIC[function]
    if function in ("mul", "div"):
        # 8-bit weights cannot take a factor. Half ones are widened for it, which only pays in a convolution.
        if weights.dtype != y.dtype and not (is_half(weights.dtype) and isinstance(layer, Conv)):
            return None
        groups, output_axis = _output_channels(layer)
        arguments = (arithmetic, weights, operand, groups, output_axis)
        flipped = weights.constant is not None and weights.constant.is_column_major
        weights = derived(_scaled, weights.shape, y.dtype, *arguments, is_column_major=flipped)
    elif bias is None:
        bias = literal(0, y.dtype)
    if bias is not None:
        bias = derived(_per_channel, (y.shape[axis],), y.dtype, arithmetic, bias, operand, y.shape[axis])
    return replace(layer, weights=weights, bias=bias)


def _output_channels(layer: Layer) -> tuple[int, int]:
    """The groups that split axis 0 of the weights, and the axis that counts one group's outputs."""
    if not isinstance(layer, Conv):
        return 1, 1
    return layer.groups, 0 if layer.output_padding is None else 1


def _scaled(
    arithmetic: np.ufunc, weights: np.ndarray, factors: np.ndarray, groups: int, axis: int
) -> np.ndarray:
    grouped = weights.reshape(groups, -1, *weights.shape[1:])
    shape = [1] * grouped.ndim
    if factors.size > 1:
        shape[0], shape[axis + 1] = groups, -1
    return arithmetic(grouped, factors.reshape(shape))


def _per_channel(arithmetic: np.ufunc, bias: np.ndarray, operand: np.ndarray, channels: int) -> np.ndarray:
    return np.broadcast_to(arithmetic(bias, operand.ravel()), channels)
