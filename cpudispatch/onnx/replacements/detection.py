"""MaxRoiPool, which pools whole pixels of regions."""

from __future__ import annotations

import numpy as np

from ...base.stopping import stop_if_asked
from ..operators.registry import Call, check_shape
from .registry import replaces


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
