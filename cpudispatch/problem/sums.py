"""What the references share. They sum a block of the output at a time, so their memory is bounded."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .activation import Activation, activate

# Elements in one block of input or output. It bounds the temporaries, and keeps them near the L2 cache.
_BLOCK_ELEMENTS = 1 << 19

# Parts of the channels-last output, each as a slice of every axis but the last, with its sums of products.
Sums = Iterator[tuple[tuple[slice, ...], np.ndarray]]


def centred(array: np.ndarray, work: np.dtype, zero_point: Any) -> np.ndarray:
    """A contiguous array of the working type, less its zero point."""
    array = np.ascontiguousarray(array, work)
    return array - zero_point if np.any(zero_point) else array


def boxes(shape: tuple[int, ...], width: int) -> Iterator[tuple[slice, ...]]:
    """Cut `shape` into boxes that stay within the block size when each position holds `width` elements."""
    room = max(_BLOCK_ELEMENTS // max(width, 1), 1)
    cuts = []
    for extent in reversed(shape):
        step = min(extent, room)
        cuts.append([slice(start, min(start + step, extent)) for start in range(0, extent, step)])
        room //= step
    return itertools.product(*reversed(cuts))


def of_matrices(
    left: np.ndarray,
    right: np.ndarray,
    shape: tuple[int, ...],
    work: np.dtype,
    left_zero: Any,
    right_zero: Any,
) -> Sums:
    """A product whose result has this shape. A row of `left` may span several axes."""
    depth, columns = right.shape[-2:]
    right = np.broadcast_to(centred(right, work, right_zero), (*shape[:-2], depth, columns))
    for index in boxes(shape[:-1], max(depth, columns)):
        rows = centred(left[index], work, left_zero)
        yield index, rows.reshape(*rows.shape[: len(index)], depth) @ right[index[:-1]]


def requantized(
    total: np.ndarray,
    scale: Any,
    bounds: Any,
    bias: Any,
    residual: Any,
    activation: Activation,
    how: Any,
    dtype: np.dtype,
) -> np.ndarray:
    """Exact sums as 8 bits. Each step is rounded to float32 as in the kernels, so all give the same bits.

    `how` is the reciprocal of the output's scale, its zero point, and the residual's scale and zero point.
    With `bounds`, the scaled sums are first made whole numbers between those.
    """
    factor, zero, residual_scale, residual_zero = np.asarray(how, np.float32)
    with np.errstate(all="ignore"):
        y = total.astype(np.float32) * np.asarray(1 if scale is None else scale, np.float32)
        if bounds is not None:
            y = np.rint(np.clip(y, *bounds))
        if bias is not None:
            y += np.asarray(bias, np.float32)
        if residual is not None:
            y += (residual.astype(np.float32) - residual_zero) * residual_scale
        y = np.rint(activate(y, activation) * factor) + zero
    return np.fmin(np.fmax(y, np.iinfo(dtype).min), np.iinfo(dtype).max).astype(dtype)
