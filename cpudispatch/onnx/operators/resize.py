"""Resize and its forerunner Upsample, with nearest, linear and cubic interpolation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...graph.builder import GraphBuilder, resized
from ...graph.limits import check_fits_memory, check_table_rows
from ...graph.taps import filter_taps, linear_taps
from ...graph.tensors import Tensor
from .registry import FLOATS, STORABLE, Call, Declined, normal_axes, operator

# As in ONNX Runtime, a coordinate this near to a half counts as one.
_TIE = 1e-6
_ROUNDING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5 - _TIE),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operator("Resize", "Upsample", types=STORABLE, settings=(1, 2, 3))
def resize(g: GraphBuilder, call: Call) -> Tensor:
    x, mode = call.x, call.attribute("mode", "nearest")
    blends = mode in ("linear", "bilinear", "cubic") and x.dtype.name in FLOATS
    if x.size == 0 or not (blends or mode == "nearest"):
        raise Declined
    default = "half_pixel" if call.opset >= 11 else "asymmetric"
    transformation = call.attribute("coordinate_transformation_mode", default)

    targets = _targets(call)
    check_fits_memory(resized(x.shape, {axis: size for axis, (size, _) in targets.items()}), x.dtype)
    positions, taps = {}, {}
    for axis, (size, scale) in targets.items():
        length = x.shape[axis]
        check_table_rows(size)
        coordinates = _coordinates(transformation, length, size, scale)
        if size == length and scale == 1:
            continue
        if not blends:
            # Before opset 11 the rounding went by the direction.
            default = "round_prefer_floor" if call.opset >= 11 else "floor" if scale >= 1 else "ceil"
            rounding = call.attribute("nearest_mode", default)
            if rounding not in _ROUNDING:
                raise ValueError(f"nearest_mode must be one of {', '.join(_ROUNDING)}, got {rounding!r}")
            positions[axis] = np.clip(_ROUNDING[rounding](coordinates.astype(float)), 0, length - 1).astype(
                np.int64
            )
        elif size and (mode == "cubic" or call.attribute("antialias")):
            taps[axis] = filter_taps(
                length,
                coordinates.astype(float),
                sharpness=call.attribute("cubic_coeff_a", -0.75) if mode == "cubic" else None,
                stretch=max(1 / scale, 1) if call.attribute("antialias") else 1,
                exclude_outside=bool(call.attribute("exclude_outside")),
            )
        else:
            taps[axis] = linear_taps(length, coordinates)
    return g.window(x, "blend", taps) if blends else g.take(x, positions)


def _targets(call: Call) -> dict[int, tuple[int, float]]:
    """The new length and the scale of each axis that is named."""
    shape = call.x.shape
    axes = normal_axes(call.attribute("axes") or range(len(shape)), len(shape))
    lengths = [shape[axis] for axis in axes]
    scales, sizes = call.setting(2 if call.opset >= 11 else 1, "scales"), call.setting(3)
    if call.opset < 7:
        scales = [1, 1, call.attribute("height_scale"), call.attribute("width_scale")]
    given = sizes or scales
    if not given or len(given) != len(axes) or not all(0 < number < math.inf for number in given):
        raise ValueError(f"scales or sizes must be {len(axes)} positive numbers, got {given}")
    if sizes:
        scales = [size / length for size, length in zip(sizes, lengths, strict=True)]
        policy = call.attribute("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
            sizes = [int(scales[0] * length + 0.5) for length in lengths]
    else:
        scales = given
        sizes = [_scaled_length(length, scale) for length, scale in zip(lengths, scales, strict=True)]
    return dict(zip(axes, zip(sizes, scales, strict=True), strict=True))


def _scaled_length(length: int, scale: float) -> int:
    """A fraction is multiplied in float32, as in ONNX Runtime, so that 0.7 times 10 is 7."""
    return int(np.float32(scale) * np.float32(length)) if scale % 1 else int(scale) * length


def _coordinates(transformation: str, length: int, size: int, scale: float) -> np.ndarray:
    """Where in the input each output position lies.

    ONNX Runtime computes these in float32, and a coordinate near a half picks another nearest neighbour
    otherwise. Only an axis so long that float32 would lose whole positions gets more digits.
    """
    real: Any = np.float32 if max(length, size) < 2**20 else np.float64
    x, factor = np.arange(size, dtype=real), real(scale)
    match transformation:
        case "asymmetric":
            return x / factor
        case "align_corners":
            return x * (length - 1) / max(size - 1, 1)
        case "tf_half_pixel_for_nn":
            return (x + 0.5) / factor
        case "pytorch_half_pixel" if size == 1:
            return x
        case "half_pixel" | "pytorch_half_pixel":
            return (x + 0.5) / factor - 0.5
        case "half_pixel_symmetric":
            return length / 2 * (1 - size / (factor * length)) + (x + 0.5) / factor - 0.5
    raise Declined
