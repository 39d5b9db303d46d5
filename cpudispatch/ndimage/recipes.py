"""Each filter as its passes, from the rank of the array and the filter's own arguments."""

import math
from typing import Any

import numpy as np
from numpy.polynomial.hermite_e import hermeval

from ..base.arguments import check_elements
from .arguments import FilterError, checked_axes, checked_mode, for_each, reach_before, real, whole
from .passes import Pass

_NO_SIGMA = 1e-15  # SciPy leaves an axis alone up to this
_MAX_TAPS = 1 << 26

Weights = tuple[tuple[int, ...], bytes]  # a shape and its float64 values, which are quick to look up


def _axis(axis: Any, rank: int) -> int:
    return checked_axes([axis], rank)[0]


def _short(taps: int) -> int:
    if taps > _MAX_TAPS:
        raise FilterError(f"a filter has at most {_MAX_TAPS} taps along an axis, got {taps}")
    return taps


def line(rank: int, packed: Weights, axis: Any, mode: Any, origin: Any, is_flipped: bool) -> list[Pass]:
    weights = np.frombuffer(packed[1]).reshape(packed[0])
    if weights.ndim != 1 or not weights.size:
        raise FilterError(f"no filter weights given: they must have one axis, got shape {weights.shape}")
    before = reach_before(len(weights), origin, is_flipped=is_flipped)
    taps = weights[:: -1 if is_flipped else 1]
    return [Pass.along(rank, _axis(axis, rank), taps, before, checked_mode(mode))]


def dense(rank: int, packed: Weights, axes: Any, mode: Any, origin: Any, is_flipped: bool) -> list[Pass]:
    axes, weights = checked_axes(axes, rank), np.frombuffer(packed[1]).reshape(packed[0])
    if weights.ndim != len(axes) or not weights.size:
        raise FilterError(f"weights must have {len(axes)} axes and not be empty, got shape {weights.shape}")
    # As in SciPy, the weights' axes are in ascending order, however `axes` lists them.
    taps = np.expand_dims(weights, tuple(axis for axis in range(rank) if axis not in axes))
    origins = dict(
        zip(axes if len(axes) < rank else range(rank), for_each(origin, len(axes), "origin"), strict=True)
    )
    before = [
        reach_before(n, origins.get(axis, 0), is_flipped=is_flipped) for axis, n in enumerate(taps.shape)
    ]
    # SciPy leaves out all taps that are this small, and NaN.
    taps = np.where(np.abs(taps) > np.finfo(np.float64).eps, taps, 0)
    return [Pass(np.flip(taps) if is_flipped else taps, before, [checked_mode(mode)] * rank, skips=True)]


def gaussian_line(
    rank: int, axis: Any, sigma: Any, order: Any, mode: Any, radius: Any, truncate: Any
) -> list[Pass]:
    """A derivative of the Gaussian is the Gaussian times a Hermite polynomial."""
    sigma, truncate, order = real(sigma, "sigma"), real(truncate, "truncate"), whole(order, "order", 0)
    if not (math.isfinite(sigma * truncate) and sigma):
        raise FilterError(f"sigma and truncate must be finite, and sigma not 0; got {sigma} and {truncate}")
    radius = whole(int(truncate * sigma + 0.5) if radius is None else radius, "the radius", 0)
    places = (np.arange(_short(2 * radius + 1)) - radius) / sigma
    bell = np.exp(-0.5 * places**2)
    taps = bell / bell.sum() * hermeval(places, [0] * order + [1]) / sigma**order
    return [Pass.along(rank, _axis(axis, rank), taps, radius, checked_mode(mode))]


def gaussian(
    rank: int, axes: Any, sigma: Any, order: Any, mode: Any, radius: Any, truncate: Any
) -> list[Pass]:
    axes, given = checked_axes(axes, rank), {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    rows = zip(axes, *(for_each(value, len(axes), name) for name, value in given.items()), strict=True)
    blurred = [row for row in rows if real(row[1], "sigma") > _NO_SIGMA]
    return [gaussian_line(rank, *row, truncate)[0] for row in blurred]  # type: ignore[call-arg]


def box_line(rank: int, axis: Any, size: Any, mode: Any, origin: Any) -> list[Pass]:
    taps = np.ones(_short(whole(size, "the filter's size", 1)))
    return [
        Pass.along(rank, _axis(axis, rank), taps, reach_before(size, origin), checked_mode(mode), size > 1)
    ]


def box(rank: int, axes: Any, size: Any, mode: Any, origin: Any) -> list[Pass]:
    axes, given = checked_axes(axes, rank), {"size": size, "mode": mode, "origin": origin}
    rows = zip(axes, *(for_each(value, len(axes), name) for name, value in given.items()), strict=True)
    return [
        box_line(rank, axis, n if math.isinf(n) else int(n), own, shift)[0]
        for axis, n, own, shift in rows
        if real(n, "size") > 1
    ]


def edges(rank: int, axis: Any, mode: Any, middle: int) -> list[Pass]:
    """A difference along `axis`, and then a smoothing along each other one."""
    axis, modes = _axis(axis, rank), for_each(mode, rank, "mode")
    taps = {axis: [-1.0, 0, 1]} | {other: [1.0, middle, 1] for other in range(rank) if other != axis}
    return [
        Pass.along(rank, own, np.array(three), 1, checked_mode(modes[own])) for own, three in taps.items()
    ]


def cross(rank: int, axes: list[int], modes: list[Any]) -> list[Pass]:
    """The sum of the second differences along these axes."""
    by_axis = {axis: checked_mode(mode) for axis, mode in zip(axes, modes, strict=True)}
    taps = np.zeros(check_elements(tuple(3 if axis in axes else 1 for axis in range(rank)), "the window"))
    centre = [n // 2 for n in taps.shape]
    for axis in axes:
        through: Any = *centre[:axis], slice(None), *centre[axis + 1 :]
        taps[through] += [1, -2, 1]
    return [Pass(taps, centre, [by_axis.get(axis, "reflect") for axis in range(rank)], skips=True)]
