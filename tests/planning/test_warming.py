"""Planning ahead, and planning beside calls that are ready."""

import gc
import itertools
import sys
import threading

import numpy as np
import onnx
import pytest
from onnx_support import Sketch, assert_close, parse, peer

import cpudispatch as cd
from cpudispatch.base import capacity
from cpudispatch.base.locking import LOCK
from cpudispatch.graph.session import TracedGraph
from cpudispatch.planning import resources

f32 = np.float32


def decoder():
    text = """(float[1, tokens, 16] x, float[1, past, 16] cache, float[1, 1, total] mask) => (y, keys) {
        new = MatMul(x, w)  keys = Concat <axis = 1> (cache, new)
        turned = Transpose <perm = [0, 2, 1]> (keys)
        scores = MatMul(new, turned)  masked = Add(scores, mask)  weights = Softmax(masked)
        y = MatMul(weights, keys)
    }"""
    return parse(text, w=Sketch().normal(16, 16) / 4)


def step(tokens, past):
    s = Sketch()
    return {
        "x": s.normal(1, tokens, 16),
        "cache": s.normal(1, past, 16),
        "mask": s.normal(1, 1, past + tokens),
    }


@pytest.mark.parametrize("is_partly_stored", [False, True])
def test_no_size_in_the_ranges_plans_afterwards(is_partly_stored, work, monkeypatch, tmp_path):
    """The guards depend on the sizes' parity, and the budget would not hold the plans."""
    monkeypatch.setattr(resources, "SPARE_PLANS", 1)
    text = """(float[1, 2, h, w] x, float[1, 1, h, w] mask) => (y) {
        a = Mul(x, mask)  y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER"> (a)
    }"""
    source, heights, widths = parse(text), range(3, 11), range(76, 59, -3)
    if is_partly_stored:
        onnx.save(source, source := tmp_path / "model.onnx")
        cd.load(source).warm({"x": (1, 2, heights[:2], widths)})
        work.clear()
    model = cd.load(source)
    model.warm({"x": (1, 2, heights, widths)})
    assert work
    for h, w in [(20, 20), (1, 1), (2, 2), *itertools.product(heights, widths)]:
        feed = {"x": np.ones((1, 2, h, w), f32), "mask": np.ones((1, 1, h, w), f32)}
        assert model.run(None, feed)[0].shape == (1, 2, -(-h // 2), -(-w // 2))
        if h not in heights:
            work.clear()
    assert not work


def test_a_size_that_is_pinned_gets_a_plan_each(work):
    text = "(float[n] x) => (y) { s = Shape(x)  z = Concat <axis = 0> (s, s)  a = Expand(x, z)  b = Trilu(a)"
    text += "  y = Resize(b, '', scales) }".replace("'", '"')
    model = cd.load(parse(text, scales=[1, 0.7]))
    model.warm({"x": (range(5, 12),)})
    work.clear()
    assert [model.run(None, {"x": np.ones(n, f32)})[0].shape[0] for n in range(5, 12)] == [*range(5, 12)]
    assert not work


def test_ranges_that_fit_each_other_only_in_part(work):
    model = cd.load(decoder())
    model.warm({"x": (1, range(1, 9), 16), "cache": (1, range(0, 600), 16), "mask": (1, 1, range(1, 609))})
    assert len(work) < 200
    work.clear()
    for tokens, past in itertools.product(range(1, 9), [*range(70), *range(500, 520), 599]):
        model.run(None, step(tokens, past))
    assert not work


def test_a_reply_needs_one_plan_however_long_it_grows(work):
    model, judge = cd.load(decoder()), peer(decoder())
    for past in (40, 2, 63, 64, 65, 511, 512, 513, 3000):
        assert_close(model.run(None, step(1, past)), judge.run(None, step(1, past)))
    assert work == ["trace", "plan"]


def test_a_reply_leaves_no_objects_that_would_set_off_the_collector():
    model, feeds = cd.load(decoder()), [step(1, past) for past in range(2, 110)]
    gc.disable()
    try:
        for feed in feeds[:8]:
            model.run(None, feed)
        before = len(gc.get_objects())
        for feed in feeds[8:]:
            model.run(None, feed)
        assert len(gc.get_objects()) - before < 50
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": (1,)}, "no input 'z'"),
        ({"x": (1, range(3, 3), 16)}, "empty"),
        ({"x": (1, range(-1, 3), 16)}, "shape of input 'x'|shapes"),
        ({"x": (range(1, 3), 4, 16)}, "must have shape"),
        ({"x": range(3)}, "tuple of sizes"),
        ({"x": (1, range(2, 5), 16), "cache": (1, 3, 16), "mask": (1, 1, range(20, 30))}, "node"),
    ],
)
def test_ranges_that_make_no_sense(shapes, message):
    with pytest.raises(cd.Error, match=message):
        cd.load(decoder()).warm(shapes)


def test_a_call_that_plans_holds_up_no_other(monkeypatch):
    model, plan = cd.load(decoder()), TracedGraph.plan
    has_begun, may_end, usual = threading.Event(), threading.Event(), sys.getswitchinterval()
    model.warm({"x": (1, 1, 16), "cache": (1, 9, 16), "mask": (1, 1, 10)})

    def slowly(*arguments, **keywords):
        with LOCK:  # as while it compiles
            has_begun.set()
            assert may_end.wait(60)
        return plan(*arguments, **keywords)

    monkeypatch.setattr(capacity, "CHECKED_BYTES", 1)  # as for large outputs
    model.run(None, step(1, 9))
    monkeypatch.setattr(TracedGraph, "plan", slowly)
    (thread := threading.Thread(target=model.run, args=(None, step(5, 0)))).start()
    try:
        assert has_begun.wait(60)
        model.run(None, step(1, 20))
        assert thread.is_alive() and sys.getswitchinterval() < usual
    finally:
        may_end.set()
        thread.join()
    assert sys.getswitchinterval() == usual
