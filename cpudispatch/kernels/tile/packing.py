"""The kernels that pack integer weights: weaving rows into words, and adding up a panel's columns."""

import numpy as np
from llvmlite import ir

from ...compile.compiler import Generator
from ...compile.value import INT32, Value, element_type
from ...compile.vector import Builder


@Generator
def interleave(k: Builder, dtype: np.dtype, group: int, flips: bool) -> None:
    """Copy elements as `moves.copy` does, but with each `group` rows woven into one row of words.

    The target's row stride is that of a row of words. What the rows leave of the last word is not written.
    `flips` moves bytes by 128, into the type of the other signedness.
    """
    source, target, planes, rows, columns, *strides = k.arguments(2, 9)
    from_plane, from_row, from_column, to_plane, to_row, _ = strides
    size = dtype.itemsize

    def read(address: Value, count: int) -> Value:
        values = k.read(address, ir.VectorType(element_type(dtype), count))
        return values ^ -128 if flips else values

    def weave(parts: list[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        half = k.lanes * len(parts) // 2
        picks = [i + side for i in range(half) for side in (0, half)]
        return k.shuffle(weave(parts[::2]), weave(parts[1::2]), picks)

    with k.loop(planes) as plane, k.loop(rows, step=group) as row:
        start = source + plane * from_plane + row * from_row
        end = target + plane * to_plane + row // group * to_row
        is_whole = row + group <= rows
        done = [k.index(0)]
        with k.when(is_whole & from_column.equals(size), carry=done):
            done[0] = columns & -k.lanes
            with k.loop(done[0], step=k.lanes) as column:
                parts = [read(start + from_row * i + column * size, k.lanes) for i in range(group)]
                k.write(weave(parts), end + column * (group * size))
        with k.when(is_whole & from_row.equals(size), carry=done):
            with k.loop(columns, start=done[0]) as column:
                k.write(read(start + column * from_column, group), end + column * (group * size))
            done[0] = columns
        with k.loop(k.at_most(rows - row, group)) as i, k.loop(columns, start=done[0]) as column:
            k.write(read(start + i * from_row + column * from_column, 1), end + (column * group + i) * size)


@Generator
def sum_columns(k: Builder, dtype: np.dtype, group: int) -> None:
    """Store `start` plus the sum of each of a panel's first `columns` columns, over `words` rows of words."""
    panel, sums, columns, words, row_bytes, start = k.arguments(2, 4)
    wide = k.widened(group)
    with k.loop(columns, step=k.lanes) as column:
        parts = [wide.splat(0)]
        with k.loop(words, carry=parts) as word:
            parts[0] += wide.load(panel + (word * row_bytes + column * (group * dtype.itemsize)), dtype=dtype)
        total = k.spread(start.cast("trunc", INT32))
        for first in range(group):
            total += k.shuffle(parts[0], parts[0], range(first, wide.lanes, group))
        k.store(total, sums + column * k.itemsize, columns - column)
