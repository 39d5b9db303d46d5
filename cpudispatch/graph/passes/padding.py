"""Folds a padding with zeros, or one that repeats the input, into the convolution that reads it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...base.symbols import surely_equal
from ..graph import Graph
from ..ops import Conv, Gather, Pad, Table
from ..tables import padded_positions

_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}  # NumPy's words, and a layer's


def fold_padding(graph: Graph) -> None:
    _fold_zeros(graph)
    graph.rewrite({conv: [new] for conv in graph.ops(Conv) if (new := _with_borders(graph, conv))})


def _fold_zeros(graph: Graph) -> None:
    for conv in graph.ops(Conv):
        pad = graph.producer(conv.x, Pad)
        if pad is None or conv.output_padding is not None or conv.weights is pad.y or conv.quantization:
            continue
        keeps_channels = surely_equal(pad.padding[:2], ((0, 0), (0, 0)))
        if (
            pad.fill.scalar() == 0
            and conv.padding_mode == "zeros"
            and keeps_channels
            and graph.can_fuse([pad, conv])
        ):
            pairs = zip(conv.padding, pad.padding[2:], strict=True)
            padding = tuple((own[0] + added[0], own[1] + added[1]) for own, added in pairs)
            graph.fuse([pad, conv], replace(conv, x=pad.x, padding=padding))


def _with_borders(graph: Graph, conv: Conv) -> Conv | None:
    """Such a padding is a Gather along each axis. A layer has one mode, so it may add no zeros itself."""
    padding = [(0, 0)] * len(conv.padding)
    if conv.output_padding is not None or not surely_equal(conv.padding, tuple(padding)):
        return None
    fused, gathers = conv, list[Gather]()
    while (gather := graph.producer(fused.x, Gather)) and (border := _border_of(graph, gather)):
        pair, mode = border
        fits = gather.axis >= 2 and all(other.axis != gather.axis for other in gathers)
        if (
            not fits
            or fused.padding_mode not in ("zeros", mode)
            or not graph.can_fuse([gather, *gathers, conv])
        ):
            break
        gathers.insert(0, gather)
        padding[gather.axis - 2] = pair
        origins = tuple(dict.fromkeys((*fused.origins, *gather.origins)))
        fused = replace(fused, x=gather.x, padding=tuple(padding), padding_mode=mode, origins=origins)
    return fused if gathers else None


def _border_of(graph: Graph, gather: Gather) -> tuple[Any, str] | None:
    """The padding and its mode, if that is all that a Gather does."""
    recipe = gather.indices.constant or graph.producer(gather.indices, Table)
    if recipe is None or recipe.function is not padded_positions:
        return None
    _, pair, mode = recipe.arguments
    return pair, _MODES[mode]
