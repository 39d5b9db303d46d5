"""Nodes whose output has 8 bits."""

import pickle

import numpy as np
import oracle
import pytest

import cpudispatch as cd
from cpudispatch.problem.descriptor import node_key, parse_key

BYTES = {"dtype": "uint8", "weight_dtype": "int8", "output_dtype": "uint8"}
LAST = {"channels_last": True, "residual": True, "activation": "relu6", **BYTES}
NODES = {
    "3x3": cd.ConvNode((1, 9, 10, 18), (37, 18, 3, 3), padding=1, **LAST),
    "channels first": cd.ConvNode(
        (1, 3, 9, 70), (20, 3, 3, 3), residual=True, **BYTES | {"output_dtype": "int8"}
    ),
    "depthwise": cd.ConvNode((1, 9, 9, 35), (35, 1, 3, 3), padding=1, groups=35, **LAST),
    "transposed": cd.ConvTransposeNode((1, 5, 5, 8), (8, 9, 3, 3), 2, **LAST),
    "product": cd.GemmNode(
        20,
        70,
        4000,
        dtype="uint8",
        rhs_dtype="int8",
        is_rhs_constant=True,
        residual=True,
        output_dtype="int8",
    ),
}


def draw(shape, dtype):
    return np.random.default_rng(shape).integers(0, 256, shape, "uint8").view(dtype)


@pytest.mark.parametrize("node", NODES.values(), ids=NODES)
def test_every_implementation_gives_the_bits_of_the_reference(node):
    x, w = draw(node.input_shape, node.dtype), draw(node.weight_shape, node.weight_dtype)
    residual, each = draw(node.output_shape, node.output_dtype), np.linspace(1, 2, node.out_channels)
    keywords = {"input_zero_point": 120, "scale": each * 2e-4 / node.depth**0.5, "output_zero_point": 7}
    keywords |= {"output_scale": 0.03, "residual_scale": 0.004, "residual_zero_point": 100}
    runs = [impl.prepare(w, each, **keywords) for impl in oracle.every_impl(node)]
    *results, expected = (run(x, residual=residual) for run in [pickle.loads(pickle.dumps(runs[0])), *runs])
    assert runs[-1].impl.name == "ref_any"
    assert len(np.unique(expected)) > 100
    for y in results:
        np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize("priority", [None, "ref_any"])
def test_halves_go_to_the_even_side_before_the_zero_point_and_the_rest_saturates(priority):
    node = cd.FullyConnectedNode((1, 1), (8, 1), **BYTES)
    weights, scale = np.int8([[1, 3, 5, -1, -3, 127, -128, 1]]).T, [0.5] * 5 + [3, 3, 1e38]
    run = cd.select_impl(node, priority=priority).prepare(weights, scale=scale, output_zero_point=11)
    assert run(np.uint8([[1]])).tolist() == [[11, 13, 13, 11, 9, 255, 0, 255]]


def test_the_output_type_is_part_of_a_node():
    node = NODES["3x3"]
    assert node != node.with_options(output_dtype=None) != node.with_options(output_dtype="int8")
    assert node.with_options(activation=None).output_dtype == np.uint8
    assert parse_key(node_key(node)) == pickle.loads(pickle.dumps(node)) == node


def test_what_cannot_be_requantized_is_refused_by_name():
    with pytest.raises(cd.Error, match="output_dtype must be float32 for float32 times float32, got uint8"):
        cd.GemmNode(2, 2, 2, output_dtype="uint8")
    weights = np.ones((2, 2), "int8")
    plain, narrow = (
        cd.FullyConnectedNode((1, 2), (2, 2), **BYTES | {"output_dtype": t}) for t in (None, "int8")
    )
    for node, keywords, cause in [
        (plain, {"output_zero_point": 3}, "output_zero_point needs a node with an 8-bit output_dtype"),
        (narrow, {"output_zero_point": 128}, "output_zero_point must be from -128 to 127"),
        (narrow, {"output_scale": 0.0}, "output_scale must be a positive"),
        (narrow, {"residual_scale": [1, 2]}, "residual_scale must be a scalar"),
    ]:
        with pytest.raises(cd.Error, match=cause):
            cd.select_impl(node).prepare(weights, **keywords)
