"""A model that is dropped is freed at once, without the cycle collector."""

import contextlib
import gc
import pickle
import weakref

import numpy as np
import pytest
from onnx_support import onnxruntime, parse

import cpudispatch as cd

MODELS = {
    "layers": "a = MatMul(x, w)  b = Softmax(a)  y = Add(b, x)",
    "folded": "a = Exp(w)  b = Sinh(a)  c = Transpose(b)  y = MatMul(x, c)",
    "reference": "a = MatMul(x, w)  b = Hardmax(a)  c = Mish(b)  y = Celu(c)",
    "stages": "a = MatMul(x, w)  u = Unique(a)  i = NonZero(u)  s = Shape(i)  y = ConstantOfShape(s)",
    "sequence": "s = SplitToSequence(x)  c = ConcatFromSequence <axis = 0> (s)  y = MatMul(c, w)",
    "branch": """t = ReduceSum <keepdims = 0> (x)  c = Cast <to = 9> (t)
        y = If (c) <then_branch = a () => (p) { p = MatMul(x, w) },
            else_branch = b () => (q) { q = Neg(x) }>""",
    "loops": """y = Loop (two, "", x) <body = outer (i, c, v) => (d, r) {
        d = Identity(c)
        r = Loop (two, "", v) <body = inner (j, e, u) => (f, t) { f = Identity(e)  t = MatMul(u, w) }>
    }>""",
}
X = np.ones((3, 64), np.float32)


def content(name):
    text = f"(float[n, 64] x, int64[1] at) => (y, picked) {{ {MODELS[name]}  picked = Gather(x, at) }}"
    return parse(text, 18, w=np.eye(64, dtype=np.float32), two=2).SerializeToString()


def use(model):
    """In every way, and wrongly too."""
    feed = {"x": X, "at": np.array([0])}
    model.run(None, feed)
    model.profile(feed, repeats=1)
    model.explain()
    model.get_outputs()
    pickle.dumps(model)
    binding = model.io_binding()
    for name, value in feed.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("y")
    model.run_with_iobinding(binding)
    stop = onnxruntime.RunOptions()
    stop.terminate = True
    for arguments in [(feed | {"at": np.array([9])},), (feed | {"x": X.T},), (feed, stop)]:
        with contextlib.suppress(Exception):
            model.run(None, *arguments)
            pytest.fail("the call should have failed")


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_dropped_model_is_freed_without_the_collector(name, is_patched, monkeypatch):
    monkeypatch.setattr("cpudispatch.onnx.compat.session.mostly_python", lambda source: [])

    def load():
        with cd.patch_onnxruntime():
            return (onnxruntime.InferenceSession if is_patched else cd.load)(content(name))

    use(load())  # what compiles or imports for the first time may leave frames behind
    gc.disable()
    try:
        model = load()
        use(model)
        resources = model._resources
        parts = [
            model,
            resources,
            model._contents.source.weights["w"],
            *resources.plans,
            *resources.shared.values(),
        ]
        watched = list(map(weakref.ref, parts))
        del model, resources, parts
        assert [type(part()).__name__ for part in watched if part() is not None] == []
    finally:
        gc.enable()
