"""Runs some nodes of PyTorch's graph as one session, and notices when their weights have changed."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..graph.builder import GraphBuilder
from ..graph.compositions import in_order
from ..graph.options import Options
from ..graph.resources import Resources
from ..graph.session import Session
from ..graph.signature import Port
from ..graph.tensors import Tensor, constant
from ..machine.threads import get_num_threads, using_threads
from .translation import Translation

# A weight that has changed in so many calls in a row is a state, and is no longer packed.
MAX_CHANGES = 3
# PyTorch counts no change that is made through `.data`, so this many elements of each weight are watched too.
WATCHED = 8


class _Prepared(NamedTuple):
    """A session for one set of weights."""

    session: Session
    states: list[int]  # the weights that it takes as inputs
    watched: list[np.ndarray]
    stamps: list[Any]


class Part:
    """PyTorch calls one compiled graph for all modules of a class, so each one's weights get a session."""

    def __init__(
        self,
        nodes: Sequence[Any],
        weights: Sequence[Any],
        inputs: Sequence[Any],
        symbols: Sequence[Any],
        outputs: Sequence[Any],
        keywords: dict[str, Any],
    ) -> None:
        self._nodes, self._weights, self._inputs, self._symbols = nodes, weights, inputs, symbols
        self._outputs, self._keywords = outputs, keywords
        self._orders = {node: _order(node.meta["val"]) for node in (*weights, *inputs, *outputs)}
        self._prepared: dict[tuple[Any, ...], _Prepared] = {}
        self._changes: Counter[int] = Counter()

    def run(self, weights: list[Any], inputs: list[Any], sizes: list[int]) -> list[Any]:
        session, states, *_ = self._for(weights)
        pairs = [
            *zip(self._inputs, inputs, strict=True),
            *((self._weights[at], weights[at]) for at in states),
        ]
        arrays = [_array(x.permute(self._orders[node]).contiguous()) for node, x in pairs]
        with using_threads(min(torch.get_num_threads(), get_num_threads())):
            results = session.run([*map(np.array, sizes), *arrays])
        pairs = list(zip(self._outputs, results, strict=True))
        return [torch.from_numpy(y).permute(_inverse(self._orders[node])) for node, y in pairs]

    def _for(self, weights: list[Any]) -> _Prepared:
        precision = self._keywords["precision"] or (None if self._keywords["strict"] else _precision())
        key = (precision, *map(id, weights))
        if (old := self._prepared.get(key)) is None:
            for weight in weights:
                weakref.finalize(weight, _forget, weakref.ref(self), key)
        else:
            pairs = zip(old.stamps, map(_stamp, weights, old.watched), strict=True)
            changed = [at for at, (a, b) in enumerate(pairs) if a != b and at not in old.states]
            self._changes = Counter({at: self._changes[at] + 1 for at in changed})
            if not changed:
                return old
        states = [
            *(old.states if old else ()),
            *(at for at, count in self._changes.items() if count >= MAX_CHANGES),
        ]
        arrays = list(map(_array, weights))
        fixed = {node: constant(arrays[at]) for at, node in enumerate(self._weights) if at not in states}
        given = [*self._inputs, *(self._weights[at] for at in states)]
        ports = [Port((), True, [str(symbol)]) for symbol in self._symbols]
        ports += [
            Port([_label(node.meta["val"].shape[axis]) for axis in self._orders[node]]) for node in given
        ]
        keywords: dict[str, Any] = self._keywords | {"precision": precision}
        options = Options.checked(**keywords)
        watched = [_some(array) for array in arrays]
        session = Session(partial(self._build, fixed, given), ports, options, Resources())
        self._prepared[key] = _Prepared(session, states, watched, list(map(_stamp, weights, watched)))
        return self._prepared[key]

    def _build(
        self, fixed: dict[Any, Tensor], given: Sequence[Any], g: GraphBuilder, inputs: list[Any]
    ) -> list[Tensor]:
        numbers = (x.array() if x.constant else x.formulas for x in inputs)
        translation = Translation(g, {symbol: next(numbers).item() for symbol in self._symbols}, dict(fixed))
        for node, x in zip(given, inputs[len(self._symbols) :], strict=True):
            translation.values[node] = in_order(g, x, _inverse(self._orders[node]))
        for node in self._nodes:
            translation.add(node)
        return [in_order(g, translation.values[node], self._orders[node]) for node in self._outputs]


def _forget(part: weakref.ref[Part], key: tuple[Any, ...]) -> None:
    if alive := part():
        alive._prepared.pop(key, None)


def _precision() -> str | None:
    """PyTorch's setting, or ours where that is the default."""
    word = torch.get_float32_matmul_precision()
    return None if word == "highest" else word


def _array(x: Any) -> np.ndarray:
    return x.numpy(force=True)


def _some(array: np.ndarray) -> np.ndarray:
    """A view of a few elements from all over it."""
    flat = array.ravel("K")
    return flat[:: max(flat.size // WATCHED, 1) | 1]


def _stamp(weight: Any, watched: np.ndarray) -> tuple[Any, ...]:
    return weight.data_ptr(), weight.is_inference() or weight._version, watched.tobytes()


def _order(x: Any) -> tuple[int, ...]:
    """In which a tensor's axes lie in memory, from the outermost. Tensors pass in that order, uncopied."""
    strides = [n.node.hint if isinstance(n, torch.SymInt) else n for n in x.stride()]
    return (
        tuple(sorted(range(x.ndim), key=lambda axis: -strides[axis]))
        if all(strides)
        else tuple(range(x.ndim))
    )


def _inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def _label(size: Any) -> Any:
    return size if isinstance(size, int) else str(size)
