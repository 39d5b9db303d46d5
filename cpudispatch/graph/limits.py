"""Refuses a tensor that could never be allocated, before any table or kernel is made for it."""

from __future__ import annotations

import math

import numpy as np

from ..errors import ArgumentError
from .tensors import Shape

# 64 GiB. The tables that pools and resizing build along one axis make the second limit necessary.
MAX_TENSOR_BYTES = 2**36
MAX_TABLE_ROWS = 2**27


def check_fits_memory(shape: Shape, dtype: np.dtype) -> None:
    if min(shape, default=0) < 0:
        raise ArgumentError(f"the result would have the negative size {shape}")
    if math.prod(shape) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise ArgumentError(f"a {dtype} tensor of shape {shape} is too large: the limit is 64 GiB")


def check_table_rows(rows: int) -> None:
    if not 0 <= rows <= MAX_TABLE_ROWS:
        raise ArgumentError(f"the result would have {rows} positions along one axis; the limit is 2**27")
