"""Builds the graph of a model's nodes: folds what is constant, and translates the rest.

Most models are a single stage. A stage ends where a shape is only known once the data is there, as after a
Loop or a Range of a computed length. The nodes behind that point make the next stage, a session of its own.
So is the body of a loop.
"""

from __future__ import annotations

import time
from collections import ChainMap, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from ..base.dtypes import is_half
from ..base.python_share import charge_python
from ..base.stopping import stop_if_asked
from ..base.symbols import Undecided, is_symbolic
from ..graph.builder import GraphBuilder
from ..graph.options import Options
from ..graph.report import Log, Row
from ..graph.session import Session, Stage
from ..graph.signature import Opaque
from ..graph.tensors import Tensor, key_of
from ..planning.resources import Resources
from ..planning.signature import Label, Port, is_plain
from .folding import ConstantFolder
from .loops import LOOPS
from .operators import OPERATORS
from .script import Script, settings_of, sorted_nodes
from .source import SourceNode, outer_names
from .subgraphs import inline_branch, nodes_of
from .translator import Translator, run_on_arrays, wide_name

# After this many nodes in a row that must wait, a stage looks no further. Many stages thus take linear time.
PATIENCE = 64
# A body that captures constants made from sizes has a session for each of their values.
MAX_BODIES = 4096
SECONDS_PER_TURN = 1e-5  # the least that Python takes to call a planned body


@dataclass(frozen=True)
class Context:
    """What all stages of one model share. Each loop's body has its own `bodies`, so that none owns itself."""

    folder: ConstantFolder
    options: Options
    resources: Resources
    bodies: dict[tuple[Any, ...], Session] = field(default_factory=dict)


class _InPython(NamedTuple):
    """A node that runs between two stages. `run(values, log)` maps what it `reads` to what it `writes`."""

    node: SourceNode
    reads: Sequence[str]
    writes: Sequence[str]
    run: Callable[[dict[str, Any], Log | None], list[Any]]
    body: Session | None = None


@dataclass(frozen=True)
class Remainder:
    """The nodes that were put off, then a script's from `start` on. `given` names the values they get."""

    context: Context
    script: Script
    given: Sequence[str]
    put_off: Sequence[SourceNode] = ()
    start: int = 0
    folded: Mapping[str, Tensor] = field(default_factory=dict)

    def session(self, ports: Sequence[Port]) -> Session:
        """A value that sets a shape, such as Reshape's second input, becomes a setting."""
        names, last = {name for node in self.put_off for name in settings_of(node)}, self.script.last_settings
        ports = [
            port._replace(is_setting=True) if name in names or last.get(name, -1) >= self.start else port
            for name, port in zip(self.given, ports, strict=True)
        ]
        return Session(self._build, ports, self.context.options, self.context.resources)

    def _build(self, g: GraphBuilder, inputs: list[Any]) -> Sequence[Any] | Stage:
        walk, script = _Walk(self, g, inputs), self.script
        values, later, start = walk.values, walk.later, walk.place
        if not walk.tail and not later:
            return [values[name] for name in script.wanted]

        read = {name for node in later for name in node.reads}
        at_hand = [*walk.computed, *(name for item in walk.tail for name in item.node.outputs if name)]
        needed = [name for name in at_hand if name in read or script.last_reads.get(name, -1) >= start]
        needed += walk.unrounded(needed)
        folded = {name: values[name] for name in needed if walk.is_constant(name)}
        live = [name for name in needed if name not in folded]
        if len(later) > 2 * PATIENCE:
            script, later, start = (
                Script([*later, *script.nodes[start:]], script.constants, script.wanted),
                [],
                0,
            )
        rest = Remainder(self.context, script, live, later, start, folded)
        session = rest.session([_port(walk.computed.get(name)) for name in live])
        if not walk.tail:
            return Stage([values[name] for name in live], session)
        passed = dict.fromkeys([*live, *(name for item in walk.tail for name in item.reads)])
        names = [name for name in passed if name in values]
        between, bodies = partial(_run_tail, walk.tail, names, live), [i.body for i in walk.tail if i.body]
        return Stage([values[name] for name in names], session, between, bodies)


def _port(value: Tensor | Opaque | None) -> Port:
    """What the next stage can know of a value: its fixed sizes, and which others are the same."""
    if not isinstance(value, Tensor):
        return Port()
    elements = None if value.formulas is None else list(map(_label, value.formulas.flat))
    return Port(list(map(_label, value.shape)), elements is not None, elements)


def _label(size: Any) -> Label:
    return size.token if is_symbolic(size) else size


def _run_tail(
    tail: Sequence[_InPython], names: Sequence[str], live: Sequence[str], arrays: list[Any], log: Log | None
) -> list[Any]:
    values = dict(zip(names, arrays, strict=True))
    for _, _, writes, run, _ in tail:
        values.update(zip(writes, map(_dense, run(values, log)), strict=False))
    return [values[name] for name in live]


def _dense(value: Any) -> Any:
    return value.copy() if is_plain(value) and not value.flags.c_contiguous else value


class _Walk:
    """Sorts each node into the graph, the tail that runs in Python after it, or the later stages."""

    def __init__(self, todo: Remainder, g: GraphBuilder, inputs: Sequence[Any]) -> None:
        self.tail: list[_InPython] = []
        self.later: list[SourceNode] = []
        self.computed: dict[str, Any] = {**todo.folded, **dict(zip(todo.given, inputs, strict=True))}
        self.values: Any = ChainMap(self.computed, todo.script.constants)  # type: ignore[arg-type]
        self.place = todo.start
        self._postponed: set[str] = set()  # the outputs of the later nodes
        self._given = set(todo.given)
        self._context = todo.context
        self._translator = Translator(g, todo.context.folder)
        for name, value in self.computed.items():
            if wide_name(name) in self.computed:
                self._translator.adopt(value, self.computed[wide_name(name)])
        self._written: set[str] = set()  # by the tail
        self._tail_has_halves = False
        self._pending = deque(todo.put_off)
        nodes, waiting = todo.script.nodes, 0
        while self._pending or (self.place < len(nodes) and waiting < PATIENCE):
            if not self._pending:
                self._pending.append(nodes[self.place])
                self.place += 1
            node = self._pending.popleft()
            if self._is_done(node):
                waiting = 0
            else:
                waiting += 1
                self.later.append(node)
                self._postponed.update(node.outputs)

    def is_constant(self, name: str) -> bool:
        return getattr(self.values.get(name), "constant", None) is not None

    def unrounded(self, names: Sequence[str]) -> list[str]:
        """The names of the float32 forms that some of these values have."""
        for name in names:
            if wide := self._translator.wide_form(self.values.get(name)):
                self.computed[wide_name(name)] = wide
        return [name for name in map(wide_name, names) if name in self.computed or name in self._written]

    def _is_done(self, node: SourceNode) -> bool:
        computed, constants = self.values.maps
        operands = [computed[name] if name in computed else constants.get(name) for name in node.reads]
        if self._must_wait(node, operands):
            return False
        try:
            self._visit(node, operands)
        except Undecided:  # a size that depends on data, and that the next stage will know
            return False
        except Exception:
            with node.blamed():
                raise
        return True

    def _visit(self, node: SourceNode, operands: list[Any]) -> None:
        if node.operator == "If":
            condition = self.values[node.inputs[0]]
            if not _is_known(condition) or condition.size != 1:
                raise ValueError("its condition must have one element")
            holds = (condition.array() if condition.constant else condition.formulas).item()
            self._pending.extendleft(reversed(inline_branch(node, bool(holds))))
        elif node.operator in LOOPS:
            self._tail_has_halves |= _has_halves(operands)
            self.tail.append(self._loop(node))
        elif set(map(type, operands)) <= {Tensor} and (results := self._translator.add(node, operands)):
            self.computed.update(zip(filter(None, node.outputs), results, strict=True))
        else:
            run = partial(_on_the_reference, partial(run_on_arrays, self._context.folder.reference), node)
            self._tail_has_halves |= _has_halves(operands)
            writes = list(filter(None, node.outputs))
            writes += list(map(wide_name, writes)) if self._tail_has_halves else ()
            self._written.update(writes)
            self.tail.append(_InPython(node, [*node.reads, *self.unrounded(node.reads)], writes, run))

    def _must_wait(self, node: SourceNode, operands: list[Any]) -> bool:
        """Whether the next stage would know something that lets the node run natively."""
        if not self._postponed.isdisjoint(node.reads):
            return True
        if node.operator not in OPERATORS and node.operator != "If":
            return False
        settings = settings_of(node)
        for name, value in zip(node.reads, operands, strict=True):
            is_unknown = value is None or (name in settings and not _is_known(value))
            if is_unknown and name not in self._given:
                return True
        return False

    def _loop(self, node: SourceNode) -> _InPython:
        """The constants that its body takes from outside stay constants there."""
        body, context = node.attributes["body"], self._context
        captured = list(dict.fromkeys(filter(None, outer_names(body))))
        constants = {name: self.values[name] for name in captured if self.is_constant(name)}
        outer = [name for name in captured if name not in constants]
        key = (node, *constants, *map(key_of, constants.values()))
        if key not in context.bodies:
            if len(context.bodies) > MAX_BODIES:
                context.bodies.clear()
            given, wanted = [*(value.name for value in body.input), *outer], [y.name for y in body.output]
            script = Script(
                sorted_nodes(nodes_of(node, "body"), [*given, *constants], wanted), constants, wanted
            )
            context.bodies[key] = Remainder(replace(context, bodies={}), script, given).session(
                [Port()] * len(given)
            )
        reads = [*filter(None, node.inputs), *outer]
        return _InPython(
            node,
            reads,
            list(filter(None, node.outputs)),
            partial(_run_loop, node, context.bodies[key], outer),
            context.bodies[key],
        )


def _is_known(value: Any) -> bool:
    return type(value) is Tensor and (value.constant is not None or value.formulas is not None)


def _has_halves(values: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) and is_half(x.dtype) for x in values)


def _run_loop(
    node: SourceNode, body: Session, outer: Sequence[str], values: dict[str, Any], log: Log | None
) -> list[Any]:
    captured, count = [values[name] for name in outer], len(node.attributes["body"].input)

    def turn(*inputs: Any) -> list[Any]:
        stop_if_asked()
        charge_python(SECONDS_PER_TURN)
        if len(inputs) != count:
            raise ValueError(f"its body has {count} inputs, but gets {len(inputs)}")
        return body.run_within([*inputs, *captured], log, is_body=True)

    with node.blamed():
        results = LOOPS[node.operator](node, turn, *map(values.get, node.inputs))
        results = [y for name, y in zip(node.outputs, results[: len(node.outputs)], strict=True) if name]
    if log is not None:
        log.add(node, Row(node.name, node.operator, "loop", getattr(results[0], "shape", None)))
    return results


def _on_the_reference(
    run: Callable[..., Any], node: SourceNode, values: dict[str, Any], log: Log | None
) -> Any:
    stop_if_asked()
    start = time.perf_counter()
    operands = [values[name] for name in node.reads]
    results, wide = run(node, operands, [values.get(wide_name(name), values[name]) for name in node.reads])
    charge_python(seconds := time.perf_counter() - start)
    if log is not None:
        shape = getattr(results[0], "shape", None)
        log.add(
            node, Row(node.name, node.operator, "ref_any", shape, seconds=seconds if log.is_timed else None)
        )
    return [*results, *wide]
