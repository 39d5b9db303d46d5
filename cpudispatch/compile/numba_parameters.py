"""How the C entry of a function that Numba compiles gets each argument. `place` counts the entry's own."""

from typing import NamedTuple

import numpy as np


class Array(NamedTuple):
    """A dense array: its data's address at `place`, and that of its extents at the next."""

    place: int
    dtype: np.dtype
    ndim: int
    is_written: bool = False
    has_pitch: bool = False  # a matrix whose extents are followed by the bytes from row to row


class Values(NamedTuple):
    """A tuple of `length` numbers, or one number, at the address at `place`."""

    place: int
    dtype: np.dtype
    length: int | None = None


Parameter = Array | Values | int  # an integer is a constant that the code is compiled for
