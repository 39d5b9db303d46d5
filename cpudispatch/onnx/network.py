"""A model's nodes, checked and ready to be traced. It takes the onnx package, the passes and the families."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ..base.arguments import as_bool
from ..errors import ArgumentTypeError, ModelError
from ..graph.options import Options
from ..planning.resources import Resources
from ..planning.signature import Port, is_plain
from ..planning.trace import Tracer
from .feeds import Input, Inputs
from .folding import ConstantFolder
from .interface import Interface, ValueType
from .loops import LOOPS
from .operators import OPERATORS
from .operators.layers import check_weights
from .operators.registry import Call
from .reference import Reference
from .script import Script, sorted_nodes
from .source import Source, SourceNode, describe, type_name
from .stage import Context, Remainder
from .state.layout import Variant
from .state.rewriting import with_state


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


class Network:
    def __init__(self, source: Source, options: Options, resources: Resources) -> None:
        self.source, self.resources = source, resources
        graph, reference = source.skeleton.graph, Reference(source)
        inputs, outputs = _inputs(source), [value.name for value in graph.output]
        nodes = sorted_nodes(list(map(source.node, graph.node)), [*inputs.all, *source.weights], outputs)
        reference.check(nodes, [*OPERATORS, "If", *LOOPS])
        _check_convolutions(nodes, source)
        self._context = Context(ConstantFolder(source.weights, reference, options), options, resources)
        self._script = Script(nodes, self._context.folder.weights, outputs)
        self.interface = Interface(
            inputs,
            list(map(describe, graph.output)),
            _meta(source.skeleton),
            frozenset(self._script.last_settings.keys() & {*inputs.all, *_texts(source)}),
            _texts(source),
            sum(array.nbytes for array in source.weights.values()),
            vars(options),
        )

    def tracer(self, given: Sequence[str], variant: Variant | None = None) -> Tracer:
        """For calls that feed the values with these names."""
        script = with_state(self._script, variant) if variant else self._script
        return Remainder(self._context, script, given).session([Port()] * len(given)).tracer


def _texts(source: Source) -> dict[str, np.ndarray]:
    return {name: array for name, array in source.weights.items() if not is_plain(array)}


def _meta(proto: onnx.ModelProto) -> dict[str, Any]:
    return {
        "producer_name": proto.producer_name,
        "graph_name": proto.graph.name,
        "graph_description": proto.graph.doc_string,
        "domain": proto.domain,
        "description": proto.doc_string,
        "version": proto.model_version,
        "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
    }


def _inputs(source: Source) -> Inputs:
    try:
        return Inputs(
            Input(
                describe(value),
                _value_type(value.type),
                has_rank=value.type.tensor_type.HasField("shape"),
                has_default=value.name in source.weights,
            )
            for value in source.skeleton.graph.input
        )
    except (KeyError, ValueError) as error:
        raise ModelError(f"an input of the model has an unknown type: {error}") from None


def _value_type(proto: onnx.TypeProto) -> ValueType:
    kind, text = proto.WhichOneof("value"), type_name(proto)
    if kind == "tensor_type":
        element = proto.tensor_type.elem_type
        return ValueType(
            "tensor", text, np.dtype(helper.tensor_dtype_to_np_dtype(element)) if element else None
        )
    parts = []
    if kind == "map_type":
        elements = proto.map_type.key_type, proto.map_type.value_type.tensor_type.elem_type
        parts = [helper.make_tensor_type_proto(element, None) for element in elements]
    elif kind in ("sequence_type", "optional_type"):
        parts = [getattr(proto, kind).elem_type]
    return ValueType(kind and kind.removesuffix("_type"), text, None, tuple(map(_value_type, parts)))


def _check_convolutions(nodes: Sequence[SourceNode], source: Source) -> None:
    """Find attributes that contradict the weights now, even if no plan can be made before the first call."""
    for node in nodes:
        if node.operator in ("Conv", "ConvTranspose") and node.inputs[1] in source.weights:
            bias = source.weights.get(node.inputs[2]) if len(node.inputs) > 2 else None
            with node.blamed():
                weights = source.weights[node.inputs[1]]
                check_weights(Call(node, ()), weights.shape, None if bias is None else bias.shape)
