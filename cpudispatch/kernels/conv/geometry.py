"""A convolution of any rank as four axes (image, depth, height, width), and its output cut into blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

from ...problem import ConvNode
from ..family import Plan, balanced

Extents = tuple[int, ...]  # one number for each of the four axes


class Axis(NamedTuple):
    """One axis of a convolution. A *patch* holds every `step`-th input that a block of outputs reads."""

    size: int
    out: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def step(self) -> int:
        return math.gcd(self.stride, self.dilation) if self.kernel > 1 else self.stride

    @property
    def reach(self) -> int:
        """From a window's first input to its last."""
        return (self.kernel - 1) * self.dilation

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or (self.out - 1) * self.stride + self.reach - self.before >= self.size

    def patch(self, outputs: int) -> int:
        """The extent of the patch for this many outputs."""
        return ((outputs - 1) * self.stride + self.reach) // self.step + 1


def merges_pixels(node: ConvNode) -> bool:
    """Whether every output reads only its own pixel, so that `axes_of` makes one line of them all."""
    return node.output_size == node.input_size and max(*node.kernel_size, *node.stride) == 1


@lru_cache(maxsize=64)
def axes_of(node: ConvNode) -> tuple[Axis, ...]:
    """The four axes."""
    parts = zip(node.input_size, node.output_size, node.kernel_size, node.stride, node.dilation, strict=True)
    spatial = [Axis(*part, before) for part, (before, _) in zip(parts, node.padding, strict=True)]
    images = node.batch
    if merges_pixels(node):
        pixels = math.prod(node.input_size)
        if node.channels_last:
            images, pixels = 1, images * pixels
        spatial = [Axis(pixels, pixels)]
    # An empty output runs no steps, but it still gets a plan.
    axes = [Axis(images, images), *[Axis(1, 1)] * (3 - len(spatial)), *spatial]
    return tuple(axis._replace(out=max(1, axis.out)) for axis in axes)


@dataclass(frozen=True)
class BlockPlan(Plan):
    """A plan whose work items are blocks of at most this many outputs along each axis."""

    images: int
    depth: int
    height: int
    width: int

    ALLOWED: ClassVar = dict.fromkeys(("images", "depth", "height", "width"), range(1, 1 << 20))

    @classmethod
    def of(cls, block: Extents, *others: Any) -> Self:
        return cls(*(*block, *others))

    def block(self, axes: Sequence[Axis]) -> Extents:
        n, d, h, w = axes
        return (
            min(self.images, n.out),
            min(self.depth, d.out),
            min(self.height, h.out),
            min(self.width, w.out),
        )


def fit_block(axes: Sequence[Axis], outputs: int, units: Extents = (1, 1, 1, 1)) -> Extents:
    """A block of whole units and about this many outputs, which cuts each axis into near-equal parts.

    Long lines are best for memory. But neighbouring lines share input, so a few are kept together.
    """
    least = [max(unit, min(axis.out, 2 * axis.kernel - 1, 4)) for axis, unit in zip(axes, units, strict=True)]
    block = [1, 1, 1, 1]
    for i in (3, 2, 1, 0):
        block[i] = balanced(axes[i].out, outputs // math.prod(least[:i]), units[i])
        outputs //= block[i]
    return tuple(block)


def count_blocks(axes: Sequence[Axis], block: Extents) -> int:
    return math.prod(-(-axis.out // size) for axis, size in zip(axes, block, strict=True))


def patch_pixels(axes: Sequence[Axis], block: Extents) -> int:
    return math.prod(axis.patch(size) for axis, size in zip(axes, block, strict=True))


def dense_strides(extents: Sequence[int], innermost: int) -> Extents:
    """The strides of an array in C order whose last axis has this stride."""
    return tuple(innermost * math.prod(extents[i + 1 :]) for i in range(len(extents)))
