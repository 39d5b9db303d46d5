"""Operators that prepare the features of a sample, which lie along the last axis."""

from __future__ import annotations

import math

import numpy as np

from ...operators.registry import Call
from ..registry import Function, prepares, replaces
from .attributes import DOMAIN, numbers, same_length, typed

_DEFAULTS = {"O": ("string", "_Unused"), "i": ("int64", -1), "f": ("float", -0.0)}
_NAN = object()  # stands for a NaN among keys, since that equals nothing


def _per_feature(call: Call, name: str, x: np.ndarray, dtype: np.dtype | type = np.float64) -> np.ndarray:
    values = numbers(call, name, dtype)
    if values.shape not in ((1,), x.shape[-1:]):
        raise ValueError(f"{name} has {len(values)} numbers, but the input has shape {x.shape}")
    return values


@replaces(f"{DOMAIN}.ArrayFeatureExtractor")
def extract(call: Call, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.atleast_2d(x).take(indices.ravel(), -1)


@replaces(f"{DOMAIN}.Binarizer")
def binarize(call: Call, x: np.ndarray) -> np.ndarray:
    return np.asarray(x > call.attribute("threshold", 0.0), x.dtype)


@replaces(f"{DOMAIN}.Scaler")
def scale(call: Call, x: np.ndarray) -> np.ndarray:
    # Trees that follow compare with thresholds that lie on such values, so float32 stays float32.
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    offset, factor = (_per_feature(call, name, x, dtype) for name in ("offset", "scale"))
    return ((x.astype(dtype) - offset) * factor).astype(np.float32)


@replaces(f"{DOMAIN}.Imputer")
def impute(call: Call, x: np.ndarray) -> np.ndarray:
    kind = "float" if x.dtype.kind == "f" else "int64"
    missing = call.attribute(f"replaced_value_{kind}", 0)
    is_missing = np.isnan(x) if math.isnan(missing) else x == missing
    return np.where(is_missing, _per_feature(call, f"imputed_value_{kind}s", x, x.dtype), x)


@replaces(f"{DOMAIN}.Normalizer")
def normalize(call: Call, x: np.ndarray) -> np.ndarray:
    norm, x = call.choice("norm", "MAX", "L1", "L2"), x.astype(np.float64)
    if norm == "MAX":
        sizes = x.max(-1, keepdims=True)
    else:
        sizes = np.linalg.norm(x, 1 if norm == "L1" else 2, -1, keepdims=True)
    return (x / np.where(sizes == 0, 1, sizes)).astype(np.float32)


@replaces(f"{DOMAIN}.FeatureVectorizer")
def join(call: Call, *inputs: np.ndarray) -> np.ndarray:
    """Each input is cut or filled with zeros to its stated width."""
    widths, parts = numbers(call, "inputdimensions", int), []
    if len(widths) != len(inputs):
        raise ValueError(f"it has {len(inputs)} inputs, but {len(widths)} inputdimensions")
    for x, width in zip(map(np.atleast_2d, inputs), widths, strict=True):
        rows = x.reshape(len(x), math.prod(x.shape[1:]))[:, :width].astype(np.float32)
        parts.append(np.pad(rows, ((0, 0), (0, width - rows.shape[1]))))
    return np.concatenate(parts, 1)


def _finder(keys: np.ndarray) -> Function:
    """From an array to the position of each element among the keys, or -1."""
    places = {key if key == key else _NAN: place for place, key in enumerate(keys.tolist())}

    def find(x: np.ndarray) -> np.ndarray:
        found = [places.get(key if key == key else _NAN, -1) for key in x.ravel().tolist()]
        return np.array(found, np.intp).reshape(x.shape)

    return find


def _translation(call: Call, keys: np.ndarray, values: np.ndarray) -> Function:
    same_length(keys=keys, values=values)
    kind, usual = _DEFAULTS[values.dtype.kind]
    default = call.attribute("default_tensor", call.attribute(f"default_{kind}", usual))
    find, table = _finder(keys), np.append(values, np.array(default, values.dtype))
    return lambda x: np.asarray(table[find(x)], table.dtype)


def _both_ways(call: Call, texts: np.ndarray, codes: np.ndarray) -> Function:
    encode, decode = _translation(call, texts, codes), _translation(call, codes, texts)
    return lambda x: decode(x) if x.dtype.kind == "i" else encode(x)


@prepares(f"{DOMAIN}.CategoryMapper")
def map_categories(call: Call) -> Function:
    return _both_ways(call, numbers(call, "cats_strings", object), numbers(call, "cats_int64s", np.int64))


@prepares(f"{DOMAIN}.LabelEncoder")
def encode_labels(call: Call) -> Function:
    if texts := call.attribute("classes_strings"):  # its first version
        return _both_ways(call, np.array(texts, object), np.arange(len(texts), dtype=np.int64))
    return _translation(call, typed(call, "keys"), typed(call, "values"))


@prepares(f"{DOMAIN}.OneHotEncoder")
def one_hot(call: Call) -> Function:
    categories = typed(call, "cats")
    find = _finder(categories)

    def encode(x: np.ndarray) -> np.ndarray:
        places = find(x.astype(categories.dtype))
        if not call.attribute("zeros", 1) and (places < 0).any():
            raise ValueError(f"{x[places < 0].tolist()[0]!r} is none of its categories")
        return (places[..., None] == np.arange(len(categories))).astype(np.float32)

    return encode
