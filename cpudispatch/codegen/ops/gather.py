"""The kernel that copies rows chosen by indices."""

from __future__ import annotations

import numpy as np

from ..compiler import Generator
from ..value import INDEX, element_type
from ..vector import Builder
from .frame import Rows


@Generator
def gather_rows(k: Builder, width: int, index_type: str) -> None:
    """The operands are the result, the input, the index, and a flag to raise if that is out of range.

    The parameters are the length and the stride of the axis that is indexed.
    """
    rows = Rows(k, 4, width)
    length, stride = rows.parameter(0), rows.parameter(1)
    with rows.each_row() as (y, x, index_address, flag):
        index = k.read(index_address, element_type(np.dtype(index_type))).cast("sext", INDEX)
        index = k.select(index < 0, index + length, index)
        is_inside = (index >= 0) & (index < length)
        with k.when(~is_inside):
            k.write(k.index(1), flag)
        with k.when(is_inside), rows.each_vector() as at:
            rows.store(rows.load(k, x + index * stride + at * k.itemsize), y + at * k.itemsize)
