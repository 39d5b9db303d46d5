"""The model that `load` returns: checks the inputs, and hands them to the planner that runs its nodes."""

from __future__ import annotations

import copy
import os
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from . import extra  # noqa: F401

# isort: split
from ..base.arguments import as_bool, as_int
from ..base.locking import LOCK
from ..base.pickles import remake
from ..errors import ArgumentError, ArgumentTypeError, Error, ModelError
from ..graph.report import Log, Report, Row
from ..machine.threads import using_threads
from ..planning import disk
from ..planning.digests import name_of
from ..planning.plan import Targets
from ..planning.planner import Planner
from ..planning.resources import Resources
from ..planning.signature import Port
from ..problem import Node
from ..runtime import scheduler
from .contents import Contents, reading
from .interface import ValueInfo
from .state.stateful import StatefulModel

if TYPE_CHECKING:
    from ..graph.options import Options
    from .source import Source
    from .state.layout import Variant

# Smaller weights are not worth planning for before a fork.
MIN_SHARED_BYTES = 4 << 20


def inspect(model: Any, **keywords: Any) -> Model:
    """As `load`, but generates no code and packs no weights until the model is run."""
    return Model(*reading().inspected(model, keywords))


class Model:
    """A loaded model. `load` makes one, of the subclass `InferenceSession`.

    It may be run from many threads at once. It pickles as its graph and weights, and selects its
    kernels anew where it is unpickled.
    """

    _threads = 0  # of its own, in place of the process's

    def __init__(self, source: Source, options: Options) -> None:
        self._open(Contents.of(reading().network_of(source, vars(options), Resources())))

    def _open(self, contents: Contents) -> None:
        self._contents, self._resources = contents, contents.resources
        self._inputs, self._texts = contents.interface.inputs, contents.interface.texts
        self._outputs = [value.name for value in contents.interface.outputs]
        self._planners: dict[Any, Planner] = {}  # by the names of the values that are fed, and the variant

    def __reduce__(self) -> tuple[Any, ...]:
        """Release 0.1 pickled the constructor's arguments, so those keep their form."""
        return remake, (None, "onnx._unpickle", self._pickled())

    def _pickled(self) -> dict[str, Any]:
        source = self._contents.source
        skeleton = source.skeleton.SerializeToString()
        return {"skeleton": skeleton, "weights": source.weights, **self._contents.interface.options}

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
        return copy.deepcopy(self._contents.interface.outputs)

    def get_providers(self) -> list[str]:
        """Where the model runs, in ONNX Runtime's words."""
        return ["CPUExecutionProvider"]

    def get_modelmeta(self) -> Any:
        """The file's `producer_name`, `graph_name`, `domain`, `description`, `version` and metadata."""
        return SimpleNamespace(**copy.deepcopy(self._contents.interface.meta))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Compute the named outputs, or all of them for None. The arrays returned are the caller's."""
        names = self._checked_outputs(output_names)
        return self._named(names, self._compute(self._inputs.checked(input_feed), run_options))

    def stateful(
        self,
        pairs: Mapping[str, str] | None = None,
        *,
        cache_dtype: Any = None,
        initial: Mapping[str, Any] | None = None,
    ) -> StatefulModel:
        """A new state, which carries outputs to inputs from call to call, and appends to caches in place.

        `pairs` maps outputs to inputs, by default after the names that exporters use. A carried input starts
        as in `initial`, or else empty along the axis that grows and as zeros. Key-value caches are kept as
        `cache_dtype`, such as "float16" or "int8", by default in the model's own type.
        """
        return StatefulModel(self, pairs, cache_dtype, initial)

    def warm(
        self, shapes: Mapping[str, Sequence[int | range]] | None = None, *, progress: bool | None = None
    ) -> None:
        """Plan and compile now, so that no later call with these shapes does. The plans are kept and stored.

        `shapes` is as in `explain`, with a `range` wherever an integer may stand. An axis that shares its
        symbol with a given one follows it, and sizes that do not fit each other are passed over. `progress`
        is shown on standard error, by default only if that is a terminal.
        """
        with LOCK:
            from ..planning.warming import Warming, pieces_of

        box, axes, shapes_at = self._inputs.ranges(shapes)
        given = tuple(self._usual_values(shapes_at([sizes[0] for sizes in box])))
        warming = Warming(
            self._planner(given),
            [axes.get(name, ()) for name in given],
            lambda point: list(self._usual_values(shapes_at(point)).values()),
            lambda point: self._execute(self._inputs.made_up(shapes_at(point))),
        )
        with using_threads(self._threads):
            for piece in _shown(pieces_of(box), None if progress is None else as_bool(progress, "progress")):
                warming.cover(piece)
            warming.finish()
        _ = scheduler.serve.code  # the workers' loop, which only a run would reach
        disk.finish_writing()

    def profile(self, input_feed: Mapping[str, Any], *, repeats: int = 5) -> Report:
        """Run the model node by node, and report each one's implementation and its best time."""
        values = self._inputs.checked(input_feed)
        best: list[Row] = []
        for _ in range(as_int(repeats, "repeats", 1, 10**6) + 1):  # one more, which warms up
            self._execute(values, log := Log(is_timed=True))
            rows = list(log.rows.values())
            if len(rows) == len(best):
                rows = [min(pair, key=lambda row: row.seconds or 0) for pair in zip(best, rows, strict=True)]
            best = rows
        resources = self._resources
        return Report(best, _shapes(values), resources.planning_seconds, resources.compiling_seconds)

    def explain(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Report:
        """Report each node's implementation and what is fused into it.

        `shapes` gives input shapes by name. A symbolic size that it leaves open is taken as 1 on the first
        axis, 224 in an image and 128 elsewhere. Nothing is run, unless a shape depends on data: the nodes
        before that point then run on made-up inputs.
        """
        values, log = self._inputs.stand_ins(shapes), self._dry_run(shapes)
        return Report(list(log.rows.values()), _shapes(values))

    def problems(self, shapes: Mapping[str, Sequence[int]] | None = None) -> list[tuple[Node, int]]:
        """The distinct convolutions and products, each with how often it occurs. `shapes` as in `explain`."""
        return list(self._dry_run(shapes).problems.items())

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

    def _named(self, names: Sequence[str], results: list[Any]) -> list[Any]:
        if names is self._outputs:
            return results
        by_name = dict(zip(self._outputs, results, strict=True))
        return [by_name[name] for name in names]

    def _compute(
        self, values: dict[str, Any], run_options: Any, targets: Targets = (), variant: Variant | None = None
    ) -> list[Any]:
        """All outputs, from checked inputs. `InferenceSession` adds the options of a session and a run."""
        return self._execute(values, None, targets, variant)

    def _prepare(self) -> None:
        """Plan a model of fixed shapes now, and another before the process forks, if that comes first."""
        settings = self._contents.interface.settings
        if all(item.is_fixed and item.name not in settings for item in self._inputs.required):
            self._plan_usual_shapes()
        else:
            self._prepare_for_forks()

    def _prepare_for_forks(self) -> None:
        if self._contents.interface.weight_bytes >= MIN_SHARED_BYTES:
            _unplanned[id(self)] = self

    def _plan_usual_shapes(self) -> None:
        values = self._usual_values(None)
        self._planner(tuple(values)).find(list(values.values()))

    def _usual_values(self, shapes: Mapping[str, Sequence[int]] | None) -> dict[str, Any]:
        """What a plan is made for: inputs that take no memory, in the order of a call's."""
        return self._texts | self._inputs.stand_ins(shapes, made_up=self._contents.interface.settings)

    def _dry_run(self, shapes: Mapping[str, Sequence[int]] | None) -> Log:
        values, log, first = self._usual_values(shapes), Log(is_timed=False), Log(is_timed=False)
        planner = self._planner(tuple(values))
        if self._contents.interface.settings.isdisjoint(values):
            if planner.describe(list(values.values()), first, even_if_staged=True):
                return first
        try:
            self._execute(self._inputs.made_up(shapes), log)
        except (ModelError, ArgumentError) as error:
            log = log if log.rows else first
            log.add(None, Row(f"the rest, which needs real inputs: {error}", "", "chosen when run", None))
        return log

    def _planner(self, given: tuple[str, ...], variant: Variant | None = None) -> Planner:
        planner = self._planners.get((given, variant))
        if planner is None:
            declared, settings = self._inputs.all, self._contents.interface.settings
            added = variant.ports if variant else {}
            ports = [
                added.get(name) or Port(declared[name].axes if name in declared else None, name in settings)
                for name in given
            ]
            planner = Planner(
                partial(self._contents.trace, given, variant),
                ports,
                self._resources,
                name_of(given, ports, variant),
            )
            planner = self._planners.setdefault((given, variant), planner)
        return planner

    def _execute(
        self,
        values: dict[str, Any],
        log: Log | None = None,
        targets: Targets = (),
        variant: Variant | None = None,
    ) -> list[Any]:
        if self._texts:
            values = self._texts | values
        return self._planner(tuple(values), variant).run(list(values.values()), log, targets)


_unplanned: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()


def _plan_before_fork() -> None:
    """Workers then share one copy of the packed weights, where each would have packed its own."""
    with suppress(KeyError):
        while True:
            model = _unplanned.popitem()[1]
            if isinstance(model, Model) and not model._resources.plans:  # the patch may have given it away
                with suppress(Error), using_threads(model._threads):  # the usual sizes may not suit it
                    model._plan_usual_shapes()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_plan_before_fork)


def _shown(pieces: Sequence[Any], progress: bool | None) -> Iterator[Any]:
    """With a bar on a terminal, and elsewhere with a line for each tenth."""
    if progress is not False and sys.stderr and sys.stderr.isatty():
        with LOCK:
            from rich.console import Console
            from rich.progress import track
        yield from track(pieces, "Planning", console=Console(stderr=True), transient=True, auto_refresh=False)
        return
    for done, piece in enumerate(pieces, 1):
        yield piece
        if progress and done * 10 // len(pieces) > (done - 1) * 10 // len(pieces):
            print(
                f"cpudispatch: planned {done} of {len(pieces)} ranges of sizes", file=sys.stderr, flush=True
            )


def _shapes(values: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in values.items() if hasattr(value, "shape")}
