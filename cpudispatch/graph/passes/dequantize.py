"""Moves the integer bias, the conversion to float and the scale that follow an 8-bit layer into it.

Its result is then a float, so the later passes can add bias, residual and activation too.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..graph import Graph
from ..integers import can_join_sums
from ..ops import Conv, Elementwise, Layer, Op
from .matching import is_per_channel, next_step


def fuse_dequantization(graph: Graph) -> None:
    for layer in graph.ops(Layer):
        weights = layer.weights
        if (
            layer.y.dtype != np.int32
            or not weights.constant
            or not (isinstance(layer, Conv) or weights.ndim == 2)
        ):
            continue
        ops: list[Op] = [layer]
        step = next_step(graph, layer.y, "add")
        if step and is_per_channel(layer, step[1]) and can_join_sums(layer, step[1]):
            ops.append(step[0])
            layer = replace(layer, sum_bias=step[1])
        cast = graph.only_user(ops[-1].y)
        if not isinstance(cast, Elementwise) or cast.function != "cast" or cast.y.dtype != np.float32:
            continue
        step = next_step(graph, cast.y, "mul")
        if step and is_per_channel(layer, step[1]):
            graph.fuse([*ops, cast, step[0]], replace(layer, scale=step[1]))
