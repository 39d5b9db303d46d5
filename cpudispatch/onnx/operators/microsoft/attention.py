"""Attention, QAttention and MultiHeadAttention."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ....graph.attention import attend
from ....graph.builder import INT64, GraphBuilder, Span
from ....graph.caches import Cache
from ....graph.tensors import Tensor, literal
from ..attention import after_past, both_masks, merge_heads, split_heads
from ..registry import Call, operator, same_type, without
from ..state import past_at
from .quantized import integer_product


def pieces_of(g: GraphBuilder, x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    if sum(sizes) != x.shape[-1]:
        raise ValueError(f"cannot split shape {x.shape} into queries, keys and values of sizes {list(sizes)}")
    return [
        g.slice(x, {x.ndim - 1: Span(end - n, n)}) for n, end in zip(sizes, accumulate(sizes), strict=True)
    ]


def _padding(g: GraphBuilder, mask: Tensor, batch: int, keys: int, hidden: Tensor) -> Tensor:
    """What to add to the scores, from lengths, from ends and then starts, or from ones and zeros."""
    if mask.ndim == 1:
        if mask.size not in (batch, 2 * batch):
            raise ValueError(f"a mask of shape {mask.shape} does not fit a batch of {batch}")
        ends = g.reshape(g.cast(mask, INT64), (mask.size, 1, 1, 1))
        seen = g.apply("less", g.arange(keys), g.slice(ends, {0: Span(0, batch)}))
        if mask.size != batch:
            seen = g.apply(
                "min", seen, g.apply("less_equal", g.slice(ends, {0: Span(batch, batch)}), g.arange(keys))
            )
    elif mask.ndim in (2, 3):
        seen = g.apply("less", 0, g.reshape(mask, (mask.shape[0], *[1] * (4 - mask.ndim), *mask.shape[1:])))
    else:
        raise ValueError(f"the mask must have 1 to 3 axes, got shape {mask.shape}")
    return g.apply("where", seen, 0, hidden)


def _attended(
    g: GraphBuilder,
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past: Cache | Tensor | None,
) -> Tensor:
    """`k` and `v` begin with the `past`, and the first query stands right after that."""
    hidden = g.once(_number, call.attribute("mask_filter_value", -10000.0), q.dtype)
    mask = mask and g.once(_padding, mask, q.shape[0], k.shape[2], hidden)
    queries, keys, offset = q.shape[2], k.shape[2], past.shape[2] if past else 0
    settings: dict[str, Any] = {"scale": call.attribute("scale") or None}
    if call.flag("unidirectional"):
        if keys <= offset + queries:
            settings |= {"causal": True, "causal_offset": offset}
        else:
            mask = both_masks(g, mask, g.once(_causal_but_for_the_last, queries, keys, offset))
    return merge_heads(g, attend(g, q, k, v, both_masks(g, mask, bias), **settings))


def _causal_but_for_the_last(g: GraphBuilder, queries: int, keys: int, offset: int) -> Tensor:
    """In ONNX Runtime, which defines these operators, the last query sees all keys, however many are new."""
    own = g.reshape(g.arange(queries), (queries, 1))
    limits = g.apply("where", g.apply("equal", own, queries - 1), keys, g.apply("add", own, offset))
    return g.apply("less_equal", g.arange(keys), limits)


def _number(g: GraphBuilder, value: float, dtype: Any) -> Tensor:
    return literal(value, dtype)


def _self_attention(
    g: GraphBuilder, call: Call, packed: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    sizes = call.attribute("qkv_hidden_sizes") or [packed.shape[-1] // 3] * 3
    q, *new = (split_heads(g, piece, call.attribute("num_heads")) for piece in pieces_of(g, packed, sizes))
    old = [past and g.reshape(g.slice(past, {0: Span(i, 1)}), past.shape[1:]) for i in (0, 1)]
    k, v = (after_past(g, *pair) for pair in zip(old, new, strict=True))
    y = _attended(g, call, q, k, v, mask, bias, old[0])
    return [y, g.concat([g.reshape(x, (1, *x.shape)) for x in (k, v)], 0)] if call.wants(1) else [y]


@operator("com.microsoft.Attention", lacks=without("do_rotary", "past_present_share_buffer"))
def attention(g: GraphBuilder, call: Call) -> list[Tensor]:
    same_type(call.x, call[1])
    call.dismiss("rotary_embedding_dim", 6)  # they belong to the two attributes that it lacks
    packed = g.matmul(call.x, call[1])
    packed = g.apply("add", packed, call[2]) if call.optional(2) else packed
    return _self_attention(g, call, packed, *map(call.optional, (3, 4, 5)))


@operator(
    "com.microsoft.QAttention",
    types=("uint8", "int8"),
    lacks=without("do_rotary", "past_present_share_buffer"),
)
def quantized_attention(g: GraphBuilder, call: Call) -> list[Tensor]:
    packed = integer_product(g, call, call.x, call[1], call[3], call[4], *map(call.optional, (6, 7, 2)))
    return _self_attention(g, call, packed, call.optional(5), call.optional(8), None)


@operator("com.microsoft.MultiHeadAttention", lacks=without(inputs=(8, 9), outputs=(3,)))
def multi_head_attention(g: GraphBuilder, call: Call) -> list[Tensor]:
    given = [call[0], call[1], call[2]]
    if bias := call.optional(3):
        width = given[0].shape[-1]
        pieces = pieces_of(g, bias, (width, width, bias.size - 2 * width))
        # Keys and values that come in heads have been projected before, with their biases.
        given = [
            g.apply("add", x, piece) if x.ndim == 3 else x for x, piece in zip(given, pieces, strict=True)
        ]
    q, k, v = (split_heads(g, x, call.attribute("num_heads")) for x in given)
    k, v = after_past(g, past := past_at(call, 6), k), after_past(g, past_at(call, 7), v)
    return [_attended(g, call, q, k, v, call.optional(4), call.optional(5), past), k, v]
