"""A network under the planner: builds and optimises its graph for a signature, and plans for a bucket."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..base.symbols import Atom, Guard, Range, Scope, Valuation, atom_of, symbols_in
from ..planning.buckets import Buckets
from ..planning.guards import Guards
from ..planning.plan import Plan
from ..planning.planner import Planner
from ..planning.resources import Resources
from ..planning.signature import Port
from ..planning.trace import Outline
from .attention import Attention
from .builder import GraphBuilder
from .caches import is_in_bank
from .graph import Graph
from .lowering import lower
from .memory import assign_offsets
from .ops import Layer, Op
from .options import Options
from .passes import optimise
from .plan import bind
from .repeats import forms_of
from .report import Log
from .signature import Opaque, inputs_for
from .tensors import Tensor

# Where the upper ends of a bucket would need a larger arena, each size gets a plan of its own.
MAX_BUCKET_ARENA_BYTES = 2 << 30


class Stage(NamedTuple):
    """A graph that is only the first part of a network, because a later shape depends on its results.

    `between` maps the values of `outputs` to the inputs of `rest`, in Python. It may run `bodies`.
    """

    outputs: Sequence[Tensor | Opaque]
    rest: Planner | None
    between: Callable[[list[Any], Log | None], list[Any]] | None = None
    bodies: Sequence[Planner] = ()


Build = Callable[[GraphBuilder, list[Any]], Sequence[Tensor | Opaque] | Stage]
"""Adds a network to a builder, given what stands for each input, and returns its outputs."""


class Session(Planner):
    """The planner of the network that `build` makes.

    >>> import numpy as np
    >>> session = Session(lambda g, inputs: [g.apply("relu", inputs[0])], [Port()], Options(), Resources())
    >>> session.run([np.float32([-1, 2, 3])])
    [array([0., 2., 3.], dtype=float32)]
    """

    def __init__(self, build: Build, ports: Sequence[Port], options: Options, resources: Resources) -> None:
        super().__init__(partial(TracedGraph, build, options), ports, resources)


class TracedGraph:
    """The optimised graph for one signature. It holds for all sizes that meet the guards left in `scope`."""

    def __init__(self, build: Build, options: Options, signature: Sequence[Any], scope: Scope) -> None:
        self._options, self._scope = options, scope
        early, sizes = scope.symbols, list(map(scope.value, scope.symbols))
        with scope:
            g = GraphBuilder()
            inputs = inputs_for(g, signature, early)
            built = build(g, inputs)
            stage = built if isinstance(built, Stage) else Stage(built, None)
            outputs: Sequence[Any] = stage.outputs
            self.rest, self.between, self.bodies = stage.rest, stage.between, stage.bodies

            places = {item: number for number, item in enumerate(inputs)}
            sources = [places.get(y, y.array() if getattr(y, "constant", None) else None) for y in outputs]
            computed = [y for y, source in zip(outputs, sources, strict=True) if source is None]
            self.graph = graph = Graph(g.ops, inputs, computed)
            taken = [places[tensor] for tensor in graph.inputs]
            optimise(graph, options)
            self._forms = forms_of(graph)

            self._guards = scope.guards
            self._limits = list(map(scope.narrowed, early))
        used, growing = graph.symbols(), _growing(graph, self._guards)
        numbers = [number for number, item in enumerate(early) if atom_of(item) in used]
        buckets = Buckets(
            scope,
            numbers,
            [op.y.nbytes for op in graph.ops(Op) if not is_in_bank(op)],
            [number for number in numbers if atom_of(early[number]) in growing],
        )
        rest = self.rest.ports if self.rest else None
        self.outline = Outline(Guards(early, self._guards), buckets, taken, sources, sizes, rest)

    def plan(
        self, sizes: Sequence[int], buckets: Mapping[int, Range], resources: Resources, *, can_report: bool
    ) -> Plan:
        exact = {number: Range(*[sizes[number]] * 4) for number in buckets}
        for ranges in (buckets, exact):
            with self._scope_for(sizes, ranges) as scope:
                schedule = lower(self.graph, self._forms, self._options, scope.symbols)
                arena = assign_offsets(schedule.uses())
                if ranges == exact or arena[1] <= MAX_BUCKET_ARENA_BYTES:
                    return bind(schedule, scope, arena, resources, can_report=can_report)
        raise AssertionError

    def describe(self, sizes: Sequence[int], buckets: Mapping[int, Range], log: Log) -> None:
        with self._scope_for(sizes, buckets) as scope:
            schedule = lower(self.graph, self._forms, self._options, scope.symbols)
        # A late size is shown at its most.
        known = ((item, ends.upper if ends.value is None else ends.value) for item, ends in scope.ranges)
        schedule.report(Valuation(known), None, log)

    def _scope_for(self, sizes: Sequence[int], buckets: Mapping[int, Range]) -> Scope:
        ranges = [known for _, known in self._scope.ranges]
        for number, size in enumerate(sizes):
            ranges[number] = ranges[number]._replace(value=size)
        for number, bucket in buckets.items():
            low, high = self._limits[number]
            low, high = max(bucket.lower, low), min(bucket.upper, high)
            ranges[number] = Range(low, high, min(max(bucket.example, low), high), sizes[number])
        scope = Scope(zip(self._scope.symbols, ranges, strict=True))
        for guard in self._guards:
            scope.assume(guard)
        scope.fit_example()
        return scope


def _growing(graph: Graph, guards: Sequence[Guard]) -> set[Atom]:
    """The lengths of a decoder's cache: symbols that attention sees, but no layer with weights does.

    Such layers are most of a step, and their kernels do not depend on these lengths.
    """
    layers = list(graph.ops(Layer))
    weighed = [op for op in layers if op.weights.constant is not None]
    attending = [*graph.ops(Attention), *(op for op in layers if op.weights.constant is None)]
    fixed = symbols_in([op.x.shape for op in weighed])
    equations = [symbols_in(guard.size) for guard in guards if guard.lower == guard.upper]
    for _ in equations:
        fixed = fixed.union(*(symbols for symbols in equations if len(symbols - fixed) == 1 < len(symbols)))
    seen = symbols_in([tensor.shape for op in attending for tensor in op.inputs])
    if not weighed or seen <= fixed:
        return set()
    # A mask that is only gathered from is as long as the cache, though no guard says so.
    seen |= symbols_in([x.shape for x in graph.inputs if x.dtype.kind in "bi"])
    return seen.union(*(symbols for symbols in equations if symbols & seen)) - fixed
