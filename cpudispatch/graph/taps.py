"""Tables of what a pool or an interpolation reads along one axis."""

from __future__ import annotations

import numpy as np

from .limits import check_table_rows
from .ops import Taps


def pool_taps(
    length: int,
    outputs: int,
    kernel: int,
    stride: int,
    dilation: int,
    padding: tuple[int, int],
    *,
    count_padding: bool = False,
) -> Taps:
    """Each window without its padded taps, and the weight that makes its sum an average."""
    starts = np.arange(outputs) * stride - padding[0]

    def taps_before(limit: int) -> np.ndarray:
        return np.clip(-((starts - limit) // dilation), 0, kernel)

    skipped = taps_before(0)
    count = taps_before(length) - skipped
    # A last window that was added by rounding up may reach past the padding too. That part never counts.
    divisor = taps_before(length + padding[1]) if count_padding else count
    weights = 1 / np.maximum(divisor, 1)
    return Taps(starts + skipped * dilation, count, dilation, weights[:, None])


def linear_taps(length: int, coordinates: np.ndarray) -> Taps:
    """The one or two neighbours of each coordinate. Coordinates past an end take its value."""
    inside = np.clip(coordinates, 0, length - 1)
    first = np.floor(inside)
    fraction = inside - first
    weights = np.stack([1 - fraction, fraction], axis=1)
    return Taps(first.astype(np.int64), 1 + (fraction > 0), 1, weights)


def filter_taps(
    length: int, coordinates: np.ndarray, *, sharpness: float | None, stretch: float, exclude_outside: bool
) -> Taps:
    """Interpolation by a triangle, or by Keys' cubic with this `sharpness`.

    A filter that is widened by `stretch` shrinks an image without aliasing.
    """
    reach = int(np.ceil(stretch * (1 if sharpness is None else 2)))
    check_table_rows(len(coordinates) * reach)
    positions = np.floor(coordinates).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(positions - coordinates[:, None]) / stretch
    if sharpness is None:
        heights = np.maximum(1 - d, 0)
    else:
        near, far = (d - 1) * ((sharpness + 2) * d * d - d - 1), sharpness * (d - 1) * (d - 2) ** 2
        heights = np.where(d < 1, near, np.where(d < 2, far, 0))
    inside = np.clip(positions, 0, length - 1)
    if exclude_outside:
        heights[inside != positions] = 0
    first = inside[:, 0]
    # Taps past an end read the end's value, so their weights go to that tap.
    weights = np.zeros_like(heights)
    np.add.at(weights, (np.arange(len(first))[:, None], inside - first[:, None]), heights)
    return Taps(first, inside[:, -1] - first + 1, 1, weights / weights.sum(axis=1, keepdims=True))
