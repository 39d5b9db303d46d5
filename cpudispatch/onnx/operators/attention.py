"""ONNX's Attention and RotaryEmbedding, and the handling of heads that ONNX Runtime's operators share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...graph.attention import attend
from ...graph.builder import BOOL, INT64, GraphBuilder, Span
from ...graph.caches import Cache
from ...graph.tensors import Tensor, constant, literal
from .registry import Call, Declined, operator, same_type
from .state import past_at

_HEADS_FIRST = (0, 2, 1, 3)


def split_heads(g: GraphBuilder, x: Tensor, heads: int | None) -> Tensor:
    """From (batch, tokens, heads * size) to (batch, heads, tokens, size), unless it is that already."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or heads < 0 or x.shape[2] % heads:
        raise ValueError(f"cannot split shape {x.shape} into {heads} heads")
    return g.transpose(g.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _HEADS_FIRST)


def merge_heads(g: GraphBuilder, x: Tensor) -> Tensor:
    batch, heads, tokens, size = x.shape
    return g.reshape(g.transpose(x, _HEADS_FIRST), (batch, tokens, heads * size))


def after_past(g: GraphBuilder, past: Cache | Tensor | None, new: Tensor) -> Tensor:
    if isinstance(past, Cache):
        return past.append(g, new)
    return g.concat([past, new], 2) if past else new


def both_masks(g: GraphBuilder, mask: Tensor | None, other: Tensor | None) -> Tensor | None:
    """Each is boolean, additive or absent."""
    if mask is None or other is None:
        return mask or other
    if (mask.dtype == BOOL) == (other.dtype == BOOL):
        return g.apply("min" if mask.dtype == BOOL else "add", mask, other)
    seen, added = (mask, other) if mask.dtype == BOOL else (other, mask)
    return g.apply("where", seen, added, -math.inf)


@operator("Attention")
def attention(g: GraphBuilder, call: Call) -> list[Tensor]:
    mask, past, valid = call.optional(3), past_at(call, 4), call.optional(6)
    left, right = call.attribute("left_window_size", -1), call.attribute("right_window_size", -1)
    if call.wants(3) or call[2].dtype != call.x.dtype or (past and valid) or min(left, right) < -1:
        raise Declined
    if mask and mask.dtype not in (BOOL, call.x.dtype):
        raise Declined
    # One is about an output that is not asked for, and no softmax is computed in less than float32.
    call.dismiss("qk_matmul_output_mode", "softmax_precision")
    q = split_heads(g, call.x, call.attribute("q_num_heads"))
    k, v = (
        after_past(g, past_at(call, 3 + i), split_heads(g, call[i], call.attribute("kv_num_heads")))
        for i in (1, 2)
    )
    queries, keys, is_causal = q.shape[2], k.shape[2], call.flag("is_causal")
    if mask and mask.ndim and mask.shape[-1] < keys:
        padding = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        mask = g.pad(mask, padding, literal(False if mask.dtype == BOOL else -math.inf, mask.dtype))

    offset = past.shape[2] if past else 0
    right = 0 if is_causal else right
    settings: dict[str, Any] = {}
    if max(left, right) >= 0:
        reach = right if right >= 0 else keys + queries
        window = left + reach + 1 if left >= 0 else None
        settings = {
            "causal": True,
            "causal_offset": (keys - queries if valid else offset) + reach,
            "window": window,
        }
    if valid:
        settings |= {"lengths": g.reshape(g.cast(valid, INT64), (valid.size,)), "key_lengths": "shifted"}
    softcap = call.attribute("softcap", 0)
    y = attend(
        g, q, k, v, mask, scale=call.attribute("scale"), softcap=softcap if softcap > 0 else None, **settings
    )
    return [y if call.x.ndim == 4 else merge_heads(g, y), k, v]


def rotated(g: GraphBuilder, x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Tensor:
    """Turn pairs among the first features of each head. The tables are (batch, tokens, pairs)."""
    same_type(x, cos, sin)
    (*outer, size), pairs = x.shape, cos.shape[-1]
    if cos.ndim != 3 or cos.shape != sin.shape or 2 * pairs > size:
        raise ValueError(f"cosines {cos.shape} and sines {sin.shape} do not fit heads of shape {x.shape}")
    two, one, axis = ((pairs, 2), (pairs, 1), 4) if is_interleaved else ((2, pairs), (1, pairs), 3)
    cos, sin = (g.reshape(table, (table.shape[0], 1, table.shape[1], *one)) for table in (cos, sin))
    signs = constant(np.array([-1, 1], x.dtype).reshape(2, *[1] * (4 - axis)))
    own = g.reshape(g.slice(x, {3: Span(0, 2 * pairs)}), (*outer, *two))
    partners = g.apply("mul", g.slice(own, {axis: Span(1, 2, -1)}), signs)
    turned = g.apply("add", g.apply("mul", own, cos), g.apply("mul", partners, sin))
    turned = g.reshape(turned, (*outer, 2 * pairs))
    return (
        turned
        if 2 * pairs == size
        else g.concat([turned, g.slice(x, {3: Span(2 * pairs, size - 2 * pairs)})], 3)
    )


def rows_at(g: GraphBuilder, table: Tensor, positions: Tensor) -> Tensor:
    return g.gather(table, positions, 0)


@operator("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
def rotary_embedding(g: GraphBuilder, call: Call) -> Tensor:
    x, is_theirs = call.x, bool(call.node.domain)
    cos, sin, positions = (call[2], call[3], call[1]) if is_theirs else (call[1], call[2], call.optional(3))
    heads = call.attribute("num_heads") or (is_theirs and int(x.shape[-1]) // max(2 * int(cos.shape[-1]), 1))
    x = split_heads(g, x, heads)
    if is_theirs:
        call.dismiss("scale", "is_packed_batching")  # ONNX Runtime's results do not depend on them
    if positions and is_theirs and positions.ndim < 2:  # the first token's
        positions = g.apply("add", g.reshape(g.cast(positions, INT64), (1, 1)), g.arange(x.shape[2]))
    if positions:
        cos, sin = (g.once(rows_at, table, positions) for table in (cos, sin))
    pairs = {2: Span(0, (call.attribute("rotary_embedding_dim") or x.shape[3]) // 2)}
    if cos.ndim != 3:
        raise ValueError(f"the cosines for each token have shape {cos.shape}, and must have three axes")
    y = rotated(g, x, g.slice(cos, pairs), g.slice(sin, pairs), call.flag("interleaved"))
    return y if call.x.ndim == 4 else merge_heads(g, y)
