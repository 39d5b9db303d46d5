"""Every implementation of convolution against float64, and which one is chosen."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from marks import first
from oracle import assert_close, convolve, every_impl, operands, random_node

import cpudispatch as cd
from cpudispatch.dispatch.impl import Impl
from cpudispatch.dispatch.ranking import Ranking
from cpudispatch.problem import networks

ISA = cd.detect_cpu().isa
GEMM = "gemm_any" if ISA == "uni" else f"gemm_{ISA}"
ACTIVATIONS = [
    "relu",
    "relu6",
    "sigmoid",
    "tanh",
    "silu",
    "gelu",
    "hardswish",
    ("leaky_relu", 0.1),
    ("clip", -1, 2),
]


def on_best_isa(node):
    return [impl for impl in every_impl(node) if impl.target.isa.name == ISA]


@pytest.mark.parametrize("seed", first(30, range(60)))
def test_every_implementation_agrees_with_float64(seed):
    rng = np.random.default_rng(seed)
    dtype, tolerance = [("float32", 2e-5), ("float32", 2e-5), ("float64", 1e-12)][seed % 3]
    node = random_node(rng, dtype=dtype, activation=[None, "relu"][seed % 2])
    x, w, bias, residual = operands(node, rng)
    expected = convolve(node, x, w, bias, residual)
    for impl in every_impl(node):
        y = impl.prepare(w, bias)(x, residual=residual)
        assert y.dtype == dtype
        assert_close(y, expected, tolerance, (impl, node))
    assert cd.select_impl(node).name not in ("ref_any", "gemm_blas")


@pytest.mark.parametrize("seed", first(15, range(100, 130)))
def test_strict_implementations_are_exact_on_small_integers(seed):
    rng = np.random.default_rng(seed)
    node = random_node(rng, strict=True)
    x, w, bias, residual = operands(node, rng, integers=True)
    expected = convolve(node, x, w, bias, residual)
    for impl in every_impl(node):
        assert "winograd" not in impl.name
        np.testing.assert_array_equal(
            impl.prepare(w, bias)(x, residual=residual), expected, str((impl, node))
        )


@pytest.mark.parametrize("seed", first(8, range(200, 215)))
def test_the_tuners_plans_are_right_and_give_their_weights_back(seed):
    rng = np.random.default_rng(seed)
    node = random_node(rng)
    x, w, bias, residual = operands(node, rng)
    expected = convolve(node, x, w, bias, residual)
    for best in on_best_isa(node):
        variants = best.family.variants(node, best.target)
        for index in rng.permutation(len(variants))[:3]:
            impl = replace(best, plan=variants[index])
            assert impl.plan.fault() is None
            assert impl.family.validate_plan(node, impl.plan, impl.target) is None
            assert_close(impl.prepare(w, bias)(x, residual=residual), expected, 2e-5, (impl, node))
            if impl.family.gives_weights_back:
                np.testing.assert_array_equal(impl.pack(w).weights(), w)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_follow_bias_and_residual_and_keep_nan(activation, channels_last):
    rng = np.random.default_rng(1)
    shape = (2, 9, 11, 12) if channels_last else (2, 12, 9, 11)
    for weights, groups in [((19, 12, 3, 3), 1), ((12, 1, 3, 3), 12)]:
        options = {"channels_last": channels_last, "activation": activation, "residual": True}
        node = cd.ConvNode(shape, weights, padding=1, groups=groups, **options)
        x, w, bias, residual = operands(node, rng)
        w /= 8
        x[1, 3, 3, 3] = np.nan
        expected = convolve(node, x, w, bias, residual)
        assert np.isnan(expected).any()
        for impl in on_best_isa(node):
            assert_close(impl.prepare(w, bias)(x, residual=residual), expected, 2e-5, impl)


@pytest.mark.parametrize(
    ("x_type", "w_type", "y_type"),
    [
        ("float16", "float16", "float16"),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, ml_dtypes.bfloat16),
        ("float32", "float16", "float32"),
        ("uint8", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("int32", "float32", "float64"),
    ],
)
@pytest.mark.parametrize("seed", range(4))
def test_other_types_are_summed_wide_and_rounded_once(x_type, w_type, y_type, seed):
    rng = np.random.default_rng(300 + seed)
    node = random_node(rng, dtype=x_type, weight_dtype=w_type, strict=True)
    x, w, bias, residual = operands(node, rng, integers=True)
    expected = convolve(node, x * 7, w, bias, residual).astype(y_type)
    assert cd.select_impl(node).name not in ("ref_any", "gemm_blas")
    for impl in on_best_isa(node):
        y = impl.prepare(w, bias)((x * 7).astype(x_type), residual=residual)
        assert y.dtype == y_type
        np.testing.assert_array_equal(y, expected, str((impl, node)))


@pytest.mark.parametrize("network", ["resnet50", "mobilenet_v2"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_whole_networks_run_on_the_best_isa(network, channels_last):
    rng = np.random.default_rng(2)
    for node, _ in networks.layers(network, channels_last=channels_last):
        impl = cd.select_impl(node)
        is_measured_im2col = (impl.source, impl.name) == ("table", f"gemm_{ISA}")
        assert impl.name.startswith(f"jit_{ISA}") or is_measured_im2col
        x, w, bias, _ = operands(node, rng)
        assert_close(impl.prepare(w, bias)(x), convolve(node, x, w, bias), 2e-5, (impl, node))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options", "suffix", "family"),
    [
        ((1, 56, 56, 64), (64, 64, 3, 3), {}, "_winograd", "winograd"),
        ((1, 56, 56, 64), (64, 64, 3, 3), {"strict": True}, "", "direct"),
        ((1, 56, 56, 32), (64, 32, 3, 3), {"stride": 2}, "", "direct"),
        ((1, 120, 120, 128), (64, 128, 3, 3), {"stride": 2}, "_winograd", "input phases"),
        ((1, 33, 33, 256), (64, 256, 3, 3), {"dilation": 24}, "", "sparse taps"),
        ((1, 56, 56, 64), (256, 64, 1, 1), {}, "_1x1", "pointwise"),
        ((1, 56, 56, 64), (128, 64, 1, 1), {"stride": 2}, "_1x1", "pointwise"),
        ((1, 56, 56, 64), (64, 1, 3, 3), {"groups": 64}, "_dw", "depthwise"),
        ((1, 224, 224, 3), (64, 3, 7, 7), {"stride": 2}, "", "direct"),
        ((1, 480, 640, 1), (1, 1, 5, 5), {}, "", "rowwise"),
    ],
)
def test_the_estimate_takes_the_fast_path(x_shape, w_shape, options, suffix, family, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_TUNING", "off")
    impl = cd.select_impl(cd.ConvNode(x_shape, w_shape, padding="same", channels_last=True, **options))
    assert (impl.name, impl.family.name, impl.source) == (f"jit_{ISA}{suffix}", family, "estimate")


@pytest.mark.parametrize("channels_last", [False, True])
def test_an_image_of_many_blocks(channels_last):
    shape = (2, 150, 171, 3) if channels_last else (2, 3, 150, 171)
    node = cd.ConvNode(shape, (5, 3, 3, 3), padding=1, channels_last=channels_last)
    x, w, bias, _ = operands(node, np.random.default_rng(7))
    expected = convolve(node, x, w, bias)
    for impl in on_best_isa(node):
        assert_close(impl.prepare(w, bias)(x), expected, 2e-5, impl)


@pytest.mark.parametrize(
    ("height", "kernel", "channels", "groups"),
    [(9, (3, 3), 1, 1), (40, (5, 2), 3, 1), (2, (4, 7), 2, 2), (1, (3, 3), 1, 1), (13, (1, 5), 1, 1)],
)
def test_filters_on_long_lines(height, kernel, channels, groups):
    shapes = (2, channels, height, 1601), (groups, channels // groups, *kernel)
    node = cd.ConvNode(*shapes, padding="same", groups=groups, residual=True, activation="relu")
    x, w, bias, residual = operands(node, np.random.default_rng(8))
    x.flat[500] = np.nan
    expected = convolve(node, x, w, bias, residual)
    for impl in every_impl(node):
        if impl.family.name == "rowwise":
            whole = replace(impl, plan=replace(impl.plan, height=7, width=1601))
            for run in (impl.prepare(w, bias), whole.prepare(w, bias)):
                assert_close(run(x, residual=residual), expected, 2e-6, run.impl)


@pytest.mark.parametrize(("stride", "padding"), [(1, 9), (2, 9), (1, ((20, 0), (3, 25)))])
def test_blocks_leave_out_taps_that_lie_in_the_padding(stride, padding):
    node = cd.ConvNode((2, 64, 19, 21), (19, 64, 3, 3), stride, padding, 9, activation="relu", residual=True)
    x, w, bias, residual = operands(node, np.random.default_rng(9), integers=True)
    expected = convolve(node, x, w, bias, residual)
    for impl in on_best_isa(node):
        if impl.family.name in ("direct", "im2col"):
            for height, width in [(1, 1), (3, 5), (19, 21)]:
                small = replace(impl, plan=replace(impl.plan, height=height, width=width, reduction=64))
                np.testing.assert_array_equal(small.prepare(w, bias)(x, residual=residual), expected)


@pytest.mark.parametrize(("priority", "family"), [(None, "sparse taps"), (GEMM, "im2col")])
def test_a_huge_dilation_needs_no_huge_patch(priority, family):
    rng = np.random.default_rng(3)
    x, w = rng.standard_normal((1, 40, 6, 6), "float32"), rng.standard_normal((40, 40, 3, 3), "float32")
    node = cd.ConvNode(x.shape, w.shape, padding=9973, dilation=(9973, 9973), stride=2)
    impl = cd.select_impl(node, priority=priority)
    assert impl.family.name == family
    assert_close(impl.prepare(w)(x), np.einsum("nchw,oc->nohw", x[..., ::2, ::2], w[..., 1, 1]), 1e-5)


def test_scratch_does_not_grow_with_the_image():
    def scratch(size):
        node = cd.ConvNode((1, 16, size, size), (16, 16, 3, 3), padding=1)
        native = [impl for impl in on_best_isa(node) if impl.is_native]
        return max(
            impl.prepare(np.ones(node.weight_shape, "float32"))._runner.program.scratch_stride
            for impl in native
        )

    assert max(scratch(1000), scratch(30_000)) <= 16 << 20


def winograd_plans(node):
    for family, target in Ranking(node, None).runnable():
        if family.name == "winograd" and target.isa.name == ISA:
            for plan in {plan.points: plan for plan in family.plans(node, target)}.values():
                yield Impl(node, family, plan, target, 0.0)


@pytest.mark.parametrize(
    ("kernel", "channels"),
    [((3, 3), 32), ((3, 3), 2048), ((5, 5), 128), ((7, 7), 128), ((1, 7), 512), ((2, 2), 16)],
)
def test_winograd_keeps_its_error_bound_at_every_size_it_offers(kernel, channels):
    node = cd.ConvNode((1, 14, 14, channels), (16, channels, *kernel), padding="same", channels_last=True)
    x, w, _, _ = operands(node, np.random.default_rng(4))
    expected = convolve(node, x, w)
    impls = list(winograd_plans(node))
    assert impls
    for impl in impls:
        assert_close(impl.prepare(w)(x), expected, 2e-5, impl)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dilation", [1, 2])
def test_winograd_confines_a_value_that_is_not_finite_to_its_windows(poison, dilation):
    node = cd.ConvNode((2, 8, 13, 17), (19, 8, 3, 3), padding=1, dilation=dilation, activation="relu")
    x, w, bias, _ = operands(node, np.random.default_rng(5))
    x[1, 2, 5, 6] = x[0, 0, 12, 16] = poison
    for impl in winograd_plans(node):
        assert_close(impl.prepare(w, bias)(x), convolve(node, x, w, bias), 2e-5, impl)


def test_a_plan_gives_the_same_bits_on_any_number_of_threads():
    node = cd.ConvNode((2, 24, 40, 40), (24, 24, 3, 3), padding=1)
    x, w, bias, _ = operands(node, np.random.default_rng(6))
    before = cd.get_num_threads()
    try:
        for run in [impl.prepare(w, bias) for impl in on_best_isa(node) if impl.is_native]:
            results = set()
            for threads in (1, 2, 5):
                cd.set_num_threads(threads)
                results.add(run(x).tobytes())
            assert len(results) == 1, run
    finally:
        cd.set_num_threads(before)
