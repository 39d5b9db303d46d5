"""Rewrites that make a graph cheaper and leave its results alone. Each is a module of its own."""

from __future__ import annotations

from ..graph import Graph
from ..options import Options
from ..quantized_weights import keep_weights_quantized
from .affine import fold_affine
from .decomposed_activations import recognise_activations
from .decomposed_attention import recognise_attention
from .dequantize import fuse_dequantization
from .elementwise import fuse_elementwise
from .epilogue import fuse_activations, fuse_residuals
from .extremes import fuse_extremes
from .integer_layers import make_layers_integer
from .keep_bytes import move_bytes
from .layer_norm import recognise_layer_norms
from .padding import fold_padding
from .rejoin import rejoin_splits
from .requantize import fuse_requantization
from .stored_caches import read_caches_as_stored
from .tables import tabulate


def optimise(graph: Graph, options: Options) -> None:
    # Patterns are recognised before anything takes a piece out of them.
    recognise_activations(graph)
    recognise_layer_norms(graph)
    recognise_attention(graph)
    read_caches_as_stored(graph)
    rejoin_splits(graph)
    fold_padding(graph)
    move_bytes(graph)
    fuse_dequantization(graph)
    make_layers_integer(graph)
    keep_weights_quantized(graph, options)
    fold_affine(graph)
    fuse_residuals(graph)
    fuse_activations(graph)
    fuse_requantization(graph)
    fuse_extremes(graph)
    # What the layers could not absorb.
    tabulate(graph)
    fuse_elementwise(graph)
