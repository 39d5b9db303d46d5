"""Forms of operators that the reference misses or gets wrong."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..operators.registry import Call
from .registry import Function, amends


@amends("ReduceLogSum", "ReduceLogSumExp")
def logarithm_of_sum(call: Call, original: Function, x: np.ndarray, *axes: Any) -> Any:
    """The original takes no integers."""
    if x.dtype.kind not in "iu":
        return original(x, *axes)
    return np.asarray(original(x.astype(np.float64), *axes)[0]).astype(x.dtype)


@amends("QuantizeLinear")
def quantize(call: Call, original: Function, x: np.ndarray, scale: np.ndarray, *zero: Any) -> Any:
    """The original wraps what is too large for int32 before it saturates."""
    (y,) = original(x, scale, *zero)
    if "int" not in y.dtype.name:
        return y
    block, axis = call.attribute("block_size"), call.attribute("axis", 1)
    size = np.abs(scale.astype(np.float64))
    if block:
        size = size.repeat(block, axis).take(range(x.shape[axis]), axis)
    else:
        size = size.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if size.size > 1 else size.reshape(())
    return original(np.clip(x, -size * 2**20, size * 2**20).astype(x.dtype), scale, *zero)
