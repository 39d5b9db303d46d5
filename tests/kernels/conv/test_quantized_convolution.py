"""8-bit convolution on generated kernels, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.machine.cpu import usable_isas

# Name: (input shape with channels first, weight shape, other arguments, how the implementation's name ends).
LAYERS = {
    "first": ((1, 3, 21, 19), (19, 3, 7, 7), {"stride": 2, "padding": 3}, ""),
    "dense": ((2, 70, 9, 7), (19, 70, 3, 3), {"padding": ((2, 0), (1, 1)), "dilation": (2, 1)}, ""),
    "many blocks": ((2, 5, 40, 45), (19, 5, 3, 3), {"padding": 1, "dilation": 2}, ""),
    "odd groups": ((1, 9, 30), (57, 3, 4), {"groups": 3, "padding": 2}, ""),
    "volume": ((1, 6, 4, 5, 6), (19, 6, 2, 3, 2), {"padding": 1}, ""),
    "pointwise": ((2, 37, 6, 6), (19, 37, 1, 1), {}, "_1x1"),
    "strided pointwise": ((1, 8, 7, 7), (19, 8, 1, 1), {"stride": 2, "padding": 1}, "_1x1"),
    "depthwise": ((2, 35, 11, 9), (35, 1, 3, 3), {"groups": 35, "padding": 1, "stride": 2}, "_dw"),
    "multiplier": ((1, 17, 8, 8), (51, 1, 5, 5), {"groups": 17, "padding": 2}, "_dw"),
}


def make(name, channels_last=False, dtype="uint8", weight_dtype="int8", **more):
    (n, c, *size), weight_shape, options, _ = LAYERS[name]
    shape = (n, *size, c) if channels_last else (n, c, *size)
    types = {"dtype": dtype, "weight_dtype": weight_dtype}
    return cd.ConvNode(shape, weight_shape, channels_last=channels_last, **types, **options, **more)


def whole_range(shape, dtype):
    return np.random.default_rng(shape).integers(0, 256, shape, "uint8").view(dtype)


def check(impl, **quantization):
    node = impl.node
    x, w = whole_range(node.input_shape, node.dtype), whole_range(node.weight_shape, node.weight_dtype)
    bias = np.arange(node.out_channels) * 100
    residual = whole_range(node.output_shape, "int8") if node.residual else None
    y = impl.prepare(w, bias, **quantization)(x, residual=residual)
    expected = node.reference(x, w, bias, residual, **quantization)
    if "scale" in quantization:
        np.testing.assert_allclose(y, expected, 1e-5, 1e-3, strict=True)
    else:
        np.testing.assert_array_equal(y, expected, strict=True)
    np.testing.assert_array_equal(impl.pack(w).weights(), w, strict=True)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_exact_and_padding_counts_as_zero(name, channels_last):
    wanted = f"jit_{usable_isas()[0]}{LAYERS[name][3]}"
    impl = cd.select_impl(make(name, channels_last), priority=wanted)
    assert impl.name == wanted
    check(impl)
    each = np.arange(impl.node.out_channels)
    check(impl, input_zero_point=131, weight_zero_point=each - 128)
    fused = cd.select_impl(make(name, channels_last, activation="silu", residual=True))
    check(fused, input_zero_point=7, scale=(each + 1) / 4096)


@pytest.mark.parametrize("isa", usable_isas(), ids=str)
@pytest.mark.parametrize("name", ["first", "depthwise"])
def test_every_isa_is_exact(isa, name):
    impl = cd.select_impl(
        make(name, True, "int8", "uint8", activation="relu", residual=True), max_isa=isa.name
    )
    assert impl.target.isa == isa
    check(impl, input_zero_point=-128, weight_zero_point=255)


def test_every_variant_is_right():
    impl = cd.select_impl(make("many blocks"))
    for plan in impl.family.variants(impl.node, impl.target):
        check(replace(impl, plan=plan), input_zero_point=3)


def test_conv_does_not_saturate():
    x, w = np.full((1, 512, 3, 3), 255, "uint8"), np.full((2, 512, 3, 3), -128, "int8")
    y = cd.conv(x, w, padding=1, impl=f"jit_{usable_isas()[0]}")
    assert y[0, 0].tolist() == (255 * -128 * 512 * np.outer([2, 3, 2], [2, 3, 2])).tolist()
    with pytest.raises(cd.UnsupportedError, match="limit is a depth of 65793"):
        cd.conv(np.zeros((1, 8000, 3, 3), "uint8"), np.zeros((1, 8000, 3, 3), "int8"))
