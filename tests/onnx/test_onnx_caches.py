"""Where the queries of each attention operator stand among its keys, and what its cache may hold."""

import numpy as np
import pytest
from decoders import SIZE, WORDS, Loop, decoder
from onnx.reference import ReferenceEvaluator
from onnx_support import Sketch, assert_close, peer

import cpudispatch as cd
from cpudispatch.graph import session
from cpudispatch.graph.attention import Attention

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


@pytest.mark.parametrize(("queries", "lengths"), [(1, [6, 3]), (4, [7]), (40, [40, 33])])
@pytest.mark.parametrize("options", [{}, {"smooth_softmax": 1}, {"local_window_size": 3}], ids=str)
def test_head_sinks(queries, lengths, options):
    s = Sketch()
    given = [s.input(s.normal(len(lengths), queries, heads * 16)) for heads in (4, 2, 2)]
    given += [s.input(s.normal(len(lengths), 2, max(lengths), 16)) for _ in "kv"]
    given += [s.input(np.int32(lengths) - 1), np.int32(max(lengths))]
    given += [] if "smooth_softmax" in options else ["", "", "", "", s.normal(4) * 3]
    proto = s.model(
        *s.node(MS + "GroupQueryAttention", *given, outputs=3, num_heads=4, kv_num_heads=2, **options)
    )
    (y, *_), (expected, *_) = (model.run(None, s.feed) for model in (cd.load(proto), peer(proto)))
    real = min(queries, *lengths)
    assert_close([y[:, :real]], [expected[:, :real]])


@pytest.mark.parametrize("room", [4, 7])
@pytest.mark.parametrize("lengths", [[9, 1, 1, 1, 1, 12, 1], [(6, 2), 1, 1, 1, 1]], ids=["chunks", "rows"])
def test_a_cache_that_holds_only_a_window(room, lengths):
    proto, random = (
        decoder("GroupQueryAttention", 1, local_window_size=4, sliding_window_cache=1),
        Sketch().random,
    )
    ours, alone = Loop(cd.load(proto), room), [Loop(peer(proto), room) for _ in np.ravel(lengths[0])]
    for counts in lengths:
        counts = np.broadcast_to(counts, np.size(lengths[0]))
        mask = np.arange(max(counts)) < counts[:, None]
        ids = random.integers(0, WORDS, mask.shape)
        logits = ours(ids, mask)
        for row, (total, theirs) in enumerate(zip(ours.mask.sum(axis=1), alone, strict=True)):
            assert_close([logits[row, mask[row]]], [theirs([ids[row, mask[row]]])[0]])
            held = total if total <= room else 4 + (total - 4) % (room - 3)
            assert_close(
                [past[row, :, :held] for past in ours.past], [past[0, :, :held] for past in theirs.past]
            )


def test_a_bias_beside_a_windows_cache_has_all_positions():
    s = Sketch()
    given = [s.input(s.normal(2, 1, heads * 16)) for heads in (4, 2, 2)]
    given += [s.input(s.normal(2, 2, 6, 16)) for _ in "kv"]
    given += [s.input(np.int32([12, 6])), np.int32(13), "", "", "", s.input(s.normal(2, 1, 1, 13))]
    options = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 4, "sliding_window_cache": 1}
    s.check(s.node(MS + "GroupQueryAttention", *given, outputs=3, **options)[0])


def test_a_layer_that_borrows_a_cache():
    proto = decoder("GroupQueryAttention", 1, borrows=True, local_window_size=5)
    ours, theirs = Loop(cd.load(proto)), Loop(peer(proto))
    for ids in ([[3, 1, 4, 1, 5, 9, 2]], [[6]], [[5, 3, 5]]):
        assert_close([ours(ids)], [theirs(ids)])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_cache_that_is_bound_as_past_and_present_gets_one_place_written(dtype):
    model = cd.load(decoder("GroupQueryAttention", 1, dtype))
    loop, binding = Loop(model), model.io_binding()
    caches = {part: np.full((1, 2, 9, SIZE), np.nan, dtype) for part in ("key", "value")}
    loop([[3, 1, 4]])
    for (part, cache), past in zip(caches.items(), loop.past, strict=True):
        cache[:, :, :3] = past
        binding.bind_cpu_input(f"past_key_values.0.{part}", cache)
        binding.bind_ortvalue_output(f"present.0.{part}", cache)
    binding.bind_cpu_input("input_ids", np.array([[5]]))
    binding.bind_cpu_input("attention_mask", np.ones((1, 4), np.int64))
    binding.bind_output("logits")
    model.run_with_iobinding(binding)
    assert np.array_equal(binding.copy_outputs_to_cpu()[-1], loop([[5]]))
    for cache, present in zip(caches.values(), loop.past, strict=True):
        assert np.array_equal(cache[:, :, :4], present) and np.isnan(cache[:, :, 4:]).all()


@pytest.mark.parametrize("form", ["GroupQueryAttention", "Attention"])
def test_a_window_makes_no_mask(form, monkeypatch):
    graphs, optimise, s = [], session.optimise, Sketch(opset=25)
    monkeypatch.setattr(
        session, "optimise", lambda graph, *rest: (optimise(graph, *rest), graphs.append(graph))
    )
    if form == "Attention":
        given = (s.input(s.normal(1, 2, 300, 8)) for _ in "qkv")
        proto = s.model(s.node(form, *given, is_causal=1, left_window_size=70))
    else:
        proto = group_query_attention(s, 300, 0, [300], local_window_size=71)[1]
    expected = (ReferenceEvaluator(proto) if form == "Attention" else peer(proto)).run(None, s.feed)
    assert_close(cd.load(proto).run(None, s.feed), expected)
    assert [(op.mask, op.window) for op in graphs[0].ops(Attention)] == [(None, 71)]
