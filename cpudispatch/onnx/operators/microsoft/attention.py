"""Attention, QAttention, MultiHeadAttention and GroupQueryAttention."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ....graph.attention import attend
from ....graph.builder import INT64, GraphBuilder, Span
from ....graph.tensors import Tensor, literal
from ..attention import (
    after_past,
    band,
    both_masks,
    cleared,
    merge_heads,
    query_positions,
    rotated,
    rows_at,
    split_heads,
)
from ..indexing import scatter
from ..registry import Call, check_shape, operator, same_type, without
from .quantized import integer_product


def _pieces(g: GraphBuilder, x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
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
    past: Tensor | None,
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
    q, *new = (split_heads(g, piece, call.attribute("num_heads")) for piece in _pieces(g, packed, sizes))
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
        pieces = _pieces(g, bias, (width, width, bias.size - 2 * width))
        # Keys and values that come in heads have been projected before, with their biases.
        given = [
            g.apply("add", x, piece) if x.ndim == 3 else x for x, piece in zip(given, pieces, strict=True)
        ]
    q, k, v = (split_heads(g, x, call.attribute("num_heads")) for x in given)
    k, v = after_past(g, call.optional(6), k), after_past(g, call.optional(7), v)
    return [_attended(g, call, q, k, v, *map(call.optional, (4, 5, 6))), k, v]


def _positions(g: GraphBuilder, last: Tensor, queries: int, is_prompt: bool) -> Tensor:
    """Of the new tokens, as (batch, 1, queries, 1). A first prompt is padded on the right."""
    first = g.apply("sub", g.cast(last, INT64), queries - 1)
    return query_positions(g, g.apply("mul", first, 0) if is_prompt else first, queries)


def _places(g: GraphBuilder, positions: Tensor, heads: int, room: int) -> Tensor:
    """Of the new tokens among all rows of a cache. One that does not fit its head is out of range."""
    batch, _, queries, _ = positions.shape
    own, starts = (
        g.reshape(positions, (batch, 1, queries)),
        g.reshape(g.arange(batch * heads), (batch, heads, 1)),
    )
    fits = g.apply("equal", g.apply("clip", own, 0, room - 1), own)
    return g.apply("where", fits, g.apply("add", g.apply("mul", starts, room), own), batch * heads * room)


def _cached(g: GraphBuilder, past: Tensor | None, new: Tensor, positions: Tensor, total: int) -> Tensor:
    """The cache with the new tokens in it. It grows to `total` unless it has that much room already."""
    batch, heads, queries, size = new.shape
    if past is None or past.shape[2] == 0:
        return g.pad(new, [(0, 0), (0, 0), (0, total - queries), (0, 0)], literal(0, new.dtype))
    check_shape("the cache", past, batch, heads, past.shape[2], size)
    cache = cleared(g, past, g.once(_is_past, positions, past.shape[2]))
    if past.shape[2] < total:
        cache = g.pad(cache, [(0, 0), (0, 0), (0, total - past.shape[2]), (0, 0)], literal(0, past.dtype))
    rows, places = batch * heads * cache.shape[2], g.once(_places, positions, heads, cache.shape[2])
    return g.reshape(scatter(g, g.reshape(cache, (rows, size)), places, new), cache.shape)


def _is_past(g: GraphBuilder, positions: Tensor, room: int) -> Tensor:
    return g.apply("less", g.arange(room), g.slice(positions, {2: Span(0, 1)}))


def _is_within(g: GraphBuilder, last: Tensor, total: int) -> Tensor:
    return g.apply("less_equal", g.arange(total), g.reshape(g.cast(last, INT64), (last.size, 1, 1, 1)))


def _by_token(g: GraphBuilder, positions: Tensor) -> Tensor:
    return g.reshape(positions, positions.shape[::2])


@operator(
    "com.microsoft.GroupQueryAttention",
    settings=(6,),
    lacks=without(
        "smooth_softmax", "sliding_window_cache", "kv_cache_bit_width", inputs=range(11, 17), outputs=(3,)
    ),
)
def group_query_attention(g: GraphBuilder, call: Call) -> list[Tensor]:
    heads, key_heads = call.attribute("num_heads"), call.attribute("kv_num_heads")
    counts, given = (heads, key_heads, key_heads), [call.x]
    if call.optional(1):
        given += [call[1], call[2]]
    else:
        given = _pieces(g, call.x, [count * (call.x.shape[-1] // sum(counts)) for count in counts])
    q, k, v = (split_heads(g, x, count) for x, count in zip(given, counts, strict=True))
    (batch, _, queries, _), (total,) = q.shape, call.required_sizes(6, "total_sequence_length")
    if call[5].size != batch or total < queries:
        raise ValueError(
            f"seqlens_k {call[5].shape} and a total of {total} do not fit queries {call.x.shape}"
        )
    is_prompt = bool(total == queries)
    positions = g.once(_positions, call[5], queries, is_prompt)
    # These describe an output, a quantized cache and norms, all of which it lacks.
    call.dismiss("qk_output", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    for name in ("k_quant_type", "v_quant_type"):
        call.choice(name, "NONE")

    if not call.flag("do_rotary"):
        call.dismiss("rotary_interleaved", 7, 8, 9)
    else:
        tokens = call.optional(9) or g.once(_by_token, positions)
        cos, sin = (g.once(rows_at, call[at], tokens) for at in (7, 8))
        q, k = (rotated(g, x, cos, sin, call.flag("rotary_interleaved")) for x in (q, k))
    k, v = (_cached(g, call.optional(at), new, positions, total) for at, new in ((3, k), (4, v)))

    window, is_causal = call.attribute("local_window_size", -1), call.flag("causal", 1)
    if window != -1 and (window < 1 or not is_causal):
        raise ValueError(f"local_window_size must be -1, or positive in causal attention, got {window}")
    mask = None
    if is_prompt or not is_causal:
        mask = g.once(_is_within, call[5], total)
    if is_causal and (window > 0 or not is_prompt):
        mask = g.once(both_masks, mask, g.once(band, positions, total, window - 1 if window > 0 else -1, 0))
    if bias := call.optional(10):
        mask = both_masks(g, mask, g.slice(bias, {3: Span(0, total)}))
    settings: dict[str, Any] = {"causal": True, "causal_offset": total - queries} if is_causal else {}
    settings |= {name: call.attribute(name) or None for name in ("scale", "softcap")}
    keys, values = (g.slice(x, {2: Span(0, total)}) for x in (k, v))
    if is_prompt:  # its padding is among the new tokens
        keys, values = (cleared(g, x, g.once(_is_within, call[5], total)) for x in (keys, values))
    y = attend(g, q, keys, values, mask, **settings)
    return [merge_heads(g, y), k, v]
