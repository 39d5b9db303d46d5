"""Operators that read an image between its pixels: GridSample and DeformConv."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from ..operators import geometry
from ..operators.registry import Call, check_shape
from .registry import replaces

# Along one axis, a pixel near each point and its weight there. The pixel may lie outside the image.
Tap = tuple[np.ndarray, np.ndarray]

CUBIC_SLOPE = -0.75  # of the cubic kernel at distance 1, as ONNX defines it


@replaces("GridSample")
def grid_sample(call: Call, x: np.ndarray, grid: np.ndarray) -> np.ndarray:
    mode = call.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    sizes, points = x.shape[2:], grid.shape[1:-1]
    if not sizes or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), len(sizes)):
        raise ValueError(f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}")
    # How far beyond the centres of the outermost pixels -1 and 1 lie.
    margin = 0 if call.attribute("align_corners") else 0.5
    grid = grid.reshape(len(x), math.prod(points), len(sizes)).astype(np.result_type(grid, np.float32))

    axes = []
    for size, coordinates in zip(sizes, np.moveaxis(grid, -1, 0)[::-1], strict=True):
        extent = size - 1 + 2 * margin
        positions = (coordinates + 1) * (extent / 2) - margin
        taps = _taps(positions, mode)
        if padding == "reflection":
            taps = [(_reflected(pixel, margin, extent), weight) for pixel, weight in taps]
        if padding != "zeros":
            taps = [(np.clip(pixel, 0, size - 1), weight) for pixel, weight in taps]
        axes.append(taps)
    y = np.moveaxis(_interpolate(x, axes), -1, 1)
    return y.reshape(*x.shape[:2], *points).astype(x.dtype, copy=False)


def _reflected(positions: np.ndarray, margin: float, extent: float) -> np.ndarray:
    return extent - np.abs((positions + margin) % (2 * extent or 1) - extent) - margin


def _taps(positions: np.ndarray, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(np.rint(positions), np.ones_like(positions))]
    below = np.floor(positions)
    past = np.nan_to_num(positions - below)
    short = 1 - past
    if mode == "linear":
        return [(below, short), (below + 1, past)]
    near = [((CUBIC_SLOPE + 2) * distance - CUBIC_SLOPE - 3) * distance**2 + 1 for distance in (past, short)]
    far = CUBIC_SLOPE * past * short
    return [(below - 1, far * short), (below, near[0]), (below + 1, near[1]), (below + 2, far * past)]


def _interpolate(x: np.ndarray, axes: Sequence[Sequence[Tap]]) -> np.ndarray:
    """From taps of shape (images, points), the sums as (images, points, channels). Outside `x` is zero."""
    images, channels, *sizes = x.shape
    # A row for each pixel, since NumPy gathers rows far faster than single numbers, and one of zeros.
    table = np.empty((images * math.prod(sizes) + 1, channels), x.dtype)
    table[:-1].reshape(images, *sizes, channels)[...] = np.moveaxis(x, 1, -1)
    table[-1] = 0

    def term(corner: Sequence[Tap]) -> np.ndarray:
        pixels, weights = zip(*corner, strict=True)
        rows, is_inside = np.arange(images)[:, None], True
        for pixel, size in zip(pixels, sizes, strict=True):
            rows = rows * size + pixel.astype(np.intp)
            is_inside = is_inside & (pixel >= 0) & (pixel < size)
        return table.take(np.where(is_inside, rows, -1), axis=0) * np.expand_dims(math.prod(weights), -1)

    return functools.reduce(operator.iadd, map(term, itertools.product(*axes)))


@replaces("DeformConv")
def deform_conv(
    call: Call,
    x: np.ndarray,
    w: np.ndarray,
    offsets: np.ndarray,
    bias: np.ndarray | None = None,
    mask: np.ndarray | None = None,
) -> np.ndarray:
    images, channels, *sizes = x.shape
    rank, kernel, taps = len(sizes), w.shape[2:], math.prod(w.shape[2:])
    groups, offset_groups = call.attribute("group", 1), call.attribute("offset_group", 1)
    if w.ndim != x.ndim or w.shape[1] * groups != channels or len(w) % groups or channels % offset_groups:
        raise ValueError(f"weights {w.shape} and the groups do not fit an input of shape {x.shape}")
    stride, dilation = (geometry.per_axis(call, name, rank, 1) for name in ("strides", "dilations"))
    padding = geometry.explicit_padding(call, rank)
    axes = zip(sizes, padding, geometry.spans(kernel, dilation), stride, strict=True)
    outputs = [(size + sum(pair) - span) // step + 1 for size, pair, span, step in axes]
    check_shape("offset", offsets, images, offset_groups * taps * rank, *outputs)
    check_shape("mask", mask, images, offset_groups * taps, *outputs)
    check_shape("the bias", bias, len(w))

    # Where each tap of each output would read without offsets, as (rank, taps, pixels).
    pixels = math.prod(outputs)
    places = zip(np.indices(kernel), np.indices(outputs), dilation, stride, padding, strict=True)
    plain = np.array(
        [np.add.outer(tap.ravel() * gap, at.ravel() * step) - pair[0] for tap, at, gap, step, pair in places],
        x.dtype,
    )
    offsets = offsets.reshape(images, offset_groups, taps, rank, pixels)
    filters = w.reshape(groups, len(w) // groups, -1)
    y = np.empty((images, len(w), pixels), x.dtype)
    for image in range(images):
        positions = (np.moveaxis(offsets[image], 2, 0) + plain[:, None]).reshape(rank, offset_groups, -1)
        parts = x[image].reshape(offset_groups, -1, *sizes)
        samples = _interpolate(parts, [_taps(along, "linear") for along in positions])
        if mask is not None:
            samples *= mask[image].reshape(offset_groups, -1, 1)
        columns = samples.swapaxes(1, 2).reshape(groups, -1, pixels)
        y[image] = (filters @ columns).reshape(len(w), pixels)
    return (y if bias is None else y + bias[:, None]).reshape(images, len(w), *outputs)
