"""The nodes of a graph in an order in which they can run, and how long each value is needed."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Mapping, Sequence

from ..graph.errors import ModelError
from ..graph.tensors import Tensor
from .operators import OPERATORS
from .source import SourceNode
from .subgraphs import nodes_of


class Script:
    """Nodes that compute `wanted`. Its two tables give the place of the last node that reads a name."""

    def __init__(
        self, nodes: Sequence[SourceNode], constants: Mapping[str, Tensor], wanted: Sequence[str]
    ) -> None:
        self.nodes, self.constants, self.wanted = nodes, constants, wanted
        self.last_reads = {name: place for place, node in enumerate(nodes) for name in node.reads}
        self.last_reads |= dict.fromkeys(wanted, len(nodes))
        self.last_settings = {name: place for place, node in enumerate(nodes) for name in settings_of(node)}


def settings_of(node: SourceNode) -> list[str]:
    """What it reads that must be known before a graph is built, such as Reshape's second input."""
    if node.operator == "If":
        with node.blamed():
            inner = [*nodes_of(node, "then_branch"), *nodes_of(node, "else_branch")]
            names = {name for other in inner for name in settings_of(other)} | {node.inputs[0]}
        return [name for name in node.reads if name in names]
    positions = OPERATORS[node.operator].settings if node.operator in OPERATORS else ()
    return [name for at in positions for name in node.inputs[at : at + 1] if name] if positions else []


def sorted_nodes(
    nodes: Sequence[SourceNode], given: Iterable[str], outputs: Sequence[str]
) -> list[SourceNode]:
    """The nodes that the outputs need, in the file's order if that is one in which they can run."""
    given = set(given)
    producers: dict[str, SourceNode] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in producers or name in given:
                raise ModelError(f"node {node.name!r} defines {name!r}, which is defined already")
            producers[name] = node

    needs: dict[SourceNode, list[SourceNode]] = {}
    wanted = [(name, "the model's output") for name in outputs]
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
