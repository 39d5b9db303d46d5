"""8-bit depthwise layers with small windows, which multiply pairs of int16."""

from dataclasses import replace

import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.kernels.conv.depthwise import family
from cpudispatch.machine.cpu import usable_isas

# The image, the window, the stride and the padding. Between them, runs and taps are odd and even.
WINDOWS = {
    "3x3": ((6, 23), (3, 3), 1, 1),
    "5x5 by 2": ((9, 9), (5, 5), 2, 2),
    "2x3": ((3, 5), (2, 3), 1, [(3, 0), (0, 4)]),
    "3x4": ((4, 11), (3, 4), (1, 3), 1),
    "line": ((9,), (7,), 1, 3),
    "volume": ((3, 2, 3), (3, 1, 2), 1, 1),
}


def draw(shape, dtype):
    return np.random.default_rng(shape).integers(0, 256, shape, "uint8").view(dtype)


def check(name, dtype="uint8", weight_dtype="int8", max_isa=None, **options):
    size, window, stride, padding = WINDOWS[name]
    types = {"dtype": dtype, "weight_dtype": weight_dtype, **options}
    node = cd.ConvNode((2, *size, 37), (37, 1, *window), stride, padding, 1, 37, channels_last=True, **types)
    impl = cd.select_impl(node, max_isa=max_isa, priority=f"jit_{max_isa or usable_isas()[0]}_dw")
    assert (impl.family.name, impl.weight_format.stored_dtype) == ("depthwise", np.int16)
    x, w = draw(node.input_shape, dtype), draw(node.weight_shape, weight_dtype)
    keywords = {"input_zero_point": 101, "weight_zero_point": draw((37,), weight_dtype)}
    if options:
        keywords["scale"] = np.linspace(1e-3, 1e-2, 37, dtype="float32")
    run = replace(impl, plan=replace(impl.plan, pixels=3)).prepare(w, **keywords)
    np.testing.assert_array_equal(run(x), node.reference(x, w, **keywords), strict=True)


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_are_exact(name):
    check(name, *(("uint8", "int8") if len(name) % 2 else ("int8", "uint8")))


@pytest.mark.parametrize("isa", usable_isas(), ids=str)
def test_every_isa_puts_each_channel_in_its_byte(isa):
    check("3x3", max_isa=isa.name, output_dtype="int8")


def test_columns_that_lie_far_apart_need_no_line_of_zeros(monkeypatch):
    monkeypatch.setattr(family, "_MAX_ZERO_BYTES", 0)
    check("3x3")
