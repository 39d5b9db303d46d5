"""MoE, QMoE and CausalConvWithState, against ONNX Runtime, or against NumPy where that lacks a form."""

import numpy as np
import pytest
from onnx_support import Sketch, assert_close, peer

import cpudispatch as cd

EXPERTS, HIDDEN, INNER = 5, 64, 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": 1.0}


def tokens(s, *shape):
    return s.input(s.normal(*shape, HIDDEN)), s.input(s.normal(int(np.prod(shape)), EXPERTS))


def layers(s, width, inner):
    return [
        s.normal(EXPERTS, width, HIDDEN) / 4,
        s.normal(EXPERTS, width),
        s.normal(EXPERTS, HIDDEN, inner),
        s.normal(EXPERTS, HIDDEN),
    ]


def quantized_layer(s, outputs, depth, bits, block):
    """Its weights, scales and bias, and its zero points."""
    by_block = (EXPERTS, outputs, depth // block) if block else (EXPERTS, outputs)
    codes, zeros = (
        s.random.integers(0, 256, (*shape[:-1], -(-shape[-1] * bits // 8)), np.uint8)
        for shape in ((EXPERTS, outputs, depth), by_block)
    )
    return [codes, abs(s.normal(*by_block)) / 2**bits, s.normal(EXPERTS, outputs)], zeros


def qmoe(s, shape, bits, block, has_zeros, *router_weights, **attributes):
    first, zeros1 = quantized_layer(s, 2 * INNER, HIDDEN, bits, block)
    second, zeros2 = quantized_layer(s, HIDDEN, INNER, bits, block)
    zeros = [zeros1, zeros2, ""] if has_zeros else [""] * 3
    attributes |= SWIGLU | {"expert_weight_bits": bits, "block_size": block or None, "k": 2}
    inputs = *tokens(s, *shape), *first, *second, "", "", "", *zeros, *router_weights
    return s.node("com.microsoft.QMoE", *inputs, **attributes)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((1,), {"k": 2, "activation_type": "gelu"}),
        ((2, 19), SWIGLU | {"k": 3, "swiglu_limit": 1.5, "normalize_routing_weights": 1}),
    ],
)
@pytest.mark.parametrize("is_constant", [True, False])
def test_moe(shape, attributes, is_constant):
    s = Sketch()
    weights = layers(s, 20 * (1 + attributes.get("swiglu_fusion", 0)), 20)
    x, logits = tokens(s, *shape)
    s.feed[logits] = s.feed[logits].round()  # so that experts tie
    s.check(
        s.node(
            "com.microsoft.MoE", x, logits, *(weights if is_constant else map(s.input, weights)), **attributes
        )
    )


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 32, False), (4, 16, True), (8, 0, True), (2, 32, False)]
)
def test_qmoe(bits, block, has_zeros):
    s = Sketch()
    s.check(qmoe(s, (7,), bits, block, has_zeros))


@pytest.mark.parametrize("normalizes", [0, 1])
def test_router_weights_mix_the_experts_that_the_logits_choose(normalizes):
    s = Sketch()
    shares = s.input(abs(s.normal(7, EXPERTS)))
    s.check(qmoe(s, (7,), 4, 32, False, shares, normalize_routing_weights=normalizes))


def test_one_model_rounds_inputs_for_any_number_of_tokens():
    s = Sketch()
    exact, rounded = (
        each.model(qmoe(each, (1, 1), 4, 32, False, accuracy_level=level))
        for each, level in ((s, 0), (Sketch(), 4))
    )
    for proto in (exact, rounded):
        proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "tokens"
        proto.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "tokens"
    model, truth = cd.load(rounded), peer(exact)
    for count in (1, 70, 65):
        feed = {"input0": s.normal(1, count, HIDDEN), "input1": s.normal(count, EXPERTS)}
        feed["input1"][:, 0] += 9 * (count == 65)  # one expert gets all tokens
        assert_close(model.run(None, feed), truth.run(None, feed), 0.02)
    assert model.run(None, {name: x[..., :0, :] for name, x in feed.items()})[0].shape == (1, 0, HIDDEN)


def test_an_expert_without_tokens_plays_no_part():
    s = Sketch()
    weights, (x, logits) = layers(s, INNER, INNER), tokens(s, 3)
    s.feed[logits][:, 2] = -9
    for array in weights:
        array[2] = np.nan
    s.check(s.node("com.microsoft.MoE", x, logits, *weights, k=2))


@pytest.mark.parametrize("form", ["halves", "fc3", "silu"])
def test_the_gate_and_the_linear_part_may_lie_apart(form):
    s, other = Sketch(), Sketch()
    w, b, *second = layers(s, 2 * INNER, INNER)
    given = tokens(s, 3)
    expected = peer(
        s.model(s.node("com.microsoft.MoE", *given, w, b, *second, activation_type="swiglu", swiglu_fusion=1))
    )
    other.feed, attributes = s.feed, {"activation_type": "silu" if form == "silu" else "swiglu"}
    weights = [w[:, ::2], b[:, ::2], *second, w[:, 1::2], b[:, 1::2]]
    if form == "halves":
        weights = [np.concatenate([item[:, ::2], item[:, 1::2]], 1) for item in (w, b)] + second
        attributes["swiglu_fusion"] = 2
    model = cd.load(other.model(other.node("com.microsoft.MoE", *given, *weights, **attributes)))
    assert_close(model.run(None, s.feed), expected.run(None, s.feed))


@pytest.mark.parametrize(
    ("attributes", "function"),
    [
        ({"activation_type": "relu2"}, lambda x: np.maximum(x, 0) ** 2),
        (
            {"activation_type": "geglu", "swiglu_fusion": 1},
            lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) * x,
        ),
        (
            {
                "activation_type": "swiglu",
                "swiglu_fusion": 1,
                "swiglu_limit": 0.5,
                "swiglu_limit_after_activation": 1,
            },
            lambda x: np.minimum(x / (1 + np.exp(-x)), 0.5) * x.clip(-0.5, 0.5),
        ),
    ],
)
def test_activations_that_onnx_runtime_has_only_on_gpus(attributes, function):
    s, same = Sketch(), np.eye(HIDDEN, dtype="float32")[None]
    x, first = s.normal(1, HIDDEN), same.repeat(1 + attributes.get("swiglu_fusion", 0), 1)
    y = s.node("com.microsoft.MoE", s.input(x), s.input(s.normal(1, 1)), first, "", same, **attributes)
    assert_close(cd.load(s.model(y)).run(None, s.feed), [function(x)])


def test_weight_bits_quantizes_experts():
    s = Sketch()
    proto = s.model(s.node("com.microsoft.MoE", *tokens(s, 3), *layers(s, INNER, INNER), k=2))
    model = cd.load(proto, weight_bits=8)
    assert_close(model.run(None, s.feed), peer(proto).run(None, s.feed), 0.02)
    assert max(item.nbytes for item in model._resources.shared.values()) < 1.2 * EXPERTS * HIDDEN * INNER


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"use_sparse_mixer": 1}, "use_sparse_mixer"),
        ({"quant_type": "fp4"}, "quant_type 'fp4'"),
        ({"weights_prepacked": 1}, "weights_prepacked"),
        ({"fc2_expert_weight_bits": 3}, "fc2_expert_weight_bits 3"),
        ({"fc2_expert_weight_bits": 8}, r"weights of fc2 must have shape \(5, 64, 32\)"),
        ({"novelty": 1}, "attribute 'novelty'"),
    ],
)
def test_other_forms_are_refused_by_name(attributes, message):
    s = Sketch()
    proto = s.model(qmoe(s, (1,), 4, 32, False, **attributes))
    with pytest.raises(cd.Error, match=message):
        cd.load(proto).run(None, s.feed)


@pytest.mark.parametrize(
    ("x", "state", "attributes"),
    [
        ((2, 24, 7), (2, 24, 3), {"activation": "silu", "ndim": 1, "state_window": 0}),
        ((2, 24, 1), (2, 24, 6), {"dilation": 2}),
        ((1, 24, 2), None, {}),
        ((2, 5, 4, 6), (2, 3, 4, 6), {"channels_last": 1, "activation": "swish"}),
    ],
)
def test_causal_conv(x, state, attributes):
    s = Sketch()
    inputs = (
        s.input(s.normal(*x)),
        s.normal(24, 1, 4),
        s.normal(24),
        s.input(s.normal(*state)) if state else "",
    )
    s.check(*s.node("com.microsoft.CausalConvWithState", *inputs, outputs=2, **attributes))


def test_a_window_holds_the_state_after_each_last_position():
    s = Sketch()
    x, w, past = s.normal(1, 8, 2), s.normal(8, 1, 3), s.normal(3, 1, 8, 2)
    results = s.node(
        "com.microsoft.CausalConvWithState", s.input(x), w, "", s.input(past), outputs=2, state_window=3
    )
    whole = np.concatenate([past[-1], x], -1)
    y = sum(whole[..., tap : tap + 2] * w[:, :, tap] for tap in range(3))
    assert_close(cd.load(s.model(*results)).run(None, s.feed), [y, np.stack([0 * x, whole[..., 1:3], x])])


@pytest.mark.parametrize("attribute", ["ndim", "state_length", "state_channels_last"])
def test_other_causal_convolutions_are_refused_at_load(attribute):
    s = Sketch()
    inputs = s.input(s.normal(1, 8, 2)), s.normal(8, 1, 3)
    with pytest.raises(cd.Error, match=attribute):
        cd.load(s.model(*s.node("com.microsoft.CausalConvWithState", *inputs, outputs=2, **{attribute: 2})))
