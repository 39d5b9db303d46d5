"""Rewrites that make a graph cheaper and leave its results alone. Each is a module of its own."""

from __future__ import annotations

from ..graph import Graph
from .affine import fold_affine
from .dequantise import fuse_dequantisation
from .elementwise import fuse_elementwise
from .epilogue import fuse_activations, fuse_residuals
from .layer_norm import recognise_layer_norms
from .padding import fold_padding
from .reciprocal import multiply_by_reciprocals
from .sparse_taps import split_sparse_taps
from .spelt_activations import recognise_activations

# Patterns are recognised before anything takes a piece out of them, and what the layers could not
# absorb is fused last.
PASSES = (
    recognise_activations,
    recognise_layer_norms,
    fold_padding,
    fuse_dequantisation,
    fold_affine,
    multiply_by_reciprocals,
    split_sparse_taps,
    fuse_residuals,
    fuse_activations,
    fuse_elementwise,
)


def optimise(graph: Graph) -> None:
    for rewrite in PASSES:
        rewrite(graph)
