"""Moves the conversion to float and the scale that follow an 8-bit product into it.

Its result is then a float, so the later passes can add bias, residual and activation too.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..graph import Graph
from ..ops import Elementwise, MatMul
from ..tensors import is_one
from .matching import next_step


def fuse_dequantisation(graph: Graph) -> None:
    for product in graph.ops(MatMul):
        if product.y.dtype != np.int32 or not product.weights.constant or product.weights.ndim != 2:
            continue
        cast = graph.only_user(product.y)
        if not isinstance(cast, Elementwise) or cast.function != "cast" or cast.y.dtype != np.float32:
            continue
        step = next_step(graph, cast.y, "mul")
        if step and all(map(is_one, step[1].shape[:-1])):  # one number, or one for each column
            graph.fuse([product, cast, step[0]], replace(product, scale=step[1]))
