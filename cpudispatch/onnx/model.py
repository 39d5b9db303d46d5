"""The model that `load` returns: checks the inputs, and hands them to the session that runs its nodes."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

from . import extra  # noqa: F401

# isort: split
from ..base.arguments import as_bool, as_int
from ..base.pickles import remake
from ..errors import ArgumentError, ArgumentTypeError
from ..graph.errors import ModelError
from ..graph.options import Options
from ..graph.plan import Targets
from ..graph.report import Report, Row
from ..graph.session import Log, Session
from ..graph.signature import Port, is_plain
from ..problem import Node
from .feeds import Inputs
from .folding import Folder
from .loops import LOOPS
from .operators import OPERATORS
from .operators.layers import check_weights
from .operators.registry import Call
from .reader import read
from .reference import Reference
from .script import Script, sorted_nodes
from .source import Source, SourceNode, ValueInfo, describe
from .stage import Context, Remainder


def checked_options(
    *,
    priority: Any = None,
    max_isa: str | None = None,
    strict: bool = False,
    precision: str | None = None,
    weight_bits: int | None = None,
    **unknown: Any,
) -> Options:
    """The keywords of `load`, which the patch, the backend and pickles pass on."""
    if unknown:
        known = ", ".join(field.name for field in fields(Options))
        raise ArgumentTypeError(f"there is no keyword {min(unknown)!r}; a model takes {known}")
    return Options.checked(priority, max_isa, as_bool(strict, "strict"), precision, weight_bits)


def inspect(model: Any, **keywords: Any) -> Model:
    """As `load`, but generates no code and packs no weights until the model is run."""
    return Model(read(model), checked_options(**keywords))


class Model:
    """A loaded model. `load` makes one, of the subclass `InferenceSession`.

    It may be run from many threads at once. It pickles as its graph and weights, and selects its
    kernels anew where it is unpickled.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self._options = options
        self._inputs = Inputs(source)
        self._outputs = [value.name for value in source.skeleton.graph.output]
        reference = Reference(source)
        graph = source.skeleton.graph
        given = [*self._inputs.all, *source.weights]
        nodes = sorted_nodes(list(map(source.node, graph.node)), given, self._outputs)
        reference.check(nodes, [*OPERATORS, "If", *LOOPS])
        _check_convolutions(nodes, source)
        self._context = Context(Folder(source.weights, reference, options), options)
        self._script = Script(nodes, self._context.folder.weights, self._outputs)
        self._texts = {name: array for name, array in source.weights.items() if not is_plain(array)}
        self._sessions: dict[tuple[str, ...], Session] = {}  # by the names of the values that are fed

    def __reduce__(self) -> tuple[Any, ...]:
        """Release 0.1 pickled the constructor's arguments, so those keep their form."""
        return remake, (None, "onnx._unpickle", self._pickled())

    def _pickled(self) -> dict[str, Any]:
        skeleton = self._source.skeleton.SerializeToString()
        return {"skeleton": skeleton, "weights": self._source.weights, **vars(self._options)}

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
            graph_description=proto.graph.doc_string,
            domain=proto.domain,
            description=proto.doc_string,
            version=proto.model_version,
            custom_metadata_map={entry.key: entry.value for entry in proto.metadata_props},
        )

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Compute the named outputs, or all of them for None. The arrays returned are the caller's."""
        names = self._checked_outputs(output_names)
        return self._named(names, self._compute(self._inputs.checked(input_feed), run_options))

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
        resources = self._context.resources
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
        return list(Counter(self._dry_run(shapes).problems).items())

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

    def _compute(self, values: dict[str, Any], run_options: Any, targets: Targets = ()) -> list[Any]:
        """All outputs, from checked inputs. `InferenceSession` adds the options of a session and a run."""
        return self._execute(values, None, targets)

    def _plan_fixed_shapes(self) -> None:
        settings = self._script.last_settings
        if all(item.is_fixed and item.name not in settings for item in self._inputs.required):
            values = self._inputs.stand_ins(None) | self._texts
            self._session(tuple(values)).prepare(list(values.values()))

    def _dry_run(self, shapes: Mapping[str, Sequence[int]] | None) -> Log:
        settings, log = self._script.last_settings.keys(), Log(is_timed=False)
        values = self._inputs.stand_ins(shapes) | self._texts
        session = self._session(tuple(values))
        first = Log(is_timed=False)
        if settings.isdisjoint(values) and session.describe(list(values.values()), first):
            return first
        try:
            self._execute(self._inputs.made_up(shapes), log)
        except (ModelError, ArgumentError) as error:
            log = log if log.rows else first
            log.add(None, Row(f"the rest, which needs real inputs: {error}", "", "chosen when run", None))
        return log

    def _session(self, given: tuple[str, ...]) -> Session:
        session = self._sessions.get(given)
        if session is None:
            declared = self._inputs.all
            ports = [Port(declared[name].axes if name in declared else None) for name in given]
            session = Remainder(self._context, self._script, given).session(ports)
            session = self._sessions.setdefault(given, session)
        return session

    def _execute(self, values: dict[str, Any], log: Log | None = None, targets: Targets = ()) -> list[Any]:
        if self._texts:
            values = self._texts | values
        return self._session(tuple(values)).run(list(values.values()), log, targets)


def _check_convolutions(nodes: Sequence[SourceNode], source: Source) -> None:
    """Find attributes that contradict the weights now, even if no plan can be made before the first call."""
    for node in nodes:
        if node.operator in ("Conv", "ConvTranspose") and node.inputs[1] in source.weights:
            bias = source.weights.get(node.inputs[2]) if len(node.inputs) > 2 else None
            with node.blamed():
                weights = source.weights[node.inputs[1]]
                check_weights(Call(node, ()), weights.shape, None if bias is None else bias.shape)


def _shapes(values: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in values.items() if hasattr(value, "shape")}
