"""Much of ONNX Runtime's options cannot be read. So it loads and runs tiny models with them, to show it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ...base.locking import LOCK
from ...errors import ArgumentError
from ..source import Source, is_fixed, nested_nodes, one_line, subgraphs
from .options import CPU, RefusedOptionError, SessionOptions

if TYPE_CHECKING:
    import onnx

# Stands for every weight in the model that `_ask` loads.
_PLACEHOLDER = np.float32(-1.2345e-30)
_PROBE_OUTPUT = "cpudispatch/probe"
_FATAL_ONLY = 4
NO_FILES = {"enable_profiling": False, "optimized_model_filepath": ""}


class Overrides:
    """What a session's options change in a model: sizes of its inputs, its weights and its external data."""

    def __init__(self, options: Any) -> None:
        self._options = options
        self._supplied: Sequence[onnx.TensorProto] = ()

    def external_data(self, tensors: Sequence[onnx.TensorProto]) -> dict[str, np.ndarray]:
        """A `Supplier`. Options that bring such data fail on a missing file in another way than others do."""
        if self._options is None or isinstance(self._options, SessionOptions):
            return {}
        from onnxruntime import SessionOptions as Plain

        if _on_a_missing_file(self._options) == _on_a_missing_file(Plain()):
            return {}
        names, self._supplied = [tensor.name for tensor in tensors], tensors
        with _refusing("the external initializers of sess_options"):
            arrays = _probe(self._options, [], tensors).run(names, {})
        return {name: array.copy() for name, array in zip(names, arrays, strict=True)}

    def apply(self, source: Source) -> None:
        """Fix the input sizes that the options give, and take the weights that they bring."""
        options = self._options
        if options is None:
            return
        inputs = [value for value in source.skeleton.graph.input if value.name not in source.weights]
        inputs = [value for value in inputs if value.type.tensor_type.shape.dim]
        if isinstance(options, SessionOptions):
            shapes = [
                [_own_size(options, dim) for dim in value.type.tensor_type.shape.dim] for value in inputs
            ]
        else:
            shapes, weights = self._ask(inputs, [*source.weights, *_inner_weights(source)])
            for name, array in weights.items():
                if name not in source.weights:
                    raise RefusedOptionError(f"add_initializer for {name!r}, which lies in a subgraph")
                if (array.shape, array.dtype) != (source.weights[name].shape, source.weights[name].dtype):
                    raise ArgumentError(f"the initializer {name!r} in sess_options does not fit the model's")
            source.weights.update(weights)
        for value, shape in zip(inputs, shapes, strict=True):
            for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=True):
                if isinstance(size, int) and not is_fixed(dim):
                    if size < 0:
                        raise ArgumentError(
                            f"a free dimension of input {value.name!r} is overridden with {size}"
                        )
                    dim.dim_value = size

    def _ask(
        self, inputs: Sequence[onnx.ValueInfoProto], weights: Sequence[str]
    ) -> tuple[list[list[Any]], dict[str, np.ndarray]]:
        """The shapes of the inputs, and the weights that are replaced."""
        from onnx import numpy_helper

        taken = {tensor.name for tensor in self._supplied} | {value.name for value in inputs}
        names = [name for name in dict.fromkeys(weights) if name not in taken]
        placeholders = [numpy_helper.from_array(np.asarray(_PLACEHOLDER), name) for name in names]
        with _refusing("all that sess_options holds"):
            probe = _probe(self._options, inputs, [*placeholders, *self._supplied])
            shapes = {value.name: value.shape for value in probe.get_inputs()}
            feed = {
                name: np.empty([size if isinstance(size, int) else 0 for size in shape], np.float32)
                for name, shape in shapes.items()
            }
            found = probe.run(names, feed) if names else []
        pairs = zip(names, found, strict=True)
        replaced = {name: array.copy() for name, array in pairs if array.ndim or array != _PLACEHOLDER}
        return list(shapes.values()), replaced


def _own_size(options: SessionOptions, dim: onnx.TensorShapeProto.Dimension) -> int | None:
    sizes = options._sizes
    return sizes.get(("name", dim.dim_param), sizes.get(("denotation", dim.denotation.lower())))


def _inner_weights(source: Source) -> Iterator[str]:
    for outer in source.skeleton.graph.node:
        for node in nested_nodes(outer):
            yield from (tensor.name for graph in subgraphs(node) for tensor in graph.initializer)
            if node.op_type == "Constant":
                yield from node.output


def _on_a_missing_file(options: Any) -> str:
    from onnx import TensorProto

    tensor = TensorProto(name="missing", dims=[1], data_type=TensorProto.FLOAT, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="cpudispatch-missing-file")
    try:
        _probe(options, [], [tensor])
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
    return _probe(options, [], [])._sess


def _probe(options: Any, inputs: Sequence[onnx.ValueInfoProto], weights: Sequence[onnx.TensorProto]) -> Any:
    """The session of a model that reads no input, and gives its weights as outputs."""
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
    with changed(options, **NO_FILES, log_severity_level=_FATAL_ONLY):
        return real_session(model.SerializeToString(), options, [CPU])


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
