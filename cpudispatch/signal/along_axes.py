"""`fftconvolve` and `oaconvolve`: convolution along some axes, by whichever algorithm is ranked first."""

import math
from typing import Any

import numpy as np

from ..base.arguments import as_int
from ..errors import ArgumentError, ArgumentTypeError
from ..functional.convolution import conv
from .arguments import as_numbers, window_of
from .sums import Window, convolution

_MOST_IN_TURN = 8  # pairs of arrays that are convolved one by one; more become the groups of one layer


def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> np.ndarray:
    """Convolve two arrays along `axes`, by default all, and broadcast the others. Integers give floats.

    >>> fftconvolve([[1, 2, 3], [0, 1, 0]], [[1, 10]], axes=1)
    array([[ 1., 12., 23., 30.],
           [ 0.,  1., 10.,  0.]])
    """
    x, w = as_numbers(in1, "in1"), as_numbers(in2, "in2")
    if x.ndim != w.ndim:
        raise ArgumentError(
            f"in1 and in2 must have the same number of axes, got shapes {x.shape} and {w.shape}"
        )
    if not x.ndim:
        return x * w
    if not (x.size and w.size):
        return np.array([])
    if "O" in (x.dtype.kind, w.dtype.kind):
        raise ArgumentTypeError(
            "in1 and in2 must have types of NumPy's; `convolve` takes Python's own numbers"
        )
    long = [axis for axis in range(x.ndim) if min(x.shape[axis], w.shape[axis]) > 1]
    summed = sorted(set(long) & _checked_axes(axes, x.ndim))
    paired = [axis for axis in long if axis not in summed]
    if any(x.shape[axis] != w.shape[axis] for axis in paired):
        raise ArgumentError(f"the shapes {x.shape} and {w.shape} do not broadcast along the other axes")

    # Where one has a single element, broadcasting is the full convolution.
    window = window_of(x.shape, w.shape, "full" if mode == "valid" else mode)
    sizes, taps = ([a.shape[axis] for axis in summed] for a in (x, w))
    for axis, own in zip(summed, window_of(sizes, taps, mode), strict=True):
        window[axis] = own
    types = (np.float64 if a.dtype.kind in "biu" else np.promote_types(a.dtype, np.float32) for a in (x, w))
    dtype = np.result_type(*types) if summed else np.result_type(x, w)
    x, w = x.astype(dtype, copy=False), w.astype(dtype, copy=False)
    if not paired:
        return convolution(x, w, window, "auto")
    x, w = (np.moveaxis(a, paired, range(len(paired))) for a in (x, w))
    pairs, window = x.shape[: len(paired)], [own for axis, own in enumerate(window) if axis not in paired]
    x, w = (a.reshape(-1, *a.shape[len(paired) :]) for a in (x, w))
    y = _of_pairs(x, w, window)
    return np.moveaxis(y.reshape(*pairs, *y.shape[1:]), range(len(paired)), paired)


def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> np.ndarray:
    """The same as `fftconvolve`, which already works in blocks where one array is much the longer.

    >>> oaconvolve([1, 2, 3], [1, 10], "valid")
    array([12., 23.])
    """
    return fftconvolve(in1, in2, mode, axes)


def _checked_axes(axes: Any, rank: int) -> set[int]:
    if axes is None:
        return set(range(rank))
    given = [
        as_int(axis, "an axis", -rank, rank - 1) % rank for axis in (axes if np.iterable(axes) else [axes])
    ]
    if not given or len(set(given)) < len(given):
        raise ArgumentError(f"axes must not be empty, and all must be unique; got {axes!r}")
    return set(given)


def _of_pairs(x: np.ndarray, w: np.ndarray, window: Window) -> np.ndarray:
    """`x[i]` convolved with `w[i]`."""
    x, w = (w, x) if w.size > x.size else (x, w)
    is_layer = 0 < len(window) <= 3 and x.dtype.char in "fd" and math.isfinite(w.sum())
    if not window:
        return x * w
    if len(x) <= _MOST_IN_TURN or not is_layer:
        return np.stack([convolution(a, b, window, "auto") for a, b in zip(x, w, strict=True)])
    filters = np.flip(w, tuple(range(1, w.ndim)))[:, None]
    padding = [(taps - 1, taps - 1) for taps in w.shape[1:]]
    # Winograd's algorithm, which small filters would get, rounds more than an FFT.
    y = conv(
        x[None], filters, padding=padding, groups=len(x), strict=max(w.shape[1:]) < 8, precision="highest"
    )
    kept: Any = 0, slice(None), *(slice(start, start + size) for start, size in window)
    return np.ascontiguousarray(y[kept])
