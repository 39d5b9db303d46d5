"""GroupQueryAttention. Each row of the batch has a length of its own, and its cache may have spare room."""

from __future__ import annotations

from typing import Any

from ....base.symbols import larger
from ....graph.attention import attend
from ....graph.builder import INT64, GraphBuilder, Span
from ....graph.caches import Append, Cache
from ....graph.tensors import Tensor, literal, resized
from ..attention import merge_heads, rotated, rows_at, split_heads
from ..registry import Call, check_shape, operator, same_type, without
from ..state import past_at
from .attention import pieces_of


@operator(
    "com.microsoft.GroupQueryAttention",
    settings=(6,),
    lacks=without("kv_cache_bit_width", inputs=range(12, 17), outputs=(3,)),
)
def group_query_attention(g: GraphBuilder, call: Call) -> list[Tensor]:
    q, *new = _heads(g, call)
    (batch, _, queries, _), (total,) = q.shape, call.required_sizes(6, "total_sequence_length")
    if call[5].size != batch or total < queries:
        raise ValueError(
            f"seqlens_k {call[5].shape} and a total of {total} do not fit queries {call.x.shape}"
        )
    # A first prompt is padded on the right. Any other queries are the last of their row's tokens.
    is_prompt = bool(total == queries)
    lengths = g.once(_lengths, call[5])
    starts = g.once(_starts, lengths, queries, is_prompt)
    # These describe an output, a quantized cache and norms, all of which it lacks.
    call.dismiss("qk_output", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    for name in ("k_quant_type", "v_quant_type"):
        call.choice(name, "NONE")

    borrows = new[0].shape[2] == 0  # the cache of another layer, which has the new tokens already
    if not call.flag("do_rotary"):
        call.dismiss("rotary_interleaved", 7, 8, 9)
    else:
        positions = call.optional(9) or g.once(_positions, starts, queries)
        cos, sin = (g.once(rows_at, call[at], positions) for at in (7, 8))
        q = rotated(g, q, cos, sin, is_interleaved := call.flag("rotary_interleaved"))
        new[0] = new[0] if borrows else rotated(g, new[0], cos, sin, is_interleaved)

    settings, bias = _settings(g, call, q), call.optional(10)
    pasts = [past_at(call, at) for at in (3, 4)]
    if call.flag("sliding_window_cache"):
        presents, (k, v), first = _in_window(g, call, new, lengths, starts, settings.get("window"))
        lengths = g.apply("sub", lengths, first)
        bias = bias and _columns(g, bias, g.once(_positions, first, k.shape[2]))
    else:
        presents = (
            [call[3], call[4]]
            if borrows
            else [_present(g, past, x, starts, total) for past, x in zip(pasts, new, strict=True)]
        )
        k, v = (_first_tokens(g, x, total) for x in presents)
        bias = bias and g.slice(bias, {3: Span(0, k.shape[2])})
    if settings.get("causal") and not is_prompt:
        settings["causal_offset"] = k.shape[2] - queries
    y = attend(
        g, q, k, v, bias, lengths=lengths, key_lengths="padded" if is_prompt else "shifted", **settings
    )
    return [merge_heads(g, y), *presents]


def _heads(g: GraphBuilder, call: Call) -> list[Tensor]:
    heads, key_heads = call.attribute("num_heads"), call.attribute("kv_num_heads")
    counts, given = (heads, key_heads, key_heads), [call.x]
    if call.optional(1):
        given += [call[1], call[2]]
    else:
        given = pieces_of(g, call.x, [count * (call.x.shape[-1] // sum(counts)) for count in counts])
    q, k, v = (split_heads(g, x, count) for x, count in zip(given, counts, strict=True))
    same_type(q, k, v)
    if k.shape != v.shape or k.shape[0] != q.shape[0] or k.shape[2] not in (q.shape[2], 0):
        raise ValueError(f"keys {k.shape} and values {v.shape} do not fit queries {q.shape}")
    return [q, k, v]


def _settings(g: GraphBuilder, call: Call, q: Tensor) -> dict[str, Any]:
    window, is_causal = call.attribute("local_window_size", -1), call.flag("causal", 1)
    if window != -1 and (window < 1 or not is_causal):
        raise ValueError(f"local_window_size must be -1, or positive in causal attention, got {window}")
    settings = {name: call.attribute(name) or None for name in ("scale", "softcap")}
    is_smooth = call.attribute("smooth_softmax", 0) == 1  # a sink of 0
    sinks = call.optional(11) or (g.zeros(q.shape[1:2], q.dtype) if is_smooth else None)
    return settings | {"causal": is_causal, "window": window if window > 0 else None, "sinks": sinks}


def _lengths(g: GraphBuilder, last: Tensor) -> Tensor:
    return g.apply("add", g.reshape(g.cast(last, INT64), (last.size,)), 1)


def _starts(g: GraphBuilder, lengths: Tensor, queries: int, is_prompt: bool) -> Tensor:
    return g.zeros(lengths.shape, INT64) if is_prompt else g.apply("sub", lengths, queries)


def _positions(g: GraphBuilder, starts: Tensor, count: int) -> Tensor:
    return g.apply("add", g.reshape(starts, (starts.size, 1)), g.arange(count))


def _present(g: GraphBuilder, past: Cache | Tensor | None, new: Tensor, starts: Tensor, total: int) -> Tensor:
    """The cache with the new tokens in it. It grows to `total` unless it has that much room already."""
    if isinstance(past, Cache):
        return past.append(g, new, starts)
    if past is None or past.shape[2] == 0:
        return g.pad(new, [(0, 0), (0, 0), (0, total - new.shape[2]), (0, 0)], literal(0, new.dtype))
    check_shape("the cache", past, *resized(new.shape, {2: past.shape[2]}))
    same_type(past, new)
    past, shape = g.unwidened(past), resized(new.shape, {2: larger(past.shape[2], total)})
    rows = g.cast(new, past.dtype)
    return g.cast(g.add(Append, shape, past.dtype, x=past, rows=rows, axis=2, starts=starts), new.dtype)


def _first_tokens(g: GraphBuilder, cache: Tensor, total: int) -> Tensor:
    """Half precision is read as it lies."""
    cache = g.unwidened(cache)
    return cache if cache.shape[2] == total or cache.shape[2] < total else g.slice(cache, {2: Span(0, total)})


def _evicted(g: GraphBuilder, lengths: Tensor, room: int, window: int) -> Tensor:
    """How many of so many tokens have left a window's cache. When it is full, all but a window go at once."""
    step = room - window + 1
    return g.apply("mul", g.apply("div", g.apply("max", g.apply("sub", lengths, window), 0), step), step)


def _in_window(
    g: GraphBuilder, call: Call, new: list[Tensor], lengths: Tensor, starts: Tensor, window: int | None
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """For a cache of only the last tokens: the presents, what is attended to, and its first position."""
    pasts = [call[3], call[4]]
    room, count = pasts[0].shape[2], new[0].shape[2]
    if window is None or room < window:
        raise ValueError(f"a sliding_window_cache of {room} tokens needs a local_window_size of at most that")
    after = g.once(_evicted, lengths, room, window)
    if not count:
        return pasts, pasts, after
    before = g.once(_evicted, starts, room, window)
    places = g.once(_difference, starts, before)
    joined = [_present(g, past, x, places, room + count) for past, x in zip(pasts, new, strict=True)]
    kept = g.once(_kept_rows, g.once(_difference, after, before), joined[0].shape[1], room, room + count)
    rows = [g.reshape(x, (x.shape[0] * x.shape[1] * x.shape[2], x.shape[3])) for x in joined]
    return [g.gather(x, kept, 0) for x in rows], joined, before


def _difference(g: GraphBuilder, a: Tensor, b: Tensor) -> Tensor:
    return g.apply("sub", a, b)


def _kept_rows(g: GraphBuilder, dropped: Tensor, heads: int, room: int, held: int) -> Tensor:
    """As (batch, heads, room), among all rows of a cache of `held` tokens. Unused ones repeat the last."""
    batch = dropped.size
    own = g.reshape(g.apply("min", _positions(g, dropped, room), held - 1), (batch, 1, room))
    return g.apply("add", g.reshape(g.arange(batch * heads, 0, held), (batch, heads, 1)), own)


def _columns(g: GraphBuilder, bias: Tensor, positions: Tensor) -> Tensor:
    """The bias of the keys at these positions, which are (batch, keys). Those past its end are never read."""
    (batch, keys), (rows, heads, queries, total) = positions.shape, bias.shape
    own = g.reshape(g.apply("min", positions, total - 1), (batch, 1, 1, keys))
    firsts = g.reshape(g.arange(rows * heads * queries, 0, total), (rows, heads, queries, 1))
    return g.gather(g.reshape(bias, (bias.size,)), g.apply("add", firsts, own), 0)
