"""Elementary functions and activations of float vectors. NaN stays NaN.

They run in epilogues, beside a tile's sums, so each is one formula without branches and needs few registers.
All are built on exp(x) = 2**n * exp(r), where n is an integer and r is within half of ln 2.
docs/guarantees.md states their errors.
"""

import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from llvmlite import ir

from .coefficients import ERF, EXP, EXPM1, NORMAL_TAIL, Approximation
from .value import Value
from .vector import Builder

_LN2 = math.log(2)
# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = math.floor(_LN2 * 2**16) / 2**16
_LN2_LOW = float(Decimal(2).ln() - Decimal(_LN2_HIGH))


def polynomial(k: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = k.splat(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = k.fma(result, x, coefficient)
    return result


def _approximate(k: Builder, x: Value, fit: Approximation) -> Value:
    numerator = polynomial(k, x, fit.numerator)
    return numerator / polynomial(k, x, fit.denominator) if len(fit.denominator) > 1 else numerator


def _bias(k: Builder) -> int:
    """Of a float's exponent. `_power_of_two` is 0 at minus this, and infinite at one more than this."""
    return int(np.finfo(k.dtype).maxexp) - 1


def _bits(k: Builder, x: Value) -> Value:
    return x.cast("bitcast", ir.IntType(8 * k.itemsize))


def _exponent(k: Builder, x: Value, factor: float) -> tuple[Value, Value]:
    """n = round(x * factor) as a float, and an integer whose last bits are n plus the bias."""
    shifter = k.splat(1.5 * 2.0 ** np.finfo(k.dtype).nmant + _bias(k))  # its last bit is worth 1
    shifted = k.fma(x, factor, shifter)
    return shifted - shifter, _bits(k, shifted)


def _power_of_two(k: Builder, biased: Value) -> Value:
    return (biased << np.finfo(k.dtype).nmant).cast("bitcast", k.vector.element)


def _reduce(k: Builder, x: Value, *, exactly: bool = False) -> tuple[Value, Value]:
    """r, and n as `_power_of_two` takes it."""
    n, biased = _exponent(k, x, 1 / _LN2)
    if k.isa.has_fma and k.itemsize == 4 and not exactly:
        # ln 2 lies so near to a float32 that this costs 2 eps at the ends of the range, and less within it.
        return k.fma(n, -_LN2, x), biased
    return k.fma(n, -_LN2_LOW, k.fma(n, -_LN2_HIGH, x)), biased


def _exp_of_reduced(k: Builder, r: Value, factor: float = 1) -> Value:
    """exp(factor * r). The factor is a power of two, which the coefficients take without rounding."""
    coefficients = (1, *EXP[k.itemsize].numerator)
    return polynomial(k, r, [coefficient * factor**power for power, coefficient in enumerate(coefficients)])


def _expm1_of_reduced(k: Builder, r: Value) -> Value:
    return k.fma(_approximate(k, r, EXPM1[k.itemsize]), r * r, r)


def exp(k: Builder, x: Value) -> Value:
    limit = _bias(k)  # beyond it the result is 0 or infinite
    r, biased = _reduce(k, k.at_most(k.at_least(x, -limit), limit), exactly=True)
    # Two factors, since 2**n alone may be out of range. Each has its own bias.
    biased = biased + _bias(k)
    half = biased >> 1
    return (_expm1_of_reduced(k, r) + 1) * _power_of_two(k, half) * _power_of_two(k, biased - half)


def exp_of_negative(k: Builder, x: Value) -> Value:
    """For x that is not positive, in half the work of `exp`. A result that is well below normal is 0."""
    r, biased = _reduce(k, k.at_least(x, -_bias(k) * _LN2))
    return _exp_of_reduced(k, r) * _power_of_two(k, biased)


def _expm1_in_range(k: Builder, x: Value) -> Value:
    r, biased = _reduce(k, x)
    power = _power_of_two(k, biased)
    return k.fma(_expm1_of_reduced(k, r), power, power - 1)


def expm1(k: Builder, x: Value) -> Value:
    """exp(x) - 1, for x of up to 40. Beyond that it grows no further."""
    return _expm1_in_range(k, k.at_most(k.at_least(x, -40), 40))


def _one_plus_exp(k: Builder, x: Value) -> Value:
    # Below -40 the exponential is lost beside the 1, and it would be slow as a subnormal.
    r, biased = _reduce(k, k.at_most(k.at_least(x, -40), (_bias(k) + 1) * _LN2))
    return k.fma(_exp_of_reduced(k, r), _power_of_two(k, biased), 1)


def sigmoid(k: Builder, x: Value) -> Value:
    return 1 / _one_plus_exp(k, -x)


def silu(k: Builder, x: Value) -> Value:
    return x / _one_plus_exp(k, -x)


def tanh(k: Builder, x: Value) -> Value:
    grown = expm1(k, x + x)
    return grown / (grown + 2)


def erf(k: Builder, x: Value) -> Value:
    """The logarithm of 1 - erf is smooth, and expm1 keeps its digits near zero."""
    fit = ERF[k.itemsize]
    z = k.at_most(k.unary("fabs", x), fit.limit)
    return k.copy_sign(_expm1_in_range(k, -z * _approximate(k, z, fit)), x)


def _square_plus(k: Builder, z: Value, addend: Value) -> Value:
    """z * z + addend, where the two nearly cancel, without rounding the square."""
    if k.isa.has_fma:
        return k.fma(z, z, addend)
    lower_half = np.finfo(k.dtype).nmant // 2 + 1
    high = (_bits(k, z) & -(1 << lower_half)).cast("bitcast", k.vector.element)
    return (high * high + addend) + (z - high) * (z + high)


def gelu(k: Builder, x: Value) -> Value:
    """max(x, 0) - |x| * Phi(-|x|). For negative x nothing cancels, so the result keeps its digits."""
    fit = NORMAL_TAIL[k.itemsize]
    z = k.at_most(k.unary("fabs", x), fit.limit)
    factor = -z * _approximate(k, z, fit)
    # exp(-z * z / 2) = 2**n * exp(-r / 2). At the limit, 2**n is 0.
    n, biased = _exponent(k, z * z, -0.5 / _LN2)
    r = k.fma(n, 2 * _LN2_LOW, _square_plus(k, z, n * (2 * _LN2_HIGH)))
    return k.fma(factor * _exp_of_reduced(k, r, -0.5), _power_of_two(k, biased), k.at_least(x, 0))


def activation(k: Builder, x: Value, name: str, first: Value, second: Value) -> Value:
    """Apply an activation. `first` and `second` are the bounds of "clip"; `first` is "leaky_relu"'s slope."""
    match name:
        case "clip" if k.dtype.kind == "u":  # values compare as signed, so the sign bit is turned over
            sign = -(1 << 8 * k.itemsize - 1)
            return k.at_most(k.at_least(x ^ sign, first ^ sign), second ^ sign) ^ sign
        case "clip":
            return k.at_most(k.at_least(x, first), second)
        case "leaky_relu":
            return k.select(x < 0, x * first, x)
        case "hardswish":
            return x * (k.at_most(k.at_least(x + 3, 0), 6) * (1 / 6))
    return {"sigmoid": sigmoid, "silu": silu, "tanh": tanh, "gelu": gelu}[name](k, x)
