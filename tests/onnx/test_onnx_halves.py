"""A float16 model is computed in float32 throughout, also where it is cut into stages."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_support import Sketch, assert_close

import cpudispatch as cd

f16 = np.float16


def rows_that_are_not_zero(s, x):
    places = s.node("NonZero", s.node("ReduceMax", x, [1], keepdims=0))
    return s.node("Gather", x, s.node("Reshape", places, [-1]))


# Each takes the input, and gives its squares, which float16 cannot hold.
ROUTES = {
    "late size": lambda s, x: s.node("Pow", rows_that_are_not_zero(s, x), f16(2)),
    "into python": lambda s, x: s.node("Unique", s.node("Mul", x, x), axis=0),
    "within python": lambda s, x: s.node("Unique", s.node("Unique", s.node("Mul", x, x), axis=0), axis=0),
    "out of python": lambda s, x: s.node("Einsum", s.node("Expand", x, [1, 1, 1]), x, equation="iij,ij->ij"),
    "past two stages": lambda s, x: s.node(
        "Add", s.node("Mul", x, x), s.node("Unique", s.node("Neg", s.node("Unique", s.node("Sub", x, x))))
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_squares_beyond_float16(route):
    s = Sketch(opset=18)
    values = f16(300 + 9 * s.normal(1, 8))
    x = s.input(values)
    mean = s.node("ReduceMean", ROUTES[route](s, x), [1])
    model = cd.load(s.model(s.node("Div", x, s.node("Sqrt", mean))))
    expected = f16(values / np.sqrt(np.mean(np.float64(values) ** 2)))
    for _ in range(2):
        assert_close(model.run(None, s.feed), [expected], 1e-3)


def test_a_cast_to_float32_gets_what_was_computed():
    s = Sketch()
    x = s.input(f16([300, 301]))
    s.check(s.node("Cast", s.node("Mul", x, x), to=TensorProto.FLOAT))


def test_a_cast_rounds_before_a_stage_ends():
    s = Sketch()
    half = s.node("Cast", s.input(np.float32([2049, 1])), to=TensorProto.FLOAT16)
    y = s.node("Sub", s.node("Unique", half), f16(2048))
    assert_close(cd.load(s.model(y)).run(None, s.feed), [f16([-2047, 0])], 0)


def test_statistics_stay_float32():
    s = Sketch()
    x, scale = s.input(s.normal(2, 3, 8, dtype=f16)), s.normal(8, dtype=f16)
    outputs = s.node("com.microsoft.SkipLayerNormalization", x, x, scale, outputs=4)
    outputs += s.node("SimplifiedLayerNormalization", x, scale, outputs=2)
    types = [y.dtype.name for y in cd.load(s.model(*outputs)).run(None, s.feed)]
    assert types == ["float16", "float32", "float32", "float16", "float16", "float32"]
