"""Correlating matrices of floats as accurately as the plain sum does, by FFT where the filter is large.

The FFT runs in float64, and for float64 data in two parts, which gives some 15 more bits. So its error
vanishes when most outputs are rounded. The others are *in doubt*, and are done again by the plain sum.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..dispatch.selection import demand_impl
from ..functional.calls import remember
from ..functional.convolution import conv
from ..kernels.conv.fft import overlap_save
from ..kernels.conv.fft.outliers import Windows, with_infinities
from ..problem import ConvNode

Padding = list[tuple[int, int]]
Checked = tuple[np.ndarray, np.ndarray]  # a result, and where it is in doubt

_FFT_PRODUCTS = 600  # that the plain sum does in the time of an FFT and its check, for each input
_EXACT_BITS = 44  # sums of whole numbers below this power of two come out far less than a half off
_SAFE = 2.0**200  # products of numbers within this factor of 1 neither overflow nor underflow in a transform
# An FFT's *scale* is its largest output, or its largest input times the filter's norm if that is more. It is
# off by up to 8 ε of that, and a quarter of an ε of the result vanishes in rounding.
_MARGIN = 32
_TILE = 32  # the side of the squares of outputs that are done again together
_KERNEL_GAIN = 16  # how much faster a kernel sums a tile than NumPy does single windows
_GATHERED = 1 << 16  # inputs that are copied at a time for single windows


def as_direct(x: np.ndarray, w: np.ndarray, padding: Padding) -> np.ndarray:
    """`w` is finite, and has the type of `x`."""
    padded = [size + sum(pair) for size, pair in zip(x.shape, padding, strict=True)]
    shape = [size - taps + 1 for size, taps in zip(padded, w.shape, strict=True)]
    if math.prod(shape) * w.size < _FFT_PRODUCTS * math.prod(padded):
        return _plain(x, w, padding)
    with np.errstate(all="ignore"):
        wide_x, wide_w = x.astype(np.float64, copy=False), w.astype(np.float64)
        if not math.isfinite(peak := _peak(wide_x)):
            sums = as_direct(np.where(np.isfinite(wide_x), x, x.dtype.type(0)), w, padding)
            return with_infinities(sums, wide_x, wide_w, partial(_fft, padding=padding)).astype(x.dtype)
        if not (peak and w.any()):
            return np.zeros(shape, x.dtype)
        if not all(1 / _SAFE < size < _SAFE for size in (peak, _peak(wide_w))):
            return _plain(x, w, padding)
        given = wide_x, wide_w, padding, peak
        y, is_doubtful = _exactly(*given) or (_in_two_parts if x.itemsize == 8 else _widened)(*given)
        if is_doubtful.any():
            _redo(np.pad(x, padding), w, y, is_doubtful)
        return y.astype(x.dtype, copy=False)


def _plain(x: np.ndarray, w: np.ndarray, padding: Padding | int) -> np.ndarray:
    return conv(x[None, None], w[None, None], padding=padding, strict=True)[0, 0]


@remember
def _plan(inputs: Any, filters: Any, dtype: np.dtype, *padding: Any) -> tuple[ConvNode, tuple[int, ...]]:
    node = ConvNode((1, *inputs), filters, padding=padding, dtype=dtype)
    plan: Any = demand_impl(node, "fft_any").plan
    return node, plan.sizes(node)


def _fft(x: np.ndarray, w: np.ndarray, padding: Padding) -> np.ndarray:
    """Of two matrices, or of `(inputs, *sizes)` and `(outputs, inputs, *taps)`. All must be finite."""
    if x.ndim == 2:
        return _fft(x[None], w[None, None], padding)[0]
    node, sizes = _plan((x.shape, w.shape, x.dtype, *padding), ())
    y = np.empty(node.output_shape, x.dtype)
    overlap_save.convolve(node, overlap_save.Filters.of(node, sizes, w), y, x[None], is_screened=False)
    return y[0]


def _peak(array: np.ndarray) -> float:
    return float(max(array.max(), -array.min()))


def _power_above(number: float) -> float:
    return 2.0 ** math.frexp(number)[1]


def _norm(w: np.ndarray) -> float:
    return math.sqrt(np.square(w).sum())


def _unit_of(w: np.ndarray) -> float:
    """The largest power of two that divides all weights; 0 if it is too small for exact sums."""
    least = _power_above(np.abs(w).sum()) * 2.0**-_EXACT_BITS
    counts = (w / least).astype(np.int64)
    bits = int(np.bitwise_or.reduce(counts, None))
    return least * (bits & -bits) if (counts * least == w).all() else 0


def _exactly(x: np.ndarray, w: np.ndarray, padding: Padding, peak: float) -> Checked | None:
    """For whole numbers, or such times a power of two, whose sums have few enough bits."""
    if not (w_unit := _unit_of(w)):
        return None
    x_unit = _power_above(peak * np.abs(w).sum() / w_unit) * 2.0**-_EXACT_BITS
    if not np.array_equal((counts := np.rint(x / x_unit)) * x_unit, x):
        return None
    y = _fft(counts, w / w_unit, padding)
    np.rint(y, out=y)
    y *= x_unit * w_unit
    return np.add(y, 0.0, out=y), np.array(False)  # the addition takes the sign off a zero


def _widened(x: np.ndarray, w: np.ndarray, padding: Padding, peak: float) -> Checked:
    """For a result in float32 or less, which has 29 bits fewer."""
    y = _fft(x, w, padding)
    return y, np.abs(y) < _MARGIN * 2.0**-29 * max(_peak(y), peak * _norm(w))


def _in_two_parts(x: np.ndarray, w: np.ndarray, padding: Padding, peak: float) -> Checked:
    """The leading bits of both are whole numbers, whose sums are exact. Only the small rest is rounded."""
    w_peak = _peak(w)
    units = _power_above(math.sqrt(2.0**_EXACT_BITS * w_peak / np.abs(w).sum())) / 2  # in either peak
    x_unit, w_unit = _power_above(peak) / units, _power_above(w_peak) / units
    parts, w = np.empty((2, *x.shape)), w / w_unit
    np.rint(np.divide(x, x_unit, out=parts[1]), out=parts[0])
    parts[1] -= parts[0]
    leading = np.rint(w)
    y, rest = _fft(parts, np.array([[leading, 0 * w], [w - leading, w]]), padding)
    scale = max(_peak(rest), units * _norm(w - leading) + _norm(w) / 2)
    np.rint(y, out=y)
    y += rest
    is_doubtful = np.abs(y, out=rest) < _MARGIN * scale
    return y * (x_unit * w_unit), is_doubtful


def _redo(padded: np.ndarray, w: np.ndarray, y: np.ndarray, is_doubtful: np.ndarray) -> None:
    """By the plain sum: whole tiles where many outputs are in doubt, and the others one by one."""
    if np.count_nonzero(is_doubtful) * w.size > padded.size:  # enough to look for windows of zeros
        is_reached = Windows(y.shape, w.shape, (1, 1)).holding((padded != 0)[None, None, None])[0, 0, 0]
        np.copyto(y, 0, where=~is_reached)
        is_doubtful = is_doubtful & is_reached
    rows, columns = np.divmod(np.flatnonzero(is_doubtful), y.shape[1])
    across = y.shape[1] // _TILE + 2  # so that no two rows of tiles touch
    tiles = rows // _TILE * across + columns // _TILE
    is_full = np.bincount(tiles) * _KERNEL_GAIN >= _TILE**2
    ends = np.flatnonzero(np.diff(is_full, prepend=False, append=False))
    for first, last in ends.reshape(-1, 2).tolist():
        top, left, right = first // across * _TILE, first % across * _TILE, last % across * _TILE
        inputs = padded[top : top + _TILE + len(w) - 1, left : right + w.shape[1] - 1]
        y[top : top + _TILE, left:right] = _plain(inputs, w, 0)

    rows, columns = rows[~is_full[tiles]], columns[~is_full[tiles]]
    windows, taps = sliding_window_view(padded, w.shape), w.astype(np.float64).ravel()
    for start in range(0, len(rows), count := max(_GATHERED // w.size, 1)):
        places = rows[start : start + count], columns[start : start + count]
        y[places] = np.einsum(
            "ij,j", windows[places].reshape(-1, w.size).astype(np.float64, copy=False), taps
        )
