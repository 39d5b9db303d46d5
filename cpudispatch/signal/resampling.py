"""`upfirdn` and `resample_poly`: SciPy's arguments, its filter, and its ways of extending a signal."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from ..base.arguments import as_int
from ..errors import ArgumentError, ArgumentTypeError
from .arguments import as_numbers, check_choice
from .polyphase import resampled

# As `numpy.pad` makes them.
_PADDED: dict[str, dict[str, Any]] = {
    **{name: {"mode": name} for name in ("wrap", "edge", "symmetric", "reflect")},
    "antireflect": {"mode": "reflect", "reflect_type": "odd"},
}
_MODES = ("constant", *_PADDED, "antisymmetric", "smooth", "line")
_BACKGROUNDS: dict[str, Any] = {"mean": np.mean, "median": np.median, "minimum": np.min, "maximum": np.max}
_MAX_FACTOR = 2**31 - 1


def upfirdn(
    h: Any, x: Any, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant", cval: Any = 0
) -> np.ndarray:
    """Put `up - 1` zeros between the samples of `x`, filter with `h`, and keep every `down`-th sample.

    `mode` says how `x` goes on past its ends, in SciPy's words.

    >>> upfirdn([0.5, 1, 0.5], [1, 2, 3], up=2)
    array([0.5, 1. , 1.5, 2. , 2.5, 3. , 1.5])
    """
    h, (x, axis) = _filter(h, "h"), _signal(x, axis)
    up, down = _factor(up, "up"), _factor(down, "down")
    check_choice("mode", mode := mode.lower() if isinstance(mode, str) else mode, _MODES)
    count = max(((x.shape[-1] - 1) * up + len(h) - 1) // down + 1, 0)
    return np.moveaxis(_filtered(h, x, up, down, 0, count, mode, cval), -1, axis)


def resample_poly(
    x: Any,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: Any = None,
) -> np.ndarray:
    """Change the sample rate by `up / down`, with a low-pass filter that has no delay.

    `window` shapes that filter, or as an array is the filter. Windows other than Kaiser's need SciPy.

    >>> resample_poly(np.ones(441), 160, 147).shape
    (480,)
    """
    (x, axis), up, down = _signal(x, axis), _factor(up, "up"), _factor(down, "down")
    check_choice("padtype", padtype, (*_MODES, *_BACKGROUNDS))
    if cval is not None and padtype != "constant":
        raise ArgumentError(f"cval has no effect when padtype is {padtype!r}")
    common = math.gcd(up, down)
    up, down = up // common, down // common
    if up == down == 1:
        return np.moveaxis(x, -1, axis).copy()
    if isinstance(window, str | tuple | int | float):
        h = _low_pass(max(up, down), window).astype(x.dtype if x.dtype.kind in "fc" else np.float64)
    else:
        h = _filter(window, "window")
    h = (h.astype(np.float64) if h.dtype.kind in "biu" else h) * up
    arguments = up, down, (len(h) - 1) // 2, -(-x.shape[-1] * up // down)
    if padtype in _BACKGROUNDS and x.size:
        x = x.astype(np.result_type(h, x, np.float32), copy=False)
        background = _BACKGROUNDS[padtype](x, -1, keepdims=True)
        y = _filtered(h, x - background, *arguments, "constant", 0) + background
    else:
        y = _filtered(h, x, *arguments, padtype, 0 if cval is None else cval)
    return np.moveaxis(y, -1, axis)


def _factor(value: Any, name: str) -> int:
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return as_int(int(value) if is_whole else value, name, 1, _MAX_FACTOR)


def _filter(value: Any, name: str) -> np.ndarray:
    h = as_numbers(value, name)
    if h.ndim != 1 or not h.size:
        raise ArgumentError(f"{name} must be 1-D with non-zero length, got shape {h.shape}")
    return h


def _signal(value: Any, axis: Any) -> tuple[np.ndarray, int]:
    """With that axis last."""
    x = as_numbers(value, "x")
    if not x.ndim:
        raise ArgumentError("x must have at least one axis")
    axis = as_int(axis, "axis", -x.ndim, x.ndim - 1)
    return (x if axis in (-1, x.ndim - 1) else np.moveaxis(x, axis, -1)), axis


@lru_cache(maxsize=8)
def _low_pass(rate: int, window: Any) -> np.ndarray:
    """A windowed sinc of ten periods on each side, whose gain at 0 is 1."""
    taps = 20 * rate + 1
    if isinstance(window, tuple) and len(window) == 2 and window[0] == "kaiser":
        shape = np.kaiser(taps, window[1])
    else:
        from scipy.signal import get_window

        shape = get_window(window, taps, fftbins=False)
    h = np.sinc(np.arange(-10 * rate, 10 * rate + 1) / rate) * shape
    return h / h.sum()


def _filtered(
    h: np.ndarray, x: np.ndarray, up: int, down: int, delay: int, count: int, mode: str, cval: Any
) -> np.ndarray:
    if (dtype := np.result_type(h, x, np.float32)).kind == "O":
        raise ArgumentTypeError("the signal and the filter must have types of NumPy's")
    if not (x.size and count):
        return np.zeros((*x.shape[:-1], count), dtype)
    if mode != "constant" or cval != 0:
        margin = -(-len(h) // up) + 1
        x, delay = _extended(x.astype(dtype, copy=False), margin, mode, cval), delay + margin * up
    return resampled(h, x, up, down, delay, count, dtype)


def _extended(x: np.ndarray, margin: int, mode: str, cval: Any) -> np.ndarray:
    n, widths = x.shape[-1], [(0, 0)] * (x.ndim - 1) + [(margin, margin)]
    if mode == "constant":
        return np.pad(x, widths, constant_values=cval)
    if mode in _PADDED:
        return np.pad(x, widths, **_PADDED[mode])
    if mode == "antisymmetric":
        signs = 1 - np.arange(-margin, n + margin) // n % 2 * 2
        return np.pad(x, widths, "symmetric") * signs.astype(x.dtype)
    # A straight line from each end: along the last step, or parallel to the one through both ends.
    reach, steps = min(n - 1, 1 if mode == "smooth" else n), np.arange(1, margin + 1, dtype=x.real.dtype)
    first, last = x[..., :1], x[..., -1:]
    before = first + (first - x[..., reach, None]) / max(reach, 1) * steps[::-1]
    after = last + (last - x[..., -1 - reach, None]) / max(reach, 1) * steps
    return np.concatenate([before, x, after], -1)
