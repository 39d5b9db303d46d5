"""Operators that find positions in an array, or read and write it at given ones."""

from __future__ import annotations

import math

import numpy as np

from ..operators.registry import Call, check_shape, normal_axes
from .registry import replaces

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@replaces("Hardmax")
def hardmax(call: Call, x: np.ndarray) -> np.ndarray:
    """Before opset 13 it ran over all axes from `axis` on."""
    (axis,) = normal_axes([call.attribute("axis", 1 if call.opset < 13 else -1)], x.ndim)
    rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])) if call.opset < 13 else x
    y = np.zeros(rows.shape, x.dtype)
    if y.size:
        np.put_along_axis(y, rows.argmax(axis, keepdims=True), 1, axis)
    return y.reshape(x.shape)


@replaces("GatherND")
def gather_nd(call: Call, data: np.ndarray, indices: np.ndarray) -> np.ndarray:
    batch = np.indices(indices.shape[:-1], sparse=True)[: call.attribute("batch_dims", 0)]
    return np.asarray(data[(*batch, *np.moveaxis(indices, -1, 0))], data.dtype)


@replaces("ScatterND")
def scatter_nd(call: Call, data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    check_shape("updates", updates, *indices.shape[:-1], *data.shape[indices.shape[-1] :])
    if indices.shape[-1] == 0:  # each update is for the whole array
        return _scatter(call, data[None], (np.zeros(indices.shape[:-1], np.intp),), updates)[0, ...]
    return _scatter(call, data, tuple(np.moveaxis(indices, -1, 0)), updates)


@replaces("ScatterElements", "Scatter")
def scatter_elements(call: Call, data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    (axis,) = normal_axes([call.attribute("axis", 0)], data.ndim)
    if indices.ndim != data.ndim:
        raise ValueError(f"indices must have {data.ndim} axes, got shape {indices.shape}")
    check_shape("updates", updates, *indices.shape)
    places = np.indices(indices.shape, sparse=True)
    return _scatter(call, data, (*places[:axis], indices, *places[axis + 1 :]), updates)


def _scatter(call: Call, data: np.ndarray, places: tuple[np.ndarray, ...], updates: np.ndarray) -> np.ndarray:
    reduction = call.choice("reduction", "none", "mean", *_REDUCTIONS)
    y = data.copy()
    if reduction == "none":
        y[places] = updates
        return y
    # `at` is several times faster on one axis than on more.
    flat_places = np.arange(y.size).reshape(y.shape)[places].ravel()
    if reduction != "mean":
        _REDUCTIONS[reduction].at(y.reshape(-1), flat_places, updates.ravel())
        return y
    # The old value counts too. Integers are summed as Python's, which cannot overflow.
    is_float = y.dtype.kind == "f"
    totals = y.ravel().astype(np.float64 if is_float else object)
    np.add.at(totals, flat_places, updates.ravel().astype(totals.dtype))
    counts = np.bincount(flat_places, minlength=y.size) + 1
    return (totals / counts if is_float else totals // counts).astype(y.dtype).reshape(y.shape)
