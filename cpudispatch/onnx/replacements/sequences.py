"""Operators on lists of arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..operators.registry import Call
from .registry import Function, amends


@amends("SequenceInsert")
def insert(call: Call, original: Function, items: list[np.ndarray], item: np.ndarray, at: Any = None) -> Any:
    """The original takes the position after the last item for the first."""
    if at is None:
        return original(items, item)
    position = at.item()
    if abs(position) > len(items):
        raise ValueError(f"position {position} is outside a sequence of {len(items)}")
    return [*items[:position], item, *items[position:]]


@amends("SplitToSequence")
def split(call: Call, original: Function, x: np.ndarray, lengths: Any = None) -> Any:
    """ONNX ignores `keepdims` beside a length. PyTorch's `unbind` gives a length of 1 and counts on it."""
    is_default = lengths is None or (lengths.ndim == 0 and lengths == 1)
    return original(x) if is_default else original(x, lengths)
