"""Keeps the FFT's error relative to each output's own window.

A transform's error is relative to the *loudest* input that went in: the largest in absolute value, each times
the gain of its channel. So an output is kept only if its window holds an input nearly that loud. The others
read only quieter inputs, and come from a further pass without the loud ones.

A patch is `(images, groups, inputs, *extents)`, and sums are `(images, groups, outputs, *extents)`.
"""

# NumPy's stubs know no starred index.
# mypy: disable-error-code="index, arg-type"

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MAX_RANGE = 64  # between the loudest input of a pass and the loudest of a window that it serves
_MAX_WIDENED_RANGE = 2.0**24  # the same where float32 is transformed in float64
_MAX_DOMINANT_TAPS = 32
_MAX_PLAIN_PRODUCTS = 8  # for each output of a patch. More would cost as much as another pass.
_SAMPLES = (1, 32, 7, 4)  # along each axis of a window, by their number: so many are not all zero by chance
# Products of numbers within this factor of 1 neither overflow nor underflow in a transform.
_SAFE = 2.0**40

Correlate = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of a patch and weights, in float64


class Windows(NamedTuple):
    """Those of the outputs that a patch gives, along each axis."""

    outputs: tuple[int, ...]
    taps: tuple[int, ...]
    dilation: tuple[int, ...]

    def _whole(self, patch: np.ndarray) -> np.ndarray:
        """Cut or filled up with zeros to what the windows cover."""
        extents = [n + (taps - 1) * gap for n, taps, gap in zip(*self, strict=True)]
        inside = patch[..., *map(slice, extents)]
        if list(inside.shape[3:]) == extents:
            return inside
        whole = np.zeros((*patch.shape[:3], *extents), patch.dtype)
        whole[..., *map(slice, inside.shape[3:])] = inside
        return whole

    def holding(self, marked: np.ndarray) -> np.ndarray:
        """Which windows hold a marked input. Each step doubles the taps that an element stands for."""
        marked = self._whole(marked)
        for axis, (taps, gap) in enumerate(zip(self.taps, self.dilation, strict=True), 3):
            done, before = 1, (slice(None),) * axis
            while done < taps:
                more = min(done, taps - done)
                marked = marked[*before, : -more * gap] | marked[*before, more * gap :]
                done += more
        return marked

    def of(self, patch: np.ndarray) -> np.ndarray:
        """A view of `(images, groups, inputs, *outputs, *taps)`."""
        lengths = [(taps - 1) * gap + 1 for taps, gap in zip(self.taps, self.dilation, strict=True)]
        spans = sliding_window_view(self._whole(patch), lengths, tuple(range(3, patch.ndim)))
        return spans[..., *(slice(None, None, gap) for gap in self.dilation)]


class Weights(NamedTuple):
    """Filters of `(groups, outputs, inputs, *taps)`, and what is known of their sizes."""

    values: np.ndarray
    gains: np.ndarray  # for each group and input, the sum of the absolute weights
    is_tame: bool  # they are finite, neither huge nor tiny, and no few outweigh all the rest

    @staticmethod
    def of(values: np.ndarray) -> "Weights":
        sizes, taps = np.abs(values), tuple(range(3, values.ndim))
        with np.errstate(all="ignore"):
            totals = sizes.sum(taps, keepdims=True)
            is_tame = _is_safe(totals) and not _dominant(sizes, totals).any()
            return Weights(values, totals.sum(1), is_tame)

    def of_groups(self, groups: slice) -> "Weights":
        return Weights(self.values[groups], self.gains[groups], self.is_tame)


def _is_safe(sizes: np.ndarray) -> bool:
    if sizes.size == 1:  # in a fraction of the time
        return 1 / _SAFE < (size := sizes.item()) < _SAFE or not size
    return bool(((sizes < _SAFE) & (sizes > 1 / _SAFE) | (sizes == 0)).all())


def _dominant(sizes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The few weights that outweigh the rest of their filter, which is all that counts where they meet 0."""
    axes = tuple(range(2, sizes.ndim))
    least = sizes.max(axes, keepdims=True) / MAX_RANGE
    if (totals.sum(2, keepdims=True) > least * (MAX_RANGE * _MAX_DOMINANT_TAPS + 1)).all():
        return np.array(False)
    is_large = sizes > least
    is_few = is_large.sum(axes, keepdims=True) <= _MAX_DOMINANT_TAPS
    return is_large & is_few & (np.where(is_large, 0, sizes).sum(axes, keepdims=True) < least)


def _in_any_channel(marked: np.ndarray) -> np.ndarray:
    return marked if marked.shape[2] == 1 else np.logical_or.reduce(marked, 2, keepdims=True)


def _least_loud(patch: np.ndarray, weights: Weights) -> np.ndarray | None:
    """What a loud input exceeds in each channel. None if the numbers are not safe in their own type."""
    axes = tuple(range(3, patch.ndim))
    peaks = np.maximum(patch.max(axes, keepdims=True), -patch.min(axes, keepdims=True))
    if not (weights.is_tame and _is_safe(peaks)):
        return None
    if patch.shape[2] > 1:
        peaks = (peaks * weights.gains).max(2, keepdims=True) / weights.gains
    return peaks / MAX_RANGE


def is_even(x: np.ndarray, weights: Weights, windows: Windows, padding: Sequence[tuple[int, int]]) -> bool:
    """The quick test, of a whole input without its padding: a few samples show every window to be loud."""
    if x.dtype != weights.values.dtype or (least := _least_loud(x, weights)) is None:
        return False
    samples, coarse = _SAMPLES[sum(taps > 1 for taps in windows.taps)], []
    for axis, (outputs, taps, gap, (before, after)) in enumerate(zip(*windows, padding, strict=True), 3):
        if gap > 1:  # its windows interleave, and share no samples
            x = np.pad(x, [(before, after) if other == axis else (0, 0) for other in range(x.ndim)])
            coarse.append((outputs, taps, gap))
        elif max(before, after) < taps:  # so the nearest input stands in for a sample in the padding
            step = max(taps // samples, 1)
            coarse.append((-((1 - outputs) // step) + 1, taps // step, 1))
            x = x.take(np.arange(-before, outputs + taps + step - before, step), axis, mode="clip")
        else:
            return False
    return bool(Windows(*zip(*coarse, strict=True)).holding(_in_any_channel(np.abs(x) > least)).all())


def in_one_pass(
    patch: np.ndarray, weights: Weights, windows: Windows, fft: Callable[[], np.ndarray]
) -> np.ndarray | None:
    """The sums by `fft()`, in the patch's own type, if the windows that are not loud are zeros or few."""
    if (least := _least_loud(patch, weights)) is None:
        return None
    is_quiet = ~windows.holding(_in_any_channel(np.abs(patch) > least))
    if not is_quiet.any():
        return fft()
    few = np.flatnonzero(is_quiet & windows.holding(_in_any_channel(patch != 0)))
    if few.size * math.prod(windows.taps) > _MAX_PLAIN_PRODUCTS * is_quiet.size:
        return None
    sums = fft()
    np.copyto(sums, 0, where=is_quiet)
    if few.size:
        image, group, _, *place = np.unravel_index(few, is_quiet.shape)
        inputs = windows.of(patch)[image, group, :, *place].reshape(few.size, -1)
        filters = weights.values.reshape(*weights.values.shape[:2], -1)
        for own in np.unique(group):
            at = group == own
            plain = inputs[at].astype(np.float64) @ filters[own].T
            sums[image[at], own, :, *(along[at] for along in place)] = plain
    return sums


def correlate_with_care(
    patch: np.ndarray, weights: np.ndarray, windows: Windows, fft: Correlate
) -> np.ndarray:
    """The sums of any inputs and weights. They are not finite where plain sums would not be."""
    x, w = (np.where(np.isfinite(values), values, 0).astype(np.float64) for values in (patch, weights))
    sizes = np.abs(w)
    few = np.where(_dominant(sizes, sizes.sum(tuple(range(3, w.ndim)), keepdims=True)), w, 0)
    sums = _pass_by_pass(x, w - few, windows, fft, _MAX_WIDENED_RANGE if patch.itemsize == 4 else MAX_RANGE)
    for tap in map(tuple, np.argwhere(few.any((0, 1, 2)))):
        sums += np.einsum("ngi...,goi->ngo...", windows.of(x)[..., *tap], few[..., *tap])
    if np.isfinite(patch).all() and np.isfinite(weights).all():
        return sums
    return with_infinities(sums, patch, weights, fft)


def _pass_by_pass(x: np.ndarray, w: np.ndarray, windows: Windows, fft: Correlate, reach: float) -> np.ndarray:
    # Powers of two bring each channel's largest weight near 1, and then the loudest input of each pass.
    largest = np.abs(w).max((1, *range(3, w.ndim)), keepdims=True)
    gains = np.frexp(largest)[1]
    w, (x, exponents) = np.ldexp(w, -gains), np.frexp(np.where(largest[:, 0] > 0, x, 0))
    exponents, span = exponents + gains[:, 0], int(np.log2(reach))
    axes, lowest = tuple(range(2, x.ndim)), -(1 << 20)
    sums = np.zeros((*x.shape[:2], w.shape[1], *windows.outputs))
    pending = windows.holding(_in_any_channel(x != 0))
    while pending.any():
        peak = np.where(x != 0, exponents, lowest).max(axes, keepdims=True)
        is_loud = (exponents > peak - span) & (x != 0)
        served = pending & windows.holding(_in_any_channel(is_loud))
        if served.any():
            np.copyto(sums, np.ldexp(fft(np.ldexp(x, exponents - peak), w), peak), where=served)
        pending, x = pending & ~served, np.where(is_loud, 0, x)
    return sums


def with_infinities(sums: np.ndarray, x: np.ndarray, w: np.ndarray, correlate: Correlate) -> np.ndarray:
    """Add to the `sums` of the finite terms what the others make of them.

    It counts each output's terms that are not finite, and adds their signs. NaN and 0 have none.
    """
    x_odd, w_odd = ((~np.isfinite(values)).astype(np.float64) for values in (x, w))
    x_sign, w_sign = (np.nan_to_num(np.sign(values)).astype(np.float64) for values in (x, w))
    count, balance = correlate(x_odd, np.ones_like(w_odd)), correlate(x_sign * x_odd, w_sign)
    if w_odd.any():
        count = count + correlate(1 - x_odd, w_odd)
        balance = balance + correlate(x_sign * (1 - x_odd), w_sign * w_odd)
    agree = abs(balance) > count - 0.5
    return np.where(count < 0.5, sums, np.where(agree, np.copysign(np.inf, balance), np.nan))
