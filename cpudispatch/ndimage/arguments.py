"""Checking the arguments of `scipy.ndimage`."""

import math
import operator
import warnings
from typing import Any

import numpy as np

from ..base import arrays
from ..base.dtypes import as_dtype
from ..errors import ArgumentError
from ..problem.borders import MODES

_MODES = {name: name for name in MODES} | {"grid-mirror": "reflect"}
_MODES |= {"grid-wrap": "wrap", "grid-constant": "constant"}


class FilterError(ArgumentError, RuntimeError):
    """SciPy raises a ValueError for some bad arguments, and a RuntimeError for others."""


def checked_mode(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in _MODES:
        raise FilterError(f"boundary mode not supported: it must be one of {', '.join(_MODES)}; got {mode!r}")
    return _MODES[mode]


def whole(value: Any, name: str, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise FilterError(f"{name} must be an integer, got {value!r}") from None
    if least is not None and number < least:
        raise FilterError(f"{name} must be at least {least}, got {value!r}")
    return number


def real(value: Any, name: str) -> float:
    try:
        math.isnan(value)  # `float` would parse a str
    except (TypeError, ValueError, OverflowError):
        raise FilterError(f"{name} must be a real number, got {value!r}") from None
    return float(value)


def checked_axes(axes: Any, rank: int) -> list[int]:
    given = range(rank) if axes is None else axes if np.iterable(axes) else [axes]
    found = [whole(axis, "an axis") for axis in given]
    if any(not -rank <= axis < rank for axis in found) or len({axis % rank for axis in found}) < len(found):
        raise FilterError(f"axes must be unique, and within an array of {rank} axes; got {axes!r}")
    return [axis % rank for axis in found]


def for_each(value: Any, count: int, name: str) -> list[Any]:
    values = [value] * count if isinstance(value, str) or not np.iterable(value) else list(value)
    if len(values) != count:
        raise FilterError(f"{name} must be one value, or one for each of {count} axes; got {value!r}")
    return values


def reach_before(taps: int, origin: Any, *, is_flipped: bool = False) -> int:
    """How many of a window's elements lie ahead of its output."""
    before = taps // 2 + whole(origin, "origin")
    if not 0 <= before < taps:
        raise FilterError(f"invalid origin: for {taps} taps it is from {-(taps // 2)} to {(taps - 1) // 2}")
    return taps - 1 - before if is_flipped else before


def checked_output(output: Any, x: np.ndarray, is_complex: bool) -> tuple[np.ndarray | None, np.dtype]:
    """The array to write, if there is one, and the result's type."""
    if output is None:
        dtype = x.dtype.newbyteorder("=")
        return None, np.promote_types(dtype, np.complex64) if is_complex else dtype
    if isinstance(output, type | np.dtype | str):
        dtype = as_dtype(output, "output")
        if is_complex and dtype.kind != "c":
            if isinstance(output, str):
                raise FilterError(f"output must have complex dtype, got {dtype}")
            warnings.warn("promoting specified output dtype to complex", stacklevel=4)
            dtype = np.promote_types(dtype, np.complex64)
        return None, dtype
    array = arrays.as_array(output, "output", is_written=True)
    if array.shape != x.shape or not array.flags.writeable or isinstance(output, list | tuple):
        raise FilterError(f"output must be a type, or a writable array of shape {x.shape}; got {array.shape}")
    if is_complex and array.dtype.kind != "c":
        raise FilterError(f"output must have complex dtype, got {array.dtype}")
    return array, as_dtype(array.dtype, "the type of output")
