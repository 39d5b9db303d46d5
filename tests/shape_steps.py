"""Pieces of random graphs whose sizes are symbolic."""

import numpy as np
from onnx import helper

f32 = np.float32
CHANNELS = 8


def with_axes(model, *axes):
    """The model, with these names for the axes of its first input."""
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info(model.graph.input[0].name, 1, axes))
    return model


def attention(s, x, other):
    flat = s.node("Reshape", x, [0, 0, -1])
    tokens = s.node("Transpose", flat, perm=[0, 2, 1])
    weights = s.node("Softmax", s.node("Mul", s.node("MatMul", tokens, flat), 0.1))
    y = s.node("Transpose", s.node("MatMul", weights, tokens), perm=[0, 2, 1])
    return s.node("Reshape", y, s.node("Shape", x))


def positive_part(s, x, other):
    """By positions, whose number depends on the data."""
    places = s.node("Transpose", s.node("NonZero", s.node("Less", x, 0.0)))
    return s.node("ScatterND", x, places, s.node("Mul", s.node("GatherND", x, places), 0.5))


def to_size_of(s, x, like):
    return s.node("Resize", x, "", "", s.node("Shape", like), mode="linear")


def weights(s, *shape):
    return s.normal(*shape) / f32(np.sqrt(np.prod(shape[1:])))


# Each keeps the shape. `other` is an earlier tensor.
STEPS = [
    lambda s, x, other: s.node("Conv", x, weights(s, CHANNELS, CHANNELS, 3, 3), pads=[1] * 4),
    lambda s, x, other: s.node(
        "Conv", x, weights(s, CHANNELS, 1, 3, 5), group=CHANNELS, auto_pad="SAME_UPPER"
    ),
    lambda s, x, other: s.node(
        "Conv", s.node("Concat", x, other, axis=1), weights(s, CHANNELS, 2 * CHANNELS, 1, 1)
    ),
    lambda s, x, other: to_size_of(
        s, s.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), x
    ),
    lambda s, x, other: to_size_of(
        s, s.node("ConvTranspose", x, weights(s, CHANNELS, CHANNELS, 2, 2), strides=[2, 2]), x
    ),
    lambda s, x, other: s.node("Tanh", s.node("Add", x, other)),
    lambda s, x, other: s.node("Sub", x, s.node("ReduceMean", other, s.pick([2], [3], [2, 3], [0]))),
    lambda s, x, other: s.node("Softmax", x, axis=s.pick(0, 1, 2, 3)),
    lambda s, x, other: s.node("Pad", s.node("Slice", x, [1], [2**62], [3]), [0, 0, 0, 0, 0, 0, 0, 1]),
    lambda s, x, other: s.node("Trilu", s.node("Mul", s.node("CumSum", x, np.int64(2)), 0.2)),
    attention,
    positive_part,
]
