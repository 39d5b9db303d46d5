"""Reads a file, bytes or a ModelProto into a `Source`, and puts the nodes in order."""

from __future__ import annotations

import graphlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from ..errors import ArgumentTypeError, UnsupportedError
from ..graph.errors import ModelError
from .source import Source, SourceNode, describe, nested_nodes, one_line, subgraphs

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


def read(model: Any) -> Source:
    """The caller's proto is left as it is."""
    path, label = None, "the model"
    if isinstance(model, str | os.PathLike):
        path = Path(os.fsdecode(model))
        label = repr(str(path))
        model = path.read_bytes()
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
        source = _split(model, path)
        _check_nesting(source.skeleton, label)  # with its functions inlined
        return source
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
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(f"{label} {_TOO_DEEP}") from None
        raise ModelError(f"{label} is truncated or is no ONNX model: {one_line(error)}") from None


def _split(model: onnx.ModelProto, path: Path | None) -> Source:
    """Move the weights into arrays, and copy the rest, so that the proto's memory can go."""
    graph = model.graph
    weights = {tensor.name: _array(tensor, path) for tensor in graph.initializer}
    weights |= {sparse.values.name: _dense(sparse, path) for sparse in graph.sparse_initializer}
    skeleton = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        producer_name=model.producer_name,
        domain=model.domain,
        doc_string=model.doc_string,
        model_version=model.model_version,
        metadata_props=model.metadata_props,
        graph=onnx.GraphProto(name=graph.name, input=graph.input, output=graph.output),
    )
    for node in graph.node:
        array = _constant_value(node, path)
        if array is None:
            skeleton.graph.node.append(node)
        else:
            weights[node.output[0]] = array
    if skeleton.functions:
        try:
            skeleton = onnx.inliner.inline_local_functions(skeleton)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise ModelError(f"the model's functions are invalid: {one_line(error)}") from None
    for tensor in _tensors_in(skeleton.graph.node):
        if external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(_array(tensor, path), tensor.name))
    return Source(skeleton, weights)


def _constant_value(node: onnx.NodeProto, path: Path | None) -> np.ndarray | None:
    if node.op_type != "Constant" or node.domain or len(node.attribute) != 1 or len(node.output) != 1:
        return None
    attribute = node.attribute[0]
    if attribute.name == "value":
        return _array(attribute.t, path)
    if attribute.name == "sparse_value":
        return _dense(attribute.sparse_tensor, path)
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


def _array(tensor: onnx.TensorProto, path: Path | None) -> np.ndarray:
    try:
        if external_data_helper.uses_external_data(tensor):
            content = _external_data(tensor, path)
            tensor = onnx.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=content
            )
        if tensor.data_type not in onnx.TensorProto.DataType.values()[1:]:
            raise ValueError(f"it has the unknown type of element {tensor.data_type}")
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {tuple(tensor.dims)}")
        array = numpy_helper.to_array(tensor)
        return array.astype(object) if array.dtype.kind in "UT" else array
    except (ValueError, TypeError, KeyError, OSError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read tensor {tensor.name!r}: {one_line(error)}") from None


def _external_data(tensor: onnx.TensorProto, path: Path | None) -> bytes:
    """The onnx package would refuse any link, though download caches and package stores are made of them."""
    if path is None:
        raise ValueError("it has external data, which can only be found if the model is loaded by its path")
    info = external_data_helper.ExternalDataInfo(tensor)
    location, offset = info.location, info.offset or 0
    folder = path.parent.resolve()
    named = Path(os.path.normpath(folder / location))
    file = named.resolve()
    # In a download cache the model and its data are both links into one other folder.
    is_inside = file.is_relative_to(folder) or file.parent == path.resolve().parent
    if os.path.isabs(location) or not named.is_relative_to(folder) or not is_inside:
        raise ValueError(f"its external data {location!r} is outside the model's folder")
    if not file.is_file():
        raise ValueError(f"its external data {location!r} is missing from {str(folder)!r}")
    if offset + (info.length or 0) > (size := file.stat().st_size):
        raise ValueError(f"its external data {location!r} is truncated: it ends after {size} bytes")
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read(info.length)


def _dense(sparse: onnx.SparseTensorProto, path: Path | None) -> np.ndarray:
    values, indices = _array(sparse.values, path), _array(sparse.indices, path)
    try:
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, array.shape)] = values
    except (ValueError, IndexError, TypeError, MemoryError) as error:
        raise ModelError(f"cannot read sparse tensor {sparse.values.name!r}: {one_line(error)}") from None
    return array


def sorted_nodes(source: Source) -> list[SourceNode]:
    """The nodes that the outputs need, in the file's order if that is one in which they can run."""
    graph = source.skeleton.graph
    nodes = [source.node(proto) for proto in graph.node]
    given = {value.name for value in graph.input} | source.weights.keys()
    producers: dict[str, SourceNode] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in producers or name in given:
                raise ModelError(f"node {node.name!r} defines {name!r}, which is defined already")
            producers[name] = node

    needs: dict[SourceNode, list[SourceNode]] = {}
    wanted = [(value.name, "the model's output") for value in graph.output]
    while wanted:
        name, reader = wanted.pop()
        if name not in producers and name not in given:
            raise ModelError(f"nothing defines {name!r}, which is {reader}")
        if name in producers and (node := producers[name]) not in needs:
            needs[node] = [producers[read] for read in node.reads if read in producers]
            wanted += [(read, f"an input of node {node.name!r}") for read in node.reads]

    places = {node: place for place, node in enumerate(nodes)}
    if all(places[before] < places[node] for node in needs for before in needs[node]):
        return [node for node in nodes if node in needs]
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"node {error.args[1][0].name!r} depends on its own result") from None
