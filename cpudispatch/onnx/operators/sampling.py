"""Operators that read an image between its pixels: GridSample, DeformConv and RoiAlign."""

from __future__ import annotations

import math

import numpy as np

from ...graph.builder import INT64, GraphBuilder, Span, require_early
from ...graph.sampling import PoolRegions, Sampling, sample
from ...graph.tensors import Tensor
from . import geometry
from .layers import check_weights
from .registry import FLOATS, NUMBERS, Call, check_shape, operator, same_type

MAX_SAMPLES = 1024  # along a side of a region's bin, which cannot be interrupted


def _axis_last(g: GraphBuilder, x: Tensor, axis: int) -> Tensor:
    return g.transpose(x, (*range(axis), *range(axis + 1, x.ndim), axis))


def _channels_first(g: GraphBuilder, x: Tensor) -> Tensor:
    return g.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def _unstacked(g: GraphBuilder, x: Tensor) -> list[Tensor]:
    """Along the last axis."""
    return [g.reshape(g.slice(x, {x.ndim - 1: Span(i, 1)}), x.shape[:-1]) for i in range(x.shape[-1])]


@operator("GridSample", types=(*NUMBERS, "bool"))
def grid_sample(g: GraphBuilder, call: Call) -> Tensor:
    x, grid, rank = call.x, call[1], call.x.ndim - 2
    mode = call.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    if rank < 1 or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise ValueError(f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}")
    if grid.dtype.name not in FLOATS:
        raise ValueError(f"the grid must hold floats, got {grid.dtype}")
    dtype = np.result_type(x.dtype, grid.dtype)
    images = g.reshape(
        _axis_last(g, g.cast(x, dtype), 1), (x.shape[0], *[1] * rank, *x.shape[2:], x.shape[1])
    )
    how = Sampling(mode, padding, 0.0 if call.attribute("align_corners") else 0.5)
    y = sample(g, images, _unstacked(g, g.cast(grid, dtype))[::-1], how)
    return g.cast(_channels_first(g, y), x.dtype)


def _plain_places(
    outputs: int, kernel: tuple[int, ...], axis: int, step: int, gap: int, before: int
) -> np.ndarray:
    """Along one axis, where each tap of each output would read without offsets."""
    return np.add.outer(np.arange(outputs) * step - before, np.indices(kernel)[axis].ravel() * gap)


@operator("DeformConv")
def deform_conv(g: GraphBuilder, call: Call) -> Tensor:
    """Each output's taps are sampled side by side, and a plain convolution strides over them."""
    x, weights, offsets, bias, mask = call[0], call[1], call[2], call.optional(3), call.optional(4)
    same_type(x, weights, offsets, bias, mask)
    require_early(x.shape, weights.shape)
    check_weights(call, weights.shape, bias.shape if bias else None)
    groups, parts = call.attribute("group", 1), call.attribute("offset_group", 1)
    if weights.ndim != x.ndim or weights.shape[1] * groups != x.shape[1] or parts < 1 or x.shape[1] % parts:
        raise ValueError(f"weights {weights.shape} and the groups do not fit an input of shape {x.shape}")
    (images, channels, *sizes), kernel = x.shape, tuple(map(int, weights.shape[2:]))
    rank, taps = len(sizes), math.prod(kernel)
    stride, dilation = (geometry.per_axis(call, name, rank, 1) for name in ("strides", "dilations"))
    padding = geometry.explicit_padding(call, rank)
    axes = zip(sizes, padding, geometry.spans(kernel, dilation), stride, strict=True)
    outputs = [(size + sum(pair) - span) // step + 1 for size, pair, span, step in axes]
    check_shape("offset", offsets, images, parts * taps * rank, *outputs)
    check_shape("mask", mask, images, parts * taps, *outputs)

    def by_point(numbers: Tensor, count: int) -> list[Tensor]:
        """Each as (image, *outputs, tap, part)."""
        numbers = g.reshape(numbers, (images, parts, taps, count, *outputs))
        return _unstacked(g, g.transpose(numbers, (0, *range(4, 4 + rank), 2, 1, 3)))

    coordinates = []
    for axis, shifts in enumerate(by_point(offsets, rank)):
        shape = (outputs[axis], *[1] * (rank - 1 - axis), taps, 1)
        where = (outputs[axis], kernel, axis, stride[axis], dilation[axis], padding[axis][0])
        plain = g.table(_plain_places, (outputs[axis], taps), x.dtype, *where)
        coordinates.append(g.apply("add", shifts, g.reshape(plain, shape)))
    split = g.reshape(x, (images, *[1] * (rank + 1), parts, channels // parts, *sizes))
    factor = by_point(mask, 1)[0] if mask else None
    samples = sample(g, _axis_last(g, split, rank + 3), coordinates, Sampling("linear"), factor)

    *lines, width = outputs if rank <= 3 else [math.prod(outputs)]  # a layer has at most three axes
    ones = (1,) * len(lines)
    y = g.conv(
        _channels_first(g, g.reshape(samples, (images, *lines, width * taps, channels))),
        g.reshape(weights, (*weights.shape[:2], *ones, taps)),
        bias,
        stride=(*ones, taps),
        padding=((0, 0),) * (len(lines) + 1),
        dilation=(*ones, 1),
        groups=groups,
    )
    return g.reshape(y, (images, weights.shape[0], *outputs))


@operator("RoiAlign")
def roi_align(g: GraphBuilder, call: Call) -> Tensor:
    x, regions, images = call[0], call[1], call[2]
    same_type(x, regions)
    if x.ndim != 4:
        raise ValueError(f"the input must have 4 axes, got shape {x.shape}")
    if images.ndim != 1 or images.dtype.kind != "i":
        raise ValueError(
            f"batch_indices must be a vector of integers, got {images.dtype} of shape {images.shape}"
        )
    check_shape("rois", regions, images.size, 4)
    bins = call.attribute("output_height", 1), call.attribute("output_width", 1)
    if min(bins) < 1:
        raise ValueError(f"output_height and output_width must be positive, got {bins}")
    if (samples := call.attribute("sampling_ratio", 0)) > MAX_SAMPLES:
        raise ValueError(f"sampling_ratio must be at most {MAX_SAMPLES}, got {samples}")
    convention = call.choice("coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    y = g.add(
        PoolRegions,
        (images.size, *bins, x.shape[1]),
        x.dtype,
        x=_axis_last(g, x, 1),
        regions=g.apply("mul", regions, call.attribute("spatial_scale", 1.0)),
        images=g.cast(images, INT64),
        mode=call.choice("mode", "avg", "max"),
        samples=max(samples, 0),
        is_shifted=call.opset >= 16 and convention == "half_pixel",
    )
    return _channels_first(g, y)
