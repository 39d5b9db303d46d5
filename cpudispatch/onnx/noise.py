"""Random numbers without a seed. Stored plans name this function, so it needs nothing but NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np


def draw(
    is_normal: bool, start: float, width: float, dtype: Any, shape: Sequence[int], like: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """`start + width * x`, where x is standard normal or from 0 to 1. `like` may give the shape."""
    random = np.random.default_rng()
    x = (random.standard_normal if is_normal else random.random)(like[0].shape if like else shape, dtype)
    with np.errstate(all="ignore"):
        return [np.asarray(x * width + start)]
