"""Questions about sizes, and tuples of them, that the current scope answers."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from .formulas import SEQUENCES, Size, active_scope, depth_of, is_symbolic, least
from .scope import Undecided

# Formulas are walked by recursion, and a product takes time for each pair of terms.
MAX_DEPTH, MAX_TERMS = 40, 256


Result = TypeVar("Result")


def remembered_in_scope(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function of sizes. Its guards stay in the scope, so its result holds there for good."""

    @wraps(function)
    def find(*arguments: Any) -> Result:
        if (scope := active_scope.get(None)) is None:
            return function(*arguments)
        found = scope.results.get(key := (function, arguments))
        if found is None:
            found = scope.results[key] = function(*arguments)
        return found

    return find


def shallow(x: Any) -> Any:
    """`x`, but pinned if it has grown unwieldy, as at the end of a long chain of arithmetic."""
    is_unwieldy = type(x) is Size and (len(x.terms) > MAX_TERMS or depth_of(x) > MAX_DEPTH)
    return int(x) if is_unwieldy else x


def is_late(x: Any) -> bool:
    """Whether a size, or one in a tuple, depends on a late symbol."""
    try:
        return is_symbolic(x) and active_scope.get().value(x) is None
    except Undecided:
        return True


def example(x: Any) -> Any:
    """`x`, or a tuple of sizes, for the ranges' examples: for estimates, and for choices that are all right.

    The example need not meet the guards.
    """
    return active_scope.get().example(x) if is_symbolic(x) else x


def surely_equal(a: Any, b: Any) -> bool:
    """Whether the ranges and the guards so far show two sizes, or tuples of them, to be equal."""
    if a is b:
        return True
    if type(a) is type(b) is int:
        return a == b
    if isinstance(a, SEQUENCES):
        return len(a) == len(b) and all(map(surely_equal, a, b))
    difference = a - b
    return (
        active_scope.get().is_surely_zero(difference) if type(difference) is Size else bool(difference == 0)
    )


def smaller(a: int, b: int) -> int:
    """`min(a, b)`. It leaves a guard, which keeps the formula simple, unless a size is late."""
    return least(a, b) if is_late(a - b) else min(a, b)


def larger(a: int, b: int) -> int:
    """`max(a, b)`, as `smaller`."""
    return -smaller(-a, -b)
