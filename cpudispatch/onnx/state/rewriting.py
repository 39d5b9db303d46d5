"""Gives a model's nodes the banks in the place of their caches.

Nodes are copied where they change. All others, and so all weights, are shared with the file's own graph.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence

from onnx import helper

from ..operators.state import APPEND, DOMAIN, FIRST_LENGTH, LAST, READ, BankPlace
from ..script import Script
from ..source import SourceNode
from .layout import LAST_PLACES, Variant
from .sites import branches, is_windowed, producers_of, sites_of


def with_state(script: Script, variant: Variant) -> Script:
    producers, places = producers_of(script.nodes), {}
    sites: dict[SourceNode, dict[int | None, BankPlace]] = defaultdict(dict)
    for bank in variant.banks:
        for number, (present, past) in enumerate(bank.pairs):
            places[past] = BankPlace(bank.name, bank.length_name, number, bank.axis, bank.dtype, bank.stored)
            for site in sites_of(producers, present, past) or ():
                sites[site.node][site.position] = places[past]
    # A layer that borrows a window's cache finds all tokens there too.
    whole = {name for node in sites if is_windowed(node) for name in node.outputs[1:]}

    nodes, wanted = [], list(variant.wanted)
    # A length is noted at once, so that no cache has to be handed on to a later stage.
    measured = {bank.pairs[0][0]: f"{bank.name} shape" for bank in variant.banks}
    shapes = list(measured.values())
    for node in _rewritten(script.nodes, sites, whole):
        nodes += [_reading(name, places.pop(name)) for name in node.reads if name in places]
        nodes.append(node)
        nodes += [_node("Shape", [name], measured[name], "") for name in node.outputs if name in measured]
    nodes += [_reading(name, places[name]) for name in wanted if name in places]
    for name in variant.last if variant.lead else ():
        assert variant.lead
        wanted[wanted.index(name)] = result = f"{name}\0last"
        nodes.append(
            _node(LAST, [name, variant.lead.name, LAST_PLACES], result, axis=variant.lead.token_axis)
        )
    return Script(nodes, script.constants, [*wanted, *shapes])


def _rewritten(
    nodes: Sequence[SourceNode], sites: dict[SourceNode, dict[int | None, BankPlace]], whole: set[str]
) -> list[SourceNode]:
    result = []
    for node in nodes:
        if node.operator == "If":
            node = _with_branches(node, [_rewritten(branch, sites, whole) for branch in branches(node)])
        elif node in sites and node.operator in ("Concat", "Identity"):
            (place,) = sites[node].values()
            new = node.inputs[node.operator == "Concat" :]
            node = _on_banks(_node(APPEND, ["", *new], node.outputs[0], name=node.name), {0: place})
        elif node in sites or (is_windowed(node) and node.inputs[3] in whole):
            node = _on_banks(node, sites.get(node, {}))  # type: ignore[arg-type]
            node.attributes = {k: v for k, v in node.attributes.items() if k != "sliding_window_cache"}
        result.append(node)
    return result


def _with_branches(node: SourceNode, inner: list[list[SourceNode]]) -> SourceNode:
    if inner == branches(node):
        return node
    node = copy.copy(node)
    node.inner = node.inner | dict(zip((False, True), inner, strict=True))
    nodes = [item for branch in inner for item in branch]
    own = producers_of(nodes)
    node.reads = tuple(dict.fromkeys([*node.inputs, *(x for n in nodes for x in n.reads if x not in own)]))
    return node


def _on_banks(node: SourceNode, places: dict[int, BankPlace]) -> SourceNode:
    """The node with a bank at each of these positions, and their lengths after all its own inputs."""
    node = copy.copy(node)
    inputs = [places[at].bank if at in places else name for at, name in enumerate(node.inputs)]
    inputs += [""] * (FIRST_LENGTH - len(inputs)) + [place.length for place in places.values()]
    node.inputs, node.reads = tuple(inputs), tuple(dict.fromkeys(filter(None, inputs)))
    node.caches = places
    return node


def _reading(past: str, place: BankPlace) -> SourceNode:
    return _on_banks(_node(READ, [""], past), {0: place})


def _node(
    operator: str, inputs: Sequence[str], output: str, domain: str = DOMAIN, **others: object
) -> SourceNode:
    return SourceNode(helper.make_node(operator, inputs, [output], domain=domain, **others), 13)  # type: ignore[arg-type]
