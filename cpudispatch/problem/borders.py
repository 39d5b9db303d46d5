"""How an array goes on past its ends, in the words of `scipy.ndimage`."""

import numpy as np

# Before `a b c d` comes: a fill value; `a a`; `b a`; `c b`; `c d`.
MODES = ("constant", "nearest", "reflect", "mirror", "wrap")
CONSTANT, NEAREST, REFLECT, MIRROR, WRAP = range(5)
_IN_NUMPY = dict(zip(MODES, ("constant", "edge", "symmetric", "reflect", "wrap"), strict=True))


def extended(x: np.ndarray, axis: int, before: int, after: int, mode: str, fill: float = 0) -> np.ndarray:
    """A copy with borders along one axis, which is not empty."""
    widths = [(before, after) if own == axis else (0, 0) for own in range(x.ndim)]
    options = {"constant_values": fill} if mode == "constant" else {}
    return np.pad(x, widths, _IN_NUMPY[mode], **options)  # type: ignore[call-overload]
