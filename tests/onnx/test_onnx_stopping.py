"""A long step gives Python its turns, in which `terminate` and Ctrl-C are seen."""

import numpy as np
import pytest
from onnx_support import Sketch

import cpudispatch as cd
from cpudispatch.graph import strided_loop
from cpudispatch.graph.lowering import choosing, recurrence


def recurrent(s, operator, gates):
    x, lengths = s.input(s.normal(90, 5, 3)), s.input(np.int32([90, 0, 7, 61, 2]))
    weights = (s.normal(2, gates * 8, width) / 4 for width in (3, 8))
    return s.node(
        operator, x, *weights, "", lengths, hidden_size=8, direction="bidirectional", outputs=gates - 1
    )


def suppression(s):
    corners = s.normal(2, 150, 2) * 4
    boxes, scores = np.concatenate([corners, corners + 1], 2), s.normal(2, 3, 150)
    return [s.node("NonMaxSuppression", s.input(boxes), s.input(scores), [99], [0.1], [-1.0])]


STEPS = {
    "LSTM": lambda s: recurrent(s, "LSTM", 4),
    "GRU": lambda s: recurrent(s, "GRU", 3),
    "TopK": lambda s: s.node("TopK", s.input(s.normal(3, 500)), [201], outputs=2),
    "NonMaxSuppression": suppression,
}


class Counted:
    """Run options that ask to terminate once they have been looked at often enough."""

    def __init__(self, looks):
        self._looks = looks

    @property
    def terminate(self):
        self._looks -= 1
        return self._looks < 0


@pytest.mark.parametrize("name", STEPS)
def test_a_step_that_suspends_is_right_and_can_be_ended_within(name, monkeypatch):
    s = Sketch()
    outputs = STEPS[name](s)
    cd.load(s.model(*outputs)).run(None, s.feed, Counted(12))
    for module in (choosing, recurrence):
        monkeypatch.setattr(module, "SUSPEND_SECONDS", 1e-6 if module is choosing else 2e-7)
    s.check(*outputs)
    model = cd.load(s.model(*outputs))
    with pytest.raises(cd.Error, match="terminate"):
        model.run(None, s.feed, Counted(12))
    np.testing.assert_equal(model.run(None, s.feed), cd.load(s.model(*outputs)).run(None, s.feed))


def test_a_long_scatter_keeps_its_order_and_can_be_ended_within(monkeypatch):
    monkeypatch.setattr(strided_loop, "ORDERED_ELEMENTS", 32 * 7)
    s = Sketch()
    places, updates = np.int64(s.ints(0, 49, 300)), s.normal(300)
    proto = s.model(s.node("ScatterElements", s.input(np.zeros(50, "f")), s.input(places), s.input(updates)))
    for value in proto.graph.input[1:]:
        value.type.tensor_type.shape.dim[0].dim_param = "n"
    model, expected = cd.load(proto), np.zeros(50, "f")
    for place, update in zip(places, updates, strict=True):
        expected[place] = update
    np.testing.assert_array_equal(model.run(None, s.feed)[0], expected)
    with pytest.raises(cd.Error, match="terminate"):
        model.run(None, s.feed, Counted(12))


def test_a_recurrent_layer_in_numpy_takes_its_input_in_parts():
    s = Sketch()
    x, weights = s.input(s.normal(150, 4, 3)), (s.normal(2, 32, width) / 4 for width in (3, 8))
    s.check(s.node("LSTM", x, *weights, hidden_size=8, direction="bidirectional", clip=2.0), native=False)
