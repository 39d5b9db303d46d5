"""Resize and its forerunner Upsample, with nearest, linear and cubic interpolation."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...base.symbols import is_symbolic
from ...graph import tables
from ...graph.builder import INT64, GraphBuilder
from ...graph.limits import check_fits_memory, check_table_rows
from ...graph.tables import ResizeFilter
from ...graph.taps import interpolation_taps
from ...graph.tensors import Tensor, resized
from .registry import FLOATS, STORABLE, Call, Declined, normal_axes, operator


@operator("Resize", "Upsample", types=STORABLE, settings=(1, 2, 3))
def resize(g: GraphBuilder, call: Call) -> Tensor:
    x, mode = call.x, call.attribute("mode", "nearest")
    blends = mode in ("linear", "bilinear", "cubic")
    if blends and x.dtype.kind in "iu":
        y = resize(
            g, call.like("Resize", g.cast(x, np.promote_types(x.dtype, np.float32)), *call.optionals(1, 4))
        )
        limits = np.iinfo(x.dtype)
        # The reference rounds. Before opset 11 there is only ONNX Runtime to go by, which truncates.
        y = g.apply("round", y) if call.opset >= 11 else y
        return g.cast(g.apply("clip", y, limits.min, min(limits.max, 2**63 - 1024)), x.dtype)
    blends = blends and x.dtype.name in FLOATS
    if x.size == 0 or not (blends or mode == "nearest"):
        raise Declined
    default = "half_pixel" if call.opset >= 11 else "asymmetric"
    transformation = call.attribute("coordinate_transformation_mode", default)

    try:
        tables.source_coordinates(transformation, 1, 1, 1)
    except LookupError:
        raise Declined from None

    # Each of these serves one mode, or an axis that changes, and is asked for there. The last two serve only
    # tf_crop_and_resize.
    call.dismiss("antialias", "cubic_coeff_a", "exclude_outside", "nearest_mode", "extrapolation_value")
    if call.opset >= 11:
        call.dismiss(1)

    targets = _targets(call)
    check_fits_memory(resized(x.shape, {axis: size for axis, (size, _) in targets.items()}), x.dtype)
    repeats, taps = {}, {}
    for axis, (size, scale) in sorted(targets.items(), reverse=True):
        length = x.shape[axis]
        check_table_rows(size)
        if scale in (None, 1) and size == length:
            continue
        geometry = (transformation, length, size, scale)
        if blends:
            kind = _filter(call, size / length if scale is None and call.attribute("antialias") else scale)
            taps[axis] = interpolation_taps(
                g, length, size, (tables.source_coordinates, geometry), x.dtype, kind
            )
            continue
        rounding = _rounding(call, scale)
        if times := _repeats(rounding, *geometry):
            repeats[axis] = times
        else:
            x = g.gather(x, g.table(tables.nearest, (size,), INT64, rounding, *geometry), axis)
    return g.window(x, "blend", taps) if blends else g.repeat(x, repeats) if repeats else x


def _filter(call: Call, scale: Any) -> ResizeFilter | None:
    is_cubic, antialias = call.attribute("mode") == "cubic", call.attribute("antialias")
    if not (is_cubic or antialias):
        return None
    sharpness = call.attribute("cubic_coeff_a", -0.75) if is_cubic else None
    return ResizeFilter(
        sharpness, max(1 / scale, 1) if antialias else 1, bool(call.attribute("exclude_outside"))
    )


def _rounding(call: Call, scale: Any) -> str:
    """Before opset 11 it went by the direction."""
    default = "round_prefer_floor" if call.opset >= 11 else "floor" if scale >= 1 else "ceil"
    rounding = call.attribute("nearest_mode", default)
    if rounding not in tables.ROUNDING:
        raise ValueError(f"nearest_mode must be one of {', '.join(tables.ROUNDING)}, got {rounding!r}")
    return rounding


def _repeats(rounding: str, transformation: str, length: int, size: int, scale: float | None) -> int:
    """How often each element comes in a row, if that is all that happens. Otherwise 0."""
    times = size // length
    if is_symbolic(times) or not times or size != times * length or scale not in (None, times):
        return 0
    if is_symbolic(length):
        if transformation == "align_corners":
            return 0
        length = 3  # the other transformations treat every inner element alike
    positions = tables.nearest(rounding, transformation, length, length * times, scale)
    return times if np.array_equal(positions, np.arange(length).repeat(times)) else 0


def _targets(call: Call) -> dict[int, tuple[int, float | None]]:
    """The new length of each axis that is named, and its scale unless that is the ratio of the lengths."""
    shape = call.x.shape
    axes = normal_axes(call.attribute("axes") or range(len(shape)), len(shape))
    lengths = [shape[axis] for axis in axes]
    scales: Any = call.setting(2 if call.opset >= 11 else 1, "scales")
    sizes = call.sizes(3)
    if call.opset < 7:
        scales = [1, 1, call.attribute("height_scale"), call.attribute("width_scale")]
    given = sizes or scales
    if not given or len(given) != len(axes) or not all(0 < number < 2**63 for number in given):
        raise ValueError(f"scales or sizes must be {len(axes)} positive numbers, got {given}")
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if not sizes:
        sizes = [_scaled_length(length, scale) for length, scale in zip(lengths, scales, strict=True)]
    elif policy == "stretch":
        scales = [None] * len(axes)
    else:
        scales = [size / length for size, length in zip(sizes, lengths, strict=True)]
        scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
        sizes = [int(scales[0] * length + 0.5) for length in lengths]
    return dict(zip(axes, zip(sizes, scales, strict=True), strict=True))


def _scaled_length(length: int, scale: float) -> int:
    """A fraction is multiplied in float32, as in ONNX Runtime, so that 0.7 times 10 is 7."""
    top, bottom = float(scale).as_integer_ratio()
    if bottom == 1 or length * top <= 2**24:  # nothing is rounded
        return length * top // bottom
    return int(np.float32(scale) * np.float32(int(length)))
