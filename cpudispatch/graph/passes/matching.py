"""Small questions that several passes ask about arithmetic."""

from __future__ import annotations

from ...base.symbols import surely_equal
from ..graph import Graph
from ..ops import Elementwise, Layer
from ..tensors import Tensor, is_one


def next_step(graph: Graph, x: Tensor, *functions: str) -> tuple[Elementwise, Tensor] | None:
    """If all that happens to `x` is one of these binary functions: that operation and its other operand.

    The result has the shape of `x`, and `x` is the left operand unless the order does not matter.
    """
    op = graph.only_user(x)
    if not isinstance(op, Elementwise) or op.function not in functions:
        return None
    if not surely_equal(op.y.shape, x.shape):
        return None
    left, right = op.operands
    if right is not x:
        return op, right
    if left is not x and op.function in ("add", "mul"):
        return op, left
    return None


def split_scalar(op: Elementwise | None) -> tuple[Tensor, float] | None:
    """The tensor and the constant number of an operation such as `x + 3`, `3 * x` or `x / 3`."""
    if op is None or op.function not in ("add", "mul", "div"):
        return None
    left, right = op.operands
    if (number := right.scalar()) is not None:
        return left, number
    if op.function != "div" and (number := left.scalar()) is not None:
        return right, number
    return None


def is_per_channel(layer: Layer, operand: Tensor) -> bool:
    """Whether what is broadcast against a layer's result is one number, or one for each of its channels."""
    lengths = enumerate(operand.shape, layer.y.ndim - operand.ndim)
    return all(is_one(length) for axis, length in lengths if axis != layer.channel_axis)
