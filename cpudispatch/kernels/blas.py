"""`gemm_blas`: products, and convolutions by im2col in blocks, through the BLAS that NumPy was built with."""

from math import prod
from typing import Any

import numpy as np

from ..base.dtypes import sum_dtype
from ..impl_type import ImplDescType
from ..problem import Convolution, FullyConnectedNode, GemmNode, Node
from ..problem.activation import activate
from .family import LAST_RESORT, Family, Plan, Target
from .key import Key

_BLOCK_ELEMENTS = 1 << 20  # of one block of unrolled patches


class Blas(Family):
    name = "blas"
    flags = ImplDescType.gemm_blas
    key = Key(frozenset({"ConvNode", "ConvTransposeNode", "GemmNode", "FullyConnectedNode"}))
    is_native = False

    def estimate(self, node: Node, plan: Plan, target: Target) -> float:
        return 2 * LAST_RESORT  # even a generated kernel of last resort goes first

    def compute(
        self,
        node: Convolution | GemmNode | FullyConnectedNode,
        x: np.ndarray,
        weights: np.ndarray,
        *others: Any,
        **quantization: Any,
    ) -> np.ndarray:
        bias, residual = (*others, None, None)[:2]
        work = sum_dtype(node.dtype, node.weight_dtype)
        with np.errstate(all="ignore"):
            x, weights = x.astype(work, copy=False), weights.astype(work, copy=False)
            if isinstance(node, Convolution):
                channels_last = _convolution(node, node.with_channels_last(x), node.filters(weights))
                y = channels_last if node.channels_last else np.moveaxis(channels_last, -1, 1)
            else:
                left, right = node.matrices(x, weights)
                y = channels_last = (
                    left.reshape(*left.shape[: len(node.output_shape) - 1], node.depth) @ right
                )
            if bias is not None:
                channels_last += bias
            if residual is not None:
                y += residual.astype(work, copy=False)
            return activate(y, node.activation).astype(node.output_dtype, copy=False)


def _convolution(node: Convolution, x: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """With channels last, in and out."""
    (groups, inputs, outputs), taps = filters.shape[:3], prod(node.kernel_size)
    weights = np.moveaxis(filters, (1, 2), (-2, -1)).reshape(groups, node.depth, outputs)
    count = node.batch * prod(node.output_size)
    y = np.zeros((count, groups, outputs), x.dtype)
    if x.size:
        pixels = x.reshape(-1, groups, inputs).swapaxes(0, 1).copy()
        block = max(1, _BLOCK_ELEMENTS // (taps * node.in_channels))
        for start in range(0, count, block):
            sources, is_inside = _sources(node, np.arange(start, min(start + block, count)))
            patches = pixels.take(sources, axis=1, mode="clip")
            patches[:, ~is_inside] = 0
            y[start : start + block] = (patches.reshape(groups, len(sources), -1) @ weights).swapaxes(0, 1)
    return y.reshape(node.batch, *node.output_size, node.out_channels)


def _sources(node: Convolution, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of these output pixels and each tap: the input pixel, and whether there is one."""
    # Unravelled flat: NumPy 2.4 gets a column of more than 8,192 indices wrong.
    sources, *places = (
        index[:, None] for index in np.unravel_index(outputs, (node.batch, *node.output_size))
    )
    taps = np.unravel_index(np.arange(prod(node.kernel_size)), node.kernel_size)
    is_inside = np.ones((len(outputs), len(taps[0])), bool)
    for axis, size in enumerate(node.input_size):
        offset = taps[axis] * node.dilation[axis] - node.padding[axis][0]
        if node.is_transposed:
            source, between = np.divmod(places[axis] - offset, node.stride[axis])
            is_inside &= between == 0
        else:
            source = places[axis] * node.stride[axis] + offset
        is_inside &= (source >= 0) & (source < size)
        sources = sources * size + source
    return sources, is_inside
