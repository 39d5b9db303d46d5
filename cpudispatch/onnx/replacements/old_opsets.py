"""Native operators whose older meaning the reference misses. It meets them in the bodies of loops."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..operators.registry import Call, normal_axes
from .registry import Function, amends


@amends("Softmax", "LogSoftmax")
def softmax(call: Call, original: Function, x: np.ndarray) -> Any:
    """Before opset 13 they ran over all axes from `axis` on."""
    if call.opset >= 13 or x.size == 0:
        return original(x)
    (first,) = normal_axes([call.attribute("axis", 1)], x.ndim)
    axes = tuple(range(first, x.ndim))
    shifted = x - x.max(axes, keepdims=True)
    powers = np.exp(shifted)
    total = powers.sum(axes, keepdims=True)
    return powers / total if call.node.operator == "Softmax" else shifted - np.log(total)


@amends("BatchNormalization")
def batch_normalization(call: Call, original: Function, x: np.ndarray, *statistics: np.ndarray) -> Any:
    """Before opset 14 only further outputs meant training. The original trains if it sees `momentum`."""
    if not 7 <= call.opset < 14 or any(call.node.outputs[1:]) or not call.attribute("spatial", 1):
        return original(x, *statistics)
    scale, bias, mean, variance = (array.reshape(-1, *[1] * (x.ndim - 2)) for array in statistics)
    return (x - mean) * (scale / np.sqrt(variance + call.attribute("epsilon", 1e-5))) + bias


@amends("ReduceLogSum", "ReduceLogSumExp")
def logarithm_of_sum(call: Call, original: Function, x: np.ndarray, *axes: Any) -> Any:
    """The original takes no integers."""
    if x.dtype.kind not in "iu":
        return original(x, *axes)
    return np.asarray(original(x.astype(np.float64), *axes)[0]).astype(x.dtype)
