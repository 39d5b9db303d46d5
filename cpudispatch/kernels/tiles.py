"""Register tiles of the batch-reduce GEMM: which shapes an instruction set has room for, and the best."""

from functools import lru_cache

from ..machine.isa import Isa
from . import cost

# Each row keeps its address in a general register, of which x86 has 15.
_MAX_ROWS = 8
_MAX_VECTORS = 4

TILE_BOUNDS = {"rows": range(1, _MAX_ROWS + 1), "vectors": range(1, _MAX_VECTORS + 1)}


def _most_rows(isa: Isa, vectors: int) -> int:
    """Beside the sums go one row of weights, the broadcast input and, without FMA, a product."""
    if (
        isa.multiplies_by_lane
    ):  # inputs are lanes of registers, and LLVM loads them and the next weights ahead
        return min((isa.registers - 2 * vectors) // (vectors + 1), _MAX_ROWS)
    if not isa.has_fma and isa.vector_bytes == 16:
        # SSE overwrites an operand, so each product needs a copy. 6x2 spills, and ran 8% slower than 4x2.
        return min((isa.registers - vectors - 5) // vectors, _MAX_ROWS)
    return min((isa.registers - vectors - (1 if isa.has_fma else 2)) // vectors, _MAX_ROWS)


def tile_misfit(isa: Isa, rows: int, vectors: int) -> str | None:
    return (
        None
        if rows <= _most_rows(isa, vectors)
        else f"a {rows}x{vectors} tile needs more registers than {isa} has"
    )


def register_tiles(isa: Isa, count: int) -> list[tuple[int, int]]:
    """The tallest tile of each width, as (rows, vectors), for a product with `count` rows."""
    most = {vectors: _most_rows(isa, vectors) for vectors in TILE_BOUNDS["vectors"]}
    return [(_even_rows(count, rows), vectors) for vectors, rows in most.items() if rows >= 4]


def _even_rows(count: int, most: int) -> int:
    """A kernel runs tiles of its own height or one less. Only a few rows need a lower one."""
    return most if count >= (most - 1) * -(-count // most) else -(-count // -(-count // most))


def best_tile(isa: Isa, count: int, columns: int, lanes: int) -> tuple[int, int]:
    """The width depends on the columns alone, so that all image sizes share their packed weights."""
    rows, vectors = _best_for_many_rows(isa, columns, lanes)
    return _even_rows(count, rows), vectors


@lru_cache(maxsize=1024)
def _best_for_many_rows(isa: Isa, columns: int, lanes: int) -> tuple[int, int]:
    many = 840  # rows; a multiple of every tile's height

    def cycles(tile: tuple[int, int]) -> float:
        # Among equals: few loads for each product, then few passes over the weights, then equal panels.
        rows, vectors = tile
        is_uneven = -(-columns // lanes) % vectors > 0
        preference = 0.2 * (rows + vectors) / (rows * vectors) + 0.25 / rows + 0.01 * is_uneven
        return cost.product(isa, rows, vectors, many, max(1, columns), lanes, 256, 1) * (1 + preference)

    return min(register_tiles(isa, many), key=cycles)
