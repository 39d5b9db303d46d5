"""Runs some nodes of PyTorch's graph as one session, or in PyTorch for a call that the session refuses."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch._inductor import config as inductor

from ..graph.builder import GraphBuilder, Span
from ..graph.compositions import in_order
from ..graph.errors import ModelError
from ..graph.options import Options
from ..graph.session import Session
from ..graph.tensors import Tensor
from ..machine.threads import get_num_threads, using_threads
from ..planning.signature import Port
from .arrays import as_array, memory_order
from .in_place import writes
from .operators import Declined
from .reports import Report
from .sharing import as_constant, new_resources
from .translation import REFUSALS, Translation, argument_values, shape_of
from .weights import Sessions

# Finding out that a session refuses some sizes takes a trace, so they are remembered.
MAX_REFUSED_SIZES = 1024


class Part:
    """`keywords` are the back end's options. The other arguments are nodes, and SymPy's symbols."""

    def __init__(
        self,
        nodes: Sequence[Any],
        weights: Sequence[Any],
        inputs: Sequence[Any],
        symbols: Sequence[Any],
        outputs: Sequence[Any],
        keywords: dict[str, Any],
        report: Report,
    ) -> None:
        self._nodes, self._weights, self._inputs, self._symbols = nodes, weights, inputs, symbols
        self._outputs, self._keywords, self._report = outputs, dict(keywords), report
        self._freeze = self._keywords.pop("freeze")
        self._orders = {node: memory_order(node.meta["val"]) for node in (*weights, *inputs, *outputs)}
        self._writers = list(filter(writes, nodes))
        self._written = [inputs.index(node.args[0]) for node in self._writers]
        self._sessions: dict[tuple[str | None, bool], Sessions] = {}
        self._refused: WeakKeyDictionary[Session, set[tuple[int, ...]]] = WeakKeyDictionary()

    def run(self, weights: list[Any], inputs: list[Any], sizes: list[int]) -> list[Any]:
        symbols = dict(zip(self._symbols, sizes, strict=True))
        with suppress(*REFUSALS), using_threads(min(torch.get_num_threads(), get_num_threads())):
            return self._in_a_session(weights, inputs, symbols)
        self._report.refused_calls += 1
        return self._in_pytorch(weights, inputs, symbols)

    def _in_pytorch(self, weights: list[Any], inputs: list[Any], symbols: dict[Any, int]) -> list[Any]:
        values = dict(zip((*self._weights, *self._inputs), (*weights, *inputs), strict=True))
        last_readers = {x: node for node in self._nodes for x in node.all_input_nodes}
        for node in self._nodes:
            arguments, keywords = argument_values(node, values, symbols)
            values[node] = node.target(*arguments, **keywords)
            for x in node.all_input_nodes:
                if last_readers[x] is node and x not in self._outputs:
                    values.pop(x, None)
        return [values[node] for node in self._outputs]

    def _in_a_session(self, weights: list[Any], inputs: list[Any], symbols: dict[Any, int]) -> list[Any]:
        # These are read in each call, since PyTorch keeps a compiled graph when they change.
        precision = self._keywords["precision"] or (None if self._keywords["strict"] else _precision())
        is_frozen = inductor.freezing if self._freeze is None else self._freeze
        if (precision, is_frozen) not in self._sessions:
            self._sessions[precision, is_frozen] = Sessions(is_frozen)
        plan = partial(self._session, precision, is_frozen)
        session, live = self._sessions[precision, is_frozen].find(weights, plan)
        sizes = tuple(symbols.values())
        if sizes in self._refused.get(session, ()):
            raise Declined

        given = [*zip(self._inputs, inputs, strict=True), *((self._weights[at], weights[at]) for at in live)]
        dense = [x.resolve_neg().permute(self._orders[node]).contiguous() for node, x in given]
        if any(dense[at].data_ptr() != inputs[at].data_ptr() for at in self._written):
            raise Declined
        # PyTorch allocates the results, so that they own their memory like any other tensor.
        outputs = [self._empty(node, symbols) for node in self._outputs]
        pairs = zip(self._outputs, outputs, strict=True)
        targets = [as_array(y).transpose(self._orders[node]) for node, y in pairs]
        spare = [None] * len(self._writers)
        try:
            results = session.run([*map(np.array, sizes), *map(as_array, dense)], targets=targets + spare)
        except ModelError:  # from the data, such as an index out of range; PyTorch will raise its own error
            raise
        except REFUSALS:
            if len(refused := self._refused.setdefault(session, set())) < MAX_REFUSED_SIZES:
                refused.add(sizes)
            raise
        for result, target in zip(results, targets, strict=False):
            if result is not target:
                target[...] = result
        return outputs

    def _empty(self, node: Any, symbols: dict[Any, int]) -> Any:
        like = node.meta["val"]
        shape = shape_of(like, symbols)
        return torch.empty_permuted(shape, self._orders[node], dtype=like.dtype, device="cpu")

    def _session(
        self, precision: str | None, is_frozen: bool, weights: Sequence[Any], live: Sequence[int]
    ) -> Session:
        fixed = {
            node: as_constant(weights[at], is_frozen)
            for at, node in enumerate(self._weights)
            if at not in live
        }
        given = [*self._inputs, *(self._weights[at] for at in live)]
        ports = [Port((), True, [str(symbol)]) for symbol in self._symbols]
        ports += [
            Port([_label(node.meta["val"].shape[axis]) for axis in self._orders[node]]) for node in given
        ]
        keywords: dict[str, Any] = self._keywords | {"precision": precision}
        return Session(
            partial(self._build, fixed, given), ports, Options.checked(**keywords), new_resources()
        )

    def _build(
        self, fixed: dict[Any, Tensor], given: Sequence[Any], g: GraphBuilder, inputs: list[Any]
    ) -> list[Tensor]:
        numbers = (x.array() if x.constant else x.formulas for x in inputs)
        translation = Translation(g, {symbol: next(numbers).item() for symbol in self._symbols})
        for node, x in fixed.items():
            translation.give(node, x)
        for node, x in zip(given, inputs[len(self._symbols) :], strict=True):
            translation.give(node, in_order(g, x, _inverse(self._orders[node])))
        for node in self._nodes:
            translation.add(node)
        results = [in_order(g, translation.result(node), self._orders[node]) for node in self._outputs]
        # One element of each input that is changed, or else a write that nothing reads would be dropped.
        changed = map(translation.result, self._writers)
        return results + [g.slice(x, dict.fromkeys(range(x.ndim), Span(0, 1))) for x in changed]


def _precision() -> str | None:
    """PyTorch's setting, or ours where that is the default."""
    word = torch.get_float32_matmul_precision()
    return None if word == "highest" else word


def _inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def _label(size: Any) -> Any:
    return size if isinstance(size, int) else str(size)
