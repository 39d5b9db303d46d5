"""Finds the plan for a call: in memory, then among the stored ones, and only then by planning."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ..base import settings
from ..base.symbols import Range, Scope
from ..machine.threads import get_num_threads
from .digests import name_of
from .plan import CallSizes, Plan, Targets
from .resources import Plans, Resources, Shared, locks, remove
from .signature import MAX_SIZE_LIST, Port, is_plain, new_symbols, signature_of
from .trace import Outline, Traced, Tracer

# Calls whose exact shapes are remembered, and the most that the tables of one may take.
MAX_REMEMBERED = 128
MAX_REMEMBERED_BYTES = 64 << 10
MAX_SEEN = 512  # shapes that have come once


class Trace:
    """An outline in use. `traced()` gives the whole, for which a stored outline has to be traced again."""

    def __init__(self, name: str, outline: Outline, traced: Callable[[], Traced]) -> None:
        self.name, self.outline, self.traced = name, outline, traced
        self.rest: Planner | None = None
        self.between: Callable[[list[Any], Any], list[Any]] | None = None
        self.is_all_computed = all(source is None for source in outline.sources)
        self.plan_count = 0

    def buckets(self, sizes: Sequence[int]) -> dict[int, Range]:
        return dict(zip(self.outline.buckets.numbers, self.outline.buckets.of(sizes), strict=True))

    def key(self, signature: Hashable, sizes: Sequence[int]) -> tuple[Any, ...]:
        """Of the plans that may serve these sizes."""
        return (
            signature,
            self.name,
            get_num_threads(),
            *[known[:3] for known in self.outline.buckets.of(sizes)],
        )

    def of_results(self, targets: Targets) -> Targets:
        """Those of the network's targets that belong to this stage's results."""
        if self.rest is not None:
            return ()
        return [y for y, source in zip(targets, self.outline.sources, strict=True) if source is None]


class Planner:
    """Runs a computation at any sizes, from any number of threads.

    `tracer` is called for each signature and again where a guard fails. Planners that are parts of one model
    share its `resources`. One with a `name`, which tells it from all others there, has its plans stored.

    A `log` collects reports. It has `is_timed`, and without that only what later sizes depend on is run.
    """

    def __init__(self, tracer: Tracer, ports: Sequence[Port], resources: Resources, name: str = "") -> None:
        self.tracer, self.ports, self.resources, self.name = tracer, tuple(ports), resources, name
        self._settings = [number for number, port in enumerate(ports) if port.is_setting]
        self._traces: dict[Hashable, tuple[Trace, ...]] = {}
        self._plans: Plans[Plan] = Plans(resources, self._dropped)
        self._remembered: dict[Hashable, tuple[Trace, Plan, CallSizes]] = {}
        self._seen: set[int] = set()  # by hash

    def run(self, values: Sequence[Any], log: Any = None, targets: Targets = ()) -> list[Any]:
        """The outputs, which are the caller's. Arrays among the inputs are dense and in native byte order."""
        resources = self.resources
        since = resources.clock
        results = self.run_within(values, log, targets=targets)
        if resources.has_grown:
            resources.trim(since)
        return results

    def run_within(
        self, values: Sequence[Any], log: Any, *, is_body: bool = False, targets: Targets = ()
    ) -> list[Any]:
        """As `run`, within the model's budget for one call.

        The body of a loop runs even for a report, and its results may be its inputs or its constants.
        """
        planner: Planner | None = self
        resources = self.resources
        while planner is not None:
            if log is not None and not (log.is_timed or is_body) and planner.describe(values, log):
                return []
            trace, plan, call = planner.find(values, can_report=log is not None)
            plan.last_used = resources.clock = resources.clock + 1
            inputs = [values[number] for number in trace.outline.inputs]
            results = plan.run(call, inputs, resources, targets and trace.of_results(targets), log)
            planner = trace.rest
            if not trace.is_all_computed:
                sources = trace.outline.sources
                results = _with_the_others(sources, results, values, copies=not (planner or is_body))
            values = trace.between(results, log) if trace.between else results
        return list(values)

    def find(self, values: Sequence[Any], *, can_report: bool = False) -> tuple[Trace, Plan, CallSizes]:
        """The first stage's plan for inputs like these. Only the contents of settings count."""
        key: Any = [(value.shape, value.dtype) if isinstance(value, np.ndarray) else None for value in values]
        key += [v.tobytes() for i in self._settings if is_plain(v := values[i]) and v.size <= MAX_SIZE_LIST]
        key = (get_num_threads(), *key)
        found = self._remembered.get(key)
        if found is None or (can_report and not found[1].can_report):
            signature, sizes = signature_of(self.ports, values)
            trace, plan = self.plan_for(signature, sizes, can_report=can_report)
            found = trace, plan, plan.call_for(sizes)
            self._remember(key, found)
        return found

    def _remember(self, key: Hashable, found: tuple[Trace, Plan, CallSizes]) -> None:
        """Only shapes that come again. Keeping each of a decoder's would set off the cycle collector."""
        if (mark := hash(key)) not in self._seen:
            if len(self._seen) >= MAX_SEEN:
                self._seen.clear()
            self._seen.add(mark)
        elif sum([table.nbytes for table in found[2].tables]) <= MAX_REMEMBERED_BYTES:
            if len(self._remembered) >= MAX_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = found

    def plan_for(self, signature: Any, sizes: list[int], *, can_report: bool = False) -> tuple[Trace, Plan]:
        """Only a plan that has to be made waits for the planning of another."""
        if found := self._known(signature, sizes, can_report):
            return found
        can_report = can_report or settings.verbose()
        with locks.tables:
            if found := self._known(signature, sizes, can_report):
                return found
            trace = self._trace(signature, sizes) or self._stored_trace(signature, sizes)
            if not can_report and (found := self._stored(signature, sizes, trace)):
                return found
        with self.resources.planning():
            if found := self._known(signature, sizes, can_report):
                return found
            trace = self._trace(signature, sizes) or trace or self._new_trace(signature, sizes)
            return self._made(signature, sizes, trace, can_report)

    def describe(self, values: Sequence[Any], log: Any, *, even_if_staged: bool = False) -> bool:
        """Report without making code or packing weights. False if a later stage follows."""
        signature, sizes = signature_of(self.ports, values)
        with self.resources.planning():
            trace = self._trace(signature, sizes) or self._new_trace(signature, sizes)
            if trace.rest is None or even_if_staged:
                trace.traced().describe(sizes, trace.buckets(sizes), log)
        return trace.rest is None

    def _trace(self, signature: Hashable, sizes: list[int]) -> Trace | None:
        for trace in self._traces.get(signature, ()):
            if trace.outline.guards.admits(sizes):
                return trace
        return None

    def _known(self, signature: Hashable, sizes: list[int], can_report: bool) -> tuple[Trace, Plan] | None:
        trace = self._trace(signature, sizes)
        plan = trace and self._plans.find(trace.key(signature, sizes), sizes)
        return (trace, plan) if trace and plan and (plan.can_report or not can_report) else None

    def _stored_trace(self, signature: Any, sizes: list[int]) -> Trace | None:
        stored = self.resources.stored
        found = stored.find((self.name, signature), sizes) if self.name and stored else None
        return found and self._revived(signature, found[0])

    def _stored(self, signature: Any, sizes: list[int], trace: Trace | None) -> tuple[Trace, Plan] | None:
        stored = self.resources.stored
        if not (
            self.name and stored and trace and (found := stored.find(trace.key(signature, sizes), sizes))
        ):
            return None
        plan, constants = found
        shared = self.resources.shared
        plan.kept = frozenset(shared.setdefault(key, Shared(None, n)) for key, n in constants.items())
        return self._add(signature, sizes, trace, plan)

    def _made(self, signature: Any, sizes: list[int], trace: Trace, can_report: bool) -> tuple[Trace, Plan]:
        # An outline with Python after it is not stored, but its plans are.
        if not can_report and (found := self._stored(signature, sizes, trace)):
            return found
        plan = trace.traced().plan(sizes, trace.buckets(sizes), self.resources, can_report=can_report)
        if self.name and (stored := self.resources.stored) and plan.is_storable:
            if trace.between is None:
                stored.put((self.name, signature), trace.outline.guards, trace.outline)
            stored.put(trace.key(signature, sizes), plan.guards, plan)
        return self._add(signature, sizes, trace, plan)

    def _new_trace(self, signature: Any, sizes: Sequence[int]) -> Trace:
        if self.resources.stored:
            self.resources.stored.follow_settings()  # constants are folded from here on
        traced = _traced(self.tracer, signature, sizes)
        trace = Trace(self._name_of(signature, traced.outline), traced.outline, lambda: traced)
        trace.rest, trace.between = traced.rest, traced.between
        for number, planner in enumerate([traced.rest, *traced.bodies] if self.name else ()):
            if planner is not None:
                planner.name = planner.name or name_of(trace.name, number)
        return trace

    def _revived(self, signature: Any, outline: Outline) -> Trace:
        traced = cache(partial(_traced, self.tracer, signature, outline.sizes))
        trace = Trace(self._name_of(signature, outline), outline, traced)
        if outline.rest is not None:
            trace.rest = Planner(
                partial(_trace_rest, traced), outline.rest, self.resources, name_of(trace.name, 0)
            )
        return trace

    def _name_of(self, signature: Any, outline: Outline) -> str:
        """All sizes that meet a trace's guards give that trace, so every process finds the same name."""
        return name_of(self.name, signature, bytes(outline.guards), outline.inputs)

    def _add(self, signature: Hashable, sizes: list[int], trace: Trace, plan: Plan) -> tuple[Trace, Plan]:
        with locks.tables:
            traces, key = self._traces.get(signature, ()), trace.key(signature, sizes)
            trace = next((other for other in traces if other.name == trace.name), trace)
            if not trace.plan_count:
                self._traces[signature] = (*traces, trace)
            trace.plan_count += 1
            if old := self._plans.find(key, sizes):  # which cannot report
                plan.is_pinned = old.is_pinned
                self.resources.drop(old)
            self._plans.add(key, plan)
        return trace, plan

    def _dropped(self, key: tuple[Any, ...]) -> None:
        """A trace goes with its last plan."""
        signature, name = key[:2]
        self._remembered.clear()
        trace = next(trace for trace in self._traces[signature] if trace.name == name)
        trace.plan_count -= 1
        if not trace.plan_count:
            remove(self._traces, signature, trace)


def _traced(tracer: Tracer, signature: Any, sizes: Sequence[int]) -> Traced:
    return tracer(signature, Scope(new_symbols(sizes)))


def _trace_rest(before: Callable[[], Traced], signature: Any, scope: Scope) -> Traced:
    rest = before().rest
    assert rest is not None
    return rest.tracer(signature, scope)


def _with_the_others(
    sources: Sequence[Any], results: list[Any], values: Sequence[Any], copies: bool
) -> list[Any]:
    """All outputs, of which `results` are those that were computed."""
    computed, outputs = iter(results), []
    for source in sources:
        if source is None:
            outputs.append(next(computed))
            continue
        value = values[source] if isinstance(source, int) else source
        if is_plain(value):
            outputs.append(value.copy() if copies or not value.flags.c_contiguous else value)
        else:
            outputs.append(copy.deepcopy(value) if copies else value)
    return outputs
