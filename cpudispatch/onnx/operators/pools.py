"""Pools and reductions."""

from __future__ import annotations

from ...graph.builder import GraphBuilder
from ...graph.taps import pool_taps
from ...graph.tensors import Tensor
from . import geometry
from .registry import Call, Declined, normal_axes, operator


@operator("MaxPool", "AveragePool")
def pool(g: GraphBuilder, call: Call) -> Tensor:
    x = call.x
    rank = x.ndim - 2
    kernel = geometry.per_axis(call, "kernel_shape", rank, 1)
    stride = geometry.per_axis(call, "strides", rank, 1)
    dilation = geometry.per_axis(call, "dilations", rank, 1)
    spans = geometry.spans(kernel, dilation)
    padding = geometry.window_padding(call, x.shape[2:], spans, stride)
    count_padding = bool(call.attribute("count_include_pad"))
    # Without pads, ONNX defines another divisor for a last, dilated window than ONNX Runtime uses.
    if geometry.rounds_up(call) and count_padding and max(dilation) > 1 and call.attribute("pads") is None:
        raise Declined

    taps, average_in = {}, None if call.node.operator == "MaxPool" else x.dtype
    for axis, length in enumerate(x.shape[2:]):
        step, pair = stride[axis], padding[axis]
        outputs = geometry.pool_outputs(call, length, spans[axis], step, pair)
        if (kernel[axis], step, pair) != (1, 1, (0, 0)):
            window = (length, outputs, kernel[axis], step, dilation[axis], pair)
            taps[2 + axis] = pool_taps(g, *window, average_in=average_in, count_padding=count_padding)
    return g.window(x, "max" if average_in is None else "sum", taps)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(g: GraphBuilder, call: Call) -> Tensor:
    if 0 in call.x.shape[2:]:
        raise Declined
    return g.reduce(call.x, "max" if "Max" in call.node.operator else "mean", range(2, call.x.ndim))


@operator(
    *(f"Reduce{name}" for name in ("Mean", "Sum", "Max", "Min", "SumSquare", "L1", "L2")), settings=(1,)
)
def reduction(g: GraphBuilder, call: Call) -> Tensor:
    x, name = call.x, call.node.operator.removeprefix("Reduce")
    axes = normal_axes(call.setting(1, "axes") or [], x.ndim)
    if not axes and not call.attribute("noop_with_empty_axes"):
        axes = list(range(x.ndim))
    if any(x.shape[axis] == 0 for axis in axes):
        raise Declined
    if name in ("SumSquare", "L2"):
        x = g.apply("mul", x, x)
    elif name == "L1":
        x = g.apply("abs", x)
    y = g.reduce(x, name.lower() if name in ("Mean", "Max", "Min") else "sum", axes)
    if name == "L2":
        y = g.apply("sqrt", y)
    if call.attribute("keepdims", 1):
        return y
    return g.reshape(y, [length for axis, length in enumerate(x.shape) if axis not in axes])


@operator("ArgMax", "ArgMin")
def position_of_extreme(g: GraphBuilder, call: Call) -> Tensor:
    x, axis = call.x, call.axis(0)
    if not 0 < x.shape[axis] < 2**31:
        raise Declined
    combine, last = call.node.operator.removeprefix("Arg").lower(), bool(call.attribute("select_last_index"))
    y = g.locate(x, combine, axis, last=last)
    return y if call.attribute("keepdims", 1) else g.reshape(y, x.shape[:axis] + x.shape[axis + 1 :])
