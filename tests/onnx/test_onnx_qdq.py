"""Models from ONNX Runtime's quantizer: their layers run on integers, and stay as accurate as written."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx_support import Sketch, computing, peer
from onnxruntime.quantization import QuantFormat, QuantType

import cpudispatch as cd
from benchmarks.model_builders import Net
from benchmarks.models import quantize_statically
from cpudispatch.machine.cpu import usable_isas

u8, i8, f32 = np.uint8, np.int8, np.float32


def network():
    """A little of each: a first layer, pools, a residual, depthwise and transposed layers, a join, SiLU."""
    net = Net(("n", 3, "h", "w"))
    x = net.max_pool(net.relu(net.conv_norm("x", 32, 3)), 3, 2, 1)
    y = net.conv_norm(net.relu(net.conv_norm(x, 32, 3)), 32)
    x = net.relu(net.node("Add", x, y))
    y = net.node("Clip", net.conv_norm(x, 32, 3, groups=32), 0.0, 6.0)
    x = net.conv(net.concat(x, y), 24, 3, 2)
    x = net.node("Mul", x, net.node("Sigmoid", x))
    up = net.node("ConvTranspose", x, net.parameter("", (24, 8, 2, 2), 0.3), strides=[2, 2], channels=8)
    up = net.node("Resize", up, "", [1.0, 1, 2, 2])
    pooled = net.node("Flatten", net.node("GlobalAveragePool", x))
    return net.model(net.conv(up, 5), net.linear(pooled, 24, 10))


def images(count, *shape):
    return [{"x": x} for x in np.random.default_rng(1).standard_normal((count, *shape), f32)]


FORMS = {
    "per channel": {},
    "per tensor": {"per_channel": False},
    "signed": {"activation_type": QuantType.QInt8},
    "unsigned weights": {"weight_type": QuantType.QUInt8, "per_channel": False},
    "symmetric": {"activation_type": QuantType.QInt8, "extra_options": {"ActivationSymmetric": True}},
    "operators": {"quant_format": QuantFormat.QOperator},
}


@pytest.fixture(scope="module", params=FORMS)
def files(request, tmp_path_factory):
    original, path = (tmp_path_factory.mktemp("qdq") / name for name in ("float.onnx", "bytes.onnx"))
    onnx.save(network(), original)
    quantize_statically(original, path, images(4, 1, 3, 24, 24), **FORMS[request.param])
    return original, path


def test_the_error_is_that_of_the_file_as_written(files):
    sessions, errors = (peer(files[0]), peer(files[1]), cd.load(files[1])), []
    for feed in [*images(6, 1, 3, 24, 24), *images(6, 2, 3, 17, 31)]:
        truth, *others = (session.run(None, feed) for session in sessions)
        errors.append([[np.linalg.norm(a - b) for a, b in zip(y, truth, strict=True)] for y in others])
    as_written, ours = np.mean(errors, axis=0)
    assert (ours <= 1.1 * as_written).all()


def test_layers_multiply_and_write_integers(files):
    report = cd.load(files[1]).explain({"x": (1, 3, 24, 24)})
    layers = [row for row in report if row.flops and row.operator != "ConvTranspose"]
    assert len(layers) == 7 and {row.arithmetic for row in layers} <= {"int8", "int16"}
    own_rows = Counter(row.operator for row in report if row.impl.startswith("jit"))
    assert not own_rows["Add"] and not own_rows["com.microsoft.QLinearAdd"] and not own_rows["ref_any"]


def test_the_bits_depend_on_neither_the_instruction_set_nor_the_threads(files):
    if "QLinearConv" in {node.op_type for node in onnx.load(files[1]).graph.node}:
        pytest.skip("that form leaves its transposed layer in floats")
    (feed,), threads = images(1, 1, 3, 40, 36), cd.get_num_threads()
    expected = cd.load(files[1]).run(None, feed)[0]
    try:
        cd.set_num_threads(1 if threads > 1 else 2)
        for isa in usable_isas()[1:3]:
            np.testing.assert_array_equal(cd.load(files[1], max_isa=isa.name).run(None, feed)[0], expected)
    finally:
        cd.set_num_threads(threads)


def there_and_back(s, x, scale, zero):
    return s.node("DequantizeLinear", s.node("QuantizeLinear", x, f32(scale), zero), f32(scale), zero)


def quantized_conv(s, x, bias=0):
    w = s.node("DequantizeLinear", s.random.integers(-127, 128, (8, 8, 1, 1), i8), f32(1 / 64), i8(0))
    return s.node("Conv", x, w, s.node("DequantizeLinear", np.full(8, bias, np.int32), f32(1 / 1024)))


@pytest.mark.parametrize("has_middle", [True, False])
@pytest.mark.parametrize("activation", [None, "Relu"])
def test_a_shortcut_joins_the_layer_and_its_saturation_stays(has_middle, activation):
    """Every scale is a power of two, so that nothing is rounded but what the graph says."""
    s = Sketch()
    x = there_and_back(s, s.input(s.normal(1, 8, 5, 7)), 1 / 16, u8(100))
    y = quantized_conv(s, x, 300)
    y = s.node("Add", there_and_back(s, y, 1 / 64, u8(0)) if has_middle else y, x)  # that grid is a ReLU
    y = s.node("QuantizeLinear", s.node(activation, y) if activation else y, f32(1 / 32), u8(90))
    assert [row.split()[0] for row in computing(s.check(y))] == ["QuantizeLinear", "Conv"]


@pytest.mark.parametrize("bias", [2**31 - 1, -(2**31)])
def test_a_huge_bias_does_not_wrap(bias):
    s = Sketch()
    steps = s.input(s.random.integers(0, 256, (1, 8, 3, 3), u8))
    spelt = quantized_conv(s, s.node("DequantizeLinear", steps, f32(1 / 16), u8(0)), bias)
    weights, grid = np.full((8, 8, 1, 1), 127 * np.sign(bias), i8), (f32(1), u8(0))
    direct = s.node("QLinearConv", steps, *grid, weights, f32(1), i8(0), *grid, np.full(8, bias, np.int32))
    floats, steps = cd.load(s.model(spelt, direct)).run(None, s.feed)
    np.testing.assert_allclose(floats, bias / 1024, rtol=1e-3)
    np.testing.assert_array_equal(steps, 255 * (bias > 0))


@pytest.mark.parametrize("dtype", [u8, i8])
def test_a_costly_activation_is_a_table(dtype):
    s = Sketch()
    x = s.node(
        "DequantizeLinear", s.input(np.arange(3 * 259).astype(dtype).reshape(3, -1)), f32(0.043), dtype(17)
    )
    y = s.node("Mul", x, there_and_back(s, s.node("Sigmoid", x), 1 / 251, dtype(0)))
    assert len(computing(s.check(s.node("QuantizeLinear", y, f32(0.0377), dtype(9))))) == 1
