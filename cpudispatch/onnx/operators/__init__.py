"""The ONNX operators that run natively, each as a function that adds its meaning to a graph."""

from . import (  # noqa: F401
    arithmetic,
    attention,
    causal_conv,
    einsum,
    indexing,
    layers,
    microsoft,
    movement,
    normalisation,
    pools,
    quantized,
    recurrent,
    resize,
    sampling,
    shapes,
    state,
)
from .registry import OPERATORS, translate

__all__ = ["OPERATORS", "translate"]
