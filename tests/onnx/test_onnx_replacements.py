"""The operators that run in NumPy in place of those of `onnx.reference`, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest
from onnx_support import Sketch, assert_close, parse, peer

import cpudispatch as cd

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}


def ours(s, *outputs):
    return cd.load(s.model(*outputs)).run(None, s.feed)


@pytest.mark.parametrize("k", [0, 1, 4, 9])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.int64])
def test_top_k_gives_ties_to_the_lower_index(dtype, k):
    s = Sketch(k)
    x = np.array(s.ints(-3, 3, (9, 10, 11)), dtype)
    if x.dtype.kind == "i":
        x[x == -3] = np.iinfo(dtype).min
    for axis, largest in [(0, 1), (-2, 0), (-1, 1)]:
        s.check(*s.node("TopK", s.input(x), [k], axis=axis, largest=largest, outputs=2), native=False)


def test_top_k_shows_a_nan():
    s = Sketch()
    _, indices = ours(s, *s.node("TopK", s.input(np.float32([1, np.nan, 3])), [2], outputs=2))
    assert indices.tolist() == [1, 2]


def test_top_k_of_nothing_and_in_old_opsets():
    s = Sketch(opset=11)
    s.check(*s.node("TopK", s.input(s.normal(0)), s.input([0]), outputs=2), native=False)
    s = Sketch(opset=9)
    s.check(*s.node("TopK", s.input(s.normal(3, 8)), k=2, outputs=2), native=False)


@pytest.mark.parametrize("most", [0, 3, 150, 2**63 - 1])
@pytest.mark.parametrize(("classes", "count"), [(1, 1500), (3, 400), (80, 9), (2, 0)])
def test_non_max_suppression_across_blocks(classes, count, most):
    s = Sketch(count)
    starts = s.normal(2, count, 2) * count**0.5
    boxes = np.concatenate([starts, starts + s.normal(2, count, 2) + 8], axis=-1)
    scores = s.normal(2, classes, count).round(1)
    for limits in ([[0.3], [-1.0]], [[0.0]]):
        s.check(s.node("NonMaxSuppression", s.input(boxes), s.input(scores), [most], *limits), native=False)


@pytest.mark.parametrize("stray", [0, 1e30, np.inf, -np.inf])
@pytest.mark.parametrize("spread", [0, 3, 40, 1e5])
def test_non_max_suppression_of_classes_that_were_moved_apart(spread, stray):
    s = Sketch()
    starts = s.normal(1, 2000, 2) * 4 + np.float32(s.ints(-20, 20, (2000, 1))) * np.float32(spread)
    boxes = np.concatenate([starts, starts + 4 + np.tanh(s.normal(1, 2000, 2))], axis=-1)
    boxes[0, 7, 2] += stray
    scores = s.input(s.normal(1, 2, 2000))
    s.check(*(s.node("NonMaxSuppression", s.input(boxes), scores, [most], [0.1]) for most in (600, 2**40)))


def test_a_suppressed_box_suppresses_no_other():
    s = Sketch()
    boxes = np.float32([[[0, at, 1, at + 2] for at in range(301)]])
    scores = -np.arange(301, dtype=np.float32).reshape(1, 1, -1)
    (chosen,) = ours(s, s.node("NonMaxSuppression", s.input(boxes), scores, [999], [0.2]))
    assert chosen[:, 2].tolist() == list(range(0, 301, 2))


def recurrent_inputs(s, operator, sides, lengths):
    """For 6 steps, a batch of 4, 3 features and 5 hidden units."""
    rows = GATES[operator] * 5
    weights = [s.normal(sides, *shape) / 2 for shape in ([rows, 3], [rows, 5], [2 * rows])]
    rest = [s.normal(sides, 4, 5), s.normal(sides, 4, 5), s.normal(sides, 15)]
    return [s.normal(6, 4, 3), *weights, lengths, *rest[: 3 if operator == "LSTM" else 1]]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("operator", GATES)
def test_recurrent_layers_on_padded_batches(operator, seed):
    s = Sketch(seed, opset=14)
    direction = ["forward", "reverse", "bidirectional"][seed % 3]
    sides = 1 + (direction == "bidirectional")
    x, *inputs = recurrent_inputs(s, operator, sides, s.pick("", np.int32([2, 6, 0, 5]), np.int32([3] * 4)))
    options = {"hidden_size": 5, "direction": direction} | s.pick({}, {"clip": 0.7})
    if operator != "RNN":
        options["input_forget" if operator == "LSTM" else "linear_before_reset"] = s.pick(0, 1)
    inputs = inputs[: s.pick(2, 4, 7, 7)]
    outputs = s.node(operator, s.input(x), *inputs, outputs=2 + (operator == "LSTM"), **options)
    s.check(*outputs, native=False)


@pytest.mark.parametrize(
    "name",
    "Relu Softsign Softplus LeakyRelu ThresholdedRelu Elu Affine ScaledTanh HardSigmoid".split(),
)
@pytest.mark.parametrize("operator", GATES)
def test_recurrent_activations(operator, name):
    s = Sketch(opset=14)
    x, *inputs = recurrent_inputs(s, operator, 2, "")
    names = ["HardSigmoid", name, name][-1 if operator == "RNN" else 0 :][: ACTIVATIONS[operator]] * 2
    options = {"activation_alpha": [0.3, 0.6, 0.2, 0.4, 0.7, 0.1], "activation_beta": [0.4, 0.2, 0.5] * 2}
    options |= {"hidden_size": 5, "direction": "bidirectional", "activations": names}
    s.check(*s.node(operator, s.input(x), *inputs, outputs=2, **options), native=False)


def test_a_batch_first_lstm_is_the_usual_one_transposed():
    s = Sketch(opset=14)
    x, w, r, bias, lengths, h, c, _ = recurrent_inputs(s, "LSTM", 2, np.int32([2, 6, 1, 5]))
    options = {"hidden_size": 5, "direction": "bidirectional", "outputs": 3}
    usual = s.node("LSTM", s.input(x), w, r, bias, lengths, h, c, **options)
    y, *states = peer(s.model(*usual)).run(None, s.feed)
    x, h, c = (array.swapaxes(0, 1) for array in (x, h, c))
    found = ours(s, *s.node("LSTM", s.input(x), w, r, bias, lengths, h, c, layout=1, **options))
    assert_close(found, [np.moveaxis(y, 2, 0), *(state.swapaxes(0, 1) for state in states)])


@pytest.mark.parametrize(("last_axis", "onesided"), [((), 1), ((), 0), ((1,), 1), ((2,), 0)])
def test_stft_also_of_a_signal_that_shape_inference_refuses(last_axis, onesided):
    s = Sketch(opset=17)
    signal = s.input(s.normal(1, 99, *last_axis))
    for frame in ([s.normal(20)], ["", 16], [s.normal(15), 15]):
        s.check(s.node("Relu", s.node("STFT", signal, 5, *frame, onesided=onesided)), native=False)


def test_the_faint_bins_of_a_steady_signal_have_a_phase():
    s = Sketch(opset=17)
    window = np.hanning(21)[:-1].astype(np.float32)
    signal = np.linspace(0.01, 0.9, 50, dtype=np.float32)[:, None].repeat(20, axis=1)
    (spectra,) = ours(s, s.node("STFT", s.input(signal), 5, window))
    assert spectra.any(axis=-1).all()


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters(reduction):
    s = Sketch(opset=18)
    x, count = s.shuffled_input(s.normal(3, 4, 5)), 1 if reduction == "none" else 7
    places = s.ints(-4, 3, (2, count, 5))
    elements = s.node("ScatterElements", x, places, s.normal(2, count, 5), axis=-2, reduction=reduction)
    rows = s.node("ScatterND", x, s.ints(-3, 2, (count, 2)), s.normal(count, 5), reduction=reduction)
    none = s.node("ScatterND", x, np.zeros((0, 3), np.int64), s.normal(0), reduction=reduction)
    s.check(elements, rows, none, native=False)


@pytest.mark.parametrize("seed", range(30))
def test_max_pool_with_indices(seed):
    s = Sketch(seed, opset=12)
    rank = 1 + seed % 3
    x = np.array(s.ints(-128, -125, [2, 3, *s.ints(5, 8, rank)]), s.pick(np.float32, np.int8))
    options = {
        "kernel_shape": s.ints(2, 3, rank),
        "strides": s.ints(1, 2, rank),
        "storage_order": s.pick(0, 1),
    }
    explicit = {"pads": s.ints(0, 1, 2 * rank), "dilations": s.ints(1, 2, rank), "ceil_mode": s.pick(0, 1)}
    options |= s.pick(explicit, explicit, {"auto_pad": s.pick("SAME_UPPER", "SAME_LOWER", "VALID")})
    s.check(*s.node("MaxPool", s.shuffled_input(x + 1), outputs=2, **options), native=False)


def test_max_pool_rounds_up_only_to_windows_that_meet_the_input():
    s = Sketch(opset=12)
    options = {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    y, indices = ours(
        s, *s.node("MaxPool", s.input(np.float32([[[1, 3, 2, np.nan, 5]]])), outputs=2, **options)
    )
    assert_close([y, indices], [np.float32([[[1, 3, np.nan]]]), np.array([[[0, 1, 3]]])])


@pytest.mark.parametrize("shape", [[], [[2, 3, 7, 9]]])
def test_max_unpool(shape):
    s = Sketch()
    options = {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled = s.node("MaxPool", s.input(s.normal(2, 3, 6, 8)), outputs=2, **options)
    s.check(s.node("MaxUnpool", *pooled, *shape, **options), native=False)


def test_a_list_of_one_number_serves_as_a_scalar():
    s = Sketch(opset=20)
    x = s.input(s.normal(2, 7, 1))
    hot = s.node("OneHot", s.input([2, -1, 0]), [4], [0.0, 1.0])
    s.check(
        s.node("CumSum", x, [1], reverse=1), s.node("DFT", x, s.input([8]), s.input([1])), hot, native=False
    )


@pytest.mark.parametrize("seed", range(6))
def test_scan_along_any_axis_in_either_direction(seed):
    s = Sketch(seed)
    body = onnx.parser.parse_graph(
        "body (float[3] sum, float[3] row) => (float[3] next, float[3] out)"
        "{ next = Add(sum, row)  out = Mul(next, input0) }"
    )
    options = {f"scan_{side}_axes": [s.pick(0, 1, -1)] for side in ("input", "output")}
    options |= {f"scan_{side}_directions": [s.pick(0, 1)] for side in ("input", "output")}
    inputs = s.input(s.normal(3)), s.input(s.normal(3, 3))
    s.check(*s.node("Scan", *inputs, body=body, num_scan_inputs=1, outputs=2, **options), native=False)


def test_a_loop_of_no_turns_gives_the_declared_type():
    model = parse("""(int64 turns, int64[2] x) => (int64[n, 2] y) {
        y = Loop(turns, "") <body = body (int64 i, bool c) => (bool d, int64[2] row) {
            d = Identity(c)  row = Add(x, i) }> }""")
    for turns in (0, 3):
        feed = {"turns": np.array(turns), "x": np.array([4, 7])}
        assert_close(cd.load(model).run(None, feed), peer(model).run(None, feed))


@pytest.mark.parametrize(
    "body",
    [
        "z = Softmax(x)",
        "z = LogSoftmax <axis = -2> (x)",
        "z = BatchNormalization <momentum = 0.9, epsilon = 0.5> (x, w, w, w, w)",
        "u = Unsqueeze <axes = [3, 0, 1]> (x)  z = Squeeze <axes = [3, 0]> (u)",
    ],
)
def test_old_opsets_keep_their_meaning_in_a_loop(body):
    text = f"""(int64 turns, float[2, 3, 4] x) => (y) {{
        y = Loop(turns, "") <body = body (int64 i, bool c) => (bool d, z) {{ d = Identity(c)  {body} }}> }}"""
    model = parse(text, 11, w=[1.0, 2.0, 3.0])
    feed = {"turns": np.array(2), "x": Sketch().normal(2, 3, 4)}
    assert_close(cd.load(model).run(None, feed), peer(model).run(None, feed))


@pytest.mark.parametrize("position", [-3, -1, 0, 2, 3])
def test_unbind_and_insert_as_pytorch_writes_them(position):
    s = Sketch()
    rows = s.node("SplitToSequence", s.input(s.normal(2, 3, 4)), 1, axis=-2, keepdims=0)
    extra = s.input(s.normal(2, 4))
    longer = s.node("SequenceInsert", rows, extra, position)
    single = s.node("SequenceInsert", s.node("SequenceEmpty"), extra, 0)
    s.check(*(s.node("ConcatFromSequence", item, axis=0) for item in (rows, longer, single)), native=False)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("operator", "inputs", "options", "words"),
    [
        ("TopK", [zeros(3), [4]], {"outputs": 2}, "k must be from 0 to 3, got 4"),
        ("NonMaxSuppression", [zeros(1, 3, 4), zeros(1, 1, 2)], {}, "boxes must have shape"),
        ("RNN", [zeros(2, 1, 3), zeros(1, 4, 2), zeros(1, 4, 4)], {}, "W must have shape"),
        ("RNN", [zeros(2, 1, 1), zeros(1, 1, 1), zeros(1, 1, 1), "", np.int32([3])], {}, "from 0 to 2"),
        ("STFT", [zeros(1, 9), 2, zeros(10)], {}, "do not fit a signal of 9"),
        ("ScatterElements", [zeros(3), [3], zeros(1)], {"reduction": "add"}, "index 3 is out of bounds"),
        ("ScatterND", [zeros(3, 2), [[1]], zeros(1)], {}, "updates must have shape"),
        ("MaxUnpool", [zeros(1, 1, 1), [[[2]]]], {"kernel_shape": [2]}, "index is outside"),
    ],
)
def test_a_node_that_cannot_run_is_named_with_the_cause(operator, inputs, options, words):
    s = Sketch(opset=20)
    outputs = s.node(operator, s.input(inputs[0]), *inputs[1:], **options)
    with pytest.raises(cd.Error, match=f"node '{operator}.*{words}"):
        ours(s, *np.atleast_1d(outputs))
