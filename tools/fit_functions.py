"""Fits the polynomials of the generated exp, erf and GELU, and writes cpudispatch/compile/coefficients.py.

Run `python tools/fit_functions.py` after changing a degree or a range. Each fit is the one whose largest
weighted error is least, found by Remez's exchange in 60 digits. The error that it prints is the fit's alone;
tests/compile/test_functions.py measures the generated code, with its rounding.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from mpmath import mp, mpf

TARGET = Path(__file__).parents[1] / "cpudispatch/compile/coefficients.py"
DIGITS = 60
POINTS_PER_UNKNOWN = 40
MAX_ROUNDS = 40


@dataclass(frozen=True)
class Fit:
    """A polynomial over a monic one, which is 1 unless it has a degree."""

    sample: Callable[[mpf], tuple[mpf, mpf]]  # the value to fit at a point, and the weight of an error there
    low: float
    high: float
    degree: int
    denominator_degree: int = 0
    crowding: int = 1  # a power that draws the first points towards `low`, where the function bends most


def _horner(coefficients: list[mpf], x: mpf) -> mpf:
    return mp.polyval(coefficients[::-1], x)


def remez(fit: Fit) -> tuple[list[mpf], list[mpf], mpf]:
    """The numerator and the denominator, each with its constant term first, and the largest error."""
    unknowns = fit.degree + fit.denominator_degree + 2  # the last is the error
    count = unknowns * POINTS_PER_UNKNOWN
    shares = [mp.sin(mp.pi / 2 * (i + 0.5) / count) ** (2 * fit.crowding) for i in range(count)]
    grid = [(x, *fit.sample(x)) for x in (fit.low + (fit.high - fit.low) * share for share in shares)]
    chosen = [i * (count - 1) // (unknowns - 1) for i in range(unknowns)]
    denominator = [mpf(1)]
    for _ in range(MAX_ROUNDS):
        # Ask for one error with alternating signs. The last denominator stands in where that is not linear.
        rows, right = [], []
        for turn, (x, value, weight) in enumerate(grid[i] for i in chosen):
            rows.append([x**power for power in range(fit.degree + 1)])
            rows[-1] += [-value * x**power for power in range(fit.denominator_degree)]
            rows[-1].append((-1) ** turn * _horner(denominator, x) / weight)
            right.append(value * x**fit.denominator_degree)
        *solution, level = mp.lu_solve(rows, right)
        numerator, denominator = solution[: fit.degree + 1], [*solution[fit.degree + 1 :], mpf(1)]
        errors = [(_horner(numerator, x) / _horner(denominator, x) - value) * w for x, value, w in grid]
        worst = max(map(abs, errors))
        if abs(worst / abs(level) - 1) < 1e-3:
            return numerator, denominator, worst
        chosen = _peaks(errors, unknowns)
    raise ArithmeticError(f"{fit} does not converge")


def _peaks(errors: list[mpf], count: int) -> list[int]:
    """Where the error is largest between its changes of sign."""
    runs = groupby(range(len(errors)), lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


# Each weight turns an error of the fit into the relative error of the function that is built on it.


def exp(r: mpf) -> tuple[mpf, mpf]:
    return mp.expm1(r) / r, abs(r) / mp.exp(r)


def expm1(r: mpf) -> tuple[mpf, mpf]:
    return (mp.expm1(r) - r) / r**2, r**2 / abs(mp.expm1(r))


def erf(z: mpf) -> tuple[mpf, mpf]:
    return -mp.log(mp.erfc(z)) / z, z * mp.erfc(z) / mp.erf(z)


def normal_tail(z: mpf) -> tuple[mpf, mpf]:
    value = mp.ncdf(-z) * mp.exp(z * z / 2)
    return value, 1 / value


REDUCED = 0.3466  # half of ln 2, and a little for the rounding of x / ln 2
# For float32 and float64. At the end of its range erf rounds to 1, and the normal tail is subnormal.
TABLES = {
    "EXP": ("exp(r) = 1 + r * P(r)", Fit(exp, -REDUCED, REDUCED, 4), Fit(exp, -REDUCED, REDUCED, 10)),
    "EXPM1": (
        "exp(r) - 1 = r + r * r * P(r)",
        Fit(expm1, -REDUCED, REDUCED, 4),
        Fit(expm1, -REDUCED, REDUCED, 9),
    ),
    "ERF": ("erf(z) = 1 - exp(-z * P(z) / Q(z))", Fit(erf, 0, 4, 7), Fit(erf, 0, 6, 7, 6)),
    "NORMAL_TAIL": (
        "Phi(-z) = exp(-z * z / 2) * P(z) / Q(z)",
        Fit(normal_tail, 0, 13.27, 3, 4, crowding=2),
        Fit(normal_tail, 0, 37.66, 9, 10, crowding=2),
    ),
}

HEADER = '''"""Written by tools/fit_functions.py. Keys are an element's bytes. Constant terms come first."""

from typing import NamedTuple


class Approximation(NamedTuple):
    limit: float  # of the argument's size
    numerator: tuple[float, ...]
    denominator: tuple[float, ...] = (1.0,)

'''


def _listed(name: str, coefficients: list[mpf], dtype: type) -> Iterator[str]:
    yield f"        {name}=("
    yield from (f"            {dtype(float(coefficient))!s}," for coefficient in coefficients)
    yield "        ),"


def module() -> str:
    lines = [HEADER]
    for name, (formula, *fits) in TABLES.items():
        lines += [f"# {formula}", f"{name} = {{"]
        for dtype, fit in zip((np.float32, np.float64), fits, strict=True):
            with mp.workdps(DIGITS):
                numerator, denominator, error = remez(fit)
            limits = np.finfo(dtype)
            lines.append(
                f"    {limits.bits // 8}: Approximation(  # within {float(error) / limits.eps:.2f} eps"
            )
            lines += [f"        limit={fit.high},", *_listed("numerator", numerator, dtype)]
            lines += _listed("denominator", denominator, dtype) if fit.denominator_degree else []
            lines.append("    ),")
        lines += ["}", ""]
    return "\n".join(lines)


if __name__ == "__main__":
    TARGET.write_text(module(), encoding="utf-8")
