"""Has the parts of a Concat along the channels computed where they belong, so that it copies nothing."""

from __future__ import annotations

from ...base.symbols import example, is_late
from ..graph import Graph
from ..ops import Concat
from ..tensors import Tensor, is_one
from ..views import Order, View, channels_last

# A narrower part would be computed in vectors that are mostly empty, which costs more than the copy.
MIN_PART_BYTES = 32


class Joins:
    """A join's memory is laid out, channels last, when the first of its parts asks for a place."""

    def __init__(self, graph: Graph) -> None:
        self._starts: dict[Tensor, tuple[Concat, int]] = {}  # each part's first join, and its channel there
        self._begun: dict[Concat, View] = {}
        for join in graph.ops(Concat):
            if join.axis != 1 or join.y.ndim < 3 or is_late(join.y.shape):
                continue
            start = 0
            for part in join.parts:
                if example(part.shape[1]) * part.dtype.itemsize >= MIN_PART_BYTES:
                    self._starts.setdefault(part, (join, start))
                start += part.shape[1]

    def place(self, tensor: Tensor, order: Order) -> View | None:
        """Where the tensor belongs, if it is part of a join and is going to be computed channels last."""
        if tensor not in self._starts or is_one(tensor.shape[1]):  # one channel makes no dense rows
            return None
        if not View.allocate(tensor.shape, tensor.dtype, order).is_dense(channels_last(tensor.ndim)):
            return None
        join, start = self._starts[tensor]
        if join not in self._begun:
            y = join.y
            self._begun[join] = self.place(y, order) or View.allocate(y.shape, y.dtype, channels_last(y.ndim))
        return self._begun[join].along(1, start, tensor.shape[1])

    def begun(self, join: Concat) -> View | None:
        """The memory of a join, if a part has been given a place in it."""
        return self._begun.get(join)
