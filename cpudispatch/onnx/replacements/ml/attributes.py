"""Reads the lists in which these operators keep their parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...operators.registry import Call

DOMAIN = "ai.onnx.ml"

# The ending of an attribute's name says what it holds.
_TYPES: dict[str, Any] = {"strings": object, "int64s": np.int64, "ints": np.int64, "floats": np.float32}


def numbers(call: Call, name: str, dtype: Any = np.float64, *, required: bool = True) -> np.ndarray:
    """A list of numbers, which may also be given as a tensor. One that is absent is empty."""
    found = call.attribute(f"{name}_as_tensor", call.attribute(name))
    if found is None and required:
        raise ValueError(f"the attribute {name} is missing")
    return np.asarray(() if found is None else found, dtype).ravel()


def typed(call: Call, stem: str) -> np.ndarray:
    """The list `stem_strings`, `stem_int64s` or the like, whichever the node has."""
    for ending, dtype in _TYPES.items():
        if found := call.attribute(f"{stem}_{ending}"):
            return np.array(found, dtype)
    if (tensor := call.attribute(f"{stem}_tensor")) is None:
        raise ValueError(f"no attribute {stem}_* has any values")
    return tensor.ravel()


def same_length(**lists: np.ndarray) -> None:
    if len({len(items) for items in lists.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(items)}" for name, items in lists.items())
        raise ValueError(f"these must have one length, but {lengths}")


def matrix(items: np.ndarray, rows: int, name: str) -> np.ndarray:
    if rows < 1 or items.size % rows:
        raise ValueError(f"{name} has {items.size} numbers, which do not make {rows} rows")
    return items.reshape(rows, -1)


def samples(x: np.ndarray, features: int | None = None) -> np.ndarray:
    """The input with a row for each sample. A vector is one sample."""
    if x.ndim not in (1, 2) or features not in (None, x.shape[-1]):
        raise ValueError(f"the input must have shape (samples, {features or 'features'}), got {x.shape}")
    return np.atleast_2d(x)
