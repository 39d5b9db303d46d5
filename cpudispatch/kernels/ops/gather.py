"""The kernels that copy rows or bytes chosen by indices."""

from __future__ import annotations

import numpy as np

from ...compile.compiler import Generator
from ...compile.value import INDEX, element_type
from ...compile.vector import Builder
from .frame import Rows

_UNROLLED = 8


@Generator
def gather_rows(k: Builder, width: int, index_type: str) -> None:
    """The operands are the result, the input, the index, and a flag to raise if that is out of range.

    The parameters are the length and the stride of the axis that is indexed.
    """
    _indexed_rows(k, width, index_type, indexes_result=False)


def _indexed_rows(k: Builder, width: int, index_type: str, *, indexes_result: bool) -> None:
    rows = Rows(k, 4, width)
    length, stride = rows.parameter(0), rows.parameter(1)
    with rows.each_row() as (y, x, index_address, flag):
        index = k.read(index_address, element_type(np.dtype(index_type))).cast("sext", INDEX)
        index = k.select(index < 0, index + length, index)
        is_inside = (index >= 0) & (index < length)
        with k.when(~is_inside):
            k.write(k.index(1), flag)
        y, x = (y + index * stride, x) if indexes_result else (y, x + index * stride)
        with k.when(is_inside), rows.each_vector() as at:
            rows.store(rows.load(k, x + at * k.itemsize), y + at * k.itemsize)


@Generator
def scatter_rows(k: Builder, width: int, index_type: str) -> None:
    """As `gather_rows`, but the index says where in the result a row goes."""
    _indexed_rows(k, width, index_type, indexes_result=True)


@Generator
def look_up_rows(k: Builder, width: int) -> None:
    """The operands are the result, the input, and a table of 256 bytes. No shuffle is faster than loads."""
    rows, byte = Rows(k, 3, width), k.vector.element
    with rows.each_row() as (y, x, table):
        bulk = rows.length & -_UNROLLED
        for start, stop, step in ((0, bulk, _UNROLLED), (bulk, rows.length, 1)):
            with k.loop(stop, start=start, step=step) as at:
                found = [
                    k.read(table + k.read(x + at + i, byte).cast("zext", INDEX), byte) for i in range(step)
                ]
                for i, value in enumerate(found):
                    k.write(value, y + at + i)
