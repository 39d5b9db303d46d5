"""Constants that are block-quantized, and the pass that has products read them as they are.

To the rest of the graph such a constant is a matrix of floats, which is only worked out if something other
than a product asks for it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ..problem import GemmNode
from ..problem.block_format import BlockFormat
from ..problem.quantized_weights import quantized
from .graph import Graph
from .ops import Layer, MatMul
from .options import Options
from .tensors import Shape, Tensor, derived

_BYTE, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockProduct(Layer):
    """`x @ w.T`, where `weights` has the bytes of `w` with a row for each panel."""

    blocks: BlockFormat


def block_problem(op: BlockProduct) -> GemmNode:
    *batch, depth = op.x.shape
    options: dict[str, Any] = {
        "activation": op.activation,
        "residual": op.residual is not None,
        "weight_blocks": str(op.blocks),
    }
    return GemmNode(
        prod(batch), op.y.shape[-1], int(depth), is_rhs_constant=True, transpose_b=True, **options
    )


def stored_shape(blocks: BlockFormat, shape: Shape) -> Shape:
    panels, spans, record = blocks.stored_shape(shape)
    return panels, spans * record


def block_constant(stored: Tensor, blocks: BlockFormat, shape: Shape) -> Tensor:
    """The `(out, features)` floats that the bytes in `stored` stand for."""
    return derived(_dequantized, shape, _FLOAT32, stored, blocks, shape)


def _dequantized(stored: np.ndarray, blocks: BlockFormat, shape: Shape) -> np.ndarray:
    return blocks.dequantize(stored.reshape(blocks.stored_shape(shape)), shape)


def _quantized(weights: np.ndarray, blocks: BlockFormat) -> np.ndarray:
    return quantized(weights.T, blocks).stored


def _blocks_behind(weights: Tensor) -> tuple[Tensor, BlockFormat] | None:
    """If these `(features, out)` weights are a block constant, transposed and perhaps converted."""
    is_transposed = False
    while (recipe := weights.constant) is not None:
        if recipe.function is _dequantized:
            return recipe.arguments[:2] if is_transposed else None
        if recipe.function is np.transpose:
            is_transposed ^= recipe.arguments[1] == (1, 0)
        elif not (recipe.function is np.asarray and recipe.arguments[0].shape == weights.shape):
            break
        if weights.dtype.kind in "iub":
            break
        weights = recipe.arguments[0]
    return None


def keep_weights_quantized(graph: Graph, options: Options) -> None:
    """With `weight_bits`, constant weights that are floats become quantized too."""
    for product in graph.ops(MatMul):
        weights = product.weights
        if not (product.has_constant_weights and weights.ndim == 2 and weights.dtype == _FLOAT32):
            continue
        if found := _blocks_behind(weights):
            stored, blocks = found
        elif options.weight_bits:
            blocks = BlockFormat(options.weight_bits, 32, "uint8")
            stored = derived(_quantized, stored_shape(blocks, weights.shape[::-1]), _BYTE, weights, blocks)
        else:
            continue
        blocks = replace(blocks, accuracy_level=0) if options.strict else blocks
        graph.fuse([product], replace(BlockProduct(**vars(product), blocks=blocks), weights=stored))
