"""Chains of light layers, alone and in models."""

import math
import pickle
from contextlib import suppress

import fences
import numpy as np
import oracle
import pytest
from onnx_support import Sketch, assert_close, peer
from shape_steps import with_axes

import cpudispatch as cd
from cpudispatch.cli import main
from cpudispatch.graph.lowering import chains
from cpudispatch.kernels.conv.chain.family import InTurn
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.problem.descriptor import node_key, parse_key, parse_problem
from cpudispatch.runtime import program

BY_LINES = f"jit_{usable_isas()[0]}_1x1_dw"
CHANNELS = 16


def random_chain(seed):
    """Only what happens from line to line varies, so that few kernels are compiled."""
    rng, links = np.random.default_rng(seed), []
    for number in range(rng.integers(2, 7)):
        height, stride, gap = (
            int(rng.choice(options)) for options in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
        )
        padding = [tuple(rng.integers(0, 4, 2).tolist()), (1, 1)]
        kinds = [
            ((CHANNELS, CHANNELS, 1, 1), (stride, 1), [padding[0], (0, 0)], 1, 1),
            ((CHANNELS, 1, height, 3), (stride, 1), padding, (gap, 1), CHANNELS),
            ((CHANNELS, CHANNELS, height, 3), (stride, 1), padding, (gap, 1), 1),
        ]
        links.append((*kinds[rng.integers(2 if number else 3)], [None, "relu6"][rng.integers(2)]))
    for height in range(rng.integers(1, 30), 10_000, 7):
        try:
            return cd.ChainNode((2, height, 8, CHANNELS), links, residual=seed % 2 == 0)
        except cd.Error:  # a kernel is higher than its input
            continue
    raise AssertionError(links)


def operands(node):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(spec.shape, "float32") / 3 for name, spec in node.inputs.items()}


def expected(node, x, weights, bias, residual=None):
    parts = (
        np.split(array, node.starts(name)[1:-1]) for name, array in (("weights", weights), ("bias", bias))
    )
    for layer, own, offsets in zip(node.layers, *parts, strict=True):
        x = oracle.convolve(
            layer, x, own.reshape(layer.weight_shape), offsets, residual if layer.residual else None
        )
    return x


@pytest.fixture(autouse=True)
def threads(monkeypatch):
    """Selection sees one thread, on any machine."""
    monkeypatch.setattr(program, "_SECONDS_PER_THREAD", 1e-30)
    usual = cd.get_num_threads()
    cd.set_num_threads(1)
    yield cd.set_num_threads
    cd.set_num_threads(usual)


@pytest.mark.parametrize("seed", range(30))
def test_each_way_is_right_and_gives_the_same_bits_on_any_threads(seed, threads):
    node = random_chain(seed)
    given = operands(node)
    truth, inputs = expected(node, **given), {"residual": given.get("residual")}
    impls = [impl for impl in cd.rank_impls(node) if impl.target.isa == usable_isas()[0]]
    assert {impl.family.name for impl in impls} == {"layers by lines", "layers in turn", "reference"}
    for impl in impls:
        with fences.around_own_memory(at_end=seed % 4 < 2):
            run, x = (
                impl.prepare(given["weights"], given["bias"]),
                fences.copy(given["x"], at_end=seed % 4 < 2),
            )
            results = [(threads(count), run(x, **inputs))[1] for count in (1, 2, 5)]
        np.testing.assert_allclose(results[0], truth, atol=1e-5 * np.abs(truth).max())
        np.testing.assert_array_equal(results[1:], results[:-1])


def test_it_pickles_has_a_key_and_is_tuned(tmp_path, monkeypatch):
    node = random_chain(2).with_options(zeros=0.5)
    given = operands(node)
    assert parse_key(node_key(node)) == node
    assert parse_problem(node.label, residual=True, zeros=0.5) == node
    run = cd.select_impl(node, priority=BY_LINES).prepare(given.pop("weights"), given.pop("bias"))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(run))(**given), run(**given))
    assert "runs on" in str(cd.explain(node, priority=BY_LINES))
    monkeypatch.setenv("CPUDISPATCH_TUNING", "use")
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(tmp_path / "tuning.json"))
    best = cd.tune(node, budget=0.1)
    assert (cd.select_impl(node).source, cd.select_impl(node).name) == ("tuned", best.name)


@pytest.mark.parametrize(
    ("shape", "links", "words"),
    [
        ((1, 4, 4, 2), [((2, 2, 1, 1),)], "2 to 6 links"),
        ((1, 4, 4, 2), [3, 4], "each of links must be"),
        ((1, 4, 4, 2), [((3, 2, 1, 1),), ((2, 2, 1, 1),)], "has 3 channels"),
        ((1, 4, 2), [((2, 2, 1),)] * 2, "two spatial axes"),
    ],
)
def test_a_bad_chain_is_refused(shape, links, words):
    with pytest.raises(cd.Error, match=words):
        cd.ChainNode(shape, links)


def test_commands_read_a_descriptor_at_another_batch_size(capsys):
    text = "chain:mb1_ic16oc16_ih8kh1@leaky_relu:0.1/g16mb1_ic16oc16_ih8kh3ph1"
    with suppress(SystemExit):
        main(["explain", text, "--batch", "3"])
    assert "ChainNode(input_shape=(3, 8, 8, 16)" in capsys.readouterr().out


def test_the_estimate_chains_only_what_leaves_the_cache():
    links = [((96, 16, 1, 1),), ((96, 1, 3, 3), 1, 1, 1, 96), ((16, 96, 1, 1),)]
    chosen = [
        cd.select_impl(cd.ChainNode((*size, 16), links)).family.name for size in ((1, 7, 7), (64, 112, 112))
    ]
    assert chosen == ["layers in turn", "layers by lines"]


def block(s, x, **options):
    wide = s.node("Relu", s.node("Conv", x, s.normal(32, CHANNELS, 1, 1), s.normal(32)))
    filtered = s.node("Relu", s.node("Conv", wide, s.normal(32, 1, 3, 3), group=32, **options))
    return wide, s.node("Conv", filtered, s.normal(CHANNELS, 32, 1, 1), s.normal(CHANNELS))


@pytest.fixture
def always_chained(monkeypatch):
    monkeypatch.setattr(chains, "leaves_l2", lambda *_: True)
    monkeypatch.setattr(InTurn, "estimate", lambda *_: math.inf)


def chained_layers(report):
    return [1 + [node.operator for node in row.fused].count("Conv") for row in report if row.impl == BY_LINES]


def test_a_model_of_any_size(always_chained):
    s = Sketch()
    x = s.input(s.normal(1, CHANNELS, 1, 1))
    y = s.node("Add", x, block(s, x, pads=[1] * 4)[1])
    y = block(s, y, auto_pad="SAME_LOWER", strides=[2, 2])[1]
    proto = with_axes(s.model(y), "n", CHANNELS, "h", "w")
    model, judge = cd.load(proto), peer(proto)
    for n, h, w in [(1, 9, 12), (1, 16, 9), (1, 13, 16), (3, 1, 10)]:
        feed = {x: s.normal(n, CHANNELS, h, w)}
        assert_close(model.run(None, feed), judge.run(None, feed))
    assert chained_layers(model.explain({x: (1, CHANNELS, 9, 9)})) == [3, 3]


def test_a_tensor_that_another_reads_or_a_priority_ends_a_chain(always_chained):
    s = Sketch()
    wide, y = block(s, s.input(s.normal(1, CHANNELS, 5, 8)), pads=[1] * 4)
    assert chained_layers(s.check(wide, y)) == [2]
    assert chained_layers(s.check(y, priority=f"jit_{usable_isas()[0]}_dw")) == []


def test_the_tuner_sees_a_chain_that_lost(monkeypatch):
    monkeypatch.setattr(chains, "leaves_l2", lambda *_: True)
    s = Sketch()
    proto = s.model(block(s, s.input(s.normal(1, CHANNELS, 5, 8)), pads=[1] * 4)[1])
    found = [(type(node), count) for node, count in cd.onnx.problems(proto)]
    assert found == [(cd.ConvNode, 1)] * 3 + [(cd.ChainNode, 0)]
