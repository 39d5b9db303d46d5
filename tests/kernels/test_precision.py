"""`precision=`: what it permits, who knows of it, and what rounding to int16 must not change."""

import pickle
from dataclasses import replace

import numpy as np
import oracle
import pytest

import cpudispatch as cd
from cpudispatch.base import precision
from cpudispatch.problem.descriptor import node_key, parse_key

PRODUCT = cd.GemmNode(21, 70, 600, is_rhs_constant=True, activation="relu", precision="high")
LAYER = cd.ConvNode((1, 9, 10, 24), (20, 24, 3, 3), padding=1, channels_last=True, precision="high")


def rounding(node):
    best = cd.select_impl(node).target.isa
    impls = [
        impl for impl in oracle.every_impl(node) if impl.arithmetic == "int16" and impl.target.isa == best
    ]
    assert impls
    return impls


def operands(node):
    rng = np.random.default_rng(0)
    return rng.standard_normal(node.input_shape, "float32"), rng.standard_normal(node.weight_shape, "float32")


def test_a_node_keeps_the_precision_that_it_was_made_with(monkeypatch):
    plain = cd.GemmNode(2, 3, 4)
    monkeypatch.setenv("CPUDISPATCH_PRECISION", "Medium")
    assert (cd.get_precision(), cd.GemmNode(2, 3, 4).precision) == ("medium", "medium")
    with precision.using("high"):
        high = cd.GemmNode(2, 3, 4)
        assert cd.ConvNode((1, 1, 3), (1, 1, 3), strict=True).precision == "highest"
        assert pickle.loads(pickle.dumps(plain)) == parse_key(node_key(plain)) == plain != high
    assert (plain.precision, high.precision) == ("highest", "high")
    assert pickle.loads(pickle.dumps(high)) == parse_key(node_key(high)) == high


def test_a_bad_precision_is_named(monkeypatch):
    with pytest.raises(cd.Error, match="precision must be 'highest', 'high' or 'medium', got 'low'"):
        cd.set_precision("low")
    with pytest.raises(cd.Error, match="strict=True means precision='highest'"):
        cd.ConvNode((1, 1, 3), (1, 1, 3), strict=True, precision="high")
    monkeypatch.setenv("CPUDISPATCH_PRECISION", "tf32")
    with pytest.raises(cd.Error, match="CPUDISPATCH_PRECISION must be"):
        cd.matmul(np.ones((2, 2)), np.ones((2, 2)))


@pytest.mark.parametrize("options", [{"precision": "highest"}, {"dtype": "float64"}, {"dtype": "float16"}])
def test_nothing_else_is_rounded(options):
    for node in (PRODUCT, LAYER):
        assert "int16" not in {impl.arithmetic for impl in oracle.every_impl(node.with_options(**options))}


def test_half_the_bytes_win_where_each_weight_is_used_once():
    node = cd.GemmNode(1, 4096, 4096, is_rhs_constant=True, precision="high")
    assert cd.select_impl(node).arithmetic == "int16"
    assert " int16 " in cd.explain(node)


def test_a_one_call_function_follows_the_default(capsys, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_VERBOSE", "1")
    a = np.ones((4, 4), "float32")
    cd.matmul(a, a)
    with precision.using("high"):
        cd.matmul(a, a)
    before, after = capsys.readouterr().out.splitlines()[-2:]
    assert "arithmetic" not in before
    assert "attr-fpmath:tf32,arithmetic:float32" in after


@pytest.mark.parametrize("value", [np.nan, np.inf, 0, 1e-42, 1e-30, 1e30])
def test_one_row_of_a_product_never_affects_another(value):
    x, w = operands(PRODUCT)
    odd = x.copy()
    odd[5, : 600 if np.isfinite(value) else 1] *= np.float32(value)
    for impl in rounding(PRODUCT):
        run = impl.prepare(w)
        usual, y, expected = run(x), run(odd), PRODUCT.reference(odd, w)
        np.testing.assert_array_equal(np.delete(y, 5, 0), np.delete(usual, 5, 0))
        size = np.abs(np.nan_to_num(expected[5], posinf=0)).max()
        np.testing.assert_allclose(y[5], expected[5], atol=1e-3 * float(size) + 1e-42)


@pytest.mark.parametrize("node", [PRODUCT, LAYER], ids=["product", "layer"])
@pytest.mark.parametrize("operand", [0, 1])
def test_what_is_not_finite_reaches_the_outputs_that_it_does_in_float32(node, operand):
    x, w = arrays = operands(node)
    arrays[operand].flat[[4, 1003]] = np.inf, np.nan  # in a filter, the first is at the middle tap
    expected = cd.select_impl(node.with_options(precision="highest", strict=True)).prepare(w)(x)
    for impl in rounding(node):
        np.testing.assert_array_equal(impl.pack(w).weights(), w)
        np.testing.assert_allclose(impl.prepare(w)(x), expected, atol=0.1)


@pytest.mark.parametrize("depth", [16, 17, 511, 512, 513])
def test_parallel_operands_reach_the_limit_of_int32_and_do_not_pass_it(depth):
    node = cd.GemmNode(40, 40, depth, is_rhs_constant=True, precision="high")
    # Each row is a column, but for its sign. With few distinct values, all round the same way.
    x = np.ones((40, depth), "float32") * np.float32([[1], [-1]] * 20)
    x[:, 0] *= np.linspace(0.5, 3, 40)
    for impl in rounding(node):
        np.testing.assert_allclose(impl.prepare(np.abs(x).T)(x), x @ np.abs(x).T, rtol=2**-10)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_one_row_reads_panels_side_by_side_for_the_same_bits(activation):
    node = replace(PRODUCT, m=1, n=300, activation=activation, residual=True)
    impl = rounding(node)[0]
    target = replace(impl.target, costs=replace(impl.target.costs, streams=4))
    (plan,) = impl.family.plans(node, target)
    assert plan.chunk == 4
    (x, w), bias, residual = operands(node), np.arange(300, dtype="f4"), np.ones((1, 300), "f4")
    w[7, 20] = 1e30  # its panel is redone in floats
    together, singly = (
        replace(impl, target=target, plan=replace(plan, chunk=chunk)).prepare(w, bias)(x, residual=residual)
        for chunk in (4, 1)
    )
    np.testing.assert_array_equal(together, singly)
    np.testing.assert_allclose(together, node.reference(x, w, bias, residual), rtol=1e-3, atol=0.05)
