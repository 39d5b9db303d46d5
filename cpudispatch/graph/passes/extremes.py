"""Has a LayerNorm note each row's extremes while it is in cache, for a dynamic quantization after it."""

from __future__ import annotations

from dataclasses import replace

from ...base.symbols import lower
from ..builder import new_tensor
from ..graph import Graph
from ..ops import Extremes, LayerNorm, Op
from ..tensors import Tensor


def fuse_extremes(graph: Graph) -> None:
    changes: dict[Op, list[Op]] = {}
    noted: dict[LayerNorm, Tensor] = {}
    for op in graph.ops(Extremes):
        if (norm := graph.producer(op.x, LayerNorm)) and lower(op.x.shape[-1]) > 1:
            rows = noted.setdefault(norm, new_tensor((*op.x.shape[:-1], 2), op.x.dtype))
            changes |= {norm: [replace(norm, extremes=rows)], op: [replace(op, x=rows)]}
    graph.rewrite(changes)
