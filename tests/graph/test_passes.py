"""What gets fused, and what must not be. Every case is also compared with ONNX Runtime."""

import math

import fences
import numpy as np
import pytest
from onnx_support import Sketch, assert_close, computing, peer

import cpudispatch as cd


@pytest.fixture
def s():
    return Sketch()


def conv(s, x=None, **attributes):
    x = x or s.input(s.normal(1, 8, 9, 9))
    return s.node("Conv", x, s.normal(8, 8, 3, 3) / 8, **({"pads": [1] * 4} | attributes))


def batch_norm(s, x, channels=8):
    return s.node("BatchNormalization", x, *np.abs(s.normal(4, channels)) + 0.5)


def test_a_residual_block_is_two_convolutions_between_two_reorders(s):
    x = s.input(s.normal(1, 8, 9, 9))
    y = batch_norm(s, conv(s, s.node("Relu", batch_norm(s, conv(s, x)))))
    report = s.check(s.node("Relu", s.node("Add", x, y)))
    assert computing(report) == ["Conv BatchNormalization Relu", "Conv BatchNormalization Add Relu"]
    assert [row.impl == "reorder" for row in report] == [True, False, False, True]


def test_channels_stay_last_through_pools_joins_and_resizing(s):
    x = conv(s)
    small = conv(s, s.node("MaxPool", x, kernel_shape=[3, 3], strides=[3, 3]))
    gate = s.node("Sigmoid", s.node("GlobalAveragePool", x))
    large = s.node("Resize", s.node("Mul", small, gate), "", [1.0, 1, 3, 3], mode="linear")
    y = s.node("Conv", s.node("Concat", x, large, axis=1), s.normal(4, 16, 1, 1))
    assert sum(row.impl == "reorder" for row in s.check(y)) == 2


def test_batch_norm_folds_into_a_grouped_transposed_convolution(s):
    y = s.node("ConvTranspose", s.input(s.normal(1, 4, 5, 5)), s.normal(4, 3, 2, 2), group=2, strides=[2, 2])
    assert computing(s.check(s.node("Relu", batch_norm(s, y, 6)))) == [
        "ConvTranspose BatchNormalization Relu"
    ]


@pytest.mark.parametrize(("value", "expected"), [(0.0, ["Conv Pad"]), (1.0, ["Pad", "Conv"])])
def test_only_zeros_fold_into_the_padding(s, value, expected):
    padded = s.node("Pad", s.input(s.normal(1, 8, 9, 9)), [0, 0, 0, 1, 0, 0, 2, 1], value)
    assert computing(s.check(conv(s, padded))) == expected


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_a_border_folds_into_a_layer_without_zeros(s, mode):
    padded = s.node("Pad", s.input(s.normal(1, 8, 9, 9)), [0, 0, 0, 1, 0, 0, 2, 3], mode=mode)
    assert computing(s.check(conv(s, padded, pads=[0] * 4))) == ["Conv Pad"]
    assert computing(s.check(conv(s, padded)))[-1] == "Conv"


@pytest.mark.parametrize(
    ("pads", "mode"),
    [
        ([0, 0, 1, 0] * 2, "reflect"),
        ([0, 0, 0, 1] * 2, "edge"),
        ([0, 0, 0, 1] * 2, "constant"),
        ([0, 1, 0, 0] * 2, "reflect"),
    ],
)
def test_a_layer_takes_one_border_of_two(s, pads, mode):
    x = s.node("Pad", s.input(s.normal(1, 8 - 2 * pads[1], 9, 9)), pads, mode=mode)
    x = s.node("Pad", x, [0, 0, 2, 0] * 2, mode="reflect")
    assert computing(s.check(conv(s, x, pads=[0] * 4))) == ["Pad", "Conv Pad"]


def test_a_border_folds_for_all_sizes(s):
    padded = s.node("Pad", s.input(s.normal(1, 8, 9, 9)), [0, 0, 2, 1] * 2, mode="reflect")
    proto = s.model(conv(s, padded, pads=[0] * 4))
    for axis, name in ((2, "height"), (3, "width")):
        proto.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    model, session = cd.load(proto), peer(proto)
    for size in ((9, 14), (13, 10), (3, 2)):
        feed = {"input0": s.normal(1, 8, *size)}
        assert_close(model.run(None, feed), session.run(None, feed))
        assert computing(model.explain()) == ["Conv Pad"]


def test_a_layer_with_borders_stays_out_of_a_chain(s):
    x = s.node("Conv", s.input(s.normal(1, 8, 128, 128)), s.normal(64, 8, 1, 1))
    x = s.node("Conv", s.node("Pad", x, [0, 0, 1, 1] * 2, mode="edge"), s.normal(64, 1, 3, 3), group=64)
    assert computing(s.check(s.node("Conv", x, s.normal(8, 64, 1, 1)))) == ["Conv", "Conv Pad", "Conv"]


def silu(s, x):
    return s.node("Mul", x, s.node("Sigmoid", x))


def gelu_gate(s, x):
    return s.node("Add", s.node("Erf", s.node("Div", x, math.sqrt(2))), 1.0)


def gelu_halved_last(s, x):
    return s.node("Mul", s.node("Mul", x, gelu_gate(s, x)), 0.5)


def gelu_halved_first(s, x):
    return s.node("Mul", s.node("Mul", 0.5, x), gelu_gate(s, x))


def gelu_with_halved_gate(s, x):
    return s.node("Mul", x, s.node("Mul", gelu_gate(s, x), 0.5))


def hardswish_by_hard_sigmoid(s, x):
    return s.node("Mul", x, s.node("HardSigmoid", x, alpha=1 / 6))


def hardswish_by_clip(s, x):
    return s.node("Div", s.node("Mul", x, s.node("Clip", s.node("Add", x, 3.0), 0.0, 6.0)), 6.0)


SPELLINGS = [
    *(silu, gelu_halved_last, gelu_halved_first, gelu_with_halved_gate),
    *(hardswish_by_hard_sigmoid, hardswish_by_clip),
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_decomposed_activations_fuse_into_layers(s, spelling):
    product = s.node("Add", s.normal(24), s.node("MatMul", s.input(s.normal(2, 5, 16)), s.normal(16, 24)))
    rows = computing(s.check(spelling(s, batch_norm(s, conv(s))), spelling(s, product)))
    assert sorted(row.split()[0] for row in rows) == ["Conv", "MatMul"]


def test_a_lookalike_of_gelu_is_left_as_it_is(s):
    x = conv(s)
    gate = s.node("Add", s.node("Erf", s.node("Div", x, 1.4)), 1.0)
    assert len(computing(s.check(s.node("Mul", s.node("Mul", x, gate), 0.5)))) == 2


def test_a_value_that_is_also_an_output_is_not_fused_away(s):
    y = conv(s)
    assert computing(s.check(y, s.node("Relu", y))) == ["Conv", "Relu"]


def test_an_activation_before_the_sum_stays_before_it(s):
    x = s.input(s.normal(1, 8, 9, 9))
    assert computing(s.check(s.node("Add", x, silu(s, conv(s, x))))) == ["Conv Sigmoid Mul", "Add"]


def test_a_layer_takes_only_the_first_of_two_activations(s):
    assert computing(s.check(s.node("Tanh", s.node("Relu", conv(s))))) == ["Conv Relu", "Tanh"]


def test_an_activation_reaches_its_layer_through_reshapes(s):
    tokens = s.node("Transpose", s.node("Reshape", conv(s), [1, 8, 81]), perm=[0, 2, 1])
    assert computing(s.check(s.node("Tanh", tokens))) == ["Conv Tanh"]


def test_the_parts_of_a_join_are_computed_in_their_places(s):
    halves = s.node("Split", s.node("Conv", conv(s), s.normal(16, 8, 1, 1)), [8, 8], axis=1, outputs=2)
    small = s.node("MaxPool", halves[0], kernel_shape=[3, 3], strides=[3, 3])
    parts = (
        conv(s, halves[1]),
        s.node("Abs", halves[0]),
        s.node("Resize", small, "", [1.0, 1, 3, 3], mode="linear"),
    )
    report = s.check(s.node("Conv", s.node("Concat", *halves, *parts, axis=1), s.normal(8, 40, 1, 1)))
    assert [row.impl for row in report if row.operator in ("Split", "Concat")] == ["view"] * 3
    assert sum(row.impl == "reorder" for row in report) == 2


@pytest.fixture
def two_threads():
    """With dozens, a small layer has too few blocks for Winograd."""
    before = cd.get_num_threads()
    cd.set_num_threads(2)
    yield
    cd.set_num_threads(before)


def strided_layer(s, x):
    return s.node("Conv", s.input(x), s.normal(64, 128, 3, 3), strides=[2, 2], pads=[1] * 4)


@pytest.mark.parametrize(
    ("options", "is_split"), [({}, True), ({"strict": True}, False), ({"priority": ["jit_uni"]}, False)]
)
def test_a_wide_layer_of_stride_2_takes_winograd_where_that_is_allowed(s, options, is_split, two_threads):
    report = s.check(
        s.node("Relu", batch_norm(s, strided_layer(s, s.normal(1, 128, 120, 120)), 64)), **options
    )
    (row,) = [row for row in report if row.operator == "Conv"]
    assert row.impl.endswith("winograd") == is_split
    assert (row.shape, row.flops) == ((1, 64, 60, 60), 2 * 64 * 128 * 9 * 3600)
    assert computing(report) == ["Conv BatchNormalization Relu"]


@pytest.mark.parametrize("number", [np.float32(41), np.float64(49)])
def test_a_product_is_really_divided(s, number):
    """Each of these times its reciprocal is less than 1."""
    product = s.node("MatMul", s.input([[number]]), s.input([[number / number]]))
    s.check(s.node("Floor", s.node("Div", product, number)), tolerance=0)


def test_phases_keep_a_nan_to_the_windows_that_hold_it(s):
    x = s.normal(1, 128, 120, 120)
    x[0, 3, 7, 10] = x[0, 0, 20, 39] = np.nan
    up = s.node("ConvTranspose", s.input(x), s.normal(128, 3, 4, 4), strides=[2, 2], pads=[1] * 4)
    s.check(strided_layer(s, x), up)


@pytest.mark.parametrize("priority", ["jit_uni", "jit_uni_winograd", "jit_uni_dw", None])
@pytest.mark.parametrize(("at_end", "start"), [(False, 0), (True, 5)])
def test_a_layer_reads_only_the_channels_of_its_view(s, priority, at_end, start):
    """The other channels are NaN, and the array lies against an unmapped page."""
    x = np.full((1, 18, 19, 24), np.nan, np.float32)
    x[..., start : start + 19] = s.normal(1, 18, 19, 19)
    view = s.node("Slice", s.node("Transpose", s.input(x), perm=[0, 3, 1, 2]), [start], [start + 19], [1])
    outputs = [
        s.node("Conv", view, s.normal(9, 19, 1, 1)),
        s.node("Conv", view, s.normal(9, 19, 3, 3)),
        s.node("Conv", view, s.normal(19, 1, 3, 3), group=19, pads=[1] * 4),
        s.node("Conv", view, s.normal(19, 1, 5, 5), group=19, pads=[4] * 4, dilations=[2, 2]),
    ]
    s.feed = {name: fences.copy(x, at_end=at_end) for name in s.feed}
    report = s.check(*outputs, priority=priority)
    assert sum(row.impl == "reorder" for row in report) == len(outputs)


def test_a_transposed_convolution_takes_what_follows_it(s):
    y = s.node("ConvTranspose", s.input(s.normal(1, 8, 5, 5)), s.normal(8, 3, 4, 4), strides=[2, 2])
    y = s.node("Relu", batch_norm(s, y, 3))
    assert computing(s.check(y)) == ["ConvTranspose BatchNormalization Relu"]


@pytest.mark.parametrize("priority", [None, ["ref_any"]])
@pytest.mark.parametrize("columns", [(), (24,)])
def test_a_dynamically_quantized_layer_takes_its_scale_bias_and_activation(s, columns, priority):
    steps, scale, zero = s.node("DynamicQuantizeLinear", s.input(s.normal(2, 5, 16)), outputs=3)
    sums = s.node(
        "MatMulInteger", steps, np.uint8(s.ints(0, 255, (16, 24))), zero, np.full(columns, 120, np.uint8)
    )
    y = s.node("Mul", s.node("Cast", sums, to=1), s.node("Mul", scale, s.normal(*columns) / np.float32(100)))
    report = s.check(s.node("Relu", s.node("Add", y, s.normal(24))), native=not priority, priority=priority)
    assert computing(report)[-1] == "MatMulInteger Cast Mul Add Relu"


@pytest.mark.parametrize("shape", [(2, 7, 400), (5, 3), (6, 1), (40,)])
def test_a_layer_norm_finds_the_range_for_the_dynamic_quantization_after_it(shape):
    s = Sketch(opset=17)
    y = s.node("LayerNormalization", s.input(s.normal(*shape)), s.normal(shape[-1]), s.normal(shape[-1]))
    quantizers = [s.node("DynamicQuantizeLinear", y, outputs=3) for _ in range(2)]
    floats, *results = cd.load(s.model(y, *quantizers[0], *quantizers[1])).run(None, s.feed)
    alone = Sketch()
    outputs = alone.node("DynamicQuantizeLinear", alone.input(floats), outputs=3)
    assert_close(results, peer(alone.model(*outputs)).run(None, alone.feed) * 2, 0)


@pytest.mark.parametrize("place", [0, 700, -1])
def test_a_nan_anywhere_reaches_the_scale_of_a_dynamic_quantization(s, place):
    x = s.normal(5, 401)
    x.flat[place] = np.nan
    _, scale, _ = s.node("DynamicQuantizeLinear", s.input(x), outputs=3)
    assert np.isnan(cd.load(s.model(scale)).run(None, s.feed)[0])


def test_a_decomposed_layer_norm_is_one_operation():
    s = Sketch(opset=11)
    x = s.input(s.normal(3, 7, 50) + 10)
    centred = s.node("Sub", x, s.node("ReduceMean", x, axes=[-1]))
    variance = s.node("ReduceMean", s.node("Pow", centred, 2.0), axes=[-1])
    y = s.node("Div", centred, s.node("Sqrt", s.node("Add", variance, 1e-12)))
    report = s.check(s.node("Add", s.node("Mul", y, s.normal(50)), s.normal(50)))
    assert computing(report) == ["ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add"]


def test_a_long_chain_of_arithmetic_is_a_few_passes(s):
    y = s.input(s.normal(5, 33))
    for _ in range(15):
        y = s.node("Tanh", s.node("Add", y, s.normal(33)))
    assert len(computing(s.check(y))) == 2


def test_shape_arithmetic_is_folded(s):
    x = s.input(s.normal(2, 3, 4))
    batch = s.node("Unsqueeze", s.node("Gather", s.node("Shape", x), 0), [0])
    y = s.node("Relu", s.node("Reshape", x, s.node("Concat", batch, [-1], axis=0)))
    assert [row.operator for row in s.check(y)] == ["Reshape", "Relu"]


def test_a_half_precision_model_is_computed_in_float32(s):
    x = s.input(s.normal(1, 8, 9, 9, dtype=np.float16))
    y = s.node("Relu", s.node("Conv", x, s.normal(8, 8, 3, 3, dtype=np.float16)))
    y = s.node("Softmax", s.node("Flatten", s.node("GlobalAveragePool", y)))
    assert "Conv Relu" in computing(s.check(y, tolerance=2e-3))
