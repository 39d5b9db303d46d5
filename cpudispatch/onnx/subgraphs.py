"""The nodes of a subgraph: a loop's body, or the branch that replaces an If whose condition is known.

They are made once, so that plans share their weights.
"""

from __future__ import annotations

import onnx
from onnx import helper

from .source import SourceNode, nested_nodes, subgraphs


def nodes_of(node: SourceNode, attribute: str) -> list[SourceNode]:
    if attribute not in node.inner:
        node.inner[attribute] = [
            SourceNode(proto, node.opset) for proto in _protos(node.attributes[attribute])
        ]
    return node.inner[attribute]


def _protos(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Copies of its nodes, after a Constant for each initializer that is no input."""
    inputs = {value.name for value in graph.input}
    stored = [tensor for tensor in graph.initializer if tensor.name not in inputs]
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in stored]
    return [*constants, *onnx.GraphProto(node=graph.node).node]


def inline_branch(node: SourceNode, condition: bool) -> list[SourceNode]:
    """The nodes that compute the outputs of `node`."""
    if condition not in node.inner:
        branch = node.attributes["then_branch" if condition else "else_branch"]
        if len(branch.output) != len(node.outputs):
            raise ValueError(f"it has {len(node.outputs)} outputs, but a branch has {len(branch.output)}")
        protos = _protos(branch)
        # Two branches may use one name, which is no clash until both are inlined.
        scope = next(filter(None, node.outputs))
        renamed = {name: f"{scope}/{name}" for proto in protos for name in proto.output if name}
        for proto in protos:
            _rename(proto, renamed)
        for inner, outer in zip(branch.output, node.outputs, strict=True):
            protos.append(helper.make_node("Identity", [renamed.get(inner.name, inner.name)], [outer]))
        node.inner[condition] = [SourceNode(proto, node.opset) for proto in protos if any(proto.output)]
    return node.inner[condition]


def _rename(outer: onnx.NodeProto, renamed: dict[str, str]) -> None:
    for node in nested_nodes(outer):
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
        for graph in subgraphs(node):
            for value in (*graph.input, *graph.output, *graph.initializer):
                value.name = renamed.get(value.name, value.name)
