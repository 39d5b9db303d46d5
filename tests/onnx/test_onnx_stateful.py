"""`model.stateful()` against the loop that carries the same tensors by hand, in ONNX Runtime."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from decoders import (
    FORMS,
    HEADS,
    KEY_HEADS,
    SIZE,
    WIDTH,
    WORDS,
    Loop,
    declared,
    decoder,
    finished,
    merged_decoder,
)
from onnx_support import Sketch, assert_close, onnxruntime, parse, peer

import cpudispatch as cd
from cpudispatch.graph import session
from cpudispatch.graph.attention import Attention
from cpudispatch.graph.ops import Concat, MatMul, Op
from cpudispatch.onnx.state import banks

GQA = "GroupQueryAttention"
IDS = np.random.default_rng(0).integers(0, WORDS, (3, 60))
TURNS = [slice(0, 7), slice(7, 8), slice(8, 9), slice(9, 14), slice(14, 15)]


@cache
def loaded(form, **options):
    proto = decoder(form, **options)
    return cd.load(proto), peer(proto)


def step(chat, ids, last=False, **others):
    return chat.run(None, {"input_ids": ids, **others}, last=last)[0]


@pytest.fixture
def graphs(monkeypatch):
    """Those that are traced from here on."""
    found, optimise = [], session.optimise
    monkeypatch.setattr(
        session, "optimise", lambda graph, *rest: (optimise(graph, *rest), found.append(graph))
    )
    return found


@pytest.mark.parametrize(
    ("form", "options"),
    [*((form, {}) for form in FORMS), (GQA, {"is_staged": True}), (GQA, {"borrows": True})],
    ids=str,
)
def test_results_are_those_of_the_stateless_loop(form, options):
    model, theirs = loaded(form, **options)
    chat, loop = model.stateful(), Loop(theirs)
    for turn in TURNS:
        assert_close([step(chat, IDS[:1, turn])], [loop(IDS[:1, turn])])
    assert chat.tokens == 15
    assert chat.nbytes == sum(past.nbytes for past in loop.past)


@pytest.mark.parametrize("form", ["decomposed", GQA])
def test_a_model_in_half_precision(form):
    model = cd.load(decoder(form, dtype=np.float16))
    chat, loop = model.stateful(), Loop(model)
    for turn in TURNS[:3]:
        assert_close([step(chat, IDS[:1, turn])], [loop(IDS[:1, turn])], 3e-3)


@pytest.mark.parametrize("form", ["decomposed", GQA])
@pytest.mark.parametrize(
    ("dtype", "size", "error"),
    [("float32", 4 * SIZE, 2e-5), ("float16", 2 * SIZE, 2e-3), ("int8", SIZE + 4, 3e-2)],
)
def test_attention_reads_the_cache_where_it_is_appended_to(form, dtype, size, error, graphs):
    chat, loop = cd.load(decoder(form)).stateful(cache_dtype=dtype), Loop(loaded(form)[1])
    assert_close([step(chat, IDS[:1, :20], last=True)], [loop(IDS[:1, :20])[:, -1:]], error)
    for at in range(20, 60):
        assert_close([step(chat, IDS[:1, at : at + 1])], [loop(IDS[:1, at : at + 1])], error)
    assert chat.nbytes == 2 * 2 * KEY_HEADS * 60 * size
    prompt, later = graphs
    assert {op.k.dtype.name for graph in graphs for op in graph.ops(Attention)} == {dtype}
    assert not list(later.ops(Concat))
    assert [op.x.shape[1] for op in prompt.ops(MatMul) if op.y.shape[-1] == WORDS] == [1]
    # Nothing computes a float32 copy of a cache.
    assert not [
        op
        for op in later.ops(Op)
        if op.y.dtype != dtype
        and op.y.ndim == 4
        and op.y.shape[1::2] == (KEY_HEADS, SIZE)
        and type(op.y.shape[2]) is not int
    ]


def test_a_windows_cache_needs_no_room_chosen():
    model, theirs = loaded(GQA, local_window_size=4, sliding_window_cache=1)
    chat, loop = model.stateful(), Loop(theirs, room=6)
    for turn in TURNS:
        assert_close([step(chat, IDS[:1, turn])], [loop(IDS[:1, turn])])


@pytest.mark.parametrize("form", ["decomposed", GQA])
@pytest.mark.parametrize("side", [1, -1], ids=["right", "left"])
@pytest.mark.parametrize("last", [False, True])
def test_rows_of_unequal_lengths_are_as_if_alone(form, side, last):
    model, theirs = loaded(form)
    chat, loops = model.stateful(), [Loop(theirs) for _ in IDS]
    for turn, lengths in zip(TURNS, [(7, 3, 1), None, (1, 0, 1), (2, 5, 4), None], strict=True):
        ids = IDS[:, turn]
        mask = (np.arange(ids.shape[1]) < np.reshape(lengths or (1, 1, 1), (3, 1)))[:, ::side]
        logits = step(chat, ids, last, **({"attention_mask": mask.astype(np.int64)} if lengths else {}))
        for row in np.flatnonzero(mask.any(axis=1)):
            expected = loops[row]([ids[row, mask[row]]])[0]
            assert_close(
                [logits[row] if last else logits[row, mask[row]]], [expected[-1:] if last else expected]
            )


def test_a_whole_mask_and_positions_may_be_given():
    model, theirs = loaded("decomposed")
    chat, loop = model.stateful(), Loop(theirs)
    for turn in TURNS[:3]:
        ids = IDS[:, turn]
        expected = loop(ids, np.arange(60)[turn] >= np.array([[0], [2], [6]]))
        mask = loop.mask.astype(np.int64)
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, turn]
        assert_close([step(chat, ids, attention_mask=mask, position_ids=positions)[:, -1]], [expected[:, -1]])


def test_a_merged_decoder_keeps_the_keys_of_its_encoder():
    proto = merged_decoder()
    chat, theirs = cd.load(proto).stateful(), peer(proto)
    names = [item.name for item in theirs.get_inputs() if item.name.startswith("past")]
    for frames in (11, 5):
        given = {"encoder_hidden_states": Sketch().normal(2, frames, WIDTH)}
        past = [np.zeros((2, HEADS, 0, SIZE), np.float32)] * 4
        for turn in TURNS[:3]:
            feed = {"input_ids": IDS[:2, turn], "use_cache_branch": np.array([turn.start > 0])}
            expected, *present = theirs.run(None, feed | given | dict(zip(names, past, strict=True)))
            past = present[:2] + (past if turn.start else present)[2:]
            assert_close([step(chat, IDS[:2, turn], last=True, **given)], [expected[:, -1:]])
        chat.truncate(8)
        assert_close([step(chat, IDS[:2, 8:9], **given)], [expected])
        chat.reset()


@pytest.mark.parametrize("form", ["decomposed", GQA])
def test_truncate_copy_and_reset(form):
    chat = loaded(form)[0].stateful()
    first, second = (step(chat, IDS[:1, turn]) for turn in TURNS[:2])
    others = [chat.copy(), copy.deepcopy(chat)]
    third = step(chat, IDS[:1, 8:9])
    step(chat, IDS[:1, 20:25])
    chat.truncate(7)
    assert np.array_equal(step(chat, IDS[:1, 7:8]), second)
    chat.truncate(2)
    step(chat, IDS[1:2, :5])
    assert all(np.array_equal(step(other, IDS[:1, 8:9]), third) for other in others)
    chat.reset()
    assert (chat.tokens, chat.nbytes) == (0, 0)
    assert np.array_equal(step(chat, IDS[:1, :7]), first)


def test_a_state_pickles_with_its_tokens_alone():
    chat = loaded(GQA)[0].stateful()
    step(chat, IDS[:1, :7])
    assert len(stored := pickle.dumps(chat)) < 1 << 20
    assert np.array_equal(step(pickle.loads(stored), IDS[:1, 7:8]), step(chat, IDS[:1, 7:8]))


@pytest.mark.parametrize("form", ["decomposed", GQA])
def test_a_failed_call_leaves_the_state(form, monkeypatch):
    model = loaded(form)[0]
    chat = model.stateful()
    step(chat, IDS[:, :7], attention_mask=np.int64(np.arange(7) < [[7], [3], [1]]))
    expected = step(chat.copy(), IDS[:, 7:8])
    with pytest.raises(cd.onnx.ModelError, match="index outside"):
        step(chat, np.full((3, 5), WORDS))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        compute = model._compute

        def interrupted(*arguments):
            compute(*arguments)
            raise KeyboardInterrupt

        patch.setattr(model, "_compute", interrupted)
        step(chat, IDS[:, 30:35])
    assert chat.tokens == 7
    assert np.array_equal(step(chat, IDS[:, 7:8]), expected)


def test_many_states_on_threads():
    def talk(row):
        chat = loaded(GQA)[0].stateful()
        return np.hstack([step(chat, IDS[[row % 3], turn]) for turn in TURNS * 4])

    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(y, talk(row)) for row, y in enumerate(pool.map(talk, range(8))))


def test_a_cache_outgrows_its_room(monkeypatch):
    monkeypatch.setattr(banks, "_MOST_TOKENS", 8)
    model, theirs = loaded(GQA)
    chat, loop = model.stateful(), Loop(theirs)
    for turn in TURNS[:3]:
        assert_close([step(chat, IDS[:1, turn])], [loop(IDS[:1, turn])])


def test_a_cache_that_gains_more_than_a_place_for_each_token(monkeypatch):
    monkeypatch.setattr(banks, "_MOST_TOKENS", 4)
    text = """(float[1, n, 2] x, float[1, m, 2] past) => (float[1, 1, 2] y, float[1, k, 2] present) {
        present = Concat<axis = 1>(past, x, x)   y = ReduceSum(present, axes) }"""
    stream = cd.load(parse(text, axes=[1])).stateful()
    sums = [stream.run(None, {"x": np.ones((1, 3, 2), np.float32)})[0][0, 0, 0] for _ in range(2)]
    assert sums == [6, 12]


def recurrent(state="h0", result="hn"):
    s = Sketch()
    y, h = s.node("GRU", "x", s.normal(1, 24, 5), s.normal(1, 24, 8), "", "", state, hidden_size=8, outputs=2)
    return finished(
        s, [declared("x", "steps", "batch", 5), declared(state, 1, "batch", 8)], {"y": y, result: h}
    )


@pytest.mark.parametrize(
    "names",
    [("h0", "hn"), ("state", "stateN"), ("state_in", "state_out"), ("cache", "new_cache"), ("a", "b")],
)
def test_a_recurrent_model(names):
    proto, x = recurrent(*names), Sketch().normal(9, 2, 5)
    expected = peer(proto).run(["y"], {"x": x, names[0]: np.zeros((1, 2, 8), np.float32)})[0]
    stream = cd.load(proto).stateful({"b": "a"} if names[0] == "a" else None)
    assert stream.pairs == {names[1]: names[0]}
    assert_close(stream.run(None, {"x": x[:4]}), [expected[:4]])
    assert_close(stream.copy().run(None, {"x": x[4:]}, last=True), [expected[-1:]])
    assert_close(stream.run(None, {"x": x[4:]}), [expected[4:]])
    with pytest.raises(cd.UnsupportedError, match="cannot be truncated"):
        stream.truncate(4)


def test_a_cache_that_drops_its_oldest_part_and_a_first_value():
    text = """(float[b, n] x, float[b, m] cache) => (float[b, 1] y, float[b, k] cache_next) {
        all = Concat<axis = 1>(cache, x)   y = ReduceSum(all, axes)
        cache_next = Slice(all, start, end, axes) }"""
    model = cd.load(parse(text, axes=[1], start=[-3], end=[1 << 30]))
    for initial, sums in ((None, [2, 4, 5, 5]), ({"cache": np.float32([[9]])}, [11, 13, 5, 5])):
        stream = model.stateful(initial=initial)
        assert [stream.run(None, {"x": np.ones((1, 2), np.float32)})[0].item() for _ in sums] == sums


def test_padding_is_refused_where_it_would_enter_a_recurrence():
    proto = decoder(GQA, 1)
    proto.graph.input.append(declared("past.sum", "batch", 1, dtype="int64"))
    proto.graph.node.append(onnx.helper.make_node("Add", ["past.sum", "input_ids"], ["present.sum"]))
    proto.graph.output.append(declared("present.sum", "batch", 1, dtype="int64"))
    with pytest.raises(cd.UnsupportedError, match="'past.sum' would take in their padding"):
        step(cd.load(proto).stateful(), IDS[:2, :1], attention_mask=[[1], [0]])


def test_a_session_under_the_patch_has_states_too():
    with cd.patch_onnxruntime():
        patched = onnxruntime.InferenceSession(decoder(GQA).SerializeToString())
    assert_close([step(patched.stateful(), IDS[:1, :7])], [Loop(loaded(GQA)[1])(IDS[:1, :7])])


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    example = re.search(r"## Generating text\n.*?```py\n(.*?)```", page, re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    onnx.save(decoder("decomposed"), "smollm2.onnx")
    loop, tokens = Loop(peer("smollm2.onnx")), [3, 1, 4]
    tokenizer = SimpleNamespace(encode=lambda text: SimpleNamespace(ids=tokens[:3]), decode=str)
    exec(example, {"cd": cd, "tokenizer": tokenizer})
    while len(tokens) < 27:
        tokens.append(int(loop([tokens[-1:] if loop.past else tokens])[0, -1].argmax()))
    assert capsys.readouterr().out == f"{tokens}\n"


def test_mistakes_are_named():
    model, plain = loaded(GQA)[0], cd.load(recurrent("a", "b"))
    chat = model.stateful()
    step(chat, IDS[:1, :7])
    for words, mistake in {
        "give the pairs": plain.stateful,
        "no output 'a'": lambda: plain.stateful({"a": "b"}),
        "no key-value cache": lambda: plain.stateful({"b": "a"}, cache_dtype="int8"),
        "cache_dtype must be": lambda: model.stateful(cache_dtype="int32"),
        "is carried, so it cannot be given": lambda: step(chat, IDS[:1], **{"past_key_values.0.key": 0}),
        "is carried, so it is not returned": lambda: chat.run(["present.0.key"], {"input_ids": IDS[:1]}),
        "'input_ids' is missing": lambda: chat.run(None, {}),
        "a batch of 1, got 3": lambda: step(chat, IDS),
        r"must have shape \[1, 9\]": lambda: step(chat, IDS[:1, :2], attention_mask=[[1, 1, 1]]),
        "earlier calls must stay": lambda: step(chat, IDS[:1, :1], attention_mask=[[0] + [1] * 7]),
        "tokens": lambda: chat.truncate(8),
    }.items():
        with pytest.raises(ValueError, match=words):
            mistake()
    assert chat.tokens == 7


def test_a_call_without_tokens_or_with_a_ragged_mask_is_refused():
    chat = loaded(GQA)[0].stateful()
    with pytest.raises(cd.Error, match="at least one token"):
        step(chat, IDS[:1, :0])
    with pytest.raises(cd.Error, match="'attention_mask' is not an array"):
        step(chat, IDS[:2, :2], attention_mask=[[1], [1, 1]])
