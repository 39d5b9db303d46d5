"""Says where views are, for the launches of one plan, and keeps what their steps point to."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..planning.plan import ArrayAt
from ..planning.resources import Resources, Shared
from ..program.steps import ConstantRef, OpenRef, slot
from .repeats import Renaming
from .tensors import Tensor, key_of
from .views import Buffer, View

_ARENA = slot(0)

Finder = Callable[["Linker", Renaming], Sequence[Any]]
"""Gives the refs of some memory that is in no buffer, for a launch or one of its repeats."""


class Linker:
    """A launch is bound to open refs, once. `memory` then says what they stand for in each of its repeats."""

    def __init__(self, offsets: Mapping[Buffer, int], resources: Resources) -> None:
        self._offsets = offsets
        self._store, self._stored = resources.shared, resources.stored
        self.kept: set[Shared] = set()
        self._opened: list[Buffer | Finder] = []
        self._count = 0  # of the refs that those give

    def shared(self, key: Hashable, make: Callable[[], Shared]) -> Any:
        """The value of `make()`, unless a plan of this model already holds one for `key`."""
        found = self._store.get(key)
        if found is None:
            found = self._store[key] = make()
        self.kept.add(found)
        return found.value

    def stored_copy(self, array: np.ndarray) -> np.ndarray:
        """A new constant, or the same bytes from the cache, where the plans that were loaded have them."""
        return self._stored.stored_copy(array) if self._stored else array

    def ref(self, view: View) -> Any:
        return self.open(view.buffer, 1)[0] + view.offset

    def open(self, source: Buffer | Finder, count: int) -> list[Any]:
        self._opened.append(source)
        self._count += count
        return list(map(OpenRef, range(self._count - count, self._count)))

    def take_opened(self) -> list[Buffer | Finder]:
        """What the launch that was just bound has opened."""
        opened, self._opened, self._count = self._opened, [], 0
        return opened

    def memory(self, opened: Sequence[Buffer | Finder], renaming: Renaming) -> list[Any]:
        refs: list[Any] = []
        for source in opened:
            if not isinstance(source, Buffer):
                refs += source(self, renaming)
            elif (buffer := renaming[source]).constant is not None:
                refs.append(ConstantRef(self._contents(buffer.constant)))
            elif buffer.argument is None:
                refs.append(_ARENA + self._offsets[buffer])
            else:
                refs.append(slot(1 + buffer.argument) + buffer.start)
        return refs

    def array(self, view: View) -> ArrayAt:
        """How to get the view as an ndarray in a call."""
        constant, argument = view.buffer.constant, view.buffer.argument
        memory = self._contents(constant) if constant else 0 if argument is None else 1 + argument
        offset = view.offset + self._offsets.get(view.buffer, view.buffer.start)
        return ArrayAt(memory, view.dtype, (view.shape, offset, view.strides))

    def _contents(self, tensor: Tensor) -> np.ndarray:
        """A constant as a dense array."""

        def make() -> Shared:
            array = np.require(tensor.array(), requirements=["C"])
            is_the_models = tensor.constant is not None and array is tensor.constant.stored
            return Shared(array, 0) if is_the_models else Shared(self.stored_copy(array), array.nbytes)

        return self.shared(("dense", key_of(tensor)), make)
