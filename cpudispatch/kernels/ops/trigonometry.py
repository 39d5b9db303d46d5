"""Sine, cosine and arc tangent of float32 vectors."""

from __future__ import annotations

import math
from functools import cache

from ...compile.functions import polynomial
from ...compile.value import Value
from ...compile.vector import Builder, typed
from .frame import narrowed
from .scalar_functions import nearest_even

# Below this, one product in float64 tells the angle to all the digits that a float32 result needs.
_SMALL = 2.0**12
# A float32 times this many bits is exact in float64. Together the pieces reach 64 bits below 2**-128.
_PIECE_BITS, _PIECES = 28, 8


@cache
def _turns_per_radian() -> list[float]:
    """1 / (2 pi) as a sum of short pieces. Pi comes from Machin's formula."""
    bits = _PIECE_BITS * _PIECES
    one = 1 << 2 * bits

    def inverse_atan(n: int) -> int:
        return sum((-1) ** i * (one // n ** (2 * i + 1) // (2 * i + 1)) for i in range(bits))

    digits = (one << bits) // (32 * inverse_atan(5) - 8 * inverse_atan(239))
    shifts = range(0, bits, _PIECE_BITS)
    return [math.ldexp((digits >> shift) % 2**_PIECE_BITS, shift - bits) for shift in reversed(shifts)]


def _turns(k: Builder, x: Value) -> tuple[Builder, Value]:
    """The angle in turns, from minus a half to a half, in float64."""
    wide = typed(k, "float64")
    radians, is_large = wide.convert(x, k.dtype), k.unary("fabs", x) >= _SMALL

    def fraction(turns: Value) -> Value:
        return turns - nearest_even(wide, turns)

    found = [fraction(radians * (0.5 / math.pi))]
    with k.when(k.any(is_large), carry=found):
        exact = wide.splat(0)
        for piece in _turns_per_radian():
            exact = fraction(exact + fraction(radians * piece))
        found[0] = k.select(is_large, exact, found[0])
    return wide, found[0]


def _sine_of_turns(k: Builder, turns: Value) -> Value:
    """Of up to a quarter turn, by Taylor's series."""
    angle = narrowed(k, turns * (2 * math.pi))
    terms = [(-1) ** i / math.factorial(2 * i + 1) for i in range(1, 7)]
    return k.fma(angle * (angle * angle), polynomial(k, angle * angle, terms), angle)


def sin(k: Builder, x: Value) -> Value:
    wide, turns = _turns(k, x)
    size = wide.unary("fabs", turns)
    return _sine_of_turns(k, wide.copy_sign(wide.at_most(size, 0.5 - size), turns))


def cos(k: Builder, x: Value) -> Value:
    wide, turns = _turns(k, x)
    return _sine_of_turns(k, 0.25 - wide.unary("fabs", turns))


def atan(k: Builder, x: Value) -> Value:
    """The angle is measured from the nearest of 0, 45 and 90 degrees, so Taylor's series is short."""
    size, one = k.unary("fabs", x), k.splat(1)
    is_low, is_high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)

    def by_octant(low: Value, middle: Value, high: Value) -> Value:
        return k.select(is_low, low, k.select(is_high, high, middle))

    rest = by_octant(size, size - 1, -one) / by_octant(one, size + 1, size)
    angle = rest * polynomial(k, rest * rest, [(-1) ** i / (2 * i + 1) for i in range(9)])
    return k.copy_sign(angle + by_octant(*(k.splat(eighths * math.pi / 4) for eighths in range(3))), x)
