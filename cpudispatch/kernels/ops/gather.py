"""The kernels that copy rows or elements chosen by indices."""

from __future__ import annotations

import numpy as np

from ...compile.compiler import Generator
from ...compile.value import INDEX, Value, element_type
from ...compile.vector import Builder, typed
from .frame import Rows, compare

_UNROLLED = 8


@Generator
def gather_rows(k: Builder, width: int, index_type: str) -> None:
    """The operands are the result, the input, the index, and a flag to raise if that is out of range.

    The parameters are the length and the stride of the axis that is indexed.
    """
    _indexed_rows(k, width, index_type, indexes_result=False)


@Generator
def gather_elements(k: Builder, width: int, index_type: str, input_moves: bool) -> None:
    """As `gather_rows`, but each element has an index. With `input_moves` the input is dense along a row."""
    rows, index_size = Rows(k, 4, width), np.dtype(index_type).itemsize
    length, stride = rows.parameter(0), rows.parameter(1)
    with rows.each_row() as (y, x, indices, flag):

        def copy(at: Value) -> None:
            start, address = x + (at * k.itemsize if input_moves else 0), indices + at * index_size
            index, target = _index(k, address, index_type), y + at * k.itemsize
            source = [start + index * stride]
            with k.when(~_is_below(k, index, length), carry=source, is_rare=True):
                index, is_inside = _checked(k, address, index_type, length, flag)
                source[0] = k.select(is_inside, start + index * stride, target)
            k.write(k.read(source[0], k.vector.element), target)

        bulk = rows.length & -_UNROLLED
        for start, stop, step in ((0, bulk, _UNROLLED), (bulk, rows.length, 1)):
            with k.loop(stop, start=start, step=step) as at:
                for i in range(step):
                    copy(at + i)


def _index(k: Builder, address: Value, index_type: str) -> Value:
    return k.read(address, element_type(np.dtype(index_type))).cast("sext", INDEX)


def _is_below(k: Builder, index: Value, length: Value) -> Value:
    """And not negative."""
    return compare(typed(k, "uint64"), "<", index, length)


def _checked(k: Builder, address: Value, index_type: str, length: Value, flag: Value) -> tuple[Value, Value]:
    """An index, counted from the start, and whether it is in range. If not, the flag is raised."""
    index = _index(k, address, index_type)
    index = k.select(index < 0, index + length, index)
    is_inside = _is_below(k, index, length)
    with k.when(~is_inside):
        k.write(k.index(1), flag)
    return index, is_inside


def _indexed_rows(k: Builder, width: int, index_type: str, *, indexes_result: bool) -> None:
    rows = Rows(k, 4, width)
    length, stride = rows.parameter(0), rows.parameter(1)
    with rows.each_row() as (y, x, index_address, flag):
        index, is_inside = _checked(k, index_address, index_type, length, flag)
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
