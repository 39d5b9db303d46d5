"""Finds the nodes that append to a carried input."""

from __future__ import annotations

from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from ..source import Source, SourceNode, describe
from ..subgraphs import inline_branch
from .layout import CACHE_BRANCH, Survey, Usage
from .pairs import Pairs

GQA = "com.microsoft.GroupQueryAttention"
# For each operator with a cache: the position of the past, by that of the present. They grow along axis 2.
_PASTS = {GQA: {1: 3, 2: 4}, "com.microsoft.MultiHeadAttention": {1: 6, 2: 7}, "Attention": {1: 4, 2: 5}}
_ROUNDINGS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_MASK_DEPTH = 8  # the nodes between a mask's sum and the attention that gets it

Producers = Mapping[str, SourceNode]


class Site(NamedTuple):
    """A node that makes a carried output. It has the past at `position`, or gives all of a first value."""

    node: SourceNode
    position: int | None
    axis: int | None


def producers_of(nodes: Sequence[SourceNode]) -> dict[str, SourceNode]:
    return {name: node for node in nodes for name in node.outputs if name}


def branches(node: SourceNode) -> list[list[SourceNode]]:
    """The nodes of an If for False and for True; none for another node."""
    return [inline_branch(node, condition) for condition in (False, True)] if node.operator == "If" else []


def all_nodes(nodes: Sequence[SourceNode]) -> Iterator[SourceNode]:
    for node in nodes:
        yield node
        for branch in branches(node):
            yield from all_nodes(branch)


def _source(producers: Producers, name: str) -> str:
    """The value that this is a copy of. Half precision is computed in float32, so its casts count too."""
    while (node := producers.get(name)) and (node.operator == "Identity" or _is_rounding(node)):
        name = node.inputs[0]
    return name


def _is_rounding(node: SourceNode) -> bool:
    return node.operator == "Cast" and node.attributes.get("to") in _ROUNDINGS


def _origins(producers: Producers, name: str) -> Iterator[tuple[str, Producers, bool]]:
    """What a value is on each way through the Ifs, and whether that is a merged decoder's first call."""
    name = _source(producers, name)
    node = producers.get(name)
    if node is None or node.operator != "If":
        yield name, producers, False
        return
    for holds, branch in enumerate(branches(node)):
        inner = ChainMap(producers_of(branch), producers)  # type: ignore[arg-type]
        if not holds and _source(producers, node.inputs[0]) == CACHE_BRANCH:
            yield name, inner, True
        else:
            yield from _origins(inner, name)


def sites_of(producers: Producers, present: str, past: str) -> list[Site] | None:
    """None unless `present` is `past` followed by new tokens, whichever way a call takes."""
    sites = []
    for name, known, is_first in _origins(producers, present):
        if (node := known.get(name)) is None:
            return None
        if is_first:
            sites.append(Site(node, None, None))
            continue
        if node.operator == "Concat" and len(node.inputs) > 1:
            position, axis = 0, node.attributes.get("axis")
        elif node.operator in _PASTS and not any(node.outputs[3:]) and not _has_unused_keys(node):
            position, axis = _PASTS[node.operator].get(node.outputs.index(name), len(node.inputs)), 2
        else:
            return None
        if position >= len(node.inputs) or _source(known, node.inputs[position]) != past:
            return None
        sites.append(Site(node, position, axis))
    return sites


def _has_unused_keys(node: SourceNode) -> bool:
    return node.operator == "Attention" and any(node.inputs[6:])


def is_windowed(node: SourceNode) -> bool:
    return node.operator == GQA and bool(node.attributes.get("sliding_window_cache"))


def survey(source: Source, pairs: Pairs) -> Survey:
    graph = source.skeleton.graph
    nodes = list(map(source.node, graph.node))
    producers, readers = producers_of(nodes), defaultdict(list)
    for node in all_nodes(nodes):
        for name in node.inputs:
            readers[name].append(node)
    shapes = {value.name: describe(value).shape for value in (*graph.value_info, *graph.output, *graph.input)}
    sites = {past: sites_of(producers, present, past) for present, past in pairs}
    # An operator's keys and values are appended together, and no node appends for two outputs.
    counts: dict[SourceNode, int] = defaultdict(int)
    for site in (site for found in sites.values() for site in found or ()):
        counts[site.node] += 1

    def usage(present: str, past: str) -> Usage:
        found, rank = [site for site in sites[past] or () if site.axis is not None], len(shapes[past]) or 1
        axes = {site.axis % rank for site in found if site.axis is not None}
        if len(axes) == 1:
            node, is_whole = (
                found[0].node,
                all(counts[x.node] == 1 + (x.node.operator in _PASTS) for x in found),
            )
            is_fixed = (
                isinstance(shapes[past][min(axes)] if shapes[past] else 0, int) and node.operator != GQA
            )
            sizes = _head_sizes(node, shapes, readers, source) if node.operator == GQA else ()
            return Usage(axes.pop(), is_whole and not is_fixed, False, sizes)
        later = [(name, known) for name, known, is_first in _origins(producers, present) if not is_first]
        is_kept = CACHE_BRANCH in shapes and all(_is_unchanged(*item, past, source) for item in later)
        joins = [node.attributes.get("axis") for node in readers[past] if node.operator == "Concat"]
        return Usage(next(iter(joins), None), False, is_kept)

    attentions = [node for node in all_nodes(nodes) if node.operator == GQA and len(node.inputs) > 5]
    everywhere = producers_of(list(all_nodes(nodes)))
    counts_mask = any(_is_a_count(everywhere, node.inputs[5]) for node in attentions)
    return Survey(tuple(usage(*pair) for pair in pairs), counts_mask)


def shareable_caches(source: Source) -> Pairs:
    """The pasts that only one GroupQueryAttention reads, after the presents that it gives."""
    nodes = list(map(source.node, source.skeleton.graph.node))
    reads = Counter(
        name for node in nodes if node.operator != "Shape" for name in (*node.inputs, *_captured(node))
    )
    reads.update(value.name for value in source.skeleton.graph.output)
    pairs = [zip(node.outputs[1:3], node.inputs[3:5], strict=False) for node in nodes if node.operator == GQA]
    return tuple((y, x) for own in pairs for y, x in own if y and reads[x] == 1)


def _captured(node: SourceNode) -> Sequence[str]:
    return node.reads if node.subgraphs else ()


def _is_unchanged(name: str, producers: Producers, past: str, source: Source) -> bool:
    """For what it does not compute again, a merged decoder gives the input or an empty constant."""
    node = producers.get(name)
    return name == past or name in source.weights or (node is not None and node.operator == "Constant")


def _is_a_count(producers: Producers, name: str) -> bool:
    """Whether GroupQueryAttention's lengths are the sums of a mask's rows, or are given in their place."""
    for _ in range(_MASK_DEPTH):
        if (node := producers.get(name)) is None or not node.inputs:
            return name == "seqlens_k"
        if node.operator == "ReduceSum":
            return True
        name = node.inputs[0]
    return False


def _head_sizes(
    node: SourceNode, shapes: Mapping[str, list[Any]], readers: Mapping[str, list[SourceNode]], source: Source
) -> tuple[tuple[int, int], ...]:
    """The model builder leaves the size of a head open. The width of the operator's result tells it."""
    result, heads = node.outputs[0], node.attributes.get("num_heads")
    widths = [*shapes.get(result, ())[2:]]
    for reader in readers[result]:
        if reader.operator == "com.microsoft.MatMulNBits":
            widths.append(reader.attributes.get("K"))
        elif reader.operator == "MatMul" and reader.inputs[1] in source.weights:
            widths += source.weights[reader.inputs[1]].shape[-2:-1]
    sizes = [(3, width // heads) for width in widths if isinstance(width, int) and heads]
    return ((1, node.attributes.get("kv_num_heads", 0)), *sizes[:1])
