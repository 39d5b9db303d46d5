"""The pooling of regions, which would take a detector longer than all its convolutions."""

from __future__ import annotations

import math

import numpy as np

from ...base.stopping import stop_if_asked
from ..operators.registry import Call, check_shape
from .registry import replaces


@replaces("RoiAlign")
def roi_align(call: Call, x: np.ndarray, regions: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Both modes can be done along one axis of a region and then along the other."""
    pool = _average if call.choice("mode", "avg", "max") == "avg" else _maximum
    convention = call.choice("coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    is_shifted = call.opset >= 16 and convention == "half_pixel"
    bins = call.attribute("output_height", 1), call.attribute("output_width", 1)
    check_shape("rois", regions, images.size, 4)
    if ((images < 0) | (images >= len(x))).any():
        raise ValueError(f"a batch index is outside the input, which has {len(x)} images")

    y = np.zeros((len(regions), x.shape[1], *bins), x.dtype)
    for result, region, image in zip(y, regions * call.attribute("spatial_scale", 1.0), images, strict=True):
        stop_if_asked()
        starts, extents = region[1::-1] - 0.5 * is_shifted, region[:1:-1] - region[1::-1]
        extents = extents if is_shifted else np.maximum(extents, 1)
        axes = zip(starts, extents, bins, strict=True)
        down, across = (_positions(*axis, call.attribute("sampling_ratio", 0)) for axis in axes)
        if down.size and across.size:
            result[...] = pool(x[image], down, across)
    return y


def _positions(start: float, extent: float, bins: int, samples: int) -> np.ndarray:
    """Where to sample along one axis, as (bins, samples)."""
    samples = samples if samples > 0 else max(math.ceil(extent / bins), 0)
    return (start + (np.arange(bins * samples) + 0.5) * extent / (bins * samples)).reshape(bins, samples)


def _average(image: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    (rows, left), (columns, right) = _averaging(down, image.shape[1]), _averaging(across, image.shape[2])
    return left.astype(image.dtype) @ image[:, rows, columns] @ right.T.astype(image.dtype)


def _averaging(positions: np.ndarray, length: int) -> tuple[slice, np.ndarray]:
    """Along one axis: the part of the image that is read, and each bin's weights for it."""
    inside = np.clip(positions, 0, length - 1)
    first, stop = math.floor(inside.min()), math.ceil(inside.max()) + 1
    weights = np.maximum(1 - np.abs(inside[..., None] - np.arange(first, stop)), 0)
    weights[(positions < -1) | (positions > length)] = 0
    return slice(first, stop), weights.mean(axis=1)


def _maximum(image: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """ONNX takes the largest of the weighted pixels, without adding up the four of a sample."""
    (rows, left), (columns, right) = _neighbours(down, image.shape[1]), _neighbours(across, image.shape[2])
    pixels = np.moveaxis(image, 0, -1)[rows[..., None, None], columns]
    by_column = (pixels * left[..., None, None, None].astype(image.dtype)).max(axis=1)
    return np.moveaxis((by_column * right[..., None].astype(image.dtype)).max(axis=2), -1, 0)


def _neighbours(positions: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis: the pixels on either side of each bin's samples, and their weights."""
    past, below = np.modf(np.clip(positions, 0, length - 1))
    counts = (positions >= -1) & (positions <= length)
    pixels = np.hstack([below, np.minimum(below + 1, length - 1)]).astype(np.intp)
    return pixels, np.hstack([(1 - past) * counts, past * counts])


@replaces("MaxRoiPool")
def max_roi_pool(call: Call, x: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """A region is an image's number and two corners, which are rounded to pixels. An empty bin gives 0."""
    check_shape("rois", regions, len(regions), 5)
    height, width = call.attribute("pooled_shape")
    scaled = regions[:, 1:] * call.attribute("spatial_scale", 1.0)
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int).tolist()
    y = np.zeros((len(regions), x.shape[1], height, width), x.dtype)
    for pooled, image, (left, top, right, bottom) in zip(y, regions[:, 0].astype(int), corners, strict=True):
        stop_if_asked()
        if not 0 <= image < len(x):
            raise ValueError(f"a region is in image {image}, but there are {len(x)}")
        for row, rows in enumerate(_bins(top, bottom, height)):
            for column, columns in enumerate(_bins(left, right, width)):
                if (window := x[image, :, rows, columns]).size:
                    pooled[:, row, column] = window.max((1, 2))
    return y


def _bins(first: int, last: int, count: int) -> list[slice]:
    size = max(last - first + 1, 1)
    ends = ((first + i * size // count, first - (i + 1) * -size // count) for i in range(count))
    return [slice(max(start, 0), max(end, 0)) for start, end in ends]
