"""A window of the full convolution of two arrays, for every type of number, in terms of `conv`."""

# NumPy's stubs know no starred index.
# mypy: disable-error-code="index, arg-type"

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np

from ..base.capacity import contiguous
from ..base.dtypes import sum_dtype
from ..functional.convolution import conv
from ..kernels.conv.fft.outliers import with_infinities
from .checked import as_direct

Method = Literal["auto", "direct", "fft"]
Way = Method | Literal["as direct"]  # by any means that is as accurate
Window = list[tuple[int, int]]  # for each axis, the first output and their number
Padding = list[tuple[int, int]]

_FEW_PRODUCTS = 100_000  # `numpy.convolve` has done as many before `conv` has begun
# Sums below this power of two leave float64 enough spare bits that any algorithm's error is less than a half.
_EXACT_BITS = 40
_OPTIONS: dict[str, dict[str, Any]] = {"auto": {}, "direct": {"strict": True}, "fft": {"impl": "fft_any"}}
_MOST_WINOGRAD_TAPS = 7  # along an axis


def convolution(x: np.ndarray, w: np.ndarray, window: Window, method: Way) -> np.ndarray:
    """The arrays have one type and the same number of axes, and none of the three is empty."""
    if x.ndim == 1 and x.size * w.size <= _FEW_PRODUCTS and method != "fft":
        ((start, size),) = window
        return np.convolve(x, w)[start : start + size]
    if w.size > x.size:
        x, w = w, x
    if x.dtype.kind in "fcV" and not np.isfinite(w).all():
        return _without_padding(x, w, window, method)
    if method == "auto" and x.dtype.kind not in "biu" and _is_short(x, w, window):
        method = "direct"
    crop, padding = [], []
    for (start, size), taps, extent in zip(window, w.shape, x.shape, strict=True):
        first = start - taps + 1
        crop.append(slice(max(first, 0), start + size))
        padding.append((max(-first, 0), max(start + size - extent, 0)))
    x, w, kind = x[*crop], w[(slice(None, None, -1),) * w.ndim], x.dtype.kind
    if kind in "biu":
        return _of_integers(x, w, padding, "auto" if method == "as direct" else method)
    if x.dtype.char in "OgG":
        return _tap_by_tap(x, w, padding)
    if kind == "c":
        return _of_complex(x, w, padding, "direct" if method == "as direct" else method)
    if method == "as direct":
        return as_direct(x, w, padding)
    return _of_channels(x[..., None], w[None, None], padding, method)[..., 0]


def _is_short(x: np.ndarray, w: np.ndarray, window: Window) -> bool:
    """Whether SciPy might add up the plain products. An FFT in their place would be less accurate."""
    whole = math.prod(n + k - 1 for n, k in zip(x.shape, w.shape, strict=True))
    products = w.size * min(x.size, math.prod(size for _, size in window))
    return products < (
        48 * whole * math.log(whole) + 2**23 if x.ndim == 1 else whole * math.log(whole) + 2**16
    )


def _without_padding(x: np.ndarray, w: np.ndarray, window: Window, method: Way) -> np.ndarray:
    """For a filter that is not finite, whose products with `conv`'s padding would be NaN."""
    with np.errstate(all="ignore"):
        if x.dtype.kind == "c":
            (rr, ri), (ir, ii) = (
                [convolution(a, b, window, method) for b in (w.real, w.imag)] for a in (x.real, x.imag)
            )
            y = (rr - ii).astype(x.dtype)
            y.imag = ri + ir
            return y
        plain_x, plain_w = (np.where(np.isfinite(a), a, 0).astype(a.dtype) for a in (x, w))
        counting = partial(convolution, window=window, method="auto")
        return with_infinities(convolution(plain_x, plain_w, window, method), x, w, counting).astype(x.dtype)


def _of_channels(x: np.ndarray, w: np.ndarray, padding: Padding, method: Method) -> np.ndarray:
    """Correlate `(*sizes, inputs)` with `(outputs, inputs, *taps)`. All but three axes are a batch."""
    rank = len(padding)
    plain = next((axis for axis in range(rank) if w.shape[2 + axis] > 1), rank - 1)
    outer = max(rank - 3, plain)
    is_planar = w.shape[:2] == (1, 1)
    # Winograd's algorithm rounds more than either of SciPy's methods.
    is_small = max(w.shape[2:][-2:]) <= _MOST_WINOGRAD_TAPS
    options = _OPTIONS["direct" if method == "auto" and is_small else method] | {"precision": "highest"}

    def inner(images: np.ndarray, filters: np.ndarray) -> np.ndarray:
        sizes = images.shape[outer:]
        batch = images.reshape(-1, 1, *sizes[:-1]) if is_planar else images.reshape(-1, *sizes)
        y = conv(batch, filters, padding=padding[outer:], channels_last=not is_planar, **options)
        return y.reshape(*images.shape[:outer], *((*y.shape[2:], 1) if is_planar else y.shape[1:]))

    if outer == plain:
        return inner(x, w.reshape(*w.shape[:2], *w.shape[2 + outer :]))
    dtype, work = x.dtype, sum_dtype(x.dtype, x.dtype)
    x = np.pad(x.astype(work, copy=False), [*padding[:outer], *[(0, 0)] * (x.ndim - outer)])
    parts = (inner(x[seen], w[:, :, *tap]) for tap, seen in _taps(x.shape[:outer], w.shape[2 : 2 + outer]))
    return sum(parts, next(parts)).astype(dtype, copy=False)


def _taps(
    sizes: tuple[int, ...], taps: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each tap, and the inputs that it meets."""
    for tap in itertools.product(*map(range, taps)):
        yield tap, tuple(slice(t, t + n - k + 1) for t, n, k in zip(tap, sizes, taps, strict=True))


def _of_complex(x: np.ndarray, w: np.ndarray, padding: Padding, method: Method) -> np.ndarray:
    """The two parts of a number are two channels."""
    pairs = contiguous(x, x.dtype, "the input")[..., None].view(x.real.dtype)
    filters = np.array([[w.real, -w.imag], [w.imag, w.real]])
    return _of_channels(pairs, filters, padding, method).view(x.dtype)[..., 0]


def _of_integers(x: np.ndarray, w: np.ndarray, padding: Padding, method: Method) -> np.ndarray:
    """Exact, and wrapping around as NumPy's integers do. Numbers too long for float64 are cut into digits."""
    room = _EXACT_BITS - math.ceil(math.log2(w.size))
    x_bits, w_bits = (max(-int(a.min()), int(a.max()), 1).bit_length() for a in (x, w))
    w_width = min(w_bits, max(room - x_bits, room // 2))
    total = None
    for x_shift, x_digit in _digits(x, x_bits, room - w_width):
        for w_shift, w_digit in _digits(w, w_bits, w_width):
            if x_shift + w_shift < 8 * x.itemsize:
                y = _of_channels(x_digit[..., None], w_digit[None, None], padding, method)[..., 0]
                term = np.rint(y, out=y).astype(np.int64)
                total = term if total is None else total + (term << x_shift + w_shift)
    assert total is not None
    return total.astype(x.dtype, copy=False)


def _digits(array: np.ndarray, bits: int, width: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each digit's shift, and its values in float64. The last has the sign."""
    for shift in range(0, bits, width):
        digit = array >> shift if shift else array
        yield shift, (digit if shift + width >= bits else digit & (1 << width) - 1).astype(np.float64)


def _tap_by_tap(x: np.ndarray, w: np.ndarray, padding: Padding) -> np.ndarray:
    """For long doubles and Python's numbers, which no kernel has."""
    axes = list(zip(x.shape, w.shape, padding, strict=True))
    y = np.zeros([before + n + after - k + 1 for n, k, (before, after) in axes], x.dtype)
    with np.errstate(all="ignore"):
        for tap in np.ndindex(w.shape):
            shifts = [t - before for t, (before, _) in zip(tap, padding, strict=True)]
            seen = x[*(slice(max(s, 0), max(s + n, 0)) for s, n in zip(shifts, y.shape, strict=True))]
            reached = (slice(max(-s, 0), max(-s, 0) + n) for s, n in zip(shifts, seen.shape, strict=True))
            y[*reached] += seen * w[tap]
    return y
