"""Descriptors and keys: every spelling, the round trips, and a seeded fuzz."""

import random

import pytest

from cpudispatch.errors import ArgumentError
from cpudispatch.problem import ConvNode, ConvTransposeNode, FullyConnectedNode, GemmNode, networks
from cpudispatch.problem.descriptor import node_key, parse_key, parse_problem

GROUPED = ConvNode((2, 32, 28, 28), (64, 8, 3, 3), padding=1, groups=4)
SPELLINGS = {
    "mb2_g4ic32oc64_ih28oh28kh3sh1dh0ph1_iw28ow28kw3sw1dw0pw1": GROUPED,
    "g4mb2_ic32oc64_ih28oh28kh3sh1dh0ph1_iw28ow28kw3sw1dw0pw1": GROUPED,
    'g4ic32ih28oc64oh28kh3n"res2:conv1*3"': GROUPED,
    " g4ic32oc64ih28kh3ph1_nfirst\r\n": GROUPED,
    "mb1ic3oc8_ih64oh32kh7sh2ph3": ConvNode((1, 3, 64, 64), (8, 3, 7, 7), 2, 3),
    "mb1ic3oc8_ih28oh14kh1sh2": ConvNode((1, 3, 28, 28), (8, 3, 1, 1), 2),
    "mb1ic3oc8_iw20ow20kw3dw1pw4": ConvNode((1, 3, 20), (8, 3, 3), padding=[(4, 0)], dilation=2),
    "mb1ic3oc8_id5kd2": ConvNode((1, 3, 5, 5, 5), (8, 3, 2, 2, 2)),
    "deconv:g2mb1ic4oc6_iw9ow18kw3sw2pw1": ConvTransposeNode(
        (1, 4, 9), (4, 3, 3), 2, 1, 1, 2, output_padding=1
    ),
    "mb8ic512oc100": FullyConnectedNode((8, 512), (100, 512)),
    "mb8ic4ih3iw2oc10": FullyConnectedNode((8, 4, 3, 2), (10, 24)),
    "128x768:768x3072": GemmNode(128, 3072, 768),
    '12x32x64:12x64x16:12x32x16_n"attention"': GemmNode(32, 16, 64, batch=12),
    "2x4x32x64:1x1x64x16": GemmNode(32, 16, 64, batch=(2, 4), is_rhs_constant=True),
    "1x4x3x5:2x1x5x7": GemmNode(3, 7, 5, batch=(2, 4)),
    "m3n7k5": GemmNode(3, 7, 5),
    "b2m3n7k5": GemmNode(3, 7, 5, batch=2),
}


@pytest.mark.parametrize("text", SPELLINGS)
def test_spellings(text):
    node = parse_problem(text)
    assert node == SPELLINGS[text]
    assert parse_problem(node.descriptor, transposed=isinstance(node, ConvTransposeNode)) == node


def test_end_padding_is_symmetric_where_that_fits():
    assert parse_problem("ic3oc8_iw64ow32kw7sw2pw3").padding == ((3, 3),)


def test_options_reach_every_kind():
    options = {"channels_last": True, "weight_dtype": "int8", "constant_weights": True, "strict": True}
    assert parse_problem("mb1ic3oc8iw5kw1", **options).input_shape == (1, 5, 3)
    assert parse_problem("mb1ic3iw5oc8", **options).input_shape == (1, 5, 3)
    assert parse_problem("2x3:3x4", **options) == GemmNode(2, 4, 3, rhs_dtype="int8", is_rhs_constant=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected one like"),
        ("*x64:64x8", "expected one like"),
        ("mb1ic3_ih8kh2", "ic and oc"),
        ("ic3oc3ih8oh8", "needs kh"),
        ("ic3oc3ic4", "twice"),
        ("ic3oc3zz4", "'zz'"),
        ("g0ic3oc3ih8kh1", "g must be at least 1"),
        ("g2ic3oc4ih8kh1", "must divide"),
        ("ic3oc3ih8oh2kh1ph0", "too small"),
        ("ic3oc3ih8kh1ph-1", "ph must be at least 0"),
        ("2x3:4x5", "3 columns"),
        ("2x2x3:3x3x5", "broadcast"),
        ("2x3:3x5:2x6", "result is 2x5"),
        ("9" * 5000, "at most 1000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_descriptor_names_the_cause(text, cause):
    with pytest.raises(ArgumentError, match=cause):
        parse_problem(text)


def random_node(rng):
    def sizes(count, low, high):
        return [rng.randint(low, high) for _ in range(count)]

    def switches(*names):
        return {name: rng.random() < 0.5 for name in names}

    dtype, other = rng.choices(["float32", "float64", "bfloat16", "uint8"], k=2)
    common = {
        "dtype": dtype,
        "activation": rng.choice([None, "gelu", ("leaky_relu", 0.1), ("clip", None, 1e-9)]),
    }
    kind, rank, groups = rng.randrange(4), rng.randint(1, 3), rng.randint(1, 3)
    if kind == 0:
        flags = switches("is_rhs_constant", "transpose_a", "transpose_b", "residual")
        return GemmNode(*sizes(3, 0, 3), batch=sizes(rank - 1, 0, 2), rhs_dtype=other, **flags, **common)
    common |= {"weight_dtype": other} | switches("channels_last", "constant_weights")
    if kind == 1:
        return FullyConnectedNode([3] + [2] * 2 * rank, (5, 4**rank), **common)
    shape = [rng.randint(0, 2), *sizes(rank, 7, 9)]
    shape.insert(rank + 1 if common["channels_last"] else 1, 2 * groups)
    stride, dilation, padding = sizes(rank, 1, 4), sizes(rank, 1, 3), [sizes(2, 0, 3) for _ in range(rank)]
    arguments = (shape, (2 * groups, 2, *sizes(rank, 1, 3)), stride, padding, dilation, groups)
    common |= switches("residual", "strict")
    if kind == 2:
        return ConvNode(*arguments, **common)
    extra = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    return ConvTransposeNode(*arguments, output_padding=extra, **common)


def test_keys_are_lossless():
    rng = random.Random(0)
    for _ in range(2000):
        node = random_node(rng)
        assert parse_key(node_key(node)) == node


def test_mutated_text_gives_a_node_or_our_error():
    rng = random.Random(1)
    pieces = [*"0123456789x:_-n* \0٣", "ih", "kd", "pw", "g", "oc", "9" * 30, "float16", "relu", ""]
    accepted = 0
    for _ in range(6000):
        parse, text = rng.choice(
            [(parse_problem, rng.choice([*SPELLINGS])), (parse_key, node_key(random_node(rng)))]
        )
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(pieces) + text[at + rng.randint(0, 2) :]
        try:
            node = parse(text)
        except ArgumentError:
            continue
        assert parse_key(node_key(node)) == node
        accepted += 1
    assert accepted > 200


@pytest.mark.parametrize(
    ("name", "convolutions", "giga_multiplications"),
    [("resnet18", 20, 1.81), ("resnet50", 53, 4.09), ("vgg16", 13, 15.35), ("mobilenet_v2", 52, 0.30)],
)
def test_networks_have_their_known_size(name, convolutions, giga_multiplications):
    layers = networks.layers(name, channels_last=True)
    assert sum(count for _, count in layers) == convolutions
    assert round(sum(node.flops * count for node, count in layers) / 2e9, 2) == giga_multiplications
