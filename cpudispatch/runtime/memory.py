"""Aligned memory, and the spare blocks that calls use for scratch and workspace."""

import math
from typing import Any, NamedTuple

import numpy as np

from .scheduler import ALIGNMENT

# Fresh memory costs a page fault for every 4 kB, so blocks are kept between calls, up to these limits.
_MAX_SPARE_BLOCKS = 4
_MAX_SPARE_BYTES = 256 << 20  # of one block


def aligned(size: int) -> int:
    """`size` rounded up to whole cache lines."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def empty(shape: int | tuple[int, ...], dtype: Any = np.uint8) -> np.ndarray:
    """Like `numpy.empty`, but the data starts on a cache line."""
    shape = (shape,) if isinstance(shape, int) else shape
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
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
    array = empty(size)
    return Block(array.ctypes.data, size, array)


def give_back(block: Block) -> None:
    if block.size <= _MAX_SPARE_BYTES and len(_spare) < _MAX_SPARE_BLOCKS:
        _spare.append(block)
