"""Specialises a model's nodes for the values at hand: folds what is constant, and plans the rest.

Most models are a single stage. A stage ends where a shape depends on data, as after NonZero, and the
nodes behind that point make the next stage, which is planned when the data is there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..base.dtypes import is_half
from ..graph.builder import GraphBuilder
from ..graph.graph import Graph
from ..graph.ops import Origin
from ..graph.tensors import Constant, Tensor, constant
from .branches import inline_branch
from .operators import OPERATORS, Translator
from .reference import MAX_SIZE_LIST, Reference, can_fold, is_plain
from .source import SourceNode
from .unplanned import are_light


@dataclass(frozen=True)
class Remainder:
    """The nodes that have yet to run, and the constants that they or the caller need."""

    nodes: tuple[SourceNode, ...]
    constants: Mapping[str, Tensor]
    # Values that set a shape, such as Reshape's second input. A plan is made for their contents.
    settings: frozenset[str]
    is_light: bool  # whether to try running the nodes without a plan

    @classmethod
    def of(cls, nodes: Sequence[SourceNode], constants: Mapping[str, Tensor]) -> Remainder:
        settings = frozenset(name for node in nodes for name in _settings(node))
        return cls(tuple(nodes), constants, settings, are_light(nodes))

    def is_setting(self, name: str, value: np.ndarray) -> bool:
        return name in self.settings and value.size <= MAX_SIZE_LIST

    def signature(self, values: Mapping[str, Any]) -> tuple[Any, ...]:
        """All that a stage made from these nodes depends on."""
        return tuple(
            (name, value.shape, value.dtype, self.is_setting(name, value) and value.tobytes())
            if is_plain(value)
            else name
            for name, value in values.items()
        )


@dataclass(frozen=True)
class Stage:
    """Runs `graph`, from and to the values named, and then the nodes in `tail` on the reference.

    `live` names the values to hand on.
    """

    graph: Graph
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    tail: tuple[SourceNode, ...]
    live: tuple[str, ...]
    remainder: Remainder

    def value(self, name: str, values: Mapping[str, Any]) -> Any:
        """What the call has computed under this name, or else the constant."""
        return values[name] if name in values else self.remainder.constants[name].array()


class Folder:
    """Computes nodes whose inputs are all constant. What follows from the weights alone is computed once."""

    def __init__(self, weights: Mapping[str, np.ndarray], reference: Reference) -> None:
        self.reference = reference
        self.weights = {name: _named(name, array) for name, array in weights.items() if is_plain(array)}
        self._shared = set(self.weights.values())
        self._results: dict[SourceNode, list[Tensor]] = {}

    def fold(self, node: SourceNode, operands: Sequence[Tensor]) -> list[Tensor] | None:
        """None if a result is no array of numbers."""
        is_shared = self._shared.issuperset(operands)
        if is_shared and node in self._results:
            return self._results[node]
        arrays = _on_our_own(node, operands) or self.reference.run(node, [item.array() for item in operands])
        if not all(map(is_plain, arrays)):
            return None
        results = [constant(array) for array in arrays]
        if is_shared:
            self._results[node] = results
            self._shared.update(results)
        return results


def _on_our_own(node: SourceNode, operands: Sequence[Tensor]) -> list[np.ndarray] | None:
    """The builder folds the usual arithmetic on shapes, and the reference takes a second to import."""
    if any(is_half(operand.dtype) for operand in operands):
        return None
    results = Translator(GraphBuilder()).translate(node, dict(zip(node.reads, operands, strict=True)))
    if results and all(result.constant for result in results):
        return [result.array() for result in results]
    return None


def _named(name: str, array: np.ndarray) -> Tensor:
    # Read-only, so that nobody can change the model through an array that the reference passed on.
    array = array.view()
    array.flags.writeable = False
    return Tensor(array.shape, array.dtype, Constant(name, lambda: array))


def _settings(node: SourceNode) -> list[str]:
    positions = OPERATORS[node.operator].settings if node.operator in OPERATORS else ()
    if node.operator == "If":
        positions = (0,)
    return [name for position, name in enumerate(node.inputs) if name and position in positions]


def specialise(todo: Remainder, values: Mapping[str, Any], wanted: Sequence[str], folder: Folder) -> Stage:
    """The next stage on the way to the `wanted` values. Of most `values` only the shape and type count."""
    walk = _Walk(todo, values, folder)
    while walk.pending:
        node = walk.pending.popleft()
        with node.blamed():
            walk.visit(node)

    needed_later = dict.fromkeys([*wanted, *(name for node in walk.later for name in node.reads)])
    needed_now = dict.fromkeys([*wanted, *(name for node in walk.tail for name in node.reads)])
    known = {name: walk.tensors[name] for name in needed_later | needed_now if name in walk.tensors}
    constants = {name: tensor for name, tensor in known.items() if tensor.constant}
    outputs = {name: tensor for name, tensor in known.items() if not tensor.constant and name not in values}
    graph = Graph(walk.builder.ops, list(walk.inputs.values()), list(outputs.values()))
    live = tuple(name for name in needed_later if name not in constants and name not in walk.postponed)
    remainder = Remainder.of(walk.later, constants)
    return Stage(graph, tuple(walk.inputs), tuple(outputs), tuple(walk.tail), live, remainder)


class _Walk:
    """Sorts each node into the graph, the tail or the later stages."""

    def __init__(self, todo: Remainder, values: Mapping[str, Any], folder: Folder) -> None:
        self.pending = deque(todo.nodes)
        self.builder = GraphBuilder()
        self.tail: list[SourceNode] = []
        self.later: list[SourceNode] = []
        self.postponed: set[str] = set()  # the outputs of the later nodes
        self.inputs: dict[str, Tensor] = {}
        self.tensors = {name: tensor for name, tensor in todo.constants.items() if name not in values}
        for name, value in values.items():
            if is_plain(value) and todo.is_setting(name, value):
                self.tensors[name] = constant(value.copy())
            elif is_plain(value):
                self.tensors[name] = self.inputs[name] = Tensor(value.shape, value.dtype)
        self._given = values
        self._folder = folder
        self._translator = Translator(self.builder)

    def visit(self, node: SourceNode) -> None:
        if self._must_wait(node):
            self.later.append(node)
            self.postponed.update(node.outputs)
        elif node.operator == "If" and self._is_constant(node.inputs[0]):
            condition = bool(self.tensors[node.inputs[0]].array().item())
            self.pending.extendleft(reversed(inline_branch(node, condition)))
        elif all(name in self.tensors for name in node.reads) and (results := self._results(node)):
            self.tensors.update(zip(filter(None, node.outputs), results, strict=True))
        else:
            self.tail.append(node)

    def _must_wait(self, node: SourceNode) -> bool:
        """Whether the next stage would know something that lets the node run natively."""
        if not self.postponed.isdisjoint(node.reads):
            return True
        if node.operator not in OPERATORS and node.operator != "If":
            return False
        unknown = [name for name in node.reads if name not in self.tensors]
        unknown += [name for name in _settings(node) if not self._is_constant(name)]
        return any(name not in self._given for name in unknown)

    def _is_constant(self, name: str) -> bool:
        return name in self.tensors and self.tensors[name].constant is not None

    def _results(self, node: SourceNode) -> list[Tensor] | None:
        reference = self._folder.reference
        operands = [self.tensors[name] for name in node.reads]
        is_free = node.operator in OPERATORS and OPERATORS[node.operator].is_free
        if not is_free and all(operand.constant for operand in operands) and can_fold(node):
            return self._folder.fold(node, operands)
        self.builder.origin = Origin(node.name, node.operator)
        if results := self._translator.translate(node, self.tensors):
            return results
        if results := reference.infer(node, operands):
            self.builder.foreign(partial(reference.run, node), operands, results)
        return results
