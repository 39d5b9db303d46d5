"""Says where views are, for the launches of one plan, and keeps what their steps point to."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..base.symbols import Valuation
from ..runtime.program import slot
from .tensors import Tensor, key_of
from .views import Buffer, View


class Frame(NamedTuple):
    """One call: its arrays, which are the arena and then the arguments, and the values of its sizes."""

    arrays: Sequence[np.ndarray]
    sizes: Sequence[int]
    value: Valuation


@dataclass(frozen=True, eq=False)
class Shared:
    """Something made from constants, which lives as long as a plan uses it. `nbytes` go when it does."""

    value: Any
    nbytes: int


Store = weakref.WeakValueDictionary[Hashable, Shared]


class Linker:
    def __init__(self, offsets: Mapping[Buffer, int], store: Store) -> None:
        self._offsets = offsets
        self._store = store
        self.kept: set[Shared] = set()

    def shared(self, key: Hashable, make: Callable[[], Shared]) -> Any:
        """The value of `make()`, unless a plan of this model already holds one for `key`."""
        found = self._store.get(key)
        if found is None:
            found = self._store[key] = make()
        self.kept.add(found)
        return found.value

    def ref(self, view: View) -> int:
        if view.buffer.constant is not None:
            return self._contents(view.buffer.constant)[1] + view.offset
        index, offset = self._place(view)
        return offset + slot(index)

    def array(self, view: View) -> Callable[[Frame], np.ndarray]:
        """How to get the view as an ndarray in a call."""
        stored = self._contents(view.buffer.constant)[0] if view.buffer.constant else None
        index, offset = self._place(view) if stored is None else (0, view.offset)
        layout, dtype = (view.shape, offset, view.strides), view.dtype

        def get(frame: Frame) -> np.ndarray:
            shape, start, strides = frame.value(layout)
            if 0 in shape:
                return np.empty(shape, dtype)
            raw = (frame.arrays[index] if stored is None else stored).reshape(-1).view(np.uint8)
            return np.ndarray(shape, dtype, raw, start, strides)

        return get

    def _place(self, view: View) -> tuple[int, int]:
        if view.buffer.argument is None:
            return 0, self._offsets[view.buffer] + view.offset
        return 1 + view.buffer.argument, view.offset

    def _contents(self, tensor: Tensor) -> tuple[np.ndarray, int]:
        """A constant as a dense array, and its address."""

        def make() -> Shared:
            array = np.require(tensor.array(), requirements=["C"])
            is_the_models = tensor.constant is not None and array is tensor.constant.stored
            return Shared((array, array.ctypes.data), 0 if is_the_models else array.nbytes)

        return self.shared(("dense", key_of(tensor)), make)
