"""Operators between arrays and maps, which are Python's dicts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...operators.registry import Call
from ..registry import Function, prepares
from .attributes import DOMAIN, samples, typed

_CASTS: dict[str, Any] = {"TO_FLOAT": np.float32, "TO_STRING": object, "TO_INT64": np.int64}


@prepares(f"{DOMAIN}.ZipMap")
def zip_map(call: Call) -> Function:
    labels = typed(call, "classlabels")
    order = np.argsort(labels)  # a map is sorted by its keys
    keys = labels[order].tolist()
    return lambda x: [dict(zip(keys, row, strict=True)) for row in samples(x, len(keys))[:, order].tolist()]


def _values(given: Mapping[Any, Any], keys: list[Any]) -> np.ndarray:
    """One row with the value for each key, or with zero or no text. A fed map knows its type of value."""
    dtype = np.dtype(getattr(given, "dtype", np.float32))
    return np.array([[given.get(key, "" if dtype.kind == "O" else 0) for key in keys]], dtype)


@prepares(f"{DOMAIN}.DictVectorizer")
def vectorize(call: Call) -> Function:
    keys = call.attribute("string_vocabulary") or call.attribute("int64_vocabulary")
    if not keys:
        raise ValueError("it has no vocabulary")
    return lambda given: _values(given, keys)


@prepares(f"{DOMAIN}.CastMap")
def cast_map(call: Call) -> Function:
    dtype = np.dtype(_CASTS[call.choice("cast_to", *_CASTS)])
    is_dense = call.choice("map_form", "DENSE", "SPARSE") == "DENSE"

    def cast(given: Mapping[int, Any]) -> np.ndarray:
        keys = sorted(given) if is_dense else list(range(call.attribute("max_map", 1)))
        values = _values(given, keys)
        is_given = np.array([[key in given for key in keys]], bool)
        y = np.full(values.shape, "0.f" if dtype.kind == "O" else 0, dtype)  # the specification's filler
        if dtype.kind == "O" and values.dtype.kind != "O":
            y[is_given] = [f"{value:f}" for value in values[is_given]]
        else:
            y[is_given] = values[is_given].astype(dtype)
        return y

    return cast
