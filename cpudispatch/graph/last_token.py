"""Computes a result that has a position for each token at one position only."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..base.symbols import surely_equal
from .builder import GraphBuilder, Span, new_tensor
from .ops import Elementwise, MatMul, Op, Reshape, Softmax
from .tensors import Tensor, is_one, resized


def last_token(g: GraphBuilder, y: Tensor, axis: int, places: Tensor) -> Tensor:
    """`y` with one position along `axis`: the last, or for `(batch, tokens, ...)` those that `places` has.

    They count through all tokens of the batch. The product that makes `y` gets only these positions.
    """

    def pick(x: Tensor, axis: int) -> Tensor:
        if axis != 1 or not surely_equal(x.shape[0], places.shape[0]):
            return g.slice(x, {axis: Span(x.shape[axis] - 1, 1)})
        return g.gather(g.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), places, 0)

    producers = {op.y: op for op in g.ops}
    chain: list[tuple[Op, Tensor]] = []
    while (op := producers.get(y)) and (x := _only_source(op, axis)):
        chain.append((op, y := x))
        if isinstance(op, MatMul):
            break
    y = pick(y, axis)
    for op, x in reversed(chain):
        result = new_tensor(resized(op.y.shape, {axis: 1}), op.y.dtype)
        g.ops.append(replace(op, y=result, **_with_operand(op, x, y)))
        y = result
    return y


def _only_source(op: Op, axis: int) -> Tensor | None:
    """The one operand that differs from token to token, if the operation takes each token by itself."""
    y = op.y
    if isinstance(op, Elementwise):
        # Axes up to the tokens' must be single in the others, since each row may have another token picked.
        sources = {
            x for x in op.operands if not all(map(is_one, x.shape[: max(axis + 1 - y.ndim + x.ndim, 0)]))
        }
        x = sources.pop() if len(sources) == 1 else None
    elif isinstance(op, MatMul):
        is_plain = op.weights.ndim == 2 and op.residual is None and op.weights is not op.x
        x = op.x if is_plain and axis < y.ndim - 1 else None
    elif isinstance(op, Softmax):
        x = op.x if op.axis > axis else None
    else:
        x = op.x if isinstance(op, Reshape) else None
    is_alike = x is not None and x.ndim > axis and surely_equal(x.shape[: axis + 1], y.shape[: axis + 1])
    return x if is_alike and x and (x.ndim == y.ndim or isinstance(op, Reshape)) else None


def _with_operand(op: Op, old: Tensor, new: Tensor) -> dict[str, Any]:
    if isinstance(op, Elementwise):
        return {"operands": tuple(new if x is old else x for x in op.operands)}
    return {"x": new}
