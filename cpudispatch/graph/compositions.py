"""Functions that more than one operator or front end spells in the graph's operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .builder import GraphBuilder
from .tensors import Tensor


def standardised(
    g: GraphBuilder, x: Tensor, axes: Sequence[int], epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`(x - mean) / deviation` over `axes`, then the mean and the deviation."""
    mean = g.reduce(x, "mean", axes)
    centred = g.apply("sub", x, mean)
    if list(axes) == [x.ndim - 1]:  # the passes recognise this, and their kernel allows for the drift
        y, deviation = rms_norm(g, centred, axes, epsilon)
        return y, mean, deviation
    drift = g.reduce(centred, "mean", axes)  # what rounding took from the mean, which matters far from zero
    square = g.reduce(g.apply("mul", centred, centred), "mean", axes)
    variance = g.apply("max", g.apply("sub", square, g.apply("mul", drift, drift)), 0)
    deviation = g.apply("sqrt", g.apply("add", variance, epsilon))
    return g.apply("div", g.apply("sub", centred, drift), deviation), mean, deviation


def rms_norm(g: GraphBuilder, x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """`x` over its root mean square along `axes`, and that root."""
    square = g.reduce(g.apply("mul", x, x), "mean", axes)
    root = g.apply("sqrt", g.apply("add", square, epsilon))
    return g.apply("div", x, root), root


def layer_norm(g: GraphBuilder, x: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """As `standardised`, over all axes from `axis` on. They become one row, which the passes recognise."""
    y, mean, deviation = standardised(g, merged_from(g, x, axis), [axis], epsilon)
    shape = x.shape[:axis] + (1,) * (x.ndim - axis)
    return g.reshape(y, x.shape), g.reshape(mean, shape), g.reshape(deviation, shape)


def group_norm(g: GraphBuilder, x: Tensor, groups: int, epsilon: float) -> Tensor:
    """Standardises each image's groups of channels."""
    grouped = g.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return g.reshape(standardised(g, grouped, range(2, grouped.ndim), epsilon)[0], x.shape)


def batch_norm(g: GraphBuilder, x: Tensor, parameters: Sequence[Any], epsilon: float) -> Tensor:
    """One product and one sum, which a layer can absorb. The scale and the bias may be None."""
    scale, bias, mean, variance = parameters
    factor = g.apply("div", scale or 1, g.apply("sqrt", g.apply("add", variance, epsilon)))
    return affine(g, x, factor, g.apply("sub", bias or 0, g.apply("mul", mean, factor)))


def affine(g: GraphBuilder, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """`x * scale + bias`, without those that are None."""
    y = g.apply("mul", x, scale) if scale else x
    return g.apply("add", y, bias) if bias else y


def per_channel(g: GraphBuilder, values: Tensor, x: Tensor) -> Tensor:
    """One number for each channel, shaped to broadcast against `x`."""
    return g.reshape(values, (values.size, *[1] * (x.ndim - 2)))


def merged_from(g: GraphBuilder, x: Tensor, axis: int) -> Tensor:
    return g.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))


def gelu_by_tanh(g: GraphBuilder, x: Tensor) -> Tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2 u)."""
    factor = 2 * math.sqrt(2 / math.pi)
    inner = g.apply("add", g.apply("mul", g.apply("mul", x, x), 0.044715 * factor), factor)
    return g.apply("mul", x, g.apply("sigmoid", g.apply("mul", x, inner)))


def divided(g: GraphBuilder, x: Tensor, divisor: Tensor | int) -> tuple[Tensor, Tensor]:
    """The quotient of integers, rounded towards zero, and the remainder."""
    whole = g.apply("div", x, divisor)
    return whole, g.apply("sub", x, g.apply("mul", whole, divisor))


def in_order(g: GraphBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A transposition that adds no operation where the axes stay as they are."""
    return x if list(axes) == sorted(axes) else g.transpose(x, axes)
