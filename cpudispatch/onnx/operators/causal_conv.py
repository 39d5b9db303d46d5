"""CausalConvWithState: a depthwise convolution along time, whose state is its last inputs."""

from __future__ import annotations

import math

from ...graph.builder import GraphBuilder, Span
from ...graph.compositions import in_order
from ...graph.tensors import Tensor
from .registry import Call, check_shape, operator, same_type, without

_FOR_GPUS = without(
    "state_update_capacity", "state_length", "input_channel_offset", "input_channels", outputs=[2]
)


def _lacks(call: Call) -> str | None:
    if call.attribute("ndim", 1) != 1:
        return "ndim other than 1"
    if call.attribute("state_channels_last", -1) not in (-1, call.attribute("channels_last", 0)):
        return "state_channels_last"
    return _FOR_GPUS(call)


@operator("CausalConvWithState", "com.microsoft.CausalConvWithState", lacks=_lacks)
def causal_conv(g: GraphBuilder, call: Call) -> list[Tensor]:
    x, weights, bias, past = call[0], call[1], call.optional(2), call.optional(3)
    same_type(x, weights, bias, past)
    is_last, dilation, window = (
        call.flag("channels_last"),
        call.attribute("dilation", 1),
        call.attribute("state_window", 0),
    )
    if dilation < 1 or not 0 <= window <= 8:
        raise ValueError(
            f"it needs a positive dilation and a state_window of 0 to 8, got {dilation} and {window}"
        )
    if weights.ndim != 3 or not weights.shape[2] or not (x.ndim == 3 or (is_last and x.ndim > 3)):
        raise ValueError(f"an input of shape {x.shape} does not fit weights of shape {weights.shape}")
    batch, length = x.shape[0], x.shape[1 if is_last else 2]
    channels = int(math.prod(x.shape[2:]) if is_last else x.shape[1])
    reach, axes = (weights.shape[2] - 1) * dilation, (0, 1, 2) if is_last else (0, 2, 1)
    state_shape = (batch, reach, *x.shape[2:]) if is_last else (batch, channels, reach)
    check_shape("the weights", weights, channels, 1, weights.shape[2])
    check_shape("past_state", past, *[window] * (window > 0), *state_shape)

    def by_time(item: Tensor, count: int) -> Tensor:
        return g.reshape(item, (batch, count, channels)) if is_last else g.transpose(item, axes)

    def as_given(item: Tensor, shape: tuple[int, ...]) -> Tensor:
        return g.reshape(in_order(g, item, axes), shape)

    if past and window:
        past = g.reshape(g.slice(past, {0: Span(window - 1, 1)}), state_shape)
    before = by_time(past, reach) if past else g.zeros((batch, reach, channels), x.dtype)
    whole = g.concat([before, by_time(x, length)], 1)
    geometry = {"stride": (1,), "padding": ((0, 0),), "dilation": (dilation,), "groups": channels}
    y = (
        g.zeros((batch, channels, 0), x.dtype)
        if length == 0
        else g.conv(g.transpose(whole, (0, 2, 1)), weights, bias, **geometry)
    )
    y = y if call.choice("activation", "none", "silu", "swish") == "none" else g.apply("silu", y)
    y = g.reshape(g.transpose(y, (0, 2, 1)), x.shape) if is_last else y

    def state(back: int) -> Tensor:
        """After all but the last `back` positions. A window has zeros for those of an earlier call."""
        if window and length <= back:
            return g.zeros(state_shape, x.dtype)
        return as_given(g.slice(whole, {1: Span(length - back, reach)}), state_shape)

    if not window:
        return [y, state(0)]
    return [y, g.concat([g.reshape(state(back), (1, *state_shape)) for back in range(window)[::-1]], 0)]
