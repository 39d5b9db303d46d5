"""Sequences and optionals. A sequence is a `Rope`. An optional is its element, or None if it is empty."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..operators.registry import Call, normal_axes
from ..rope import Rope
from .registry import replaces


def _position(items: Rope, at: np.ndarray, last: int) -> int:
    position = at.item()
    if not -len(items) <= position <= last:
        raise ValueError(f"position {position} is outside a sequence of {len(items)}")
    return position + len(items) if position < 0 else position


def _check_types(items: Any) -> None:
    if len(types := sorted({str(item.dtype) for item in items})) > 1:
        raise ValueError(f"the tensors of a sequence must have one type, got {', '.join(types)}")


@replaces("SequenceEmpty", "SequenceConstruct", widens=False)
def construct(call: Call, *items: np.ndarray) -> Rope:
    _check_types(items)
    return Rope.of(items)


@replaces("SequenceInsert", widens=False)
def insert(call: Call, items: Rope, item: np.ndarray, at: np.ndarray | None = None) -> Rope:
    if items and items[0].dtype != item.dtype:
        _check_types([items[0], item])
    return items.spliced(len(items) if at is None else _position(items, at, len(items)), 0, item)


@replaces("SequenceErase", widens=False)
def erase(call: Call, items: Rope, at: np.ndarray | None = None) -> Rope:
    return items.spliced(_position(items, np.array(-1) if at is None else at, len(items) - 1), 1)


@replaces("SequenceAt", widens=False)
def item_at(call: Call, items: Rope, at: np.ndarray) -> np.ndarray:
    return items[_position(items, at, len(items) - 1)]


@replaces("SequenceLength", widens=False)
def length(call: Call, items: Rope) -> np.ndarray:
    return np.array(len(items), np.int64)


@replaces("ConcatFromSequence", widens=False)
def concat(call: Call, items: Rope) -> np.ndarray:
    return (np.stack if call.attribute("new_axis") else np.concatenate)(list(items), call.attribute("axis"))


@replaces("SplitToSequence", widens=False)
def split(call: Call, x: np.ndarray, lengths: np.ndarray | None = None) -> Rope:
    """ONNX ignores `keepdims` beside a length. PyTorch's `unbind` gives a length of 1 and counts on it."""
    (axis,) = normal_axes([call.attribute("axis", 0)], x.ndim)
    size, before = x.shape[axis], (slice(None),) * axis
    if lengths is None or lengths.ndim == 0:
        if (step := 1 if lengths is None else lengths.item()) <= 0:
            raise ValueError(f"split must be positive, got {step}")
        if step == 1 and not call.attribute("keepdims", 1):
            return Rope.of(x[*before, index : index + 1].squeeze(axis).copy() for index in range(size))
        edges = [*range(0, size, step), size]
    elif lengths.ndim > 1 or (lengths < 0).any() or lengths.sum() != size:
        raise ValueError(f"cannot split an axis of {size} into {lengths.tolist()}")
    else:
        edges = [0, *accumulate(lengths.tolist())]
    return Rope.of(x[*before, start:end].copy() for start, end in pairwise(edges))


@replaces("Identity", "Optional", widens=False)
def same(call: Call, value: Any = None) -> Any:
    return value


@replaces("OptionalHasElement", widens=False)
def has_element(call: Call, value: Any = None) -> np.ndarray:
    return np.array(value is not None)


@replaces("OptionalGetElement", widens=False)
def element(call: Call, value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value
