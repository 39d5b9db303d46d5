"""Refuses a tensor that could never be allocated, before any table or kernel is made for it."""

from __future__ import annotations

import math

import numpy as np

from ..base.symbols import Undecided, is_late, upper
from ..errors import ArgumentError
from .tensors import Shape

# 64 GiB. The tables that pools and resizing build along one axis make the second limit necessary.
MAX_TENSOR_BYTES = 2**36
MAX_TABLE_ROWS = 2**27
# A tensor with a late size gets room for the most that it could be. Past this, it waits for the size.
MAX_LATE_BYTES = 2**28


def check_fits_memory(shape: Shape, dtype: np.dtype) -> None:
    if any(length < 0 for length in shape):
        raise ArgumentError(f"the result would have the negative size {shape}")
    if is_late(shape):
        if math.prod(upper(n) if is_late(n) else n for n in shape) * dtype.itemsize > MAX_LATE_BYTES:
            raise Undecided
    elif math.prod(shape) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise ArgumentError(f"a {dtype} tensor of shape {shape} is too large: the limit is 64 GiB")


def check_table_rows(rows: int) -> None:
    if not 0 <= rows <= MAX_TABLE_ROWS:
        raise ArgumentError(f"the result would have {rows} positions along one axis; the limit is 2**27")
