"""Joins chains of elementwise operations into one formula, which takes one pass over memory."""

from __future__ import annotations

from dataclasses import replace

from ...base.symbols import surely_equal
from ..graph import Graph
from ..ops import Elementwise, Term
from ..tensors import Tensor

# The row driver addresses twelve arrays, and one of them is the result.
MAX_OPERANDS = 11
# Bounds the time to compile a formula.
MAX_TERMS = 32


def fuse_elementwise(graph: Graph) -> None:
    for op in graph.ops(Elementwise, backwards=True):
        while grown := _absorb_a_producer(graph, op):
            op = grown


def _absorb_a_producer(graph: Graph, op: Elementwise) -> Elementwise | None:
    for operand in op.operands:
        first = graph.producer(operand, Elementwise)
        # A smaller operand would be computed again for every position that it is broadcast to.
        if first is None or not surely_equal(operand.size, op.y.size) or graph.only_user(operand) is not op:
            continue
        joined = _joined(first, op)
        if len(joined.operands) <= MAX_OPERANDS and len(joined.formula) <= MAX_TERMS:
            return graph.fuse([first, op], joined)
    return None


def _joined(first: Elementwise, second: Elementwise) -> Elementwise:
    operands = tuple(dict.fromkeys(item for item in first.operands + second.operands if item is not first.y))
    places: dict[Tensor, int] = {operand: place for place, operand in enumerate(operands)}
    formula: list[Term] = []
    for op in (first, second):
        renumbered = [places[operand] for operand in op.operands]
        for term in op.formula:
            formula.append(term._replace(arguments=tuple(renumbered[place] for place in term.arguments)))
            renumbered.append(len(operands) + len(formula) - 1)
        places[op.y] = renumbered[-1]
    named = second if first.function == "dequantize" else first  # which a report leads with
    return replace(named, operands=operands, formula=tuple(formula))
