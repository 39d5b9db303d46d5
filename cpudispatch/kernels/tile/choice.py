"""Register tiles for pixels: which shapes an instruction set has room for, the best, and their kernels."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...base.dtypes import is_8bit, is_half, sum_dtype
from ...compile.compiler import Generator
from ...machine.costs import Costs
from ...machine.isa import CACHE_LINE, Isa
from . import cost
from .addressing import Tabled
from .dots import Dot, Pairs, best_dot, for_integers
from .epilogue import Epilogue
from .generator import MIN_SLICE, UNROLL, Tile, by_rows
from .panels import Panels

# Each row keeps its address in a general register, of which x86 has 15.
_MAX_ROWS = 8
_MAX_VECTORS = 4
TILES_TO_WIDEN = 4  # down one panel; for fewer, each widens narrow weights as it loads them

TILE_BOUNDS: dict[str, Any] = {"rows": range(1, _MAX_ROWS + 1), "vectors": range(1, _MAX_VECTORS + 1)}


class Arithmetic(NamedTuple):
    """How products are made, and the types of the staged input, of the packed weights and of the sums."""

    isa: Isa
    dot: Dot
    patch_dtype: np.dtype
    weight_dtype: np.dtype
    sum_dtype: np.dtype

    @staticmethod
    @lru_cache(maxsize=64)
    def of(isa: Isa, dtype: np.dtype, weight_dtype: np.dtype, may_pair_floats: bool = False) -> "Arithmetic":
        """The quickest that rounds no operand."""
        is_quantized, sums = is_8bit(dtype) and is_8bit(weight_dtype), sum_dtype(dtype, weight_dtype)
        isa = for_integers(isa) if is_quantized else isa
        dot = best_dot(isa, dtype, weight_dtype, may_pair_floats=may_pair_floats)
        stays_narrow = is_quantized or (is_half(weight_dtype) and isa.has_f16c and sums == np.float32)
        return Arithmetic(
            isa, dot, dot.operand_dtype(dtype, sums), weight_dtype if stays_narrow else sums, sums
        )

    @staticmethod
    def of_pairs(isa: Isa, patch_dtype: Any, weight_dtype: Any, sums: Any) -> "Arithmetic":
        return Arithmetic(
            for_integers(isa), Pairs(isa.has_vnni), *map(np.dtype, (patch_dtype, weight_dtype, sums))
        )

    @property
    def lanes(self) -> int:
        return self.isa.vector_bytes // self.sum_dtype.itemsize

    @property
    def float_dot(self) -> Dot:
        return Dot(self.isa.has_fma)


@lru_cache(maxsize=64)
def rounded_arithmetic(isa: Isa) -> Arithmetic:
    """Of float32 operands that are rounded to int16 after they are staged and packed."""
    return Arithmetic.of_pairs(isa, np.float32, np.float32, np.float32)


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


def validate_tile(isa: Isa, rows: int, vectors: int) -> str | None:
    fits = rows * vectors + min(rows, vectors) < isa.registers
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


def shallow_tile(isa: Isa, dot: Dot, count: int, vectors: int, depth: int) -> tuple[int, int] | None:
    """With few products in a sum, a low, wide tile is 3 to 6% faster: it has fewer rows to find.

    That was measured with FMA and 16 registers.
    """
    suits = dot == Dot(True) and isa.registers == 16 and depth < MIN_SLICE and vectors % 4 == 0 < vectors
    return (_even_rows(count, 3), 4) if suits else None


@lru_cache(maxsize=1024)
def _best_for_many_rows(isa: Isa, costs: Costs, dot: Dot, vectors: int) -> tuple[int, int]:
    many = 840  # rows; a multiple of every tile's height

    def cycles(tile: tuple[int, int]) -> float:
        # Among equals: few loads for each product, then few passes over the weights, then equal panels.
        rows, width = tile
        preference = 0.2 * (rows + width) / (rows * width) + 0.25 / rows + 0.01 * (vectors % width > 0)
        return cost.product(costs, dot, tile, many, vectors, 256, 1) * (1 + preference)

    return min((tile for tile in register_tiles(isa, dot, many) if tile[1] <= vectors), key=cycles)


def panel_kernels(
    panels: Panels,
    rows: int,
    count: int,
    epilogue: Epilogue,
    input_dtype: np.dtype,
    dtype: np.dtype,
    generate: Generator = by_rows,
    **options: Any,
) -> dict[str, Any]:
    """A driver's `kernel`, `last_kernel` for a group's last panel, and `ahead_step`, for `count` pixels.

    `dtype` is that of the sums, and `options` are further fields of the `Tile`.
    """

    def kernel(columns: int) -> object:
        # There are many ragged widths, and one that serves only a wide layer's last panel is not worth much.
        is_small = columns % panels.isa.lanes(dtype) > 0 and panels.per_group > 2
        usual: dict[str, Any] = {
            "is_small": is_small,
            "prefetch_lines": -(-2 * panels.row_bytes // CACHE_LINE),
        }
        parts = (Tabled, panels.dot, epilogue, input_dtype, panels.stored_dtype, panels.width)
        return generate(panels.isa, dtype, Tile(rows, columns, *parts, **usual | options))

    return {
        "kernel": kernel(min(panels.width, panels.outputs)),
        "last_kernel": kernel(panels.outputs - (panels.per_group - 1) * panels.width),
        # The tiles down a panel share the prefetching of the next one.
        "ahead_step": -(-UNROLL * panels.row_bytes // max(2, count // rows)),
    }


def in_pairs(plain: Panels, how: Arithmetic) -> Panels:
    """Panels of int16 that are as wide as these."""
    return replace(plain, dot=how.dot, stored_dtype=np.dtype(np.int16))


def int16_kernels(
    plain: Panels, how: Arithmetic, rows: int, count: int, epilogue: Epilogue
) -> dict[str, Any]:
    """`panel_kernels` for these panels `in_pairs`."""
    pairs = in_pairs(plain, how)
    # Each weight is used once by so few rows, and hardware prefetches them best.
    options: dict[str, Any] = {"prefetch_lines": 0} if count <= 2 else {}
    return panel_kernels(pairs, rows, count, epilogue, pairs.stored_dtype, np.dtype(np.int32), **options)


def scaled(epilogue: Epilogue) -> Epilogue:
    """For sums of rounded operands."""
    return replace(epilogue, operations=("scale", "row_scale", *epilogue.operations))


def rounded_kernels(
    plain: Panels, how: Arithmetic, rows: int, count: int, epilogue: Epilogue
) -> dict[str, Any]:
    """`int16_kernels` that scale their sums first, and two small ones that redo rows in floats."""
    floats = panel_kernels(plain, 3, 3, epilogue, how.sum_dtype, how.sum_dtype, is_small=True)
    redoing = {"redo_kernel": floats["kernel"], "last_redo_kernel": floats["last_kernel"]}
    return int16_kernels(plain, how, rows, count, scaled(epilogue)) | redoing
