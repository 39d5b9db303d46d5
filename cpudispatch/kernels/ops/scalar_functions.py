"""The elementwise functions that formulas need beyond those of a layer's epilogue."""

from __future__ import annotations

import math

import numpy as np
from llvmlite import ir

from ...base.dtypes import is_half
from ...compile import functions, half
from ...compile.value import INDEX, INT32, Value, element_type
from ...compile.vector import Builder, typed
from ..tile.narrowing import ROUNDER


def _log_of_ratio(k: Builder, s: Value) -> Value:
    """log((1 + s) / (1 - s)), for s of at most a third."""
    terms = 8 if k.itemsize == 4 else 17
    return s * functions.polynomial(k, s * s, [2 / (2 * power + 1) for power in range(terms)])


def log(k: Builder, x: Value) -> Value:
    limits, integer = np.finfo(k.dtype), ir.IntType(8 * k.itemsize)
    is_subnormal = x < float(limits.tiny)
    bits = k.select(is_subnormal, x * 2.0**limits.nmant, x).cast("bitcast", integer)
    # x = 2**exponent * mantissa, with the mantissa between the roots of a half and of 2.
    exponent = (bits - k.splat(math.sqrt(0.5)).cast("bitcast", integer)) >> limits.nmant
    mantissa = (bits - (exponent << limits.nmant)).cast("bitcast", k.vector.element)
    power = k.select(is_subnormal, exponent - limits.nmant, exponent).cast("sitofp", k.vector.element)
    result = k.fma(power, math.log(2), _log_of_ratio(k, (mantissa - 1) / (mantissa + 1)))
    result = k.select(x < math.inf, result, x)
    return k.select(x > 0, result, k.select(x.equals(0), k.splat(-math.inf), math.nan))


def log1p(k: Builder, x: Value) -> Value:
    """For x that is not negative."""
    return k.select(x < 1, _log_of_ratio(k, x / (x + 2)), log(k, x + 1))


def softplus(k: Builder, x: Value) -> Value:
    small = functions.exp(k, -k.unary("fabs", x))
    return k.at_least(x, 0) + _log_of_ratio(k, small / (small + 2))


def nearest_even(k: Builder, x: Value) -> Value:
    """By addition, since a baseline x86 has no instruction for rounding."""
    whole = 2.0 ** np.finfo(k.dtype).nmant  # from here on every float is an integer
    size = k.unary("fabs", x)
    rounded = k.select(size < whole, size + whole - whole, size)
    return k.copy_sign(rounded, x)


def floor(k: Builder, x: Value) -> Value:
    rounded = nearest_even(k, x)
    return k.select(rounded > x, rounded - 1, rounded)


def power(k: Builder, x: Value, y: Value) -> Value:
    """As C's `powf`. The logarithm needs more digits than the result, so this serves float32 alone."""
    wide, size = typed(k, "float64"), k.unary("fabs", x)
    exponent = log(wide, wide.convert(size, k.dtype)) * wide.convert(y, k.dtype)
    result = functions.exp(wide, exponent).cast("fptrunc", k.vector.element)
    result = k.select(y.equals(0) | x.equals(1) | (size.equals(1) & y.equals(y)), k.splat(1), result)
    is_whole = nearest_even(k, y).equals(y)
    is_odd = is_whole & nearest_even(k, y * 0.5).differs(y * 0.5)
    result = k.select(is_odd, k.copy_sign(result, x), result)
    return k.select(~is_whole & (x < 0) & (size < math.inf), k.splat(math.nan), result)


def quotient(k: Builder, a: Value, b: Value) -> Value:
    """Of integers, rounded towards zero. Where the CPU would trap, it is 0 for a divisor of 0, or wraps."""
    is_signed = k.dtype.kind == "i"
    is_trivial = b.equals(0) | b.equals(-1) if is_signed else b.equals(0)
    divide = k.ir.sdiv if is_signed else k.ir.udiv
    return k.select(is_trivial, a * b, k.wrap(divide(a.raw, k.select(is_trivial, b.like(1), b).raw)))


def sort_key(k: Builder, x: Value) -> Value:
    """An int64 in the order of the floats. The two zeros are equal, and NaN is above infinity."""
    size = k.unary("fabs", x).cast("bitcast", ir.IntType(8 * k.itemsize))
    return k.select(x < 0, -size, k.select(x.equals(x), size, 2 ** (8 * k.itemsize - 1) - 1)).cast(
        "sext", INDEX
    )


def quantize(k: Builder, dtype: np.dtype, x: Value, scale: Value, zero: Value) -> Value:
    """`saturate(round_half_even(x / scale) + zero)`, of float32 in up to 16 bits. NaN gives the lowest."""
    limits, steps = np.iinfo(dtype), x / scale
    low, high = limits.min - zero, limits.max - zero
    rounded = k.at_most(k.select(steps > low, steps, low), high) + ROUNDER
    return (rounded + zero).cast("bitcast", INT32).cast("trunc", element_type(dtype))


def cast(k: Builder, x: Value, source: np.dtype, target: np.dtype) -> Value:
    """As C converts. A 16-bit float is converted to and from float32 only."""
    element = element_type(target)
    if is_half(source):
        return half.widen(x, source, k.isa)
    if is_half(target):
        return half.narrow(x, target, k.isa)
    if target.kind == "b":
        return x.differs(0).cast("zext", element)
    if source.kind == "f" and target.kind == "f":
        return x.cast("fpext" if target.itemsize > source.itemsize else "fptrunc", element)
    if target.kind == "f":
        return x.cast("sitofp" if source.kind == "i" else "uitofp", element)
    if source.kind == "f":
        if target == np.uint64:
            return x.cast("fptoui", element)
        # Through a signed type that holds every value, so that one out of range wraps.
        source = np.dtype(np.int32 if np.can_cast(target, np.int32) else np.int64)
        x = x.cast("fptosi", element_type(source))
    if target.itemsize == source.itemsize:
        return x
    extension = "sext" if source.kind == "i" else "zext"
    return x.cast("trunc" if target.itemsize < source.itemsize else extension, element)
