"""What our Numba families have in common: their types, their tiles, and when they are the default."""

import math
from typing import Any

import numpy as np

REAL = ["float32", "float64", "int16", "int32", "int64", "uint16", "uint32", "uint64"]
COMPLEX = ["complex64", "complex128"]

ROWS = 6  # of a register tile
TILES = [{"vectors": vectors} for vectors in (4, 2, 1)]

# NumPy takes about 2 ms for this many operations on integers. Less is not worth a compile of some seconds.
_FLOPS_WORTH_COMPILING = 4e6
_HERTZ = 3e9


def lacks_generated_code(node: Any, dtype: np.dtype) -> bool:
    """Floats have generated kernels, which compile in a tenth of the time and need no import of Numba."""
    return dtype.kind != "f" and node.flops >= _FLOPS_WORTH_COMPILING


def reals(dtype: np.dtype) -> int:
    """A complex number is multiplied as two real ones."""
    return 2 if dtype.kind == "c" else 1


def seconds(cycles: float) -> float:
    return cycles / _HERTZ


def tile_seconds(
    rows: int, depth: int, columns: int, dtype: np.dtype, lanes: int, registers: int, vectors: int
) -> float:
    """For a product in tiles. One step of a tile is bound by two FMAs a cycle, or by their latency."""
    if (ROWS + 1) * vectors + 1 > registers:
        return math.inf
    tiles, rest = divmod(rows, ROWS)
    steps = tiles * max(ROWS * vectors / 2 + 0.5, 4) + rest * 4
    panels = -(-columns * reals(dtype) // (vectors * lanes))
    return seconds(panels * (steps * depth * reals(dtype) + rows * (vectors + 4)))
