"""8-bit models: quantising, dequantising and the exact integer product."""

from __future__ import annotations

import math

import numpy as np
from onnx import helper

from ...base.dtypes import is_8bit
from ...graph.builder import GraphBuilder
from ...graph.tensors import Tensor
from .block_quantized import SUB_BYTE, dequantize_blocks
from .layers import convolution
from .registry import FLOAT32, Call, Declined, operator, same_type

INT32 = np.dtype(np.int32)
UINT8 = np.dtype(np.uint8)
# At this depth, products of 255 by 255 still add up within int32.
MAX_DEPTH = 2**31 // 255**2


def _along_axis(g: GraphBuilder, call: Call, parameter: Tensor) -> Tensor:
    """A scale or zero point, shaped to broadcast against the first input."""
    if call.attribute("block_size"):
        raise Declined
    if parameter.size == 1:
        return g.reshape(parameter, ())
    x, axis = call.x, call.axis(1)
    if parameter.shape != (x.shape[axis],):
        raise ValueError(
            f"a scale or zero point of shape {parameter.shape} does not fit axis {axis} of {x.shape}"
        )
    return g.reshape(parameter, parameter.shape + (1,) * (x.ndim - axis - 1))


def _quantised(g: GraphBuilder, x: Tensor, scale: Tensor, zero: Tensor | float, dtype: np.dtype) -> Tensor:
    return _rounded(g, g.apply("div", x, scale), zero, dtype)


def _rounded(g: GraphBuilder, steps: Tensor, zero: Tensor | float, dtype: np.dtype) -> Tensor:
    steps = g.apply("add", g.apply("round", steps), zero)
    return g.cast(g.apply("clip", steps, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


@operator("QuantizeLinear", types=("float32",))
def quantize(g: GraphBuilder, call: Call) -> Tensor:
    zero, named = call.optional(2), call.attribute("output_dtype")
    dtype = zero.dtype if zero else np.dtype(helper.tensor_dtype_to_np_dtype(named)) if named else UINT8
    if dtype.name not in ("int8", "uint8", "int16", "uint16") or call[1].dtype != FLOAT32:
        raise Declined
    if call.attribute("precision"):
        raise Declined
    offset = g.cast(_along_axis(g, call, zero), FLOAT32) if zero else 0
    return _quantised(g, call.x, _along_axis(g, call, call[1]), offset, dtype)


@operator("DequantizeLinear", types=("int8", "uint8", "int16", "uint16", "int32", *SUB_BYTE))
def dequantize(g: GraphBuilder, call: Call) -> Tensor:
    if call.attribute("output_dtype") or call[1].dtype != FLOAT32:
        raise Declined
    if call.x.dtype.name in SUB_BYTE and not all(item.constant for item in call.inputs[::2] if item):
        raise Declined
    if call.attribute("block_size"):
        return dequantize_blocks(g, call)
    steps = g.cast(call.x, FLOAT32)
    if zero := call.optional(2):
        steps = g.apply("sub", steps, g.cast(_along_axis(g, call, zero), FLOAT32))
    return g.apply("mul", steps, _along_axis(g, call, call[1]))


@operator("DynamicQuantizeLinear", types=("float32",))
def quantize_dynamically(g: GraphBuilder, call: Call) -> list[Tensor]:
    x = call.x
    if x.size == 0:
        raise Declined
    low, high = (g.apply(end, g.reshape(g.reduce(x, end, range(x.ndim)), ()), 0) for end in ("min", "max"))
    # An input of zeros has no range, and gets the scale that ONNX Runtime gives it.
    scale = g.apply("where", g.apply("equal", low, high), 1, g.apply("div", g.apply("sub", high, low), 255))
    zero = g.apply("round", g.apply("clip", g.apply("div", g.apply("neg", low), scale), 0, 255))
    zero_point = g.cast(zero, UINT8)  # first, since a report shows the shape of a node's last operation
    return [_quantised(g, x, scale, zero, UINT8), scale, zero_point]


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
    if not is_8bit(b.dtype) or min(a.ndim, b.ndim) < 2 or 0 in (a.size, b.size) or a.shape[-1] > MAX_DEPTH:
        raise Declined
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


@operator("QLinearConv", "QLinearMatMul", types=("int8", "uint8"))
def quantised_layer(g: GraphBuilder, call: Call) -> Tensor:
    """The exact integer layer, whose sums are scaled and rounded to 8 bits again."""
    x, x_scale, x_zero, weights, weight_scale, weight_zero, y_scale, y_zero = (call[i] for i in range(8))
    is_conv = call.node.operator == "QLinearConv"
    if max(x_scale.size, y_scale.size, y_zero.size) > 1 or weight_scale.ndim > 1 or not is_8bit(y_zero.dtype):
        raise Declined
    integers = Call(call.node, (x, weights, x_zero, weight_zero))
    sums = conv_integer(g, integers) if is_conv else matmul_integer(g, integers)

    def per_output(values: Tensor) -> Tensor:
        if values.size not in (1, sums.shape[1 if is_conv else -1]):
            raise ValueError(f"a scale or bias of shape {values.shape} does not fit a result of {sums.shape}")
        return g.reshape(values, (values.size,) + (1,) * (sums.ndim - 2 if is_conv else 0))

    if bias := call.optional(8):
        sums = g.apply("add", sums, per_output(bias))
    scale = g.apply("div", g.apply("mul", g.reshape(x_scale, ()), weight_scale), g.reshape(y_scale, ()))
    steps = g.apply("mul", g.cast(sums, FLOAT32), per_output(scale))
    return _rounded(g, steps, g.cast(g.reshape(y_zero, ()), FLOAT32), y_zero.dtype)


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
