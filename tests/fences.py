"""Arrays that lie against unmapped pages, so that any access past them ends the process."""

import ctypes
import math
import mmap
from contextlib import contextmanager
from unittest import mock

import numpy as np

from cpudispatch.runtime import memory, program

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_FILL = 0xFF  # a NaN in every floating-point type


def empty(shape, dtype, *, at_end, alignment=1):
    """An array of NaN with an unmapped page just after it, or else just before it."""
    size, page = int(math.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page, mmap.MAP_PRIVATE), np.uint8)
    pages[page : page + inner] = _FILL
    for offset in (0, page + inner):
        assert _protect(pages.ctypes.data + offset, page, 0) == 0
    return np.ndarray(shape, dtype, pages, page + at_end * (inner - size) // alignment * alignment)


def copy(array, *, at_end):
    fenced = empty(array.shape, array.dtype, at_end=at_end)
    fenced[...] = array
    return fenced


def is_untouched_around(array):
    """Whether the rest of the pages that hold an array from `empty` is as it was."""
    pages, page = array.base, mmap.PAGESIZE
    start = array.ctypes.data - pages.ctypes.data
    return (pages[page:start] == _FILL).all() and (pages[start + array.nbytes : -page] == _FILL).all()


@contextmanager
def around_own_memory(*, at_end):
    """Fence the library's packed weights, scratch and workspace too. Each starts out as NaN."""

    def fenced(shape, dtype=np.uint8, what=""):
        shape = (shape,) if isinstance(shape, int) else shape
        return empty(shape, dtype, at_end=at_end, alignment=memory.ALIGNMENT)

    with (
        mock.patch.multiple(memory, empty=fenced, _spare=[], _MAX_SPARE_BLOCKS=0),
        mock.patch.object(program, "_MIN_SCRATCH_STRIDE", 0),
    ):
        yield
