"""The convolutions, correlations and resampling of `scipy.signal`, with its arguments and its results.

Each result is a window of the full convolution of two arrays. This module finds the window, and `sums`
computes it.
"""

from typing import Any

import numpy as np

from ..errors import ArgumentError, ArgumentTypeError
from .along_axes import fftconvolve, oaconvolve
from .arguments import as_numbers, check_choice, window_of
from .resampling import resample_poly, upfirdn
from .sums import Method, Window, convolution

__all__ = [
    "convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve", "resample_poly",
    "upfirdn",
]  # fmt: skip

_METHODS = ("auto", "direct", "fft")
# As `numpy.pad` calls them.
_BOUNDARIES: dict[str, Any] = {
    **dict.fromkeys(("fill", "pad"), "constant"),
    **dict.fromkeys(("wrap", "circular"), "wrap"),
    **dict.fromkeys(("symm", "symmetric"), "symmetric"),
}


def convolve(in1: Any, in2: Any, mode: str = "full", method: Method = "auto") -> np.ndarray:
    """Convolve two arrays that have the same number of axes.

    `mode` is "full", "same" for the size of `in1`, or "valid" for the outputs that need no padding.
    `method="direct"` adds up the plain products, and "fft" demands the FFT. Integers are exact either way.

    >>> convolve([1, 2, 3], [1, 10])
    array([ 1, 12, 23, 30])
    """
    x, w = _operands(in1, in2)
    return _of_any_rank(x, w, mode, method)


def correlate(in1: Any, in2: Any, mode: str = "full", method: Method = "auto") -> np.ndarray:
    """Cross-correlate two arrays: `convolve`, with `in2` reversed and conjugated.

    >>> correlate([1, 2, 3], [1, 10], "valid")
    array([21, 32])
    """
    x, w = _operands(in1, in2)
    return _of_any_rank(x, _mirrored(w), mode, method)


def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> np.ndarray:
    """Convolve two matrices. Past its edges `in1` is `fillvalue`, repeats ("wrap") or mirrors ("symm").

    >>> convolve2d([[1, 2, 3]], [[1, 1, 1]], "same", "wrap")
    array([[6, 6, 6]])
    """
    x, w = _operands(in1, in2, rank=2)
    return _with_boundary(x, w, window_of(x.shape, w.shape, mode), mode, boundary, fillvalue)


def correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> np.ndarray:
    """Cross-correlate two matrices, with `convolve2d`'s options.

    As in SciPy, it differs from `correlate` in two cases. "same" starts one element later on an axis where
    `in2`'s size is even, and "valid" conjugates `in1` instead if that is the smaller.

    >>> correlate2d([[1, 2, 3]], [[1, 10]], "same", fillvalue=5)
    array([[21, 32, 53]])
    """
    x, w = _operands(in1, in2, rank=2)
    y = _with_boundary(
        x, _mirrored(w), window_of(x.shape, w.shape, mode, is_late=True), mode, boundary, fillvalue
    )
    return y.conj() if mode == "valid" and x.size < w.size else y


def _operands(in1: Any, in2: Any, rank: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Both in the result's type."""
    x, w = as_numbers(in1, "in1"), as_numbers(in2, "in2")
    if x.ndim != w.ndim or rank not in (None, x.ndim):
        wanted = "the same number of" if rank is None else rank
        raise ArgumentError(f"in1 and in2 must have {wanted} axes, got shapes {x.shape} and {w.shape}")
    try:
        dtype = np.result_type(x.dtype, w.dtype)
    except TypeError:
        raise ArgumentTypeError(f"in1 and in2 have no common type: {x.dtype} and {w.dtype}") from None
    return x.astype(dtype, copy=False), w.astype(dtype, copy=False)


def _mirrored(w: np.ndarray) -> np.ndarray:
    reversed_ = w[(slice(None, None, -1),) * w.ndim]
    return np.conjugate(reversed_) if w.dtype.kind in "cO" else reversed_


def _of_any_rank(x: np.ndarray, w: np.ndarray, mode: str, method: Method) -> np.ndarray:
    window = window_of(x.shape, w.shape, mode)
    check_choice("method", method, _METHODS)
    if not (x.size and w.size):
        raise ArgumentError(f"in1 and in2 must not be empty, got shapes {x.shape} and {w.shape}")
    return convolution(x, w, window, method) if x.ndim else x * w


def _with_boundary(
    x: np.ndarray, w: np.ndarray, window: Window, mode: str, boundary: str, fillvalue: Any
) -> np.ndarray:
    check_choice("boundary", boundary, _BOUNDARIES)
    kind = _BOUNDARIES[boundary]
    options = {"constant_values": _fill(fillvalue, x.dtype)} if kind == "constant" else {}
    is_zero = kind == "constant" and options["constant_values"] == 0
    if is_zero and w.dtype.kind in "fcV":  # the fill is an input, whose product with an infinity is NaN
        is_zero = np.isfinite(w).all()
    if w.size and mode != "valid" and not is_zero and (x.size or kind == "constant"):
        axes = list(zip(window, x.shape, w.shape, strict=True))
        x = np.pad(x, [(k - 1 - start, start + size - n) for (start, size), n, k in axes], kind, **options)
        window = [(k - 1, size) for (_, size), _, k in axes]
    shape = [size for _, size in window]
    is_empty = not (x.size and w.size and all(shape))
    return np.zeros(shape, x.dtype) if is_empty else convolution(x, w, window, "as direct")


def _fill(fillvalue: Any, dtype: np.dtype) -> np.ndarray:
    value = as_numbers(fillvalue, "fillvalue")
    if value.size != 1:
        raise ArgumentError(f"fillvalue must be one number, got shape {value.shape}")
    try:
        return np.array(value.item(), dtype)
    except (OverflowError, TypeError, ValueError):
        raise ArgumentError(f"fillvalue {fillvalue!r} does not fit the result's type {dtype}") from None
