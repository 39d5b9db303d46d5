"""The options of a session and of a run: ours, for programs without ONNX Runtime, and how we read its own."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ...base.locking import LOCK
from ...errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..source import Source, is_fixed, one_line

CPU = "CPUExecutionProvider"

# Stands for every weight in the model that `_ask` loads.
_PLACEHOLDER = np.float32(-1.2345e-30)
_PROBE_OUTPUT = "cpudispatch/probe"


@dataclass
class SessionOptions:
    """Those of ONNX Runtime's options that mean something here. Its own class is accepted too."""

    intra_op_num_threads: int = 0  # 0 follows `set_num_threads`
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes["name", name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes["denotation", denotation.lower()] = size


@dataclass
class RunOptions:
    """Set `terminate` from any thread to end the runs that were given this. ONNX Runtime's works too."""

    terminate: bool = False


def provider_names(providers: Any, provider_options: Any) -> list[str]:
    """Each provider is a name, or a name with its options."""
    if providers is None:
        return []
    if isinstance(providers, str):
        providers = [providers]
    if isinstance(providers, Sequence):
        names = [item[0] if isinstance(item, tuple | list) and item else item for item in providers]
    if not isinstance(providers, Sequence) or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"providers must be a list of names, got {providers!r}")
    if provider_options is not None and len(provider_options) != len(names):
        raise ArgumentError(f"there are {len(names)} providers, but {len(provider_options)} provider_options")
    return names


def apply_overrides(source: Source, options: Any) -> None:
    """Fix the input sizes that the options give, and take the weights that they bring."""
    inputs = [value for value in source.skeleton.graph.input if value.name not in source.weights]
    inputs = [value for value in inputs if value.type.tensor_type.shape.dim]
    if isinstance(options, SessionOptions):
        shapes = [[_own_size(options, dim) for dim in value.type.tensor_type.shape.dim] for value in inputs]
    else:
        shapes, weights = _ask(options, inputs, list(source.weights))
        for name, array in weights.items():
            if (array.shape, array.dtype) != (source.weights[name].shape, source.weights[name].dtype):
                raise ArgumentError(f"the initializer {name!r} in sess_options does not fit the model's")
        source.weights.update(weights)
    for value, shape in zip(inputs, shapes, strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=True):
            if isinstance(size, int) and not is_fixed(dim):
                if size < 0:
                    raise ArgumentError(f"a free dimension of input {value.name!r} is overridden with {size}")
                dim.dim_value = size


def _own_size(options: SessionOptions, dim: onnx.TensorShapeProto.Dimension) -> int | None:
    sizes = options._sizes
    return sizes.get(("name", dim.dim_param), sizes.get(("denotation", dim.denotation.lower())))


def _ask(
    options: Any, inputs: Sequence[onnx.ValueInfoProto], weights: Sequence[str]
) -> tuple[list[list[Any]], dict[str, np.ndarray]]:
    """ONNX Runtime's options cannot be read. So it loads a model of just these names, to show them."""
    graph = helper.make_graph(
        [helper.make_node("Constant", [], [_PROBE_OUTPUT], value_float=0.0)],
        "probe",
        inputs,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (_PROBE_OUTPUT, *weights)],
        [numpy_helper.from_array(np.asarray(_PLACEHOLDER), name) for name in weights],
    )
    for value in graph.input:
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    try:
        with _without_files(options):
            probe = real_session(model.SerializeToString(), options, [CPU])
        shapes = [value.shape for value in probe.get_inputs()]
        feed = {
            value.name: np.empty([size if isinstance(size, int) else 0 for size in value.shape], np.float32)
            for value in probe.get_inputs()
        }
        found = probe.run(weights, feed) if weights else []
    except Exception as error:  # its errors share no other base
        raise UnsupportedError(
            f"sess_options holds what only ONNX Runtime can use: {one_line(error)}"
        ) from None
    pairs = zip(weights, found, strict=True)
    return shapes, {name: array.copy() for name, array in pairs if array.ndim or array != _PLACEHOLDER}


@contextmanager
def _without_files(options: Any) -> Iterator[None]:
    with LOCK:
        before = options.enable_profiling, options.optimized_model_filepath
        options.enable_profiling, options.optimized_model_filepath = False, ""
        try:
            yield
        finally:
            options.enable_profiling, options.optimized_model_filepath = before


def real_session(*arguments: Any, **keywords: Any) -> Any:
    """A session of ONNX Runtime itself, under the patch too."""
    from onnxruntime import InferenceSession

    session = object.__new__(InferenceSession)
    inspect.unwrap(InferenceSession.__init__)(session, *arguments, **keywords)
    return session
