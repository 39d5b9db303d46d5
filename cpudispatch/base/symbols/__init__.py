"""Symbolic sizes: integers that are known only in a call, so that one plan serves many shapes.

A `Size` is a polynomial in symbols, quotients, remainders and minima. A `Scope` gives each symbol a range,
and the value of the call at hand. A comparison that the ranges do not decide is answered for that value, and
leaves a *guard*. What was worked out in a scope holds for all values that meet its guards.

>>> n = symbol("n")
>>> with Scope({n: bucket(47)}) as scope:
...     tiles = (n + 5) // 6
...     print(lower(tiles), example(tiles), upper(tiles), tiles > 4, n % 2 == 0)
6 10 11 True False
>>> [scope.admits({n: value}) for value in (47, 48, 49, 99)]
[True, False, True, False]

Whatever needs a plain number (`int`, `range`, `/`, `repr`) gets it, and *pins* the size with a guard. So code
that knows nothing of symbols stays right, and only serves fewer sizes. `least`, `most`, `choose`, `lower`,
`upper`, `example` and `surely_equal` leave no guard, and take ints too. The value at hand shows only through
guards, so no result depends on which call came first.

A *late* symbol has a range and no value, since a step of the call computes it. A question about it that the
range does not decide raises `Undecided`.
"""

from .buckets import Range, bucket, wide_bucket
from .formulas import (
    OPERATIONS,
    Atom,
    Size,
    atom_of,
    choose,
    formula,
    is_symbolic,
    least,
    lower,
    most,
    sizes_in,
    symbol,
    symbols_in,
    upper,
)
from .questions import example, is_late, larger, remembered_in_scope, shallow, smaller, surely_equal
from .scope import Guard, Scope, Undecided, Valuation, current_scope

__all__ = [
    "Atom",
    "Guard",
    "OPERATIONS",
    "Range",
    "Scope",
    "Size",
    "Undecided",
    "Valuation",
    "atom_of",
    "bucket",
    "choose",
    "current_scope",
    "example",
    "formula",
    "is_late",
    "is_symbolic",
    "larger",
    "least",
    "lower",
    "most",
    "remembered_in_scope",
    "shallow",
    "sizes_in",
    "smaller",
    "surely_equal",
    "symbol",
    "symbols_in",
    "upper",
    "wide_bucket",
]
