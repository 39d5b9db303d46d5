"""Aligned memory, and the spare blocks that calls use for scratch and workspace."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..base import capacity
from .scheduler import ALIGNMENT

# Fresh memory costs a page fault for every 4 kB, so blocks are kept between calls, up to these limits.
_MAX_SPARE_BLOCKS = 4
_MAX_SPARE_BYTES = 256 << 20  # of one block


def aligned(size: int) -> int:
    """`size` rounded up to whole cache lines."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def odd_lines(size: int) -> int:
    """At least `size`, in an odd number of cache lines, so that rows or planes share no cache set."""
    return (aligned(size) // (2 * ALIGNMENT) * 2 + 1) * ALIGNMENT


def empty(shape: int | tuple[int, ...], dtype: Any = np.uint8, what: str = "an array") -> np.ndarray:
    """Like `numpy.empty`, but the data starts on a cache line, and what cannot fit in memory is refused."""
    shape = (shape,) if isinstance(shape, int) else shape
    size = math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT
    is_small = size < capacity.CHECKED_BYTES
    raw = np.empty(size, np.uint8) if is_small else capacity.allocate(size, f"{what} of shape {shape}")
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


class Block(NamedTuple):
    address: int
    size: int
    array: np.ndarray


_spare: list[Block] = []


def borrow(size: int) -> Block:
    """A block of at least `size` bytes, with anything in it."""
    try:
        block = _spare.pop()
    except IndexError:
        pass
    else:
        if block.size >= size:
            return block
    array = empty(size, what="the call's workspace")
    return Block(array.ctypes.data, size, array)


def give_back(block: Block) -> None:
    if block.size <= _MAX_SPARE_BYTES and len(_spare) < _MAX_SPARE_BLOCKS:
        _spare.append(block)
