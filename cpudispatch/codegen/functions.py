"""Elementary functions and activations of float vectors, good to a few last bits. NaN stays NaN."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from llvmlite import ir

from .value import Value
from .vector import Builder

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4


def _polynomial(k: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = k.splat(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = k.fma(result, x, coefficient)
    return result


def _reduce(k: Builder, x: Value) -> tuple[Value, Value]:
    """Integers n and floats p with exp(x) = 2**n * (1 + p)."""
    shifter = k.splat(1.5 * 2.0 ** np.finfo(k.dtype).nmant)  # adding it leaves an integer in the last bits
    shifted = k.fma(x, 1 / math.log(2), shifter)
    n = shifted - shifter
    rest = k.fma(n, -_LN2_LOW, k.fma(n, -_LN2_HIGH, x))
    terms = 7 if k.itemsize == 4 else 13
    p = rest * _polynomial(k, rest, [1 / math.factorial(power + 1) for power in range(terms)])
    integer = ir.IntType(8 * k.itemsize)
    return shifted.cast("bitcast", integer) - shifter.cast("bitcast", integer), p


def _power_of_two(k: Builder, n: Value) -> Value:
    limits = np.finfo(k.dtype)
    return (n + (limits.maxexp - 1) << limits.nmant).cast("bitcast", k.vector.element)


def exp(k: Builder, x: Value) -> Value:
    limit = np.finfo(k.dtype).maxexp  # beyond it the result is 0 or infinity
    n, p = _reduce(k, k.at_most(k.at_least(x, -limit), limit))
    # Two factors, since 2**n alone may be out of range.
    first = _power_of_two(k, n >> 1)
    return k.fma(p, first, first) * _power_of_two(k, n - (n >> 1))


def sigmoid(k: Builder, x: Value) -> Value:
    return 1 / (1 + exp(k, -x))


def tanh(k: Builder, x: Value) -> Value:
    n, p = _reduce(k, k.at_most(k.unary("fabs", x) * 2, 40))
    scale = _power_of_two(k, n)
    exp_minus_one = k.fma(p, scale, scale - 1)
    result = exp_minus_one / (exp_minus_one + 2)
    return k.select(x < 0, -result, result)


@cache
def _erfc_fit(degree: int, reach: float) -> tuple[list[float], float, float]:
    """A polynomial P, and a and b, with erfc(z) = exp(-z*z) * t * P(a*t + b), where t = 1 / (2 + z)."""

    def factor(ts: np.ndarray) -> np.ndarray:
        return np.array([math.erfc(1 / t - 2) * math.exp((1 / t - 2) ** 2) / t for t in ts])

    fit = np.polynomial.Chebyshev.interpolate(factor, degree, domain=[1 / (2 + reach), 1 / 2])
    offset, scale = fit.mapparms()
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(fit.coef)], float(scale), float(offset)


def _erfc(k: Builder, z: Value) -> Value:
    """For z that is not negative."""
    coefficients, scale, offset = _erfc_fit(8, 6.0) if k.itemsize == 4 else _erfc_fit(20, 7.0)
    t = 1 / (z + 2)
    return exp(k, -z * z) * t * _polynomial(k, k.fma(t, scale, offset), coefficients)


def erf(k: Builder, x: Value) -> Value:
    z = k.unary("fabs", x)
    far = 1 - _erfc(k, z)
    # Near zero that difference would cancel, and Taylor's series is short.
    terms = range(5 if k.itemsize == 4 else 10)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    return k.select(z < 0.35, x * _polynomial(k, x * x, series), k.select(x < 0, -far, far))


def gelu(k: Builder, x: Value) -> Value:
    tail = _erfc(k, k.unary("fabs", x) * math.sqrt(0.5)) * 0.5
    return x * k.select(x < 0, tail, 1 - tail)


def activation(k: Builder, x: Value, name: str, first: Value, second: Value) -> Value:
    """Apply an activation. `first` and `second` are the bounds of "clip"; `first` is "leaky_relu"'s slope."""
    match name:
        case "clip":
            return k.at_most(k.at_least(x, first), second)
        case "leaky_relu":
            return k.select(x < 0, x * first, x)
        case "hardswish":
            return x * (k.at_most(k.at_least(x + 3, 0), 6) * (1 / 6))
        case "silu":
            return x / (1 + exp(k, -x))
    return {"sigmoid": sigmoid, "tanh": tanh, "gelu": gelu}[name](k, x)
