"""8-bit models: quantizing, dequantizing and the exact integer product."""

from __future__ import annotations

import math

import numpy as np
from onnx import helper

from ...base.dtypes import is_8bit
from ...graph.builder import INT64, GraphBuilder
from ...graph.integers import MAX_DEPTH, dequantize, is_small_bias, quantize
from ...graph.tensors import Tensor, literal, resized
from .block_quantized import SUB_BYTE, dequantize_blocks
from .layers import convolution
from .registry import FLOAT32, Call, Declined, operator, same_type

INT32 = np.dtype(np.int32)
UINT8 = np.dtype(np.uint8)


def _along_axis(g: GraphBuilder, call: Call, parameter: Tensor | None) -> Tensor:
    """A scale or zero point as float32, shaped to broadcast against the first input."""
    if parameter is None:
        return literal(0, FLOAT32)
    x, block, parameter = call.x, call.attribute("block_size"), g.cast(parameter, FLOAT32)
    if parameter.size == 1 and not block:
        call.dismiss("axis")
        return g.reshape(parameter, ())
    axis = call.axis(1)
    expected = resized(x.shape, {axis: -(-x.shape[axis] // block)}) if block else (x.shape[axis],)
    if parameter.shape != expected:
        raise ValueError(
            f"a scale or zero point of shape {parameter.shape} does not fit axis {axis} of {x.shape}"
        )
    if block:
        return g.gather(parameter, g.apply("div", g.arange(x.shape[axis]), block), axis)
    return g.reshape(parameter, parameter.shape + (1,) * (x.ndim - axis - 1))


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear", types=("float32",))
def quantize_linear(g: GraphBuilder, call: Call) -> Tensor:
    zero, named = call.optional(2), call.attribute("output_dtype")
    dtype = zero.dtype if zero else np.dtype(helper.tensor_dtype_to_np_dtype(named)) if named else UINT8
    if dtype.name not in ("int8", "uint8", "int16", "uint16") or call[1].dtype != FLOAT32:
        raise Declined
    if call.attribute("precision"):
        raise Declined
    call.dismiss("saturate")  # for 8-bit floats
    return quantize(g, call.x, _along_axis(g, call, call[1]), _along_axis(g, call, zero), dtype)


@operator(
    "DequantizeLinear",
    "com.microsoft.DequantizeLinear",
    types=("int8", "uint8", "int16", "uint16", "int32", *SUB_BYTE),
)
def dequantize_linear(g: GraphBuilder, call: Call) -> Tensor:
    if call.attribute("output_dtype") or call[1].dtype != FLOAT32:
        raise Declined
    if call.x.dtype.name in SUB_BYTE and not all(
        item.constant for item in (call.x, call.optional(2)) if item
    ):
        raise Declined
    if call.attribute("block_size"):
        return dequantize_blocks(g, call)
    return dequantize(g, call.x, _along_axis(g, call, call[1]), _along_axis(g, call, call.optional(2)))


@operator("DynamicQuantizeLinear", types=("float32",))
def quantize_dynamically(g: GraphBuilder, call: Call) -> list[Tensor]:
    x = call.x
    ends = [literal(0, FLOAT32)] * 2 if x.size == 0 else g.extremes(x)
    low, high = (g.apply(end, value, 0) for end, value in zip(("min", "max"), ends, strict=True))
    # An input of zeros has no range, and gets the scale that ONNX Runtime gives it.
    scale = g.apply("where", g.apply("equal", low, high), 1, g.apply("div", g.apply("sub", high, low), 255))
    zero = g.apply("round", g.apply("clip", g.apply("div", g.apply("neg", low), scale), 0, 255))
    zero_point = g.cast(zero, UINT8)  # first, since a report shows the shape of a node's last operation
    return [quantize(g, x, scale, zero, UINT8), scale, zero_point]


@operator("ConvInteger", types=("int8", "uint8"))
def conv_integer(g: GraphBuilder, call: Call) -> Tensor:
    x, weights, p, q = call[0], call[1], call.optional(2), call.optional(3)
    same_type(x, p)
    same_type(weights, q)
    if not is_8bit(weights.dtype) or math.prod(weights.shape[1:]) > MAX_DEPTH:
        raise Declined
    if q and q.shape not in ((), (1,), weights.shape[:1]):
        raise ValueError(f"a zero point of shape {q.shape} does not fit weights of shape {weights.shape}")
    return convolution(
        g, call, None, input_zero_point=p and g.reshape(p, ()), weight_zero_point=_offset(g, q)
    )


@operator("MatMulInteger", types=("int8", "uint8"))
def matmul_integer(g: GraphBuilder, call: Call) -> Tensor:
    a, b, p, q = call[0], call[1], call.optional(2), call.optional(3)
    same_type(a, p)
    same_type(b, q)
    if not is_8bit(b.dtype) or min(a.ndim, b.ndim) == 0 or a.shape[-1] > MAX_DEPTH:
        raise Declined
    if min(a.ndim, b.ndim) == 1:
        matrices = (
            g.reshape(a, (1, a.size)) if a.ndim == 1 else a,
            g.reshape(b, (b.size, 1)) if b.ndim == 1 else b,
        )
        y = matmul_integer(g, call.like("MatMulInteger", *matrices, p, q))
        return g.reshape(y, y.shape[:-2] + a.shape[-2:-1] + b.shape[1:][-1:])
    is_usual = (
        b.constant
        and b.ndim == 2
        and (not p or p.size == 1)
        and (not q or q.shape in ((), (1,), b.shape[1:]))
    )
    if is_usual:
        zero_points = {"input_zero_point": p and g.reshape(p, ()), "weight_zero_point": _offset(g, q)}
        return g.matmul(a, b, dtype=INT32, **zero_points)
    return _corrected_product(g, a, b, p, q)


def requantized(
    g: GraphBuilder, sums: Tensor, bias: Tensor | None, scale: Tensor, zero: Tensor | None
) -> Tensor:
    """Exact sums with an int32 bias, scaled, and rounded to the zero point's type if there is one."""
    if bias and not is_small_bias(bias):
        sums, bias = g.cast(sums, INT64), g.cast(bias, INT64)  # int32 could wrap
    y = g.apply("mul", g.cast(g.apply("add", sums, bias) if bias else sums, FLOAT32), scale)
    if y.shape != sums.shape:
        raise ValueError(f"a scale of shape {scale.shape} does not fit a result of {sums.shape}")
    if zero and not is_8bit(zero.dtype):
        raise Declined
    return quantize(g, y, literal(1, FLOAT32), g.cast(zero, FLOAT32), zero.dtype) if zero else y


@operator("QLinearConv", types=("int8", "uint8"))
def quantized_conv(g: GraphBuilder, call: Call) -> Tensor:
    x, x_scale, x_zero, weights, weight_scale, weight_zero, y_scale, y_zero = (call[i] for i in range(8))
    sums = conv_integer(g, call.like("ConvInteger", x, weights, x_zero, weight_zero))

    def per_output(values: Tensor) -> Tensor:
        if values.size not in (1, sums.shape[1]):
            raise ValueError(f"a scale or bias of shape {values.shape} does not fit a result of {sums.shape}")
        return g.reshape(values, (values.size,) + (1,) * (sums.ndim - 2))

    scale = g.apply("div", g.apply("mul", g.reshape(x_scale, ()), weight_scale), g.reshape(y_scale, ()))
    bias = call.optional(8)
    return requantized(g, sums, bias and per_output(bias), per_output(scale), g.reshape(y_zero, ()))


@operator("QLinearMatMul", types=("int8", "uint8"))
def quantized_matmul(g: GraphBuilder, call: Call) -> Tensor:
    """A vector of scales is for the left side's rows or the right side's columns."""
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = (call[i] for i in range(8))
    sums = matmul_integer(g, call.like("MatMulInteger", a, b, a_zero, b_zero))

    def shaped(values: Tensor, by_row: bool) -> Tensor:
        if values.size == 1:
            return g.reshape(values, ())
        return g.reshape(values, (values.size, 1)) if by_row and values.ndim == 1 else values

    by_row = (
        sums.ndim > 1
        and y_scale.size == sums.shape[-2]
        and (a_scale.size > 1 or y_scale.size != sums.shape[-1])
    )
    scale = g.apply(
        "div", g.apply("mul", shaped(a_scale, True), shaped(b_scale, False)), shaped(y_scale, by_row)
    )
    return requantized(g, sums, None, scale, shaped(y_zero, by_row))


def _corrected_product(g: GraphBuilder, a: Tensor, b: Tensor, p: Tensor | None, q: Tensor | None) -> Tensor:
    """`(a - p) @ (b - q)` is `a @ b - p * column_sums - (row_sums - depth * p) * q`."""
    depth = a.shape[-1]
    y = g.matmul(a, b, dtype=INT32)
    shape = y.shape
    if p := _offset(g, p):
        p = g.reshape(p, (p.size, 1)) if p.ndim == 1 else p
        column_sums = g.matmul(g.table(np.ones, (1, depth), UINT8, depth), b, dtype=INT32)
        y = g.apply("sub", y, g.apply("mul", p, column_sums))
    if q := _offset(g, q):
        row_sums = g.matmul(a, g.table(np.ones, (depth, 1), np.dtype(np.int8), depth), dtype=INT32)
        if p:
            row_sums = g.apply("sub", row_sums, g.apply("mul", p, depth))
        y = g.apply("sub", y, g.apply("mul", row_sums, q))
    if y.shape != shape:
        raise ValueError(f"the zero points do not fit a product of shape {shape}")
    return y


def _offset(g: GraphBuilder, zero_point: Tensor | None) -> Tensor | None:
    """A zero point as int32; None if it is known to be zero."""
    if zero_point is None or (zero_point.constant and not zero_point.array().any()):
        return None
    return g.cast(zero_point, INT32)
