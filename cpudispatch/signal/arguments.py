"""Checking the arguments that the functions of `signal` share."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np

from ..base import arrays
from ..base.dtypes import as_dtype
from ..errors import ArgumentError, ArgumentTypeError
from .sums import Window

MODES = ("full", "same", "valid")


def as_numbers(value: Any, name: str) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype.kind in "fiucb":
        return value
    try:
        array = arrays.as_array(value, name)
        as_dtype(array.dtype, f"the type of {name}")
    except ArgumentTypeError:
        # Python's long integers and fractions are numbers too.
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            raise
        array = np.asarray(value)
        if array.dtype.kind != "O" or not all(isinstance(item, Number) for item in array.flat):
            raise
    return array


def check_choice(name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def window_of(x: Sequence[int], w: Sequence[int], mode: str, *, is_late: bool = False) -> Window:
    check_choice("mode", mode, MODES)
    sizes = list(zip(x, w, strict=True))
    if mode == "full":
        return [(0, max(n + k - 1, 0)) for n, k in sizes]
    if mode == "same":
        return [((k - 1 + is_late) // 2, n) for n, k in sizes]
    if any(n < k for n, k in sizes) and any(n > k for n, k in sizes):
        raise ArgumentError(
            f"in mode 'valid' one input must be at least as large as the other on every axis, "
            f"got shapes {tuple(x)} and {tuple(w)}"
        )
    return [(min(n, k) - 1, abs(n - k) + 1) for n, k in sizes]
