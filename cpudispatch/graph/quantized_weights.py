"""Constants that are block-quantized, and the pass that has products read them as they are.

To the rest of the graph such a constant is a matrix of floats, which is only worked out if something other
than a product asks for it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ..base.dtypes import is_half
from ..kernels.quantizer.weights import balancing_gains, quantized
from ..problem import GemmNode
from ..problem.block_format import BlockFormat
from .experts import ExpertProduct
from .graph import Graph
from .ops import Layer, MatMul, Op, single_function
from .options import Options
from .tensors import Shape, Tensor, derived

_BYTE, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)
# By `weight_bits`. Rounding the input to 8 bits adds little to the error of 4-bit weights.
_FORMATS = {4: BlockFormat(4, 32, accuracy_level=4), 8: BlockFormat(8, 32, "uint8")}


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


def _quantized(weights: np.ndarray, blocks: BlockFormat, gains: np.ndarray | None) -> np.ndarray:
    return quantized(weights, blocks, gains).stored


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


def _in_blocks(
    weights: Tensor, options: Options, gains: Tensor | None = None
) -> tuple[Tensor, BlockFormat] | None:
    """The bytes and the format of `(out, features)` weights, if they are quantized or are to be."""
    if not weights.constant or weights.dtype != _FLOAT32:
        return None
    if found := _blocks_behind(weights):
        stored, blocks = found
    elif options.weight_bits:
        blocks = _FORMATS[options.weight_bits]
        stored = derived(_quantized, stored_shape(blocks, weights.shape), _BYTE, weights, blocks, gains)
    else:
        return None
    return stored, replace(blocks, accuracy_level=0) if options.strict else blocks


def _by_output(weights: Tensor) -> Tensor:
    return derived(np.transpose, weights.shape[::-1], _FLOAT32, weights, (1, 0))


def keep_weights_quantized(graph: Graph, options: Options) -> None:
    """With `weight_bits`, constant weights that are floats become quantized too."""
    readers: dict[Tensor, dict[MatMul, Tensor]] = defaultdict(dict)
    for product in graph.ops(MatMul):
        has_floats = product.weights.dtype == _FLOAT32 or is_half(product.weights.dtype)
        if product.has_constant_weights and product.weights.ndim == 2 and has_floats:
            readers[product.x][product] = _by_output(product.weights)
    changes: dict[Op, list[Op]] = {}
    for x, products in readers.items():
        floats = [weights for weights in products.values() if not _blocks_behind(weights)]
        gains, balanced = None, Tensor(x.shape, x.dtype)
        if floats and options.weight_bits == 4:
            gains = derived(balancing_gains, floats[0].shape[1:], _FLOAT32, *floats)
        for product, weights in products.items():
            if found := _in_blocks(weights, options, gains):
                is_balanced = gains is not None and weights in floats
                kept = BlockProduct(**vars(product), blocks=found[1])
                changes[product] = [replace(kept, x=balanced if is_balanced else x, weights=found[0])]
                if gains and weights is floats[0]:
                    inverses = derived(np.reciprocal, gains.shape, _FLOAT32, gains)
                    changes[product].insert(
                        0, single_function("mul", [x, inverses], balanced, product.origins)
                    )
    graph.rewrite(changes)
    for experts in graph.ops(ExpertProduct):
        if found := _in_blocks(experts.weights, options):
            graph.fuse([experts], replace(experts, weights=found[0], blocks=found[1]))
