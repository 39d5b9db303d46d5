"""Attention as an operation of a graph, and how a front end adds it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from ..problem import AttentionNode
from .builder import GraphBuilder, require_early
from .ops import Op
from .tensors import Tensor, is_one


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Op):
    """The operands and the settings mean what they do in an `AttentionNode`."""

    q: Tensor
    k: Tensor
    v: Tensor
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    lengths: Tensor | None = None
    sinks: Tensor | None = None
    mask: Tensor | None = None
    causal: bool = False
    causal_offset: int = 0
    window: int | None = None
    key_lengths: str | None = None
    scale: float | None = None
    softcap: float | None = None
    hidden_score: float = -math.inf
    zero_hidden_rows: bool = True

    @property
    def inputs(self) -> Sequence[Tensor]:
        given = (self.q, self.k, self.v, self.k_scales, self.v_scales, self.lengths, self.sinks, self.mask)
        return [item for item in given if item is not None]


def attention_problem(op: Attention, **options: Any) -> AttentionNode:
    # Kernels are generated for the size of a head, and the heads must divide each other in every example.
    q, k, v = (
        [n if axis in (x.ndim - 2, *range(x.ndim - 3)) else int(n) for axis, n in enumerate(x.shape)]
        for x in (op.q, op.k, op.v)
    )
    for other in (k, v):
        other[:-3] = _in_terms_of(q[:-3], other[:-3])
    v[-2:-1] = _in_terms_of(k[-2:-1], v[-2:-1])
    if op.mask is not None:
        options |= {
            "mask_shape": _in_terms_of([*q[:-1], *k[-2:-1]], op.mask.shape),
            "mask_dtype": op.mask.dtype,
        }
    return AttentionNode(
        tuple(q),
        tuple(k),
        tuple(v),
        causal=op.causal,
        causal_offset=op.causal_offset,
        window=op.window,
        key_lengths=op.key_lengths,
        sinks=op.sinks is not None,
        scale=op.scale,
        softcap=op.softcap,
        hidden_score=op.hidden_score,
        zero_hidden_rows=op.zero_hidden_rows,
        dtype=op.q.dtype,
        kv_dtype=op.k.dtype,
        **options,
    )


def _in_terms_of(leading: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """`shape`, with the formulas of `leading` where they are equal. Then their examples are equal too."""
    pairs = zip_longest(shape[::-1], leading[::-1][: len(shape)], fillvalue=1)
    return tuple(
        other if not (is_one(own) or is_one(other)) and own == other else own for own, other in pairs
    )[::-1]


def attend(
    g: GraphBuilder, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **settings: Any
) -> Tensor:
    """Add attention, with the shapes `(..., heads, tokens, size)`. Those that do not fit raise ValueError."""
    require_early(q.shape, k.shape, v.shape, mask.shape if mask else ())
    if k.dtype != v.dtype:
        raise ValueError(f"keys and values must have one type, got {k.dtype} and {v.dtype}")
    fields = {"q": q, "k": k, "v": v, "mask": mask, **settings}
    node = attention_problem(Attention(origins=(), y=q, **fields))
    for name in ("lengths", "sinks"):
        if (x := settings.get(name)) and (x.shape, x.dtype) != (spec := node.operands[name])[:2]:
            raise ValueError(
                f"the {name} must be {spec.dtype} of shape {spec.shape}, got {x.dtype} {x.shape}"
            )
    return g.add(Attention, node.output_shape, node.output_dtype, **fields)
