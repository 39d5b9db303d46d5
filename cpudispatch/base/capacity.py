"""Refusing an array that cannot fit in memory.

Systems grant more memory than they have, and a container's limit is not checked when memory is asked for.
So the allocation succeeds, and the process is killed later, while it fills the array.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from ..errors import ArgumentError
from . import cgroups
from .locking import LOCK

# Asking the system takes about as long as filling a megabyte, so smaller arrays are just allocated.
CHECKED_BYTES = 64 << 20


class TooLargeError(ArgumentError, MemoryError):
    """An array does not fit in memory."""


def memory_bytes() -> int:
    """The machine's memory, or the cgroup's limit if that is less."""
    return min([_psutil().virtual_memory().total, *cgroups.memory_limits()])


def _bytes_in_use() -> int:
    """What this process holds, less what the system says is backed by a file."""
    held = _psutil().Process().memory_info()
    return held.rss - getattr(held, "shared", 0)


@cache
def _psutil() -> Any:
    """It is slow to import, and most programs never ask. Later calls must not wait for a compiler's lock."""
    with LOCK:
        import psutil
    return psutil


def allocate(size: int, what: str) -> np.ndarray:
    """`size` bytes with anything in them, or an error that names `what` they were for."""
    room = memory_bytes() - _bytes_in_use() if size >= CHECKED_BYTES else math.inf
    if size > room:
        reason = f"this process has room for {max(room, 0) / 1e9:,.1f} GB"
    else:
        try:
            return np.empty(size, np.uint8)
        except MemoryError:
            reason = "the system refuses that"
    raise TooLargeError(f"{what} needs {size / 1e9:,.1f} GB of memory, but {reason}")


def contiguous(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """`array` in C order and of this type. A broadcast view can stand for far more memory than it takes."""
    size = array.size * dtype.itemsize
    if size < CHECKED_BYTES or (array.dtype == dtype and array.flags.c_contiguous):
        return np.asarray(array, dtype, "C")
    copy = np.ndarray(array.shape, dtype, allocate(size, f"a dense copy of {name} of shape {array.shape}"))
    np.copyto(copy, array, "unsafe")
    return copy
