"""Recognises a layer normalisation along the last axis, with its scale and bias.

centred = x - mean(x);  y = centred / sqrt(mean(centred * centred) + epsilon) * scale + bias

An RMS norm lacks the first step. The division may be a product with a reciprocal.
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
        found = _match(graph, quotient)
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
    if quotient.y.dtype.kind != "f" or (division := _division(graph, quotient)) is None:
        return None
    x, deviation, last = division
    root = graph.applying("sqrt", deviation)
    guard = root and graph.applying("add", root.operands[0])
    guarded = split_scalar(guard)
    if root is None or guard is None or guarded is None or not surely_equal(quotient.y.shape, x.shape):
        return None
    variance = _row_mean(graph, guarded[0])
    square = graph.applying("mul", variance.x) if variance else None
    if variance is None or square is None or square.operands != (x, x):
        return None
    ops: list[Op] = [square, variance, guard, root, *last]
    difference = graph.applying("sub", x)
    mean = difference and _row_mean(graph, difference.operands[1])
    if difference and mean and mean.x is difference.operands[0] and graph.can_fuse([mean, difference, *ops]):
        return [mean, difference, *ops], LayerNorm(origins=(), y=quotient.y, x=mean.x, epsilon=guarded[1])
    return ops, LayerNorm(origins=(), y=quotient.y, x=x, epsilon=guarded[1], centres=False)


def _division(graph: Graph, op: Elementwise) -> tuple[Tensor, Tensor, list[Op]] | None:
    """The dividend, the divisor, and the operations that divide."""
    if op.function == "div":
        return op.operands[0], op.operands[1], [op]
    for x, factor in (op.operands, op.operands[::-1]) if op.function == "mul" else ():
        if (reciprocal := graph.applying("div", factor)) and reciprocal.operands[0].scalar() == 1:
            return x, reciprocal.operands[1], [reciprocal, op]
    return None


def _row_mean(graph: Graph, y: Tensor) -> Reduce | None:
    op = graph.producer(y, Reduce)
    return op if op and op.combine == "mean" and op.axes == (y.ndim - 1,) else None
