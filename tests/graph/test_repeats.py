"""A repeated block is planned once, and computes what it would if it were planned anew."""

import gc
from unittest import mock

import numpy as np
import pytest
from decoders import Loop, decoder
from onnx import numpy_helper
from onnx_support import Sketch, assert_close, parse, peer
from shape_steps import CHANNELS, STEPS, with_axes

import cpudispatch as cd
from cpudispatch.errors import ModelError
from cpudispatch.graph import session
from cpudispatch.graph.launches import Dispatch
from cpudispatch.graph.ops import Op
from cpudispatch.graph.strided_loop import StridedLoop


def all_different(graph):
    return {op: number for number, op in enumerate(graph.ops(Op))}


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_repeats_change_no_bit(seed, monkeypatch):
    s = Sketch(seed)
    tensors, block = [s.input(s.normal(1, CHANNELS, 1, 1))], (STEPS[seed], s.pick(*STEPS[:7]))
    for step in block * 4:
        tensors.append(step(s, tensors[-1], s.pick(*tensors[-3:])))
    proto = with_axes(s.model(tensors[4], tensors[-1]), 1, CHANNELS, "h", "w")
    feed = {tensors[0]: s.normal(1, CHANNELS, 9, 12)}
    results = cd.load(proto).run(None, feed)
    assert_close(results, peer(proto).run(None, feed), 2e-4)
    monkeypatch.setattr(session, "forms_of", all_different)
    np.testing.assert_array_equal(results, cd.load(proto).run(None, feed))


def bound_launches(blocks):
    s = Sketch()
    x = s.input(s.normal(1, 20, 32))
    for _ in range(blocks):
        y = s.node("LayerNormalization", x, s.normal(32), s.normal(32))
        y = s.node("Tanh", s.node("Add", s.node("MatMul", y, s.normal(32, 48)), s.normal(48)))
        x = s.node("Add", x, s.node("MatMul", y, s.normal(48, 32) / 8))
    proto = with_axes(s.model(x), 1, "tokens", 32)
    with (
        mock.patch.object(Dispatch, "bind", autospec=True, side_effect=Dispatch.bind) as layers,
        mock.patch.object(StridedLoop, "bind", autospec=True, side_effect=StridedLoop.bind) as loops,
    ):
        assert_close(cd.load(proto).run(None, s.feed), peer(proto).run(None, s.feed), 2e-4)
    return layers.call_count, loops.call_count


def test_further_blocks_bind_no_launch():
    assert bound_launches(12) == bound_launches(3) > (0, 0)


def test_further_layers_of_a_stateful_decoder_bind_no_launch():
    counts, ids = [], np.arange(9)[None]
    for layers in (3, 6):
        proto = decoder("decomposed", layers)
        with mock.patch.object(Dispatch, "bind", autospec=True, side_effect=Dispatch.bind) as bind:
            assert_close(cd.load(proto).stateful().run(None, {"input_ids": ids}), [Loop(peer(proto))(ids)])
        counts.append(bind.call_count)
    assert counts[0] == counts[1] > 0


def test_each_repeat_has_its_own_row_in_a_profile():
    s = Sketch()
    x = s.input(s.normal(4, 16))
    for _ in range(4):
        x = s.node("Relu", s.node("MatMul", x, s.normal(16, 16)))
    rows = list(cd.load(s.model(x)).profile(s.feed, repeats=1))
    assert [row.name for row in rows] == [f"MatMul{2 * n}_0" for n in range(4)]
    assert all(row.seconds > 0 and row.flops == 2 * 4 * 16 * 16 for row in rows)


def test_a_failure_names_its_own_node():
    text = (
        "(float[4] x, int64[2] i, int64[2] j) => (float[2] a, float[2] b) {a = Gather(x, i) b = Gather(x, j)}"
    )
    feed = {"x": np.ones(4, np.float32), "i": np.int64([0, 1]), "j": np.int64([0, 7])}
    with pytest.raises(ModelError, match="node 'b' got an index outside"):
        cd.load(parse(text)).run(None, feed)


def test_shape_arithmetic_is_shared_only_where_it_is_the_same():
    s = Sketch()
    x, y = s.input(s.normal(3, 4)), s.input(s.normal(3, 4))
    outputs = []
    for source in (x, y, s.node("Transpose", x)):
        for axis, value in ((0, 1), (1, 1), (1, 2)):
            size = s.node("Gather", s.node("Shape", s.node("Identity", source)), [axis])
            filled = s.node("ConstantOfShape", size, value=numpy_helper.from_array(np.float32([value])))
            outputs += [filled, s.node("Mul", s.node("Identity", source), s.node("ReduceSum", filled))]
    proto = with_axes(s.model(*outputs), "n", 4)
    model, judge = cd.load(proto), peer(proto)
    for rows in (3, 4, 7):
        feed = s.feed | {x: s.normal(rows, 4)}
        assert_close(model.run(None, feed), judge.run(None, feed))


def test_planning_leaves_the_cycle_collector_as_it_was():
    before = gc.get_threshold()
    bound_launches(1)
    assert gc.get_threshold() == before
