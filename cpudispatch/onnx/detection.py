"""Whole-array versions of operators that `onnx.reference` runs element by element.

Detection models end in these, and would spend ten times as long there as in all their convolutions.
The reference takes the classes in place of its own, by name.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_roi_align, op_scatternd


class NonMaxSuppression(OpRun):
    op_domain = ""

    def _run(  # type: ignore[override]
        self,
        boxes: np.ndarray,
        scores: np.ndarray,
        most: Any = None,
        overlap_limit: Any = None,
        score_limit: Any = None,
        center_point_box: int = 0,
    ) -> tuple[Any, ...]:
        first, second = boxes[..., :2], boxes[..., 2:]
        if center_point_box:
            first, second = first - second / 2, first + second / 2
        low, high = np.minimum(first, second), np.maximum(first, second)
        corners = np.stack([*np.moveaxis(low, -1, 0), *np.moveaxis(high, -1, 0), (high - low).prod(-1)], 1)
        chosen = []
        for image, label in np.ndindex(scores.shape[:2]):
            own = scores[image, label]
            order = np.flatnonzero(own > _number(score_limit, -math.inf))
            order = order[np.argsort(-own[order], kind="stable")]
            kept = _suppress(corners[image][:, order], _number(most, 0), _number(overlap_limit, 0))
            chosen += [(image, label, box) for box in order[kept]]
        return (np.array(chosen, np.int64).reshape(-1, 3),)


def _number(given: np.ndarray | None, default: float) -> Any:
    return default if given is None or given.size == 0 else given.flat[0]


def _suppress(corners: np.ndarray, most: int, overlap_limit: float) -> list[int]:
    """The boxes that no better one overlaps too much. `corners` has a column for each box, best first."""
    remaining = np.arange(corners.shape[1])
    kept: list[int] = []
    while remaining.size and len(kept) < most:
        kept.append(remaining[0])
        best, corners, remaining = corners[:, :1], corners[:, 1:], remaining[1:]
        sides = np.maximum(np.minimum(corners[2:4], best[2:4]) - np.maximum(corners[:2], best[:2]), 0)
        shared = sides[0] * sides[1]
        goes = shared / (corners[4] + best[4] - shared) > overlap_limit
        if goes.any():
            corners, remaining = corners[:, ~goes], remaining[~goes]
    return kept


class GatherND(OpRun):
    op_domain = ""

    def _run(self, data: np.ndarray, indices: np.ndarray, batch_dims: int = 0) -> tuple[Any, ...]:  # type: ignore[override]
        batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
        return (np.asarray(data[(*batch, *np.moveaxis(indices, -1, 0))], data.dtype),)


class ScatterND(op_scatternd.ScatterND):
    op_domain = ""

    def _run(self, data: Any, indices: Any, updates: Any, reduction: Any = None) -> tuple[Any, ...]:  # type: ignore[override]
        if reduction not in (None, "none") or indices.shape[-1] == 0:
            return super()._run(data, indices, updates, reduction=reduction)
        result = data.copy()
        result[tuple(np.moveaxis(indices, -1, 0))] = updates
        return (result,)


class RoiAlign(op_roi_align.RoiAlign):
    """An average of bilinear samples is one matrix from each side of the region."""

    op_domain = ""

    def _run(self, x: np.ndarray, regions: np.ndarray, images: np.ndarray, **options: Any) -> tuple[Any, ...]:  # type: ignore[override]
        if self.run_params["opsets"][""] < 16:
            options["coordinate_transformation_mode"] = "output_half_pixel"
        if options["mode"] != "avg":
            return super()._run(x, regions, images, **options)
        bins = options["output_height"], options["output_width"]
        is_shifted = options["coordinate_transformation_mode"] == "half_pixel"
        y = np.empty((len(regions), x.shape[1], *bins), x.dtype)
        for result, region, image in zip(y, regions * options["spatial_scale"], images, strict=True):
            starts, extents = region[1::-1] - 0.5 * is_shifted, region[:1:-1] - region[1::-1]
            extents = extents if is_shifted else np.maximum(extents, 1)
            axes = zip(starts, extents, bins, x.shape[2:], strict=True)
            (rows, down), (columns, across) = (_averaging(*axis, options["sampling_ratio"]) for axis in axes)
            result[...] = down.astype(x.dtype) @ x[image, :, rows, columns] @ across.T.astype(x.dtype)
        return (y,)


def _averaging(start: float, extent: float, bins: int, length: int, samples: int) -> tuple[slice, np.ndarray]:
    """Along one axis: the part of the image that is read, and each bin's weights for it."""
    samples = samples if samples > 0 else max(math.ceil(extent / bins), 0)
    if samples == 0:
        return slice(0), np.zeros((bins, 0))
    positions = start + (np.arange(bins * samples) + 0.5) * extent / (bins * samples)
    inside = np.clip(positions, 0, length - 1)
    first, stop = math.floor(inside.min()), math.ceil(inside.max()) + 1
    weights = np.maximum(1 - np.abs(inside[:, None] - np.arange(first, stop)), 0)
    weights[(positions < -1) | (positions > length)] = 0
    return slice(first, stop), weights.reshape(bins, samples, -1).mean(axis=1)


DETECTION: list[type[OpRun]] = [GatherND, NonMaxSuppression, RoiAlign, ScatterND]
