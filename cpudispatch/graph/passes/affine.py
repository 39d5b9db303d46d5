"""Folds arithmetic with one constant per output channel into a layer's weights and bias.

That covers BatchNorm, a bias in a node of its own, and Caffe's Scale.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..graph import Graph
from ..ops import Conv, Layer, Op
from ..tensors import Tensor, derived, literal
from .matching import next_step

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


def fold_affine(graph: Graph) -> None:
    for layer in graph.ops(Layer):
        if not layer.has_constant_weights or layer.y.dtype.kind != "f":
            continue
        if not isinstance(layer, Conv) and layer.weights.ndim != 2:
            continue
        ops: list[Op] = [layer]
        while step := next_step(graph, ops[-1].y, *_ARITHMETIC):
            op, operand = step
            folded = _folded(layer, str(op.function), operand)
            if folded is None:
                break
            layer = folded
            ops.append(op)
        if len(ops) > 1:
            graph.fuse(ops, layer)


def _folded(layer: Layer, function: str, operand: Tensor) -> Layer | None:
    y, weights, bias = layer.y, layer.weights, layer.bias
    axis = 1 if isinstance(layer, Conv) else y.ndim - 1
    aligned = (1,) * (y.ndim - operand.ndim) + operand.shape
    if operand.constant is None or operand.size != aligned[axis]:
        return None
    arithmetic = _ARITHMETIC[function]
    if function in ("mul", "div"):
        if weights.dtype != y.dtype:  # 8-bit weights cannot take a factor
            return None
        # An infinite weight would turn the zeros of the padding, and sums of mixed signs, into NaN.
        with np.errstate(all="ignore"):
            if not np.isfinite(arithmetic(1, operand.array())).all():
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
