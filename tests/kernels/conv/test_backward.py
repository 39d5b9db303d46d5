"""The gradients of convolutions: every family, what is chosen, outliers, thread counts and the front ends."""

import pickle
from dataclasses import replace

import numpy as np
import oracle
import pytest
from backward_cases import NODES, BackwardCase, gradients
from samples import best_impls

import cpudispatch as cd
from cpudispatch.problem.descriptor import node_key, parse_key, parse_problem
from cpudispatch.runtime import program

LAST = {"channels_last": True}
LAYERS = {
    "3x3": cd.ConvNode((2, 9, 11, 19), (21, 19, 3, 3), padding=1, **LAST),
    "1x1": cd.ConvNode((2, 9, 5, 7), (16, 9, 1, 1)),
    "depthwise": cd.ConvNode((2, 9, 11, 19), (19, 1, 3, 3), 2, 1, groups=19, **LAST),
    "1-D": cd.ConvNode((2, 6, 30), (4, 3, 4), 1, [(5, 0)], groups=2, dtype="float64"),
    "3-D": cd.ConvNode((1, 2, 5, 6, 7), (8, 2, 2, 3, 3), (1, 2, 3), 1, (2, 1, 1)),
    "transposed": cd.ConvTransposeNode((2, 5, 6, 8), (8, 5, 3, 3), 2, 1, output_padding=1, **LAST),
    "no adjoint": cd.ConvTransposeNode((1, 2, 6), (2, 8, 2), dilation=3, output_padding=2),
    "empty batch": cd.ConvNode((0, 2, 6), (3, 2, 2)),
}
each_kind = pytest.mark.parametrize("kind", NODES)


@each_kind
@pytest.mark.parametrize("name", LAYERS)
def test_every_family_is_right(name, kind):
    case = BackwardCase.random(kind(LAYERS[name]), np.random.default_rng(0))
    for impl in best_impls(case.node):
        case.check(impl, case.prepare(impl)())


@pytest.mark.parametrize("name", ["3x3", "3-D", "transposed"])
def test_the_tests_own_gradients_are_adjoint_to_the_layer(name):
    layer = LAYERS[name].with_options(dtype="float64", weight_dtype="float64")
    case = BackwardCase.random(cd.ConvBackwardDataNode(layer), np.random.default_rng(0))
    dx, dw = gradients(layer, case.x, case.w, case.dy)
    loss = np.vdot(layer.reference(case.x, case.w), case.dy)
    assert [np.vdot(dx, case.x), np.vdot(dw, case.w)] == pytest.approx([loss, loss], rel=1e-10)


@each_kind
@pytest.mark.parametrize(
    ("weights", "groups", "word"),
    [((64, 64, 3, 3), 1, "_winograd"), ((256, 64, 1, 1), 1, "_1x1"), ((64, 1, 3, 3), 64, "_dw")],
)
def test_usual_layers_get_their_own_family(kind, weights, groups, word):
    node = kind(cd.ConvNode((8, 28, 28, 64), weights, padding="same", groups=groups, **LAST))
    assert cd.select_impl(node).name.endswith(word)
    assert "winograd" not in cd.select_impl(node.with_options(strict=True)).name
    assert node.label in cd.explain(node)


@pytest.mark.parametrize("value", [1e8, 1e30, np.inf, np.nan])
def test_an_outlier_on_the_rim_leaves_the_taps_that_miss_it_alone(value):
    case = BackwardCase.random(cd.ConvBackwardWeightsNode(LAYERS["3x3"]), np.random.default_rng(0))
    case.x[1, 0, 0, 17] = value
    (impl,) = [impl for impl in best_impls(case.node) if "winograd" in impl.name]
    dw = case.prepare(impl)()
    replace(case, is_uneven=True).check(impl, dw)
    np.testing.assert_allclose(dw[:, :, 2], case.expected[:, :, 2], atol=1e-3)


@pytest.mark.parametrize(
    ("weights", "groups"), [((48, 48, 3, 3), 1), ((16, 48, 1, 1), 1), ((48, 1, 3, 3), 48)]
)
def test_the_bits_do_not_depend_on_the_thread_count(weights, groups, monkeypatch):
    monkeypatch.setattr(program, "_SECONDS_PER_THREAD", 1e-30)
    node = cd.ConvBackwardWeightsNode(cd.ConvNode((6, 28, 28, 48), weights, 1, "same", 1, groups, **LAST))
    case, usual, results = BackwardCase.random(node, np.random.default_rng(0)), cd.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            cd.set_num_threads(threads)
            results.append(case.prepare(cd.select_impl(node))().tobytes())
    finally:
        cd.set_num_threads(usual)
    assert len(set(results)) == 1


@each_kind
@pytest.mark.parametrize("name", ["3x3", "transposed"])
def test_nodes_and_primitives_survive_text_and_pickles(name, kind):
    node = kind(LAYERS[name])
    assert (
        parse_key(node_key(node))
        == parse_problem(node.label, **LAST)
        == pickle.loads(pickle.dumps(node))
        == node
    )
    case, impl = BackwardCase.random(node, np.random.default_rng(0)), cd.select_impl(node)
    constants, inputs = ([case.w], [case.dy]) if node.has_weights else ([], [case.x, case.dy])
    case.check(impl, pickle.loads(pickle.dumps(impl.prepare(*constants)))(*inputs))
    cd.testing.check(impl)
    assert cd.testing.prepared(impl)().shape == node.output_shape


@each_kind
def test_the_tuner_measures_them(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.delenv("CPUDISPATCH_TUNING", raising=False)
    node = kind(LAYERS["1x1"])
    cd.tune(node, budget=0.2)
    assert cd.select_impl(node).source == "tuned"


@pytest.mark.parametrize("name", ["3x3", "1-D", "transposed", "empty batch"])
def test_one_call(name):
    layer = LAYERS[name]
    case = BackwardCase.random(cd.ConvBackwardDataNode(layer), np.random.default_rng(0))
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups, layer.channels_last
    options = {"transposed": True, "output_padding": 1} if layer.is_transposed else {}
    dbias = layer.with_channels_last(case.dy).reshape(-1, layer.out_channels).sum(0, "float64")
    expected = (*gradients(layer, case.x, case.w, case.dy), dbias)
    for found, wanted in zip(
        cd.conv_backward(case.x, case.w, case.dy, *geometry, **options), expected, strict=True
    ):
        assert found.dtype == layer.dtype
        oracle.assert_close(found, wanted, 1e-5, name)


def test_bad_arguments_are_named():
    x, w = np.ones((1, 2, 5), "float32"), np.ones((3, 2, 2), "float32")
    with pytest.raises(cd.Error, match=r"dy must have the shape .* \(1, 3, 4\)"):
        cd.conv_backward(x, w, x)
    with pytest.raises(cd.Error, match="without an activation"):
        cd.ConvBackwardDataNode(cd.ConvNode(x.shape, w.shape, activation="relu"))
    with pytest.raises(cd.Error, match="one float type"):
        cd.ConvBackwardWeightsNode(cd.ConvNode(x.shape, w.shape, dtype="int8"))
    with pytest.raises(cd.Error, match="forward must be"):
        cd.ConvBackwardWeightsNode(cd.GemmNode(1, 2, 3))
    with pytest.raises(cd.Error, match="takes no bias"):
        cd.select_impl(cd.ConvBackwardDataNode(cd.ConvNode(x.shape, w.shape))).prepare(w, np.ones(3))
