"""Softmax and the normalisations. The latter are decomposed, and the passes fuse them again."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto, helper

from ...graph import compositions
from ...graph.builder import GraphBuilder
from ...graph.compositions import affine, merged_from, per_channel, standardised
from ...graph.taps import pool_taps
from ...graph.tensors import Tensor
from .registry import FLOAT32, Call, Declined, operator


@operator("Softmax", "LogSoftmax")
def softmax(g: GraphBuilder, call: Call) -> Tensor:
    x, log = call.x, call.node.operator == "LogSoftmax"
    if call.opset >= 13:
        return g.softmax(x, call.axis(-1), log=log)
    # Older opsets normalise over all axes from `axis` on.
    axis = call.axis(min(1, x.ndim - 1))
    return g.reshape(g.softmax(merged_from(g, x, axis), axis, log=log), x.shape)


def _per_channel(g: GraphBuilder, call: Call, position: int) -> Tensor:
    """An input with one number for each channel, shaped to broadcast against the first input."""
    x, values = call.x, g.cast(call[position], call.x.dtype)
    if values.shape != (x.shape[1:2] or (1,)):
        raise ValueError(
            f"input {position} has shape {values.shape}, but the channels are axis 1 of {x.shape}"
        )
    return per_channel(g, values, x)


@operator("BatchNormalization")
def batch_norm(g: GraphBuilder, call: Call) -> Tensor:
    if call.attribute("training_mode") or call.wants(1):
        raise Declined
    call.dismiss("is_test", "momentum")  # with one output it does not train
    x, is_spatial = call.x, call.attribute("spatial", 1) or call[1].size == math.prod(call.x.shape[1:2])
    parameters = [
        _per_channel(g, call, at) if is_spatial else g.reshape(call[at], x.shape[1:]) for at in range(1, 5)
    ]
    return compositions.batch_norm(g, x, parameters, _epsilon(call))


def _epsilon(call: Call) -> float:
    return call.attribute("epsilon", 1e-5)


@operator("LayerNormalization")
def layer_norm(g: GraphBuilder, call: Call) -> list[Tensor]:
    x = call.x
    y, mean, deviation = compositions.layer_norm(g, x, call.axis(-1), _epsilon(call))
    y = affine(g, y, call[1], call.optional(2))
    if y.shape != x.shape:
        raise ValueError(f"the scale or the bias does not fit an input of shape {x.shape}")
    return [y, _statistic(g, call, mean), _statistic(g, call, g.apply("div", 1, deviation))]


def _statistic(g: GraphBuilder, call: Call, x: Tensor) -> Tensor:
    """`stash_type` is the type of these outputs. The sums themselves never have less than float32."""
    number = call.attribute("stash_type", TensorProto.FLOAT)
    if number not in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16):
        raise ValueError(f"stash_type must be a type of floats, got {number}")
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(number))
    return g.cast(x if dtype == x.dtype else g.cast(x, FLOAT32), dtype)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(g: GraphBuilder, call: Call) -> list[Tensor]:
    x = call.x
    if call[1].dtype != x.dtype:
        raise Declined
    y, root = compositions.rms_norm(g, x, range(call.axis(-1), x.ndim), _epsilon(call))
    y = g.apply("mul", y, call[1])
    if y.shape != x.shape:
        raise ValueError(f"the scale does not fit an input of shape {x.shape}")
    return [y, _statistic(g, call, g.apply("div", 1, root))]


@operator("InstanceNormalization")
def instance_norm(g: GraphBuilder, call: Call) -> Tensor:
    y = standardised(g, call.x, range(2, call.x.ndim), _epsilon(call))[0]
    return affine(g, y, _per_channel(g, call, 1), _per_channel(g, call, 2))


@operator("GroupNormalization")
def group_norm(g: GraphBuilder, call: Call) -> Tensor:
    x, groups = call.x, call.attribute("num_groups")
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"num_groups is {groups}, which does not divide the channels of shape {x.shape}")
    call.dismiss("stash_type")  # the sums never have less than float32
    if call.opset < 21 and call[1].shape == (groups,):  # one scale for each group
        spread = (g.repeat(call[at], {0: x.shape[1] // groups}) for at in (1, 2))
        call = call.like(call.node.operator, x, *spread)
    y = compositions.group_norm(g, x, groups, _epsilon(call))
    return affine(g, y, _per_channel(g, call, 1), _per_channel(g, call, 2))


@operator("LRN")
def local_response_norm(g: GraphBuilder, call: Call) -> Tensor:
    x, size = call.x, call.attribute("size")
    if size < 1 or x.ndim < 2:
        raise ValueError(f"size {size} does not fit an input of shape {x.shape}")
    alpha, bias = call.attribute("alpha", 1e-4), call.attribute("bias", 1.0)
    if alpha < 0 or bias <= 0:  # the logarithm below needs a positive base
        raise Declined
    channels = x.shape[1]
    window = pool_taps(g, channels, channels, size, 1, 1, ((size - 1) // 2, size // 2))
    taps = window._replace(weights=g.table(np.full, (channels, 1), x.dtype, channels, alpha / size))
    base = g.apply("add", g.window(g.apply("mul", x, x), "sum", {1: taps}), bias)
    return g.apply(
        "mul", x, g.apply("exp", g.apply("mul", g.apply("log", base), -call.attribute("beta", 0.75)))
    )
