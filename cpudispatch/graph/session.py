"""Runs a network at any sizes: builds its graph once, and keeps a plan for each bucket of sizes.

inputs ──> signature ──> Trace (graph, passes) ──> Plan (kernels, arena) ──> Call (shapes, tables)
           types, ranks  for all sizes that        for a bucket of           for these sizes
           0s and 1s     meet its guards           sizes
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..base.symbols import Range, Scope, Valuation, atom_of, bucket, symbol, wide_bucket
from ..machine.threads import get_num_threads
from ..problem import Node
from ..runtime.worksheet import FAILED, Worksheet
from .builder import GraphBuilder
from .graph import Graph
from .lowering import lower
from .memory import assign_offsets
from .ops import Op
from .options import Options
from .passes import optimise
from .plan import Call, Plan, Targets
from .report import Row
from .resources import Resources
from .schedule import Schedule
from .shape_arithmetic import MAX_SIZE_LIST
from .signature import LARGEST, SMALLEST, Opaque, Port, inputs_for, is_plain, signature_of
from .tensors import Tensor

# Calls whose exact shapes are remembered, and the most that the tables of one may take.
MAX_REMEMBERED = 128
MAX_REMEMBERED_BYTES = 64 << 10
# Where the upper ends of a bucket would need a larger arena, each size gets a plan of its own.
MAX_BUCKET_ARENA_BYTES = 2 << 30
# Operations whose results are this small in the mean run in less time than it takes to plan them. So a graph
# of those gets wide buckets.
SMALL_RESULT_BYTES = 512 << 10
# A pass that asks for an example sees this. None should.
_ANY_SIZE = 64


@dataclass
class Log:
    """Collects what runs, for reports. Unless `is_timed`, only what later sizes depend on is run."""

    is_timed: bool
    rows: dict[Hashable, Row] = field(default_factory=dict)
    problems: list[Node] = field(default_factory=list)

    def add(self, key: Hashable, row: Row) -> None:
        """What runs again under the same key, as a loop's body does, adds up in one row."""
        if (old := self.rows.get(key)) is not None:
            seconds = None if row.seconds is None else row.seconds + (old.seconds or 0)
            row = replace(row, seconds=seconds, flops=row.flops + old.flops)
        self.rows[key] = row


class Stage(NamedTuple):
    """A graph that is only the first part of a network, because a later shape depends on its results.

    `between` maps the values of `outputs` to the inputs of `rest`, in Python.
    """

    outputs: Sequence[Tensor | Opaque]
    rest: Session
    between: Callable[[list[Any], Log | None], list[Any]] | None = None


Build = Callable[[GraphBuilder, list[Any]], Sequence[Tensor | Opaque] | Stage]
"""Adds a network to a builder, given what stands for each input, and returns its outputs."""


class Trace:
    """The optimised graph for one signature, and the plans that were made from it."""

    def __init__(self, build: Build, signature: Sequence[Any], sizes: list[int], options: Options) -> None:
        early = [symbol(f"n{number}") for number in range(len(sizes))]
        ranges = (Range(SMALLEST, LARGEST, _ANY_SIZE, size) for size in sizes)
        with Scope(zip(early, ranges, strict=True)) as self._scope:
            g = GraphBuilder()
            inputs = inputs_for(g, signature, early)
            built = build(g, inputs)
            stage = built if isinstance(built, Stage) else None
            outputs: Sequence[Any] = stage.outputs if stage else built
            self.rest: Session | None = stage.rest if stage else None
            self.between = stage.between if stage else None

            # Each output is one of the inputs, a constant, or else the next of the plan's results.
            places = {item: number for number, item in enumerate(inputs)}
            self.sources = [places.get(y, y if getattr(y, "constant", None) else None) for y in outputs]
            computed: list[Any] = [
                y for y, source in zip(outputs, self.sources, strict=True) if source is None
            ]
            self.is_all_computed = len(computed) == len(outputs)
            self.graph = Graph(g.ops, inputs, computed)
            self.inputs = [places[tensor] for tensor in self.graph.inputs]
            optimise(self.graph, options)

            self._guards = self._scope.guards
            self._limits = list(map(self._scope.narrowed, early))
        used = self.graph.symbols()
        self._bucketed = [number for number, item in enumerate(early) if atom_of(item) in used]
        self._sheet = Worksheet(early)
        for guard in self._guards:
            self._sheet.require(guard)
        self._sheet.finish()
        self.plans: dict[Hashable, tuple[Plan, ...]] = {}
        self._is_small: dict[tuple[int, ...], bool] = {}  # by the upper ends of wide buckets

    def admits(self, sizes: Sequence[int]) -> bool:
        return not (self._guards and self._sheet.filled(sizes)[FAILED])

    def of_results(self, targets: Targets) -> Targets:
        """Those of the network's targets that belong to this graph's results."""
        if self.rest is not None:
            return ()
        return [target for target, source in zip(targets, self.sources, strict=True) if source is None]

    def _buckets(self, sizes: Sequence[int]) -> list[Range]:
        """Of the sizes that the graph depends on."""
        wide = [wide_bucket(sizes[number]) for number in self._bucketed]
        ends = tuple([known.upper for known in wide])
        if ends not in self._is_small:
            values = [known.example for _, known in self._scope.ranges]
            for number, end in zip(self._bucketed, ends, strict=True):
                values[number] = end
            value = Valuation(zip(self._scope.symbols, values, strict=True))
            nbytes = [op.y.nbytes for op in self.graph.ops(Op)]
            self._is_small[ends] = sum(map(value, nbytes)) <= SMALL_RESULT_BYTES * len(nbytes)
        return wide if self._is_small[ends] else [bucket(sizes[number]) for number in self._bucketed]

    def bucket_key(self, sizes: Sequence[int]) -> Hashable:
        return get_num_threads(), *[known[:2] for known in self._buckets(sizes)]

    def scope_for(self, sizes: Sequence[int], *, is_exact: bool = False) -> Scope:
        """The scope of the bucket that holds these sizes, or of just them."""
        ranges = [known for _, known in self._scope.ranges]
        for number, size in enumerate(sizes):
            ranges[number] = ranges[number]._replace(value=size)
        for number, wide in zip(self._bucketed, self._buckets(sizes), strict=True):
            low, high = self._limits[number]
            low, high = (sizes[number],) * 2 if is_exact else (max(wide.lower, low), min(wide.upper, high))
            ranges[number] = Range(low, high, min(max(wide.example, low), high), wide.value)
        scope = Scope(zip(self._scope.symbols, ranges, strict=True))
        for guard in self._guards:
            scope.assume(guard)
        scope.fit_example()
        return scope


class Session:
    """A network that any number of threads may run at once.

    `build` is called for each signature and again where a guard fails. Sessions that are parts of one model
    share its `resources`.

    >>> session = Session(lambda g, inputs: [g.apply("relu", inputs[0])], [Port()], Options(), Resources())
    >>> session.run([np.float32([-1, 2, 3])])
    [array([0., 2., 3.], dtype=float32)]
    """

    def __init__(self, build: Build, ports: Sequence[Port], options: Options, resources: Resources) -> None:
        self._build, self._ports = build, tuple(ports)
        self._options, self._resources = options, resources
        self._settings = [number for number, port in enumerate(ports) if port.is_setting]
        self._traces: dict[Hashable, tuple[Trace, ...]] = {}
        self._remembered: dict[Hashable, tuple[Trace, Plan, Call]] = {}

    def run(self, values: Sequence[Any], log: Log | None = None, targets: Targets = ()) -> list[Any]:
        """The outputs, which are the caller's. Arrays among the inputs are dense and in native byte order."""
        resources = self._resources
        since = resources.clock
        results = self.run_within(values, log, targets=targets)
        if resources.has_grown:
            resources.trim(since)
        return results

    def run_within(
        self, values: Sequence[Any], log: Log | None, *, is_body: bool = False, targets: Targets = ()
    ) -> list[Any]:
        """As `run`, within the model's budget for one call.

        The body of a loop runs even for a report, and its results may be its inputs or its constants.
        """
        session: Session | None = self
        while session is not None:
            if log is not None and not (log.is_timed or is_body):
                if session.describe(values, last := Log(is_timed=False)):
                    log.rows |= last.rows
                    log.problems += last.problems
                    return []
            trace, plan, call = session._find(values)
            plan.last_used = self._resources.clock = self._resources.clock + 1
            inputs = [values[number] for number in trace.inputs]
            into = targets and trace.of_results(targets)
            if log is None:
                results = plan.run(call, inputs, None, into)[0]
            else:
                results = _run_logged(plan, call, inputs, log, into)
            session = trace.rest
            if not trace.is_all_computed:
                results = _with_the_others(trace.sources, results, values, copies=not (session or is_body))
            values = trace.between(results, log) if trace.between else results
        return list(values)

    def prepare(self, values: Sequence[Any]) -> None:
        """Make the first plan for inputs like these. Only the contents of settings count."""
        self._find(values)

    def _find(self, values: Sequence[Any]) -> tuple[Trace, Plan, Call]:
        key: Any = [(value.shape, value.dtype) if isinstance(value, np.ndarray) else None for value in values]
        key += [v.tobytes() for i in self._settings if is_plain(v := values[i]) and v.size <= MAX_SIZE_LIST]
        key = (get_num_threads(), *key)
        found = self._remembered.get(key)
        if found is None:
            signature, sizes = signature_of(self._ports, values)
            found = self._known(signature, sizes)
            if found is None:
                with self._resources.planning():
                    found = self._known(signature, sizes) or self._planned(signature, sizes)
            if sum([table.nbytes for table in found[2].tables]) <= MAX_REMEMBERED_BYTES:
                if len(self._remembered) >= MAX_REMEMBERED:
                    self._remembered.clear()
                self._remembered[key] = found
        return found

    def _trace(self, signature: Hashable, sizes: list[int]) -> Trace | None:
        for trace in self._traces.get(signature, ()):
            if trace.admits(sizes):
                return trace
        return None

    def _known(self, signature: Hashable, sizes: list[int]) -> tuple[Trace, Plan, Call] | None:
        if trace := self._trace(signature, sizes):
            for plan in trace.plans.get(trace.bucket_key(sizes), ()):
                if call := plan.call_for(sizes):
                    return trace, plan, call
        return None

    def _planned(self, signature: Any, sizes: list[int]) -> tuple[Trace, Plan, Call]:
        trace = self._trace(signature, sizes) or Trace(self._build, signature, sizes, self._options)
        for is_exact in (False, True):
            with trace.scope_for(sizes, is_exact=is_exact) as scope:
                schedule = lower(trace.graph, self._options, scope.symbols)
                arena = assign_offsets([[view.buffer for view in item.views] for item in schedule.launches])
                if is_exact or not sizes or arena[1] <= MAX_BUCKET_ARENA_BYTES:
                    plan = Plan(schedule, scope, arena, self._resources)
                    break
        if not trace.plans:
            self._traces[signature] = (*self._traces.get(signature, ()), trace)
        key = trace.bucket_key(sizes)
        trace.plans[key] = (*trace.plans.get(key, ()), plan)
        self._resources.add(
            plan, partial(_forget, weakref.ref(self), signature, weakref.ref(trace), key, plan)
        )
        call = plan.call_for(sizes)
        assert call is not None
        return trace, plan, call

    def describe(self, values: Sequence[Any], log: Log) -> bool:
        """Report on the graph without making code or packing weights. False if a later stage follows."""
        signature, sizes = signature_of(self._ports, values)
        with self._resources.planning():
            trace = self._trace(signature, sizes) or Trace(self._build, signature, sizes, self._options)
            with trace.scope_for(sizes) as scope:
                schedule = lower(trace.graph, self._options, scope.symbols)
        # A late size is shown at its most.
        known = ((item, ends.upper if ends.value is None else ends.value) for item, ends in scope.ranges)
        _report(schedule, Valuation(known), None, log)
        return trace.rest is None


def _forget(
    owner: weakref.ref[Session], signature: Hashable, origin: weakref.ref[Trace], key: Hashable, plan: Plan
) -> None:
    """A trace goes with its last plan. Both references are weak, since both lead to the resources."""
    if (session := owner()) and (trace := origin()):
        session._remembered.clear()
        _remove(trace.plans, key, plan)
        if not trace.plans:
            _remove(session._traces, signature, trace)


def _remove(table: dict[Hashable, Any], key: Hashable, item: Any) -> None:
    table[key] = tuple(other for other in table[key] if other is not item)
    if not table[key]:
        del table[key]


def _with_the_others(
    sources: Sequence[Any], results: list[Any], values: Sequence[Any], copies: bool
) -> list[Any]:
    """All outputs, of which `results` are those that were computed."""
    computed, outputs = iter(results), []
    for source in sources:
        if source is None:
            outputs.append(next(computed))
            continue
        value = values[source] if isinstance(source, int) else source.array()
        if is_plain(value):
            outputs.append(value.copy() if copies or not value.flags.c_contiguous else value)
        else:
            outputs.append(copy.deepcopy(value) if copies else value)
    return outputs


def _run_logged(plan: Plan, call: Call, inputs: Sequence[Any], log: Log, targets: Targets) -> list[Any]:
    seconds: list[float] | None = [] if log.is_timed else None
    results, value = plan.run(call, inputs, seconds, targets)
    _report(plan.schedule, value, seconds, log)
    return results


def _report(schedule: Schedule, value: Valuation, seconds: list[float] | None, log: Log) -> None:
    rows, numbers = schedule.rows(value)
    spent = [0.0] * len(rows)
    for number, part in zip(numbers, seconds or (), strict=False):
        spent[number] += part
    for number, row in enumerate(rows):
        log.add((schedule, number), row if seconds is None else replace(row, seconds=spent[number]))
    log.problems += schedule.problems(value)
