"""Splits a convolution of stride 2 into convolutions of stride 1, which Winograd's algorithm can run.

Along an axis, the even taps read only the even inputs, and the odd taps the odd ones. So a 3×3 kernel is the
sum of a 2×2, a 2×1, a 1×2 and a 1×1 kernel, each on a quarter of the pixels, and those take little more than
half the multiplications.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from ...impl_type import ImplDescType
from ..builder import GraphBuilder
from ..graph import Graph
from ..ops import Conv
from ..options import Options
from ..problems import conv_problem
from ..tensors import Tensor, derived

# With fewer inputs, the four passes over the output cost what the products save. On Zen 3, 32 inputs gained
# nothing, 64 took three quarters of the time, and 128 two thirds.
MIN_CHANNELS = 64


class _Phase(NamedTuple):
    """Along one axis: every other tap, the inputs that they read, and the padding around those."""

    taps: range
    inputs: range
    padding: tuple[int, int]


def split_input_phases(graph: Graph, options: Options) -> None:
    for conv in graph.ops(Conv):
        if options.strict or not _is_candidate(conv):
            continue
        axes = [[_phase(conv, axis, first) for first in (1, 0)] for axis in range(2)]
        if not all(phase.inputs for phases in axes for phase in phases):
            continue
        g, total = GraphBuilder(), None
        for phases in itertools.product(*axes):
            part = _part(g, conv, phases, conv.bias if total is None else None)
            total = part if total is None else g.apply("add", total, part)
        largest = [op for op in g.ops if isinstance(op, Conv)][-1]
        if options.select(conv_problem(largest, channels_last=True)).type & ImplDescType.winograd:
            graph.split(conv, g.ops)


def _is_candidate(conv: Conv) -> bool:
    return (
        conv.output_padding is None
        and conv.has_constant_weights
        and conv.x.dtype.kind == "f"
        and conv.stride == (2, 2)
        and max(conv.dilation) == conv.groups == 1
        and min(conv.weights.shape[:2]) >= MIN_CHANNELS
        and min(conv.weights.shape[2:]) >= 3
    )


def _phase(conv: Conv, axis: int, first_tap: int) -> _Phase:
    taps = range(first_tap, conv.weights.shape[2 + axis], 2)
    start = first_tap - conv.padding[axis][0]
    read = range(start, start + 2 * (conv.y.shape[2 + axis] + len(taps) - 1), 2)
    inputs = range(start if start >= 0 else start % 2, min(read.stop, conv.x.shape[2 + axis]), 2)
    before = (inputs.start - start) // 2
    return _Phase(taps, inputs, (before, len(read) - len(inputs) - before))


def _part(g: GraphBuilder, conv: Conv, phases: tuple[_Phase, ...], bias: Tensor | None) -> Tensor:
    kernel = tuple(len(phase.taps) for phase in phases)
    firsts = tuple(phase.taps.start for phase in phases)
    weights = derived(_every_other_tap, conv.weights.shape[:2] + kernel, conv.x.dtype, conv.weights, firsts)
    inputs, stride = [phase.inputs for phase in phases], (1,) * len(phases)
    padding = tuple(phase.padding for phase in phases)
    if math.prod(kernel) == 1 and not any(map(any, padding)):
        # A 1×1 kernel of stride 1 would need evenly spaced pixels, and so a copy.
        inputs, stride = [range(along.start, along[-1] + 1) for along in inputs], conv.stride
    x = g.slice(conv.x, dict(enumerate(inputs, 2)))
    return g.conv(x, weights, bias, stride=stride, padding=padding, dilation=conv.dilation, groups=1)


def _every_other_tap(weights: np.ndarray, firsts: tuple[int, int]) -> np.ndarray:
    return weights[:, :, firsts[0] :: 2, firsts[1] :: 2]
