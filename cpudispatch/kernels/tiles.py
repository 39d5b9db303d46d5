"""Register tiles for pixels: which shapes an instruction set has room for, the best, and their kernels."""

from functools import lru_cache
from typing import Any

import numpy as np

from ..codegen.addressing import Tabled
from ..codegen.dots import Dot
from ..codegen.epilogue import Epilogue
from ..codegen.tile import UNROLL, Tile, by_rows
from ..machine.costs import Costs
from ..machine.isa import CACHE_LINE, Isa
from . import cost
from .panels import Panels

# Each row keeps its address in a general register, of which x86 has 15.
_MAX_ROWS = 8
_MAX_VECTORS = 4
TILES_TO_WIDEN = 4  # down one panel; for fewer, each widens narrow weights as it loads them

TILE_BOUNDS = {"rows": range(1, _MAX_ROWS + 1), "vectors": range(1, _MAX_VECTORS + 1)}


def _most_rows(isa: Isa, dot: Dot, vectors: int) -> int:
    """Beside the sums go one row of weights, the broadcast input and, unless the dot is fused, a product."""
    if (
        isa.multiplies_by_lane
    ):  # inputs are lanes of registers, and LLVM loads them and the next weights ahead
        return min((isa.registers - 2 * vectors) // (vectors + 1), _MAX_ROWS)
    if not isa.has_fma and isa.vector_bytes == 16:
        # SSE overwrites an operand, so each product needs a copy. 6x2 spills, and ran 8% slower than 4x2.
        return min((isa.registers - vectors - 5) // vectors, _MAX_ROWS)
    return min((isa.registers - vectors - (1 if dot.is_fused else 2)) // vectors, _MAX_ROWS)


def tile_misfit(isa: Isa, rows: int, vectors: int) -> str | None:
    fits = (rows + 1) * vectors < isa.registers
    return None if fits else f"a {rows}x{vectors} tile needs more registers than {isa} has"


def register_tiles(isa: Isa, dot: Dot, count: int) -> list[tuple[int, int]]:
    """The tallest tile of each width, as (rows, vectors), for a product with `count` rows."""
    most = {vectors: _most_rows(isa, dot, vectors) for vectors in TILE_BOUNDS["vectors"]}
    return [(_even_rows(count, rows), vectors) for vectors, rows in most.items() if rows >= 4]


def _even_rows(count: int, most: int) -> int:
    """A kernel runs tiles of its own height or one less. Only a few rows need a lower one."""
    return most if count >= (most - 1) * -(-count // most) else -(-count // -(-count // most))


def best_tile(isa: Isa, costs: Costs, dot: Dot, count: int, vectors: int) -> tuple[int, int]:
    """The width depends on the `vectors` of columns alone, so that all image sizes share packed weights."""
    rows, width = _best_for_many_rows(isa, costs, dot, max(1, vectors))
    return _even_rows(count, rows), width


@lru_cache(maxsize=1024)
def _best_for_many_rows(isa: Isa, costs: Costs, dot: Dot, vectors: int) -> tuple[int, int]:
    many = 840  # rows; a multiple of every tile's height

    def cycles(tile: tuple[int, int]) -> float:
        # Among equals: few loads for each product, then few passes over the weights, then equal panels.
        rows, width = tile
        preference = 0.2 * (rows + width) / (rows * width) + 0.25 / rows + 0.01 * (vectors % width > 0)
        return cost.product(costs, dot, tile, many, vectors, 256, 1) * (1 + preference)

    return min(register_tiles(isa, dot, many), key=cycles)


def panel_kernels(
    panels: Panels,
    rows: int,
    count: int,
    epilogue: Epilogue,
    input_dtype: np.dtype,
    sum_dtype: np.dtype,
    wide_dtype: np.dtype | None = None,
) -> dict[str, Any]:
    """A driver's `kernel`, `last_kernel` for a group's last panel, and `ahead_step`, for `count` pixels."""

    def kernel(columns: int) -> object:
        # There are many ragged widths, and one that serves only a wide layer's last panel is not worth much.
        is_small = columns % panels.isa.lanes(sum_dtype) > 0 and panels.per_group > 2
        lines = -(-2 * panels.row_bytes // CACHE_LINE)
        parts = (Tabled, panels.dot, epilogue, input_dtype, panels.stored_dtype, panels.width, lines)
        return by_rows(
            panels.isa, sum_dtype, Tile(rows, columns, *parts, wide_dtype=wide_dtype, is_small=is_small)
        )

    return {
        "kernel": kernel(min(panels.width, panels.outputs)),
        "last_kernel": kernel(panels.outputs - (panels.per_group - 1) * panels.width),
        # The tiles down a panel share the prefetching of the next one.
        "ahead_step": -(-UNROLL * panels.row_bytes // max(2, count // rows)),
    }
