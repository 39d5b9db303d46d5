"""The rarer forms of native operators: empty tensors, old opsets, broadcasts and unknown attributes."""

import numpy as np
import pytest
from onnx_support import Sketch, assert_close, peer

import cpudispatch as cd

MS = "com.microsoft."
u8, f32 = np.uint8, np.float32

# An operator, its inputs, and its attributes. A tuple is the shape of a float input.
EMPTY = [
    ("DynamicQuantizeLinear", [(0, 4)], {"outputs": 3}),
    ("MatMul", [(3, 0), (0, 2)], {}),
    ("MatMul", [(0, 3, 4), (4, 2)], {}),
    ("Gemm", [(3, 0), (0, 2), (2,)], {}),
    ("Einsum", [(2, 0), (0, 3)], {"equation": "ij,jk"}),
    ("MatMulInteger", [np.zeros((0, 4), u8), np.ones((4, 2), u8), u8(1)], {}),
    ("Conv", [(0, 2, 5), (3, 2, 2)], {}),
    ("ConvTranspose", [(1, 1, 0), (1, 2, 3), (2,)], {}),
    ("ReduceSum", [(2, 0), [1]], {}),
    ("ReduceMax", [(2, 0), [1]], {}),
    ("ReduceMin", [np.zeros((2, 0), np.int32), [1]], {}),
    ("ReduceL2", [(2, 0), [1]], {"keepdims": 0}),
    ("ReduceMean", [(0, 3), [1]], {}),
    ("ArgMax", [(0, 0)], {"axis": 1}),
    ("MaxPool", [(0, 2, 0)], {"kernel_shape": [3], "pads": [1, 1]}),
    ("Softmax", [(3, 0)], {}),
    ("LayerNormalization", [(0, 4), (4,)], {"outputs": 3}),
    ("GatherND", [(2, 3), np.zeros((4, 0), np.int64)], {}),
    (MS + "FusedGemm", [(0, 4), (4, 2)], {"activation": "Relu"}),
    (MS + "FusedMatMul", [(0, 4), (2, 4)], {"transB": 1}),
    (MS + "FusedConv", [(1, 0, 4, 4), (0, 0, 3, 3)], {"activation": "Relu"}),
    (MS + "DynamicQuantizeMatMul", [(0, 4), np.ones((4, 2), u8), f32(1), u8(1), (2,)], {}),
    (MS + "SkipLayerNormalization", [(0, 3, 4), (0, 3, 4), (4,)], {}),
]


def added(s, operator, inputs, attributes):
    given = [s.input(s.normal(*item)) if isinstance(item, tuple) else item for item in inputs]
    given[0] = given[0] if isinstance(given[0], str) else s.input(given[0])
    outputs = s.node(operator, *given, **attributes)
    return [outputs] if isinstance(outputs, str) else outputs


@pytest.mark.parametrize("case", EMPTY, ids=lambda case: case[0])
def test_empty_tensors(case):
    s = Sketch()
    s.check(*added(s, *case))


def test_a_layer_without_inputs_gives_its_bias():
    s = Sketch()
    bias, x = s.normal(3), s.input(s.normal(1, 0, 4))
    outputs = s.node("Conv", x, s.normal(3, 0, 2), bias), s.node("ConvTranspose", x, s.normal(0, 3, 2), bias)
    expected = [np.tile(bias[:, None], (1, 1, length)) for length in (3, 5)]
    assert_close(cd.load(s.model(*outputs)).run(None, s.feed), expected)


@pytest.mark.parametrize("shape", [(0, 2, 4), (3, 0, 4), (3, 2, 0)])
def test_an_empty_sequence_batch_or_input_of_an_lstm(shape):
    s = Sketch()
    weights = s.normal(1, 12, shape[2]), s.normal(1, 12, 3)
    proto = s.model(*s.node("LSTM", s.input(s.normal(*shape)), *weights, hidden_size=3, outputs=3))
    state = np.zeros((1, shape[1], 3), f32)
    assert_close(cd.load(proto).run(None, s.feed), [np.zeros((shape[0], *state.shape), f32), state, state])


@pytest.mark.parametrize(("opset", "count"), [(18, 2), (20, 2), (21, 6)])
def test_group_normalization(opset, count):
    """Before opset 21 it has a scale for each group."""
    s = Sketch(opset=opset)
    x, scale, bias = s.normal(2, 6, 5), s.normal(count), s.normal(count)
    model = cd.load(s.model(s.node("GroupNormalization", s.input(x), scale, bias, num_groups=2)))
    groups = x.reshape(2, 2, 15)
    y = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + f32(1e-5))
    y = y.reshape(2, count, -1) * scale[:, None] + bias[:, None]
    assert_close(model.run(None, s.feed), [y.reshape(x.shape)])


@pytest.mark.parametrize("dtype", [f32, np.int64])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bik,bkj->bij", [(1, 3, 1), (2, 2, 4)]),
        ("bik,bkj->bij", [(2, 3, 2), (1, 1, 4)]),
        ("bii,bj->bij", [(1, 3, 3), (2, 4)]),
        ("...i,...i->...", [(1, 1, 3), (4, 2, 3)]),
    ],
)
def test_the_shape_of_an_einsum_that_broadcasts(equation, shapes, dtype):
    s = Sketch()
    y = s.node(
        "Einsum", *(s.input((4 * s.normal(*shape)).astype(dtype)) for shape in shapes), equation=equation
    )
    size = s.node("Shape", y)
    s.check(size, native=False)
    s.check(y, size, native=False)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([(2, 3)], {"sharpness": 2.0}, "attribute 'sharpness'"),
        ([(2, 3), (3,)], {}, "input 1"),
    ],
)
def test_what_an_operator_does_not_read_is_refused(inputs, attributes, message):
    s = Sketch()
    proto = s.model(*added(s, MS + "QuickGelu", inputs, attributes))
    with pytest.raises(cd.Error, match=f"QuickGelu.*does not implement its {message}"):
        cd.load(proto).run(None, s.feed)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("Gelu", [(2,)], {"approximate": "fast"}),
        ("DepthToSpace", [(1, 4, 2, 2)], {"mode": "RCD", "blocksize": 2}),
        ("Split", [(6,)], {"num_outputs": 3, "outputs": 2}),
        ("ReduceSum", [(2, 3)], {"keepdims": 2}),
    ],
)
def test_a_value_without_meaning_is_refused(operator, inputs, attributes):
    s = Sketch(opset=20)
    proto = s.model(*added(s, operator, inputs, attributes))
    with pytest.raises(cd.Error, match=next(iter(attributes))):
        cd.load(proto).run(None, s.feed)


@pytest.mark.parametrize("activation", ["ThresholdedRelu", "ScaledTanh", "ParametricSoftplus"])
def test_the_rarer_activations_of_a_fused_gemm(activation):
    s = Sketch()
    options = {"activation": activation, "activation_alpha": 0.3, "activation_beta": 0.7}
    s.check(s.node(MS + "FusedGemm", s.input(s.normal(3, 5)), s.normal(5, 4), **options))


def test_a_missing_bound_of_clip_is_the_largest_number():
    s = Sketch()
    x = s.input(f32([np.inf, -np.inf, 2]))
    s.check(s.node("Clip", x, 0.0), s.node("Clip", x, "", 0.0))


def test_a_padded_formula_is_computed_in_its_place():
    s = Sketch()
    y = s.node("Pad", s.node("Neg", s.input(s.normal(2, 3, 20))), [1, 0, 0, 0, 2, 0], 1.5)
    proto = s.model(y, s.node("Softmax", y))
    assert_close(cd.load(proto).run(None, s.feed), peer(proto).run(None, s.feed))


@pytest.mark.parametrize("offset", [3e5, -2e10])
def test_planes_far_from_zero_are_normalised(offset):
    s = Sketch()
    x = f32(offset) + s.normal(2, 3, 17, 4)
    y = s.node("InstanceNormalization", s.input(x), np.ones(3, f32), np.zeros(3, f32))
    centred = x - np.float64(x).mean((2, 3), keepdims=True)
    expected = f32(centred / np.sqrt(centred.var((2, 3), keepdims=True) + 1e-5))
    assert_close(cd.load(s.model(y)).run(None, s.feed), [expected])


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET"])
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_lp_pool(auto_pad, ceil_mode):
    s = Sketch()
    options = {
        "auto_pad": auto_pad,
        "ceil_mode": ceil_mode,
        "kernel_shape": [2, 3],
        "strides": [2, 2],
        "p": 3,
    }
    s.check(s.node("LpPool", s.input(s.normal(1, 2, 7, 8)), **options), native=False)
