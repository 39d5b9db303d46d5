"""The linear filters of `scipy.ndimage`, with its arguments and its results. See docs/filters.md."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..base import arrays
from . import recipes
from .arguments import checked_axes, checked_output, for_each, real
from .running import delivered, filtered, with_weights

__all__ = [
    "convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter", "gaussian_filter1d",
    "gaussian_gradient_magnitude", "gaussian_laplace", "laplace", "prewitt", "sobel", "uniform_filter",
    "uniform_filter1d",
]  # fmt: skip

_MOST_CROSSED = 3  # axes of a Laplacian that are one window


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> np.ndarray:
    """Sum each element's neighbourhood times `weights`, which has an axis for each of `axes`.

    >>> correlate([[1, 2, 3]], [[1, 0, 10]], mode="constant")
    array([[20, 31,  2]])
    """
    return with_weights(recipes.dense, input, weights, output, cval, axes, mode, origin, is_flipped=False)


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> np.ndarray:
    """`correlate` with the weights reversed.

    >>> convolve([[1, 2, 3]], [[1, 0, 10]], mode="constant")
    array([[ 2, 13, 20]])
    """
    return with_weights(recipes.dense, input, weights, output, cval, axes, mode, origin, is_flipped=True)


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> np.ndarray:
    """`correlate` along one axis.

    >>> correlate1d([1, 2, 3], [1, 10], mode="wrap")
    array([13, 21, 32])
    """
    return with_weights(recipes.line, input, weights, output, cval, axis, mode, origin, is_flipped=False)


def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> np.ndarray:
    """`convolve` along one axis.

    >>> convolve1d([1, 2, 3], [1, 10], mode="wrap")
    array([12, 23, 31])
    """
    return with_weights(recipes.line, input, weights, output, cval, axis, mode, origin, is_flipped=True)


def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> np.ndarray:
    """Blur with a Gaussian, or with its derivative of this `order`. Each may be given for each of `axes`.

    >>> gaussian_filter(np.uint8([[0, 0, 200, 0, 0]]), 1)
    array([[11, 48, 79, 48, 11]], dtype=uint8)
    """
    return filtered(recipes.gaussian, input, output, cval, axes, sigma, order, mode, radius, truncate)


def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> np.ndarray:
    """`gaussian_filter` along one axis.

    >>> gaussian_filter1d([0, 0, 200, 0, 0], 1, radius=1)
    array([ 0, 54, 90, 54,  0])
    """
    return filtered(recipes.gaussian_line, input, output, cval, axis, sigma, order, mode, radius, truncate)


def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> np.ndarray:
    """The mean of a box around each element.

    >>> uniform_filter([[0, 9, 0, 0]], (1, 3))
    array([[3, 3, 3, 0]])
    """
    return filtered(recipes.box, input, output, cval, axes, size, mode, origin)


def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> np.ndarray:
    """`uniform_filter` along one axis.

    >>> uniform_filter1d([0.0, 1, 0, 0], 2)
    array([0. , 0.5, 0.5, 0. ])
    """
    return filtered(recipes.box_line, input, output, cval, axis, size, mode, origin)


def sobel(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> np.ndarray:
    """The central difference along `axis`, smoothed by 1, 2, 1 along each other axis.

    >>> sobel([[0, 0, 1, 1]])
    array([[0, 4, 4, 0]])
    """
    return filtered(recipes.edges, input, output, cval, axis, mode, 2)


def prewitt(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> np.ndarray:
    """As `sobel`, but smoothed by 1, 1, 1.

    >>> prewitt([[0, 0, 1, 1]])
    array([[0, 3, 3, 0]])
    """
    return filtered(recipes.edges, input, output, cval, axis, mode, 1)


def laplace(
    input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None
) -> np.ndarray:
    """The sum of the second differences along `axes`.

    >>> laplace([0, 0, 1, 0, 0])
    array([ 0,  1, -2,  1,  0])
    """
    x = arrays.as_array(input, "input")
    axes, result = checked_axes(axes, x.ndim), checked_output(output, x, x.dtype.kind == "c")[1]
    # Where the terms are truncated one by one, one window would give another result.
    is_exact = x.dtype.kind in "iu" and result.kind != "b" and real(np.real(cval), "cval") % 1 == 0
    if 0 < len(axes) <= _MOST_CROSSED and (is_exact or result.kind in "fc"):
        return filtered(recipes.cross, x, output, cval, axes, for_each(mode, len(axes), "mode"))
    return _summed(
        lambda axis, own: correlate1d(x, [1, -2, 1], axis, result, own, cval), x, output, mode, axes
    )


def gaussian_laplace(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    truncate: float = 4.0,
    radius: Any = None,
) -> np.ndarray:
    """The sum of the Gaussian's second derivatives along `axes`.

    >>> gaussian_laplace([0, 0, 100, 0, 0], 1)
    array([ 19,   0, -39,   0,  19])
    """
    x = arrays.as_array(input, "input")
    axes = checked_axes(axes, x.ndim)
    by_axis = dict(zip(axes, for_each(sigma, len(axes), "sigma"), strict=True))
    sigma = [by_axis.get(axis, 0) for axis in range(x.ndim)] if len(axes) < x.ndim else sigma
    return _summed(_derivative(x, sigma, 2, output, cval, truncate, radius), x, output, mode, axes)


def gaussian_gradient_magnitude(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    truncate: float = 4.0,
    radius: Any = None,
) -> np.ndarray:
    """The length of the vector of the Gaussian's derivatives along `axes`.

    >>> gaussian_gradient_magnitude([0, 0, 100, 0, 0], 1)
    array([ 9, 24,  0, 24,  9])
    """
    x = arrays.as_array(input, "input")
    derivative = _derivative(x, sigma, 1, output, cval, truncate, radius)
    y = _summed(lambda *place: np.multiply(d := derivative(*place), d, out=d), x, output, mode, axes)
    return np.sqrt(y, out=y, casting="unsafe") if checked_axes(axes, x.ndim) else y


def _derivative(
    x: np.ndarray, sigma: Any, order: int, output: Any, cval: Any, truncate: float, radius: Any
) -> Callable[..., np.ndarray]:
    result = checked_output(output, x, x.dtype.kind == "c")[1]

    def along(axis: int, mode: str) -> np.ndarray:
        orders = [order * (own == axis) for own in range(x.ndim)]
        return gaussian_filter(x, sigma, orders, result, mode, cval, truncate, radius=radius)

    return along


def _summed(term: Callable[..., np.ndarray], x: np.ndarray, output: Any, mode: Any, axes: Any) -> np.ndarray:
    """Of `term(axis, mode)` over the axes, in the result's type."""
    (out, result), axes = checked_output(output, x, x.dtype.kind == "c"), checked_axes(axes, x.ndim)
    terms = map(term, axes, for_each(mode, len(axes), "mode"))
    y = next(terms) if axes else x.astype(result)
    for other in terms:
        y += other
    return delivered(y, out)
