"""Rewrites that make a graph cheaper and leave its results alone. Each is a module of its own."""

from __future__ import annotations

from ..graph import Graph
from ..options import Options
from ..quantized_weights import keep_weights_quantized
from .affine import fold_affine
from .dequantise import fuse_dequantisation
from .elementwise import fuse_elementwise
from .epilogue import fuse_activations, fuse_residuals
from .layer_norm import recognise_layer_norms
from .padding import fold_padding
from .rejoin import rejoin_splits
from .spelt_activations import recognise_activations


def optimise(graph: Graph, options: Options) -> None:
    # Patterns are recognised before anything takes a piece out of them.
    recognise_activations(graph)
    recognise_layer_norms(graph)
    rejoin_splits(graph)
    fold_padding(graph)
    fuse_dequantisation(graph)
    keep_weights_quantized(graph, options)
    fold_affine(graph)
    fuse_residuals(graph)
    fuse_activations(graph)
    # What the layers could not absorb.
    fuse_elementwise(graph)
