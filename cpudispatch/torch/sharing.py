"""One packed copy of a weight serves every graph: that for a prompt, say, and that for the next token."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..graph.tensors import SMALL_BYTES, Constant, Tensor, constant
from ..planning.digests import digest_of
from ..planning.resources import Resources, Shared
from .arrays import as_array, span

_SHARED: WeakValueDictionary[Hashable, Shared] = WeakValueDictionary()
_LIVING: WeakValueDictionary[int, Resources] = WeakValueDictionary()


def new_resources() -> Resources:
    """For a session whose weights come from `as_constant`. Parts run in turn, so they share arenas too."""
    resources = Resources()
    others = filter(None, (ref() for ref in _LIVING.valuerefs()))
    resources.shared, resources.arenas = _SHARED, next(others, resources).arenas
    _LIVING[id(resources)] = resources
    return resources


def as_constant(weight: Any, is_frozen: bool) -> Tensor:
    """Its key has the contents, and also the address, since a plan may read the weight where it lies.

    Frozen weights have keys of their own: after a broken promise, they may be packed from other contents.
    """
    array = as_array(weight)
    if array.nbytes <= SMALL_BYTES:  # these are keyed by value alone, so they must belong to no model
        return constant(array.copy(order="K"))
    memory = as_strided(array, (span(weight) // array.itemsize,), (array.itemsize,)).view(np.uint8)
    key = (weight.data_ptr(), array.shape, array.strides, str(weight.dtype), is_frozen, digest_of(memory))
    return Tensor(array.shape, array.dtype, Constant(key, array, is_column_major=array.flags.fnc))
