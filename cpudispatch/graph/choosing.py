"""Operations that choose elements by their values. All give int64 positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .builder import INT64, GraphBuilder, Span
from .ops import GatherElements, Op, Unary
from .tensors import Tensor, resized


@dataclass(frozen=True, eq=False, kw_only=True)
class Positions(Unary):
    """How many of a vector's booleans are true, and then where those are. The rest is not written."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Best(Unary):
    """Where the largest of each row's int64 keys are, in order. Among equals the first comes first."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Suppress(Op):
    """For each image and class, the best boxes that overlap no better one too much, and then -1s."""

    boxes: Tensor  # (images, boxes, 5): the low corner, the high corner and the area
    keys: Tensor  # (images, classes, boxes)
    floor: Tensor  # the key that a box must be above
    limit: Tensor  # of the intersection over the union

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.boxes, self.keys, self.floor, self.limit)


def positions(g: GraphBuilder, chosen: Tensor) -> Tensor:
    """Where the true elements are, counted through all axes. Their number is a late size."""
    if chosen.is_empty:
        return g.arange(0)
    found = g.add(Positions, (chosen.size + 1,), INT64, x=g.reshape(chosen, (chosen.size,)))
    return g.trim(g.slice(found, {0: Span(1, chosen.size)}), g.slice(found, {0: Span(0, 1)}))


def sort_keys(g: GraphBuilder, x: Tensor) -> Tensor:
    """int64 in the order of `x`. NaN is above everything."""
    if x.dtype.kind == "f":
        return g.apply("sort_key", x, dtype=INT64)
    return g.apply("add", g.cast(x, INT64), -(2**63)) if x.dtype == np.uint64 else g.cast(x, INT64)


def check_elements(x: Tensor, indices: Tensor, axis: int) -> None:
    pairs = enumerate(zip(indices.shape, x.shape, strict=False))
    if indices.ndim != x.ndim or any(other != axis and a > b for other, (a, b) in pairs):
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")


def take_along(g: GraphBuilder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    check_elements(x, indices, axis)
    if x.ndim == 1:
        return g.gather(x, indices, 0)
    return g.add(GatherElements, indices.shape, x.dtype, x=x, indices=indices, axis=axis)


def best_along(g: GraphBuilder, x: Tensor, count: int, axis: int, *, largest: bool) -> list[Tensor]:
    """The largest or the smallest elements along an axis, in order, and their positions."""
    keys = sort_keys(g, x) if largest else g.apply("sub", -1, sort_keys(g, x))
    order = [*(other for other in range(x.ndim) if other != axis), axis]
    keys = g.transpose(keys, order)
    best = g.add(Best, resized(keys.shape, {x.ndim - 1: count}), INT64, x=keys)
    indices = g.transpose(best, np.argsort(order).tolist())
    return [take_along(g, x, indices, axis), indices]
