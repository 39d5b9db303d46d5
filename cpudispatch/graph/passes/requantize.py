"""Has an 8-bit layer round its result to 8 bits itself, and add a shortcut of 8 bits.

Every rounding that the graph asks for is kept, since its saturation may stand for an activation.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...base.symbols import surely_equal
from ...problem.activation import clip_bounds
from ..graph import Graph
from ..integers import FLOAT32, Grid, grid_of
from ..ops import Elementwise, Layer, Op
from ..tensors import Tensor, constant, derived
from .epilogue import activation_of
from .matching import next_step


def fuse_requantization(graph: Graph) -> None:
    # Of two layers that are added up, the later one takes the sum.
    for layer in graph.ops(Layer, backwards=True):
        conversion = graph.only_user(layer.y)
        grid = grid_of(conversion, "quantize")
        if conversion is None or grid is None or layer.scale is None or layer.requantization:
            continue
        if layer.activation and not clip_bounds(layer.activation):
            continue  # it is too long to share the registers with a tile, and is not the same on every CPU
        ops: list[Op] = [layer, conversion]
        if layer.residual:
            if shortcut := _shortcut(graph, layer.residual, grid):
                source, theirs = shortcut
                how = _numbers(1 / grid.scale, grid.zero, theirs.scale, theirs.zero)
                graph.fuse([source, *ops], replace(layer, residual=source.operands[0], requantization=how))
        elif layer.activation or not layer.scale.constant:
            graph.fuse(ops, replace(layer, requantization=_numbers(1 / grid.scale, grid.zero, 1, 0)))
        else:
            scale, bias = (item and _divided(item, grid.scale) for item in (layer.scale, layer.bias))
            how = _numbers(1, grid.zero, 1, 0)
            _fuse_sum(
                graph, graph.fuse(ops, replace(layer, scale=scale, bias=bias, requantization=how)), grid
            )


def _fuse_sum(graph: Graph, layer: Layer, grid: Grid) -> None:
    """Add the shortcut that follows a layer whose scaled sums count steps of `grid`."""
    back = graph.only_user(layer.y)
    own = grid_of(back, "dequantize")
    step = next_step(graph, back.y, "add") if back and own and own.zero == grid.zero else None
    if (
        back is None
        or own is None
        or step is None
        or layer.bias
        or not surely_equal(step[1].shape, layer.y.shape)
    ):
        return
    ops: list[Op] = [layer, back, step[0]]
    activation, last = None, graph.only_user(step[0].y)
    following = activation_of(last) if isinstance(last, Elementwise) and last.y.ndim == layer.y.ndim else None
    if last and following and (bounds := clip_bounds(following)):
        activation = ("clip", *(bound / float(own.scale) for bound in bounds))
        ops.append(last)
        last = graph.only_user(last.y)
    final = grid_of(last, "quantize")
    if last and final and (shortcut := _shortcut(graph, step[1], final)):
        source, theirs = shortcut
        limits = np.iinfo(grid.dtype)
        fused = replace(
            layer,
            bounds=_numbers(limits.min - grid.zero, limits.max - grid.zero),
            residual=source.operands[0],
            activation=activation,
            requantization=_numbers(
                own.scale / final.scale, final.zero, theirs.scale / own.scale, theirs.zero
            ),
        )
        graph.fuse([source, *ops, last], fused)


def _shortcut(graph: Graph, floats: Tensor, output: Grid) -> tuple[Elementwise, Grid] | None:
    """The conversion that made a residual from bytes of the output's type, and their grid."""
    source = graph.producer(floats, Elementwise)
    grid = grid_of(source, "dequantize")
    return (
        (source, grid) if source and grid and grid.dtype == output.dtype and graph.only_user(floats) else None
    )


def _divided(x: Tensor, scale: np.float32) -> Tensor:
    return derived(np.divide, x.shape, FLOAT32, x, scale)


def _numbers(*values: float | np.float32) -> Tensor:
    return constant(np.array(values, FLOAT32))
