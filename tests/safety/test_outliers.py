"""No input spoils an output outside its window, under Winograd's algorithm or the FFT."""

from dataclasses import replace

import numpy as np
import pytest
from cases import Case, channel_axis, sums
from onnx_support import parse

import cpudispatch as cd
from cpudispatch.dispatch.impl import Impl
from cpudispatch.dispatch.ranking import Ranking
from cpudispatch.kernels.conv.fft import overlap_save
from cpudispatch.machine.cpu import usable_isas

IMAGE = cd.ConvNode((1, 32, 21, 22), (16, 32, 3, 3), padding=1)
LAYERS = {
    "3x3": ("winograd", IMAGE),
    "float64": ("winograd", cd.ConvNode((1, 12, 21, 22), (8, 12, 3, 3), padding=1, dtype="float64")),
    "bfloat16": ("winograd", cd.ConvNode((1, 32, 21, 22), (16, 32, 3, 3), padding=1, dtype="bfloat16")),
    "1-D": ("winograd", cd.ConvNode((2, 32, 90), (16, 32, 5), padding=2)),
    "3-D": ("winograd", cd.ConvNode((1, 32, 6, 13, 13), (16, 32, 3, 3, 3), padding=1, dilation=(2, 1, 1))),
    "groups": ("winograd", cd.ConvNode((1, 36, 21, 22), (48, 12, 3, 3), padding=2, dilation=2, groups=3)),
    "stride 2": ("input phases", cd.ConvNode((1, 64, 21, 22), (64, 64, 3, 3), 2, 1)),
    "transposed": ("merged phases by winograd", cd.ConvTransposeNode((1, 32, 13, 14), (32, 4, 4, 4), 2, 1)),
    "int16": ("rounded winograd", cd.ConvNode((1, 64, 21, 22), (32, 64, 3, 3), padding=1, precision="high")),
    "fft 1-D": ("fft", cd.ConvNode((2, 1, 3000), (1, 1, 200), padding=100)),
    "fft 2-D": ("fft", cd.ConvNode((1, 4, 50, 60), (4, 2, 9, 9), (1, 2), 4, (2, 1), 2)),
    "fft float64": ("fft", cd.ConvNode((1, 2, 3000), (2, 2, 200), padding=100, dtype="float64")),
}


def impls_of(name):
    """The family's plans: one for each number of points, or for the FFT the first."""
    wanted, node = LAYERS[name]
    for family, target in Ranking(node, None).runnable():
        if family.name == wanted and target.isa == usable_isas()[0]:
            plans = {getattr(plan, "points", 0): plan for plan in family.plans(node, target)[::-1]}
            return [Impl(node, family, plan, target, 0.0) for plan in plans.values()]
    return pytest.skip("this CPU has no such kernel")


def somewhere(x, channel):
    return 0, channel, *(min(n // 2 + 1, n - 1) for n in x.shape[2:])


def pixel(value):
    def change(x, w, node):
        x[somewhere(x, -1)] = value

    return change


def quiet_half(factor):
    def change(x, w, node):
        x[..., : x.shape[-1] // 2] *= x.dtype.type(factor)

    return change


def beside_a_channel_in_other_units(x, w, node):
    first = x.shape[1] - x.shape[1] // node.groups  # of the last group
    x[:, first] *= x.dtype.type(1e6)
    (w[0] if node.is_transposed else w[-(len(w) // node.groups) :, 0])[...] *= w.dtype.type(1e-6)
    x[somewhere(x, -1)] = 1e6


def weight_that_meets_padding(x, w, node):
    w[0, 0, ..., 0] = 1e20


def subnormal_inputs(x, w, node):
    x[...], w[...] = x.astype("float64") * 1e-42, w.astype("float64") * 1e30


def subnormal_weights(x, w, node):
    subnormal_inputs(w, x, node)


CHANGES = {
    "1e6": pixel(1e6),
    "1e20": pixel(1e20),
    "-3e37": pixel(-3e37),
    "quiet half": quiet_half(1e-5),
    "zero half": quiet_half(0),
    "units": beside_a_channel_in_other_units,
    "weight": weight_that_meets_padding,
    "subnormal inputs": subnormal_inputs,
    "subnormal weights": subnormal_weights,
}


def assert_near_own_terms(case, y, tolerance, is_fft=False):
    """Stricter than the guarantee. Outputs that an outlier reaches are held to that alone."""
    is_outlier = (abs(case.x) >= 1e6) & (abs(case.x) == abs(case.x[somewhere(case.x, -1)]))
    is_reached = sums(case.node, 1.0 * is_outlier, np.ones(case.w.shape)) > 0
    bound = tolerance * case._magnitude
    if is_fft:  # a window's only input may meet a tiny tap, so this has 1 ε where the guarantee has 256
        bound = bound + np.finfo(y.dtype).eps * case._fft_norms
    assert (is_reached | (abs(y.astype("float64") - case.expected) <= bound)).all()


@pytest.mark.parametrize("name", LAYERS)
def test_the_error_is_relative_to_an_outputs_own_terms(name):
    for impl in impls_of(name):
        node = impl.node
        tolerance = {2: 2**-8, 4: 2**-10 if node.may_round else 2**-17, 8: 2**-46}[node.dtype.itemsize]
        for label, change in CHANGES.items():
            if node.may_round and label == "units":  # int16 has one scale for all channels
                continue
            case = Case.random(node, np.random.default_rng(1), has_bias=False)
            case = replace(case, is_uneven=True)
            change(case.x, case.w, node)
            y = case.prepare(impl)()
            try:
                case.check(impl, y)
                assert_near_own_terms(case, y, tolerance, name == "fft 1-D")
            except AssertionError as error:
                raise AssertionError(f"{label}, {impl.plan}") from error


@pytest.mark.parametrize("name", LAYERS)
def test_a_window_of_zeros_gives_the_bias(name):
    for impl in impls_of(name):
        case = Case.random(impl.node, np.random.default_rng(2))
        case.x[..., : case.x.shape[-1] // 2] = 0
        is_empty = replace(case, bias=None)._magnitude == 0
        y, bias = np.moveaxis(case.prepare(impl)(), channel_axis(impl.node), -1), case.bias
        assert is_empty.mean() > 0.2
        assert (y == bias)[np.moveaxis(is_empty, 1, -1)].all()


def test_a_filter_wider_than_the_image_may_be_huge_where_it_meets_only_padding():
    node = cd.ConvNode((1, 32, 1, 40), (16, 32, 3, 3), padding=1)
    case = Case.random(node, np.random.default_rng(3))
    case.w[:, :, 0] = 1e20
    impl = next(impl for impl in cd.rank_impls(node) if impl.family.name == "winograd")
    assert_near_own_terms(case, case.prepare(impl)(), 2**-17)


@pytest.mark.parametrize("rectified", [False, True])
def test_ordinary_data_is_not_done_again(rectified, monkeypatch):
    monkeypatch.setattr(overlap_save, "in_one_pass", None)  # which only the quick test gets around
    for name in ("3x3", "fft 1-D"):
        for impl in impls_of(name):
            if getattr(impl.plan, "points", 0) == 4:  # whose outputs do not depend on the rest of their tile
                continue
            case = Case.random(impl.node, np.random.default_rng(4))
            case = replace(case, x=np.maximum(case.x, 0)) if rectified else case
            y = case.prepare(impl)()
            # The plain sum of a window does not depend on an input outside it, but a transform does.
            nudged = case.x.copy()
            nudged[somewhere(nudged, 0)] += 1
            other = replace(case, x=nudged)
            assert (other.prepare(impl)() != y)[other.expected == case.expected].any()


def test_one_call_functions_and_models():
    case = Case.random(cd.ConvNode((1, 32, 40, 40), (32, 32, 3, 3), padding=1), np.random.default_rng(5))
    case.x[0, 3, 17, 18] = 1e20
    text = "(float[1,32,h,w] x) => (float[1,32,h,w] y) { y = Conv <pads = [1,1,1,1]> (x, k, b) }"
    (from_model,) = cd.load(parse(text, k=case.w, b=case.bias)).run(None, {"x": case.x})
    for y in (cd.conv(case.x, case.w, case.bias, padding=1), from_model):
        assert_near_own_terms(case, y, 2**-17)
