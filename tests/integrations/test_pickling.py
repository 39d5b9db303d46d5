"""Primitives travel as description and weights, and select again where they land."""

import copy
import pickle

import numpy as np
import pytest

import cpudispatch as cd

rng = np.random.default_rng(0)


def draw(shape, dtype="float32"):
    return rng.integers(0, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    "node",
    [
        cd.ConvNode((1, 32, 20, 20), (32, 32, 3, 3), padding=1, activation="relu"),
        cd.ConvNode((1, 9, 9, 20), (20, 1, 3, 3), groups=20, channels_last=True, dtype="float16"),
        cd.ConvNode((1, 3, 9), (4, 3, 3), dtype="complex64"),
        cd.ConvTransposeNode((1, 4, 5, 5), (4, 6, 2, 2), stride=2),
        cd.FullyConnectedNode((2, 3, 3, 5), (7, 45), channels_last=True),
        cd.GemmNode(9, 7, 5, is_rhs_constant=True, transpose_b=True, dtype="bfloat16"),
    ],
)
def test_a_primitive_selects_again(node, monkeypatch):
    x, w = draw(node.input_shape, node.dtype), draw(node.weight_shape, node.weight_dtype)
    bias = draw(node.out_channels if hasattr(node, "out_channels") else node.output_shape[-1])
    sent = pickle.dumps(cd.select_impl(node).prepare(w, bias))
    assert len(sent) < w.nbytes + 2000
    monkeypatch.setenv("CPUDISPATCH_MAX_ISA", "any")
    arrived, impl = pickle.loads(sent), cd.select_impl(node)
    assert arrived.impl == impl
    np.testing.assert_array_equal(arrived(x), impl.prepare(w, bias)(x), strict=True)


@pytest.mark.parametrize("scale", [None, [0.5, 2, 3]])
@pytest.mark.parametrize(
    "node",
    [
        cd.GemmNode(4, 3, 8, dtype="uint8", rhs_dtype="int8", is_rhs_constant=True),
        cd.ConvNode((1, 5, 6), (3, 5, 3), padding=1, dtype="uint8", weight_dtype="uint8"),
    ],
)
def test_zero_points_and_scales_travel(node, scale):
    x, w = draw(node.input_shape, node.dtype), draw(node.weight_shape, node.weight_dtype)
    run = cd.select_impl(node).prepare(
        w, [1, 2, 3], input_zero_point=7, weight_zero_point=[1, 0, 9], scale=scale
    )
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(run))(x), run(x), strict=True)


def test_a_product_without_weights():
    a, b = draw((4, 6)), draw((6, 5))
    run = copy.deepcopy(cd.select_impl(cd.GemmNode(4, 5, 6)).prepare())
    np.testing.assert_array_equal(run(a, b), a @ b)


def test_a_priority_travels_and_a_cap_does_not():
    node = cd.GemmNode(40, 50, 60)
    assert pickle.loads(pickle.dumps(cd.select_impl(node, priority="gemm_blas"))).name == "gemm_blas"
    assert pickle.loads(pickle.dumps(cd.select_impl(node, max_isa="any"))) == cd.select_impl(node)
