"""Nodes: normal forms, derived sizes, and refusals."""

import dataclasses
import math
import pickle

import numpy as np
import pytest

from cpudispatch.base.dtypes import as_dtype, result_dtype, sum_dtype
from cpudispatch.errors import ArgumentError, ArgumentTypeError
from cpudispatch.problem import ConvNode, ConvTransposeNode, FullyConnectedNode, GemmNode

X, W = (1, 4, 8, 8), (6, 4, 3, 3)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"padding": 1}, {"padding": "same"}),
        ({"padding": [1, (1, 1)]}, {"padding": np.ones((2, 2), np.int8)}),
        ({"padding": "valid"}, {}),
        ({"stride": 2, "padding": "same"}, {"stride": np.int64(2), "padding": [(0, 1), (0, 1)]}),
        ({"stride": 2, "padding": 1}, {"stride": 2, "padding": [(1, 0), (1, 0)]}),
        ({"dtype": ">f4", "weight_dtype": np.float32}, {}),
        ({"activation": ("clip", 0, 6)}, {"activation": "relu6"}),
        ({"activation": ["clip", -0.0, math.inf]}, {"activation": ("leaky_relu", 0)}),
    ],
)
def test_two_spellings_are_one_node(one, other):
    assert len({ConvNode(X, W, **one), ConvNode(list(X), np.array(W), **other)}) == 1


def test_every_argument_tells_nodes_apart():
    changes = {"stride": 2, "padding": 1, "dilation": 2, "dtype": "float64", "weight_dtype": "float16"}
    changes |= {"channels_last": True, "activation": "relu", "residual": True, "strict": True}
    base = ConvNode((1, 8, 8, 8), (8, 8, 3, 3))
    nodes = {dataclasses.replace(base, **{name: value}) for name, value in changes.items()}
    nodes |= {base, dataclasses.replace(base, constant_weights=False)}
    assert len(nodes) == len(changes) + 2


@pytest.mark.parametrize(
    ("node", "output_shape", "flops"),
    [
        (ConvNode((2, 9, 4), (6, 2, 3), 2, 1, 2, 2, channels_last=True), (2, 4, 6), 2 * 48 * 6),
        (ConvNode((0, 4, 8, 8), W), (0, 6, 6, 6), 0),
        (ConvNode((1, 1, 2**31 + 8), (1, 1, 1)), (1, 1, 2**31 + 8), 2**32 + 16),
        (ConvTransposeNode((1, 4, 5), (4, 3, 3), 2, 1, groups=2, output_padding=1), (1, 6, 10), 2 * 20 * 9),
        (ConvTransposeNode((1, 1, 5, 5), (1, 1, 1, 4), 3, "same"), (1, 1, 15, 15), 200),
        (GemmNode(2, 3, 4, batch=5, dtype="bfloat16", transpose_a=True), (5, 2, 3), 240),
        (FullyConnectedNode((2, 3, 4), (5, 12), activation=("clip", 1, 2)), (2, 5), 240),
    ],
)
def test_sizes_and_copies(node, output_shape, flops):
    assert (node.output_shape, node.flops) == (output_shape, flops)
    assert {node} == {pickle.loads(pickle.dumps(node)), dataclasses.replace(node), eval(repr(node))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        node.activation = "relu"


def test_a_product_knows_its_stored_shapes():
    node = GemmNode(2, 3, 4, batch=(5,), transpose_a=True, transpose_b=True)
    assert (node.input_shape, node.weight_shape) == ((5, 4, 2), (5, 3, 4))
    assert dataclasses.replace(node, is_rhs_constant=True).weight_shape == (3, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"groups": 0}, ArgumentError, "groups must be at least 1, got 0"),
        ({"groups": 2}, ArgumentError, "has 4 channels"),
        ({"groups": 4, "weight_shape": (6, 1, 3, 3)}, ArgumentError, "must divide"),
        ({"dilation": 3 * 10**9}, ArgumentError, "dilation must be at most"),
        ({"dilation": 3e9}, ArgumentTypeError, "dilation must be an integer"),
        ({"dilation": 4}, ArgumentError, "larger than the padded input"),
        ({"stride": (1, 1, 1)}, ArgumentError, "stride"),
        ({"stride": True}, ArgumentTypeError, "stride"),
        ({"padding": 10**6}, ArgumentError, "output .* too large"),
        ({"padding": -1}, ArgumentError, "padding"),
        ({"padding": "full"}, ArgumentError, "padding"),
        ({"padding": [(1, 2, 3), 1]}, ArgumentError, "padding"),
        ({"input_shape": (4, 8)}, ArgumentError, "input_shape"),
        ({"input_shape": (1, 4, -8, 8)}, ArgumentError, "input_shape"),
        ({"input_shape": (0, 4, 2**30, 2**30)}, ArgumentError, "too large"),
        ({"input_shape": "1488"}, ArgumentTypeError, "input_shape"),
        ({"weight_shape": (6, 4, 0, 3)}, ArgumentError, "weight_shape"),
        ({"dtype": "U3"}, ArgumentTypeError, "dtype"),
        ({"weight_dtype": "floot"}, ArgumentTypeError, "weight_dtype"),
        ({"strict": "no"}, ArgumentTypeError, "strict"),
        ({"activation": "swish"}, ArgumentError, "activation"),
        ({"activation": np.tanh}, ArgumentTypeError, "activation"),
        ({"activation": ("clip", 2, 1)}, ArgumentError, "low <= high"),
        ({"activation": ("leaky_relu", math.nan)}, ArgumentError, "NaN"),
        ({"activation": "tanh", "dtype": "int64"}, ArgumentError, "int64"),
    ],
)
def test_a_bad_convolution_names_the_argument(arguments, error, cause):
    with pytest.raises(error, match=cause):
        ConvNode(**{"input_shape": X, "weight_shape": W} | arguments)


def test_bad_nodes_of_other_kinds():
    with pytest.raises(ArgumentError, match="output_padding"):
        ConvTransposeNode((1, 1, 4), (1, 1, 3), 2, output_padding=2)
    with pytest.raises(ArgumentError, match="no output"):
        ConvTransposeNode((1, 1, 4), (1, 1, 3), padding=3)
    with pytest.raises(ArgumentError, match="k must be at least 0"):
        GemmNode(1, 1, -1)
    with pytest.raises(ArgumentError, match=r"\(out, 12\)"):
        FullyConnectedNode((2, 3, 4), (5, 4))


@pytest.mark.parametrize(
    "types",
    [
        "uint8 float32 float32 float32",
        "float64 float32 float64 float64",
        "uint8 int8 int32 int32",
        "int16 int8 int16 int16",
        "float16 float16 float16 float32",
        "bfloat16 uint8 bfloat16 float32",
        "bfloat16 float16 float32 float32",
        "bfloat16 int64 float64 float64",
    ],
)
def test_result_and_sum_types(types):
    a, b, result, total = map(as_dtype, types.split())
    assert result_dtype(a, b) == result_dtype(b, a) == result
    assert sum_dtype(a, b) == total


@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (3, 1), (4, 2), (2, 3)])
def test_an_empty_axis_with_same_padding_can_be_copied(taps, stride):
    node = ConvNode((1, 2, 0, 5), (3, 2, taps, 1), stride, "same")
    assert node.output_size[0] == 0
    assert dataclasses.replace(node, activation="relu").output_shape == node.output_shape
