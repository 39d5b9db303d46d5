"""The matrices of Winograd's minimal filtering, derived from their points in exact arithmetic.

With n points, n - r + 1 outputs of an r-tap filter g on data d are `output @ ((weight @ g) * (data @ d))`.
The points are 0, pairs ±p, and infinity, in this order.
"""

import math
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import NamedTuple

Matrix = tuple[tuple[Fraction, ...], ...]

# The p of each pair, by the number of points. They are exact in binary, and gave the least error in float32.
PAIRS = {
    4: (Fraction(1),),
    6: (Fraction(11, 16), Fraction(3, 2)),
    8: (Fraction(1, 2), Fraction(1), Fraction(2)),
}
# Whole numbers keep the transforms of bytes within int16, for filters of up to three taps.
WHOLE_PAIRS = {4: (Fraction(1),), 6: (Fraction(1), Fraction(2))}


class Transforms(NamedTuple):
    data: Matrix
    weight: Matrix
    output: Matrix
    divisor: int = 1  # the outputs come out this many times too large


def _with_roots(roots: list[Fraction], length: int) -> tuple[Fraction, ...]:
    """The coefficients of the monic polynomial with these roots, constant term first."""
    coefficients = [Fraction(1)]
    for root in roots:
        padded = [Fraction(0), *coefficients, Fraction(0)]
        coefficients = [a - root * b for a, b in pairwise(padded)]
    return (*coefficients, *[Fraction(0)] * (length - len(coefficients)))


def _powers(points: list[Fraction], count: int) -> list[tuple[Fraction, ...]]:
    """Evaluates a polynomial of `count` coefficients at each point. At infinity that is its leading one."""
    leading = tuple(Fraction(power == count - 1) for power in range(count))
    return [*(tuple(point**power for power in range(count)) for point in points), leading]


@cache
def transforms(size: int, taps: int, is_whole: bool = False) -> Transforms:
    """The matrices for `size` points, perhaps in whole numbers. One point, for one tap, is the identity."""
    if size == 1:
        identity = ((Fraction(1),),)
        return Transforms(identity, identity, identity)
    points = [
        Fraction(0),
        *(sign * p for p in (WHOLE_PAIRS if is_whole else PAIRS)[size] for sign in (1, -1)),
    ]
    others = [[q for q in points if q != p] for p in points]
    data = tuple(_with_roots(roots, size) for roots in [*others, points])
    weight, output = _powers(points, taps), _powers(points, size - taps + 1)
    # Lagrange's denominators go with the weights, which are transformed only once, or else to the very end.
    scales = [*(math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)), 1]
    divisor = math.lcm(*map(int, scales)) if is_whole else 1
    divided = output if is_whole else weight
    divided[:] = [tuple(x * divisor / scale for x in row) for row, scale in zip(divided, scales, strict=True)]
    return Transforms(data, tuple(weight), tuple(zip(*output, strict=True)), divisor)
