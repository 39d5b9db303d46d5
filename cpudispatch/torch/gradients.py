"""The ATen operators of training that we run: the backward forms, and norms that also give their statistics.

They are written as those of `operators` are. One with several results returns a list, with None for those
that PyTorch does not ask for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..graph.compositions import affine, layer_norm, merged_from, per_channel
from ..graph.gradients import WeightsGradient, channel_products, channel_sums, moments
from ..graph.tensors import Tensor
from .operators import Call, Declined

TRAINING: dict[str, Callable[..., Any]] = {}
_TYPES = (np.float32, np.float64)


def _operator(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def checked(call: Call, *arguments: Any, **keywords: Any) -> Any:
            types = {x.dtype for x in arguments if isinstance(x, Tensor) and x.dtype != bool}
            if types != {call.dtype} or call.dtype not in _TYPES:
                raise Declined
            return function(call, *arguments, **keywords)

        TRAINING.update(dict.fromkeys(names.split(), checked))
        return function

    return register


def _product(call: Call, *factors: Any) -> Tensor:
    return reduce(lambda a, b: call.apply("mul", a, b), (x for x in factors if x is not None))


def _wanted(results: Sequence[Any], mask: Sequence[bool]) -> list[Tensor | None]:
    return [result if is_wanted else None for result, is_wanted in zip(results, mask, strict=True)]


def _if(call: Call, a: Any, relation: str, b: Any, then: Any, otherwise: Any) -> Tensor:
    return call.g.apply("where", call.apply(relation, a, b), call.typed(then), call.typed(otherwise))


# Activations


@_operator("threshold_backward")
def _threshold(call: Call, dy: Tensor, x: Tensor, threshold: float) -> Tensor:
    return _if(call, x, "less_equal", threshold, 0, dy)


@_operator("hardtanh_backward")
def _hardtanh(call: Call, dy: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return _if(call, x, "less_equal", low, 0, _if(call, high, "less_equal", x, 0, dy))


@_operator("leaky_relu_backward")
def _leaky_relu(call: Call, dy: Tensor, x: Tensor, slope: float, is_result: bool) -> Tensor:
    if is_result and slope < 0:  # which PyTorch refuses
        raise Declined
    return _if(call, 0, "less", x, dy, _product(call, dy, slope))


@_operator("hardsigmoid_backward")
def _hardsigmoid(call: Call, dy: Tensor, x: Tensor) -> Tensor:
    return _if(call, call.apply("abs", x), "less", 3, _product(call, dy, 1 / 6), 0)


@_operator("hardswish_backward")
def _hardswish(call: Call, dy: Tensor, x: Tensor) -> Tensor:
    between = _product(call, dy, call.apply("add", call.apply("div", x, 3), 0.5))
    return _if(call, x, "less_equal", -3, 0, _if(call, x, "less", 3, between, dy))


@_operator("sigmoid_backward")
def _sigmoid(call: Call, dy: Tensor, y: Tensor) -> Tensor:
    return _product(call, dy, call.apply("sub", 1, y), y)


@_operator("tanh_backward")
def _tanh(call: Call, dy: Tensor, y: Tensor) -> Tensor:
    return _product(call, dy, call.apply("sub", 1, _product(call, y, y)))


def _of_gate(call: Call, dy: Tensor, x: Tensor, inner: Tensor, slope: Tensor | None) -> Tensor:
    """Of `x * sigmoid(inner)`."""
    gate = call.apply("sigmoid", inner)
    return _product(
        call, dy, gate, call.apply("add", _product(call, call.apply("sub", 1, gate), x, slope), 1)
    )


@_operator("silu_backward")
def _silu(call: Call, dy: Tensor, x: Tensor) -> Tensor:
    return _of_gate(call, dy, x, x, None)


@_operator("gelu_backward")
def _gelu(call: Call, dy: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        factor = 2 * math.sqrt(2 / math.pi)
        inner, slope = (
            call.apply("add", _product(call, x, x, n * 0.044715 * factor), factor) for n in (1, 3)
        )
        return _of_gate(call, dy, x, _product(call, x, inner), slope)
    below = call.apply("add", _product(call, call.apply("erf", _product(call, x, 0.5**0.5)), 0.5), 0.5)
    density = _product(call, call.apply("exp", _product(call, x, x, -0.5)), (2 * math.pi) ** -0.5)
    return _product(call, dy, call.apply("add", below, _product(call, x, density)))


@_operator("native_dropout_backward")
def _dropout(call: Call, dy: Tensor, mask: Tensor, scale: float) -> Tensor:
    return _product(call, dy, mask, scale)


@_operator("_safe_softmax")
def _safe_softmax(call: Call, x: Tensor, dim: int, *_: Any) -> Tensor:
    """A row that is all masked gives zeros."""
    if not x.ndim:
        raise Declined
    g, axis = call.g, dim % x.ndim
    return _if(call, g.reduce(x, "max", [axis]), "equal", -math.inf, 0, g.softmax(x, axis, log=False))


@_operator("_softmax_backward_data _log_softmax_backward_data")
def _softmax(call: Call, dy: Tensor, y: Tensor, dim: int, *_: Any) -> Tensor:
    if not y.ndim:
        raise Declined
    total = call.g.reduce(dy if "log" in call.name else _product(call, dy, y), "sum", [dim % y.ndim])
    if "log" in call.name:
        return call.apply("sub", dy, _product(call, call.apply("exp", y), total))
    return _product(call, y, call.apply("sub", dy, total))


# Movement


@_operator("slice_backward select_backward")
def _unslice(
    call: Call, dy: Tensor, sizes: Any, dim: int, start: int, end: Any = None, step: int = 1
) -> Tensor:
    if step != 1:
        raise Declined
    g, axis, length = call.g, dim % len(call.shape), call.shape[dim]
    dy = dy if dy.ndim == len(call.shape) else g.reshape(dy, (*dy.shape[:axis], 1, *dy.shape[axis:]))
    before = max(start + length, 0) if start < 0 else start
    padding = [(before, length - before - dy.shape[axis]) if at == axis else (0, 0) for at in range(dy.ndim)]
    return g.pad(dy, padding, call.typed(0))


# Layers


@_operator("convolution_backward")
def _convolution(call: Call, dy: Tensor, x: Tensor, weight: Tensor, _: Any, *arguments: Any) -> list[Any]:
    """The input's gradient is the transposed layer, which can take a sum that follows it."""
    *numbers, is_transposed, extra, groups, mask = arguments
    stride, padding, dilation, extra = (
        tuple(map(int, np.broadcast_to(n, x.ndim - 2))) for n in (*numbers, extra)
    )
    g, sides = call.g, tuple((side, side) for side in padding)
    geometry = {"stride": stride, "padding": sides, "dilation": dilation, "groups": int(groups)}
    unread = None
    if mask[0] and not is_transposed:
        axes = zip(x.shape[2:], weight.shape[2:], padding, dilation, stride, strict=True)
        unread = tuple(
            int((size + 2 * side - (taps - 1) * gap - 1) % step) for size, taps, side, gap, step in axes
        )
    dx = g.conv(dy, weight, None, **geometry, output_padding=unread) if mask[0] else None
    geometry["output_padding"] = extra if is_transposed else None
    dw = g.add(WeightsGradient, tuple(map(int, weight.shape)), x.dtype, x=x, dy=dy, geometry=geometry)
    return _wanted([dx, dw, channel_sums(g, dy, 1)], mask)


# Norms


def _inverse_root(call: Call, variance: Tensor, epsilon: float) -> Tensor:
    return call.apply("div", 1, call.apply("sqrt", call.apply("add", variance, epsilon)))


def _standardised(call: Call, x: Tensor, mean: Tensor, factor: Tensor, scale: Any, bias: Any) -> Tensor:
    """`mean` and `factor` broadcast against `x`. `scale` and `bias` are vectors, or None."""
    scale, bias = (each and per_channel(call.g, each, x) for each in (scale, bias))
    return affine(call.g, call.apply("sub", x, mean), _product(call, factor, scale), bias)


def _of_norm(call: Call, direct: Tensor, centred: Tensor, slope: Tensor, shift: Tensor) -> Tensor:
    """A norm's gradient: what comes directly, less what comes through the variance and through the mean."""
    return call.apply("sub", direct, call.apply("add", _product(call, centred, slope), shift))


@_operator("_native_batch_norm_legit_functional _native_batch_norm_legit")
def _batch_norm(call: Call, x: Tensor, scale: Any, bias: Any, *arguments: Any) -> list[Tensor]:
    g, (*running, is_training, momentum, epsilon) = call.g, arguments
    if not is_training or bool(running) != call.name.endswith("functional"):
        raise Declined
    mean, variance = (g.reshape(each, x.shape[1:2]) for each in moments(g, x, x.shape[1]))
    factor, count = _inverse_root(call, variance, epsilon), math.prod((x.shape[0], *x.shape[2:]))
    unbiased = _product(call, variance, call.apply("div", count, count - 1))
    updated = [
        call.apply("add", _product(call, new, momentum), _product(call, old, 1 - momentum))
        for old, new in zip(running, (mean, unbiased), strict=False)
    ]
    y = _standardised(call, x, per_channel(g, mean, x), per_channel(g, factor, x), scale, bias)
    return [y, mean, factor, *updated]


@_operator("native_batch_norm_backward")
def _batch_norm_backward(call: Call, dy: Tensor, x: Tensor, *arguments: Any) -> list[Any]:
    g, (*vectors, is_training, epsilon, mask) = call.g, arguments
    scale, running_mean, variance, mean, factor = (each and per_channel(g, each, x) for each in vectors)
    if not is_training:
        mean, factor = running_mean, _inverse_root(call, variance, epsilon)
    dbias, products = channel_products(g, dy, x, mean, 1)
    dscale, gain = _product(call, products, factor), _product(call, factor, scale)
    dx = _product(call, dy, gain)
    if is_training:
        share = call.apply("div", gain, math.prod((x.shape[0], *x.shape[2:])))
        slope, shift = _product(call, share, dscale, factor), _product(call, share, dbias)
        dx = _of_norm(call, dx, call.apply("sub", x, mean), slope, shift)
    return _wanted([dx, *(g.reshape(each, x.shape[1:2]) for each in (dscale, dbias))], mask)


def _for_each_channel(call: Call, by_group: Tensor, x: Tensor) -> Tensor:
    """From `(images, groups)` to a shape that broadcasts against `x`."""
    repeated = call.g.repeat(by_group, {1: x.shape[1] // by_group.shape[1]})
    return call.g.reshape(repeated, (*x.shape[:2], *[1] * (x.ndim - 2)))


@_operator("native_group_norm")
def _group_norm(call: Call, x: Tensor, scale: Any, bias: Any, *arguments: Any) -> list[Tensor]:
    *_, groups, epsilon = arguments
    mean, variance = moments(call.g, x, groups, per_image=True)
    statistics = mean, _inverse_root(call, variance, epsilon)
    mean, factor = (_for_each_channel(call, each, x) for each in statistics)
    return [_standardised(call, x, mean, factor, scale, bias), *statistics]


@_operator("native_group_norm_backward")
def _group_norm_backward(call: Call, dy: Tensor, x: Tensor, *arguments: Any) -> list[Any]:
    g, (*statistics, scale, images, channels, pixels, groups, mask) = call.g, arguments
    mean, factor = (_for_each_channel(call, each, x) for each in statistics)
    dbias, products = channel_products(g, dy, x, mean, 1, per_image=True)
    dscale, gain = (
        _product(call, products, factor),
        _product(call, factor, scale and per_channel(g, scale, x)),
    )

    def group_mean(sums: Tensor) -> Tensor:
        grouped = g.reshape(_product(call, sums, gain), (images, groups, channels // groups))
        means = g.reshape(g.reduce(grouped, "mean", [2]), (images, groups))
        return _for_each_channel(call, call.apply("div", means, pixels), x)

    slope, shift = _product(call, group_mean(dscale), factor), group_mean(dbias)
    dx = _of_norm(call, _product(call, dy, gain), call.apply("sub", x, mean), slope, shift)
    return _wanted(
        [dx, *(g.reshape(g.reduce(each, "sum", [0]), (channels,)) for each in (dscale, dbias))], mask
    )


@_operator("native_layer_norm")
def _layer_norm(
    call: Call, x: Tensor, shape: Sequence[int], scale: Any, bias: Any, epsilon: float
) -> list[Tensor]:
    y, mean, deviation = layer_norm(call.g, x, x.ndim - len(shape), epsilon)
    return [affine(call.g, y, scale, bias), mean, call.apply("div", 1, deviation)]


@_operator("native_layer_norm_backward")
def _layer_norm_backward(
    call: Call, dy: Tensor, x: Tensor, shape: Sequence[int], *arguments: Any
) -> list[Any]:
    g, (mean, factor, scale, _, mask), axis, whole = call.g, arguments, x.ndim - len(shape), x.shape
    dy, x, mean, factor = (merged_from(g, each, axis) for each in (dy, x, mean, factor))
    normal, direct = (
        _product(call, call.apply("sub", x, mean), factor),
        _product(call, dy, scale and merged_from(g, scale, 0)),
    )
    slope, shift = (g.reduce(each, "mean", [axis]) for each in (_product(call, direct, normal), direct))
    dx = _product(call, _of_norm(call, direct, normal, slope, shift), factor)
    dbias, dscale = channel_products(g, dy, normal, g.zeros(x.shape[-1:], x.dtype), axis)
    return _wanted([g.reshape(dx, whole), *(g.reshape(each, whole[axis:]) for each in (dscale, dbias))], mask)
