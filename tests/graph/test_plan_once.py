"""One plan serves many shapes, whatever came before, and neither planning nor memory grows out of step."""

import cProfile
import pstats

import numpy as np
import onnx
import pytest
from onnx_support import Sketch, assert_close, computing, parse, peer
from shape_steps import CHANNELS, STEPS, with_axes

import cpudispatch as cd
from cpudispatch.compile import progress
from cpudispatch.planning import resources

f32 = np.float32


@pytest.mark.parametrize("seed", range(12))
def test_a_result_does_not_depend_on_the_shapes_before(seed):
    s = Sketch(seed)
    tensors = [s.input(s.normal(1, CHANNELS, 1, 1))]
    for step in (STEPS[seed], *(s.pick(*STEPS) for _ in range(4))):
        tensors.append(step(s, tensors[-1], s.pick(*tensors)))
    proto = with_axes(s.model(tensors[-1]), "n", CHANNELS, "h", "w")
    model, judge = cd.load(proto), peer(proto)
    for _ in range(10):
        feed = {
            tensors[0]: s.normal(
                s.pick(1, 1, 2, 3, 5), CHANNELS, *(s.pick(1, 2, *range(5, 24)) for _ in "hw")
            )
        }
        results = model.run(None, feed)
        np.testing.assert_array_equal(results, cd.load(proto).run(None, feed))
        assert_close(results, judge.run(None, feed), 2e-4)


def test_a_new_shape_in_a_bucket_plans_and_compiles_nothing():
    s = Sketch()
    x = s.node("MatMul", s.input(s.normal(1, 1, 32)), s.normal(32, 32))
    heads = s.node("Transpose", s.node("Reshape", x, [0, 0, 4, 8]), perm=[0, 2, 1, 3])
    scores = s.node("MatMul", heads, s.node("Transpose", heads, perm=[0, 1, 3, 2]))
    model = cd.load(with_axes(s.model(s.node("MatMul", s.node("Softmax", scores), heads)), 1, "tokens", 32))
    model.run(None, {"input0": s.normal(1, 40, 32)})
    before = model._resources.planning_seconds, progress.seconds
    for tokens in range(5, 65):
        assert model.run(None, {"input0": s.normal(1, tokens, 32)})[0].shape == (1, 4, tokens, 8)
    assert (model._resources.planning_seconds, progress.seconds) == before
    assert model.run(None, {"input0": s.normal(1, 0, 32)})[0].shape == (1, 4, 0, 8)


def test_any_number_of_rows_shares_one_copy_of_the_weights():
    w = Sketch().normal(512, 1536)
    model = cd.load(parse("(float[n, 512] x) => (y) { y = MatMul(x, w) }", w=w))
    for rows in (1, 2, 4, 9, 100, 700):
        model.run(None, {"x": np.ones((rows, 512), f32)})
    assert w.nbytes <= model._resources.nbytes < 1.2 * w.nbytes


def test_weights_that_are_made_from_sizes_count_against_the_budget(monkeypatch):
    monkeypatch.setattr(resources, "SPARE_BYTES", 4 << 20)
    text = """(float[1, n] x) => (y) {
        n = Shape <start = 1> (x)  both = Concat <axis = 0> (n, n)
        ones = ConstantOfShape <value = float[1] {1}> (both)  upper = Trilu(ones)  y = MatMul(x, upper)
    }"""
    model = cd.load(parse(text))
    for length in range(500, 560):
        np.testing.assert_array_equal(
            model.run(None, {"x": np.ones((1, length), f32)})[0][0], np.arange(length) + 1
        )
    assert model._resources.nbytes < 8 << 20


def test_saving_over_a_models_file_does_not_change_it(tmp_path):
    table, path = Sketch().normal(3000, 400), tmp_path / "model.onnx"
    onnx.save(parse("(int64[n] i) => (y) { y = Gather(table, i) }", table=table), path)
    model = cd.load(path)
    path.write_bytes(b"")
    np.testing.assert_array_equal(model.run(None, {"i": np.array([2999, 5])})[0], table[[2999, 5]])


def branches(s, x, count):
    return s.node("Concat", *(s.node("Conv", x, s.normal(8, 8, 1, 1)) for _ in range(count)), axis=1)


def chain(s, x, count, operator, operand):
    for _ in range(count):
        x = s.node(operator, x, operand)
    return x


@pytest.mark.parametrize(
    "form",
    [
        branches,
        lambda s, x, count: chain(s, x, count, "ConvTranspose", np.ones((8, 8, 1, 1), f32)),
        lambda s, x, count: chain(s, s.node("Conv", x, s.normal(8, 8, 1, 1)), count, "Mul", f32(1.001)),
        lambda s, x, count: chain(s, x, count, "Add", x),
        lambda s, x, count: s.node("Add", x, chain(s, s.normal(8, 4, 4), count, "Sub", f32(1))),
    ],
)
def test_loading_grows_in_step_with_the_graph(form):
    """Function calls are counted, since time is noisy."""
    calls = []
    for count in (3, 300, 1200):
        s = Sketch()
        proto = s.model(form(s, s.input(s.normal(1, 8, 4, 4)), count))
        with cProfile.Profile() as profile:
            cd.load(proto)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] < 4.5 * calls[1]


def test_the_body_of_a_loop_runs_on_kernels():
    text = """(float[1, 4, 6, 6] x) => (y) {
        y = Loop(turns, "", x) <body = b (int64 i, bool c, a) => (bool d, e) {
            d = Identity(c)  t = Conv <pads = [1, 1, 1, 1]> (a, w)  e = Tanh(t)
        }>
    }"""
    proto, feed = parse(text, turns=3, w=Sketch().normal(4, 4, 3, 3) / 6), {"x": Sketch(1).normal(1, 4, 6, 6)}
    model = cd.load(proto)
    assert_close(model.run(None, feed), peer(proto).run(None, feed))
    assert "Conv Tanh" in computing(model.profile(feed))


def test_a_detectors_tail_is_one_native_plan():
    s = Sketch()
    boxes, scores = s.input(s.normal(50, 4)), s.input(s.normal(50))
    places = s.node("Squeeze", s.node("NonZero", s.node("Greater", scores, 0.0)), [0])
    boxes, scores = (s.node("Gather", x, places) for x in (boxes, scores))
    scores, best = s.node("TopK", scores, s.node("Min", s.node("Shape", scores), [20]), outputs=2)
    boxes = s.node("Unsqueeze", s.node("Gather", boxes, best), [0])
    kept = s.node("NonMaxSuppression", boxes, s.node("Unsqueeze", scores, [0, 1]), [2**63 - 1], [0.1])
    proto = s.model(kept, scores)
    model = cd.load(proto)
    for shift in (0, -9, -1.5, 9):
        feed = s.feed | {"input1": s.feed["input1"] + f32(shift)}
        assert_close(model.run(None, feed), peer(proto).run(None, feed))
    assert len(model._resources.plans) == 1 and "ref_any" not in {row.impl for row in model.explain()}


def test_a_profile_opens_with_the_operators_and_shows_the_planning():
    s = Sketch()
    model = cd.load(s.model(chain(s, s.input(s.normal(1, 8, 4, 4)), 3, "Conv", s.normal(8, 8, 1, 1))))
    report = model.profile(s.feed)
    opening = str(report).partition("\n\n")[0].splitlines()
    assert opening[1].split() == ["operator", "nodes", "ms", "share"]
    assert ["Conv", "3"] in [line.split()[:2] for line in opening]
    assert "planning" in opening[-1] and "compiling" in opening[-1] and report.to_json()["planning_ms"] > 0


@pytest.mark.parametrize(
    ("kind", "dtype", "operator"), [("float", f32, "MatMul"), ("int8", np.int8, "MatMulInteger")]
)
def test_the_depth_of_a_product_with_weights_may_be_symbolic(kind, dtype, operator):
    model = cd.load(
        parse(f"({kind}[2, 17, n] x) => (y) {{ y = {operator}(x, w) }}", w=np.ones((4, 5), dtype))
    )
    np.testing.assert_array_equal(
        model.run(None, {"x": np.ones((2, 17, 4), dtype)})[0], np.full((2, 17, 5), 4)
    )
