"""Einsum, as sums over axes and products of pairs. A diagonal runs in NumPy."""

from __future__ import annotations

import math

from ...graph.builder import GraphBuilder, broadcast
from ...graph.compositions import in_order
from ...graph.tensors import Tensor
from .registry import Call, Declined, operator, same_type

Labelled = tuple[Tensor, list[str]]


@operator("Einsum")
def einsum(g: GraphBuilder, call: Call) -> Tensor:
    same_type(*call.tensors())
    left, arrow, right = call.attribute("equation").replace(" ", "").partition("->")
    terms, tensors = left.split(","), call.tensors()
    if len(terms) != len(tensors):
        raise Declined
    operands = [
        (x, _labels(term, x.ndim - len(term.replace("...", ""))))
        for x, term in zip(tensors, terms, strict=True)
    ]
    every = [label for _, labels in operands for label in labels]
    if not arrow:
        right = "..." + "".join(
            sorted(label for label in every if label.isalpha() and every.count(label) == 1)
        )
    wanted = _labels(right, len({label for label in every if not label.isalpha()}))
    is_plain = all(len(set(labels)) == len(labels) == x.ndim for x, labels in operands)
    if not is_plain or len(set(wanted)) < len(wanted) or not set(wanted) <= set(every):
        raise Declined

    found = operands[0]
    for number, other in enumerate(operands[1:], 2):
        found = _product(
            g, found, other, {*wanted, *(label for _, labels in operands[number:] for label in labels)}
        )
    return _arranged(g, found, wanted)


def _labels(term: str, unnamed: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, as they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *map(str, range(unnamed if dots else 0, 0, -1)), *after]


def _arranged(g: GraphBuilder, operand: Labelled, wanted: list[str]) -> Tensor:
    """With these axes in this order, and summed over the others."""
    x, labels = operand
    summed = [axis for axis, label in enumerate(labels) if label not in wanted]
    x = g.reduce(x, "sum", summed)
    x = in_order(g, x, [*map(labels.index, wanted), *summed])
    return g.reshape(x, x.shape[: len(wanted)])


def _product(g: GraphBuilder, a: Labelled, b: Labelled, needed: set[str]) -> Labelled:
    shared = [label for label in a[1] if label in b[1]]
    batch, depth = ([label for label in shared if (label in needed) == is_kept] for is_kept in (True, False))
    rows, columns = (
        [label for label in labels if label in needed and label not in shared] for _, labels in (a, b)
    )
    x, w = _arranged(g, a, batch + rows + depth), _arranged(g, b, batch + depth + columns)
    n, m, k = len(batch), len(rows), len(depth)
    summed = broadcast(x.shape[n + m :], w.shape[n : n + k])
    x, w = g.expand(x, (*x.shape[: n + m], *summed)), g.expand(w, (*w.shape[:n], *summed, *w.shape[n + k :]))
    row_shape, column_shape, length = x.shape[n : n + m], w.shape[n + k :], math.prod(x.shape[n + m :])
    x = g.reshape(x, (*x.shape[:n], math.prod(row_shape), length))
    w = g.reshape(w, (*w.shape[:n], length, math.prod(column_shape)))
    y = g.matmul(x, w) if depth else g.apply("mul", x, w)
    return g.reshape(
        y, (*broadcast(x.shape[:n], w.shape[:n]), *row_shape, *column_shape)
    ), batch + rows + columns
