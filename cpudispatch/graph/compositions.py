"""Functions that more than one operator or front end spells in the graph's operations."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .builder import GraphBuilder
from .tensors import Tensor


def standardised(
    g: GraphBuilder, x: Tensor, axes: Sequence[int], epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`(x - mean) / deviation` over `axes`, then the mean and the deviation."""
    mean = g.reduce(x, "mean", axes)
    centred = g.apply("sub", x, mean)
    variance = g.reduce(g.apply("mul", centred, centred), "mean", axes)
    deviation = g.apply("sqrt", g.apply("add", variance, epsilon))
    return g.apply("div", centred, deviation), mean, deviation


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
