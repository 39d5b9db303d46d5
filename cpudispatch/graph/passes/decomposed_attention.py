"""Recognises attention where an exporter has spelt it out: `softmax(q @ k * scale + mask) @ v`.

The scale may be on the scores, the queries or the keys, and a mask may choose instead of add. Heads that are
repeated for grouped queries are read where they are.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ...base.symbols import Undecided, is_symbolic, surely_equal
from ..attention import attend
from ..builder import GraphBuilder
from ..graph import Graph
from ..ops import Elementwise, Expand, MatMul, Op, Reshape, Softmax, Transpose
from ..tensors import Tensor, is_one
from .matching import split_scalar


def recognise_attention(graph: Graph) -> None:
    changes: dict[Op, list[Op]] = {}
    for product in graph.ops(MatMul):
        if product.y.dtype.kind == "f" and product.weights.ndim > 2:
            try:
                if found := _Match(graph, product).operations():
                    changes[product] = found
            except (ValueError, Undecided):  # shapes that no attention node has
                continue
    graph.rewrite(changes)


class _Match:
    """Walks up from the product with the values. `_ops` gathers what only attention may read."""

    def __init__(self, graph: Graph, last: MatMul) -> None:
        self._graph, self._last, self._g = graph, last, GraphBuilder()
        self._ops: list[Op] = [last]
        self._g.origin = last.origins[0]
        self._settings: dict[str, Any] = {"scale": 1.0, "zero_hidden_rows": False}

    def operations(self) -> list[Op] | None:
        graph, g = self._graph, self._g
        softmax = graph.producer(self._unguarded(self._last.x), Softmax)
        if softmax is None or softmax.log or softmax.axis != softmax.y.ndim - 1:
            return None
        self._ops.append(softmax)
        scores, mask = self._unmasked(softmax.x)
        first = graph.producer(self._unscaled(scores), MatMul)
        if first is None or first.weights.ndim == 2 or not surely_equal(first.y.shape, softmax.y.shape):
            return None
        if is_symbolic((first.x.shape[-1], self._last.y.shape[-1])):
            return None  # a kernel is made for one size of head
        self._ops.append(first)
        if not graph.can_fuse(self._ops[::-1]):
            return None
        q, k = self._unscaled(first.x), self._keys(self._unscaled(first.weights))
        if not 2**-40 < self._settings["scale"] < 2**40:
            return None
        attend(g, q, self._unrepeated(k), self._unrepeated(self._last.weights), mask, **self._settings)
        origins = dict.fromkeys([g.origin, *(origin for op in self._ops[::-1] for origin in op.origins)])
        return [*g.ops[:-1], replace(g.ops[-1], y=self._last.y, origins=tuple(origins))]

    def _unguarded(self, weights: Tensor) -> Tensor:
        """PyTorch writes `where(isnan(weights), 0, weights)`, for the rows that see no key."""
        graph = self._graph
        choice = graph.applying("where", weights)
        test = choice and graph.applying("is_nan", choice.operands[0])
        if choice and test and test.operands[0] is choice.operands[2] and choice.operands[1].scalar() == 0:
            self._ops += [choice, test]
            self._settings["zero_hidden_rows"] = True
            return choice.operands[2]
        return weights

    def _unmasked(self, masked: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scores and the mask."""
        op = self._graph.producer(masked, Elementwise)
        if op and op.function == "add":
            for scores, mask in (op.operands, op.operands[::-1]):
                if self._is_product(scores):
                    self._ops.append(op)
                    return scores, mask
        if op and op.function == "where":
            condition, *choices = op.operands
            for is_kept, (scores, other) in ((True, choices), (False, choices[::-1])):
                if (hidden := other.scalar()) is not None and hidden < math.inf and self._is_product(scores):
                    self._ops.append(op)
                    self._settings["hidden_score"] = hidden
                    return scores, condition if is_kept else self._g.apply("equal", condition, False)
        return masked, None

    def _is_product(self, x: Tensor) -> bool:
        while step := self._scaling(x):
            x = step[1]
        return self._graph.producer(x, MatMul) is not None

    def _scaling(self, y: Tensor) -> tuple[Op, Tensor, float] | None:
        op = self._graph.applying("mul", y) or self._graph.applying("div", y)
        step = split_scalar(op)
        if op is None or step is None or step[0].ndim != y.ndim or not step[1] > 0:
            return None
        return op, step[0], step[1] if op.function == "mul" else 1 / step[1]

    def _unscaled(self, x: Tensor) -> Tensor:
        while step := self._scaling(x):
            op, x, factor = step
            self._ops.append(op)
            self._settings["scale"] *= factor
        return x

    def _keys(self, transposed: Tensor) -> Tensor:
        """As `(..., tokens, size)`. One exporter merges batch and heads around the transposition."""
        graph, (*batch, size, tokens) = self._graph, transposed.shape
        outer = graph.producer(transposed, Reshape)
        turn = graph.producer(outer.x if outer else transposed, Transpose)
        if (
            turn
            and turn.axes == _swapping_the_last(turn.y.ndim)
            and surely_equal(turn.y.shape[-2:], (size, tokens))
        ):
            inner = graph.producer(turn.x, Reshape) if outer else None
            keys = inner.x if inner else turn.x
            if surely_equal(keys.shape, (*batch, tokens, size)):
                return keys
        return self._g.transpose(transposed, _swapping_the_last(transposed.ndim))

    def _unrepeated(self, x: Tensor) -> Tensor:
        """The heads before each was repeated: `(..., heads, 1, tokens, size)`, expanded and merged."""
        merge = self._graph.producer(x, Reshape)
        spread = merge and self._graph.producer(merge.x, Expand)
        if not spread or not spread.x.ndim == spread.y.ndim == x.ndim + 1:
            return x
        *outer, heads, once, tokens, size = spread.x.shape
        times = spread.y.shape[-3]
        is_repeat = is_one(once) and surely_equal(spread.y.shape, (*outer, heads, times, tokens, size))
        if is_repeat and surely_equal(x.shape, (*outer, heads * times, tokens, size)):
            return self._g.reshape(spread.x, (*outer, heads, tokens, size))
        return x


def _swapping_the_last(ndim: int) -> tuple[int, ...]:
    return (*range(ndim - 2), ndim - 1, ndim - 2)
