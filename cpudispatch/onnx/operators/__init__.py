"""The ONNX operators that run natively, each as a function that adds its meaning to a graph."""

from . import arithmetic, layers, movement, normalisation, pools, quantised, resize, shapes  # noqa: F401
from .registry import OPERATORS, translate

__all__ = ["OPERATORS", "translate"]
