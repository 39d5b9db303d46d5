"""How an array goes on past its ends, in the words of `scipy.ndimage`."""

from typing import Any

import numpy as np

from ..errors import ArgumentError

# Before `a b c d` comes: a fill value; `a a`; `b a`; `c b`; `c d`.
MODES = ("constant", "nearest", "reflect", "mirror", "wrap")
CONSTANT, NEAREST, REFLECT, MIRROR, WRAP = range(5)
_IN_NUMPY = dict(zip(MODES, ("constant", "edge", "symmetric", "reflect", "wrap"), strict=True))
# A convolution's `padding_mode` is in PyTorch's words, whose "reflect" is SciPy's "mirror".
PADDING_MODES = {"zeros": CONSTANT, "reflect": MIRROR, "replicate": NEAREST, "circular": WRAP}


def as_padding_mode(value: Any) -> str:
    if not isinstance(value, str) or value not in PADDING_MODES:
        raise ArgumentError(f"padding_mode must be one of {', '.join(PADDING_MODES)}, got {value!r}")
    return str(value)


def padding_sources(places: np.ndarray, size: int, padding_mode: str) -> np.ndarray:
    """The elements that stand at these places of an axis, which is not empty and not padded with zeros."""
    if padding_mode == "replicate" or size == 1:
        return places.clip(0, size - 1)
    if padding_mode == "circular":
        return places % size
    return size - 1 - abs(places % (2 * size - 2) - (size - 1))


def extended(x: np.ndarray, axis: int, before: int, after: int, mode: str, fill: float = 0) -> np.ndarray:
    """A copy with borders along one axis, which is not empty."""
    widths = [(before, after) if own == axis else (0, 0) for own in range(x.ndim)]
    options = {"constant_values": fill} if mode == "constant" else {}
    return np.pad(x, widths, _IN_NUMPY[mode], **options)  # type: ignore[call-overload]
