"""The activations that a node can fuse, the one normal spelling of each, and what each computes."""

import math
from numbers import Real
from typing import Any

import numpy as np

from ..errors import ArgumentError, ArgumentTypeError

# None, one of NAMES, ("leaky_relu", slope) or ("clip", low, high). The constants are Python floats.
Activation = str | tuple[Any, ...] | None

NAMES = ("relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "hardswish")

_CHOICES = ", ".join(map(repr, NAMES)) + ", ('leaky_relu', slope) or ('clip', low, high)"
_NAMED_CLIPS = {(0.0, math.inf): "relu", (0.0, 6.0): "relu6", (-math.inf, math.inf): None}
_erfc: Any = np.frompyfunc(math.erfc, 1, 1)

AFTER_RELU = 0.6  # the share of zeros; in the pretrained ResNet-50, most layers get 0.45 to 0.8


def as_activation(value: Any) -> Activation:
    """Check an `activation` argument and return its normal form."""
    match value:
        case None:
            return None
        case str() if value in NAMES:
            return str(value)
        case [str(name)] if name in NAMES:
            return name
        case ["leaky_relu", slope]:
            return _leaky_relu(_constant(slope, value))
        case ["clip", low, high]:
            return _clip(
                -math.inf if low is None else _constant(low, value),
                math.inf if high is None else _constant(high, value),
            )
    error = ArgumentError if isinstance(value, str | tuple | list) else ArgumentTypeError
    raise error(f"activation must be None, {_CHOICES}; got {value!r}")


def clip_bounds(activation: Activation) -> tuple[float, float] | None:
    """The (low, high) of an activation that only clamps, or None for any other."""
    if isinstance(activation, tuple):
        return activation[1:] if activation[0] == "clip" else None
    return next((bounds for bounds, name in _NAMED_CLIPS.items() if name == activation), None)


def activate(x: np.ndarray, activation: Activation) -> np.ndarray:
    """Apply an activation in its normal form. A NaN stays a NaN."""
    if activation is None:
        return x
    if bounds := clip_bounds(activation):
        return np.clip(x, *(_whole(bounds, x.dtype) if x.dtype.kind in "iu" else bounds))
    with np.errstate(all="ignore"):
        match activation:
            case ("leaky_relu", slope):
                return np.where(x < 0, x * slope, x)
            case "sigmoid":
                return 1 / (1 + np.exp(-x))
            case "tanh":
                return np.tanh(x)
            case "silu":
                return x / (1 + np.exp(-x))
            case "gelu":
                # 1 + erf(z) is erfc(-z), which keeps its digits far out on the negative side.
                return x * (0.5 * _erfc(x.astype(np.float64) / -math.sqrt(2)).astype(x.dtype))
            case "hardswish":
                return x * (np.clip(x + 3, 0, 6) / 6)
    raise ArgumentError(f"activation {activation!r} is not in its normal form")


def activation_parts(activation: Activation, dtype: np.dtype) -> tuple[str | None, np.ndarray]:
    """The name by which generated code knows an activation, and its two constants."""
    if activation is not None and (bounds := clip_bounds(activation)):
        if dtype.kind in "iu":
            return "clip", np.array(_whole(bounds, dtype), dtype)
        with np.errstate(over="ignore"):
            return "clip", np.array(bounds, dtype)
    if isinstance(activation, tuple):
        with np.errstate(over="ignore"):
            return activation[0], np.array([activation[1], 0], dtype)
    return activation, np.zeros(2, dtype)


def _whole(bounds: tuple[float, float], dtype: np.dtype) -> list[int]:
    """Integer bounds keep a comparison exact past 2**53."""
    return [int(min(max(bound, np.iinfo(dtype).min), np.iinfo(dtype).max)) for bound in bounds]


def _constant(number: Any, activation: Any) -> float:
    if not isinstance(number, Real):
        raise ArgumentTypeError(f"the constants of activation must be real numbers, got {activation!r}")
    try:
        constant = float(number) + 0.0  # the sum turns -0.0 into 0.0
    except OverflowError:
        constant = math.nan
    if math.isnan(constant):
        raise ArgumentError(f"the constants of activation must be floats other than NaN, got {activation!r}")
    return constant


def _leaky_relu(slope: float) -> Activation:
    if math.isinf(slope):
        raise ArgumentError(f"activation 'leaky_relu' needs a finite slope, got {slope}")
    if slope == 0:
        return "relu"
    return None if slope == 1 else ("leaky_relu", slope)


def _clip(low: float, high: float) -> Activation:
    if low > high:
        raise ArgumentError(f"activation 'clip' needs low <= high, got {low} and {high}")
    return _NAMED_CLIPS.get((low, high), ("clip", low, high))


def zeros_after(activation: Activation) -> float | None:
    """The share of zeros to expect in a layer's result, or None if there is no telling."""
    bounds = clip_bounds(activation)
    return AFTER_RELU if bounds and 0 in bounds else None if activation == "hardswish" else 0
