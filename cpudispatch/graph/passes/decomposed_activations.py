"""Recognises SiLU, GELU and HardSwish where an exporter has spelt them out.

Each is `coefficient * x * gate(slope * x + offset)`, with the products in any order.
"""

from __future__ import annotations

import math

from ...base.symbols import surely_equal
from ..graph import Graph
from ..ops import Elementwise, Op, single_function
from ..tensors import Tensor
from .matching import split_scalar

# Exporters round constants such as the root of 2 to float32, or type six digits of them.
TOLERANCE = 5e-6
MAX_PRODUCTS = 3


def recognise_activations(graph: Graph) -> None:
    for last in graph.ops(Elementwise):
        if last.y.dtype.kind != "f":
            continue
        product_ops: list[Op] = []
        coefficient, factors = _product(graph, last.y, product_ops)
        if len(factors) != 2:
            continue
        for x, gate in (factors, factors[::-1]):
            ops = list(product_ops)
            name = _activation(graph, x, gate, coefficient, ops)
            ops.reverse()
            if name and surely_equal(x.shape, last.y.shape) and graph.can_fuse(ops):
                graph.fuse(ops, single_function(name, [x], last.y, ()))
                break


def _product(graph: Graph, y: Tensor, ops: list[Op]) -> tuple[float, list[Tensor]]:
    """Write `y` as a number times some tensors. The operations that this undoes are added to `ops`."""
    op = graph.applying("mul", y) or graph.applying("div", y)
    # The activation's input is read twice, which keeps us from taking it apart too.
    if op is None or op in ops or len(ops) == MAX_PRODUCTS or (ops and not graph.only_user(y)):
        return 1.0, [y]
    if (scaled := split_scalar(op)) and scaled[1]:
        ops.append(op)
        coefficient, factors = _product(graph, scaled[0], ops)
        return coefficient * (scaled[1] if op.function == "mul" else 1 / scaled[1]), factors
    if op.function == "div":
        return 1.0, [y]
    ops.append(op)
    (left, left_factors), (right, right_factors) = (_product(graph, item, ops) for item in op.operands)
    return left * right, left_factors + right_factors


def _activation(graph: Graph, x: Tensor, gate: Tensor, coefficient: float, ops: list[Op]) -> str | None:
    """The name of `coefficient * x * gate`. The operations that make the gate are added to `ops`."""
    gate, _, lift = _line(graph, gate, x, ops, functions=("add",))
    op = graph.producer(gate, Elementwise)
    if op is None:
        return None
    ops.append(op)
    source, slope, offset = _line(graph, op.operands[0], x, ops)
    if source is not x:
        return None
    found = (coefficient, lift, slope, offset)
    if op.function == "sigmoid" and _close(found, (1, 0, 1, 0)):
        return "silu"
    if op.function == "erf" and _close(found, (0.5, 1, math.sqrt(0.5), 0)):
        return "gelu"
    if op.function == "clip" and op.operands[1].scalar() == 0:
        top = op.operands[2].scalar()
        if top and top > 0 and _close(found, (1 / top, 0, top / 6, top / 2)):
            return "hardswish"
    return None


def _line(
    graph: Graph, y: Tensor, x: Tensor, ops: list[Op], functions: tuple[str, ...] = ("add", "mul", "div")
) -> tuple[Tensor, float, float]:
    """Write `y` as `slope * source + offset`, going back no further than `x`."""
    slope, offset = 1.0, 0.0
    while y is not x:
        op = graph.producer(y, Elementwise)
        step = split_scalar(op)
        if op is None or step is None or op.function not in functions or step[1] == 0:
            break
        ops.append(op)
        y, number = step
        if op.function == "add":
            offset += slope * number
        else:
            slope *= number if op.function == "mul" else 1 / number
    return y, slope, offset


def _close(found: tuple[float, ...], wanted: tuple[float, ...]) -> bool:
    return all(math.isclose(a, b, rel_tol=TOLERANCE) for a, b in zip(found, wanted, strict=True))
