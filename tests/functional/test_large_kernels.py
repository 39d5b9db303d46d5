"""A kernel may fit the size at hand, and not the smaller sizes that share its bucket."""

import numpy as np
import oracle
import pytest
from onnx_support import onnxruntime, parse

import cpudispatch as cd
from cpudispatch import signal


def whole(*shape):
    return np.random.default_rng(0).integers(-3, 4, shape).astype("float32")


def test_one_call_functions():
    x, w = whole(1024), whole(900)
    assert np.array_equal(signal.correlate(x, w, "valid"), np.correlate(x, w))
    x, w = whole(1, 8, 64, 128), whole(8, 8, 64, 1)
    assert np.array_equal(cd.conv(x, w, strict=True), oracle.convolve(cd.ConvNode(x.shape, w.shape), x, w))
    x, w = whole(1, 64, 64), whole(64, 64, 1)
    np.testing.assert_allclose(
        cd.conv_transpose(x, w, padding=30), np.einsum("nit,io->not", x, w[..., 0])[..., 30:34]
    )


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv(x, long)",
        "h = Conv <strides = [2]> (x, short)  y = Conv(h, half)",
        "h = MaxPool <kernel_shape = [60]> (x)  y = Conv <pads = [1, 1]> (h, short)",
        "h = AveragePool <kernel_shape = [30], strides = [2]> (x)  y = MaxPool <kernel_shape = [16]> (h)",
        "y = ConvTranspose <pads = [30, 30]> (x, short)",
        "h = Slice(x, start, end, axis)  y = Conv <pads = [1, 1]> (h, short)",
        "h = Slice(x, start, end, axis)  t = Transpose <perm = [0, 2, 1]> (h)  s = MatMul(t, h)"
        "  p = Softmax(s)  y = MatMul(p, t)",
    ],
)
def test_models(body):
    weights = {"long": whole(8, 8, 60), "half": whole(8, 8, 29), "short": whole(8, 8, 3)}
    weights |= {"start": np.array([58]), "end": np.array([99]), "axis": np.array([2])}
    model = parse(f"(float[1,8,n] x) => (float[1,a,b] y) {{ {body} }}", **weights)
    ours, theirs = cd.load(model), onnxruntime.InferenceSession(model.SerializeToString())
    for length in (62, 64, 60):
        feed = {"x": whole(1, 8, length)}
        np.testing.assert_allclose(ours.run(None, feed)[0], theirs.run(None, feed)[0], rtol=1e-4, atol=1e-2)
