"""No entrance drops a mask, and computes with the values under it."""

import numpy as np
import pytest
from onnx_support import parse

import cpudispatch as cd
from cpudispatch import signal
from cpudispatch.onnx.compat.session import InferenceSession

X = np.ones((1, 2, 2), "float32")
BYTES = np.ones((2, 2), "int8")
CONV = cd.ConvNode(X.shape, X.shape, padding="same", residual=True)
MODEL = "(float[1,2,2] x) => (float[1,2,2] y) { y = Neg(x) }"


def bound(x):
    session = InferenceSession(parse(MODEL).SerializeToString())
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)


# Each takes a function that masks an array.
ENTRANCES = {
    "conv x": lambda m: cd.conv(m(X), X),
    "conv w": lambda m: cd.conv(X, m(X)),
    "conv bias": lambda m: cd.conv(X, X, m(X[0, 0, :1])),
    "conv out": lambda m: cd.conv(X, X, out=m(X[:, :1, :1])),
    "a list of them": lambda m: cd.conv([list(m(X[0]))], X),
    "conv_transpose": lambda m: cd.conv_transpose(m(X[:, :1]), X),
    "matmul": lambda m: cd.matmul(X, m(X)),
    "linear": lambda m: cd.linear(X, X[0], m(X[0, 0])),
    "quantized_matmul": lambda m: cd.quantized_matmul(m(BYTES), BYTES),
    "quantize_weights": lambda m: cd.quantize_weights(m(X[0])),
    "attention": lambda m: cd.attention(X, X, m(X)),
    "prepare": lambda m: cd.select_impl(CONV).prepare(m(X)),
    "primitive": lambda m: cd.select_impl(CONV).prepare(X)(m(X), residual=X[:, :1]),
    "residual": lambda m: cd.select_impl(CONV).prepare(X)(X, residual=m(X[:, :1])),
    "product": lambda m: cd.select_impl(cd.GemmNode(2, 2, 2)).prepare()(X[0], m(X[0])),
    "convolve": lambda m: signal.convolve(m(X), X),
    "correlate2d": lambda m: signal.correlate2d(X[0], m(X[0])),
    "model": lambda m: cd.load(parse(MODEL)).run(None, {"x": m(X)}),
    "binding": lambda m: bound(m(X)),
}


@pytest.mark.parametrize("name", ENTRANCES)
def test_a_mask_is_refused_unless_it_hides_nothing(name):
    ENTRANCES[name](lambda array: np.ma.array(array, mask=False, copy=True))
    with pytest.raises(ValueError, match="masked array, whose mask would be lost"):
        ENTRANCES[name](lambda array: np.ma.array(array, mask=np.arange(array.size) == 0, copy=True))
