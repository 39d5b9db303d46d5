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
from .experts import ExpertProduct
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
    return quantized(weights, blocks).stored


def _blocks_behind(weights: Tensor) -> tuple[Tensor, BlockFormat] | None:
    """If these `(out, features)` weights are a block constant, perhaps converted or transposed twice."""
    is_transposed = False
    while (recipe := weights.constant) is not None:
        if recipe.function is _dequantized:
            return None if is_transposed else recipe.arguments[:2]
        if recipe.function is np.transpose:
            is_transposed ^= recipe.arguments[1] == (1, 0)
        elif not (recipe.function is np.asarray and recipe.arguments[0].shape == weights.shape):
            break
        if weights.dtype.kind in "iub":
            break
        weights = recipe.arguments[0]
    return None


def _in_blocks(weights: Tensor, options: Options) -> tuple[Tensor, BlockFormat] | None:
    """The bytes and the format of `(out, features)` weights, if they are quantized or are to be."""
    if not weights.constant or weights.dtype != _FLOAT32:
        return None
    if found := _blocks_behind(weights):
        stored, blocks = found
    elif options.weight_bits:
        blocks = BlockFormat(options.weight_bits, 32, "uint8")
        stored = derived(_quantized, stored_shape(blocks, weights.shape), _BYTE, weights, blocks)
    else:
        return None
    return stored, replace(blocks, accuracy_level=0) if options.strict else blocks


def _by_output(weights: Tensor) -> Tensor:
    return derived(np.transpose, weights.shape[::-1], weights.dtype, weights, (1, 0))


def keep_weights_quantized(graph: Graph, options: Options) -> None:
    """With `weight_bits`, constant weights that are floats become quantized too."""
    for product in graph.ops(MatMul):
        is_plain = product.has_constant_weights and product.weights.ndim == 2
        if is_plain and (found := _in_blocks(_by_output(product.weights), options)):
            graph.fuse([product], BlockProduct(**vars(product) | {"weights": found[0]}, blocks=found[1]))
    for experts in graph.ops(ExpertProduct):
        if found := _in_blocks(experts.weights, options):
            graph.fuse([experts], replace(experts, weights=found[0], blocks=found[1]))
