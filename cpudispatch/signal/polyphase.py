"""Rational resampling as matrix products, which compute only the samples that are kept.

Output m is the sum over i of `x[i] * h[m * down + delay - i * up]`. Its taps repeat with a *period* of some
outputs, in which the input advances by a *hop*. A *group* of neighbouring outputs reads nearly the same
inputs. So over all periods, a group is a product: overlapping rows of the signal, a hop apart, times a small
matrix of taps.
"""

import math
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..functional.products import matmul
from ..runtime import memory
from .sums import convolution

_FEW_PRODUCTS = 100_000  # `numpy.convolve` has done as many, zeros and all, before the matrices are set up
_GROUP = 16  # outputs: a tile's width in float32
_GROUPS = 16  # in one call. Their rows must begin equally far apart, which costs a tap for each.
_BLOCK = 1 << 17  # outputs that are computed at a time, and put in order while they are in cache


class Groups(NamedTuple):
    first: int  # of the outputs in a period
    start: int  # the first input that the first group reads
    step: int  # from one group's inputs to the next one's
    taps: np.ndarray  # (groups, inputs, outputs)


def resampled(
    h: np.ndarray, x: np.ndarray, up: int, down: int, delay: int, count: int, dtype: np.dtype
) -> np.ndarray:
    """The first `count` outputs along the last axis of `x`, which is not empty. Beyond it are zeros."""
    # The matrices have zeros where an input is outside an output's window, which would not hide a NaN.
    if dtype.char not in "fdFD" or not (np.isfinite(h).all() and np.isfinite(x).all()):
        return _phase_by_phase(h.astype(dtype), x.astype(dtype, copy=False), up, down, delay, count)
    if x.ndim == 1 and (length := max(len(x) * up, delay + count * down)) * (len(h) + 8) <= _FEW_PRODUCTS:
        spread = np.zeros(length, dtype)
        spread[: len(x) * up : up] = x
        return np.convolve(spread, h.astype(dtype))[delay::down][:count].copy()
    real = np.empty(0, dtype).real.dtype
    if h.dtype.kind == "c" and h.imag.any():
        parts = [resampled(part, x, up, down, delay, count, dtype) for part in (h.real, h.imag)]
        return parts[0] + 1j * parts[1]
    if dtype.kind == "c":
        y = np.empty((*x.shape[:-1], count), dtype)
        y.real, y.imag = resampled(h.real, np.stack([x.real, x.imag]), up, down, delay, count, real)
        return y

    phases = up // math.gcd(up, down)
    is_near = (_GROUP - 1) * down <= 4 * len(h) + _GROUP * up  # whether neighbours share enough inputs
    width = _GROUP if is_near else 1
    period = math.lcm(phases, width) if phases < width else phases
    hop, periods = period * down // up, -(-count // period)
    every = _groups(h.astype(real).tobytes(), real, up, down, delay, min(period, count), width)

    # All signals lie in one line, each a whole number of hops after the other.
    front, n = max(0, -min(each.start for each in every)), x.shape[-1]
    reach = max(each.start + each.step * (len(each.taps) - 1) + each.taps.shape[1] for each in every)
    signals = x.size // n
    if periods == 1:  # the true hop may be far longer than the signal
        hop = front + max(n, reach)
    pitch = periods if signals == 1 else -(-(front + max(n, (periods - 1) * hop + reach)) // hop)
    line = memory.empty((front + max(signals * pitch * hop + max(reach, 0), n),), real, "the padded signal")
    line[:] = 0
    if signals == 1:
        line[front : front + n] = x.reshape(n)
    else:
        line[: signals * pitch * hop].reshape(*x.shape[:-1], -1)[..., front : front + n] = x

    period = min(period, count)
    y = memory.empty((signals * pitch, period), real, "the output")
    block = max(_BLOCK // min(period, _GROUPS * width), 48)
    for first, start, step, taps in every:
        groups, depth, outputs = taps.shape
        strides = step * real.itemsize, hop * real.itemsize, real.itemsize
        rows = np.ndarray((groups, len(y), depth), real, line, (front + start) * real.itemsize, strides)
        if groups == 1 and outputs == period:
            matmul(rows[0], taps[0], precision="highest", out=y)
            continue
        target = y[:, first : first + groups * outputs].reshape(len(y), groups, outputs)
        for top in range(0, len(y), block):
            target[top : top + block] = matmul(
                rows[:, top : top + block], taps, precision="highest"
            ).swapaxes(0, 1)
    return y.reshape(*x.shape[:-1], -1)[..., :count]


@lru_cache(maxsize=4)
def _groups(
    content: bytes, dtype: np.dtype, up: int, down: int, delay: int, period: int, width: int
) -> list[Groups]:
    h, step, found = np.frombuffer(content, dtype), width * down // up, []
    whole = period - period % width
    ends = [*range(0, whole, _GROUPS * width), whole, period]
    for first, end in pairwise(ends):
        if first < end:
            outputs = np.arange(first, end).reshape(-1, 1, min(width, end - first))
            # Each output's place in the signal with zeros, counted from where its group's rows begin.
            places = outputs * down + delay - np.arange(len(outputs))[:, None, None] * step * up
            start = (int(places.min()) - len(h)) // up + 1
            index = places - np.arange(start, max(int(places.max()) // up, start) + 1)[:, None] * up
            taps = np.where((index >= 0) & (index < len(h)), h.take(index, mode="clip"), 0)
            found.append(Groups(first, start, step, taps))
    return found


def _phase_by_phase(h: np.ndarray, x: np.ndarray, up: int, down: int, delay: int, count: int) -> np.ndarray:
    """Each phase is an ordinary convolution with every `up`-th tap."""
    y, common = np.zeros((*x.shape[:-1], count), x.dtype), math.gcd(up, down)
    for first in range(min(up // common, count)):
        start, phase = divmod(first * down + delay, up)
        taps, target = h[phase::up], y[..., first :: up // common]
        size = min(x.shape[-1] + len(taps) - 1 - start, (target.shape[-1] - 1) * (down // common) + 1)
        if len(taps) and size > 0:
            window = [*((0, n) for n in x.shape[:-1]), (start, size)]
            kept = convolution(x, taps.reshape(*[1] * (x.ndim - 1), -1), window, "direct")[
                ..., :: down // common
            ]
            target[..., : kept.shape[-1]] = kept
    return y
