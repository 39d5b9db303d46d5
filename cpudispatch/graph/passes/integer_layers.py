"""Has a float layer whose input and weights were both dequantized multiply the 8-bit values themselves.

Its sums are then exact, and its result is still a float.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...base.dtypes import is_8bit
from ..graph import Graph
from ..integers import MAX_DEPTH, can_join_sums, depth_of, dequantized, grid_of
from ..ops import Conv, Elementwise, Layer, Op
from ..tensors import Tensor, constant, derived, literal


class _Stored(NamedTuple):
    """A constant's integers, with a scale and a zero point that have as many axes."""

    steps: Tensor
    scale: np.ndarray
    zero: np.ndarray


def make_layers_integer(graph: Graph) -> None:
    changes: dict[Op, list[Op]] = {}
    for layer in graph.ops(Layer):
        source = graph.producer(layer.x, Elementwise)
        grid = grid_of(source, "dequantize")
        if source is None or grid is None or not layer.has_constant_weights:
            continue
        weights = _stored(layer.weights)
        if weights is None or not is_8bit(weights.steps.dtype) or not 0 < depth_of(layer) <= MAX_DEPTH:
            continue
        scale, zero = (_by_output(layer, values) for values in weights[1:])
        if scale is None or zero is None or not np.isfinite(scale := scale * grid.scale).all():
            continue
        new = replace(
            layer,
            x=source.operands[0],
            weights=weights.steps,
            input_zero_point=literal(grid.zero, grid.dtype) if grid.zero else None,
            weight_zero_point=constant(zero.astype(np.int32)) if zero.any() else None,
            scale=constant(scale),
        )
        bias = _stored(layer.bias) if layer.bias else None
        if bias and bias.steps.dtype == np.int32 and not bias.zero.any() and can_join_sums(layer, bias.steps):
            # Quantizers give a bias the scale of the sums, to a last bit.
            if np.allclose(bias.scale, scale, rtol=3e-7, atol=0):
                new = replace(new, bias=None, sum_bias=bias.steps)
        changes[layer] = [new]
    graph.rewrite(changes)


def _stored(tensor: Tensor) -> _Stored | None:
    """If the constant was dequantized, and then perhaps transposed, as Gemm's weights are."""
    recipe, axes = tensor.constant, None
    if recipe and recipe.function is np.transpose:
        recipe, axes = recipe.arguments[0].constant, recipe.arguments[1]
    if recipe is None or recipe.function is not dequantized:
        return None
    steps, *parameters = recipe.arguments
    scale, zero = (
        np.array(item.array(), ndmin=steps.ndim).transpose(axes or range(steps.ndim)) for item in parameters
    )
    if axes:
        steps = derived(np.transpose, tensor.shape, steps.dtype, steps, axes, is_column_major=axes == (1, 0))
    return _Stored(steps, scale, zero)


def _by_output(layer: Layer, values: np.ndarray) -> np.ndarray | None:
    """A parameter of the weights as one for each output channel, unless it varies along the sums."""
    if isinstance(layer, Conv):
        axis = 0 if layer.output_padding is None else 1
    elif layer.weights.ndim == 2:
        axis = 1
    else:
        return None
    if values.size != values.shape[axis]:
        return None
    return np.resize(
        values, int(layer.y.shape[layer.channel_axis])
    )  # the groups of a transposed layer repeat them
