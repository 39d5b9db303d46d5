"""A model as it was read: its nodes, weights, inputs and outputs, before any shape is known."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from ..base.stopping import TerminatedError
from ..base.text import one_line as one_line
from ..graph.errors import ModelError
from ..graph.ops import Origin
from .extra import check_version
from .interface import ValueInfo as ValueInfo

# ONNX Runtime runs these before the opset that defines them, or although none does.
_ADOPTED_IN = {
    "GroupNormalization": 21,  # ONNX has withdrawn that of opset 18
    "LayerNormalization": 17,
    "MeanVarianceNormalization": 9,
    "ThresholdedRelu": 10,
} | dict.fromkeys(
    """
    Affine Crop DynamicSlice ImageScaler MemcpyFromHost MemcpyToHost ParametricSoftplus Scale ScaledTanh
    SimplifiedLayerNormalization
    """.split(),
    math.inf,
)


class SourceNode:
    """One node of the file. An omitted optional input or output has the name ""."""

    caches: Mapping[int, Any] = {}  # under `Model.stateful`: the cache that stands at each of some inputs

    def __init__(self, proto: onnx.NodeProto, opset: int) -> None:
        self.proto = proto
        self.opset = opset
        self.domain = "" if proto.domain == "ai.onnx" else proto.domain
        self.operator = f"{self.domain}.{proto.op_type}" if self.domain else proto.op_type
        self.inputs = tuple(proto.input)
        self.outputs = tuple(proto.output)
        self.name = proto.name or next(filter(None, self.outputs), "")
        self.origin = Origin(self.name, self.operator)
        self.subgraphs = list(subgraphs(proto))
        self.inner: dict[Any, list[SourceNode]] = {}  # the nodes of its subgraphs, once they are needed
        captured = (name for graph in self.subgraphs for name in outer_names(graph))
        # Every value that it reads, those that its subgraphs take from outside included.
        self.reads = tuple(dict.fromkeys(filter(None, (*self.inputs, *captured))))
        with self.blamed():
            self.attributes = {attribute.name: _attribute_value(attribute) for attribute in proto.attribute}

    @cached_property
    def form(self) -> Hashable:
        """All of it but its names. Nodes of one form do the same with what they read."""
        places = [name and self.reads.index(name) for name in self.inputs]
        attributes = [attribute.SerializeToString() for attribute in self.proto.attribute]
        return self.operator, self.opset, tuple(places), tuple(map(bool, self.outputs)), *attributes

    @property
    def is_unofficial(self) -> bool:
        """Whether it has a meaning although its opset has no schema for it."""
        return self.opset < _ADOPTED_IN.get(self.operator, 0)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn a failure inside into a ModelError that names this node."""
        try:
            yield
        except (ModelError, TerminatedError):
            raise
        except Exception as error:  # onnx.reference raises every kind
            cause = error
            while cause.__cause__ is not None and isinstance(cause.__cause__, Exception):
                cause = cause.__cause__
            raise ModelError(f"node {self.name!r} ({self.operator!r}): {one_line(cause)}") from error


@dataclass(frozen=True)
class Source:
    """`skeleton` is the file without its weights, which are in `weights`. The two pickle as the model."""

    skeleton: onnx.ModelProto
    weights: dict[str, np.ndarray]

    def __post_init__(self) -> None:
        check_version(onnx.__version__)

    @property
    def opsets(self) -> dict[str, int]:
        versions = {entry.domain: entry.version for entry in self.skeleton.opset_import}
        if "ai.onnx" in versions:
            versions[""] = versions.pop("ai.onnx")
        return versions

    def fix_sizes(self, sizes: Iterable[tuple[str, int, int]]) -> None:
        """Each is an input's name, an axis and its size."""
        inputs = {value.name: value for value in self.skeleton.graph.input}
        for name, axis, size in sizes:
            inputs[name].type.tensor_type.shape.dim[axis].dim_value = size

    def node(self, proto: onnx.NodeProto) -> SourceNode:
        return SourceNode(proto, self.opsets.get("", 0))


def describe(value: onnx.ValueInfoProto) -> ValueInfo:
    dims = value.type.tensor_type.shape.dim
    shape = [dim.dim_value if is_fixed(dim) else dim.dim_param or None for dim in dims]
    try:
        return ValueInfo(value.name, type_name(value.type), shape)
    except ValueError as error:
        raise ModelError(f"{value.name!r} is declared with {error}") from None


def is_fixed(dim: onnx.TensorShapeProto.Dimension) -> bool:
    """Some exporters write -1 for a size that may change."""
    return dim.HasField("dim_value") and dim.dim_value >= 0


def type_name(proto: onnx.TypeProto) -> str:
    def element(number: int) -> str:
        if number not in onnx.TensorProto.DataType.values():
            raise ValueError(f"the unknown type of element {number}")
        return onnx.TensorProto.DataType.Name(number).lower()

    match proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element(proto.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(proto.map_type.key_type)},{type_name(proto.map_type.value_type)})"
    return "undefined"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node itself, and all nodes in its subgraphs."""
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from nested_nodes(inner)


def outer_names(graph: onnx.GraphProto) -> Iterator[str]:
    """The names that a subgraph uses and does not define."""
    defined = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    defined.update(name for node in graph.node for name in node.output)
    used = [value.name for value in graph.output]
    for node in graph.node:
        used += node.input
        used += (name for inner in subgraphs(node) for name in outer_names(inner))
    return (name for name in used if name not in defined)


def _attribute_value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
