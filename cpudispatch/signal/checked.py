"""Correlating matrices of floats as accurately as the plain sum does, by FFT where the filter is large.

The FFT runs in float64, and its error is small beside the largest outputs. The parts of the result in which
that is not small enough for some output are done again by the plain sum.
"""

import numpy as np

from ..functional.convolution import conv

Padding = list[tuple[int, int]]

_MIN_TAPS = 1024  # with fewer, the plain sum is as quick as an FFT in float64 and its check
_EXACT = 2.0**40  # sums of whole numbers below this come out less than a half off
_PART = 32  # lines of outputs that are done again together, and the narrowest gap worth leaving out


def as_direct(x: np.ndarray, w: np.ndarray, padding: Padding) -> np.ndarray:
    """`w` is finite, and has the type of `x`."""
    if w.size < _MIN_TAPS or x.size < 2 * w.size:
        return _correlate(x, w, padding, strict=True)
    with np.errstate(all="ignore"):
        y, is_doubtful = _by_fft(x.astype(np.float64, copy=False), w.astype(np.float64), padding, x.itemsize)
        y = y.astype(x.dtype, copy=False)
    if is_doubtful.any():
        _redo(np.pad(x, padding), w, y, is_doubtful)
    return y


def _correlate(x: np.ndarray, w: np.ndarray, padding: Padding | int, *, strict: bool = False) -> np.ndarray:
    return conv(x[None, None], w[None, None], padding=padding, strict=strict, precision="highest")[0, 0]


def _by_fft(x: np.ndarray, w: np.ndarray, padding: Padding, itemsize: int) -> tuple[np.ndarray, np.ndarray]:
    """The result, and where it is in doubt for a type of `itemsize` bytes."""
    y, low, high = _correlate(x, w, padding), np.fmin.reduce(x, None), np.fmax.reduce(x, None)
    largest = max(-low, high)
    if (w == np.rint(w)).all():
        is_fraction = np.abs(x - np.rint(x)) > 0
        if largest * np.abs(w).sum() < _EXACT and not is_fraction.any():
            return np.rint(y) + 0.0, np.array(False)  # the addition takes the sign off a zero
        if itemsize == 8 and x[~is_fraction].any():  # the plain sums of some windows may be exact
            return y, np.ones(y.shape, bool)
    # The FFT is off by about one ε of `scale`, and the plain sum by a few ε of its absolute terms.
    sizes = np.abs(y)
    scale = max(np.fmax.reduce(sizes, None), largest * np.hypot.reduce(w, None))
    if itemsize < 8:  # the error must vanish in rounding to that type
        return y, sizes < scale * 2.0**-25
    has_signs = low < 0 < high or w.min() < 0 < w.max()
    return y, (_correlate(np.abs(x), np.abs(w), padding) if has_signs else sizes) < scale / 4


def _redo(padded: np.ndarray, w: np.ndarray, y: np.ndarray, is_doubtful: np.ndarray) -> None:
    for top in range(0, len(y), _PART):
        band = is_doubtful[top : top + _PART]
        columns = np.flatnonzero(band.any(0))
        for run in np.split(columns, np.flatnonzero(np.diff(columns) > _PART) + 1) if columns.size else ():
            rows = top + np.flatnonzero(band[:, run].any(1))
            (first, last), (left, right) = rows[[0, -1]], run[[0, -1]]
            inputs = padded[first : last + w.shape[0], left : right + w.shape[1]]
            y[first : last + 1, left : right + 1] = (
                _correlate(inputs, w, 0, strict=True) if inputs.any() else 0
            )
