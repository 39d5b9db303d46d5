"""Attention as a primitive and as a function."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from attention_cases import AttentionCase
from samples import best_impls

import cpudispatch as cd
from cpudispatch import logs
from cpudispatch.base.symbols import Scope, bucket, symbol
from cpudispatch.dispatch.runner import Runner
from cpudispatch.kernels.extents import sample
from cpudispatch.kernels.operands import Operands
from cpudispatch.problem.descriptor import node_key, parse_key, parse_problem
from cpudispatch.problem.log_line import describe
from cpudispatch.runtime import program
from cpudispatch.runtime.program import WORKSPACE, Program, slot

SHAPES = (2, 4, 37, 24), (2, 2, 110, 24), (2, 2, 110, 20)
NODES = {
    "plain": cd.AttentionNode(*SHAPES),
    "causal": cd.AttentionNode(*SHAPES, causal=True),
    "after a cache": cd.AttentionNode(*SHAPES, causal=True, causal_offset=73, scale=-0.3),
    "more queries than keys": cd.AttentionNode(
        *SHAPES, causal=True, causal_offset=-9, zero_hidden_rows=False
    ),
    "padding": cd.AttentionNode(*SHAPES, mask_shape=(2, 1, 1, 110)),
    "filled": cd.AttentionNode(*SHAPES, mask_shape=(37, 1), hidden_score=-1e4),
    "additive": cd.AttentionNode(*SHAPES, mask_shape=(4, 37, 110), mask_dtype="float32", softcap=2),
    "broadcast": cd.AttentionNode((3, 1, 6, 37, 24), (2, 3, 110, 24), (2, 110, 20)),
    "long cache": cd.AttentionNode((1, 3, 1, 24), (1, 1, 5000, 24), (1, 1, 5000, 20), mask_shape=(5000,)),
    "no keys": cd.AttentionNode((5, 24), (0, 24), (0, 20)),
    "no queries": cd.AttentionNode((0, 24), (5, 24), (5, 20)),
    "half cache": cd.AttentionNode(*SHAPES, kv_dtype="float16"),
    "bfloat16": cd.AttentionNode(*SHAPES, dtype="bfloat16"),
    "float64": cd.AttentionNode(*SHAPES, dtype="float64"),
}
each_node = pytest.mark.parametrize("node", NODES.values(), ids=NODES)


def operands(name="plain"):
    return AttentionCase.random(NODES[name], np.random.default_rng(0)).operands


def names():
    return [impl.name for impl in best_impls(NODES["plain"])]


@each_node
def test_every_family_is_right(node):
    case = AttentionCase.random(node, np.random.default_rng(0))
    impls = best_impls(node)
    assert {impl.family.name for impl in impls} == {"attention", "attention_by_keys", "reference"}
    for impl in impls:
        case.check(impl, case.prepare(impl)())


@each_node
def test_a_node_survives_as_text_and_as_a_pickle(node):
    assert parse_key(node_key(node)) == pickle.loads(pickle.dumps(node)) == node
    assert parse_problem(node.descriptor, dtype=node.dtype, weight_dtype=node.kv_dtype) == node


def test_a_log_gives_the_node_back(tmp_path):
    path = tmp_path / "run.log"
    path.write_text("".join(f"{describe(node, 'brgemm_avx2', 'float32')},1.5\n" for node in NODES.values()))
    assert {node for node, _ in logs.problems(path)} == set(NODES.values())


def test_a_primitive_pickles_and_a_node_is_tuned_and_explained():
    node, arrays = NODES["padding"], operands("padding")
    run = cd.select_impl(node).prepare()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(run))(*arrays), run(*arrays))
    assert cd.tune(node, budget=0.3).source == cd.select_impl(node).source == "tuned"
    assert cd.explain(node).ranking[-1].name == "ref_any"


def test_the_form_follows_the_number_of_queries():
    def chosen(queries):
        return cd.select_impl(cd.AttentionNode((8, queries, 64), *[(8, 2048, 64)] * 2)).family.name

    assert (chosen(1), chosen(64)) == ("attention_by_keys", "attention")


@pytest.mark.parametrize("name", ["causal", "long cache"])
def test_the_thread_count_changes_no_bit(name, monkeypatch):
    monkeypatch.setattr(program, "_SECONDS_PER_THREAD", 1e-30)
    for impl in best_impls(NODES[name]):
        one, many = (replace(impl, target=replace(impl.target, threads=n)).prepare() for n in (1, 7))
        np.testing.assert_array_equal(one(*operands(name)), many(*operands(name)))


def test_views_give_what_their_copies_give():
    q, k, v, mask = operands("padding")
    views = (
        np.ascontiguousarray(q.swapaxes(1, 2)).swapaxes(1, 2),
        np.ascontiguousarray(k.mT).mT,
        v[:, :, ::-1].repeat(2, axis=-1)[:, :, ::-1, ::2],
        np.broadcast_to(mask, (2, 4, 37, 110)),
    )
    mask = views[3].copy()  # a mask of another shape is another node, which may have been tuned
    for name in names():
        expected = cd.attention(q, k, v, mask, impl=name)
        np.testing.assert_allclose(cd.attention(*views, impl=name), expected, atol=1e-6 * (name == "ref_any"))
        swapped = cd.attention(q.astype(">f4"), k, v.astype(">f4"), mask, impl=name)
        np.testing.assert_array_equal(swapped, expected)


def test_out_may_be_an_operand_or_a_view():
    q, k, _ = operands()
    expected, wide = cd.attention(q, k, k), np.zeros((*q.shape, 2), "float32")
    cd.attention(q, k, k, out=wide[..., 0])
    assert cd.attention(q, k, k, out=q) is q
    np.testing.assert_array_equal([q, wide[..., 0]], [expected] * 2)


def test_hidden_rows_and_extreme_scores():
    q, k, v = operands()
    lowest = np.finfo("float32").min
    for name in names():
        for mask in (np.False_, np.float32(-np.inf), np.finfo("float64").min):
            assert not cd.attention(q, k, v, mask, impl=name).any()
        mean = v.mean(axis=2, keepdims=True).repeat(2, axis=1)
        assert abs(cd.attention(q, k, v, lowest, impl=name) - mean).max() < 1e-6
        winners = np.argmax(q[0, 0] @ k[0, 0].T, axis=1)
        np.testing.assert_array_equal(cd.attention(q, k, v, scale=1e9, impl=name)[0, 0], v[0, 0, winners])


def test_a_nan_reaches_only_the_queries_that_see_it():
    q, k, v = operands()
    q[1, 3, 2, 0] = k[0, 0, 20, 5] = np.nan
    expected = np.zeros(q.shape[:-1], bool)
    expected[1, 3, 2] = expected[0, :2, 20:] = True
    for name in names():
        y = cd.attention(q, k, v, causal=True, impl=name)
        np.testing.assert_array_equal(np.isnan(y), expected[..., None].repeat(20, axis=-1))


def test_the_scores_are_never_stored():
    x = np.ones((1, 4096, 24), "float32")
    cd.attention(x[:, 1:], x[:, 1:], x[:, 1:])
    tracemalloc.start()
    try:
        cd.attention(x, x, x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes + (1 + cd.get_num_threads()) * 2**20  # the scores would take 64 MiB


def test_a_growing_cache_is_planned_once(monkeypatch):
    q, k, v = operands()
    cd.attention(q[:, :, :1], k[:, :, :65], v[:, :, :65])
    monkeypatch.setattr(Program, "__init__", None)
    for keys in (66, 91, 110):
        given = q[:, :, :1], k[:, :, :keys].copy(), v[:, :, :keys]
        node = cd.AttentionNode(*(x.shape for x in given))
        AttentionCase(node, given).check(cd.select_impl(node), cd.attention(*given))


def test_one_program_serves_a_whole_bucket():
    def make(queries, past):
        kv = [(1, 2, past + queries, size) for size in (24, 20)]
        options = {"mask_shape": (queries, past + queries), "causal": True, "causal_offset": past}
        return cd.AttentionNode((1, 6, queries, 24), *kv, **options)

    a, b = symbol("a"), symbol("b")
    for impl in best_impls(make(bucket(20).example, bucket(2000).example)):
        if not impl.is_native:
            continue
        with Scope({a: bucket(20), b: bucket(2000)}) as scope:
            symbolic = replace(impl, node=make(a, b))
            assert sample(symbolic.node) == impl.node
            refs = Operands(y=slot(0), q=slot(1), k=slot(2), v=slot(3), mask=slot(4), workspace=WORKSPACE)
            compiled = Program(symbolic.steps(refs), symbolic.workspace_bytes, [a, b])
        assert not scope.guards
        for sizes in [(17, 1025), (32, 2048), (22, 1500)]:
            case = AttentionCase.random(make(*sizes), np.random.default_rng(0))
            y = np.empty(case.node.output_shape, "float32")
            compiled.run(y, *case.operands, sizes=sizes)
            case.check(impl, y)


@pytest.mark.parametrize(
    ("shapes", "options", "words"),
    [
        (((4,), (3, 4), (3, 4)), {}, "heads, tokens, size"),
        (((2, 4), (3, 5), (3, 4)), {}, "same last axis"),
        (((2, 4), (3, 4), (2, 4)), {}, "same number of tokens"),
        (((3, 2, 4), (2, 3, 4), (2, 3, 4)), {}, "must divide"),
        (((3, 1, 2, 4), (2, 1, 3, 4), (3, 4)), {}, "must broadcast together"),
        (((2, 4), (3, 4), (3, 4)), {"mask": np.ones((3, 2), bool)}, "mask must broadcast"),
        (((2, 4), (3, 4), (3, 4)), {"mask": np.ones((2, 3), int)}, "boolean or floating-point"),
        (((2, 4), (3, 4), (3, 4)), {"scale": np.nan}, "scale must be finite"),
        (((2, 4), (3, 4), (3, 4)), {"causal": "no"}, "causal must be True or False"),
    ],
)
def test_bad_arguments_are_named(shapes, options, words):
    with pytest.raises(cd.Error, match=words):
        cd.attention(*(np.ones(shape, "float32") for shape in shapes), **options)


def test_integers_and_stray_operands_are_refused():
    with pytest.raises(TypeError, match="q must have a real floating-point type"):
        cd.attention([[1]], [[1.0]], [[1.0]])
    impl = cd.select_impl(NODES["padding"])
    with pytest.raises(cd.Error, match="mask is missing"):
        impl.prepare()(*operands())
    with pytest.raises(cd.Error, match="no constants"):
        impl.prepare(operands()[1])


def test_one_call_gathers_interleaved_heads_and_shares_a_program_between_lengths(monkeypatch):
    runners, steps = [], []
    run, make = Runner.run, Program.__init__
    monkeypatch.setattr(
        Program, "__init__", lambda self, *given: steps.extend(given[0]) or make(self, *given)
    )
    monkeypatch.setattr(Runner, "run", lambda self, *arrays: runners.append(self) or run(self, *arrays))
    rng = np.random.default_rng(0)
    for tokens in (600, 700):
        q, k, v = (rng.standard_normal((2, tokens, 64, 8), "float32").swapaxes(1, 2) for _ in range(3))
        np.testing.assert_array_equal(cd.attention(q, k, v), cd.attention(q.copy(), k.copy(), v.copy()))
    assert runners[0].program is runners[2].program and runners[1].program is runners[3].program
    # Wider vectors, or very many threads, leave an item too few panels to share the gathering.
    for step, is_apart in zip(steps, (True, False), strict=True):
        has_enough = step.args["rows_per_item"] >= 8 * step.args["width"]
        assert ("copy" in step.args["k"]) == (is_apart and has_enough)
