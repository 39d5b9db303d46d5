"""The float operators that ONNX Runtime's optimisers make of several. Our passes fuse their parts again."""

from __future__ import annotations

from functools import reduce

import numpy as np

from ....graph.builder import GraphBuilder
from ....graph.compositions import in_order
from ....graph.tensors import Tensor, literal
from ..arithmetic import gelu
from ..layers import conv, gemm
from ..normalisation import layer_norm, rms_norm
from ..registry import OPERATORS, Call, operator, same_type

INT32 = np.dtype(np.int32)
EPSILON = 1e-12
_SCALED = {"ScaledTanh": "tanh", "ParametricSoftplus": "softplus"}  # alpha * function(beta * x)


def _sum(g: GraphBuilder, *terms: Tensor | None) -> Tensor:
    return reduce(lambda a, b: g.apply("add", a, b), filter(None, terms))


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelus(g: GraphBuilder, call: Call) -> Tensor:
    form = "tanh" if call.node.operator.endswith("FastGelu") else "none"
    return gelu(
        g,
        call.like(
            "Gelu",
            _sum(g, *call.optionals(0, 1 if call.node.operator.endswith(".Gelu") else 2)),
            approximate=form,
        ),
    )


@operator("com.microsoft.QuickGelu")
def quick_gelu(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("mul", call.x, g.apply("sigmoid", g.apply("mul", call.x, call.attribute("alpha", 1.702))))


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(g: GraphBuilder, call: Call) -> list[Tensor]:
    total, epsilon = _sum(g, call.x, call.optional(4), call[1]), call.attribute("epsilon", EPSILON)
    return [
        *layer_norm(g, call.like("LayerNormalization", total, call[2], call.optional(3), epsilon=epsilon)),
        total,
    ]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(g: GraphBuilder, call: Call) -> list[Tensor]:
    total, epsilon = _sum(g, call.x, call.optional(3), call[1]), call.attribute("epsilon", EPSILON)
    y, factor = rms_norm(g, call.like("RMSNormalization", total, call[2], epsilon=epsilon))
    return [y, g.expand(literal(0, factor.dtype), factor.shape), factor, total]


@operator("com.microsoft.EmbedLayerNormalization", types=("int32",))
def embed_layer_norm(g: GraphBuilder, call: Call) -> list[Tensor]:
    words, segments, mask = call.x, call.optional(1), call.optional(7)
    batch, tokens = words.shape
    call.dismiss("mask_index_type")  # a hint for shape inference
    lookups = (call[2], words), (call[3], call.optional(8) or g.arange(tokens)), (call.optional(4), segments)
    total = _sum(g, *(g.gather(table, indices, 0) for table, indices in lookups if table and indices))
    norm = call.like(
        "LayerNormalization", total, call[5], call[6], epsilon=call.attribute("epsilon", EPSILON)
    )
    if mask:
        lengths = g.reshape(g.reduce(g.cast(g.apply("equal", mask, 1), INT32), "sum", [1]), (batch,))
    else:
        lengths = g.expand(literal(0, INT32), (batch,))
    return [layer_norm(g, norm)[0], lengths, total]


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(g: GraphBuilder, call: Call) -> Tensor:
    same_type(call[0], call[1])
    sides = []
    for x, side in zip((call[0], call[1]), "AB", strict=True):
        axes = list(range(x.ndim))
        if call.attribute(f"transBatch{side}") and x.ndim > 2:
            axes = [*axes[1:-1], 0, axes[-1]]
        if call.attribute(f"trans{side}"):
            axes[-2:] = axes[-2:][::-1]
        sides.append(in_order(g, x, axes))
    y, alpha = g.matmul(*sides), call.attribute("alpha", 1.0)
    return y if alpha == 1 else g.apply("mul", y, alpha)


def _activated(g: GraphBuilder, call: Call, y: Tensor, **parameters: float) -> Tensor:
    if not (name := call.attribute("activation")):
        return y
    alpha, beta = (parameters.get(key) for key in ("alpha", "beta"))
    if name == "ThresholdedRelu":
        return g.apply("where", g.apply("less", 1.0 if alpha is None else alpha, y), y, 0)
    if name in _SCALED and alpha is not None and beta is not None:
        return g.apply("mul", g.apply(_SCALED[name], g.apply("mul", y, beta)), alpha)
    if name not in OPERATORS:
        raise ValueError(f"it has the unknown activation {name!r}")
    return OPERATORS[name].translation(g, call.like(name, y, **parameters))  # type: ignore[return-value]


@operator("com.microsoft.FusedConv")
def fused_conv(g: GraphBuilder, call: Call) -> Tensor:
    y = _sum(g, conv(g, call.like("Conv", *call.optionals(0, 3))), call.optional(3))
    names = ("min", "max") if call.attribute("activation") == "Clip" else ("alpha", "beta")
    return _activated(g, call, y, **dict(zip(names, call.attribute("activation_params", ()), strict=False)))


@operator("com.microsoft.FusedGemm")
def fused_gemm(g: GraphBuilder, call: Call) -> Tensor:
    given = {name: call.attribute(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return _activated(g, call, gemm(g, call), **given)
