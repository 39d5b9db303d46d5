"""The graph itself: operations in an order in which they can run, and the edits that passes make."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ..base.symbols import Atom, atom_of, symbols_in
from .ops import Elementwise, Op, Trim
from .tensors import Tensor

OpType = TypeVar("OpType", bound=Op)


class Graph:
    """Holds only the operations that its outputs need, and the inputs that those read."""

    def __init__(self, ops: Sequence[Op], inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        self.outputs = tuple(outputs)
        self._outputs = frozenset(outputs)
        self._set(ops)
        self.inputs = tuple(tensor for tensor in inputs if self._is_read_from_outside(tensor))

    def _set(self, ops: Sequence[Op]) -> None:
        # Keyed by result, so that a replacement keeps the place of the operation that it replaces.
        self._ops = {op.y: op for op in _in_rounds(_needed(ops, self.outputs))}
        self._users: dict[Tensor, set[Op]] = defaultdict(set)
        for op in self._ops.values():
            self._link(op)

    def _is_read_from_outside(self, tensor: Tensor) -> bool:
        return tensor in self._users and tensor not in self._ops and tensor.constant is None

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self._outputs

    def symbols(self) -> set[Atom]:
        """Those that its operations depend on."""
        return symbols_in([[tensor.shape for tensor in self.inputs], *map(_sizes_of, self._ops.values())])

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
        if len(users) != 1 or self.is_output(tensor):
            return None
        return next(iter(users))

    def can_fuse(self, ops: Sequence[Op]) -> bool:
        """Whether nothing else reads what these operations compute on the way to the last one's result."""
        among = set(ops)
        return all(not self.is_output(op.y) and self._users[op.y] <= among for op in ops[:-1])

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

    def rewrite(self, changes: Mapping[Op, Sequence[Op]]) -> None:
        """Put several operations in the place of each of some, and drop all that is no longer read.

        The last of each sequence has the old one's result. It takes a walk over the graph, so do it once.
        """
        if changes:
            self._set([new for op in self._ops.values() for new in changes.get(op, (op,))])

    def _link(self, op: Op) -> None:
        for tensor in op.inputs:
            self._users[tensor].add(op)


def _needed(ops: Sequence[Op], outputs: Iterable[Tensor]) -> list[Op]:
    wanted = set(outputs)
    kept = []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.outputs) or op.has_effect:
            kept.append(op)
            wanted.update(op.inputs)
    return kept[::-1]


def _sizes_of(op: Op) -> list[Any]:
    """Everything in an operation that may hold a size, but for its inputs' shapes."""
    return [*vars(op).values(), *(y.shape for y in op.outputs)]


def _in_rounds(ops: list[Op]) -> list[Op]:
    """Gather the operations that bind sizes, since a plan pauses after each run of them."""
    if not any(isinstance(op, Trim) for op in ops):
        return ops
    known_in: dict[Tensor | Atom, int] = {}
    places = {}
    for op in ops:
        binds = isinstance(op, Trim)
        needs: list[Tensor | Atom] = [*op.inputs, *symbols_in(_sizes_of(op))]
        turn = max((known_in.get(need, 0) for need in needs), default=0)
        places[op] = turn, binds
        known_in.update(dict.fromkeys(op.outputs, turn + binds))
        if binds:
            known_in[atom_of(op.y.shape[0])] = turn + 1  # type: ignore[arg-type]
    return sorted(ops, key=places.__getitem__)
