"""Rewrites that make a graph cheaper and leave its results alone. Each is a module of its own."""

from __future__ import annotations

from ..graph import Graph
from ..options import Options
from .affine import fold_affine
from .dequantise import fuse_dequantisation
from .elementwise import fuse_elementwise
from .epilogue import fuse_activations, fuse_residuals
from .input_phases import split_input_phases
from .layer_norm import recognise_layer_norms
from .output_phases import merge_output_phases
from .padding import fold_padding
from .rejoin import rejoin_splits
from .sparse_taps import split_sparse_taps
from .spelt_activations import recognise_activations


def optimise(graph: Graph, options: Options) -> None:
    # Patterns are recognised before anything takes a piece out of them.
    recognise_activations(graph)
    recognise_layer_norms(graph)
    rejoin_splits(graph)
    fold_padding(graph)
    fuse_dequantisation(graph)
    fold_affine(graph)
    # These leave sums of layers, whose last takes the activation.
    split_sparse_taps(graph)
    split_input_phases(graph, options)
    # Merging puts a crop after the layer, which no activation could cross, so those are fused first.
    fuse_activations(graph)
    merge_output_phases(graph)
    fuse_residuals(graph)
    fuse_activations(graph)
    # What the layers could not absorb.
    fuse_elementwise(graph)
