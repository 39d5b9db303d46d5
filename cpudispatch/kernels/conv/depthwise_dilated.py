"""Dilated depthwise convolution, as one without dilation for each set of pixels that lie that far apart.

Neighbours in such a set share their taps' loads, which neighbours in the image do not. The sets are views, so
nothing is copied.
"""

import itertools
import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ...problem import ConvNode
from ...runtime.program import Step
from ..family import FEATURES, Family, Key, Operands, Strides, Target, after, is_given
from ..panels import Panels
from . import staging
from .depthwise import Depthwise, DepthwisePlan, not_depthwise
from .geometry import dense_strides

# Each set is a step. With more, or with shorter lines, starting them costs what the sharing saves.
MAX_SETS = 36
MIN_PIXELS = 4
# From beyond L2, pixels shorter than this, with gaps between them, took half as long again on Zen 3.
_LONG_RUN_BYTES = 1024
_CHOPPY = 1.6

_PLAIN = Depthwise()


class _Set(NamedTuple):
    """Its first output and first input along each axis, and its convolution."""

    outputs: tuple[int, ...]
    inputs: tuple[int, ...]
    node: ConvNode


@lru_cache(maxsize=64)
def _sets(node: ConvNode) -> list[_Set]:
    sets = []
    for outputs in itertools.product(*map(range, node.dilation)):
        inputs, sizes, padding = [], [], []
        for axis, (first, gap) in enumerate(zip(outputs, node.dilation, strict=True)):
            shift, start = divmod(first - node.padding[axis][0], gap)
            size = len(range(start, node.input_size[axis], gap))
            read = len(range(first, node.output_size[axis], gap)) + node.kernel_size[axis] - 1
            inputs.append(start)
            sizes.append(size)
            padding.append((-shift, read - size + shift))
        shape = (node.batch, *sizes, node.in_channels)
        ones = (1,) * node.rank
        plain = replace(node, input_shape=shape, padding=tuple(padding), dilation=ones, constant_weights=True)
        sets.append(_Set(outputs, tuple(inputs), plain))
    return sets


@lru_cache(maxsize=256)
def _seconds(plain: ConvNode, plan: DepthwisePlan, target: Target) -> float:
    return _PLAIN.estimate(plain, plan, target)


class DilatedDepthwise(Family):
    name = "dilated depthwise"
    flags = Depthwise.flags
    key = Key(frozenset({"ConvNode"}), layouts=frozenset({"channels last"}), features=FEATURES - {"stride"})
    plan_type = DepthwisePlan

    def decline(self, node: ConvNode, target: Target) -> str | None:
        if reason := not_depthwise(node):
            return reason
        if min(node.dilation[-1], node.kernel_size[-1]) == 1 or math.prod(node.dilation) > MAX_SETS:
            return f"needs a small dilation along the last axis, got {node.dilation}"
        is_one_type = node.dtype == node.output_dtype == staging.work_dtype(node)
        if node.in_channels != node.out_channels or not is_one_type:
            return "needs one output for each input, in the type that is summed in"
        sizes = zip(node.input_size, node.output_size, node.dilation, strict=True)
        if any(gap > 1 and min(size, out) < MIN_PIXELS * gap for size, out, gap in sizes):
            return f"needs an image {MIN_PIXELS} times as large as the dilation"
        return None

    def plans(self, node: ConvNode, target: Target) -> list[DepthwisePlan]:
        return _PLAIN.plans(_sets(node)[0].node, target)

    def variants(self, node: ConvNode, target: Target) -> list[DepthwisePlan]:
        return _PLAIN.variants(_sets(node)[0].node, target)

    def estimate(self, node: ConvNode, plan: DepthwisePlan, target: Target) -> float:
        seconds = sum(_seconds(plain, plan, target) for *_, plain in _sets(node))
        is_far = math.prod(node.input_shape) * node.dtype.itemsize > target.l2_bytes
        is_choppy = is_far and node.in_channels * node.dtype.itemsize < _LONG_RUN_BYTES
        return seconds * _CHOPPY if is_choppy else seconds

    def weight_format(self, node: ConvNode, plan: DepthwisePlan, target: Target) -> Panels:
        return _PLAIN.weight_format(node, plan, target)

    def takes(self, node: ConvNode, strides: Strides) -> bool:
        return True

    def steps(self, node: ConvNode, plan: DepthwisePlan, target: Target, operands: Operands) -> list[Step]:
        x = operands.strides.x or dense_strides(node.input_shape, node.dtype.itemsize)
        y = operands.strides.y or dense_strides(node.output_shape, node.dtype.itemsize)
        gaps = (1, *node.dilation, 1)
        x_apart, y_apart = (tuple(map(math.prod, zip(strides, gaps, strict=True))) for strides in (x, y))
        steps = []
        for outputs, inputs, plain in _sets(node):
            source, place = _offset(inputs, x), _offset(outputs, y)
            part = replace(
                operands,
                x=after(operands.x, source),
                y=after(operands.y, place),
                residual=after(operands.residual, place) if is_given(operands.residual) else 0,
                strides=Strides(x=x_apart, y=y_apart),
            )
            steps += _PLAIN.steps(plain, plan, target, part)
        return steps


def _offset(pixel: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return sum(position * stride for position, stride in zip(pixel, strides[1:], strict=False))
