"""Key-value caches that are appended to where they lie.

A *bank* is an input of bytes that holds several caches of one shape, each with room to grow. Its axes are the
cache's number, the cache's own, and the bytes of an element. In an 8-bit cache a float32 scale follows each
row of the last axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .builder import GraphBuilder
from .errors import CacheFullError
from .ops import Op, Unary
from .tensors import Shape, Tensor, resized

_INT8, _FLOAT32 = np.dtype(np.int8), np.dtype(np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class Banked(Unary):
    """The first tokens of cache `number` in the bank `x`, from `offset` bytes into each row."""

    number: int
    offset: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Append(Op):
    """`x` with the `rows` along `axis`: at its end, or from `starts` on, which has a place for each batch.

    With `is_in_bank` it writes into `x`, which is `Banked`. Otherwise the result may be longer than `x`, and
    is zero after the rows. If a call has it in the very memory of `x`, only the rows are written.
    """

    x: Tensor
    rows: Tensor
    axis: int
    starts: Tensor | None = None
    is_in_bank: bool = False

    @property
    def has_effect(self) -> bool:
        return self.is_in_bank

    @property
    def inputs(self) -> Sequence[Tensor]:
        return [item for item in (self.x, self.rows, self.starts) if item is not None]


def is_in_bank(op: Op) -> bool:
    """Whether its result takes no memory of the plan's."""
    return isinstance(op, Banked) or (isinstance(op, Append) and op.is_in_bank)


class Cache(NamedTuple):
    """One of a bank's caches, which holds `length` tokens along `axis` as `stored`."""

    bank: Tensor
    number: int
    axis: int
    length: int
    stored: np.dtype
    is_quantized: bool

    @property
    def shape(self) -> Shape:
        *outer, size = self.bank.shape[1:-1]
        shape = (*outer, size - _FLOAT32.itemsize if self.is_quantized else size)
        return resized(shape, {self.axis: self.length})

    def read(self, g: GraphBuilder, dtype: np.dtype) -> Tensor:
        return _decoded(g, self._parts(g), dtype)

    def append(self, g: GraphBuilder, rows: Tensor, starts: Tensor | None = None) -> Tensor:
        """All tokens, in the type of the new ones."""
        axis = self.axis
        if rows.ndim != len(self.shape) or resized(rows.shape, {axis: 0}) != resized(self.shape, {axis: 0}):
            raise ValueError(f"cannot append shape {rows.shape} to a cache of shape {self.shape}")
        total = self.length + rows.shape[axis]
        if g.once(_totals).setdefault(self.bank, total) != total:
            raise ValueError("its cache grows by other amounts than one that is declared with the same shape")
        if total > self.bank.shape[1 + axis]:
            raise CacheFullError(int(total))
        new = _quantized(g, rows) if self.is_quantized else [g.cast(rows, self.stored)]
        parts = [
            g.add(Append, x.shape, x.dtype, x=x, rows=part, axis=axis, starts=starts, is_in_bank=True)
            for x, part in zip(self._replace(length=total)._parts(g), new, strict=True)
        ]
        return _decoded(g, parts, rows.dtype)

    def _parts(self, g: GraphBuilder) -> list[Tensor]:
        """The elements, and the scales if there are any."""
        shape, place = self.shape, {"x": self.bank, "number": self.number}
        parts = [g.add(Banked, shape, self.stored, **place)]
        if self.is_quantized:
            parts.append(g.add(Banked, (*shape[:-1], 1), _FLOAT32, offset=shape[-1], **place))
        return parts


def _totals(g: GraphBuilder) -> dict[Tensor, int]:
    """The length of each bank after the call."""
    return {}


def _quantized(g: GraphBuilder, rows: Tensor) -> list[Tensor]:
    """A row with a NaN or an infinity gets such a scale, so that it is not passed over in silence."""
    scales = g.apply("div", g.reduce(g.apply("abs", rows), "max", [rows.ndim - 1]), 127)
    steps = g.apply("div", rows, g.apply("max", scales, float(np.finfo(_FLOAT32).smallest_normal)))
    return [g.cast(g.apply("round", steps), _INT8), scales]


def _decoded(g: GraphBuilder, parts: Sequence[Tensor], dtype: np.dtype) -> Tensor:
    elements, *scales = parts
    if elements.dtype == dtype:
        return elements
    wide = g.cast(elements, _FLOAT32)
    return g.cast(g.apply("mul", wide, *scales) if scales else wide, dtype)
