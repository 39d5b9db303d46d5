"""float16 and bfloat16: computed in float32, and rounded only where the type itself matters.

In a translation every such value is a float32 tensor. If it was widened from a half type, the builder knows
from which tensor, so movement, products and attention can read that one, and the unused widening is dropped.
"""

from __future__ import annotations

import numpy as np

from ..base.dtypes import is_half
from ..graph.builder import GraphBuilder
from ..graph.tensors import Tensor

FLOAT32 = np.dtype(np.float32)


def computed_type(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if is_half(dtype) else dtype


def widened(g: GraphBuilder, x: Tensor) -> Tensor:
    return g.once(GraphBuilder.cast, x, FLOAT32) if is_half(x.dtype) else x


def converted(g: GraphBuilder, x: Tensor, dtype: np.dtype) -> Tensor:
    """A half type is converted to and from float32 only, as in PyTorch."""
    if x.dtype == dtype or not (is_half(x.dtype) or is_half(dtype)):
        return g.cast(x, dtype)
    if x.formulas is not None:
        raise ValueError(f"sizes cannot be held in {dtype}")
    return g.once(GraphBuilder.cast, g.cast(widened(g, x), FLOAT32), dtype)


def rounded(g: GraphBuilder, x: Tensor, dtype: np.dtype) -> Tensor:
    """With the values that a tensor of this type would hold."""
    return widened(g, converted(g, x, dtype))
