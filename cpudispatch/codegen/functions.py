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

# Minimax polynomials for float32, constant term first. The coefficients are those of ONNX Runtime's Softmax
# and Erf, so that we round as it does, and a quantised model takes the same steps.
_EXP_NEAR = (1, 1, 0.49999985, 0.16666472, 0.041669536, 0.0083731245, 0.0013780594)  # within ±ln(2) / 2
# erf(z) = z + z * P(z * z)
_ERF_NEAR = (0.128379151, -0.376124859, 0.112818025, -2.67667342e-2, 4.99339588e-3, -5.99104969e-4)
# erfc(z) = exp(-z - z * P(z))
_ERF_FAR = (0.128717512, 0.634846687, 0.106777847, -2.42545605e-2, 3.88393435e-3, -3.8320868e-4, 1.7294893e-5)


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


def exp_of_negative(k: Builder, x: Value) -> Value:
    """Half the work of `exp`. A float32 result that is far too small to be normal is 0."""
    return _exp_in_range(k, k.at_least(x, -88)) if k.itemsize == 4 else exp(k, x)


def _exp_in_range(k: Builder, x: Value) -> Value:
    """For float32 from -88, where the result is 0, to 89. From 88.4 on it is infinite."""
    # The sum leaves round(x / ln 2), with the exponent's bias, in the last bits.
    shifter = k.splat(1.5 * 2**23 + 127)
    shifted = k.fma(x, 1 / math.log(2), shifter)
    n = shifted - shifter
    ln2 = 22713 / 2**15  # has so few bits that its product with n is exact
    rest = k.fma(n, ln2 - math.log(2), k.fma(n, -ln2, x))
    power = (shifted.cast("bitcast", ir.IntType(32)) << 23).cast("bitcast", k.vector.element)
    return _polynomial(k, rest, _EXP_NEAR) * power


def _one_plus_exp(k: Builder, x: Value) -> Value:
    return 1 + (_exp_in_range(k, k.at_most(k.at_least(x, -88), 89)) if k.itemsize == 4 else exp(k, x))


def sigmoid(k: Builder, x: Value) -> Value:
    return 1 / _one_plus_exp(k, -x)


def tanh(k: Builder, x: Value) -> Value:
    n, p = _reduce(k, k.at_most(k.unary("fabs", x) * 2, 40))
    scale = _power_of_two(k, n)
    exp_minus_one = k.fma(p, scale, scale - 1)
    result = exp_minus_one / (exp_minus_one + 2)
    return k.select(x < 0, -result, result)


@cache
def _erfc_fit() -> tuple[list[float], float, float]:
    """A polynomial P, and a and b, with erfc(z) = exp(-z*z) * t * P(a*t + b), where t = 1 / (2 + z)."""

    def factor(ts: np.ndarray) -> np.ndarray:
        return np.array([math.erfc(1 / t - 2) * math.exp((1 / t - 2) ** 2) / t for t in ts])

    fit = np.polynomial.Chebyshev.interpolate(factor, 20, domain=[1 / 9, 1 / 2])
    offset, scale = fit.mapparms()
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(fit.coef)], float(scale), float(offset)


def _erfc_of_double(k: Builder, z: Value) -> Value:
    """For z that is not negative."""
    coefficients, scale, offset = _erfc_fit()
    t = 1 / (z + 2)
    return exp(k, -z * z) * t * _polynomial(k, k.fma(t, scale, offset), coefficients)


def erf(k: Builder, x: Value) -> Value:
    """From the complement. Near zero that difference would cancel, so a polynomial takes over."""
    z = k.unary("fabs", x)
    if k.itemsize == 4:
        z = k.at_most(z, 3.925)  # from here on the result rounds to 1
        near = k.fma(_polynomial(k, z * z, _ERF_NEAR), z, z)
        far = 1 - _exp_in_range(k, -k.fma(_polynomial(k, z, _ERF_FAR), z, z))
        size = k.select(z > 0.921875, far, near)
    else:
        taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(10)]
        size = k.select(z < 0.35, z * _polynomial(k, z * z, taylor), 1 - _erfc_of_double(k, z))
    return k.copy_sign(size, x)


def gelu(k: Builder, x: Value) -> Value:
    if k.itemsize == 4:
        return x * 0.5 * (1 + erf(k, x * math.sqrt(0.5)))
    tail = _erfc_of_double(k, k.unary("fabs", x) * math.sqrt(0.5)) * 0.5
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
            return x / _one_plus_exp(k, -x)
    return {"sigmoid": sigmoid, "tanh": tanh, "gelu": gelu}[name](k, x)
