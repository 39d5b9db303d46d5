"""`fft_any`: convolution with a long filter, by overlap-save on NumPy's FFT. This file chooses the blocks."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from ....base.dtypes import sum_dtype
from ....base.symbols import upper
from ....impl_type import ImplDescType
from ....problem import ConvNode
from ...family import Family, Plan, Target
from ...key import STAGED_FEATURES, Key
from .overlap_save import (
    LANE_BYTES,
    Filters,
    SegmentAxis,
    Segments,
    convolve,
    is_folded,
    spans_of,
    transformed_axes,
)

_MAX_SPECTRA_BYTES = 256 << 20  # and 64 for each weight
_SHORT_FILTER = 64  # taps. No size would make the FFT win with fewer, so only one is estimated.
_MAX_STRIDE = 1024
_PLAIN_BLOCK = 256  # along an axis that is not transformed


@dataclass(frozen=True)
class FftPlan(Plan):
    """The size of a block of input. An axis that the node lacks has 1."""

    depth: int
    height: int
    width: int

    ALLOWED: ClassVar = dict.fromkeys(("depth", "height", "width"), range(1, 1 << 31))

    @staticmethod
    def of(sizes: Sequence[int]) -> "FftPlan":
        return FftPlan(*(1, 1, *sizes)[-3:])

    def sizes(self, node: ConvNode) -> tuple[int, ...]:
        return (self.depth, self.height, self.width)[-node.rank :]


@lru_cache(maxsize=1024)
def _smooth(least: int) -> int:
    """The next size that the FFT is quick at. Its passes of 4 are the best, so few others are allowed."""
    odd_parts = (1, 3, 5, 9, 15, 25, 27, 45, 75) if least > 64 else (1, 3)
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in odd_parts)


def _sizes(span: SegmentAxis, count: int) -> list[int]:
    """For one axis: all of it in one block, and sizes that cut it evenly into blocks of a few filters."""
    sizes = {_smooth(span.whole)} if span.whole <= 16 * max(span.length, 64) else set()
    for factor in (8, 4, 2.5, 16, 6, 3, 2, 1.5)[:count]:
        blocks = -(-span.outputs // int(max(span.length, 32) * (factor - 1)))
        for even in {blocks, blocks + -blocks % 4} if count > 1 else {blocks}:
            sizes.add(_smooth(min(-(-span.outputs // even) + span.length - 1, span.whole)))
    return sorted(sizes)


def _slowdown(size: int) -> float:
    """Of a transform, for each element, as it outgrows the caches."""
    return 1 + 0.09 * max(0.0, math.log2(size) - 9) ** 1.5


class Fft(Family):
    name = "fft"
    flags = ImplDescType.fft_any
    key = Key(frozenset({"ConvNode"}), features=STAGED_FEATURES - {"strict"})
    plan_type = FftPlan
    is_native = False

    def decline(self, node: ConvNode, target: Target) -> str | None:
        if any(upper(size) == 0 for size in (*node.input_shape, *node.output_shape)):
            return "needs an input and an output that are not empty"
        if math.prod(node.stride) > _MAX_STRIDE:
            return f"computes the outputs between strides too, so their product must be at most {_MAX_STRIDE}"
        return self._too_large(node, self._smallest(node))

    def plans(self, node: ConvNode, target: Target) -> list[FftPlan]:
        is_short = math.prod(node.kernel_size) < _SHORT_FILTER
        return self._plans(node, 1)[:1] if is_short else self._plans(node, (8, 3, 2)[node.rank - 1])

    def variants(self, node: ConvNode, target: Target) -> list[FftPlan]:
        return self._plans(node, (8, 8, 3)[node.rank - 1])

    def _plans(self, node: ConvNode, count: int) -> list[FftPlan]:
        axes = transformed_axes(node)
        choices = [
            _sizes(span, count) if axis in axes else [min(span.outputs, _PLAIN_BLOCK)]
            for axis, span in enumerate(spans_of(node))
        ]
        plans = map(FftPlan.of, itertools.product(*choices))
        return [plan for plan in plans if not self._too_large(node, plan)] or [self._smallest(node)]

    def _smallest(self, node: ConvNode) -> FftPlan:
        return FftPlan.of([_smooth(span.length) for span in spans_of(node)])

    def _too_large(self, node: ConvNode, plan: FftPlan) -> str | None:
        itemsize = sum_dtype(node.dtype, node.weight_dtype).itemsize
        nbytes = math.prod((*node.weight_shape[:2], *plan.sizes(node), itemsize))
        if nbytes > _MAX_SPECTRA_BYTES + 64 * math.prod(node.weight_shape):
            return f"the filters' spectra would take {nbytes >> 20} MiB"
        return None

    def validate_plan(self, node: ConvNode, plan: FftPlan, target: Target) -> str | None:
        for size, span in zip(plan.sizes(node), spans_of(node), strict=True):
            if not span.length <= size <= 2 * (upper(span.outputs) + span.length):
                return f"a block of {size} does not suit a filter that spans {span.length} on this input"
        return self._too_large(node, plan)

    def estimate(self, node: ConvNode, plan: FftPlan, target: Target) -> float:
        blocks, costs = Segments(node, plan.sizes(node)), target.costs
        inputs, outputs = node.weight_shape[1], node.out_channels // node.groups
        itemsize = sum_dtype(node.dtype, node.weight_dtype).itemsize
        elements = math.prod(blocks.sizes) * (1 if itemsize == 4 else 1.6)
        transform = costs.fft * sum(_slowdown(blocks.sizes[axis]) for axis in transformed_axes(node))
        is_batched = node.rank == 1 and not is_folded(blocks.sizes)
        if is_folded(blocks.sizes):
            transform = costs.fft * (1.2 + _slowdown(blocks.sizes[0] >> 7))

        def transforms(count: int) -> float:
            """NumPy transforms a vector's worth of lines at once, and the rest singly at half the speed."""
            single = count % (LANE_BYTES // itemsize) if is_batched else 0
            return elements * ((count + 0.8 * single) * transform + count * costs.fft_copy)

        def item(count: int) -> float:
            product = count * outputs * elements * costs.fft_product * min(inputs, 2)
            products = inputs * (2 * costs.numpy_call + product)
            return costs.fft_item + products + (inputs + outputs) * transforms(count)

        share, threads = math.prod(blocks.share), min(target.threads, blocks.items)
        rounds, rest = divmod(math.prod(blocks.counts), share * threads)
        cycles = rounds * item(share) + (item(min(rest, share)) if rest else 0)
        if not node.constant_weights:
            cycles += costs.fft_item + transforms(node.out_channels * inputs)
        return costs.seconds(cycles + (threads - 1) * costs.python_thread)

    def bind(self, node: ConvNode, plan: FftPlan, weights: np.ndarray | None) -> Callable[..., None]:
        kept = None if weights is None else Filters.of(node, plan.sizes(node), weights)

        def run(
            node: ConvNode, y: np.ndarray, x: np.ndarray, weights: np.ndarray, *others: np.ndarray
        ) -> None:
            convolve(node, kept or Filters.of(node, plan.sizes(node), weights), y, x, *others)

        return run
