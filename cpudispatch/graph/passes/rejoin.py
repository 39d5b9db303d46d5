"""Where a Concat takes all pieces of a Split in their order, has it take the whole tensor instead.

That tensor can then be computed in its place. YOLO's blocks are of this kind.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..builder import resized
from ..graph import Graph
from ..ops import Concat, Slice
from ..tensors import Tensor


def rejoin_splits(graph: Graph) -> None:
    for join in graph.ops(Concat):
        parts: list[Tensor] = []
        rest = join.parts
        while rest:
            whole, count = _leading_whole(graph, rest, join.axis)
            parts.append(whole)
            rest = rest[count:]
        if len(parts) < len(join.parts):
            graph.fuse([join], replace(join, parts=tuple(parts)))


def _leading_whole(graph: Graph, parts: Sequence[Tensor], axis: int) -> tuple[Tensor, int]:
    """The tensor that the first few parts make up, and how many those are."""
    first = graph.producer(parts[0], Slice)
    start = 0
    for count, part in enumerate(parts, 1):
        piece = graph.producer(part, Slice)
        if first is None or piece is None or piece.x is not first.x or set(piece.steps) != {1}:
            break
        if piece.starts != resized((0,) * part.ndim, {axis: start}):
            break
        start += part.shape[axis]
        if resized(part.shape, {axis: start}) == first.x.shape:
            return first.x, count
    return parts[0], 1
