"""Pools and reductions."""

from __future__ import annotations

import math

import numpy as np

from ...graph.builder import GraphBuilder
from ...graph.compositions import divided
from ...graph.taps import pool_taps
from ...graph.tensors import Tensor, resized
from . import geometry
from .registry import FLOATS, NUMBERS, Call, Declined, normal_axes, operator


@operator("MaxPool", types=(*FLOATS, "int8", "uint8"))
@operator("AveragePool")
def pool(g: GraphBuilder, call: Call) -> Tensor:
    x = call.x
    rank = x.ndim - 2
    kernel = geometry.per_axis(call, "kernel_shape", rank, 1)
    stride = geometry.per_axis(call, "strides", rank, 1)
    dilation = geometry.per_axis(call, "dilations", rank, 1)
    spans = geometry.spans(kernel, dilation)
    padding = geometry.window_padding(call, x.shape[2:], spans, stride)
    call.dismiss("storage_order")  # of the indices, which are not native
    count_padding = bool(call.attribute("count_include_pad"))
    # Without pads, ONNX defines another divisor for a last, dilated window than ONNX Runtime uses.
    if geometry.rounds_up(call) and count_padding and max(dilation) > 1 and call.attribute("pads") is None:
        raise Declined

    axes = zip(x.shape[2:], spans, stride, padding, strict=True)
    sizes = [geometry.pool_outputs(call, *axis) for axis in axes]
    if 0 in sizes:
        return g.zeros((*x.shape[:2], *sizes), x.dtype)
    taps, average_in = {}, None if call.node.operator == "MaxPool" else x.dtype
    for axis, (length, outputs) in enumerate(zip(x.shape[2:], sizes, strict=True)):
        step, pair = stride[axis], padding[axis]
        if (kernel[axis], step, pair) != (1, 1, (0, 0)):
            window = (length, outputs, kernel[axis], step, dilation[axis], pair)
            taps[2 + axis] = pool_taps(g, *window, average_in=average_in, count_padding=count_padding)
    return g.window(x, "max" if average_in is None else "sum", taps)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(g: GraphBuilder, call: Call) -> Tensor:
    return g.reduce(call.x, "max" if "Max" in call.node.operator else "mean", range(2, call.x.ndim))


@operator(
    *(f"Reduce{name}" for name in ("Mean", "Sum", "Max", "Min", "SumSquare", "L1", "L2")),
    types=NUMBERS,
    settings=(1,),
)
def reduction(g: GraphBuilder, call: Call) -> Tensor:
    x, name = call.x, call.node.operator.removeprefix("Reduce")
    axes = normal_axes(call.setting(1, "axes") or [], x.ndim)
    if not call.flag("noop_with_empty_axes") and not axes:
        axes = list(range(x.ndim))
    if name == "L2" and x.dtype.kind != "f":
        x = g.cast(x, np.dtype(np.float64))
    if name in ("SumSquare", "L2"):
        x = g.apply("mul", x, x)
    elif name == "L1":
        x = g.apply("abs", x)
    if name == "Mean" and x.dtype.kind != "f":
        y = _mean_of_integers(g, x, axes)
    else:
        y = g.reduce(x, name.lower() if name in ("Mean", "Max", "Min") else "sum", axes)
    if name == "L2":
        y = g.cast(g.apply("sqrt", y), call.x.dtype)
    if call.flag("keepdims", 1):
        return y
    return g.reshape(y, [length for axis, length in enumerate(x.shape) if axis not in axes])


def _mean_of_integers(g: GraphBuilder, x: Tensor, axes: list[int]) -> Tensor:
    """Rounded towards zero. Quotients and remainders are added up apart, since the sum could overflow."""
    count, wide = math.prod(x.shape[axis] for axis in axes), g.cast(x, np.dtype(f"{x.dtype.kind}8"))
    wholes, rests = (g.reduce(part, "sum", axes) for part in divided(g, wide, count))
    carry, rest = divided(g, rests, count)
    mean = g.apply("add", wholes, carry)
    for pair, step in (((rest, mean), "sub"), ((mean, rest), "add")):  # where their signs differ
        is_beyond = g.apply("min", g.apply("less", pair[0], 0), g.apply("less", 0, pair[1]))
        mean = g.apply("where", is_beyond, g.apply(step, mean, 1), mean)
    return g.cast(mean, x.dtype)


@operator("ArgMax", "ArgMin", types=NUMBERS)
def position_of_extreme(g: GraphBuilder, call: Call) -> Tensor:
    x, axis = call.x, call.axis(0)
    if x.shape[axis] >= 2**31:
        raise Declined
    combine, last = call.node.operator.removeprefix("Arg").lower(), bool(call.attribute("select_last_index"))
    if x.shape[axis] == 0 and math.prod(resized(x.shape, {axis: 1})) != 0:
        raise ValueError(f"axis {axis} of shape {x.shape} is empty")
    y = g.locate(x, combine, axis, last=last)
    return y if call.flag("keepdims", 1) else g.reshape(y, x.shape[:axis] + x.shape[axis + 1 :])
