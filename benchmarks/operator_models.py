"""Models of one operator that reads at positions which are data, at the sizes of well-known networks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from benchmarks.model_builders import Net


def warp(channels: int, side: int) -> onnx.ModelProto:
    """Each pixel moves by a few, as in optical flow."""
    net, places = Net((1, channels, side, side)), np.linspace(-1, 1, side)
    grid = np.stack(np.meshgrid(places, places), -1) + net.random.normal(0, 4 / side, (1, side, side, 2))
    return net.model(net.node("GridSample", "x", grid))


def roi_align() -> onnx.ModelProto:
    """One level of Faster R-CNN's pyramid."""
    net = Net((1, 256, 50, 68))
    corners = np.sort(net.random.random((300, 2, 2)) * (68, 50), axis=1).reshape(-1, 4)
    options = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    return net.model(net.node("RoiAlign", "x", corners, np.zeros(300, np.int64), **options))


def deform_conv() -> onnx.ModelProto:
    """A 3×3 layer of ResNet-50's third stage, with a mask."""
    net = Net((1, 128, 56, 56))
    shapes = (128, 128, 3, 3), (1, 18, 56, 56), (128,), (1, 9, 56, 56)
    model = net.model(net.node("DeformConv", "x", *map(net.random.standard_normal, shapes), pads=[1] * 4))
    model.opset_import[0].version = 19
    return model


def gather_elements() -> onnx.ModelProto:
    """DeBERTa's scores by relative position, for 12 heads and 128 tokens."""
    net, tokens = Net((12, 128, 512)), np.arange(128)
    distances = np.tile(tokens[:, None] - tokens + 256, (12, 1, 1))
    return net.model(net.node("GatherElements", "x", distances, axis=-1))


OPERATOR_MODELS: dict[str, Callable[[], onnx.ModelProto]] = {
    "warp_image": partial(warp, 3, 256),
    "warp_features": partial(warp, 64, 96),
    **{build.__name__: build for build in (roi_align, deform_conv, gather_elements)},
}
