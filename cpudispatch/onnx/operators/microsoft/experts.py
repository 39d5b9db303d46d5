"""MoE and QMoE: each token goes through two layers of its `k` best experts, and their results are mixed."""

from __future__ import annotations

import math

from ....graph.builder import INT64, GraphBuilder, Span
from ....graph.choosing import Best, sort_keys, take_along
from ....graph.compositions import gelu_by_tanh
from ....graph.experts import Routing
from ....graph.tensors import Tensor, literal
from ....problem.block_format import MIN_BLOCK, PANEL
from ..block_quantized import UINT8, block_weights, unpacked_codes
from ..registry import Call, check_shape, operator, same_type

# For each layer, the positions of its weights and bias; in QMoE, of its scales and zero points too.
_FLOAT_INPUTS = {"fc1": (2, 3), "fc2": (4, 5), "fc3": (6, 7)}
_QUANTIZED_INPUTS = {"fc1": (2, 4, 3, 11), "fc2": (5, 7, 6, 12), "fc3": (8, 10, 9, 13)}
_ROUTER_WEIGHTS = 14
_BITS = ("expert_weight_bits", *(f"{layer}_expert_weight_bits" for layer in _QUANTIZED_INPUTS))


def _lacks(call: Call) -> str | None:
    found = ["use_sparse_mixer"] * bool(call.attribute("use_sparse_mixer"))
    if _is_quantized(call):
        found += [f"quant_type {kind!r}" for kind in [call.attribute("quant_type", "int")] if kind != "int"]
        found += ["weights_prepacked"] * (call.attribute("weights_prepacked", 0) > 0)
        found += [f"{name} 3" for name in _BITS if call.attribute(name) == 3]
    return ", ".join(found) or None


def _is_quantized(call: Call) -> bool:
    return call.node.operator.endswith("QMoE")


@operator("com.microsoft.MoE", "com.microsoft.QMoE", types=("float32",), lacks=_lacks)
def mixture_of_experts(g: GraphBuilder, call: Call) -> Tensor:
    x, inputs = call.x, _QUANTIZED_INPUTS if _is_quantized(call) else _FLOAT_INPUTS
    if x.ndim not in (2, 3) or call[2].ndim != 3 or not call[2].size:
        raise ValueError(f"it needs 2 or 3 axes in its input and 3 in fc1, got {x.shape} and {call[2].shape}")
    (experts, width, _), hidden, tokens = call[2].shape, int(x.shape[-1]), math.prod(x.shape[:-1])
    check_shape("router_probs", call[1], tokens, experts)
    same_type(x, call[1])
    choices, shares = _route(g, call, int(experts))
    routing = Routing(g, choices, int(experts))

    def layer(name: str, rows: Tensor, outputs: int) -> Tensor:
        shape, bias = (int(experts), int(outputs), rows.shape[1]), call.optional(inputs[name][1])
        check_shape(f"the bias of {name}", bias, *shape[:2])
        same_type(x, bias)
        weights = (_quantized_weights if _is_quantized(call) else _float_weights)(g, call, name, shape)
        return routing.linear(rows, weights, shape[1], bias)

    rows = routing.rows(g.reshape(x, (tokens, hidden)))
    third = call.optional(inputs["fc3"][0]) and layer("fc3", rows, width)
    if not third and any(map(call.optional, inputs["fc3"])):
        raise ValueError("it has a bias, scales or zero points for fc3, but no weights")
    inner = _activated(g, call, layer("fc1", rows, width), third)
    return g.reshape(routing.mixed(layer("fc2", inner, hidden), shares), x.shape)


def _route(g: GraphBuilder, call: Call, experts: int) -> tuple[Tensor, Tensor]:
    """Each token's experts and their shares. As in ONNX Runtime, the later of two equal experts wins."""
    logits, count, normalizes = call[1], call.attribute("k", 1), call.flag("normalize_routing_weights")
    if not 1 <= count <= experts:
        raise ValueError(f"k must be from 1 to {experts}, got {count}")
    keys = sort_keys(g, g.slice(logits, {1: Span(experts - 1, experts, -1)}))
    choices = g.apply("sub", experts - 1, g.add(Best, (logits.shape[0], count), INT64, x=keys))
    if _is_quantized(call) and (given := call.optional(_ROUTER_WEIGHTS)):
        check_shape("router_weights", given, *logits.shape)
        shares = take_along(g, given, choices, 1)
        if normalizes:
            total = g.reduce(shares, "sum", [1])
            shares = g.apply("div", shares, g.apply("where", g.apply("equal", total, 0), 1, total))
        return choices, shares
    if normalizes or _is_quantized(call):  # on a CPU, ONNX Runtime's QMoE always does
        return choices, g.softmax(take_along(g, logits, choices, 1), 1, log=False)
    return choices, take_along(g, g.softmax(logits, 1, log=False), choices, 1)


def _activated(g: GraphBuilder, call: Call, first: Tensor, third: Tensor | None) -> Tensor:
    """From the results of fc1 and fc3."""
    kind = call.choice("activation_type", "relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu")
    fusion, width, is_gated = call.attribute("swiglu_fusion", 0), first.shape[1], kind.endswith("glu")
    if is_gated and fusion in (1, 2) and not third and width % 2 == 0:
        half, step = width // 2, 2 if fusion == 1 else 1
        first, third = (g.slice(first, {1: Span(at, half, step)}) for at in (0, 1 if fusion == 1 else half))
    elif is_gated and (fusion or not third):
        raise ValueError(
            f"{kind} needs either fc3, or swiglu_fusion 1 or 2 and an even number of rows in fc1"
        )
    if kind == "swiglu":
        assert third
        return _swiglu(g, call, first, third)
    call.dismiss("activation_alpha", "activation_beta", "swiglu_limit")  # these are SwiGLU's alone
    if call.flag("swiglu_limit_after_activation"):
        raise ValueError(f"swiglu_limit_after_activation needs swiglu, got {kind}")
    if kind in ("gelu", "geglu"):
        first = gelu_by_tanh(g, first)
    elif kind != "identity":
        first = g.apply(kind.removesuffix("2"), first)
    first = g.apply("mul", first, first) if kind == "relu2" else first
    return g.apply("mul", first, third) if third else first


def _swiglu(g: GraphBuilder, call: Call, gate: Tensor, linear: Tensor) -> Tensor:
    limit, is_after = call.attribute("swiglu_limit", math.inf), call.flag("swiglu_limit_after_activation")
    gate = gate if is_after else g.apply("min", gate, limit)
    gate = g.apply(
        "mul", gate, g.apply("sigmoid", g.apply("mul", gate, call.attribute("activation_alpha", 1)))
    )
    gate = g.apply("min", gate, limit) if is_after else gate
    linear = g.apply("add", g.apply("clip", linear, -limit, limit), call.attribute("activation_beta", 0))
    return g.apply("mul", gate, linear)


def _stacked(g: GraphBuilder, x: Tensor) -> Tensor:
    """All experts' rows as one matrix, in which each expert begins a panel."""
    x = g.pad(x, [(0, 0), (0, -x.shape[1] % PANEL), (0, 0)], literal(0, x.dtype))
    return g.reshape(x, (int(x.shape[0] * x.shape[1]), int(x.shape[2])))


def _float_weights(g: GraphBuilder, call: Call, name: str, shape: tuple[int, int, int]) -> Tensor:
    weights = call[_FLOAT_INPUTS[name][0]]
    check_shape(f"the weights of {name}", weights, *shape)
    same_type(call.x, weights)
    return _stacked(g, weights)


def _quantized_weights(g: GraphBuilder, call: Call, name: str, shape: tuple[int, int, int]) -> Tensor:
    (experts, outputs, depth), places = shape, _QUANTIZED_INPUTS[name]
    data, scales, zeros = call[places[0]], call[places[2]], call.optional(places[3])
    call.dismiss(*_BITS)  # each layer reads its own
    bits = call.attribute(f"{name}_expert_weight_bits", call.attribute("expert_weight_bits", 4))
    if bits not in (2, 4, 8) or data.dtype != UINT8 or (zeros and zeros.dtype != UINT8) or depth * bits % 8:
        raise ValueError(f"{name} needs whole uint8 of 2, 4 or 8 bits, got {data.dtype} and {bits} bits")
    check_shape(f"the weights of {name}", data, experts, outputs, depth * bits // 8)
    same_type(call.x, scales)
    block = call.attribute("block_size", 0)
    if block > 0 and scales.ndim == 3:
        if block % MIN_BLOCK:
            raise ValueError(f"block_size must be a multiple of {MIN_BLOCK}, got {block}")
        count = -(-depth // block)
        check_shape(f"the scales of {name}", scales, experts, outputs, count)
        check_shape(f"the zero points of {name}", zeros, experts, outputs, -(-count * bits // 8))
        zeros = zeros and unpacked_codes(g, zeros, bits, count)
    else:
        block, count = depth + -depth % MIN_BLOCK, 1
        check_shape(f"the scales of {name}", scales, experts, outputs)
        check_shape(f"the zero points of {name}", zeros, experts, -(-outputs * bits // 8))
        zeros = zeros and unpacked_codes(g, zeros, bits, outputs)
    scales = _stacked(g, g.reshape(scales, (experts, outputs, count)))
    zeros = zeros and _stacked(g, g.reshape(zeros, (experts, outputs, count)))
    level = call.attribute("accuracy_level", 0)
    return block_weights(g, _stacked(g, data), scales, zeros, depth, bits, block, 4 if level == 4 else 0)
