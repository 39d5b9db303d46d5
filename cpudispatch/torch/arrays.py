"""PyTorch's tensors as NumPy's arrays, over the same memory.

`Tensor.numpy()` would forbid resizing the storage for ever, so we go by the address.
"""

from __future__ import annotations

from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..base.dtypes import as_dtype
from ..errors import Error
from .operators import Declined

TYPES = {
    getattr(torch, name): as_dtype(name)
    for name in "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 bool".split()
    if name != "bfloat16" or find_spec("ml_dtypes")
}


def span(x: Any) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if x.is_contiguous():
        return int(x.nbytes)
    last = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    return int((last + 1) * x.itemsize)


def as_array(x: Any) -> np.ndarray:
    """It does not keep the tensor alive, and must not be read once the storage has moved."""
    if x.dtype not in TYPES or not x.is_cpu or x.is_neg() or x._is_zerotensor():
        raise Declined
    dtype = TYPES[x.dtype]
    if not x.numel():
        return np.empty(x.shape, dtype)
    storage = x.untyped_storage()
    if not x.data_ptr() or x.storage_offset() * dtype.itemsize + span(x) > storage.nbytes():
        raise Error(f"the storage of a tensor of shape {tuple(x.shape)} was freed, or is too small for it")
    strides = None if x.is_contiguous() else tuple([stride * dtype.itemsize for stride in x.stride()])
    interface = {"data": (x.data_ptr(), False), "shape": x.shape, "strides": strides, "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3})).view(dtype)


def memory_order(x: Any) -> tuple[int, ...]:
    """A tensor's axes as they lie in memory, from the outermost. Tensors pass in that order, uncopied."""
    strides = [n.node.hint if isinstance(n, torch.SymInt) else n for n in x.stride()]
    axes = range(x.ndim)
    return tuple(sorted(axes, key=lambda axis: -strides[axis]) if all(strides) else axes)
