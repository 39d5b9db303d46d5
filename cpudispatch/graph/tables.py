"""The functions that make a plan's tables for each new shape.

A stored plan names them, so a start from one imports this module. It must import nothing but NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Coordinates = tuple[Callable[..., np.ndarray], tuple[Any, ...]]
"""A function and its arguments, which give the place in the input of each output position."""


def runs_inside(
    low: int, high: int, outputs: int, kernel: int, stride: int, dilation: int, before: int
) -> np.ndarray:
    """The first tap of each window that is from `low` up to `high`, and how many are."""
    starts = np.arange(-before, outputs * stride - before, stride)
    skipped, end = np.minimum(np.maximum(-((starts - [[low], [high]]) // dilation), 0), kernel)
    return np.array([starts + skipped * dilation, end - skipped]).T


def shares(*window: int) -> np.ndarray:
    return 1 / np.maximum(runs_inside(*window)[:, 1], 1)


def adaptive_runs(length: int, outputs: int) -> np.ndarray:
    edges = np.arange(outputs + 1) * length
    starts, ends = edges[:-1] // outputs, -(-edges[1:] // outputs)
    return np.array([starts, ends - starts]).T


def adaptive_shares(length: int, outputs: int) -> np.ndarray:
    return 1 / adaptive_runs(length, outputs)[:, 1]


class ResizeFilter(NamedTuple):
    """A triangle, or Keys' cubic with this `sharpness`. Widened by `stretch`, it shrinks without aliasing."""

    sharpness: float | None
    stretch: float
    exclude_outside: bool

    @property
    def reach(self) -> int:
        return math.ceil(self.stretch * (1 if self.sharpness is None else 2))


def interpolation(part: int, length: int, places: Coordinates, kind: ResizeFilter | None) -> np.ndarray:
    """The runs (part 0) or the weights (part 1)."""
    coordinates = places[0](*places[1])
    return (_filtered(length, coordinates.astype(float), kind) if kind else _linear(length, coordinates))[
        part
    ]


def _linear(length: int, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates past an end take its value."""
    fraction, first = np.modf(np.minimum(np.maximum(coordinates, 0), length - 1))
    return np.array([first, 1 + (fraction > 0)]).T, np.array([1 - fraction, fraction]).T


def _filtered(length: int, coordinates: np.ndarray, kind: ResizeFilter) -> tuple[np.ndarray, np.ndarray]:
    sharpness, reach = kind.sharpness, kind.reach
    positions = np.floor(coordinates).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(positions - coordinates[:, None]) / kind.stretch
    if sharpness is None:
        heights = np.maximum(1 - d, 0)
    else:
        near, far = (d - 1) * ((sharpness + 2) * d * d - d - 1), sharpness * (d - 1) * (d - 2) ** 2
        heights = np.where(d < 1, near, np.where(d < 2, far, 0))
    inside = np.clip(positions, 0, length - 1)
    if kind.exclude_outside:
        heights[inside != positions] = 0
    first = inside[:, 0]
    # Taps past an end read the end's value, so their weights go to that tap.
    weights = np.zeros_like(heights)
    np.add.at(weights, (np.arange(len(first))[:, None], inside - first[:, None]), heights)
    return np.array([first, inside[:, -1] - first + 1]).T, weights / weights.sum(axis=1, keepdims=True)


# As in ONNX Runtime, a coordinate this near to a half counts as one.
_TIE = 1e-6
ROUNDING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5 - _TIE),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def nearest(rounding: str, transformation: str, length: int, size: int, scale: float | None) -> np.ndarray:
    coordinates = source_coordinates(transformation, length, size, scale).astype(float)
    return np.minimum(np.maximum(ROUNDING[rounding](coordinates), 0), length - 1)


def source_coordinates(transformation: str, length: int, size: int, scale: float | None) -> np.ndarray:
    """Where in the input each output position lies.

    ONNX Runtime computes these in float32, and a coordinate near a half picks another nearest neighbour
    otherwise. Only an axis so long that float32 would lose whole positions gets more digits.
    """
    real: Any = np.float32 if max(length, size) < 2**20 else np.float64
    x, factor = np.arange(size, dtype=real), real(size / length if scale is None else scale)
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
    raise LookupError(transformation)


def padded_positions(length: int, padding: tuple[int, int], mode: Any) -> np.ndarray:
    return np.pad(np.arange(length), padding, mode)


def block_numbers(length: int, block: int) -> np.ndarray:
    return np.arange(length) // block
