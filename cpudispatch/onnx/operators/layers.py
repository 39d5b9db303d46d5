"""Convolutions and matrix products."""

from __future__ import annotations

from ...graph.builder import GraphBuilder, broadcast
from ...graph.tensors import Shape, Tensor, literal
from . import geometry
from .registry import Call, Declined, operator, same_type


def check_weights(call: Call, weights: Shape, bias: Shape | None) -> None:
    """Refuse a convolution's attributes if they contradict its weights. This needs no input shape."""
    kernel = call.attribute("kernel_shape")
    if len(weights) < 3 or (kernel and tuple(kernel) != weights[2:]):
        raise ValueError(f"kernel_shape is {kernel}, but the weights have shape {weights}")
    groups = call.attribute("group", 1)
    if groups < 1 or weights[0] % groups:
        raise ValueError(f"group is {groups}, which does not divide the first axis of weights {weights}")
    outputs = weights[1] * groups if call.node.operator == "ConvTranspose" else weights[0]
    if bias not in (None, (outputs,)):
        raise ValueError(f"the bias has shape {bias}, but weights {weights} have {outputs} outputs")
    rank = len(weights) - 2
    geometry.per_axis(call, "strides", rank, 1)
    geometry.per_axis(call, "dilations", rank, 1)
    geometry.explicit_padding(call, rank)


def _check_operands(call: Call, bias: Tensor | None) -> None:
    x, weights = call[0], call[1]
    check_weights(call, weights.shape, bias.shape if bias else None)
    if x.ndim != weights.ndim:
        raise ValueError(f"the input has shape {x.shape}, but the weights have shape {weights.shape}")
    if x.ndim > 5 or 0 in weights.shape[2:]:
        raise Declined


def convolution(g: GraphBuilder, call: Call, bias: Tensor | None, **zero_points: Tensor | None) -> Tensor:
    _check_operands(call, bias)
    x, weights = call[0], call[1]
    stride = geometry.per_axis(call, "strides", x.ndim - 2, 1)
    dilation = geometry.per_axis(call, "dilations", x.ndim - 2, 1)
    padding = geometry.window_padding(call, x.shape[2:], geometry.spans(weights.shape[2:], dilation), stride)
    groups = call.attribute("group", 1)
    return g.conv(
        x, weights, bias, stride=stride, padding=padding, dilation=dilation, groups=groups, **zero_points
    )


@operator("Conv")
def conv(g: GraphBuilder, call: Call) -> Tensor:
    same_type(*call.optionals(0, 3))
    return convolution(g, call, call.optional(2))


@operator("ConvTranspose")
def conv_transpose(g: GraphBuilder, call: Call) -> Tensor:
    x, weights, bias = call[0], call[1], call.optional(2)
    same_type(x, weights, bias)
    _check_operands(call, bias)
    rank = x.ndim - 2
    stride = geometry.per_axis(call, "strides", rank, 1)
    dilation = geometry.per_axis(call, "dilations", rank, 1)
    extra = list(geometry.per_axis(call, "output_padding", rank, 0))
    padding = list(geometry.explicit_padding(call, rank))

    mode, wanted = geometry.auto_pad(call), call.attribute("output_shape")
    if wanted and len(wanted) not in (rank, rank + 2):
        raise ValueError(f"output_shape is {wanted}, but the input has {rank} spatial axes")
    if wanted or mode.startswith("SAME"):
        for axis, span in enumerate(geometry.spans(weights.shape[2:], dilation)):
            size = x.shape[2 + axis]
            length = wanted[axis - rank] if wanted else size * stride[axis]
            surplus = (size - 1) * stride[axis] + span + extra[axis] - length
            extra[axis] += max(-surplus, 0)
            padding[axis] = geometry.share_out(max(surplus, 0), extra_at_end=mode == "SAME_UPPER")
    # An empty axis can still give outputs. It gets one zero, and what that adds at the end is cut off.
    added = [int(size == 0) for size in x.shape[2:]]
    x = g.pad(x, [(0, 0), (0, 0), *((0, count) for count in added)], literal(0, x.dtype))
    padding = [(a, b + count * step) for (a, b), count, step in zip(padding, added, stride, strict=True)]
    return g.conv(
        x,
        weights,
        bias,
        stride=stride,
        padding=tuple(padding),
        dilation=dilation,
        groups=call.attribute("group", 1),
        output_padding=tuple(extra),
    )


@operator("MatMul")
def matmul(g: GraphBuilder, call: Call) -> Tensor:
    a, b = call[0], call[1]
    same_type(a, b)
    return g.matmul(a, b)


@operator("Gemm")
def gemm(g: GraphBuilder, call: Call) -> Tensor:
    a, b, c = call[0], call[1], call.optional(2)
    same_type(a, b, c)
    if b.ndim != 2 or (a.ndim != 2 and call.opset < 29):
        raise ValueError(f"the operands must be matrices, got shapes {a.shape} and {b.shape}")
    call.dismiss("broadcast")  # before opset 7 it allowed what is now always allowed
    if call.attribute("transA") and a.ndim > 1:
        a = g.transpose(a, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2))
    b = g.transpose(b, (1, 0)) if call.attribute("transB") else b
    y = g.matmul(a, b)
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    if alpha != 1:
        y = g.apply("mul", y, alpha)
    if c is None or beta == 0:
        return y
    if broadcast(y.shape, c.shape) != y.shape:
        raise ValueError(f"the bias has shape {c.shape}, but the product has shape {y.shape}")
    return g.apply("add", y, c if beta == 1 else g.apply("mul", c, beta))
