"""An operator means the same on an input, on a constant, in a loop's body and behind a size that is data."""

import numpy as np
import onnx
import pytest
from marks import first
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_support import Sketch, assert_close, parse, peer
from test_onnx_suite import RANDOM, as_arrays, is_native, load_cases

import cpudispatch as cd

f32, i32, u8 = np.float32, np.int32, np.uint8


def on_constants(model, feed):
    other = onnx.ModelProto.FromString(model.SerializeToString())
    del other.graph.input[:]
    other.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in feed.items())
    return cd.load(other).run(None, {})


def in_a_loop(model, feed):
    other = onnx.ModelProto.FromString(model.SerializeToString())
    graph, scalar = other.graph, helper.make_tensor_value_info
    body = helper.make_graph(
        graph.node,
        "body",
        [scalar("turn", TensorProto.INT64, []), scalar("goes on", TensorProto.BOOL, [])],
        [scalar("goes on", TensorProto.BOOL, []), *graph.output],
    )
    names = [f"each {y.name}" for y in graph.output]
    del graph.node[:], graph.output[:]
    graph.initializer.append(numpy_helper.from_array(np.int64(2), "turns"))
    graph.node.append(helper.make_node("Loop", ["turns", ""], names, body=body))
    graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return [y[1, ...] for y in cd.load(other).run(None, feed)]


def in_a_tail(model, feed):
    """Each input goes through a sequence, which ends a stage."""
    other = onnx.ModelProto.FromString(model.SerializeToString())
    graph = other.graph
    graph.initializer.append(numpy_helper.from_array(np.int64(0), "first"))
    for value in graph.input:
        name, value.name = value.name, f"given {value.name}"
        graph.node.append(helper.make_node("SequenceConstruct", [value.name], [f"list {name}"]))
        graph.node.append(helper.make_node("SequenceAt", [f"list {name}", "first"], [name]))
    return cd.load(other).run(None, {f"given {name}": array for name, array in feed.items()})


def on_every_route(model, feed):
    """The results, which must have the same bits on all routes, but for a last one in floats."""
    expected = cd.load(model).run(None, feed)
    has_sequences = max(entry.version for entry in model.opset_import) >= 11
    has_sequences &= all(x.dtype.isbuiltin == 1 for x in feed.values())
    for route in (on_constants, in_a_loop, *[in_a_tail] * has_sequences):
        for y, truth in zip(route(model, feed), expected, strict=True):
            assert (y.shape, y.dtype) == (truth.shape, truth.dtype), route.__name__
            if y.dtype in (np.float32, np.float64):
                np.testing.assert_allclose(y, truth, 1e-5, 1e-6, err_msg=route.__name__)
            else:
                assert y.tobytes() == truth.tobytes(), route.__name__
    return expected


@pytest.mark.parametrize("part", first(1, range(4)))
def test_every_native_operator_of_the_backend_suite(part):
    found, count = {}, 0
    for case in [case for case in load_cases("node") if is_native(case) and case.name not in RANDOM][part::4]:
        values = as_arrays(case.data_sets[0][0])
        if "training" in case.name or not all(isinstance(value, np.ndarray | np.generic) for value in values):
            continue
        feed = {item.name: np.asarray(x) for item, x in zip(case.model.graph.input, values, strict=True)}
        if any(x.dtype.kind in "OU" for x in feed.values()):
            continue
        count += 1
        try:
            on_every_route(case.model, feed)
        except (AssertionError, cd.Error) as error:
            found[case.name] = " ".join(str(error).split())[:200]
    assert not found, "\n".join(map(str, found.items()))
    assert count > 150


def check(text, opset, expected, tolerance=1e-6, **feed):
    (y,) = on_every_route(parse(text, opset), {name: np.asarray(x) for name, x in feed.items()})
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=tolerance, atol=tolerance)
    return y


def test_halves_are_computed_in_float32():
    text = """(float16[1, 4] x) => (y) {
        m = ReduceMean <axes = [1]> (x)  c = Sub(x, m)  s = Mul(c, c)  v = ReduceMean <axes = [1]> (s)
        d = Sqrt(v)  y = Div(c, d)
    }"""
    check(text, 17, [[1, -1, 1, -1]], x=np.float16([[300, -300, 300, -300]]))


def test_an_average_does_not_count_the_overhang():
    options = "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1"
    side = np.array([2 / 3, 1, 1, 1 / 2])
    text = f"(float[1, 1, 6, 6] x) => (y) {{ y = AveragePool <{options}> (x) }}"
    check(text, 19, [[np.outer(side, side)]], x=np.ones((1, 1, 6, 6), f32))


@pytest.mark.parametrize(
    ("code", "low", "high"), [(3, -128, 127), (2, 0, 255), (5, -32768, 32767), (22, -8, 7)]
)
@pytest.mark.parametrize(("block", "scale"), [(0, f32(1)), (2, f32([[1, 1]]))])
def test_quantizing_saturates(code, low, high, block, scale):
    node = f"y = QuantizeLinear <block_size = {block}, output_dtype = {code}> (x, s)"
    text = f"(float[1, 4] x, float{list(scale.shape) or ''} s) => (y) {{ {node} }}"
    check(text, 21, [[high, high, low, low]], 0, x=f32([[1e10, np.inf, -1e10, -np.inf]]), s=scale)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_a_mean_of_integers_does_not_overflow(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    rows = [
        [high] * 3,
        [low] * 3,
        [high, low, 4],
        [high, high - 1, 0],
        *[[-7, 1, 1], [9, -1, -1]] * (low < 0),
    ]
    model = parse(f"({dtype}[n, 3] x) => (y) {{ y = ReduceMean <axes = [1], keepdims = 0> (x) }}")
    (y,) = on_every_route(model, {"x": np.array(rows, dtype)})
    assert y.tolist() == [abs(sum(row)) // 3 * (1 if sum(row) > 0 else -1) for row in rows]


def test_integers_divide_without_a_trap():
    a, b = i32([7, -7, 7, -7, -(2**31), 5]), i32([2, 2, -2, -2, -1, 0])
    text = "(int32[6] a, int32[6] b) => (y) { y = %s (a, b) }"
    check(text % "Div", 17, [3, -3, -3, 3, -(2**31), 0], 0, a=a, b=b)
    check(text % "Mod", 17, [1, 1, -1, -1, 0, 0], 0, a=a, b=b)
    check(text % "Mod <fmod = 1>", 17, [1, -1, 1, -1, 0, 0], 0, a=a, b=b)


def test_a_function_passes_its_default_attribute_on():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "own": 1]> g (float[1] x) => (y) { y = own.F(x) }
        <domain: "own", opset_import: ["": 17]>
        F <alpha: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }
    """)
    assert on_every_route(model, {"x": f32([-2])})[0] == -1


def test_a_quantized_product_with_a_grid_for_each_row():
    random = np.random.default_rng(0)
    a, b, zeros, scales = (
        random.integers(0, 9, (4, 4), u8),
        random.integers(0, 9, (4, 4), u8),
        u8([0, 1, 2, 3]),
        f32([1, 2, 4, 8]) / 8,
    )
    text = """(uint8[4, 4] a, float[4] s, uint8[4] z, uint8[4, 4] b, float one, uint8 zero, uint8 middle)
    => (y) {
        y = QLinearMatMul(a, s, z, b, one, zero, one, middle)
    }"""
    expected = np.clip(np.rint((a - zeros[:, None].astype(int)) @ b * scales[:, None]) + 100, 0, 255)
    check(text, 17, expected, 0, a=a, s=scales, z=zeros, b=b, one=f32(1), zero=u8(0), middle=u8(100))


def test_batch_norm_with_statistics_for_each_element():
    x, (scale, bias, mean, variance) = Sketch().normal(2, 3, 4), abs(Sketch(1).normal(4, 3, 4))
    text = """(float[2, 3, 4] x, float[3, 4] s, float[3, 4] b, float[3, 4] m, float[3, 4] v) => (y) {
        y = BatchNormalization <spatial = 0> (x, s, b, m, v)
    }"""
    expected = (x - mean) / np.sqrt(variance + 1e-5) * scale + bias
    check(text, 8, expected, 1e-5, x=x, s=scale, b=bias, m=mean, v=variance)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [10, 19])
def test_resizing_integers(dtype, mode, opset):
    inputs = "x, s" if opset == 10 else 'x, "", s'
    model = parse(
        f'({dtype}[1, 1, 2, 3] x, float[4] s) => (y) {{ y = Resize <mode = "{mode}"> ({inputs}) }}', opset
    )
    feed = {"x": np.array([[[[0, 7, 100], [3, -50, 21]]]]).astype(dtype), "s": f32([1, 1, 2, 2])}
    judge = peer(model) if opset == 10 else ReferenceEvaluator(model)
    assert_close(on_every_route(model, feed), judge.run(None, feed))


@pytest.mark.parametrize(
    ("x", "weight", "steps"),
    [(1e-6, 100, [1e37]), (1e30, 1e-30, [1e-12]), (1e-30, 1e36, [1e3]), (1e-30, 1, [1e4] * 12)],
)
def test_folding_a_factor_into_weights_neither_overflows_nor_underflows(x, weight, steps):
    s = Sketch()
    y = s.node("MatMul", s.input(f32([[x, x]])), f32([[weight], [-weight / 2]]))
    for factor in steps:
        y = s.node("Mul", y, f32(factor))
    (found,) = cd.load(s.model(y)).run(None, s.feed)
    np.testing.assert_allclose(found, x * weight / 2 * np.prod(steps), rtol=1e-5)


@pytest.mark.parametrize("name", ["Sin", "Cos", "Atan"])
def test_trigonometry_keeps_its_digits_at_any_size(name):
    random = np.random.default_rng(0)
    x = f32(
        [
            0,
            np.inf,
            np.nan,
            *np.pi / 2 * np.arange(50),
            *random.standard_normal(4000) * 10 ** random.uniform(-30, 37, 4000),
        ]
    )
    (y,) = cd.load(parse(f"(float[n] x) => (y) {{ y = {name}(x) }}")).run(None, {"x": x})
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, getattr(np, name.lower())(x.astype(np.float64)), rtol=3e-7)


def test_powers_are_those_of_c():
    values = f32([0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 7.3, 1e-40, 1e30, np.inf, -np.inf, np.nan])
    x, exponent = np.meshgrid(values, values)
    (y,) = cd.load(parse("(float[n, n] x, float[n, n] e) => (y) { y = Pow(x, e) }")).run(
        None, {"x": x, "e": exponent}
    )
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, f32(np.float_power(x, exponent)), rtol=2e-7)
