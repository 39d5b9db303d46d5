"""Where the queries of each attention operator stand among its keys, and what its cache may hold."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_support import Sketch, assert_close, peer

import cpudispatch as cd

MS = "com.microsoft."
LENGTHS = [(1, 3), (2, 3), (3, 2), (3, 3), (20, 37)]
RUBBISH = [np.nan, np.inf]


@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
@pytest.mark.parametrize("past", [0, 4])
@pytest.mark.parametrize("has_mask", [False, True])
def test_causal_multi_head_attention(queries, keys, past, has_mask):
    s = Sketch()
    q, k, v = (s.input(s.normal(2, tokens, 16)) for tokens in (queries, keys, keys))
    mask = s.input(np.int32([past + keys, 2])) if has_mask else ""
    cache = [s.input(s.normal(2, 2, past, 8)) for _ in "kv"] if past else []
    options = {"num_heads": 2, "unidirectional": 1, "outputs": 3}
    s.check(*s.node(MS + "MultiHeadAttention", q, k, v, "", mask, "", *cache, **options))


@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
@pytest.mark.parametrize("past", [0, 4])
def test_causal_attention(queries, keys, past):
    s = Sketch(opset=23)
    q, k, v = (s.input(s.normal(2, 2, tokens, 8)) for tokens in (queries, keys, keys))
    cache = [s.input(s.normal(2, 2, past, 8)) for _ in "kv"] if past else []
    proto = s.model(*s.node("Attention", q, k, v, "", *cache, is_causal=1, outputs=3))
    # ONNX Runtime departs from the specification for one query and several new keys.
    assert_close(cd.load(proto).run(None, s.feed), ReferenceEvaluator(proto).run(None, s.feed))


def spoilt(s, names, lengths, rubbish, axis):
    """The feed, with rubbish after each row's length."""
    feed = {name: array.copy() for name, array in s.feed.items()}
    for name in names:
        for row, length in zip(feed[name], lengths, strict=True):
            np.moveaxis(row, axis - 1, 0)[length:] = rubbish
    return feed


def group_query_attention(s, queries, room, lengths, **options):
    given = [s.input(s.normal(len(lengths), queries, heads * 16)) for heads in (4, 2, 2)]
    given += [s.input(s.normal(len(lengths), 2, room, 16)) for _ in "kv"]
    sizes = s.input(np.int32(lengths) - 1), np.int32(max(lengths))
    y = s.node(MS + "GroupQueryAttention", *given, *sizes, outputs=3, num_heads=4, kv_num_heads=2, **options)
    return given, s.model(*y)


@pytest.mark.parametrize("rubbish", RUBBISH)
@pytest.mark.parametrize("room", [5, 6, 9])
@pytest.mark.parametrize("options", [{}, {"local_window_size": 2}, {"softcap": 3.0}, {"causal": 0}], ids=str)
def test_the_unused_part_of_a_group_query_cache(rubbish, room, options):
    s = Sketch()
    given, proto = group_query_attention(s, 1, room, [6, 3, 1], **options)
    feed = spoilt(s, given[3:], [5, 2, 0], rubbish, axis=2)
    assert_close(cd.load(proto).run(None, feed), peer(proto).run(None, s.feed))


@pytest.mark.parametrize("rubbish", RUBBISH)
@pytest.mark.parametrize("room", [0, 9])
def test_the_padding_of_a_prompt(rubbish, room):
    s = Sketch()
    given, proto = group_query_attention(s, 6, room, [6, 3])
    y = cd.load(proto).run(None, spoilt(s, given[1:3], [6, 3], rubbish, axis=1))[0]
    assert_close([y], peer(proto).run(None, s.feed)[:1])


@pytest.mark.parametrize("rubbish", RUBBISH)
@pytest.mark.parametrize(("queries", "is_causal"), [(1, 0), (2, 1), (20, 0)])
def test_keys_after_nonpad_kv_seqlen(rubbish, queries, is_causal):
    s = Sketch(opset=24)
    q, k, v = (s.input(s.normal(2, 2, tokens, 8)) for tokens in (queries, 7, 7))
    proto = s.model(s.node("Attention", q, k, v, "", "", "", s.input([6, 3]), is_causal=is_causal))
    feed = spoilt(s, (k, v), [6, 3], rubbish, axis=2)
    assert_close(cd.load(proto).run(None, feed), peer(proto).run(None, s.feed))
