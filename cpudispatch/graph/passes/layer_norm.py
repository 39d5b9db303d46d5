"""Recognises a layer normalisation along the last axis, with its scale and bias.

centred = x - mean(x);  y = centred / sqrt(mean(centred * centred) + epsilon) * scale + bias
"""

from __future__ import annotations

from dataclasses import replace

from ...base.symbols import surely_equal
from ..graph import Graph
from ..ops import Elementwise, LayerNorm, Op, Reduce
from ..tensors import Tensor
from .matching import next_step, split_scalar


def recognise_layer_norms(graph: Graph) -> None:
    for quotient in graph.ops(Elementwise):
        found = _match(graph, quotient) if quotient.function == "div" else None
        if found is None:
            continue
        ops, norm = found
        if step := next_step(graph, ops[-1].y, "mul"):
            ops.append(step[0])
            norm = replace(norm, scale=step[1])
        if step := next_step(graph, ops[-1].y, "add"):
            ops.append(step[0])
            norm = replace(norm, bias=step[1])
        if graph.can_fuse(ops):
            graph.fuse(ops, norm)


def _match(graph: Graph, quotient: Elementwise) -> tuple[list[Op], LayerNorm] | None:
    centred, deviation = quotient.operands
    difference = graph.applying("sub", centred)
    root = graph.applying("sqrt", deviation)
    if difference is None or root is None:
        return None
    x = difference.operands[0]
    mean = _row_mean(graph, difference.operands[1])
    guard = graph.applying("add", root.operands[0])
    guarded = split_scalar(guard)
    if mean is None or mean.x is not x or guard is None or guarded is None:
        return None
    if not surely_equal(quotient.y.shape, x.shape):
        return None
    variance = _row_mean(graph, guarded[0])
    square = graph.applying("mul", variance.x) if variance else None
    if variance is None or square is None or square.operands != (centred, centred):
        return None
    ops: list[Op] = [mean, difference, square, variance, guard, root, quotient]
    return ops, LayerNorm(origins=(), y=quotient.y, x=x, epsilon=guarded[1])


def _row_mean(graph: Graph, y: Tensor) -> Reduce | None:
    op = graph.producer(y, Reduce)
    return op if op and op.combine == "mean" and op.axes == (y.ndim - 1,) else None
