"""Operations that read an image between its pixels. Channels are the last axis of image and result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..kernels.ops.sampling import MAX_SIZE
from ..kernels.ops.sampling import Sampling as Sampling
from .builder import GraphBuilder
from .ops import Op
from .tensors import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample(Op):
    """The channels of `x` at some points, times a `factor` for each point.

    `x` is `(*images, *sizes, channels)`, with a tensor of `coordinates` for each of the sizes. Those have
    the shape of the result less its channels, and `images` and the factor broadcast to that.
    """

    x: Tensor
    coordinates: tuple[Tensor, ...]
    factor: Tensor | None
    how: Sampling

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.x, *self.coordinates, *filter(None, [self.factor]))


@dataclass(frozen=True, eq=False, kw_only=True)
class PoolRegions(Op):
    """For each region, a grid of bins with the "avg" or the "max" of the bilinear samples in each."""

    x: Tensor  # (images, height, width, channels)
    regions: Tensor  # (regions, 4): left, top, right and bottom, in pixels
    images: Tensor  # (regions,), int64
    mode: str
    samples: int  # along a side of a bin; 0 for about one to a pixel
    is_shifted: bool  # whether a pixel's centre lies at a half. Otherwise a region is at least a pixel wide.

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.x, self.regions, self.images)


def sample(
    g: GraphBuilder, x: Tensor, coordinates: Sequence[Tensor], how: Sampling, factor: Tensor | None = None
) -> Tensor:
    if any(size > MAX_SIZE for size in x.shape[-1 - len(coordinates) : -1]):
        raise ValueError(f"an image has at most {MAX_SIZE} pixels along an axis, got shape {x.shape}")
    shape = (*coordinates[0].shape, x.shape[-1])
    return g.add(Sample, shape, x.dtype, x=x, coordinates=tuple(coordinates), factor=factor, how=how)
