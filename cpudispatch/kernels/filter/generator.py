"""The one kernel of filters: a weighted sum of lines, wherever those lie."""

import numpy as np
from llvmlite import ir

from ...compile.compiler import Generator
from ...compile.value import Value, element_type
from ...compile.vector import Builder

VECTORS = 8  # sums at a time, which hides the latency of their additions


def _as_stored(k: Builder, x: Value, dtype: np.dtype) -> Value:
    """Integers are truncated and wrap around, as a cast in C does on the way through a wider type."""
    if dtype.kind == "f":
        return (
            x if dtype == k.dtype else x.cast("fptrunc" if dtype < k.dtype else "fpext", element_type(dtype))
        )
    bits = 32 if dtype.itemsize < 4 or dtype == np.int32 else 64
    whole = x.cast("fptosi", ir.IntType(bits))
    return whole.cast("trunc", ir.IntType(8 * dtype.itemsize)) if 8 * dtype.itemsize < bits else whole


@Generator
def weighted_sum(k: Builder, dtype: np.dtype, converts_back: bool) -> None:
    """target[i] = scale · Σ weight · line[i] for `length` elements, which are at least `VECTORS` vectors.

    For each of `count` terms, the table has the addresses of its line and of its weight. The sums are stored
    as `dtype`, or with `converts_back` only take the values that they would have there.
    """
    table, target, scale, count, length = k.arguments(3, 2)
    tile, size = VECTORS * k.lanes, k.itemsize if converts_back else dtype.itemsize
    with k.loop(length, step=tile) as position:
        at, sums = k.at_most(position, length - tile), [k.splat(0)] * VECTORS
        with k.loop(count * 16, step=16, carry=sums) as entry:
            line = k.load_pointer(table + entry) + at * k.itemsize
            weight = k.broadcast(k.load_pointer(table + entry + 8))
            for j in range(VECTORS):
                sums[j] = k.fma(k.load(line + j * k.vector_bytes), weight, sums[j])
        factor = k.broadcast(scale)
        for j, total in enumerate(sums):
            x = _as_stored(k, total * factor, dtype)
            k.write(k.convert(x, dtype) if converts_back else x, target + (at + j * k.lanes) * size)
