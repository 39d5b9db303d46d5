"""Folds a padding with zeros into the convolution that reads it."""

from __future__ import annotations

from dataclasses import replace

from ...base.symbols import surely_equal
from ..graph import Graph
from ..ops import Conv, Pad


def fold_padding(graph: Graph) -> None:
    for conv in graph.ops(Conv):
        pad = graph.producer(conv.x, Pad)
        if pad is None or conv.output_padding is not None or conv.weights is pad.y or conv.quantization:
            continue
        keeps_channels = surely_equal(pad.padding[:2], ((0, 0), (0, 0)))
        if pad.fill.scalar() == 0 and keeps_channels and graph.can_fuse([pad, conv]):
            pairs = zip(conv.padding, pad.padding[2:], strict=True)
            padding = tuple((own[0] + added[0], own[1] + added[1]) for own, added in pairs)
            graph.fuse([pad, conv], replace(conv, x=pad.x, padding=padding))
