"""Moves the sum with a shortcut, and then the activation, into the layer before them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...base.symbols import surely_equal
from ...errors import ArgumentError
from ...problem.activation import NAMES, as_activation
from ..graph import Graph
from ..ops import Elementwise, Layer, Op, Reshape, Transpose
from .matching import next_step


def fuse_residuals(graph: Graph) -> None:
    # Of two layers that are added up, the later one takes the sum, so that neither has to move.
    for layer in graph.ops(Layer, backwards=True):
        step = next_step(graph, layer.y, "add") if _has_epilogue(layer) else None
        if step and layer.residual is None and surely_equal(step[1].shape, layer.y.shape):
            graph.fuse([layer, step[0]], replace(layer, residual=step[1]))


def fuse_activations(graph: Graph) -> None:
    for layer in graph.ops(Layer):
        # An activation does not care about the order of the elements.
        last: Op = layer
        while isinstance(op := graph.only_user(last.y), Reshape | Transpose):
            last = op
        if (
            not isinstance(op, Elementwise)
            or not surely_equal(op.y.shape, last.y.shape)
            or not _has_epilogue(layer)
        ):
            continue
        activation = activation_of(op)
        if activation and last is layer:
            graph.fuse([layer, op], replace(layer, activation=activation))
        elif activation:
            graph.fuse([layer], replace(layer, activation=activation, origins=layer.origins + op.origins))
            graph.fuse([last, op], last, credits=False)  # which drops the activation


def _has_epilogue(layer: Layer) -> bool:
    """Whether the layer can take more. Nothing can come after its activation."""
    return layer.y.dtype.kind == "f" and layer.activation is None


def activation_of(op: Elementwise) -> Any:
    """The operation as a node's `activation`, or None."""
    if op.function in NAMES:
        return op.function
    if op.function not in ("clip", "leaky_relu"):
        return None
    parameters = [operand.scalar() for operand in op.operands[1:]]
    try:
        return None if None in parameters else as_activation((op.function, *parameters))
    except ArgumentError:
        return None  # such as crossed bounds, which have a meaning in a model and none in a node
