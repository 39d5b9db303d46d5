"""The node that describes a layer to the dispatcher."""

from __future__ import annotations

import math
from typing import Any

from ..problem import ConvNode, ConvTransposeNode, GemmNode
from .ops import Conv, MatMul


def conv_problem(
    op: Conv, *, channels_last: bool, strict: bool = False, zeros: float | None = None
) -> ConvNode | ConvTransposeNode:
    batch, channels, *size = op.x.shape
    shape = (batch, *size, int(channels)) if channels_last else (batch, int(channels), *size)
    arguments = (shape, tuple(map(int, op.weights.shape)), op.stride, op.padding, op.dilation, op.groups)
    options: dict[str, Any] = {
        "dtype": op.x.dtype,
        "weight_dtype": op.weights.dtype,
        "output_dtype": op.y.dtype if op.requantization else None,
        "channels_last": channels_last,
        "activation": op.activation,
        "residual": op.residual is not None,
        "strict": strict,
        "constant_weights": op.has_constant_weights,
    }
    if op.output_padding is None:
        return ConvNode(*arguments, padding_mode=op.padding_mode, zeros=zeros, **options)
    return ConvTransposeNode(*arguments, output_padding=op.output_padding, **options)


def matmul_problem(
    op: MatMul, *, transpose_a: bool, transpose_b: bool, zeros: float | None = None
) -> GemmNode:
    *batch, m, k = op.x.shape
    k = op.weights.shape[-2] if op.weights.constant else k  # the input's may be a formula for that number
    if op.weights.ndim == 2:
        # One right side for all: the batch is so many more rows.
        batch, m = [], math.prod(op.x.shape[:-1])
    return GemmNode(
        m,
        op.weights.shape[-1],
        k,
        dtype=op.x.dtype,
        rhs_dtype=op.weights.dtype,
        output_dtype=op.y.dtype if op.requantization else None,
        is_rhs_constant=op.has_constant_weights and op.weights.ndim == 2,
        batch=batch,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        activation=op.activation,
        residual=op.residual is not None,
        zeros=zeros,
    )
