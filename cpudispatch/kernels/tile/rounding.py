"""Rounding float32 operands to int16, so that no sum of their products can overflow int32.

Each row of A and each column of B is scaled by its own Euclidean norm. By Cauchy and Schwarz a sum is then no
larger than the product of the two norms below, which leaves room for the rounding of `MAX_DEPTH` elements.
A's norm is so small that none of its elements can pass int16, which spares the search for its largest.

Beside each row or column goes the scale that restores it. That is NaN if the elements are not finite, or if
their squares overflow or vanish. Both kernels tell whether there was such a one, which needs the float path.
"""

from collections.abc import Callable

from llvmlite import ir

from ...compile.compiler import Generator
from ...compile.value import INT32, Value
from ...compile.vector import Builder, Count
from .narrowing import ROUNDER

MAX_DEPTH = 512  # that share a scale; the error grows with its root
ROW_NORM, COLUMN_NORM = 32_700, 65_400
_SMALLEST, _LARGEST = 2.0**-100, 2.0**126  # sums of squares
_ROWS = 4  # share the additions across lanes, the root and the division


def _rounded(k: Builder, x: Value, factor: Value) -> Value:
    """The low half of each lane is the nearest integer."""
    return k.fma(x, factor, ROUNDER).cast("bitcast", INT32)


def _scales(k: Builder, squares: Value, factor: Value, is_zero: Value) -> Value:
    is_usable = (squares >= _SMALLEST) & (squares <= _LARGEST)
    return k.select(is_usable, 1 / factor, k.select(is_zero, k.splat(0), float("nan")))


def _totals(k: Builder, vectors: list[Value]) -> Value:
    """Four lanes, each the sum of all lanes of one of four vectors."""
    while len(vectors) > 1:
        picks = [
            [at + i for at in range(0, k.lanes, 4) for i in (j, j + 2, k.lanes + j, k.lanes + j + 2)]
            for j in (0, 1)
        ]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [k.shuffle(a, b, picks[0]) + k.shuffle(a, b, picks[1]) for a, b in pairs]
    total, lanes = vectors[0], k.lanes
    while lanes > _ROWS:
        lanes //= 2
        total = k.shuffle(total, total, range(lanes)) + k.shuffle(total, total, range(lanes, 2 * lanes))
    return total


@Generator
def round_rows(k: Builder) -> None:
    """Round `rows` rows of `depth` elements. Zeros fill up each row's last vector."""
    source, target, scales, rows, depth, source_row, target_row, scales_row = k.arguments(3, 5, returns=True)
    four, bulk, poison = k.with_lanes(_ROWS), depth & -(2 * k.lanes), [k.with_lanes(_ROWS).splat(0)]

    def walk(starts: list[Value], use: Callable[[int, Value, list[Value]], None], carry: list[Value]) -> None:
        """Hand `use` each row's number, a position, and the one or two vectors from there on."""

        def step(at: Value, counts: list[Count]) -> None:
            for i, start in enumerate(starts):
                use(i, at, [k.load(start + at * 4 + j * k.vector_bytes, n) for j, n in enumerate(counts)])

        with k.loop(bulk, step=2 * k.lanes, carry=carry) as at:
            step(at, [k.lanes] * 2)
        with k.loop(depth, start=bulk, step=k.lanes, carry=carry) as at:
            step(at, [depth - at])

    def totals(starts: list[Value], add: Callable[[Value, Value], Value]) -> Value:
        sums = [k.splat(0) for _ in range(2 * _ROWS)]

        def use(i: int, at: Value, vectors: list[Value]) -> None:
            for j, x in enumerate(vectors):
                sums[2 * i + j] = add(x, sums[2 * i + j])

        walk(starts, use, sums)
        return _totals(k, [a + b for a, b in zip(sums[::2], sums[1::2], strict=True)])

    with k.loop(rows, step=_ROWS, carry=poison) as top:
        numbers = [k.at_most(top + i, rows - 1) for i in range(_ROWS)]
        starts, ends = (
            [base + row * pitch for row in numbers]
            for base, pitch in ((source, source_row), (target, target_row))
        )
        squares = totals(starts, lambda x, total: k.fma(x, x, total))
        sizes = [squares]
        with k.when(four.any(squares < _SMALLEST), carry=sizes):
            sizes[0] = totals(starts, lambda x, total: total + k.unary("fabs", x))
        factor = ROW_NORM / four.unary("sqrt", four.at_least(squares, _SMALLEST))
        restoring = _scales(four, squares, factor, sizes[0].equals(0))
        poison[0] = four.fma(restoring, 0, poison[0])
        for i, row in enumerate(numbers):
            k.write(k.shuffle(restoring, restoring, [i]), scales + row * scales_row)
        factors = [k.shuffle(factor, factor, [i] * k.lanes) for i in range(_ROWS)]

        def store(i: int, at: Value, vectors: list[Value]) -> None:
            integers = k.join([_rounded(k, x, factors[i]) for x in vectors], k.lanes)
            k.write(integers.cast("trunc", ir.IntType(16)), ends[i] + at * 2)

        walk(starts, store, [])
    k.give(four.any(poison[0].differs(0)))


@Generator
def round_columns(k: Builder) -> None:
    """Round the first `used` bytes of `depth` rows to rows of pairs, and put the row of scales after them."""
    source, target, depth, row_bytes, used = k.arguments(2, 3, returns=True)
    poison = [k.splat(0)]
    with k.loop(used, step=k.vector_bytes, carry=poison) as column:
        found = [k.splat(0), k.splat(0)]
        with k.loop(depth, carry=found) as row:
            w = k.load(source + (row * row_bytes + column))
            found[:] = k.fma(w, w, found[0]), k.at_least(k.unary("fabs", w), found[1])
        squares, largest = found
        factor = k.at_most(COLUMN_NORM / k.unary("sqrt", k.at_least(squares, _SMALLEST)), 32_767 / largest)
        with k.loop(depth, step=2) as row:
            low, high = (
                k.load(source + (k.at_most(row + i, depth - 1) * row_bytes + column)) for i in (0, 1)
            )
            high = k.select(row + 1 < depth, high, 0)
            pairs = _rounded(k, low, factor) & 0xFFFF | _rounded(k, high, factor) << 16
            k.write(pairs, target + (row // 2 * row_bytes + column))
        restoring = _scales(k, squares, factor, largest.equals(0) & squares.equals(0))
        k.store(restoring, target + ((depth + 1) // 2 * row_bytes + column))
        poison[0] = k.fma(restoring, 0, poison[0])
    k.give(k.any(poison[0].differs(0)))
