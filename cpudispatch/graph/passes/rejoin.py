"""Where a Concat takes all pieces of a Split in their order, has it take the whole tensor instead.

That tensor can then be computed in its place. YOLO's blocks are of this kind.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...base.symbols import surely_equal
from ..graph import Graph
from ..ops import Concat, Slice
from ..tensors import Tensor, resized


def rejoin_splits(graph: Graph) -> None:
    for join in graph.ops(Concat):
        parts: list[Tensor] = []
        done = 0
        while done < len(join.parts):
            whole, count = _leading_whole(graph, join.parts, done, join.axis)
            parts.append(whole)
            done += count
        if len(parts) < len(join.parts):
            graph.fuse([join], replace(join, parts=tuple(parts)))


def _leading_whole(graph: Graph, parts: Sequence[Tensor], at: int, axis: int) -> tuple[Tensor, int]:
    """The tensor that a few parts from `at` on make up, and how many those are."""
    first = graph.producer(parts[at], Slice)
    start = 0
    for count in range(1, len(parts) - at + 1):
        part = parts[at + count - 1]
        piece = graph.producer(part, Slice)
        if first is None or piece is None or piece.x is not first.x or set(piece.steps) != {1}:
            break
        if not surely_equal(piece.starts, resized((0,) * part.ndim, {axis: start})):
            break
        start += part.shape[axis]
        if surely_equal(resized(part.shape, {axis: start}), first.x.shape):
            return first.x, count
    return parts[at], 1
