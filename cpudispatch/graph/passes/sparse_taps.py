"""Splits a widely dilated convolution into a 1×1 convolution for each tap, on the pixels that it reaches.

In DeepLab's pyramid the taps are nearly as far apart as the image is wide, so most of them fall on padding.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from ..builder import GraphBuilder
from ..graph import Graph
from ..ops import Conv, Op
from ..tensors import Tensor, derived, literal

# The share of products that meet the image. Above it, Winograd's saving is as large.
MAX_USEFUL_SHARE = 0.5
# With fewer channels, cropping and adding up cost more than the products that they save.
MIN_CHANNELS = 64
MAX_TAPS = 27


class _Reach(NamedTuple):
    """Along one axis: a tap, the outputs for which it meets the image, and the inputs that it meets."""

    tap: int
    outputs: range
    inputs: range


def split_sparse_taps(graph: Graph) -> None:
    for conv in graph.ops(Conv):
        if not _is_candidate(conv):
            continue
        axes = [_reaches(conv, axis) for axis in range(conv.x.ndim - 2)]
        useful = math.prod(sum(len(reach.outputs) for reach in reaches) for reaches in axes)
        if 0 < useful <= MAX_USEFUL_SHARE * math.prod(conv.y.shape[2:] + conv.weights.shape[2:]):
            # The widest tap comes last, and so takes the sum of the others as its residual.
            taps = sorted(itertools.product(*axes), key=lambda tap: math.prod(len(r.outputs) for r in tap))
            if tuple(len(reach.outputs) for reach in taps[-1]) == conv.y.shape[2:]:
                graph.split(conv, _sum_of_taps(conv, taps))


def _sum_of_taps(conv: Conv, taps: list[tuple[_Reach, ...]]) -> list[Op]:
    g = GraphBuilder()
    total = None
    for tap in taps:
        part = _tap_result(g, conv, tap, conv.bias if tap is taps[-1] else None)
        total = part if total is None else g.apply("add", total, part)
    return g.ops


def _is_candidate(conv: Conv) -> bool:
    return (
        conv.output_padding is None
        and conv.has_constant_weights
        and conv.x.dtype.kind == "f"
        and max(conv.stride) == conv.groups == 1
        and max(conv.dilation) > 1
        and min(conv.weights.shape[:2]) >= MIN_CHANNELS
        and math.prod(conv.weights.shape[2:]) <= MAX_TAPS
    )


def _reaches(conv: Conv, axis: int) -> list[_Reach]:
    reaches = []
    for tap in range(conv.weights.shape[2 + axis]):
        shift = tap * conv.dilation[axis] - conv.padding[axis][0]
        outputs = range(max(-shift, 0), min(conv.x.shape[2 + axis] - shift, conv.y.shape[2 + axis]))
        if outputs:
            reaches.append(_Reach(tap, outputs, range(outputs.start + shift, outputs.stop + shift)))
    return reaches


def _tap_result(g: GraphBuilder, conv: Conv, tap: tuple[_Reach, ...], bias: Tensor | None) -> Tensor:
    """What one tap adds to the output."""
    ones = (1,) * len(tap)
    position = tuple(reach.tap for reach in tap)
    weights = derived(_one_tap, conv.weights.shape[:2] + ones, conv.weights.dtype, conv.weights, position)
    x = g.slice(conv.x, {axis: reach.inputs for axis, reach in enumerate(tap, 2)})
    y = g.conv(x, weights, bias, stride=ones, padding=((0, 0),) * len(tap), dilation=ones, groups=1)
    margins = [
        (r.outputs.start, size - r.outputs.stop) for r, size in zip(tap, conv.y.shape[2:], strict=True)
    ]
    return g.pad(y, [(0, 0), (0, 0), *margins], literal(0, y.dtype))


def _one_tap(weights: np.ndarray, position: tuple[int, ...]) -> np.ndarray:
    return np.moveaxis(weights, (0, 1), (-2, -1))[position]
