"""What `fft_any` promises with long filters. The tests that walk the registry try it on short ones."""

import pickle
from dataclasses import replace

import numba
import numpy as np
import oracle
import pytest
import scipy.signal
from cases import FFT_ERROR, Case
from onnx import TensorProto, helper, numpy_helper

import cpudispatch as cd
from cpudispatch.kernels.conv.fft import overlap_save
from cpudispatch.kernels.conv.fft.family import FftPlan

LONG = cd.ConvNode((1, 1, 200_000), (1, 1, 4097))


def fft(node, *sizes):
    impl = cd.select_impl(node, priority=["fft_any"])
    assert impl.name == "fft_any"
    return replace(impl, plan=FftPlan.of(sizes)) if sizes else impl


def long_operands():
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32) for shape in (LONG.input_shape, LONG.weight_shape))
    return x, w, scipy.signal.fftconvolve(np.float64(x), np.float64(w[..., ::-1]), "valid")


def test_it_is_chosen_for_long_filters_only_and_never_when_strict():
    image = cd.ConvNode((1, 1, 512, 512), (1, 1, 127, 127), padding="same")
    for node in (LONG, image):
        assert cd.select_impl(node).type == cd.ImplDescType.fft_any == cd.ImplDescType.any | 1 << 30
        assert "strict=True" in cd.explain(replace(node, strict=True)).refusals["fft_any"]
    for shapes in [((1, 1, 200_000), (1, 1, 33)), ((1, 3, 224, 224), (64, 3, 11, 11))]:
        assert cd.select_impl(cd.ConvNode(*shapes)).is_native


def test_every_block_size_gives_the_same_sums(monkeypatch):
    monkeypatch.setattr(overlap_save, "_ITEM_ELEMENTS", 100)
    random = np.random.default_rng(0)
    for _ in range(40):
        node = oracle.random_node(random, dtype="float64")
        case, spans = Case.random(node, random), overlap_save.spans_of(node)
        for shift in (-1, 0):
            impl = fft(node, *(max(span.whole + shift, span.length) for span in spans))
            case.check(impl, case.prepare(impl)())
        impl = fft(node, *(span.length + span.outputs // 3 for span in spans))
        case.check(impl, case.prepare(impl)())


@pytest.mark.parametrize("size", [12_288, 12_304, 12_305, 19_200])
def test_long_blocks_of_several_channels(size):
    node = cd.ConvNode((2, 30_000, 4), (6, 2, 5), 3, 7, 100, 2, channels_last=True)
    case, impl = Case.random(node, np.random.default_rng(0)), fft(node, size)
    case.x[1, 4000, 3] = np.inf
    case.check(impl, case.prepare(impl)())


@pytest.mark.parametrize("shapes", [((100_000,), (20_000,)), ((300, 300), (127, 127))], ids=str)
@pytest.mark.parametrize("kind", ["noise", "constant", "alternating", "spike"])
def test_the_error_bound_holds(shapes, kind):
    def draw(shape):
        places = np.indices(shape).sum(axis=0)
        values = {
            "noise": np.random.default_rng(0).standard_normal(shape),
            "constant": np.full(shape, 0.7),
            "alternating": 0.7 * (-1) ** places,
            "spike": np.where(places == 0, 1, 1e-9),
        }
        return np.float32(values[kind])[None, None]

    x, w = draw(shapes[0]), draw(shapes[1])
    expected = scipy.signal.fftconvolve(np.float64(x), np.float64(np.flip(w)), "valid")
    error = abs(cd.conv(x, w, impl="fft_any") - expected).max()
    assert error <= FFT_ERROR * np.finfo("float32").eps * abs(x).max() * abs(w).sum()


@pytest.mark.parametrize("odd_weight", [1, 0, np.inf, np.nan])
def test_values_that_are_not_finite_give_what_plain_sums_give(odd_weight):
    node = cd.ConvNode((1, 2, 400), (2, 2, 9), dilation=2)
    case = Case.random(node, np.random.default_rng(0))
    case.x[0, 0, [20, 100, 104, 200, 202, 300]] = np.nan, np.inf, np.inf, np.inf, -np.inf, 0
    case.w[0, 0, 4] = odd_weight
    assert {np.inf, -np.inf} < set(case.expected.flat) and np.isfinite(case.expected).sum() > 300
    for impl in (fft(node), fft(node, 64)):
        case.check(impl, case.prepare(impl)())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_spectrum_may_overflow_where_no_sum_does(dtype):
    huge = np.finfo(dtype).max / 2
    x, w = np.full((1, 1, 500), huge, dtype), np.full((1, 1, 64), 1 / 64, dtype)
    np.testing.assert_allclose(cd.conv(x, w, impl="fft_any"), huge, rtol=1e-6)


def test_prepare_keeps_the_spectrum_and_threads_change_no_bit(monkeypatch):
    x, w, expected = long_operands()
    run = cd.select_impl(LONG).prepare(w)
    oracle.assert_close(pickle.loads(pickle.dumps(run))(x), expected, 2e-6)
    monkeypatch.setattr(overlap_save.Filters, "__init__", None)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(overlap_save, "get_num_threads", lambda threads=threads: threads)
        results.append(run(x))
    np.testing.assert_array_equal(*results)


def test_an_error_in_any_thread_reaches_the_caller():
    def work(box):
        if box == 5:
            raise MemoryError

    with pytest.raises(MemoryError):
        overlap_save._share(work, iter(range(50)), 3)


def test_inside_numba():
    x, w, expected = long_operands()
    oracle.assert_close(numba.njit(lambda run, x: run(x))(fft(LONG).prepare(w), x), expected, 2e-6)


@pytest.mark.parametrize("strict", [False, True])
def test_inside_a_model_of_any_length(strict):
    x, w, expected = long_operands()
    nodes = [
        helper.make_node("Neg", ["x"], ["a"]),
        helper.make_node("Conv", ["a", "w"], ["b"]),
        helper.make_node("Abs", ["b"], ["y"]),
    ]
    values = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, name])] for name in "xy"]
    graph = helper.make_graph(nodes, "filter", *values, [numpy_helper.from_array(w, "w")])
    model = cd.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), strict=strict)
    for length in (60_000, 59_001, 4097):
        (y,) = model.run(None, {"x": x[..., :length]})
        np.testing.assert_allclose(y, abs(expected[..., : length - 4096]), atol=2e-3)
    assert ("fft_any" in [row.impl for row in model.explain({"x": (1, 1, 60_000)})]) != strict


def test_the_tuner_searches_its_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.delenv("CPUDISPATCH_TUNING", raising=False)
    node = cd.ConvNode((1, 1, 60_000), (1, 1, 16_385))
    cd.tune(node, budget=0.3)
    impl = cd.select_impl(node)
    assert (impl.name, impl.source) == ("fft_any", "tuned")
