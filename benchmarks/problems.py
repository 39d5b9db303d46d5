"""The data of a benchmark problem, its true answer, and the check of an output against that answer."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from cpudispatch.problem import ConvNode, GemmNode

Node = ConvNode | GemmNode

CACHE_LINE = 64

# The error allowed, as a share of the largest output. Half precision gets one rounding of the result.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2**-10, "bfloat16": 2**-7, "int32": 0.0}


@dataclass(frozen=True)
class Operands:
    """For a convolution `x` is channels first; for a matrix product `x @ w` is wanted."""

    x: np.ndarray
    w: np.ndarray
    bias: np.ndarray | None = None


def aligned_empty(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> np.ndarray:
    """Start on a cache line, as PyTorch's tensors do, so that no contender gains by the allocator's luck."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    storage = np.empty(size + CACHE_LINE, np.uint8)
    start = -storage.ctypes.data % CACHE_LINE
    return storage[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray, dtype: np.typing.DTypeLike | None = None) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype if dtype is None else dtype)
    copy[...] = array
    return copy


def channels_first_shape(node: ConvNode) -> tuple[int, ...]:
    shape = node.input_shape
    return (shape[0], shape[-1], *shape[1:-1]) if node.channels_last else shape


def is_image_filter(node: ConvNode) -> bool:
    return node.weight_shape[:2] == (1, 1)


def make_operands(node: Node) -> Operands:
    """The same values in every process: floats in [-1, 1), and integers over their whole range."""
    rng = np.random.default_rng(0)

    def draw(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return aligned_copy(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
        values = rng.random(shape, np.float32)
        values -= 0.5
        values *= 2
        return aligned_copy(values, dtype)

    if isinstance(node, GemmNode):
        return Operands(draw((node.m, node.k), node.dtype), draw((node.k, node.n), node.rhs_dtype))
    # SciPy's filters take no bias, so nobody is given one for those problems.
    bias = None if is_image_filter(node) else draw(node.weight_shape[:1], node.dtype)
    return Operands(draw(channels_first_shape(node), node.dtype), draw(node.weight_shape, node.dtype), bias)


def widen_halves(operands: Operands) -> Operands:
    """The peers run half-precision problems in float32, which is far faster for them."""
    if operands.x.dtype.name not in ("float16", "bfloat16"):
        return operands
    return Operands(aligned_copy(operands.x, np.float32), aligned_copy(operands.w, np.float32))


def true_answer(node: Node, operands: Operands) -> np.ndarray:
    """The result in float64 (channels first), by code that shares nothing with a contender's kernels."""
    x, w = operands.x.astype(np.float64), operands.w.astype(np.float64)
    if isinstance(node, GemmNode):
        return x @ w

    batch, outputs = x.shape[0], w.shape[0]
    extents = node.output_shape[1:-1] if node.channels_last else node.output_shape[2:]
    x = np.pad(x, [(0, 0), (0, 0), *node.padding])
    total = np.zeros((batch, node.groups, outputs // node.groups, math.prod(extents)))
    multiply = np.multiply if w.shape[1] == 1 else np.matmul
    weights = w.reshape(node.groups, outputs // node.groups, w.shape[1], -1)
    for index, tap in enumerate(np.ndindex(w.shape[2:])):
        window = [
            slice(offset * dilation, offset * dilation + (extent - 1) * stride + 1, stride)
            for offset, dilation, extent, stride in zip(tap, node.dilation, extents, node.stride, strict=True)
        ]
        pixels = x[:, :, *window].reshape(batch, node.groups, w.shape[1], -1)
        total += multiply(np.ascontiguousarray(weights[..., index]), pixels)
    total = total.reshape(batch, outputs, -1)
    if operands.bias is not None:
        total += operands.bias.astype(np.float64)[:, None]
    return total.reshape(batch, outputs, *extents)


def check_output(output: np.ndarray, answer: np.ndarray) -> float:
    """Return the largest error as a share of the largest output, or raise if it is too large."""
    if output.shape != answer.shape:
        raise ValueError(f"wrong output: its shape is {output.shape}, not {answer.shape}")
    error = float(np.abs(output.astype(np.float64) - answer).max() / np.abs(answer).max())
    tolerance = TOLERANCES[output.dtype.name]
    if not error <= tolerance:
        raise ValueError(f"wrong output: off by {error:.1e} of the largest value; {tolerance:.1e} is allowed")
    return error
