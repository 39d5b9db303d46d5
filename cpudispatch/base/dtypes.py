"""Element types: reading them from arguments, and the types that products are summed and returned in."""

from functools import lru_cache
from typing import Any

import numpy as np

from ..errors import ArgumentTypeError, UnsupportedError
from .locking import LOCK

_FLOAT16 = np.dtype(np.float16)
_FLOAT32 = np.dtype(np.float32)
_INT32 = np.dtype(np.int32)


def as_dtype(value: Any, name: str = "dtype") -> np.dtype:
    """Return `value` as a numeric type in native byte order. `name` is the argument's, for errors."""
    if value is _FLOAT32:
        return _FLOAT32
    if isinstance(value, str) and value in ("float32", "bfloat16"):
        return _FLOAT32 if value == "float32" else _bfloat16()
    try:
        # NumPy reads None as float64, which nobody who passes it means.
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or not (dtype.kind in "fiubc" or is_bfloat16(dtype)):
        raise ArgumentTypeError(f"{name} must be a numeric type such as 'float32', got {value!r}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _bfloat16() -> np.dtype:
    try:
        with LOCK:
            import ml_dtypes
    except ImportError:
        raise UnsupportedError("bfloat16 needs ml_dtypes: pip install 'cpudispatch[bfloat16]'") from None
    return np.dtype(ml_dtypes.bfloat16)


def is_bfloat16(dtype: np.dtype) -> bool:
    """Tell whether this is ml_dtypes' bfloat16, without importing that package."""
    return dtype.type.__name__ == "bfloat16"


@lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype) -> str:
    """`dtype.name`, which NumPy takes microseconds to work out each time."""
    return dtype.name


@lru_cache(maxsize=256)
def is_half(dtype: np.dtype) -> bool:
    """Tell whether this is float16 or bfloat16."""
    return dtype == _FLOAT16 or is_bfloat16(dtype)


def is_8bit(dtype: np.dtype) -> bool:
    """Tell whether this is int8 or uint8."""
    return dtype.kind in "iu" and dtype.itemsize == 1


@lru_cache(maxsize=256)
def result_dtype(a: np.dtype, b: np.dtype) -> np.dtype:
    """The type of a sum of products: NumPy's promotion, except that two 8-bit integers give int32."""
    if is_8bit(a) and is_8bit(b):
        return _INT32
    if is_bfloat16(a) == is_bfloat16(b):
        return np.promote_types(a, b)
    # NumPy has no rules for bfloat16. Like float16 it holds every 8-bit integer, and nothing wider.
    brain, other = (a, b) if is_bfloat16(a) else (b, a)
    return brain if other.itemsize == 1 else np.promote_types(_FLOAT32, other)


def sum_dtype(a: np.dtype, b: np.dtype) -> np.dtype:
    """The type that products are added up in: the result's, but float32 for the 16-bit floats."""
    result = result_dtype(a, b)
    return _FLOAT32 if is_half(result) else result


def storage_type(itemsize: int) -> np.dtype:
    """A type in which elements of this size are moved unchanged. AVX shuffles floats, and no integers."""
    return np.dtype(f"{'u' if itemsize < 4 else 'f' if itemsize < 16 else 'c'}{itemsize}")
