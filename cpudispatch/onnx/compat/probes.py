"""Much of ONNX Runtime's options cannot be read. So it loads and runs tiny models with them, to show it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...base.locking import LOCK
from ...base.text import one_line
from ...errors import ArgumentError
from ...planning.records import Folder
from ..cached import Fixed
from .options import CPU, RefusedOptionError, SessionOptions

if TYPE_CHECKING:
    import onnx

    from ..source import Source

# Stands for every weight in the model that `_ask` loads.
_PLACEHOLDER = np.float32(-1.2345e-30)
_PROBE_OUTPUT = "cpudispatch/probe"
_FATAL_ONLY = 4
_QUESTION = "question"  # the name of its record
NO_FILES = {"enable_profiling": False, "optimized_model_filepath": ""}


class _Question(NamedTuple):
    """What of a model its options could change, in a form that takes no onnx package to ask them."""

    sizes: list[tuple[str, int, str, str]]  # that are open: the input, the axis, its name and its denotation
    weights: list[str]
    # For ONNX Runtime's options: a model of those inputs and weights, and one whose external data is missing.
    probe: bytes
    lacking: bytes


class Overrides:
    """What a session's options change in a model: sizes of its inputs, its weights and its external data."""

    def __init__(self, options: Any) -> None:
        self._options = options
        self._is_ours = isinstance(options, SessionOptions)
        self._supplied: Sequence[onnx.TensorProto] = ()

    def external_data(self, tensors: Sequence[onnx.TensorProto]) -> dict[str, np.ndarray]:
        """A `Supplier`."""
        if self._options is None or self._is_ours:
            return {}
        if not self._brings_files(_lacking_model()):
            return {}
        names, self._supplied = [tensor.name for tensor in tensors], tensors
        with _refusing("the external initializers of sess_options"):
            arrays = _probe(self._options, _model([], tensors)).run(names, {})
        return {name: array.copy() for name, array in zip(names, arrays, strict=True)}

    def apply(self, source: Source, folder: Folder | None, has_external_data: bool) -> Fixed | None:
        """Fix the input sizes that the options give, and take the weights that they bring."""
        if self._options is None and folder is None:
            return []
        question = self._question(source, has_external_data)
        if folder:  # for whatever options a later process has
            folder.put(_QUESTION, question)
        fixed, weights = ([], {}) if self._options is None else self._answer(question)
        for name, array in weights.items():
            if name not in source.weights:
                raise RefusedOptionError(f"add_initializer for {name!r}, which lies in a subgraph")
            if (array.shape, array.dtype) != (source.weights[name].shape, source.weights[name].dtype):
                raise ArgumentError(f"the initializer {name!r} in sess_options does not fit the model's")
        source.weights.update(weights)
        source.fix_sizes(fixed)
        return None if weights else fixed

    def foresee(self, folder: Folder) -> Fixed | None:
        if self._options is None:
            return []
        question = folder.get(_QUESTION)
        if question is None or (
            question.lacking and not self._is_ours and self._brings_files(question.lacking)
        ):
            return None
        fixed, weights = self._answer(question)
        return None if weights else fixed

    def _brings_files(self, lacking: bytes) -> bool:
        """Options that do fail on a missing file in another way than others."""
        from onnxruntime import SessionOptions as Plain

        return _failure(self._options, lacking) != _failure(Plain(), lacking)

    def _question(self, source: Source, has_external_data: bool) -> _Question:
        from onnx import numpy_helper

        from ..source import is_fixed

        inputs = [value for value in source.skeleton.graph.input if value.name not in source.weights]
        inputs = [value for value in inputs if value.type.tensor_type.shape.dim]
        sizes = [
            (value.name, axis, dim.dim_param, dim.denotation.lower())
            for value in inputs
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
            if not is_fixed(dim)
        ]
        taken = {value.name for value in (*self._supplied, *inputs)}
        names = [
            name for name in dict.fromkeys([*source.weights, *_inner_weights(source)]) if name not in taken
        ]
        placeholders = [numpy_helper.from_array(np.asarray(_PLACEHOLDER), name) for name in names]
        probe = _model(inputs, [*placeholders, *self._supplied])
        return _Question(sizes, names, probe, _lacking_model() if has_external_data else b"")

    def _answer(self, question: _Question) -> tuple[Fixed, dict[str, np.ndarray]]:
        """The sizes that are fixed, and the weights that are replaced."""
        names = [] if self._is_ours else question.weights
        found: list[Any] = []
        if self._is_ours:
            own = self._options._sizes
            sizes = [
                own.get(("name", name), own.get(("denotation", sense))) for *_, name, sense in question.sizes
            ]
        else:
            with _refusing("all that sess_options holds"):
                probe = _probe(self._options, question.probe)
                shapes = {value.name: value.shape for value in probe.get_inputs()}
                feed = {
                    name: np.empty([size if isinstance(size, int) else 0 for size in shape], np.float32)
                    for name, shape in shapes.items()
                }
                found = probe.run(names, feed) if names else []
            sizes = [shapes[name][axis] for name, axis, *_ in question.sizes]
        fixed = [
            (*item[:2], size)
            for item, size in zip(question.sizes, sizes, strict=True)
            if isinstance(size, int)
        ]
        for name, _, size in fixed:
            if size < 0:
                raise ArgumentError(f"a free dimension of input {name!r} is overridden with {size}")
        pairs = zip(names, found, strict=True)
        return fixed, {name: array.copy() for name, array in pairs if array.ndim or array != _PLACEHOLDER}


def _inner_weights(source: Source) -> Iterator[str]:
    from ..source import nested_nodes, subgraphs

    for outer in source.skeleton.graph.node:
        for node in nested_nodes(outer):
            yield from (tensor.name for graph in subgraphs(node) for tensor in graph.initializer)
            if node.op_type == "Constant":
                yield from node.output


def _lacking_model() -> bytes:
    from onnx import TensorProto

    tensor = TensorProto(name="missing", dims=[1], data_type=TensorProto.FLOAT, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="cpudispatch-missing-file")
    return _model([], [tensor])


def _failure(options: Any, model: bytes) -> str:
    try:
        _probe(options, model)
    except Exception as error:
        return str(error)
    return ""


def check_adapters(run_options: Any) -> None:
    """An active adapter feeds its parameters to the model, and the probe has no such inputs."""
    try:
        _plain_probe().run([_PROBE_OUTPUT], {}, run_options)
    except Exception as error:
        if not run_options.terminate:
            raise RefusedOptionError(
                f"add_active_adapter, or what else run_options holds: {one_line(error)}"
            ) from None


@cache
def _plain_probe() -> Any:
    """The native session, whose call costs a few microseconds."""
    from onnxruntime import SessionOptions as Plain

    options = Plain()
    options.intra_op_num_threads = 1
    return _probe(options, _model([], []))._sess


def _model(inputs: Sequence[onnx.ValueInfoProto], weights: Sequence[onnx.TensorProto]) -> bytes:
    """One that reads no input, and gives its weights as outputs."""
    from onnx import TensorProto, helper

    outputs = [(_PROBE_OUTPUT, TensorProto.FLOAT), *((tensor.name, tensor.data_type) for tensor in weights)]
    graph = helper.make_graph(
        [helper.make_node("Constant", [], [_PROBE_OUTPUT], value_float=0.0)],
        "probe",
        inputs,
        [helper.make_tensor_value_info(name, kind, None) for name, kind in outputs],
        weights,
    )
    for value in graph.input:
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    return model.SerializeToString()


def _probe(options: Any, model: bytes) -> Any:
    with changed(options, **NO_FILES, log_severity_level=_FATAL_ONLY):
        return real_session(model, options, [CPU])


@contextmanager
def _refusing(option: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no other base
        raise RefusedOptionError(f"{option}: {one_line(error)}") from None


@contextmanager
def changed(options: Any, **values: Any) -> Iterator[None]:
    """Its options cannot be copied, so they are changed for a moment."""
    with LOCK:
        before = {name: getattr(options, name) for name in values}
        try:
            for name, value in values.items():
                setattr(options, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(options, name, value)


def real_session(*arguments: Any, **keywords: Any) -> Any:
    """A session of ONNX Runtime itself, under the patch too."""
    from onnxruntime import InferenceSession

    session = object.__new__(InferenceSession)
    inspect.unwrap(InferenceSession.__init__)(session, *arguments, **keywords)
    return session
