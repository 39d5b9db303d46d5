"""Turns a transposed convolution into one ordinary convolution, and a depth-to-space.

If the stride divides the kernel, all phases of the output read the same windows. As the channels of one
layer they read the input once, fill the vectors however few the outputs are, and can take Winograd's
algorithm.
"""

from __future__ import annotations

import math

import numpy as np

from ..builder import GraphBuilder
from ..graph import Graph
from ..ops import Conv, Op
from ..tensors import derived

# The outputs that padding crops are computed too. On a small image they would cost more than is saved.
MAX_SURPLUS = 1.3


def merge_output_phases(graph: Graph) -> None:
    for conv in graph.ops(Conv):
        if _is_candidate(conv):
            graph.split(conv, _as_convolution(conv))


def _is_candidate(conv: Conv) -> bool:
    return (
        conv.output_padding is not None
        and conv.has_constant_weights
        and conv.x.size > 0
        and conv.y.size > 0
        and max(conv.dilation) == conv.groups == 1
        and not any(taps % step for taps, step in zip(conv.weights.shape[2:], conv.stride, strict=True))
        # Outputs past the last input's reach would have no window.
        and all(extra <= after for extra, (_, after) in zip(conv.output_padding, conv.padding, strict=True))
        and _uncropped_pixels(conv) <= MAX_SURPLUS * math.prod(conv.y.shape[2:])
    )


def _uncropped_pixels(conv: Conv) -> int:
    axes = zip(conv.x.shape[2:], conv.weights.shape[2:], conv.stride, strict=True)
    return math.prod((size - 1) * step + taps for size, taps, step in axes)


def _as_convolution(conv: Conv) -> list[Op]:
    g, stride, rank = GraphBuilder(), conv.stride, len(conv.stride)
    inputs, outputs, *kernel = conv.weights.shape
    taps = [size // step for size, step in zip(kernel, stride, strict=True)]
    channels = math.prod(stride) * outputs
    weights = derived(_by_phase, (channels, inputs, *taps), conv.weights.dtype, conv.weights, stride)
    bias = conv.bias and derived(np.tile, (channels,), conv.bias.dtype, conv.bias, math.prod(stride))
    padding, ones = tuple((count - 1, count - 1) for count in taps), (1,) * rank
    y = g.conv(
        conv.x,
        weights,
        bias,
        stride=ones,
        padding=padding,
        dilation=ones,
        groups=1,
        activation=conv.activation,
    )

    images, _, *cells = y.shape
    y = g.reshape(y, (images, *stride, outputs, *cells))
    y = g.transpose(y, (0, 1 + rank, *(at for axis in range(rank) for at in (2 + rank + axis, 1 + axis))))
    y = g.reshape(y, (images, outputs, *(count * step for count, step in zip(cells, stride, strict=True))))
    kept = zip(conv.padding, conv.y.shape[2:], strict=True)
    g.slice(y, {axis: range(before, before + size) for axis, ((before, _), size) in enumerate(kept, 2)})
    return g.ops


def _by_phase(weights: np.ndarray, stride: tuple[int, ...]) -> np.ndarray:
    """From `[input][output][tap * stride + phase]` to `[phase][output][input][reversed tap]`."""
    pairs = [
        part for size, step in zip(weights.shape[2:], stride, strict=True) for part in (size // step, step)
    ]
    split = weights.reshape(*weights.shape[:2], *pairs)
    taps, phases = range(2, split.ndim, 2), range(3, split.ndim, 2)
    return np.flip(split, tuple(taps)).transpose(*phases, 1, 0, *taps)
