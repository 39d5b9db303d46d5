"""Operators that `onnx.reference` lacks, gets wrong or runs element by element, written over whole arrays.

The reference takes the classes in `REPLACEMENTS` in place of its own, by name. They serve only
what is not native, wherever it stands.
"""

from . import (  # noqa: F401
    amendments,
    detection,
    indexing,
    ml,
    movement,
    pools,
    random,
    recurrent,
    retired,
    scalars,
    sequences,
    spectra,
)
from .registry import REPLACEMENTS, direct

__all__ = ["REPLACEMENTS", "direct"]
