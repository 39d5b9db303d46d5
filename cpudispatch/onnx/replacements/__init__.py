"""Operators that `onnx.reference` lacks, gets wrong or runs element by element, written over whole arrays.

The reference takes the classes in `REPLACEMENTS` in place of its own, by name, in subgraphs too.
"""

from . import control, detection, indexing, pools, recurrent, sampling, scalars, spectra  # noqa: F401
from .registry import REPLACEMENTS

__all__ = ["REPLACEMENTS"]
