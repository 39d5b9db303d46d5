"""The model that `load` returns: checks the inputs, finds or makes the plans for them, and runs those."""

from __future__ import annotations

import copy
import os
import threading
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from ..base.arguments import as_bool, as_int
from ..errors import ArgumentError, ArgumentTypeError
from ..graph.lowering import Schedule, lower
from ..graph.options import Options
from ..graph.passes import optimise
from ..graph.plan import Plan, Resources
from ..graph.report import Report, Row
from ..machine.threads import get_num_threads
from ..problem import Node
from . import extra  # noqa: F401
from .feeds import Inputs
from .operators import OPERATORS
from .operators.layers import check_weights
from .operators.registry import Call
from .reader import read, sorted_nodes
from .reference import Reference, is_plain
from .source import Source, SourceNode, ValueInfo, describe
from .stage import Folder, Remainder, Stage, specialise
from .unplanned import is_worth_a_plan

# Plans kept for each stage: enough for every length of a sentence, as long as they stay small. The weights
# and the arena are the model's, and do not count. A few are kept whatever their size.
MAX_PLANS = 256
MAX_PLAN_BYTES = 128 << 20
MIN_PLANS = 4

# Threads that miss the cache together would each pack the weights. Running needs no lock.
_planning = threading.RLock()


def _replace_lock() -> None:
    """The thread that held it does not exist in a forked child."""
    global _planning
    _planning = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)


@dataclass(frozen=True, eq=False)
class _Ready:
    stage: Stage
    plan: Plan


def inspect(model: Any, *, priority: Any = None, max_isa: str | None = None, strict: bool = False) -> Model:
    """As `load`, but generates no code and packs no weights until the model is run."""
    return Model(read(model), Options.checked(priority, max_isa, as_bool(strict, "strict")))


class Model:
    """A loaded model, with the interface of ONNX Runtime's `InferenceSession`. Make one with `load`.

    It may be run from many threads at once. It pickles as its graph and weights, and selects its
    kernels anew where it is unpickled.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self._options = options
        self._inputs = Inputs(source)
        self._outputs = [value.name for value in source.skeleton.graph.output]
        self._reference = Reference(source)
        nodes = sorted_nodes(source)
        self._reference.check(nodes, OPERATORS)
        _check_convolutions(nodes, source)
        self._folder = Folder(source.weights, self._reference)
        self._start = Remainder.of(nodes, self._folder.weights)
        self._texts = {name: array for name, array in source.weights.items() if not is_plain(array)}
        self._resources = Resources()
        self._plans: dict[int, OrderedDict[Hashable, _Ready]] = defaultdict(OrderedDict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._source, self._options)

    def __repr__(self) -> str:
        inputs = [item.name for item in self._inputs.required]
        return f"<cpudispatch model, inputs {inputs}, outputs {self._outputs}>"

    def get_inputs(self) -> list[ValueInfo]:
        """The inputs that must be fed, each with `name`, `type` and `shape`."""
        return [copy.deepcopy(item.info) for item in self._inputs.required]

    def get_overridable_initializers(self) -> list[ValueInfo]:
        """The inputs that have a stored value, and may be fed another."""
        return [copy.deepcopy(item.info) for item in self._inputs.all.values() if item.has_default]

    def get_outputs(self) -> list[ValueInfo]:
        """The outputs, each with `name`, `type` and `shape`."""
        return [describe(value) for value in self._source.skeleton.graph.output]

    def get_providers(self) -> list[str]:
        """Where the model runs, in ONNX Runtime's words."""
        return ["CPUExecutionProvider"]

    def get_modelmeta(self) -> Any:
        """The file's `producer_name`, `graph_name`, `domain`, `description`, `version` and metadata."""
        proto = self._source.skeleton
        return SimpleNamespace(
            producer_name=proto.producer_name,
            graph_name=proto.graph.name,
            domain=proto.domain,
            description=proto.doc_string,
            version=proto.model_version,
            custom_metadata_map={entry.key: entry.value for entry in proto.metadata_props},
        )

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Compute the named outputs, or all of them for None. The arrays returned are the caller's.

        `run_options` is there for code that was written for ONNX Runtime, and is ignored.
        """
        names = self._checked_outputs(output_names)
        results = self._execute(self._inputs.checked(input_feed), None)
        return [results[name] for name in names]

    def profile(self, input_feed: Mapping[str, Any], *, repeats: int = 5) -> Report:
        """Run the model node by node, and report each one's implementation and its best time."""
        values = self._inputs.checked(input_feed)
        best: list[Row] = []
        for _ in range(as_int(repeats, "repeats", 1, 10**6) + 1):  # one more, which warms up
            rows: list[Row] = []
            self._execute(values, rows)
            if len(rows) == len(best):
                rows = [min(pair, key=lambda row: row.seconds or 0) for pair in zip(best, rows, strict=True)]
            best = rows
        return Report(best, _shapes(values))

    def explain(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Report:
        """Report each node's implementation and what is fused into it, without running anything.

        `shapes` gives input shapes by name. A symbolic size that it leaves open is taken as 1 on the first
        axis, 224 in an image and 128 elsewhere.
        """
        values = self._inputs.stand_ins(shapes)
        stage, schedule = self._dry_run(values)
        rows = [*schedule.rows, *map(_reference_row, stage.tail)]
        rows += [Row(node.name, node.operator, "chosen when run", None) for node in stage.remainder.nodes]
        return Report(rows, _shapes(values))

    def problems(self, shapes: Mapping[str, Sequence[int]] | None = None) -> list[tuple[Node, int]]:
        """The distinct convolutions and products, each with how often it occurs. `shapes` as in `explain`."""
        _, schedule = self._dry_run(self._inputs.stand_ins(shapes))
        return list(Counter(schedule.problems).items())

    def _checked_outputs(self, names: Sequence[str] | None) -> Sequence[str]:
        if names is None:
            return self._outputs
        if not isinstance(names, list | tuple):
            raise ArgumentTypeError(
                f"output_names must be None or a list of names, got {type(names).__name__}"
            )
        for name in names:
            if name not in self._outputs:
                raise ArgumentError(f"the model has no output {name!r}; it has {self._outputs}")
        return names or self._outputs

    def _plan_fixed_shapes(self) -> None:
        required = self._inputs.required
        if all(item.is_fixed and item.name not in self._start.settings for item in required):
            self._ready(0, None, self._inputs.stand_ins(None) | self._texts)

    def _dry_run(self, values: dict[str, Any]) -> tuple[Stage, Schedule]:
        # The contents of a stand-in mean nothing, so no input may serve as a setting.
        todo = replace(self._start, settings=frozenset())
        with _planning:
            return self._schedule(todo, values | self._texts)

    def _schedule(self, todo: Remainder, values: dict[str, Any]) -> tuple[Stage, Schedule]:
        stage = specialise(todo, values, self._outputs, self._folder)
        optimise(stage.graph, self._options)
        return stage, lower(stage.graph, self._options)

    def _ready(self, depth: int, before: _Ready | None, values: dict[str, Any]) -> _Ready:
        """The plan of the stage that follows `before`."""
        todo = before.stage.remainder if before else self._start
        key = (before, get_num_threads(), todo.signature(values))
        plans = self._plans[depth]
        try:
            plans.move_to_end(key)
            return plans[key]
        except KeyError:
            pass
        with _planning:
            if key not in plans:
                stage, schedule = self._schedule(todo, values)
                plans[key] = _Ready(stage, Plan(schedule, self._resources))
            ready = plans[key]
            _trim(plans)
            return ready

    def _execute(self, values: dict[str, Any], timings: list[Row] | None) -> dict[str, Any]:
        """All outputs by name. With `timings`, each operation is timed and its row is added there."""
        values = values | self._texts
        fresh: set[str] = set()  # written by a plan, and so shared with nobody
        ready, depth = None, 0
        while True:
            ready = self._ready(depth, ready, values)
            stage = ready.stage
            arrays = ready.plan.run([values[name] for name in stage.inputs], timings)
            values.update(zip(stage.outputs, arrays, strict=True))
            fresh.update(stage.outputs)
            for node in stage.tail:
                self._run_in_numpy(stage, node, values, timings)
            if not stage.remainder.nodes or self._finish_unplanned(stage, values, timings):
                break
            values = {name: _dense(values[name]) for name in stage.live}
            depth += 1
        outputs = {name: stage.value(name, values) for name in self._outputs}
        return {name: value if name in fresh else _copied(value) for name, value in outputs.items()}

    def _finish_unplanned(self, stage: Stage, values: dict[str, Any], timings: list[Row] | None) -> bool:
        """Add the values of all remaining nodes, if those are light and stay small. Otherwise add none."""
        if not stage.remainder.is_light:
            return False
        trial = dict(values)
        rows: list[Row] = []
        for node in stage.remainder.nodes:
            results = self._run_in_numpy(stage, node, trial, None if timings is None else rows)
            if any(map(is_worth_a_plan, results)):
                return False
        values.update(trial)
        if timings is not None:
            timings += rows
        return True

    def _run_in_numpy(
        self, stage: Stage, node: SourceNode, values: dict[str, Any], timings: list[Row] | None
    ) -> list[Any]:
        start = time.perf_counter()
        results = self._reference.run(node, [stage.value(name, values) for name in node.reads])
        values.update(zip(filter(None, node.outputs), results, strict=True))
        if timings is not None:
            timings.append(replace(_reference_row(node), seconds=time.perf_counter() - start))
        return results


def _trim(plans: OrderedDict[Hashable, _Ready]) -> None:
    """Drop the plans that were used longest ago. Other threads may be reordering them meanwhile."""
    nbytes = sum(ready.plan.nbytes for ready in list(plans.values()))
    while len(plans) > MAX_PLANS or (len(plans) > MIN_PLANS and nbytes > MAX_PLAN_BYTES):
        nbytes -= plans.popitem(last=False)[1].plan.nbytes


def _check_convolutions(nodes: Sequence[SourceNode], source: Source) -> None:
    """Find attributes that contradict the weights now, even if no plan can be made before the first call."""
    for node in nodes:
        if node.operator in ("Conv", "ConvTranspose") and node.inputs[1] in source.weights:
            bias = source.weights.get(node.inputs[2]) if len(node.inputs) > 2 else None
            with node.blamed():
                weights = source.weights[node.inputs[1]]
                check_weights(Call(node, ()), weights.shape, None if bias is None else bias.shape)


def _reference_row(node: SourceNode) -> Row:
    return Row(node.name, node.operator, "ref_any", None)


def _dense(value: Any) -> Any:
    is_ready = not is_plain(value) or value.flags.c_contiguous
    return value if is_ready else value.copy()


def _copied(value: Any) -> Any:
    return value.copy() if is_plain(value) else copy.deepcopy(value)


def _shapes(values: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in values.items() if hasattr(value, "shape")}
