"""The graph itself: operations in an order in which they can run, and the edits that passes make."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from .ops import Elementwise, Op
from .tensors import Tensor

OpType = TypeVar("OpType", bound=Op)


class Graph:
    """Holds only the operations that its outputs need."""

    def __init__(self, ops: Sequence[Op], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        # Keyed by result, so that a replacement keeps the place of the operation that it replaces.
        self._ops = {op.y: op for op in _needed(ops, outputs)}
        self._users: dict[Tensor, set[Op]] = defaultdict(set)
        for op in self._ops.values():
            self._link(op)

    def ops(self, kind: type[OpType], *, backwards: bool = False) -> Iterator[OpType]:
        """The operations of one kind. The graph may be edited meanwhile, and a fused one may come again."""
        results = list(self._ops)
        for result in reversed(results) if backwards else results:
            op = self._ops.get(result)
            if isinstance(op, kind):
                yield op

    def producer(self, tensor: Tensor, kind: type[OpType]) -> OpType | None:
        """The operation that computes `tensor`, if it is of this kind."""
        op = self._ops.get(tensor)
        return op if isinstance(op, kind) else None

    def applying(self, function: str, tensor: Tensor) -> Elementwise | None:
        """The operation that computes `tensor`, if it applies just this function."""
        op = self.producer(tensor, Elementwise)
        return op if op is not None and op.function == function else None

    def only_user(self, tensor: Tensor) -> Op | None:
        """The one operation that reads `tensor`, if neither another nor the caller does."""
        users = self._users[tensor]
        if len(users) != 1 or tensor in self.outputs:
            return None
        return next(iter(users))

    def can_fuse(self, ops: Sequence[Op]) -> bool:
        """Whether nothing else reads what these operations compute on the way to the last one's result."""
        return all(op.y not in self.outputs and self._users[op.y].issubset(ops) for op in ops[:-1])

    def fuse(self, ops: Sequence[Op], fused: OpType, *, credits: bool = True) -> OpType:
        """Put `fused` in the place of the last of `ops`, whose result it takes over, and drop the others.

        With `credits`, reports name their nodes as fused into it.
        """
        origins = [*fused.origins, *(origin for op in ops for origin in op.origins if credits)]
        fused = dataclasses.replace(fused, y=ops[-1].y, origins=tuple(dict.fromkeys(origins)))
        for op in dict.fromkeys(ops):
            for tensor in op.inputs:
                self._users[tensor].discard(op)
            if op.y is not fused.y:
                del self._ops[op.y]
        self._ops[fused.y] = fused
        self._link(fused)
        return fused

    def split(self, op: Op, parts: Sequence[Op]) -> None:
        """Put several operations in the place of one. The last takes over its result."""
        parts = [dataclasses.replace(part, origins=op.origins) for part in parts]
        parts[-1] = dataclasses.replace(parts[-1], y=op.y)
        self._ops = {new.y: new for old in self._ops.values() for new in (parts if old is op else [old])}
        for tensor in op.inputs:
            self._users[tensor].discard(op)
        for part in parts:
            self._link(part)

    def _link(self, op: Op) -> None:
        for tensor in op.inputs:
            self._users[tensor].add(op)


def _needed(ops: Sequence[Op], outputs: Iterable[Tensor]) -> list[Op]:
    wanted = set(outputs)
    kept = []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.outputs):
            kept.append(op)
            wanted.update(op.inputs)
    return kept[::-1]
