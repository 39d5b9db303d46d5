"""Reads a file, bytes or a ModelProto into a `Source`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from ..errors import ArgumentTypeError, UnsupportedError
from ..graph.errors import ModelError
from .files import Files, Supplier
from .functions import inline_functions
from .source import Source, describe, nested_nodes, one_line, subgraphs

# Protobuf reads messages 100 deep. A subgraph takes three levels, and the types of its values some more.
MAX_NESTING = 30
# A program takes 8,190 arrays, and a plan needs two for itself.
MAX_INPUTS_AND_OUTPUTS = 8188
_TOO_DEEP = f"is nested too deeply: subgraphs may lie at most {MAX_NESTING} deep"

_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def read(model: Any, supplier: Supplier | None = None) -> tuple[Source, Files]:
    """The caller's proto is left as it is. A `supplier` is asked for external data before any file is."""
    files, label = Files(), "the model"
    if isinstance(model, str | os.PathLike):
        files = Files(Path(os.fsdecode(model)))
        label, model = repr(str(files.path)), files.without_large_weights()
    elif hasattr(model, "read"):
        model = model.read()
    if isinstance(model, bytes | bytearray | memoryview):
        model = _parse(bytes(model), label)
    if not isinstance(model, onnx.ModelProto):
        raise ArgumentTypeError(
            f"model must be a path, bytes or an onnx.ModelProto, got {type(model).__name__}"
        )
    # A file that is cut between two fields still parses. The opsets come after the graph.
    if not model.graph.output or not model.opset_import:
        raise ModelError(f"{label} is truncated or is no ONNX model: it lacks outputs or an opset")
    fed = {value.name for value in model.graph.input} - {tensor.name for tensor in model.graph.initializer}
    if (count := len(fed) + len(model.graph.output)) > MAX_INPUTS_AND_OUTPUTS:
        raise UnsupportedError(f"a model may have {MAX_INPUTS_AND_OUTPUTS} inputs and outputs, got {count}")
    try:
        _check_nesting(model, label)
        for value in (*model.graph.input, *model.graph.output):
            describe(value)
        if supplier:
            files.supply(supplier, [*model.graph.initializer, *_tensors_in(model.graph.node)])
        source = _split(model, files)
        _check_nesting(source.skeleton, label)  # with its functions inlined
        return source, files
    except UnicodeDecodeError:
        raise ModelError(f"{label} is damaged: a name in it is not UTF-8") from None
    except (DecodeError, RecursionError):  # from copying what is already in memory
        raise ModelError(f"{label} {_TOO_DEEP}") from None


def _check_nesting(model: onnx.ModelProto, label: str) -> None:
    bodies: list[Any] = [model.graph, *model.functions]
    for _ in range(MAX_NESTING + 1):
        bodies = [graph for body in bodies for node in body.node for graph in subgraphs(node)]
    if bodies:
        raise ModelError(f"{label} {_TOO_DEEP}")


def _parse(content: bytes, label: str) -> onnx.ModelProto:
    if content.startswith(b"version https://git-lfs"):
        raise ModelError(f"{label} is a Git LFS pointer, not a model; fetch it with `git lfs pull`")
    if content[2:8] == b"\0\0ORTM":  # a FlatBuffer's small first offset, and its identifier
        raise ModelError(
            f"{label} is in ONNX Runtime's own .ort format; load the .onnx file that it came from"
        )
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(f"{label} {_TOO_DEEP}") from None
        raise ModelError(f"{label} is truncated or is no ONNX model: {one_line(error)}") from None


def _split(model: onnx.ModelProto, files: Files) -> Source:
    """Move the weights into arrays, and copy the rest, so that the proto's memory can go."""
    graph = model.graph
    weights = {tensor.name: _array(tensor, files) for tensor in graph.initializer}
    weights |= {sparse.values.name: _dense(sparse, files) for sparse in graph.sparse_initializer}
    skeleton = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        producer_name=model.producer_name,
        domain=model.domain,
        doc_string=model.doc_string,
        model_version=model.model_version,
        metadata_props=model.metadata_props,
        graph=onnx.GraphProto(
            name=graph.name, doc_string=graph.doc_string, input=graph.input, output=graph.output
        ),
    )
    for node in graph.node:
        array = _constant_value(node, files)
        if array is None:
            skeleton.graph.node.append(node)
        else:
            weights[node.output[0]] = array
    if skeleton.functions:
        skeleton = inline_functions(skeleton)
    for tensor in _tensors_in(skeleton.graph.node):
        if external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(_array(tensor, files), tensor.name))
    return Source(skeleton, weights)


def _constant_value(node: onnx.NodeProto, files: Files) -> np.ndarray | None:
    if node.op_type != "Constant" or node.domain or len(node.attribute) != 1 or len(node.output) != 1:
        return None
    attribute = node.attribute[0]
    if attribute.name == "value":
        return _array(attribute.t, files)
    if attribute.name == "sparse_value":
        return _dense(attribute.sparse_tensor, files)
    if attribute.name in _CONSTANT_TYPES:
        return np.array(onnx.helper.get_attribute_value(attribute), _CONSTANT_TYPES[attribute.name])
    return None


def _tensors_in(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for outer in nodes:
        for node in nested_nodes(outer):
            for graph in subgraphs(node):
                yield from graph.initializer
            for attribute in node.attribute:
                yield attribute.t
                yield from attribute.tensors


def _array(tensor: onnx.TensorProto, files: Files) -> np.ndarray:
    try:
        if tensor.data_type not in onnx.TensorProto.DataType.values()[1:]:
            raise ValueError(f"it has the unknown type of element {tensor.data_type}")
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {tuple(tensor.dims)}")
        if external_data_helper.uses_external_data(tensor):
            if (supplied := files.supplied.get(tensor.name)) is not None:
                return supplied
            content = files.data_of(tensor)
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
            if dtype.kind in "biuf" and dtype.isbuiltin == 1:  # the others may be packed
                return np.frombuffer(content, dtype.newbyteorder("<")).reshape(tensor.dims)
            tensor = onnx.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(content)
            )
        array = numpy_helper.to_array(tensor)
        return array.astype(object) if array.dtype.kind in "UT" else array
    except (ValueError, TypeError, KeyError, OSError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read tensor {tensor.name!r}: {one_line(error)}") from None


def _dense(sparse: onnx.SparseTensorProto, files: Files) -> np.ndarray:
    values, indices = _array(sparse.values, files), _array(sparse.indices, files)
    try:
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, array.shape)] = values
    except (ValueError, IndexError, TypeError, MemoryError) as error:
        raise ModelError(f"cannot read sparse tensor {sparse.values.name!r}: {one_line(error)}") from None
    return array
