"""Users' arrays as the dense, native ndarrays that kernels need, checked before any native code runs."""

from typing import Any

import numpy as np

from ..errors import ArgumentError, ArgumentTypeError
from . import dlpack
from .capacity import contiguous
from .dtypes import as_dtype


def as_array(value: Any, name: str, *, is_written: bool = False) -> np.ndarray:
    """`value` as a numeric ndarray, without a copy where it can be had. `name` is the argument's."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        value = dlpack.view_of(value, name, is_written=is_written)
    try:
        array = np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is not an array: {error}") from None
    refuse_masked(value, name)
    as_dtype(array.dtype, f"the type of {name}")
    return array


def refuse_masked(value: Any, name: str) -> None:
    """NumPy would drop the mask of a masked array, also in a list, and hand over the values under it."""
    if isinstance(value, list | tuple):
        if any(issubclass(kind, list | tuple | np.ndarray) for kind in set(map(type, value))):
            for item in value:
                refuse_masked(item, name)
    elif isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise ArgumentError(
            f"{name} is a masked array, whose mask would be lost: "
            "pass its .filled(0) or .filled(np.nan), or its .data for the values under the mask"
        )


def dense(value: Any, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`value` in C order, of exactly this shape and type. Types that lose nothing are converted."""
    array = as_array(value, name)
    if array.shape != shape:
        raise ArgumentError(f"{name} must have shape {shape}, got {array.shape}")
    if array.dtype != dtype:
        as_dtype(array.dtype, f"the type of {name}")
        # A list has no type of its own, and NumPy would call it float64 or int64.
        if not np.can_cast(array.dtype, dtype, "same_kind" if isinstance(value, list | tuple) else "safe"):
            raise ArgumentTypeError(f"{name} must have type {dtype}, got {array.dtype}")
    return contiguous(array, dtype, name)


def converted(value: Any, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `dense`, for a bias or a residual: these take the result's type, even if that rounds them."""
    array = as_array(value, name)
    if array.dtype != dtype and array.shape == shape:
        given = as_dtype(array.dtype, f"the type of {name}")
        loses_imaginary = given.kind == "c" and dtype.kind != "c"
        rounded = None if loses_imaginary else contiguous(array, dtype, name)
        if rounded is None or (dtype.kind in "iub" and not np.array_equal(array, rounded)):
            raise ArgumentTypeError(f"{name} must fit the type {dtype}, got {array.dtype}")
        array = rounded
    return dense(array, name, shape, dtype)


def checked_out(out: Any, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An argument that is written, such as `out`, as a writable ndarray of this shape and type."""
    if not (hasattr(out, "__array__") or hasattr(out, "__dlpack__")) or np.isscalar(out):
        raise ArgumentTypeError(f"{name} must be an array, got {type(out).__name__}")
    array = as_array(out, name, is_written=True)
    if array.shape != shape:
        raise ArgumentError(f"{name} must have shape {shape}, got {array.shape}")
    if array.dtype != dtype and as_dtype(array.dtype, f"the type of {name}") != dtype:
        raise ArgumentTypeError(f"{name} must have type {dtype}, got {array.dtype}")
    if not array.flags.writeable:
        raise ArgumentError(f"{name} must be writable, got a read-only array")
    if not array.flags.c_contiguous and any(
        n > 1 and not step for n, step in zip(shape, array.strides, strict=True)
    ):
        raise ArgumentError(f"{name} must have memory for each element, got a broadcast view")
    # No protocol is sure to say whether it copied, but two copies cannot lie in one place.
    if (
        array is not out
        and array.size
        and not np.may_share_memory(array, as_array(out, name, is_written=True))
    ):
        raise ArgumentTypeError(
            f"{name} cannot be written: a {type(out).__name__} hands out only copies of itself"
        )
    return array
