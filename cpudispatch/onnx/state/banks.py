"""The memory of caches that are appended to in place. `graph.caches` describes a bank.

A bank reserves addresses for many tokens, and the system supplies pages as they are first written. So it
takes the memory of the tokens in use, and grows without being moved.
"""

from __future__ import annotations

import math
import mmap
import os
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from ...base.capacity import TooLargeError
from .layout import BankLayout

# The most tokens that room is reserved for ahead of need: those for which one plan serves.
_MOST_TOKENS = 32768
_FEW_ADDRESSES, _MANY_ADDRESSES = 128 << 20, 4 << 30  # bytes
_SCALE_BYTES = 4


class Bank:
    """`length` tokens of the caches in `memory`. What lies after them may be anything.

    It never changes, but a later bank may have more tokens in the same memory.
    """

    def __init__(self, layout: BankLayout, memory: np.ndarray, length: int, written: int = 0) -> None:
        self.layout, self.memory, self.length = layout, memory, length
        self._written = max(written, length)

    @classmethod
    def empty(cls, layout: BankLayout, shape: tuple[int, ...], tokens: int) -> Bank:
        """For caches of this shape, with room for at least so many tokens."""
        *outer, size = shape
        size += _SCALE_BYTES * layout.is_quantized
        return cls(
            layout, _reserved((len(layout.pairs), *outer, size, layout.stored.itemsize), layout, tokens), 0
        )

    @property
    def room(self) -> int:
        return self.memory.shape[1 + self.layout.axis]

    @property
    def nbytes(self) -> int:
        return self._filled(self.memory).nbytes

    def with_length(self, length: int) -> Bank:
        """A bank that has lost most of its tokens moves, so that their memory is given back."""
        bank = Bank(self.layout, self.memory, length, self._written)
        return bank.copy() if 2 * length < self._written else bank

    def with_room(self, tokens: int) -> Bank:
        return self if tokens <= self.room else self.copy(max(tokens, 4 * self.room))

    def copy(self, tokens: int = 0) -> Bank:
        return _holding(self.layout, self._filled(self.memory), tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return _holding, (self.layout, self._filled(self.memory), 0)

    def _filled(self, memory: np.ndarray) -> np.ndarray:
        return memory[(slice(None),) * (1 + self.layout.axis) + (slice(self.length),)]


def _holding(layout: BankLayout, filled: np.ndarray, tokens: int) -> Bank:
    length = filled.shape[1 + layout.axis]
    bank = Bank(layout, _reserved(filled.shape, layout, max(tokens, length)), length)
    bank._filled(bank.memory)[...] = filled
    return bank


def _reserved(shape: tuple[int, ...], layout: BankLayout, tokens: int) -> np.ndarray:
    """The room is a power of two, since each other size needs plans of its own."""
    before, after = shape[: 1 + layout.axis], shape[2 + layout.axis :]
    token_bytes = max(math.prod(before + after), 1)
    ahead = min(max(_spare_addresses() // token_bytes, 1), _MOST_TOKENS)
    room = max(1 << ahead.bit_length() - 1, 1 << max(tokens - 1, 0).bit_length())
    try:
        memory = mmap.mmap(-1, room * token_bytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise TooLargeError(
            f"a cache of {room} tokens needs {room * token_bytes / 1e9:,.1f} GB: {error}"
        ) from None
    if sys.platform == "linux":
        # Each head would take a huge page for its first token.
        with suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray((*before, room, *after), np.uint8, memory)


def _spare_addresses() -> int:
    """How many bytes a bank may reserve. Windows charges for them at once, as does a limit on addresses."""
    if sys.platform == "win32":
        return _FEW_ADDRESSES
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    if any(limit != resource.RLIM_INFINITY for limit in limits):
        return _FEW_ADDRESSES
    return min(_MANY_ADDRESSES, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2)
