"""Operators that ONNX dropped or never adopted, and that ONNX Runtime still runs in the default domain."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..operators.registry import Call, normal_axes
from .registry import replaces


@replaces("MemcpyFromHost", "MemcpyToHost", widens=False)
def copy(call: Call, x: np.ndarray) -> np.ndarray:
    return x


@replaces("Affine")
def affine(call: Call, x: np.ndarray) -> np.ndarray:
    return x * call.attribute("alpha", 1.0) + call.attribute("beta", 0.0)


@replaces("Scale")
def scale(call: Call, x: np.ndarray) -> np.ndarray:
    return x * call.attribute("scale", 1.0)


@replaces("ScaledTanh", "ParametricSoftplus")
def scaled_activation(call: Call, x: np.ndarray) -> np.ndarray:
    alpha, beta = call.attribute("alpha"), call.attribute("beta")
    if alpha is None or beta is None:
        raise ValueError("it needs the attributes alpha and beta")
    return alpha * (np.tanh(beta * x) if call.node.operator == "ScaledTanh" else np.logaddexp(beta * x, 0))


@replaces("ImageScaler")
def scale_image(call: Call, x: np.ndarray) -> np.ndarray:
    bias = np.array(call.attribute("bias") or [0], x.dtype)
    if x.ndim != 4 or len(bias) not in (1, x.shape[1]):
        raise ValueError(f"it needs images with {len(bias)} channels, got shape {x.shape}")
    return x * call.attribute("scale", 1.0) + bias[:, None, None]


@replaces("Crop", widens=False)
def crop(call: Call, x: np.ndarray) -> np.ndarray:
    """`scale` is the size of the result, and then the right and bottom borders mean nothing."""
    border = call.attribute("border", [])
    if x.ndim != 4 or len(border) != 4:
        raise ValueError(f"it needs images and four borders, got shape {x.shape} and {border}")
    left, top, right, bottom = border
    height, width = call.attribute("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    y = x[:, :, top : top + height, left : left + width]
    if min(border) < 0 or y.shape[2:] != (height, width):
        raise ValueError(f"the crop does not fit images of shape {x.shape}")
    return y


@replaces("DynamicSlice", widens=False)
def dynamic_slice(call: Call, x: np.ndarray, starts: Any, ends: Any, axes: Any = None) -> np.ndarray:
    axes = normal_axes(range(len(starts)) if axes is None else axes.tolist(), x.ndim)
    ranges = dict(zip(axes, map(slice, starts.tolist(), ends.tolist()), strict=True))
    return x[tuple(ranges.get(axis, slice(None)) for axis in range(x.ndim))]


@replaces("SimplifiedLayerNormalization")
def rms_norm(call: Call, x: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (first,) = normal_axes([call.attribute("axis", -1)], x.ndim)
    squares = np.square(x, dtype=np.float64).mean(tuple(range(first, x.ndim)), keepdims=True)
    factor = 1 / np.sqrt(squares + call.attribute("epsilon", 1e-5))
    return (x * factor * scale).astype(scale.dtype), factor.astype(np.float32)


@replaces("MeanVarianceNormalization")
def standardize(call: Call, x: np.ndarray) -> np.ndarray:
    """It was adopted in opset 9, with `axes` in place of two flags."""
    usual = [0, 1, 2, 3] if call.attribute("across_channels") else [0, 2, 3]
    axes = tuple(normal_axes(call.attribute("axes", usual), x.ndim))
    centred = x - x.mean(axes, np.float64, keepdims=True)
    if call.attribute("normalize_variance", 1):
        centred /= np.sqrt(np.square(centred).mean(axes, keepdims=True)) + call.attribute("epsilon", 1e-9)
    return centred.astype(x.dtype)
