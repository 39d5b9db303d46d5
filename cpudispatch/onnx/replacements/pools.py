"""LpPool, MaxPool with the indices of the maxima, and MaxUnpool, which puts values back at those."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ..operators import geometry
from ..operators.registry import Call, check_shape
from .registry import replaces


@replaces("MaxPool")
def max_pool(call: Call, x: np.ndarray) -> tuple[np.ndarray, ...]:
    """Among equals the first in the window wins. A NaN wins over any number."""
    sizes = x.shape[2:]
    outputs, taps = zip(*_windows(call, sizes), strict=True)
    y = np.full((*x.shape[:2], *outputs), -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min, x.dtype)
    pairs = [tuple(zip(*tap, strict=True)) for tap in itertools.product(*taps)]
    for target, source in pairs:
        np.maximum(y[..., *target], x[..., *source], out=y[..., *target])
    if not call.wants(1):
        return (y,)

    pixels = np.arange(math.prod(sizes)).reshape(sizes, order="F" if call.attribute("storage_order") else "C")
    indices = np.zeros(y.shape, np.int64)
    for target, source in reversed(pairs):
        values = x[..., *source]
        wins = (values == y[..., *target]) | np.isnan(values)
        indices[..., *target] = np.where(wins, pixels[source], indices[..., *target])
    planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(sizes))
    return y, indices + planes * pixels.size


@replaces("LpPool")
def lp_pool(call: Call, x: np.ndarray) -> np.ndarray:
    if (p := call.attribute("p", 2)) <= 0:
        raise ValueError(f"p must be positive, got {p}")
    outputs, taps = zip(*_windows(call, x.shape[2:]), strict=True)
    powers, sums = np.abs(x, dtype=np.float64) ** p, np.zeros((*x.shape[:2], *outputs))
    for target, source in (zip(*tap, strict=True) for tap in itertools.product(*taps)):
        sums[..., *target] += powers[..., *source]
    return (sums ** (1 / p)).astype(x.dtype)


def _windows(call: Call, sizes: tuple[int, ...]) -> list[tuple[int, list[tuple[slice, slice]]]]:
    """For each axis, the number of outputs, and for each tap the outputs and the inputs that it joins."""
    kernel, stride, dilation = (
        geometry.per_axis(call, name, len(sizes), 1) for name in ("kernel_shape", "strides", "dilations")
    )
    spans = geometry.spans(kernel, dilation)
    padding = geometry.window_padding(call, sizes, spans, stride)
    axes = []
    for size, span, step, gap, (before, after) in zip(sizes, spans, stride, dilation, padding, strict=True):
        outputs = geometry.pool_outputs(call, size, span, step, (before, after))
        taps = []
        for offset in range(-before, min(span - before, size), gap):
            first, last = max(-(offset // step), 0), min((size - 1 - offset) // step, outputs - 1)
            if first <= last:
                source = slice(offset + first * step, offset + last * step + 1, step)
                taps.append((slice(first, last + 1), source))
        axes.append((outputs, taps))
    return axes


@replaces("MaxUnpool")
def max_unpool(call: Call, x: np.ndarray, indices: np.ndarray, shape: np.ndarray | None = None) -> np.ndarray:
    check_shape("indices", indices, *x.shape)
    check_shape("output_shape", shape, x.ndim)
    kernel, stride = (geometry.per_axis(call, name, x.ndim - 2, 1) for name in ("kernel_shape", "strides"))
    axes = zip(x.shape[2:], kernel, stride, geometry.explicit_padding(call, x.ndim - 2), strict=True)
    sizes = [(size - 1) * step + taps - sum(pair) for size, taps, step, pair in axes]
    y = np.zeros((*x.shape[:2], *sizes) if shape is None else shape.tolist(), x.dtype)
    if indices.size and not 0 <= indices.min() <= indices.max() < y.size:
        raise ValueError(f"an index is outside the output, which has shape {y.shape}")
    y.reshape(-1)[indices] = x
    return y
