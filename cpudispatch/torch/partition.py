"""Cuts a graph of ATen operators into parts that we run, and what PyTorch runs between them."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from .coverage import warn_if_mostly_pytorchs
from .in_place import writes
from .part import Part
from .reports import Report
from .translation import can_translate, is_tensor, symbols_of, tensor_arguments
from .weights import SMALL_WEIGHT_BYTES

_LAYERS = {getattr(torch.ops.aten, name).default for name in ("convolution", "mm", "addmm", "bmm")}


class Partition:
    """`module` does what the given one does. `weights` are the positions of the inputs that seldom change."""

    def __init__(
        self, module: Any, weights: Collection[int], keywords: dict[str, Any], report: Report
    ) -> None:
        nodes, self._keywords, self._report = list(module.graph.nodes), keywords, report
        given = [node for node in nodes if node.op == "placeholder"]
        self._weights = {given[at] for at in weights} | {node for node in nodes if node.op == "get_attr"}
        self._sizes = given_sizes(nodes)
        self._native = native_nodes(nodes)
        self._needed = self._needed_nodes(nodes)

        self._graph, self._copies = fx.Graph(), dict[Any, Any]()
        self._open: dict[Any, None] = {}
        for node in (node for node in nodes if node in self._needed):
            if node in self._native:
                self._open[node] = None
            else:
                # The open part may read what this node overwrites, and may itself write.
                is_barrier = node.op == "output" or writes(node)
                if self._open and (is_barrier or not self._open.keys().isdisjoint(node.all_input_nodes)):
                    self._close()
                self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)
        self.module = fx.GraphModule(module, self._graph)

        operators = [x for x in nodes if x in self._needed and isinstance(x.target, torch._ops.OperatorBase)]
        ours = [node for node in operators if node in self._native]
        theirs = [node for node in operators if node not in self._native and not _is_free(node)]
        report.ours.update(str(node.target) for node in ours)
        report.in_pytorch.update(str(node.target) for node in theirs)
        warn_if_mostly_pytorchs(ours, theirs)

    def _needed_nodes(self, nodes: list[Any]) -> set[Any]:
        """A part works sizes out itself, so most of the nodes that compute them can go."""
        needed = set()
        for node in reversed(nodes):
            if node in needed or node.is_impure():
                needed.add(node)
                needed.update(tensor_arguments(node) if node in self._native else node.all_input_nodes)
        return needed

    def _close(self) -> None:
        nodes, is_inside = list(self._open), self._open.__contains__
        inputs = list(dict.fromkeys(x for node in nodes for x in tensor_arguments(node) if not is_inside(x)))
        outputs = [node for node in nodes if any(u in self._needed and not is_inside(u) for u in node.users)]
        packed = _worth_packing(nodes, self._weights.intersection(inputs))
        weights, others = ([x for x in inputs if (x in packed) == kind] for kind in (True, False))
        symbols = sorted({symbol for node in nodes for symbol in symbols_of(node)}, key=str)
        part = Part(nodes, weights, others, symbols, outputs, self._keywords, self._report)

        def run_part(*arguments: Any) -> list[Any]:
            return part.run(*arguments)

        groups = weights, others, [self._sizes[symbol] for symbol in symbols]
        results = self._graph.call_function(
            run_part, tuple([self._copies[x] for x in group] for group in groups)
        )
        for number, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, number))
        self._open = {}
        self._report.parts += 1


def _worth_packing(nodes: list[Any], weights: set[Any]) -> set[Any]:
    """The small weights, and those that a layer multiplies by. Others, such as embeddings, are inputs."""
    weights = {x for x in weights if all(isinstance(length, int) for length in x.meta["val"].shape)}
    weights = {x for x in weights if not x.meta["val"].is_neg()}
    sources = {x: {x} for x in weights}  # for each node that depends on weights alone
    found = {x for x in weights if x.meta["val"].nbytes <= SMALL_WEIGHT_BYTES}
    for node in nodes:
        arguments = tensor_arguments(node)
        reached = {weight for x in arguments for weight in sources.get(x, ())}
        if all(x in sources for x in arguments):
            sources[node] = reached
        if node.target in _LAYERS:
            found |= reached
    return found


def _is_free(node: Any) -> bool:
    return getattr(node.target, "is_view", False) or not isinstance(
        node.meta.get("val"), torch.Tensor | tuple | list
    )


def given_sizes(nodes: list[Any]) -> dict[Any, Any]:
    """The inputs that are sizes, by their formulas."""
    given = [node for node in nodes if node.op == "placeholder"]
    return {x.meta["val"].node.expr: x for x in given if isinstance(x.meta.get("val"), torch.SymInt)}


def native_nodes(nodes: list[Any]) -> set[Any]:
    """A view that the caller gets must share its memory as it does in PyTorch, so PyTorch makes it."""
    native, shared, symbols = set(), set(), given_sizes(nodes)
    for node in reversed(nodes):
        if node.op == "output" or "as_strided" in str(node.target):
            shared.update(node.all_input_nodes)
        elif node in shared and getattr(node.target, "is_view", False):
            shared.add(node.args[0])
        elif node.op == "call_function" and symbols_of(node) <= set(symbols) and can_translate(node):
            native.add(node)
            native.update(node.users if not is_tensor(node) else ())  # they each pick one of its results
    return native
