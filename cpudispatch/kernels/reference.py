"""Every node in plain vectorised NumPy: the implementation of last resort, and the yardstick for the rest.

A convolution is one matrix product per filter tap, over a block of the output at a time. Taps that
fall on the padding are left out, so padding takes no memory.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..base.dtypes import is_8bit, sum_dtype
from ..errors import ArgumentError
from ..problem import ConvNode, ConvTransposeNode, FullyConnectedNode, GemmNode, Node
from ..problem.activation import Activation, clip_bounds

# Elements in one block of input or output. It bounds the temporaries, and keeps them near the L2 cache.
_BLOCK_ELEMENTS = 1 << 19

_erfc: Any = np.frompyfunc(math.erfc, 1, 1)

# A part of the channels-last output, as a slice of each axis but the last, and its sums of products.
_Blocks = Iterator[tuple[tuple[slice, ...], np.ndarray]]


def compute(
    node: Node,
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray | None = None,
    residual: np.ndarray | None = None,
    *,
    input_zero_point: Any = 0,
    weight_zero_point: Any = 0,
    scale: Any = None,
) -> np.ndarray:
    """Return `activation(scale * sum + bias + residual)` as a new array in the node's layout.

    The arrays have the node's shapes. `bias`, `scale` and `weight_zero_point` are a scalar or one value
    per output channel. Zero points and `scale` are for 8-bit nodes; with `scale` the result is float32.
    """
    quantized = is_8bit(node.dtype) and is_8bit(node.weight_dtype)
    # float64 holds 8-bit sums exactly, and NumPy multiplies it far faster than any integer type.
    work = np.dtype(np.float64) if quantized else sum_dtype(node.dtype, node.weight_dtype)
    result = np.empty(node.output_shape, node.output_dtype if scale is None else np.float32)
    if result.dtype.kind in "iu" and node.activation is not None and not clip_bounds(node.activation):
        raise ArgumentError(f"activation {node.activation!r} needs a scale, since the result is an integer")
    if not result.size:
        return result

    with np.errstate(all="ignore"):
        if isinstance(node, GemmNode | FullyConnectedNode):
            out = result
            blocks = _product_blocks(node, x, weights, work, input_zero_point, weight_zero_point)
        else:
            out = _channels_last(node, result)
            residual = None if residual is None else _channels_last(node, residual)
            blocks = _convolution_blocks(node, x, weights, work, input_zero_point, weight_zero_point)
        for index, total in blocks:
            if scale is not None:
                total *= np.asarray(scale, np.float32)
            if bias is not None:
                total += np.asarray(bias, work)
            if residual is not None:
                total += residual[index].astype(work)
            total = activate(total, node.activation)
            if quantized and scale is None and not -(2**31) <= total.min() <= total.max() < 2**31:
                raise ArgumentError("a sum of 8-bit products does not fit in int32; the depth is too great")
            out[index] = total
    return result


def activate(x: np.ndarray, activation: Activation) -> np.ndarray:
    """Apply an activation in its normal form. A NaN stays a NaN."""
    if activation is None:
        return x
    if bounds := clip_bounds(activation):
        low, high = bounds
        if x.dtype.kind in "iu":
            # Integer bounds keep the comparison exact past 2**53.
            limits = np.iinfo(x.dtype)
            low, high = (int(min(max(bound, limits.min), limits.max)) for bound in bounds)
        return np.clip(x, low, high)
    with np.errstate(all="ignore"):
        match activation:
            case ("leaky_relu", slope):
                return np.where(x < 0, x * slope, x)
            case "sigmoid":
                return 1 / (1 + np.exp(-x))
            case "tanh":
                return np.tanh(x)
            case "silu":
                return x / (1 + np.exp(-x))
            case "gelu":
                # 1 + erf(z) is erfc(-z), which keeps its digits far out on the negative side.
                return x * (0.5 * _erfc(x.astype(np.float64) / -math.sqrt(2)).astype(x.dtype))
            case "hardswish":
                return x * (np.clip(x + 3, 0, 6) / 6)
    raise ArgumentError(f"activation {activation!r} is not in its normal form")


def _centred(array: np.ndarray, work: np.dtype, zero_point: Any) -> np.ndarray:
    """A contiguous array of the working type, less its zero point."""
    array = np.ascontiguousarray(array, work)
    return array - zero_point if np.any(zero_point) else array


def _channels_last(node: ConvNode | ConvTransposeNode, array: np.ndarray) -> np.ndarray:
    return array if node.channels_last else np.moveaxis(array, 1, -1)


def _blocks(shape: tuple[int, ...], width: int) -> Iterator[tuple[slice, ...]]:
    """Cut `shape` into boxes that stay within the block size when each position holds `width` elements."""
    room = max(_BLOCK_ELEMENTS // max(width, 1), 1)
    cuts = []
    for extent in reversed(shape):
        step = min(extent, room)
        cuts.append([slice(start, min(start + step, extent)) for start in range(0, extent, step)])
        room //= step
    return itertools.product(*reversed(cuts))


def _product_blocks(
    node: GemmNode | FullyConnectedNode,
    x: np.ndarray,
    weights: np.ndarray,
    work: np.dtype,
    input_zero_point: Any,
    weight_zero_point: Any,
) -> _Blocks:
    if isinstance(node, FullyConnectedNode):
        x = np.moveaxis(x, -1, 1) if node.channels_last else x
        weights = weights.T
    else:
        x = np.swapaxes(x, -1, -2) if node.transpose_a else x
        x = np.broadcast_to(x, (*node.batch, node.m, node.k))
        weights = np.swapaxes(weights, -1, -2) if node.transpose_b else weights
    depth, columns = weights.shape[-2:]
    weights = _centred(weights, work, weight_zero_point)
    weights = np.broadcast_to(weights, (*node.output_shape[:-2], depth, columns))
    for index in _blocks(node.output_shape[:-1], max(depth, columns)):
        rows = _centred(x[index], work, input_zero_point)
        yield index, rows.reshape(*rows.shape[: len(index)], depth) @ weights[index[:-1]]


def _convolution_blocks(
    node: ConvNode | ConvTransposeNode,
    x: np.ndarray,
    weights: np.ndarray,
    work: np.dtype,
    input_zero_point: Any,
    weight_zero_point: Any,
) -> _Blocks:
    x = _channels_last(node, x)
    groups, inputs, outputs = node.groups, node.in_channels // node.groups, node.out_channels // node.groups
    if isinstance(node, ConvNode):
        weights = weights.reshape(groups, outputs, inputs, *node.kernel_size).swapaxes(1, 2)
    else:
        weights = weights.reshape(groups, inputs, outputs, *node.kernel_size)
    if np.size(weight_zero_point) > 1:
        weight_zero_point = np.reshape(weight_zero_point, (groups, 1, outputs))
    filters = _centred(np.moveaxis(weights, (0, 1, 2), (-3, -2, -1)), work, weight_zero_point)

    for index in _blocks((node.batch, *node.output_size), max(node.in_channels, node.out_channels)):
        images, *box = index
        total = np.zeros([part.stop - part.start for part in index] + [node.out_channels], work)
        for overlap in itertools.product(*(_overlaps(node, axis, part) for axis, part in enumerate(box))):
            tap, source, target = zip(*overlap, strict=True)
            pixels = _centred(x[images, *source], work, input_zero_point)
            rows = pixels.reshape(math.prod(pixels.shape[:-1]), groups, inputs)
            if inputs == 1:
                products = rows * filters[tap][:, 0]
            else:
                products = (rows.swapaxes(0, 1) @ filters[tap]).swapaxes(0, 1)
            total[:, *target] += products.reshape(*pixels.shape[:-1], node.out_channels)
        yield index, total


def _overlaps(
    node: ConvNode | ConvTransposeNode, axis: int, part: slice
) -> Iterator[tuple[int, slice, slice]]:
    """For each tap of an axis that reaches this part of the output: (tap, inputs, places in the part).

    A tap ties position p of one side to `p * stride + offset` of the other: from output to input in a
    convolution, and from input to output in a transposed one.
    """
    stride, forward = node.stride[axis], isinstance(node, ConvNode)
    whole_input = slice(0, node.input_size[axis])
    dense, strided = (part, whole_input) if forward else (whole_input, part)
    for tap in range(node.kernel_size[axis]):
        offset = tap * node.dilation[axis] - node.padding[axis][0] - strided.start
        first = max(dense.start, -(offset // stride))
        last = min(dense.stop - 1, (strided.stop - strided.start - 1 - offset) // stride)
        if first <= last:
            run = slice(first - dense.start, last - dense.start + 1)
            steps = slice(first * stride + offset, last * stride + offset + 1, stride)
            yield (tap, steps, run) if forward else (tap, run, steps)
