"""Running a recipe on an array, with SciPy's rules for `output` and for complex numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..base import arrays, capacity
from ..base.dtypes import as_dtype
from ..functional.calls import remember
from .arguments import FilterError, checked_output, real
from .passes import Pass, PreparedPass, stages
from .recipes import Weights

Recipe = Callable[..., list[Pass]]
_BYTE = np.dtype(np.uint8)


@remember
def _stages(
    recipe: Recipe, shape: tuple[int, ...], dtype: np.dtype, result: np.dtype, fill: Any, *arguments: Any
) -> list[PreparedPass]:
    fill, passes = real(fill, "cval"), recipe(len(shape), *arguments)
    if passes and not shape:
        raise FilterError("input must have at least one axis")
    return list(stages(shape, as_dtype(dtype, "the type of input"), result, passes, fill))


def filtered(recipe: Recipe, input: Any, output: Any, fill: Any, *arguments: Any) -> np.ndarray:
    """`recipe(rank, *arguments)` gives real passes."""
    x = arrays.as_array(input, "input")
    out, result = checked_output(output, x, x.dtype.kind == "c")
    if result.kind in "cb":
        if result.kind == "b":
            y = filtered(recipe, x, _BYTE, fill, *arguments) != 0
        else:
            y = np.zeros(x.shape, result)
            y.real = filtered(recipe, x.real, y.real.dtype, np.real(fill), *arguments)
            if x.dtype.kind == "c":
                y.imag = filtered(recipe, x.imag, y.real.dtype, np.imag(fill), *arguments)
        return delivered(y, out)
    x = x.astype(_BYTE) if x.dtype.kind == "b" else x
    found = _stages((recipe, x.shape, x.dtype, result), (fill, *arguments))
    if not (found and x.size):
        return delivered(x.astype(result), out)
    y = capacity.contiguous(x, found[0].runner.impl.node.dtype, "input")
    for runner, constants in found[:-1]:
        y = runner.run(None, y, *constants)
    return found[-1].runner.run(out, y, *found[-1].constants)


def with_weights(
    recipe: Recipe, input: Any, weights: Any, output: Any, fill: Any, *arguments: Any, is_flipped: bool
) -> np.ndarray:
    """A correlation conjugates complex weights, and a convolution does not."""
    weights = arrays.as_array(weights, "weights")
    if weights.dtype.kind not in "biufcO":
        as_dtype(weights.dtype, "the type of weights")
    if weights.dtype.kind != "c":
        return filtered(recipe, input, output, fill, _packed(weights), *arguments, is_flipped)
    x = arrays.as_array(input, "input")
    out, result = checked_output(output, x, True)
    if np.iscomplexobj(fill) and x.dtype.kind != "c":
        raise FilterError(f"cval must be a real number for a real input, got {fill!r}")
    parts = weights.real, weights.imag if is_flipped else -weights.imag
    y, turned = (filtered(recipe, x, result, fill, _packed(part), *arguments, is_flipped) for part in parts)
    y.real -= turned.imag
    y.imag += turned.real
    return delivered(y, out)


def _packed(weights: np.ndarray) -> Weights:
    return weights.shape, weights.astype(np.float64, copy=False).tobytes()


def delivered(y: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        return y
    out[...] = y
    return out
