"""The node that describes a layer to the dispatcher."""

from __future__ import annotations

from typing import Any

from ..problem import ConvNode, ConvTransposeNode, GemmNode
from .ops import Conv, MatMul


def conv_problem(op: Conv, *, channels_last: bool, strict: bool = False) -> ConvNode | ConvTransposeNode:
    shape = op.x.shape
    if channels_last:
        shape = (shape[0], *shape[2:], shape[1])
    arguments = (shape, op.weights.shape, op.stride, op.padding, op.dilation, op.groups)
    options: dict[str, Any] = {
        "dtype": op.x.dtype,
        "weight_dtype": op.weights.dtype,
        "channels_last": channels_last,
        "activation": op.activation,
        "residual": op.residual is not None,
        "strict": strict,
        "constant_weights": op.has_constant_weights,
    }
    if op.output_padding is None:
        return ConvNode(*arguments, **options)
    return ConvTransposeNode(*arguments, output_padding=op.output_padding, **options)


def matmul_problem(op: MatMul, *, transpose_a: bool, transpose_b: bool) -> GemmNode:
    *batch, m, k = op.x.shape
    if op.weights.ndim == 2:
        # One right side for all: the batch is so many more rows.
        batch, m = [], op.x.size // k
    return GemmNode(
        m,
        op.weights.shape[-1],
        k,
        dtype=op.x.dtype,
        rhs_dtype=op.weights.dtype,
        is_rhs_constant=op.has_constant_weights and op.weights.ndim == 2,
        batch=batch,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        activation=op.activation,
        residual=op.residual is not None,
    )
