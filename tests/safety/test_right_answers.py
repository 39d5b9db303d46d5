"""Inputs on which convolution libraries have given wrong answers, on every implementation."""

import ctypes
import ctypes.util
from dataclasses import replace
from functools import partial

import fences
import numpy as np
import oracle
import pytest
from cases import Case
from samples import (
    ATTENTION,
    CHAIN,
    GRADIENTS,
    NODES,
    WITH_BLOCKS,
    best_impls,
    check_every_impl,
    each_float_sample,
    each_sample,
    sample,
)

import cpudispatch as cd
from cpudispatch.dispatch.registry import families
from cpudispatch.machine.isa import IS_X86

each_layout = pytest.mark.parametrize("channels_last", [False, True])


def conv_node(shape, weight_shape, channels_last, kind=cd.ConvNode, **options):
    """`shape` has channels first."""
    shape = (shape[0], *shape[2:], shape[1]) if channels_last else shape
    return kind(shape, weight_shape, channels_last=channels_last, **options)


def test_the_samples_reach_every_family():
    nodes = [*NODES.values(), *WITH_BLOCKS, *GRADIENTS, ATTENTION, CHAIN]
    reached = {impl.family.name for node in nodes for impl in best_impls(node)}
    apart = {"filter", "numba complex_gemm", "interleaved depthwise"}  # they have tests of their own
    assert reached >= {family.name for family in families() if family.is_trusted} - apart


@each_layout
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_groups_narrower_than_a_vector(channels_last, dtype):
    node = conv_node((1, 4, 1, 1), (16, 2, 1, 1), channels_last, groups=2, dtype=dtype)
    x = np.array([0, 0, 0, 1], dtype).reshape(node.input_shape)
    for impl in oracle.every_impl(node):
        assert impl.prepare(np.ones(node.weight_shape, dtype))(x).ravel().tolist() == [0] * 8 + [1] * 8, impl


@each_layout
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_outputs_that_see_only_padding_hold_the_bias(channels_last, dtype):
    node = conv_node((16, 1, 1), (1, 1, 1), channels_last, padding=1, dtype=dtype)
    for impl in oracle.every_impl(node):
        y = impl.prepare([[[3]]], [5])(np.full(node.input_shape, 2, dtype))
        rounding = 1e-6 if impl.name == "fft_any" else 0
        np.testing.assert_allclose(y.reshape(16, 3), [[5, 11, 5]] * 16, rounding, err_msg=str(impl))


@each_layout
@pytest.mark.parametrize(
    ("weight_shape", "groups", "padding"),
    [((7, 7, 1, 24), 1, (23, 0)), ((7, 1, 1, 24), 7, (23, 0)), ((7, 7, 3, 3), 1, (40, 70))],
)
def test_padding_wider_than_a_tile(channels_last, weight_shape, groups, padding):
    node = conv_node((1, 7, 3, 5), weight_shape, channels_last, padding=[(0, 0), padding], groups=groups)
    case = Case.random(node, np.random.default_rng(0))
    for impl in best_impls(node):
        case.check(impl, case.prepare(impl)())


@each_layout
@pytest.mark.parametrize("kind", [cd.ConvNode, cd.ConvTransposeNode])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 5, 7), (2, 0, 7), (2, 5, 0), (2, 0, 0)])
def test_convolutions_with_an_empty_axis(channels_last, kind, dtype, batch, inputs, outputs):
    channels = (outputs, inputs) if kind is cd.ConvNode else (inputs, outputs)
    for taps in (1, 3):
        node = conv_node((batch, inputs, 4, 4), (*channels, taps, taps), channels_last, kind, dtype=dtype)
        case = Case.random(node, np.random.default_rng(0))
        for impl in best_impls(node):
            case.check(impl, case.prepare(impl)())


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 19, 5), (13, 0, 5), (13, 19, 0)])
def test_products_with_an_empty_axis(dtype, m, n, k):
    for node in (cd.GemmNode(m, n, k, dtype=dtype), cd.FullyConnectedNode((m, k), (n, k), dtype=dtype)):
        case = Case.random(node, np.random.default_rng(0))
        for impl in best_impls(node):
            case.check(impl, case.prepare(impl)())


def misaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    moved[...] = array
    return moved


VIEWS = {
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "Fortran": lambda array: np.array(array, order="F"),
    "every other": lambda array: array.repeat(2, axis=-1)[..., ::2],
    "misaligned": misaligned,
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
}


@each_sample
def test_a_view_gives_the_bits_of_a_contiguous_copy(name):
    case = sample(name)
    for impl in oracle.every_impl(case.node):
        expected = case.prepare(impl)()
        for kind, view in VIEWS.items():
            run, out = case.prepare(impl, view), view(np.zeros_like(expected))
            run(out)
            np.testing.assert_array_equal(run(), expected, f"{impl} from {kind}")
            np.testing.assert_array_equal(out, expected, f"{impl} into {kind}")


@each_sample
def test_operands_broadcast_with_stride_0(name):
    case = sample(name)
    x, w = (np.broadcast_to(array[:1], array.shape) for array in (case.x, case.w))
    check_every_impl(replace(case, x=x, w=w))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_one_call_functions_take_views(view):
    image, product = replace(sample("3x3 last"), bias=None), replace(sample("packed product"), bias=None)
    for impl in oracle.without_numba(cd.rank_impls(image.node)):
        image.check(impl, cd.conv(view(image.x), view(image.w), channels_last=True, impl=impl.name))
    for impl in oracle.without_numba(cd.rank_impls(product.node)):
        product.check(impl, cd.matmul(view(product.x), view(product.w), impl=impl.name))


@each_sample
def test_out_may_be_the_residual_or_lie_over_the_input(name):
    case = sample(name)
    for impl in best_impls(case.node):
        shared = np.zeros(case.x.nbytes + 8 * case.expected.size, np.uint8)
        x = np.ndarray(case.x.shape, case.x.dtype, shared)
        x[...] = case.x
        case.check(
            impl, replace(case, x=x).prepare(impl)(np.ndarray(case.expected.shape, case.dtype, shared))
        )
        if case.residual is not None:
            residual = case.residual.copy()
            case.check(impl, replace(case, residual=residual).prepare(impl)(residual))


@each_sample
@pytest.mark.parametrize("at_end", [False, True], ids=["page before", "page after"])
def test_nothing_outside_a_buffer_is_touched(name, at_end):
    case = sample(name)
    for impl in oracle.every_impl(case.node):
        out = fences.empty(case.node.output_shape, case.dtype, at_end=at_end)
        with fences.around_own_memory(at_end=at_end):
            case.prepare(impl, partial(fences.copy, at_end=at_end))(out)
        case.check(impl, out)
        assert fences.is_untouched_around(out), impl


@each_float_sample
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", ["middle", "end"])
def test_nan_and_infinity_reach_their_own_windows_and_no_others(name, value, place):
    x = sample(name).x.copy()
    x[0].flat[-1 if place == "end" else x[0].size // 2] = value
    case = replace(sample(name), x=x)
    assert np.isfinite(case.expected[1:]).all()
    assert value == np.inf or np.isnan(case.expected[0]).any()
    check_every_impl(case)


@pytest.mark.parametrize(
    "activation", ["relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "hardswish", ("leaky_relu", 0.1)]
)
def test_an_activation_of_nan_is_nan(activation):
    for name in ("3x3", "1x1", "depthwise last", "transposed", "packed product", "fully connected"):
        case = sample(name)
        case = replace(case, node=replace(case.node, activation=activation), x=np.full_like(case.x, np.nan))
        for impl in best_impls(case.node):
            assert np.isnan(case.prepare(impl)()).all(), impl


def subnormal_cases(name):
    """Tiny inputs with large weights, and the other way round. Every product is a normal number."""
    case = replace(sample(name), bias=None)
    if case.residual is not None:
        case = replace(case, residual=np.zeros_like(case.residual))
    for x, w in ((2.0**-130, 2.0**100), (2.0**100, 2.0**-130)):
        yield replace(case, x=np.full_like(case.x, x), w=np.full_like(case.w, w))


@each_float_sample
def test_subnormals_are_kept_unless_the_setting_flushes_them(name):
    for case in subnormal_cases(name):
        for impl in oracle.every_impl(case.node):
            cd.set_flush_subnormals(False)
            run = case.prepare(impl)
            # Winograd's transforms round a subnormal to the few bits that it has.
            np.testing.assert_allclose(run(), case.expected, rtol=1e-2, err_msg=str(impl))
            cd.set_flush_subnormals(True)
            assert not case.prepare(impl)().any(), impl
            assert np.float32(2.0**-130) * np.float32(2) == 2.0**-129, "the caller's mode has changed"


@each_float_sample
def test_the_callers_rounding_mode_is_neither_used_nor_changed(name):
    libm, upward = ctypes.CDLL(ctypes.util.find_library("m")), 0x800 if IS_X86 else 0x400000
    case = sample(name)
    for run in (case.prepare(impl) for impl in best_impls(case.node) if impl.is_native):
        expected, one, tiny = run(), np.float32(1), np.float32(1e-20)
        libm.fesetround(upward)
        try:
            y, still_rounds_up = run(), one + tiny > one
        finally:
            libm.fesetround(0)
        assert still_rounds_up
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("wrong", [(1.0, 1.0), (True, True), [1, 1.0], [(1, 1), (1, 1.0)]])
def test_a_valid_call_is_not_remembered_for_an_invalid_one_that_compares_equal(wrong):
    x, w = sample("3x3").x, sample("3x3").w
    for valid in ((1, 1), [(1, 1), (1, 1)]):
        np.testing.assert_array_equal(cd.conv(x, w, padding=valid), cd.conv(x, w, padding=1))
    with pytest.raises(TypeError, match="padding"):
        cd.conv(x, w, padding=wrong)


def fenced_view(values, rng):
    """`values` with its axes in any order and direction, and with gaps, against an unmapped page."""
    order, steps = rng.permutation(values.ndim), rng.choice([1, 1, 1, -1, 2], values.ndim)
    extents = [(values.shape[axis] - 1) * abs(step) + 1 for axis, step in zip(order, steps, strict=True)]
    stored = fences.empty(extents, values.dtype, at_end=rng.random() < 0.5)
    view = stored[*(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = values
    return view


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_matmul_stays_inside_the_views_that_it_reads_in_place(dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        m, n, k = rng.choice([1, 13]), rng.choice([1, 19]), rng.choice([1, 23])
        a_batch, b_batch = ([(), (1,), (3,), (2, 1)][i] for i in rng.integers(4, size=2))
        a, b = (rng.integers(-3, 4, shape) for shape in ((*a_batch, m, k), (*b_batch, k, n)))
        views = [fenced_view(side.astype(dtype), rng) for side in (a, b)]
        np.testing.assert_array_equal(cd.matmul(*views), a @ b)


@pytest.mark.parametrize("name", ["1x1", "packed product"])
def test_float16_subnormals_are_normal_in_the_sums_and_never_flushed(name):
    node = NODES[name]
    node = replace(node, dtype="float16", **{"weight_dtype" if name == "1x1" else "rhs_dtype": None})
    x, w = np.full(node.input_shape, 2.0**-22, "float16"), np.ones(node.weight_shape, "float16")
    cd.set_flush_subnormals(True)
    check_every_impl(Case(node, x, w))


@pytest.mark.parametrize("row_chunk", [1, 5, 7])
def test_a_chunk_of_rows_need_not_be_whole_tiles(row_chunk):
    case = Case.random(cd.GemmNode(38, 19, 23, dtype="float16"), np.random.default_rng(0))
    best = cd.select_impl(case.node)
    plans = {plan.kernel: plan for plan in best.family.variants(case.node, best.target)}
    for plan in plans.values():
        impl = replace(best, plan=replace(plan, row_chunk=row_chunk))
        with fences.around_own_memory(at_end=True):
            case.check(impl, case.prepare(impl)())
