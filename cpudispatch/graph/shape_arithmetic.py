"""Arithmetic on the small tensors that hold shapes, whose elements stay formulas."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base.symbols import Undecided, larger, lower, smaller, upper
from ..planning.signature import MAX_SIZE_LIST
from .tensors import Tensor


def truncated_quotient(a: int, b: int) -> int:
    """As C divides."""
    if b == 0:
        raise ValueError("a size is divided by zero")
    if b < 0:
        a, b = -a, -b
    return a // b if a >= 0 else -(-a // b)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda x: larger(x, -x),
    "max": larger,
    "min": smaller,
    "clip": lambda x, low, high: smaller(larger(x, low), high),
    "less": lambda a, b: int(a < b),
    "less_equal": lambda a, b: int(a <= b),
    "equal": lambda a, b: int(a == b),
    "where": lambda condition, a, b: a if condition else b,
    **dict.fromkeys(("cast", "floor", "ceil", "round"), lambda x: x),
}

Fraction = tuple[np.ndarray, np.ndarray]
"""Numerators and denominators."""


def elements(tensor: Tensor) -> np.ndarray | None:
    """The ints and sizes that a small tensor is known to hold, as an array of objects."""
    if tensor.formulas is not None:
        return tensor.formulas
    if tensor.constant is None or tensor.size > MAX_SIZE_LIST or tensor.dtype.kind not in "biuf":
        return None
    numbers = tensor.array().ravel().tolist()
    return objects(list(map(int, numbers)), tensor.shape) if all(n % 1 == 0 for n in numbers) else None


def all_elements(tensors: Sequence[Tensor]) -> list[np.ndarray] | None:
    """The elements of each, if all are known and some are formulas."""
    if all(tensor.formulas is None for tensor in tensors):
        return None
    found: list[Any] = [elements(tensor) for tensor in tensors]
    return None if any(item is None for item in found) else found


def objects(values: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(values, object, len(values)).reshape(shape)


def mapped(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    together = np.broadcast(*arrays)
    return objects([function(*items) for items in together], together.shape)


def folded(function: str, operands: Sequence[Tensor], dtype: np.dtype) -> np.ndarray | None:
    """The elements of an elementwise function's result; None if only the call can tell."""
    known = all_elements(operands) if function in _FUNCTIONS else None
    if known is None or np.broadcast(*known).size > MAX_SIZE_LIST:
        return None
    try:
        result = mapped(_FUNCTIONS[function], *known)
        if dtype.kind == "b":
            return mapped(lambda x: int(x != 0), result)
        return result if is_exact(result, dtype) else None
    except Undecided:
        return None


def is_exact(values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether the type holds these integers as they are."""
    if dtype == np.int64:
        return all(lower(x) >= -(2**63) and upper(x) < 2**63 for x in values.flat)
    if dtype.name not in ("int32", "float32", "float64"):
        return False
    limit = 2**31 - 1 if dtype.kind == "i" else 2 ** (np.finfo(dtype).nmant + 1)
    return all(-limit <= x <= limit for x in values.flat)


def as_fraction(function: str, operands: Sequence[Tensor]) -> Fraction | None:
    """A float such as `height / 32` or `height * 0.75`, if rounding it to an integer gives what is exact."""
    if function not in ("div", "mul") or all(operand.formulas is None for operand in operands):
        return None
    a, b = operands if operands[0].formulas is not None or function == "div" else operands[::-1]
    top, bottom = elements(a), elements(b)
    if function == "mul":
        if top is None or b.constant is None or b.size > MAX_SIZE_LIST or not np.isfinite(b.array()).all():
            return None
        ratios = b.array().astype(object)
        top = mapped(lambda x, factor: x * factor.as_integer_ratio()[0], top, ratios)
        bottom = mapped(lambda factor: factor.as_integer_ratio()[1], ratios)
    if top is None or bottom is None or a.dtype.kind != "f":
        return None
    try:
        is_fit = is_exact(top, a.dtype) and all(x > 0 for x in bottom.flat) and all(x >= 0 for x in top.flat)
    except Undecided:
        return None
    return (top, bottom) if is_fit else None


def rounded(function: str, fraction: Fraction, dtype: np.dtype) -> np.ndarray | None:
    """The elements of a function that makes a fraction whole; None for any other."""
    if function == "ceil":
        return mapped(lambda a, b: -(-a // b), *fraction)
    if function == "floor" or (function == "cast" and dtype == np.int64):
        return mapped(operator.floordiv, *fraction)
    return None
