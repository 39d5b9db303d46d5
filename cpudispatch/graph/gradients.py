"""The operations that training adds: the gradient of a convolution's weights, and sums for each channel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..base.symbols import is_symbolic
from ..problem import ConvBackwardWeightsNode
from .builder import GraphBuilder, Span, require_early
from .ops import Conv, Op
from .problems import conv_problem
from .tensors import Shape, Tensor

_CHUNK_BYTES = 16 << 10  # of pixels that are added up together, and stay in L1 for a second pass
_CHUNK_PIXELS = (16, 128)


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightsGradient(Op):
    """Of a `Conv` with this input and these further fields, whose result has the gradient `dy`."""

    x: Tensor
    dy: Tensor
    geometry: dict[str, Any]

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.x, self.dy)


def weights_problem(op: WeightsGradient, *, strict: bool) -> ConvBackwardWeightsNode:
    layer = Conv(origins=(), y=op.dy, x=op.x, weights=op.y, **op.geometry)
    return ConvBackwardWeightsNode(conv_problem(layer, channels_last=True, strict=strict))


def with_input(op: WeightsGradient, shape: Shape) -> WeightsGradient:
    return replace(op, x=Tensor(shape, op.x.dtype))


@dataclass(frozen=True, eq=False, kw_only=True)
class ChannelSums(Op):
    """`kernels.ops.channel_sums`, for channels along `axis`. `y` is `(images, chunks, results, channels)`."""

    kind: str
    operands: tuple[Tensor, ...]
    axis: int
    pixels: int  # in a chunk

    @property
    def inputs(self) -> Sequence[Tensor]:
        return self.operands


def _by_chunks(g: GraphBuilder, kind: str, operands: Sequence[Tensor], axis: int, per_image: bool) -> Tensor:
    x = operands[0]
    require_early(x.shape)
    channels, others = x.shape[axis], [n for at, n in enumerate(x.shape) if at != axis][per_image:]
    changing, fixed = (
        [n for n in others if is_symbolic(n)],
        math.prod(n for n in others if not is_symbolic(n)),
    )
    fewest, most = _CHUNK_PIXELS
    if changing and fixed < fewest:
        pixels, chunks = fixed * changing[-1], math.prod(changing[:-1])
    else:
        usual = most if is_symbolic(channels) else _CHUNK_BYTES // (channels * x.dtype.itemsize)
        divisors = [n for n in range(fewest // 2, 8 * most) if fixed % n == 0] or [fixed]
        pixels = min(divisors, key=lambda n: abs(math.log(n / min(max(usual, fewest), most))))
        chunks = fixed // pixels * math.prod(changing)
    shape = (x.shape[0] if per_image else 1, chunks, 1 if kind == "sum" else 2, channels)
    return g.add(ChannelSums, shape, x.dtype, kind=kind, operands=tuple(operands), axis=axis, pixels=pixels)


def _halves(g: GraphBuilder, pairs: Tensor) -> list[Tensor]:
    return [g.slice(pairs, {2: Span(at, 1)}) for at in range(2)]


def channel_sums(g: GraphBuilder, x: Tensor, axis: int) -> Tensor:
    """Over all axes but this one."""
    return g.reshape(g.reduce(_by_chunks(g, "sum", [x], axis, False), "sum", [1]), (x.shape[axis],))


def channel_products(
    g: GraphBuilder, x: Tensor, other: Tensor, centre: Tensor, axis: int, *, per_image: bool = False
) -> list[Tensor]:
    """Σ x and Σ x · (other - centre) for each channel, or each channel of each image, in `centre`'s shape."""
    sums = g.reduce(_by_chunks(g, "products", [x, other, centre], axis, per_image), "sum", [1])
    return [g.reshape(half, centre.shape) for half in _halves(g, sums)]


def moments(g: GraphBuilder, x: Tensor, groups: int, *, per_image: bool = False) -> list[Tensor]:
    """The mean and the variance of each group of channels along axis 1, as `(images, groups)`."""
    parts = _by_chunks(g, "moments", [x], 1, per_image)
    grouped = (*parts.shape[:2], groups, x.shape[1] // groups)
    means, variances = (g.reshape(half, grouped) for half in _halves(g, parts))
    rough = g.reduce(means, "mean", [1, 3])
    offsets = g.apply("sub", means, rough)
    mean = g.apply("add", rough, g.reduce(offsets, "mean", [1, 3]))
    offsets = g.apply("sub", means, mean)
    variance = g.reduce(g.apply("add", variances, g.apply("mul", offsets, offsets)), "mean", [1, 3])
    return [g.reshape(each, (parts.shape[0], groups)) for each in (mean, variance)]
