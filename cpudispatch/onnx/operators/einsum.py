"""Einsum, from left to right. A diagonal runs in NumPy."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...graph.builder import GraphBuilder, broadcast
from ...graph.compositions import in_order
from ...graph.tensors import Tensor
from ...problem.einsum import Labelled, Labels, Pairing, contract, parse
from .registry import Call, Declined, operator, same_type


@operator("Einsum")
def einsum(g: GraphBuilder, call: Call) -> Tensor:
    same_type(*(tensors := call.tensors()))
    terms, wanted = parse(call.attribute("equation"), [x.ndim for x in tensors])
    if any(len(set(labels)) < len(labels) for labels in terms):
        raise Declined
    return contract(_OnGraph(g), list(zip(tensors, terms, strict=True)), wanted, [range(len(terms))])


class _OnGraph(NamedTuple):
    g: GraphBuilder

    def arranged(self, operand: Labelled, wanted: Labels) -> Tensor:
        x, labels = operand
        summed = [axis for axis, label in enumerate(labels) if label not in wanted]
        x = in_order(self.g, self.g.reduce(x, "sum", summed), [*map(labels.index, wanted), *summed])
        return self.g.reshape(x, x.shape[: len(wanted)])

    def product(self, a: Labelled, b: Labelled, axes: Pairing) -> Labelled:
        g, (batch, rows, depth, columns) = self.g, axes
        x, w = self.arranged(a, batch + rows + depth), self.arranged(b, batch + depth + columns)
        n, m, k = len(batch), len(rows), len(depth)
        summed = broadcast(x.shape[n + m :], w.shape[n : n + k])
        row_shape, column_shape, length = x.shape[n : n + m], w.shape[n + k :], math.prod(summed)
        x, w = g.expand(x, (*x.shape[: n + m], *summed)), g.expand(w, (*w.shape[:n], *summed, *column_shape))
        x = g.reshape(x, (*x.shape[:n], math.prod(row_shape), length))
        w = g.reshape(w, (*w.shape[:n], length, math.prod(column_shape)))
        y = g.matmul(x, w) if depth else g.apply("mul", x, w)
        shape = *broadcast(x.shape[:n], w.shape[:n]), *row_shape, *column_shape
        return g.reshape(y, shape), batch + rows + columns
