"""Ranking, priorities, explanations, and the arguments of `conv` and of a primitive."""

import pickle

import numpy as np
import pytest
from oracle import assert_close, convolve, operands, random_node

import cpudispatch as cd

T = cd.ImplDescType
NODE = cd.ConvNode((1, 8, 9, 9), (8, 8, 3, 3), padding=1)
X, W, BIAS, _ = operands(NODE, np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(40))
def test_the_ranking_has_each_name_once_and_starts_with_the_selection(seed):
    node = random_node(np.random.default_rng(seed))
    impls = cd.rank_impls(node)
    names = [impl.name for impl in impls]
    assert impls[0] == cd.select_impl(node)
    assert cd.detect_cpu().isa in names[0] or names[0] == "gemm_any"
    assert len(set(names)) == len(names)
    assert names[-2:] == ["gemm_blas", "ref_any"]
    assert [impl.estimate for impl in impls] == sorted(impl.estimate for impl in impls)


@pytest.mark.parametrize(
    "priority",
    [
        ["jit_uni_1x1", "gemm_any"],
        [T.jit_uni_dw, T.gemm_any],
        "gpu:jit_uni, cpu:jit_uni_1x1,cpu:gemm_any,",
        "gemm_any",
        T.gemm_any,
    ],
    ids=str,
)
def test_the_first_priority_that_can_run_wins(priority):
    impl = cd.select_impl(NODE, priority=priority)
    assert (impl.type, impl.source) == (T.gemm_any, "priority")


def test_a_priority_overrides_neither_strict_nor_max_isa():
    strict = cd.ConvNode(X.shape, W.shape, strict=True)
    assert cd.select_impl(strict, priority=["jit_uni_winograd"]) == cd.select_impl(strict)
    assert cd.select_impl(NODE, priority=["jit_sse42"], max_isa="any").type & T.any


@pytest.mark.parametrize(
    "priority", [["fastest"], ["jit_avx2_winogard"], ["jit_avx3"], "cpu:fastest", [""], [0]], ids=str
)
def test_a_priority_that_means_nothing_is_an_error(priority):
    with pytest.raises(ValueError, match="names no implementation"):
        cd.select_impl(NODE, priority=priority)


def test_explain_gives_the_ranking_and_a_reason_for_every_refusal():
    explanation = cd.explain(
        cd.ConvNode(X.shape, W.shape, stride=2), max_isa="any", priority=["brgconv_avx2"]
    )
    assert explanation.refusals["jit_uni_winograd"] == "needs stride 1, got (2, 2)"
    assert explanation.refusals["jit_uni_1x1"] == "needs a 1x1 kernel, got (3, 3)"
    assert explanation.refusals["jit_uni_dw"] == "needs one input channel in each group, got 8"
    assert "no such implementation" in explanation.refusals["brgconv_avx2"]
    assert all(impl.name in str(explanation) for impl in explanation.ranking)


def test_impl_is_a_demand(monkeypatch):
    assert_close(cd.conv(X, W, padding=1, impl="jit_uni_winograd"), convolve(NODE, X, W), 2e-5)
    with pytest.raises(cd.UnsupportedError, match="strict=True"):
        cd.conv(X, W, padding=1, strict=True, impl=T.jit_uni_winograd)
    monkeypatch.setenv("CPUDISPATCH_MAX_ISA", "any")
    with pytest.raises(cd.UnsupportedError, match="needs sse42"):
        cd.conv(X, W, impl="jit_sse42")


def test_conv_reads_its_weights_at_every_call_and_prepare_copies_them():
    w, bias = W.copy(), BIAS.copy()
    run, first = cd.select_impl(NODE).prepare(w, bias), cd.conv(X, w, bias, padding=1)
    w *= 2
    bias *= 2
    np.testing.assert_array_equal(cd.conv(X, w, bias, padding=1), 2 * first)
    assert_close(run(X), convolve(NODE, X, W, BIAS), 2e-5)


@pytest.mark.parametrize("strided", [False, True])
def test_out_may_be_the_input_and_the_residual(strided):
    x = np.repeat(X, 2, -1)[..., ::2] if strided else X.copy()
    assert cd.conv(x, W, BIAS, padding=1, residual=x, out=x) is x
    assert_close(x, convolve(NODE, X, W, BIAS, X), 2e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"bias": np.ones(3, "float32")}, ValueError, r"bias .*\(8,\).*\(3,\)"),
        ({"residual": np.ones(3, "float32")}, ValueError, r"residual .*\(3,\)"),
        ({"out": np.ones((1, 8, 7, 7))}, TypeError, "out .*float32.*float64"),
        ({"out": np.broadcast_to(np.float32(0), (1, 8, 7, 7))}, ValueError, "out .*read-only"),
        ({"stride": {1: 2}}, TypeError, "stride"),
        ({"stride": 1.0}, TypeError, "stride"),
        ({"groups": 3}, ValueError, "groups"),
        ({"activation": "swish"}, ValueError, "activation.*'swish'"),
        ({"impl": 1.5}, TypeError, "impl"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, words):
    with pytest.raises(error, match=words) as caught:
        cd.conv(X, W, **arguments)
    assert isinstance(caught.value, cd.Error)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", pickle.loads(pickle.dumps(np.dtype("f4")))], ids=repr)
def test_a_short_program_reads_any_spelling_of_its_type(dtype):
    assert_close(cd.select_impl(NODE).prepare(W)(X.astype(dtype)), convolve(NODE, X, W), 2e-5)


@pytest.mark.parametrize("stride", [1, 2, 5])
def test_same_padding_keeps_an_empty_axis_empty(stride):
    assert cd.conv(X[:, :, :0], W, stride=stride, padding="same").shape == (1, 8, 0, -(-9 // stride))


def test_a_primitive_checks_its_arrays():
    run = cd.select_impl(NODE).prepare(W)
    with pytest.raises(ValueError, match=r"x must have shape \(1, 8, 9, 9\), got \(8, 9, 9\)"):
        run(X[0])
    with pytest.raises(TypeError, match="x must have type float32, got float64"):
        run(X.astype("float64"))
    with pytest.raises(ValueError, match="made without residual=True"):
        run(X, residual=X)
