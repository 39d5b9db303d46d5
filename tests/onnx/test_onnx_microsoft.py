"""ONNX Runtime's own operators, each against ONNX Runtime."""

import numpy as np
import pytest
from onnx_support import Sketch, assert_close, computing, peer

import cpudispatch as cd

MS = "com.microsoft."
i32, u8, i8, f32 = np.int32, np.uint8, np.int8, np.float32


def draw(s, dtype, *shape):
    return s.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def weights(s, *shape):
    """Seven bits, with which ONNX Runtime's sums cannot saturate on a CPU without VNNI."""
    return draw(s, i8, *shape) // 2


MASKS = {
    "none": lambda keys: None,
    "lengths": lambda keys: i32([keys, 2]),
    "ends and starts": lambda keys: i32([keys, 3, 0, 0]),
    "keys": lambda keys: (np.arange(keys) < [[keys], [2]]).astype(i32),
    "pairs": lambda keys: np.tri(5, keys, 1, i32)[None].repeat(2, 0),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("past", "is_causal", "has_bias"), [(0, 0, False), (0, 1, True), (3, 1, False)])
def test_attention(mask, past, is_causal, has_bias):
    s = Sketch()
    given = MASKS[mask](5 + past)
    optional = [
        given,
        s.normal(2, 2, 3, past, 8) if past else None,
        s.normal(1, 3, 5, 5) if has_bias else None,
    ]
    inputs = ["" if item is None else s.input(item) for item in optional]
    x, options = s.input(s.normal(2, 5, 20)), {"num_heads": 3, "unidirectional": is_causal}
    s.check(*s.node(MS + "Attention", x, s.normal(20, 72) / 4, s.normal(72), *inputs, outputs=2, **options))


@pytest.mark.parametrize("mask", ["none", "lengths", "keys"])
@pytest.mark.parametrize("form", ["self", "past", "cross in heads"])
def test_multi_head_attention(mask, form):
    s = Sketch()
    keys = {"self": 5, "past": 9, "cross in heads": 7}[form]
    q = s.input(s.normal(2, 5, 24))
    k, v = (s.input(s.normal(2, 3, 7, 8) if form == "cross in heads" else s.normal(2, 5, 24)) for _ in "kv")
    past = [s.input(s.normal(2, 3, 4, 8)) for _ in "kv"] if form == "past" else []
    given = MASKS[mask](keys)
    inputs = (
        q,
        k,
        v,
        s.normal(72),
        "" if given is None else s.input(given),
        s.input(s.normal(2, 1, 5, keys)),
        *past,
    )
    options = {"num_heads": 3, "scale": 0.2, "unidirectional": int(form == "past")}
    outputs = s.node(MS + "MultiHeadAttention", *inputs, outputs=3, **options)
    s.check(*outputs[: 1 if form == "cross in heads" else 3])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0},
        {"local_window_size": 3, "scale": 0.1},
        {"do_rotary": 1, "packed": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("queries", "room", "lengths"),
    [(6, 0, [6, 6]), (6, 9, [6, 6]), (1, 5, [6, 6]), (1, 9, [6, 3]), (3, 4, [7]), (3, 12, [7])],
)
def test_group_query_attention(options, queries, room, lengths):
    s, options, batch = Sketch(), dict(options), len(lengths)
    if options.pop("packed", False):
        given = [s.input(s.normal(batch, queries, 8 * 32)), "", ""]
    else:
        given = [s.input(s.normal(batch, queries, heads * 32)) for heads in (4, 2, 2)]
    given += [s.input(s.normal(batch, 2, room, 32)) for _ in "kv"]
    given += [s.input(i32(lengths) - 1), i32(max(lengths))]
    angles = s.normal(16, 8)
    given += [np.cos(angles), np.sin(angles)] if options.get("do_rotary") else []
    s.check(*s.node(MS + "GroupQueryAttention", *given, outputs=3, num_heads=4, kv_num_heads=2, **options))


def test_a_form_that_nothing_runs_is_refused_at_load():
    s = Sketch()
    x, cache, one = s.input(s.normal(1, 1, 8)), s.input(s.normal(1, 1, 2, 8)), s.input(i32([2]))
    options = {"num_heads": 1, "kv_num_heads": 1, "kv_cache_bit_width": 8}
    y = s.node(MS + "GroupQueryAttention", x, x, x, cache, cache, one, one, **options)
    with pytest.raises(cd.UnsupportedError, match="GroupQueryAttention with kv_cache_bit_width"):
        cd.load(s.model(y))


@pytest.mark.parametrize("shape", [(2, 5, 48), (2, 3, 5, 16)])
@pytest.mark.parametrize(
    "options", [{}, {"interleaved": 1}, {"rotary_embedding_dim": 8, "num_heads": 3}], ids=str
)
@pytest.mark.parametrize("positions", [[2], [[0, 1, 2, 3, 4], [7, 1, 1, 0, 9]]])
def test_rotary_embedding(shape, options, positions):
    s = Sketch()
    angles = s.normal(10, options.get("rotary_embedding_dim", 16) // 2)
    inputs = s.input(s.normal(*shape)), s.input(positions), np.cos(angles), np.sin(angles)
    s.check(s.node(MS + "RotaryEmbedding", *inputs, **options))


def test_layer_norms_are_one_kernel_after_their_sums():
    s = Sketch()
    x, skip = s.input(s.normal(2, 5, 40)), s.input(s.normal(5, 40))
    a = s.node(MS + "SkipLayerNormalization", x, skip, *(s.normal(40) for _ in range(3)), outputs=4)
    b = s.node(MS + "SkipSimplifiedLayerNormalization", x, skip, s.normal(40), outputs=4, epsilon=0.1)
    c = s.node("SimplifiedLayerNormalization", x, s.normal(40))
    assert len(computing(s.check(a[0], a[3], b[0], b[3], c))) == 3


@pytest.mark.parametrize("is_full", [False, True])
def test_embed_layer_norm(is_full):
    s = Sketch()
    ids, mask = s.input(i32([[3, 1, 4], [1, 5, 9]])), s.input(i32([[1, 1, 1], [1, 1, 0]]))
    tables = s.normal(10, 24), s.normal(6, 24), s.normal(2, 24) if is_full else ""
    more = [mask, s.input(i32([[5, 1, 0], [2, 2, 2]]))] if is_full else []
    inputs = ids, mask if is_full else "", *tables, s.normal(24), s.normal(24), *more
    s.check(*s.node(MS + "EmbedLayerNormalization", *inputs, outputs=3))


def test_fused_activations_and_layers():
    s = Sketch()
    x, image = s.input(s.normal(2, 3, 7, 9) * 2), s.input(s.normal(1, 4, 6, 6))
    outputs = [s.node(MS + name, x) for name in ("Gelu", "FastGelu", "QuickGelu")]
    outputs += [s.node(MS + name, x, s.normal(9)) for name in ("BiasGelu", "FastGelu")]
    outputs += [
        s.node(MS + "FusedMatMul", x, x, transB=1, alpha=0.5),
        s.node(MS + "FusedMatMul", x, x, transA=1, transBatchA=1, transBatchB=1),
        s.node(
            MS + "FusedGemm", s.input(s.normal(3, 5)), s.normal(5, 4), activation="Elu", activation_alpha=0.3
        ),
    ]
    for name, parameters in (("Relu", {}), ("Clip", [-1.0, 0.5]), ("HardSigmoid", [0.3, 0.4])):
        options = {"activation": name, "pads": [1] * 4} | (
            {"activation_params": parameters} if parameters else {}
        )
        outputs.append(s.node(MS + "FusedConv", image, s.normal(4, 4, 3, 3), s.normal(4), image, **options))
    s.check(*outputs)


def check_steps(s, *outputs):
    """8-bit results may differ by one step, where a rounding is close."""
    proto = s.model(*outputs)
    model = cd.load(proto)
    for name, ours, theirs in zip(
        outputs, model.run(None, s.feed), peer(proto).run(None, s.feed), strict=True
    ):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        assert np.abs(ours.astype(int) - theirs).max() <= 1 and np.mean(ours != theirs) < 0.05, name
    assert "ref_any" not in {row.impl for row in model.explain()}


@pytest.mark.parametrize("dtype", [u8, i8])
def test_qlinear_operators(dtype):
    s = Sketch()
    middle = 128 if dtype == u8 else 0
    a, b = ([s.input(draw(s, dtype, 2, 6, 5, 5)), f32(scale), dtype(middle + 3)] for scale in (0.031, 0.0173))
    grid, unit = [f32(0.0437), dtype(middle - 9)], [f32(1 / 256), dtype(middle - 128)]
    conv = weights(s, 4, 5, 3, 3), f32(0.00113), i8(0), *grid, i32([5, -700, 0, 90])
    check_steps(
        s,
        s.node(MS + "QLinearAdd", *a, *b, *grid),
        s.node(MS + "QLinearMul", *a, *b, *grid),
        s.node(MS + "QLinearSigmoid", *a, *unit),
        s.node(MS + "QLinearLeakyRelu", *a, *grid, alpha=0.1),
        s.node(MS + "QLinearSoftmax", *a, *unit, opset=13),
        s.node(MS + "QLinearConcat", *grid, *a, *b, axis=1),
        s.node(MS + "QLinearWhere", s.input(s.normal(5) > 0), *a, *b, *grid),
        s.node(MS + "QLinearAveragePool", *a, *grid, kernel_shape=[3, 2], channels_last=1),
        s.node(MS + "QLinearGlobalAveragePool", *a, *grid, channels_last=0),
        s.node(MS + "NhwcMaxPool", a[0], kernel_shape=[2, 2]),
        s.node(MS + "QLinearConv", *a, *conv, channels_last=1),
        s.node(
            MS + "QGemm",
            s.input(draw(s, dtype, 9, 30)),
            *a[1:],
            weights(s, 4, 30),
            *conv[1:3],
            conv[-1],
            *grid,
            transB=1,
        ),
    )


def test_quantized_products_with_float_results():
    s = Sketch()
    x, steps = s.input(s.normal(2, 5, 24)), s.input(draw(s, u8, 2, 5, 24))
    w, scales, zeros = weights(s, 24, 72), abs(s.normal(72)) / 300, np.zeros(72, i8)
    report = s.check(
        s.node(MS + "DynamicQuantizeMatMul", x, w, scales, zeros, s.normal(72)),
        s.node(
            MS + "MatMulIntegerToFloat",
            steps,
            w,
            s.input(f32(0.02)),
            scales,
            s.input(u8(99)),
            zeros,
            s.normal(72),
        ),
        s.node(
            MS + "QAttention",
            steps,
            w,
            s.normal(72),
            f32(0.01),
            scales,
            s.input(i32([5, 2])),
            u8(120),
            zeros,
            num_heads=3,
        ),
        s.node(MS + "QGemm", s.input(draw(s, u8, 3, 24)), f32(0.1), u8(7), w, scales, zeros, alpha=0.5),
    )
    assert [row.arithmetic for row in report if row.operator.endswith(("MatMul", "Float", "Gemm"))] == [
        "int8"
    ] * 3


def test_a_dynamically_quantized_lstm_is_within_its_peers_rounding():
    s = Sketch()
    scales, zeros = f32([0.003, 0.002]), i8([0, 0])
    inputs = (
        s.input(s.normal(7, 3, 12)),
        weights(s, 2, 12, 80),
        weights(s, 2, 20, 80),
        s.normal(2, 160),
        *[""] * 4,
    )
    options = {"outputs": 3, "hidden_size": 20, "direction": "bidirectional"}
    proto = s.model(*s.node(MS + "DynamicQuantizeLSTM", *inputs, scales, zeros, scales, zeros, **options))
    assert_close(cd.load(proto).run(None, s.feed), peer(proto).run(None, s.feed), 0.02)


@pytest.mark.parametrize("causal", [0, 1])
def test_many_queries_share_the_gathering_of_keys_that_lie_between_other_heads(causal):
    s = Sketch()
    q, k, v = (s.input(s.normal(2, 290, 6 * 20)) for _ in range(3))
    s.check(s.node(MS + "MultiHeadAttention", q, k, v, num_heads=6, unidirectional=causal))
