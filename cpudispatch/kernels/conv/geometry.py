"""A convolution of any rank as four axes (image, depth, height, width), and its output cut into blocks."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

from ...base.strides import dense_strides
from ...base.symbols import example, lower, most, surely_equal, upper
from ...compile.drivers import ceil_div
from ...problem import ConvNode
from ..extents import balanced, stretched
from ..family import Plan
from ..operands import Strides

Extents = tuple[int, ...]  # one number for each of the four axes
NO_VIEWS = Strides()


class Axis(NamedTuple):
    """One axis of a convolution. A *patch* holds every `step`-th input that a block of outputs reads."""

    size: int
    out: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def step(self) -> int:
        return math.gcd(self.stride, self.dilation) if self.kernel > 1 else self.stride

    @property
    def reach(self) -> int:
        """From a window's first input to its last."""
        return (self.kernel - 1) * self.dilation

    @property
    def overhang(self) -> int:
        """The most padding that the last window may reach into."""
        if upper(self.after) <= 0:
            return 0
        last = (self.out - 1) * self.stride + self.reach - self.before
        return max(0, min(upper(self.after), upper(last + 1 - self.size)))

    @property
    def is_padded(self) -> bool:
        return upper(self.before) > 0 or self.overhang > 0

    def patch(self, outputs: int) -> int:
        """The extent of the patch for this many outputs."""
        return ((outputs - 1) * self.stride + self.reach) // self.step + 1


def merges_pixels(node: ConvNode, views: Strides) -> bool:
    """Whether pixels are evenly spaced and each output reads only its own, so that all make one line."""
    if max(*node.kernel_size, *node.stride) > 1 or not surely_equal(node.output_size, node.input_size):
        return False
    return all(pixel_stride(node, view) is not None for view in (views.x, views.y) if view)


def pixel_stride(node: ConvNode, view: tuple[int, ...]) -> int | None:
    """How far apart all pixels of a view are, or None if that varies."""
    moving = [pair for pair in zip(node.input_shape[:-1], view, strict=False) if upper(pair[0]) > 1]
    extents, strides = zip(*moving or [(1, 0)], strict=True)
    return strides[-1] if surely_equal(strides, dense_strides(extents, strides[-1])) else None


@lru_cache(maxsize=64)
def axes_of(node: ConvNode, views: Strides = NO_VIEWS) -> tuple[Axis, ...]:
    """The four axes."""
    parts = zip(node.input_size, node.output_size, node.kernel_size, node.stride, node.dilation, strict=True)
    spatial = [Axis(*part, *sides) for part, sides in zip(parts, node.padding, strict=True)]
    images = node.batch
    if merges_pixels(node, views):
        pixels = math.prod(node.input_size)
        if node.channels_last:
            images, pixels = 1, images * pixels
        spatial = [Axis(pixels, pixels)]
    # An empty output runs no steps, but it still gets a plan.
    axes = [Axis(images, images), *[Axis(1, 1)] * (3 - len(spatial)), *spatial]
    return tuple(axis._replace(out=most(1, axis.out)) for axis in axes)


@dataclass(frozen=True)
class BlockPlan(Plan):
    """A plan whose work items are near-equal blocks of at most this many outputs along each axis."""

    images: int
    depth: int
    height: int
    width: int

    ALLOWED: ClassVar = dict.fromkeys(("images", "depth", "height", "width"), range(1, 1 << 20))

    @classmethod
    def of(cls, block: Extents, *others: Any) -> Self:
        return cls(*(*block, *others))

    def block(self, axes: Sequence[Axis]) -> Extents:
        """Plain numbers, even for symbolic axes."""
        sizes = [self.images, self.depth, self.height, self.width]
        if max(axis.kernel for axis in axes) == 1:  # a plan for one long line also serves the lines of a view
            for i in (3, 2, 1):
                sizes[i - 1] *= max(1, sizes[i] // example(axes[i].out))
        return tuple(stretched(size, axis.out) for size, axis in zip(sizes, axes, strict=True))


def narrowest(axis: Axis, block: int) -> int:
    """The fewest outputs that any block has along an axis."""
    low = lower(axis.out)
    count = -(-low // block)
    return min(low // count, (count * block + 1) // (count + 1) if upper(axis.out) > count * block else low)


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


def tap_places(axes: Sequence[Axis]) -> list[tuple[int, ...]]:
    """How far into a window each tap lies along depth, height and width, in the weights' order."""
    return list(itertools.product(*(range(0, axis.reach + 1, axis.dilation) for axis in axes[1:])))


def share_on_image(node: ConvNode) -> float:
    """Of the products, those that read no padded zeros."""
    if node.has_borders:
        return 1.0
    share = 1.0
    for axis in axes_of(node):
        shifts = range(-axis.before, axis.reach + 1 - axis.before, axis.dilation)
        ends = [
            (ceil_div(max(0, -shift), axis.stride), ceil_div(axis.size - shift, axis.stride))
            for shift in shifts
        ]
        share *= sum(max(0, min(high, axis.out) - low) for low, high in ends) / (axis.out * axis.kernel)
    return share
