"""The operators that ONNX Runtime's quantizer writes beside ONNX's own.

A QLinear operator is its float operator between conversions, so it meets the same passes as a QDQ group.
"""

from __future__ import annotations

from typing import Any

from ....graph.builder import GraphBuilder
from ....graph.integers import dequantize, quantize
from ....graph.tensors import Tensor, literal
from ..quantized import UINT8, matmul_integer, quantize_dynamically, requantized
from ..registry import FLOAT32, OPERATORS, Call, operator

BYTES = ("uint8", "int8")


def _grid(g: GraphBuilder, call: Call, at: int) -> tuple[Tensor, Tensor]:
    """The scale at this position, and the zero point after it as a float."""
    zero = call.optional(at + 1)
    return g.reshape(call[at], ()), g.reshape(g.cast(zero, FLOAT32), ()) if zero else literal(0, FLOAT32)


def _floats(g: GraphBuilder, call: Call, at: int) -> Tensor:
    return dequantize(g, call[at], *_grid(g, call, at + 1))


def _run(g: GraphBuilder, call: Call, name: str, x: Tensor, *others: Any, opset: int | None = None) -> Tensor:
    """Another operator with this node's attributes, which may say that the channels are last."""
    is_last = call.attribute("channels_last") or call.node.operator.endswith("NhwcMaxPool")
    x = g.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1))) if is_last else x
    inner = call.like(name, x, *others)
    inner.node.opset = opset or call.opset
    y: Any = OPERATORS[name].translation(g, inner)
    return g.transpose(y, (0, *range(2, y.ndim), 1)) if is_last else y


_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")


@operator(*(f"com.microsoft.QLinear{name}" for name in (*_UNARY, "Add", "Mul")), types=BYTES)
def between_conversions(g: GraphBuilder, call: Call) -> Tensor:
    name = call.node.operator.rpartition("QLinear")[2]
    operands = [_floats(g, call, at) for at in ((0,) if name in _UNARY else (0, 3))]
    if name == "Softmax":
        inner = call.like(call.node.operator, axis=call.attribute("axis", -1))
        y = _run(g, inner, name, *operands, opset=call.attribute("opset"))
    else:
        y = _run(g, call, name, *operands)
    return quantize(g, y, *_grid(g, call, 3 * len(operands)), call.x.dtype)


@operator("com.microsoft.QLinearConcat", types=("float32",))
def concat(g: GraphBuilder, call: Call) -> Tensor:
    parts = [_floats(g, call, at) for at in range(2, len(call), 3)]
    return quantize(g, _run(g, call, "Concat", *parts), *_grid(g, call, 0), call[2].dtype)


@operator("com.microsoft.QLinearWhere", types=("bool",))
def where(g: GraphBuilder, call: Call) -> Tensor:
    y = g.apply("where", call.x, _floats(g, call, 1), _floats(g, call, 4))
    return quantize(g, y, *_grid(g, call, 7), call[1].dtype)


@operator("com.microsoft.NhwcMaxPool", types=BYTES)
def max_pool(g: GraphBuilder, call: Call) -> Tensor:
    return _run(g, call, "MaxPool", call.x)


@operator("com.microsoft.QLinearConv", types=BYTES)
def conv(g: GraphBuilder, call: Call) -> Tensor:
    return _run(g, call, "QLinearConv", call.x, *call.optionals(1, 9))


def integer_product(
    g: GraphBuilder,
    call: Call,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None,
    b_zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """The exact product of 8-bit operands, as floats."""
    sums = matmul_integer(g, call.like("MatMulInteger", a, b, a_zero, b_zero))
    y = g.apply("mul", g.cast(sums, FLOAT32), g.apply("mul", a_scale, b_scale))
    return g.apply("add", y, bias) if bias else y


@operator("com.microsoft.MatMulIntegerToFloat", types=BYTES)
def matmul_to_float(g: GraphBuilder, call: Call) -> Tensor:
    return integer_product(g, call, call[0], call[1], call[2], call[3], *map(call.optional, (4, 5, 6)))


@operator("com.microsoft.DynamicQuantizeMatMul", types=("float32",))
def dynamic_matmul(g: GraphBuilder, call: Call) -> Tensor:
    steps, scale, zero = quantize_dynamically(g, call)
    return integer_product(g, call, steps, call[1], scale, call[2], zero, call.optional(3), call.optional(4))


@operator("com.microsoft.QGemm", types=BYTES)
def gemm(g: GraphBuilder, call: Call) -> Tensor:
    a, b = (
        g.transpose(call[at], (1, 0)) if call.attribute(name) else call[at]
        for at, name in ((0, "transA"), (3, "transB"))
    )
    sums = matmul_integer(g, call.like("MatMulInteger", a, b, call.optional(2), call.optional(5)))
    scale = g.apply("mul", g.apply("mul", g.reshape(call[1], ()), call.attribute("alpha", 1.0)), call[4])
    if call.optional(7):
        zero = call.optional(8) or literal(0, UINT8)
        return requantized(
            g, sums, call.optional(6), g.apply("div", scale, g.reshape(call[7], ())), g.reshape(zero, ())
        )
    return requantized(g, sums, call.optional(6), scale, None)
