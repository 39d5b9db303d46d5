"""The passes before and after a product's kernel: packing 8-bit weights, and finishing the sums."""

from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from . import functions
from .compiler import Generator
from .value import INT32, Value
from .vector import Builder, typed

_BYTE = ir.IntType(8)
_LONG_ACTIVATIONS = ("gelu", "sigmoid", "silu", "tanh")
_CHAINS = 2  # made gelu a quarter faster; four gained no more


@Generator
def interleave(k: Builder, group: int, flips: bool) -> None:
    """Copy bytes as `moves.copy` does, but with each `group` rows woven into one row of words.

    The target's row stride is that of a row of words, and its last word is filled with zeros. `flips`
    moves the values by 128, into the type of the other signedness.
    """
    source, target, planes, rows, columns, *strides = k.arguments(2, 9)
    from_plane, from_row, from_column, to_plane, to_row, _ = strides

    def read(address: Value, count: int) -> Value:
        values = k.read(address, ir.VectorType(_BYTE, count))
        return values ^ -128 if flips else values

    def weave(parts: list[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        size = k.lanes * len(parts) // 2
        picks = [i + side for i in range(size) for side in (0, size)]
        return k.shuffle(weave(parts[::2]), weave(parts[1::2]), picks)

    with k.loop(planes) as plane, k.loop(rows, step=group) as row:
        start = source + plane * from_plane + row * from_row
        end = target + plane * to_plane + row // group * to_row
        is_whole = row + group <= rows
        done = [k.index(0)]
        with k.when(is_whole & from_column.equals(1), carry=done):
            done[0] = columns & -k.lanes
            with k.loop(done[0], step=k.lanes) as column:
                parts = [read(start + from_row * i + column, k.lanes) for i in range(group)]
                k.write(weave(parts), end + column * group)
        with k.when(is_whole & from_row.equals(1), carry=done):
            with k.loop(columns, start=done[0]) as column:
                k.write(read(start + column * from_column, group), end + column * group)
            done[0] = columns
        with k.loop(columns, start=done[0]) as column:
            k.write(k.wrap(ir.IntType(8 * group)(0)), end + column * group)
            with k.loop(k.at_most(rows - row, group)) as i:
                k.write(read(start + i * from_row + column * from_column, 1), end + column * group + i)


@dataclass(frozen=True)
class Finish:
    """What is still to be done to the sums. `finish` reads only the arguments that this asks for."""

    sum_dtype: np.dtype
    output_dtype: np.dtype
    activation: str | None = None
    has_bias: bool = False
    has_residual: bool = False
    has_scale: bool = False
    has_input_scale: bool = False
    # 8-bit sums are of the stored values. These bring in the zero points, by way of sums along the depth.
    input_dtype: np.dtype | None = None  # of the input's zero point, if it has one
    has_weight_zero: bool = False
    weight_shift: int = 0  # what packing has added to each weight


@Generator
def finish(k: Builder, what: Finish) -> None:
    """y = activation(scale * centred sums + bias + residual), where y may be the sums' own memory.

    `bias`, `scale`, `weight_zero` and `column_sums` have a value for each column, `row_sums` one for each
    row, and `input_zero` and `input_scale` just one. The activation has two `constants`. The residual lies
    like y. With za and zb for the zero points, the centring follows from

        Σ (a - za)(b - zb) = Σ a·b - za · Σ b - zb · (Σ a - depth · za),

    which holds in wrapping integers too. The kernel's type is the one that the activation is taken in.
    """
    *pointers, rows, columns, sums_row, y_row, depth = k.arguments(11, 5)
    sums, y, residual, bias, scale, weight_zero, column_sums, row_sums = pointers[:8]
    input_zero, input_scale, constants = pointers[8:]

    def centred(integers: Builder, row: Value, column: Value, count: int) -> Value:
        x = integers.load(sums + row * sums_row + column * 4, count)
        za = integers.broadcast(input_zero, what.input_dtype) if what.input_dtype else integers.splat(0)
        if what.input_dtype:
            x -= za * integers.load(column_sums + column * 4, count)
        if what.has_weight_zero:
            row_sum = integers.broadcast(row_sums + row * 4) - za * integers.spread(
                depth.cast("trunc", INT32)
            )
            x -= integers.load(weight_zero + column * 4, count) * row_sum
        if what.weight_shift:
            x -= integers.broadcast(row_sums + row * 4) * what.weight_shift
        return x

    def one_vector(k: Builder, row: Value, column: Value, count: int) -> None:
        if what.sum_dtype.kind == "i":
            x = k.convert(centred(typed(k, "int32"), row, column, count), what.sum_dtype)
        else:
            x = k.load(sums + row * sums_row + column * k.itemsize, count)
        if what.has_scale:
            scales = k.load(scale + column * k.itemsize, count)
            x *= scales * k.broadcast(input_scale) if what.has_input_scale else scales
        if what.has_bias:
            x += k.load(bias + column * k.itemsize, count)
        offset = row * y_row + column * what.output_dtype.itemsize
        if what.has_residual:
            x += k.load(residual + offset, count, what.output_dtype)
        if what.activation:
            first, second = k.broadcast(constants), k.broadcast(constants + k.itemsize)
            x = functions.activation(k, x, what.activation, first, second)
        k.store(x, y + offset, count, what.output_dtype)

    # An elementary function is one long chain of dependent steps. In a vector that takes several registers,
    # several such chains advance together.
    wide = k.widened(_CHAINS) if what.activation in _LONG_ACTIVATIONS else k
    in_wide, in_whole = columns & -wide.lanes, columns & -k.lanes
    with k.loop(rows) as row:
        with k.loop(in_wide, step=wide.lanes) as column:
            one_vector(wide, row, column, wide.lanes)
        if wide is not k:
            with k.loop(in_whole, start=in_wide, step=k.lanes) as column:
                one_vector(k, row, column, k.lanes)
        with k.loop(columns, start=in_whole) as column:
            one_vector(k, row, column, 1)
