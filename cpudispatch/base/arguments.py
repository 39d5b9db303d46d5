"""Checks that turn the many spellings of a size, shape or padding into plain ints, and the size limits."""

import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, cast

import numpy as np

from ..errors import ArgumentError, ArgumentTypeError
from .symbols import Size

Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]
PerAxis = int | Sequence[int]
PaddingLike = int | str | Sequence[int | Sequence[int]]

# Elements in one operand: 512 GiB of float32. A problem from a larger machine's log can still be
# described, and byte offsets stay far inside 64 bits.
MAX_ELEMENTS = 2**37
# The largest stride, dilation, padding or number of groups.
MAX_STEP = 2**31 - 1


def as_int(value: Any, name: str, low: int, high: int) -> int:
    """Return `value` as a Python int from `low` to `high`, both included. A symbolic size stays one."""
    if type(value) is not int and type(value) is not Size:
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise ArgumentTypeError(f"{name} must be an integer, got {value!r}") from None
    if value < low:
        raise ArgumentError(f"{name} must be at least {low}, got {value}")
    if value > high:
        raise ArgumentError(f"{name} must be at most {high}, got {value}")
    return value


def as_share(value: Any, name: str) -> float:
    """Return `value` as a float from 0 to 1, both included."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ArgumentTypeError(f"{name} must be a number from 0 to 1, got {value!r}")
    if not 0 <= cast(float, value) <= 1:
        raise ArgumentError(f"{name} must be from 0 to 1, got {value}")
    return float(value) + 0.0  # the sum turns -0.0 into 0.0


def as_bool(value: Any, name: str) -> bool:
    """Return a switch as a bool. Text and arrays are refused, since their truth would be an accident."""
    if value is True or value is False:
        return value
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise ArgumentTypeError(f"{name} must be True or False, got {value!r}")


def is_sequence(value: Any) -> bool:
    """Tell whether `value` holds one item per axis, rather than one value for all axes."""
    if isinstance(value, tuple | list):
        return True
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def as_shape(value: Any, name: str) -> Shape:
    """Return `value` as a tuple of sizes, whose product is within the element limit."""
    if not is_sequence(value):
        raise ArgumentTypeError(f"{name} must be a sequence of integers, got {value!r}")
    if len(value) > 64:
        raise ArgumentError(f"{name} must have at most 64 axes, got {len(value)}")
    shape = tuple(value)
    for size in shape:
        if (type(size) is not int and type(size) is not Size) or size < 0:
            shape = tuple(as_int(size, f"each size in {name} {value!r}", 0, MAX_ELEMENTS) for size in shape)
            break
    return check_elements(shape, name)


def check_elements(shape: Shape, name: str) -> Shape:
    """Refuse a shape past the element limit. An empty axis does not excuse the others, as in NumPy."""
    if (math.prod(shape) or math.prod(filter(None, shape))) > MAX_ELEMENTS:
        raise ArgumentError(f"{name} {shape} is too large: the limit is 2**37 = {MAX_ELEMENTS} elements")
    return shape


def per_axis(value: Any, name: str, rank: int, low: int) -> Shape:
    """Return one int per spatial axis, from one int for all or from a sequence."""
    if type(value) is int or not is_sequence(value):
        return (as_int(value, name, low, MAX_STEP),) * rank
    if len(value) != rank:
        raise ArgumentError(f"{name} must be an integer or one per spatial axis ({rank}), got {value!r}")
    return tuple([as_int(item, name, low, MAX_STEP) for item in value])


def as_padding(value: Any, rank: int) -> Padding | None:
    """Return one (before, after) pair per axis, or None for "same", which depends on the other sizes."""
    if isinstance(value, str):
        if value not in ("same", "valid"):
            raise ArgumentError(f"padding must be 'same', 'valid' or made of integers, got {value!r}")
        return None if value == "same" else ((0, 0),) * rank
    if type(value) is int or not is_sequence(value):
        return (_padding_pair(value),) * rank
    if len(value) != rank:
        raise ArgumentError(
            f"padding must have one integer or (before, after) pair per spatial axis ({rank}), got {value!r}"
        )
    return tuple([_padding_pair(item) for item in value])


def _padding_pair(value: Any) -> tuple[int, int]:
    if type(value) is int or not is_sequence(value):
        both = as_int(value, "padding", 0, MAX_STEP)
        return both, both
    if len(value) != 2:
        raise ArgumentError(f"padding of one axis must be an integer or (before, after), got {value!r}")
    return as_int(value[0], "padding", 0, MAX_STEP), as_int(value[1], "padding", 0, MAX_STEP)
