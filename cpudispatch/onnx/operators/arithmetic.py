"""Broadcast arithmetic, comparisons and activations."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
from onnx import helper

from ...graph.builder import GraphBuilder
from ...graph.compositions import divided, gelu_by_tanh
from ...graph.tensors import Tensor
from .registry import FLOAT32, FLOATS, INTEGERS, NUMBERS, STORABLE, Call, Declined, operator

_UNARY = {
    "Ceil": "ceil",
    "Erf": "erf",
    "Exp": "exp",
    "Floor": "floor",
    "HardSwish": "hardswish",
    "Log": "log",
    "Relu": "relu",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
_COMPARISONS = {"Less": "less", "LessOrEqual": "less_equal", "Equal": "equal"}
_MIRRORED_COMPARISONS = {"Greater": "less", "GreaterOrEqual": "less_equal"}


@operator(*_UNARY)
def unary(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply(_UNARY[call.node.operator], call.x)


@operator("Sin", "Cos", "Atan", types=("float32",))
def trigonometry(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply(call.node.operator.lower(), call.x)


@operator("IsNaN")
def is_nan(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("is_nan", call.x)


@operator("Abs", "Neg", types=NUMBERS)
def signs(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply(call.node.operator.lower(), call.x)


@operator("Reciprocal")
def reciprocal(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("div", 1, call.x)


def _pair(g: GraphBuilder, call: Call) -> tuple[Tensor, Tensor]:
    """Both operands. Before opset 7, an attribute could say where the second one's axes belong."""
    a, b, axis = call[0], call[1], call.attribute("axis")
    if call.attribute("broadcast") and axis is not None:
        b = g.reshape(b, b.shape + (1,) * (a.ndim - call.axis() - b.ndim))
    return a, b


@operator("Add", "Sub", "Mul", "Div", types=NUMBERS)
def binary(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply(call.node.operator.lower(), *_pair(g, call))


@operator("Mod", types=INTEGERS)
def remainder(g: GraphBuilder, call: Call) -> Tensor:
    a, b = call[0], call[1]
    _, rest = divided(g, a, b)
    if not call.attribute("fmod"):  # the sign of the divisor
        is_opposite = g.apply(
            "where", g.apply("less", b, 0), g.apply("less", 0, rest), g.apply("less", rest, 0)
        )
        rest = g.apply("where", is_opposite, g.apply("add", rest, b), rest)
    return g.apply("where", g.apply("equal", b, 0), 0, rest)


@operator("Sum", "Max", "Min", types=NUMBERS)
def variadic(g: GraphBuilder, call: Call) -> Tensor:
    function = {"Sum": "add", "Max": "max", "Min": "min"}[call.node.operator]
    return reduce(lambda a, b: g.apply(function, a, b), call.tensors())


@operator("Mean")
def mean(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("div", reduce(lambda a, b: g.apply("add", a, b), call.tensors()), len(call))


@operator("Pow")
def power(g: GraphBuilder, call: Call) -> Tensor:
    """The exponents that networks use, a small whole number or a half, need no logarithm."""
    x, exponent = call.x, call[1].scalar()
    if call[1].ndim > x.ndim or exponent not in (0.5, 1, 2, 3, 4):
        if not x.dtype == call[1].dtype == FLOAT32:
            raise Declined
        return g.apply("pow", *_pair(g, call))
    call.dismiss("broadcast", "axis")  # of one number
    if exponent == 0.5:
        return g.apply("sqrt", x)
    return reduce(lambda a, b: g.apply("mul", a, b), [x] * int(exponent))


@operator(*_COMPARISONS, *_MIRRORED_COMPARISONS, types=(*NUMBERS, "bool"))
def compare(g: GraphBuilder, call: Call) -> Tensor:
    a, b = _pair(g, call)
    name = call.node.operator
    return (
        g.apply(_COMPARISONS[name], a, b)
        if name in _COMPARISONS
        else g.apply(_MIRRORED_COMPARISONS[name], b, a)
    )


@operator("And", "Or", types=("bool",))
def logic(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("min" if call.node.operator == "And" else "max", *_pair(g, call))


@operator("Xor", types=("bool",))
def exclusive_or(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("equal", g.apply("equal", *_pair(g, call)), False)


@operator("Not", types=("bool",))
def negation(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("equal", call.x, False)


@operator("Where", types=("bool",))
def where(g: GraphBuilder, call: Call) -> Tensor:
    if call[1].dtype.name not in STORABLE:
        raise Declined
    return g.apply("where", *call.tensors())


@operator("Cast", "CastLike", types=STORABLE)
def cast(g: GraphBuilder, call: Call) -> Tensor:
    target = call.attribute("to")
    call.dismiss("saturate", "round_mode")  # for 8-bit floats
    if isinstance(target, str):  # opset 1
        raise Declined
    dtype = call[1].dtype if target is None else np.dtype(helper.tensor_dtype_to_np_dtype(target))
    if dtype.name not in STORABLE:
        raise Declined
    # A half type goes to and from float32 only. From float64 that would round twice.
    if call.x.dtype.name == "float64" and dtype.name in ("float16", "bfloat16"):
        raise Declined
    if call.x.dtype != dtype and {call.x.dtype.name, dtype.name} & {"float16", "bfloat16"}:
        return g.cast(g.cast(call.x, np.dtype(np.float32)), dtype)
    return g.cast(call.x, dtype)


@operator("Clip", types=NUMBERS)
def clip(g: GraphBuilder, call: Call) -> Tensor:
    x = call.x
    limits: Any = np.finfo(x.dtype) if x.dtype.name in FLOATS else np.iinfo(x.dtype)
    low, high = limits.min, limits.max
    bounds = call.optional(1) or call.attribute("min", low), call.optional(2) or call.attribute("max", high)
    return g.apply("clip", x, *(g.reshape(end, ()) if isinstance(end, Tensor) else end for end in bounds))


@operator("LeakyRelu")
def leaky_relu(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("leaky_relu", call.x, call.attribute("alpha", 0.01))


@operator("PRelu")
def prelu(g: GraphBuilder, call: Call) -> Tensor:
    x, slope = call[0], call[1]
    if call.opset < 7 and slope.ndim == 1 and x.ndim > 2:  # one slope for each channel
        slope = g.reshape(slope, slope.shape + (1,) * (x.ndim - 2))
    return g.apply("leaky_relu", x, slope)


@operator("HardSigmoid")
def hard_sigmoid(g: GraphBuilder, call: Call) -> Tensor:
    line = g.apply("add", g.apply("mul", call.x, call.attribute("alpha", 0.2)), call.attribute("beta", 0.5))
    return g.apply("clip", line, 0, 1)


@operator("Gelu")
def gelu(g: GraphBuilder, call: Call) -> Tensor:
    is_exact = call.choice("approximate", "none", "tanh") == "none"
    return g.apply("gelu", call.x) if is_exact else gelu_by_tanh(g, call.x)


@operator("Swish")
def swish(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("mul", call.x, g.apply("sigmoid", g.apply("mul", call.x, call.attribute("alpha", 1.0))))


def _exponential_unit(g: GraphBuilder, x: Tensor, alpha: float) -> Tensor:
    return g.apply("where", g.apply("less", x, 0), g.apply("mul", g.apply("expm1", x), alpha), x)


@operator("Elu")
def elu(g: GraphBuilder, call: Call) -> Tensor:
    return _exponential_unit(g, call.x, call.attribute("alpha", 1.0))


@operator("Selu")
def selu(g: GraphBuilder, call: Call) -> Tensor:
    unit = _exponential_unit(g, call.x, call.attribute("alpha", 1.6732631921768188))
    return g.apply("mul", unit, call.attribute("gamma", 1.0507010221481323))


@operator("Softplus")
def softplus(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("softplus", call.x)


@operator("Mish")
def mish(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("mul", call.x, g.apply("tanh", g.apply("softplus", call.x)))


@operator("Softsign")
def softsign(g: GraphBuilder, call: Call) -> Tensor:
    return g.apply("div", call.x, g.apply("add", g.apply("abs", call.x), 1))
