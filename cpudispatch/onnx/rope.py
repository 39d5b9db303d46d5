"""The value of an ONNX sequence inside a model."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

# An edit copies one chunk and the list of chunks. Up to millions of items that takes less than a loop's turn.
_CHUNK = 1024


class Rope:
    """An immutable list in chunks. An edit gives a new one, which shares all other chunks with the old."""

    def __init__(self, chunks: tuple[tuple[Any, ...], ...], ends: np.ndarray) -> None:
        self._chunks, self._ends = chunks, ends

    @classmethod
    def of(cls, items: Iterable[Any]) -> Rope:
        whole = tuple(items)
        chunks = tuple(whole[start : start + _CHUNK] for start in range(0, len(whole), _CHUNK)) or ((),)
        return cls(chunks, np.cumsum(list(map(len, chunks))))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._chunks)

    def __getitem__(self, position: int) -> Any:
        number, offset = self._place(position)
        return self._chunks[number][offset]

    def __deepcopy__(self, memo: Any) -> list[Any]:
        """An output is a deep copy, so the caller gets a list, none of whose items is another."""
        return list(map(copy.deepcopy, self))

    def spliced(self, position: int, removed: int, *added: Any) -> Rope:
        """With `added` in the place of `removed` items, which is 0 or 1. The position is not negative."""
        number, offset = self._place(position)
        chunk = self._chunks[number]
        chunk = chunk[:offset] + added + chunk[offset + removed :]
        parts: tuple[tuple[Any, ...], ...] = (chunk,)
        ends = self._ends.copy()
        ends[number:] += len(added) - removed
        if len(chunk) > _CHUNK:
            parts = chunk[: _CHUNK // 2], chunk[_CHUNK // 2 :]
            ends = np.insert(ends, number, ends[number] - len(parts[1]))
        elif not chunk and len(ends) > 1:
            parts, ends = (), np.delete(ends, number)
        return Rope(self._chunks[:number] + parts + self._chunks[number + 1 :], ends)

    def _place(self, position: int) -> tuple[int, int]:
        """The chunk of a position, and the position within that. The end counts to the last chunk."""
        number = min(int(self._ends.searchsorted(position, "right")), len(self._chunks) - 1)
        return number, position - int(self._ends[number]) + len(self._chunks[number])
