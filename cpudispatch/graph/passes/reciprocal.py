"""Multiplies a float32 product by the reciprocal of a constant that divides it, as in attention.

That is faster, and it is how ONNX Runtime rounds, on which a quantised model's later values hang.
"""

from __future__ import annotations

import numpy as np

from ..graph import Graph
from ..ops import MatMul, single_function
from ..tensors import literal
from .matching import next_step


def multiply_by_reciprocals(graph: Graph) -> None:
    for product in graph.ops(MatMul):
        if product.y.dtype != np.float32:
            continue
        step = next_step(graph, product.y, "div")
        divisor = step[1].scalar() if step else None
        tiny = np.finfo(np.float32).tiny
        if step and divisor and tiny < abs(divisor) < 1 / tiny:  # or the reciprocal would lose digits
            operands = [product.y, literal(1 / divisor, product.y.dtype)]
            graph.fuse([step[0]], single_function("mul", operands, step[0].y, ()))
