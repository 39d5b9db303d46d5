"""Builds the graph of a model's nodes: folds what is constant, and translates the rest.

Most models are a single stage. A stage ends where a shape is only known once the data is there, as after a
Loop or a Range of a computed length. The nodes behind that point make the next stage, a session of its own.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..base.symbols import Undecided, is_symbolic
from ..graph.builder import GraphBuilder
from ..graph.ops import Origin
from ..graph.options import Options
from ..graph.report import Row
from ..graph.resources import Resources
from ..graph.session import Log, Session, Stage
from ..graph.signature import Label, Opaque, Port, is_plain
from ..graph.tensors import Tensor
from .branches import inline_branch
from .folding import Folder
from .operators import OPERATORS, Translator
from .reference import can_fold
from .source import SourceNode

Runner = Callable[[list[Any], Log | None], list[Any]]
"""Runs a node between two stages: from the values of its `reads` to its named outputs."""


@dataclass(frozen=True)
class Context:
    """What all stages of one model share."""

    folder: Folder
    options: Options
    resources: Resources = field(default_factory=Resources)


@dataclass(frozen=True)
class Nodes:
    """Nodes that compute `wanted` from `constants` and from the values that `given` names."""

    context: Context
    nodes: Sequence[SourceNode]
    constants: Mapping[str, Tensor]
    given: Sequence[str]
    wanted: Sequence[str]

    def session(self, ports: Sequence[Port]) -> Session:
        """A value that sets a shape, such as Reshape's second input, becomes a setting."""
        names = settings_of(self.nodes)
        pairs = zip(self.given, ports, strict=True)
        ports = [port._replace(is_setting=True) if name in names else port for name, port in pairs]
        return Session(self._build, ports, self.context.options, self.context.resources)

    def _build(self, g: GraphBuilder, inputs: list[Any]) -> Sequence[Any] | Stage:
        walk = _Walk(self, g, inputs)
        values = walk.values
        if not walk.tail and not walk.later:
            return [values[name] for name in self.wanted]

        needed = dict.fromkeys([*self.wanted, *(name for node in walk.later for name in node.reads)])
        constants = {name: values[name] for name in needed if walk.is_constant(name)}
        live = [name for name in needed if name not in constants and name not in walk.postponed]
        rest = Nodes(self.context, walk.later, constants, live, self.wanted)
        session = rest.session([_port(values.get(name)) for name in live])
        if not walk.tail:
            return Stage([values[name] for name in live], session)
        read = dict.fromkeys([*live, *(name for node in walk.tail for name in node.reads)])
        names = [name for name in read if name in values]
        tail = [(node, walk.runner(node)) for node in walk.tail]
        return Stage([values[name] for name in names], session, partial(_run_tail, tail, names, live))


def settings_of(nodes: Iterable[SourceNode]) -> set[str]:
    return {name for node in nodes for name in _settings(node)}


def _settings(node: SourceNode) -> list[str]:
    positions = OPERATORS[node.operator].settings if node.operator in OPERATORS else ()
    if node.operator == "If":
        positions = (0,)
    return [name for position, name in enumerate(node.inputs) if name and position in positions]


def _port(value: Tensor | Opaque | None) -> Port:
    """What the next stage can know of a value: its fixed sizes, and which others are the same."""
    if not isinstance(value, Tensor):
        return Port()
    elements = None if value.formulas is None else list(map(_label, value.formulas.flat))
    return Port(list(map(_label, value.shape)), elements is not None, elements)


def _label(size: Any) -> Label:
    return size.token if is_symbolic(size) else size


def _run_tail(
    tail: Sequence[tuple[SourceNode, Runner]],
    names: Sequence[str],
    live: Sequence[str],
    arrays: list[Any],
    log: Log | None,
) -> list[Any]:
    values = dict(zip(names, arrays, strict=True))
    for node, run in tail:
        results = run([values[name] for name in node.reads], log)
        values.update(zip(filter(None, node.outputs), results, strict=True))
    return [_dense(values[name]) for name in live]


def _dense(value: Any) -> Any:
    return value.copy() if is_plain(value) and not value.flags.c_contiguous else value


class _Walk:
    """Sorts each node into the graph, the tail that runs in Python after it, or the later stages."""

    def __init__(self, todo: Nodes, g: GraphBuilder, inputs: Sequence[Any]) -> None:
        self.tail: list[SourceNode] = []
        self.later: list[SourceNode] = []
        self.postponed: set[str] = set()  # the outputs of the later nodes
        self.values: dict[str, Any] = {**todo.constants, **dict(zip(todo.given, inputs, strict=True))}
        self._given = set(todo.given)
        self._context = todo.context
        self._builder = g
        self._translator = Translator(g)
        self._pending = deque(todo.nodes)
        while self._pending:
            node = self._pending.popleft()
            with node.blamed():
                try:
                    self._visit(node)
                except Undecided:  # a size that depends on data, and that the next stage will know
                    self._postpone(node)

    def is_constant(self, name: str) -> bool:
        return getattr(self.values.get(name), "constant", None) is not None

    def runner(self, node: SourceNode) -> Runner:
        return partial(_on_the_reference, self._context.folder.reference.run, node)

    def _visit(self, node: SourceNode) -> None:
        has_tensors = all(isinstance(self.values.get(name), Tensor) for name in node.reads)
        if self._must_wait(node):
            self._postpone(node)
        elif node.operator == "If" and self._is_known(node.inputs[0]):
            condition = self.values[node.inputs[0]]
            holds = (condition.array() if condition.constant else condition.formulas).item()
            self._pending.extendleft(reversed(inline_branch(node, bool(holds))))
        elif has_tensors and (results := self._results(node)):
            self.values.update(zip(filter(None, node.outputs), results, strict=True))
        else:
            self.tail.append(node)

    def _postpone(self, node: SourceNode) -> None:
        self.later.append(node)
        self.postponed.update(node.outputs)

    def _must_wait(self, node: SourceNode) -> bool:
        """Whether the next stage would know something that lets the node run natively."""
        if not self.postponed.isdisjoint(node.reads):
            return True
        if node.operator not in OPERATORS and node.operator != "If":
            return False
        unknown = [name for name in node.reads if name not in self.values]
        unknown += [name for name in _settings(node) if not self._is_known(name)]
        return not self._given.issuperset(unknown)

    def _is_known(self, name: str) -> bool:
        return self.is_constant(name) or getattr(self.values.get(name), "formulas", None) is not None

    def _results(self, node: SourceNode) -> list[Tensor] | None:
        folder = self._context.folder
        operands = [self.values[name] for name in node.reads]
        is_free = node.operator in OPERATORS and OPERATORS[node.operator].is_free
        if not is_free and all(operand.constant for operand in operands) and can_fold(node):
            return folder.fold(node, operands)
        self._builder.origin = Origin(node.name, node.operator)
        if results := self._translator.translate(node, self.values):
            return results
        if results := folder.reference.infer(node, operands):
            self._builder.foreign(partial(folder.reference.run, node), operands, results)
        return results


def _on_the_reference(run: Callable[..., Any], node: SourceNode, values: list[Any], log: Log | None) -> Any:
    start = time.perf_counter()
    results = run(node, values)
    if log is not None:
        seconds = time.perf_counter() - start if log.is_timed else None
        log.add(
            node,
            Row(node.name, node.operator, "ref_any", getattr(results[0], "shape", None), seconds=seconds),
        )
    return results
