"""Dilated depthwise convolution, as one without dilation for each set of pixels that lie that far apart.

Neighbours in such a set share their taps' loads, which neighbours in the image do not. The sets are views, so
nothing is copied.
"""

import itertools
import math
from functools import lru_cache

from ....compile.drivers import ceil_div
from ....problem import ConvNode
from ....runtime.program import Step
from ...family import Family, Target
from ...key import FEATURES, Key
from ...operands import Operands, Strides
from ...tile.panels import Panels
from .. import staging
from ..depthwise.family import Depthwise, DepthwisePlan, not_depthwise
from .parts import Reach, SubLayer

# Each set is a step. With more, or with shorter lines, starting them costs what the sharing saves.
MAX_SETS = 36
MIN_PIXELS = 4
_LONG_RUN_BYTES = 1024  # see `Costs.choppy`

_PLAIN = Depthwise()


@lru_cache(maxsize=64)
def _sets(node: ConvNode) -> list[SubLayer]:
    along = [
        [
            Reach(range(taps), ceil_div(size - first, gap), first - before, gap, first, gap)
            for first in range(gap)
        ]
        for size, taps, gap, (before, _) in zip(
            node.output_size, node.kernel_size, node.dilation, node.padding, strict=True
        )
    ]
    return [SubLayer.of(node, axes) for axes in itertools.product(*along)]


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
        if any(gap > 1 and (size < MIN_PIXELS * gap or out < MIN_PIXELS * gap) for size, out, gap in sizes):
            return f"needs an image {MIN_PIXELS} times as large as the dilation"
        return None

    def plans(self, node: ConvNode, target: Target) -> list[DepthwisePlan]:
        return _PLAIN.plans(_sets(node)[0].node, target)

    def variants(self, node: ConvNode, target: Target) -> list[DepthwisePlan]:
        return _PLAIN.variants(_sets(node)[0].node, target)

    def estimate(self, node: ConvNode, plan: DepthwisePlan, target: Target) -> float:
        seconds = sum(_seconds(part.node, plan, target) for part in _sets(node))
        is_far = math.prod(node.input_shape) * node.dtype.itemsize > target.l2_bytes
        is_choppy = is_far and node.in_channels * node.dtype.itemsize < _LONG_RUN_BYTES
        return seconds * target.costs.choppy if is_choppy else seconds

    def weight_format(self, node: ConvNode, plan: DepthwisePlan, target: Target) -> Panels:
        return _PLAIN.weight_format(node, plan, target)

    def takes(self, node: ConvNode, strides: Strides) -> bool:
        return True

    def steps(self, node: ConvNode, plan: DepthwisePlan, target: Target, operands: Operands) -> list[Step]:
        parts = _sets(node)
        return [
            step
            for part in parts
            for step in _PLAIN.steps(part.node, plan, target, part.views(node, operands))
        ]
