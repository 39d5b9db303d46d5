"""Has the parts of a Concat along the channels, or a Pad's input, computed in place, which saves a copy."""

from __future__ import annotations

from ...base.symbols import example, is_late, surely_equal
from ..graph import Graph
from ..ops import Concat, Elementwise, Op, Pad
from ..tensors import Tensor, is_one
from ..views import Order, View, channels_last

# A narrower part would be computed in vectors that are mostly empty, which costs more than the copy.
MIN_PART_BYTES = 32


class Joins:
    """A join's memory is laid out, channels last, when the first of its parts asks for a place."""

    def __init__(self, graph: Graph) -> None:
        self._starts: dict[Tensor, tuple[Concat, int]] = {}  # each part's first join, and its channel there
        self._begun: dict[Concat | Pad, View] = {}
        self._pads = {pad.x: pad for pad in graph.ops(Pad) if _can_hold_its_input(graph, pad)}
        for join in graph.ops(Concat):
            if join.axis != 1 or join.y.ndim < 3 or is_late(join.y.shape):
                continue
            start = 0
            for part in join.parts:
                if example(part.shape[1]) * part.dtype.itemsize >= MIN_PART_BYTES:
                    self._starts.setdefault(part, (join, start))
                start += part.shape[1]

    def place(self, tensor: Tensor, order: Order) -> View | None:
        """Where the tensor belongs, if it is padded, or is part of a join and is computed channels last."""
        if (pad := self._pads.get(tensor)) and _keeps_dense_rows(pad, order):
            self._begun[pad] = View.allocate(pad.y.shape, pad.y.dtype, order)
            return self._begun[pad].sliced([before for before, _ in pad.padding], tensor.shape)
        # A join may itself be part of one, to any depth. Go out to the first that has memory, and back in.
        chain, place = [tensor], None
        while place is None and self._fits_its_join(chain[-1], order):
            join, _ = self._starts[chain[-1]]
            chain.append(join.y)
            place = self._begun.get(join)
        if len(chain) == 1:
            return None
        place = place or View.allocate(chain[-1].shape, tensor.dtype, channels_last(tensor.ndim))
        for part in chain[-2::-1]:
            join, start = self._starts[part]
            self._begun[join], place = place, place.along(1, start, part.shape[1])
        return place

    def _fits_its_join(self, tensor: Tensor, order: Order) -> bool:
        if tensor not in self._starts or is_one(tensor.shape[1]):  # one channel makes no dense rows
            return False
        return View.allocate(tensor.shape, tensor.dtype, order).is_dense(channels_last(tensor.ndim))

    def involves(self, op: Op) -> bool:
        """Whether its result may have a place that depends on other operations."""
        return op.y in self._starts or op.y in self._pads or op in self._begun

    def begun(self, op: Concat | Pad) -> View | None:
        """The memory of its result, if an operand has been given a place in it."""
        return self._begun.get(op)


def _can_hold_its_input(graph: Graph, pad: Pad) -> bool:
    is_own = graph.producer(pad.x, Elementwise) is not None and graph.only_user(pad.x) is pad
    return is_own and not is_late(pad.y.shape)


def _keeps_dense_rows(pad: Pad, order: Order) -> bool:
    """Whether the innermost axis is a whole row, which the padding does not interrupt."""
    return not is_one(pad.x.shape[order[-1]]) and surely_equal(pad.padding[order[-1]], (0, 0))
