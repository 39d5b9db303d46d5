"""Says where views are, for the launches of one plan, and keeps what their steps point to."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ..planning.plan import ArrayAt
from ..planning.resources import Resources, Shared
from ..program.steps import ConstantRef, slot
from .tensors import Tensor, key_of
from .views import Buffer, View


class Linker:
    def __init__(self, offsets: Mapping[Buffer, int], resources: Resources) -> None:
        self._offsets = offsets
        self._store, self._stored = resources.shared, resources.stored
        self.kept: set[Shared] = set()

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
        if view.buffer.constant is not None:
            return ConstantRef(self._contents(view.buffer.constant), view.offset)
        index, offset = self._place(view)
        return offset + slot(index)

    def array(self, view: View) -> ArrayAt:
        """How to get the view as an ndarray in a call."""
        constant = view.buffer.constant
        memory, offset = (self._contents(constant), view.offset) if constant else self._place(view)
        return ArrayAt(memory, view.dtype, (view.shape, offset, view.strides))

    def _place(self, view: View) -> tuple[int, int]:
        if view.buffer.argument is None:
            return 0, self._offsets[view.buffer] + view.offset
        return 1 + view.buffer.argument, view.offset

    def _contents(self, tensor: Tensor) -> np.ndarray:
        """A constant as a dense array."""

        def make() -> Shared:
            array = np.require(tensor.array(), requirements=["C"])
            is_the_models = tensor.constant is not None and array is tensor.constant.stored
            return Shared(array, 0) if is_the_models else Shared(self.stored_copy(array), array.nbytes)

        return self.shared(("dense", key_of(tensor)), make)
