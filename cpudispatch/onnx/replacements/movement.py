"""The small operators that a detector's end is mostly made of.

Here they cost a few microseconds each, and take and refuse what their native forms do.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

import numpy as np

from ...graph.builder import pick
from ..operators.movement import flattened_shape, reshaped_sizes, slice_spans, split_spans
from ..operators.registry import Call, check_shape, normal_axes
from .registry import Function, amends, replaces


def _setting(call: Call, given: np.ndarray | None, attribute: str) -> Any:
    """The numbers in an input, which older opsets keep in an attribute."""
    return call.attribute(attribute) if given is None else given.ravel().tolist()


@replaces("Shape", widens=False)
def shape(call: Call, x: np.ndarray) -> np.ndarray:
    return np.array(x.shape[call.attribute("start", 0) : call.attribute("end")], np.int64)


@replaces("Reshape", widens=False)
def reshape(call: Call, x: np.ndarray, sizes: np.ndarray | None = None) -> np.ndarray:
    return x.reshape(reshaped_sizes(call, x.shape, _setting(call, sizes, "shape")))


@replaces("Flatten", widens=False)
def flatten(call: Call, x: np.ndarray) -> np.ndarray:
    return x.reshape(flattened_shape(call, x.shape))


@replaces("Squeeze", widens=False)
def squeeze(call: Call, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
    return x.squeeze(tuple(_setting(call, axes, "axes") or ()) or None)


@replaces("Unsqueeze", widens=False)
def unsqueeze(call: Call, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
    return np.expand_dims(x, _setting(call, axes, "axes"))


@replaces("Transpose", widens=False)
def transpose(call: Call, x: np.ndarray) -> np.ndarray:
    return x.transpose(call.attribute("perm") or None)


@replaces("Gather", widens=False)
def gather(call: Call, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    if indices.dtype not in (np.int32, np.int64):
        raise ValueError(f"indices must be int32 or int64, got {indices.dtype}")
    return np.asarray(x.take(indices, call.attribute("axis", 0)), x.dtype)


@replaces("Slice", widens=False)
def slice_(call: Call, x: np.ndarray, *given: np.ndarray | None) -> np.ndarray:
    names = ("starts", "ends", "axes", "steps")
    bounds = [_setting(call, array, name) for name, array in zip_longest(names, given)]
    ranges = {axis: span.as_range() for axis, span in slice_spans(x.shape, *bounds).items()}
    return pick(x, tuple(ranges.get(axis, range(length)) for axis, length in enumerate(x.shape)))


@replaces("Split", widens=False)
def split(call: Call, x: np.ndarray, sizes: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
    (axis,) = normal_axes([call.attribute("axis", 0)], x.ndim)
    ranges = split_spans(call, x.shape, axis, _setting(call, sizes, "split"))
    return tuple(np.split(x, [positions.start for positions in ranges[1:]], axis))


@replaces("Concat")
def concat(call: Call, *parts: np.ndarray) -> np.ndarray:
    is_text = parts[0].dtype.kind in "OUST"  # whose types differ by their length
    return np.concatenate(parts, call.attribute("axis", 1), casting="same_kind" if is_text else "no")


@amends("Tile")
def tile(call: Call, original: Function, x: np.ndarray, repeats: np.ndarray, *axis: np.ndarray) -> Any:
    if call.opset >= 6:
        check_shape("repeats", repeats, x.ndim)
    return original(x, repeats, *axis)


@amends("Where")
def where(call: Call, original: Function, condition: np.ndarray, *choices: np.ndarray) -> Any:
    if condition.dtype != bool:
        raise ValueError(f"the condition must be bool, got {condition.dtype}")
    return original(condition, *choices)


@replaces("NonZero")
def non_zero(call: Call, x: np.ndarray) -> np.ndarray:
    """As in ONNX Runtime, a scalar counts as a list of one."""
    return np.array(np.atleast_1d(x).nonzero(), np.int64)


@replaces("ConstantOfShape")
def constant_of_shape(call: Call, sizes: np.ndarray) -> np.ndarray:
    value = call.attribute("value", np.zeros(1, np.float32))
    return np.full(sizes.tolist(), value.reshape(()), value.dtype)
