"""Keeps 8-bit tensors in 8 bits wherever their elements are only moved, chosen or joined.

A conversion to floats goes down past such operations, and one from floats goes up past a Concat. Where the
two meet on one grid, both vanish. Each formula that reads the floats gets a conversion of its own to absorb.
"""

from __future__ import annotations

from dataclasses import replace

from ..graph import Graph
from ..integers import grid_of
from ..ops import Concat, Elementwise, Expand, Gather, Op, Reshape, Slice, Transpose, Window
from ..tensors import Tensor


def move_bytes(graph: Graph) -> None:
    rewriter = _Rewriter(graph)
    graph.rewrite({op: new for op in graph.ops(Op) if (new := rewriter.changed(op))})


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._conversions: dict[Tensor, Elementwise] = {}  # by the floats that each gives
        self._same: dict[Tensor, Tensor] = {}  # bytes that went to floats and back

    def changed(self, op: Op) -> list[Op] | None:
        if isinstance(op, Reshape | Transpose | Slice | Expand | Gather | Window):
            is_choice = not isinstance(op, Window) or op.combine == "max"
            if is_choice and (source := self._conversions.get(op.x)):
                moved = replace(op, x=source.operands[0], y=Tensor(op.y.shape, source.operands[0].dtype))
                return [moved, self._conversion(source, moved.y, op.y)]
        if not isinstance(op, Elementwise):
            return None
        if grid_of(op, "dequantize"):
            return [self._conversion(op, self._same.get(op.operands[0], op.operands[0]), op.y)]
        if not grid_of(op, "quantize"):
            return self._with_own_conversions(op)
        join = self._graph.producer(op.operands[0], Concat)
        if join is None or self._graph.only_user(join.y) is not op:
            return self._quantized(op)
        ops, parts = [], []
        for part in join.parts:
            y = Tensor(part.shape, op.y.dtype)
            ops += self._quantized(replace(op, operands=(part, *op.operands[1:]), y=y))
            parts.append(self._same.get(y, y))
        return [*ops, replace(join, parts=tuple(parts), y=op.y)]

    def _conversion(self, like: Elementwise, steps: Tensor, y: Tensor) -> Elementwise:
        self._conversions[y] = replace(like, operands=(steps, *like.operands[1:]), y=y)
        return self._conversions[y]

    def _quantized(self, op: Elementwise) -> list[Op]:
        source = self._conversions.get(op.operands[0])
        if source is None or grid_of(source, "dequantize") != grid_of(op, "quantize"):
            return self._with_own_conversions(op) or [op]
        self._same[op.y] = source.operands[0]
        return [Reshape(origins=op.origins, x=source.operands[0], y=op.y)]

    def _with_own_conversions(self, op: Elementwise) -> list[Op] | None:
        own = {x: replace(self._conversions[x], y=replace(x)) for x in op.operands if x in self._conversions}
        operands = tuple(own[x].y if x in own else x for x in op.operands)
        return [*own.values(), replace(op, operands=operands)] if own else None
