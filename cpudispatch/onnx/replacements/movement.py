"""The small operators that a detector's end is mostly made of.

Here they cost a few microseconds each, and also take empty arrays, unsorted axes and any bounds of a slice.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

import numpy as np

from ...graph.builder import pick
from ..operators.movement import flattened_shape, reshaped_sizes, slice_ranges
from ..operators.registry import Call
from .registry import replaces


def _setting(call: Call, given: np.ndarray | None, attribute: str) -> Any:
    """The numbers in an input, which older opsets keep in an attribute."""
    return call.attribute(attribute) if given is None else given.ravel().tolist()


@replaces("Shape")
def shape(call: Call, x: np.ndarray) -> np.ndarray:
    return np.array(x.shape[call.attribute("start", 0) : call.attribute("end")], np.int64)


@replaces("Reshape")
def reshape(call: Call, x: np.ndarray, sizes: np.ndarray | None = None) -> np.ndarray:
    return x.reshape(reshaped_sizes(call, x.shape, _setting(call, sizes, "shape")))


@replaces("Flatten")
def flatten(call: Call, x: np.ndarray) -> np.ndarray:
    return x.reshape(flattened_shape(call, x.shape))


@replaces("Squeeze")
def squeeze(call: Call, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
    return x.squeeze(tuple(_setting(call, axes, "axes") or ()) or None)


@replaces("Unsqueeze")
def unsqueeze(call: Call, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
    return np.expand_dims(x, _setting(call, axes, "axes"))


@replaces("Transpose")
def transpose(call: Call, x: np.ndarray) -> np.ndarray:
    return x.transpose(call.attribute("perm") or None)


@replaces("Gather")
def gather(call: Call, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.asarray(x.take(indices, call.attribute("axis", 0)), x.dtype)


@replaces("Slice")
def slice_(call: Call, x: np.ndarray, *given: np.ndarray | None) -> np.ndarray:
    names = ("starts", "ends", "axes", "steps")
    bounds = [_setting(call, array, name) for name, array in zip_longest(names, given)]
    ranges = slice_ranges(x.shape, *bounds)
    return pick(x, tuple(ranges.get(axis, range(length)) for axis, length in enumerate(x.shape)))


@replaces("NonZero")
def non_zero(call: Call, x: np.ndarray) -> np.ndarray:
    """As in ONNX Runtime, a scalar counts as a list of one."""
    return np.array(np.atleast_1d(x).nonzero(), np.int64)


@replaces("ConstantOfShape")
def constant_of_shape(call: Call, sizes: np.ndarray) -> np.ndarray:
    value = call.attribute("value", np.zeros(1, np.float32))
    return np.full(sizes.tolist(), value.reshape(()), value.dtype)
