"""The NumPy reference against the definitions, written as loops over single elements."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from cpudispatch.errors import ArgumentError
from cpudispatch.problem import ConvNode, ConvTransposeNode, FullyConnectedNode, GemmNode, sums

pytestmark = pytest.mark.filterwarnings("error")


def by_definition(node, x, w):
    """A convolution of either kind in float64, channels first."""
    forward = isinstance(node, ConvNode)
    y = np.zeros((node.batch, node.out_channels, *node.output_size))
    inputs, outputs = node.in_channels // node.groups, node.out_channels // node.groups
    dense, strided = (node.output_size, node.input_size) if forward else (node.input_size, node.output_size)
    for here in np.ndindex(*dense):
        for tap in np.ndindex(*node.kernel_size):
            there = (
                np.multiply(here, node.stride)
                + np.multiply(tap, node.dilation)
                - [p for p, _ in node.padding]
            )
            if (there < 0).any() or (there >= strided).any():
                continue
            source, target = (there, here) if forward else (here, there)
            for group in range(node.groups):
                i, o = (
                    slice(group * inputs, (group + 1) * inputs),
                    slice(group * outputs, (group + 1) * outputs),
                )
                y[:, o, *target] += x[:, i, *source] @ (w[o, :, *tap].T if forward else w[i, :, *tap])
    return y


@pytest.mark.parametrize("seed", range(60))
def test_convolutions_match_the_definition(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(sums, "_BLOCK_ELEMENTS", int(rng.choice([1, 30, 200, 1 << 19])))
    rank, groups, inputs, outputs = rng.integers(1, 4, 4)
    kernel, stride, dilation = rng.integers(1, [[4], [4], [3]], (3, rank))
    x = rng.integers(-4, 5, (2, groups * inputs, *rng.integers(5, 7, rank))).astype(np.float32)
    last = seed % 4 < 2
    stored = np.moveaxis(x, 1, -1) if last else x
    if seed % 2:
        shape, padding = (groups * outputs, inputs, *kernel), rng.integers(0, 4, (rank, 2))
        node = ConvNode(stored.shape, shape, stride, padding, dilation, groups, channels_last=last)
    else:
        shape, padding = (groups * inputs, outputs, *kernel), rng.integers(0, 3, (rank, 2))
        arguments = (stored.shape, shape, stride, padding, dilation, groups)
        node = ConvTransposeNode(*arguments, output_padding=rng.integers(0, stride), channels_last=last)
    w = rng.integers(-4, 5, shape).astype(np.float32)
    bias = rng.integers(-4, 5, node.out_channels).astype(np.float32)
    residual = rng.integers(-4, 5, node.output_shape).astype(np.float32)

    y = node.reference(stored, w, bias, residual) - residual
    expected = by_definition(node, x, w) + bias.reshape(-1, *[1] * rank)
    np.testing.assert_array_equal(np.moveaxis(y, -1, 1) if last else y, expected)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64", "uint16", "complex64", "bool"])
def test_products_match_numpy(dtype, transpose, constant, monkeypatch):
    monkeypatch.setattr(sums, "_BLOCK_ELEMENTS", 20)
    node = GemmNode(
        5,
        4,
        3,
        dtype=dtype,
        batch=(2, 3),
        transpose_a=transpose,
        transpose_b=transpose,
        is_rhs_constant=constant,
    )
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 3, shape).astype(node.dtype) for shape in (node.input_shape, node.weight_shape))
    c = node.reference(a, b)
    assert c.dtype == node.dtype
    np.testing.assert_array_equal(c, a.mT @ b.mT if transpose else a @ b)


def test_fully_connected_features_are_channels_first():
    x, w = np.arange(48.0).reshape(2, 4, 3, 2), np.arange(120.0).reshape(5, 24)
    last = np.moveaxis(x, 1, -1)
    node = FullyConnectedNode(last.shape, w.shape, dtype="float64", channels_last=True)
    np.testing.assert_array_equal(node.reference(last, w), x.reshape(2, 24) @ w.T)


def test_halves_are_summed_in_float32():
    ones = np.ones((1, 4096), ml_dtypes.bfloat16)
    assert GemmNode(1, 1, 4096, dtype="bfloat16").reference(ones, ones.T) == 4096


def test_zero_points_scale_and_padding():
    node = ConvNode((1, 1, 2), (2, 1, 2), padding=1, dtype="uint8", weight_dtype="int8")
    x, w = np.uint8([[[255, 0]]]), np.int8([[[-128, 127]], [[1, 2]]])
    points = {"input_zero_point": 5, "weight_zero_point": np.array([1, 0])}
    exact = node.reference(x, w, **points)
    assert exact.dtype == np.int32
    assert exact.tolist() == [[[250 * 126, 250 * -129 - 5 * 126, 5 * 129], [500, 240, -5]]]
    scaled = node.reference(x, w, np.float32([1, 2]), scale=np.float32([0.5, 2]), **points)
    assert scaled.dtype == np.float32
    np.testing.assert_array_equal(scaled, exact * [[0.5], [2]] + [[1], [2]])


def test_an_8_bit_sum_never_wraps():
    a = np.full((1, 40_000), 255, np.uint8)
    with pytest.raises(ArgumentError, match="int32"):
        GemmNode(1, 1, 40_000, dtype="uint8").reference(a, a.T)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("relu", lambda v: max(v, 0)),
        ("relu6", lambda v: min(max(v, 0), 6)),
        ("sigmoid", lambda v: (1 + math.tanh(v / 2)) / 2),
        ("tanh", math.tanh),
        ("silu", lambda v: v * (1 + math.tanh(v / 2)) / 2),
        ("gelu", lambda v: v * (1 + math.erf(v / math.sqrt(2))) / 2),
        ("hardswish", lambda v: v * min(max(v + 3, 0), 6) / 6),
        (("leaky_relu", 2.5), lambda v: v if v > 0 else 2.5 * v),
        (("clip", -1, 2), lambda v: min(max(v, -1), 2)),
    ],
)
def test_activations_keep_nan_and_do_not_warn(activation, formula):
    values = [-1e4, -7, -2, -0.3, 0, 0.4, 2.5, 9, 1e4]
    node = GemmNode(len(values) + 1, 1, 1, dtype="float64", activation=activation)
    y = node.reference(np.array([*values, np.nan])[:, None], np.ones((1, 1)))[:, 0]
    np.testing.assert_allclose(y, [*map(formula, values), np.nan], rtol=1e-14, atol=1e-14)


def test_an_empty_sum_is_the_bias():
    bias = np.float32([1, 2])
    for node in (GemmNode(1, 2, 0), ConvNode((1, 0, 1), (2, 0, 1)), FullyConnectedNode((1, 0, 3), (2, 0))):
        y = node.reference(np.ones(node.input_shape), np.ones(node.weight_shape), bias)
        assert y.ravel().tolist() == [1, 2]


def test_padding_takes_no_memory():
    node = ConvNode((1, 1, 1, 1), (1, 1, 1, 1), stride=10**9, padding=10**9)
    one = np.ones((1, 1, 1, 1), np.float32)
    tracemalloc.start()
    y = node.reference(one, one)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert y[0, 0].tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert peak < 1 << 20
