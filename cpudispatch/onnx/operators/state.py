"""The operators that `Model.stateful` adds to a graph, and how any operator finds a cache in a bank."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...base.symbols import is_symbolic, surely_equal
from ...graph.builder import GraphBuilder
from ...graph.caches import Cache
from ...graph.last_token import last_token
from ...graph.tensors import Tensor
from .registry import Call, operator

DOMAIN, READ, APPEND, LAST = "cpudispatch", "ReadCache", "AppendToCache", "LastToken"
# A node's last inputs are the lengths of its caches. They start no earlier than this, clear of its own.
FIRST_LENGTH = 20


class BankPlace(NamedTuple):
    """What a node's `caches` has for each position at which it gets a bank."""

    bank: str
    length: str
    number: int
    axis: int
    dtype: np.dtype  # the model's
    stored: np.dtype


def past_at(call: Call, position: int) -> Cache | Tensor | None:
    """The earlier keys or values of an operator."""
    places = call.node.caches
    if position not in places:
        return call.optional(position)
    (length,) = call.required_sizes(len(call) - len(places) + list(places).index(position), "the length")
    _, _, number, axis, dtype, stored = places[position]
    return Cache(call[position], number, axis, length, stored, stored == np.int8 != dtype)


def _cache(call: Call) -> Cache:
    if not isinstance(cache := past_at(call, 0), Cache):
        raise ValueError("it cannot stand in a file")
    return cache


@operator(f"{DOMAIN}.{READ}", types=None)
def read_cache(g: GraphBuilder, call: Call) -> Tensor:
    return _cache(call).read(g, call.node.caches[0].dtype)


@operator(f"{DOMAIN}.{APPEND}", types=None)
def append_to_cache(g: GraphBuilder, call: Call) -> Tensor:
    cache = _cache(call)
    return cache.append(g, g.concat([x for x in call.optionals(1, -1) if x], cache.axis))


@operator(f"{DOMAIN}.{LAST}", types=None, is_free=True)
def last(g: GraphBuilder, call: Call) -> Tensor:
    """Cuts an output down if it has an axis that is as long as the input's tokens for every length."""
    y, own, places = call.x, call.attribute("axis"), call[2]
    tokens = call[1].shape[own]
    axes = [axis for axis, n in enumerate(y.shape) if is_symbolic(n) and surely_equal(n, tokens)]
    if own < y.ndim and (own in axes or not axes and (is_symbolic(y.shape[own]) or not is_symbolic(tokens))):
        axes = [own] if y.shape[own] == tokens else []
    return last_token(g, y, axes[0], places) if axes else y
