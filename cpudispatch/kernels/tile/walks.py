"""A second *walk* of the depth, which is faster than the plain tile's where the input suits it.

`outlier_split` is one for 8-bit inputs, and `nonzeros` one for floats. A driver has `look` count what
the walk is slow at in a block of the input: pairs that are set aside, or elements that are not zero. If they
are few the block takes the walk, and otherwise the plain tile. The result has the same bits either way.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...base.symbols import example, surely_equal, upper
from ...compile.drivers import Record, atomic_add, call, fields, helper, pointer
from ...machine.isa import Isa
from ...runtime.program import resolve
from ..family import Target
from ..operands import Operands, is_given
from . import cost, nonzeros
from .dots import Dot, Pairs, has_pmaddubsw
from .generator import MIN_SLICE, Tile
from .outlier_split import UNIT, split_outliers
from .panels import Panels

# `look` is 0 if there is no second walk. `limit` is a share of the elements, in units of 1 / `_WHOLE`.
WALK = fields(
    "look limit kernel "
    # To split: the input's zero point, and the kernel for a last panel that is not whole.
    "zero tail_kernel "
    # To skip: the panels of one call and their size, and the shortest run. A word that is skipped adds its
    # `products` to the `tally`. `flags` tell which panels are finite; of changing weights, `check` does.
    "panels width row_bytes slice tally products flags check"
)
_WHOLE = 1024


@helper
def are_few(walk: Record, found: int, elements: int) -> bool:
    return found * _WHOLE <= elements * walk.limit


# Splitting

_MIN_DEPTH = 64
_MIN_COLUMNS = 64  # that share the cost of splitting
_ELEMENTS_PER_PAIR_ASIDE = 24  # with fewer, int16 is faster
_ZERO = np.zeros(1, np.uint8)


def may_split(isa: Isa, dot: Dot, weight_dtype: np.dtype, depth: int, columns: int) -> bool:
    """Whether it can pay, for runs of this depth that meet so many columns of widened panels."""
    suits = isa.has_fma and has_pmaddubsw(isa) and dot == Pairs(False) and weight_dtype == np.int8
    return suits and surely_equal(depth % UNIT, 0) and depth >= _MIN_DEPTH and columns >= _MIN_COLUMNS


def splitting(isa: Isa, dtype: np.dtype, stored: np.dtype, operands: Operands) -> dict[str, Any]:
    """The `WALK` record, less its kernels, for an input of this type, which may have been widened."""
    zero = operands.quantization.input_zero_point
    return {
        "look": split_outliers(isa, np.int32, dtype, stored),
        "limit": _WHOLE // _ELEMENTS_PER_PAIR_ASIDE,
        "zero": zero if is_given(zero) else _ZERO,
    }


# Skipping zeros

_MAX_PANELS = 8  # each keeps its address in a general register
_MAX_VECTORS = 16
_SLICES = (64, MIN_SLICE)  # a word has 64 bits
_PASSING_BYTES = 16 << 10  # of L1, for inputs and sums beside a slice's weights; with half, 10% slower
# Limits on the share of inputs that are not zero.
_MIN_LIMIT = 0.15  # a walk with a lower one is not worth compiling
_MAX_LIMIT, _MAX_LIMIT_OF_FEW_ROWS = 0.75, 0.45
_FEW_ROWS = 12
# Few rows wait for weights from beyond L2, and gain only if they read this share of them or less. Single
# lines come from memory far more slowly than streams do, prefetched or not.
_MAX_SHARE_READ = 0.22


def may_skip(panels: Panels, input_dtype: np.dtype, zeros: float | None) -> bool:
    """Whether these weights could be walked by `nonzeros`. It does not depend on the number of rows."""
    is_float = input_dtype in (np.float32, np.float64) and panels.stored_dtype == input_dtype
    return is_float and zeros != 0 and upper(panels.words) >= MIN_SLICE


class InputBlock(NamedTuple):
    """What a driver multiplies after one look, and the plain tile that it would do that with."""

    rows: int
    panels: int  # whole ones
    depth: int  # of a run
    tile: tuple[int, int]  # rows and vectors
    unit: int = 1  # panels that stay together


@dataclass(frozen=True)
class Skipping:
    """A shape of the tile in `nonzeros`, and its cycles as a share of the plain tile's."""

    panels: int
    slice: int
    fixed: float
    slope: float  # what comes on top if no input is zero
    covered: float  # the share of the block's panels that it takes
    limit: float  # the share of inputs that are not zero, up to which it is the faster

    @staticmethod
    def best(panels: Panels, block: InputBlock, target: Target) -> "Skipping | None":
        """None where it is not expected to win."""
        isa, costs = panels.isa, target.costs
        lanes, width = (
            panels.width * isa.vector_bytes // panels.row_bytes,
            panels.row_bytes // isa.vector_bytes,
        )
        plain = cost.tile_step(costs, panels.dot, *block.tile) / (block.tile[0] * block.tile[1])
        # Beside the sums go the input and a few constants. Without FMA, so do copies of the weights.
        found, most = [], min(isa.registers - (4 if isa.has_fma else 6), _MAX_VECTORS)
        highest, room = _highest_limit(panels, block.rows, target), target.l1_bytes - _PASSING_BYTES
        for count in range(block.unit, min(block.panels, _MAX_PANELS, most // width) + 1, block.unit):
            vectors, deepest = count * width, min(block.depth, room // (count * panels.row_bytes))
            if words := next((words for words in _SLICES if words <= deepest), 0):
                ends = (costs.slice + vectors + words / lanes) * -(-block.depth // words) / block.depth
                # The rows share the weights' way into L1, and the check of those that change.
                fetching = vectors / costs.loads / max(block.rows, _FEW_ROWS)
                fetching += 0 if panels.is_checked or panels.dot.group > 1 else vectors / block.rows
                fixed = (ends + fetching) / (plain * vectors)
                slope = cost.nonzero(costs, panels.dot, vectors) / (plain * vectors)
                if (limit := (1 - fixed) / slope) >= _MIN_LIMIT:
                    covered = block.panels // count * count / block.panels
                    found.append(Skipping(count, words, fixed, slope, covered, min(limit, highest)))
        return min(found, key=lambda each: each.cost(1 - 0.9 * min(highest, 0.3)), default=None)

    def cost(self, zeros: float) -> float:
        """Of a block with this share of zeros, as a share of the plain tile's."""
        saved = 1 - self.fixed - self.slope * (1 - zeros) if 1 - zeros <= self.limit else 0
        return 1 - self.covered * saved

    def spare_bytes(self, panels: Panels, rows: int) -> int:
        return nonzeros.spare_bytes(rows, self.panels * panels.row_bytes)

    def record(self, panels: Panels, plain: Tile, rows: int, operands: Operands) -> dict[str, Any]:
        """The `WALK` record, for blocks of about so many rows."""
        isa, dtype, prefetches = panels.isa, panels.stored_dtype, rows > _FEW_ROWS and plain.streams == 1
        group, sums = panels.dot.group, dtype if panels.dot.group == 1 else np.int32
        tile = replace(plain, rows=1, columns=self.panels * panels.width, prefetch_lines=int(prefetches))
        walk = {
            # Pairs are looked for in the floats that they are rounded from.
            "look": nonzeros.count_nonzeros(isa, dtype if group == 1 else np.int64, group),
            "limit": int(self.limit * _WHOLE),
            "kernel": nonzeros.by_nonzeros(isa, sums, tile, self.slice),
            "panels": self.panels,
            "width": panels.width,
            "row_bytes": panels.row_bytes,
            "slice": self.slice,
            "tally": operands.tally,
            "products": tile.columns * group,
        }
        if group > 1:
            return walk
        if panels.is_checked:
            return walk | {"flags": panels.flags(operands.weights)}
        return walk | {"check": nonzeros.are_finite(isa, dtype)}


def _highest_limit(panels: Panels, rows: int, target: Target) -> float:
    if rows > _FEW_ROWS:
        return _MAX_LIMIT
    is_in_l2 = example(panels.nbytes) <= target.l2_bytes
    return _MAX_LIMIT_OF_FEW_ROWS if is_in_l2 else 1 - (1 - _MAX_SHARE_READ) ** (1 / rows)


@helper
def are_finite(walk: Record, frame: int, first: int, weights: int, step: int, size: int) -> bool:
    """Of the panels of one call, from number `first` on. It reads `size` bytes of each, `step` apart."""
    for i in range(walk.panels):
        if walk.check:
            if not call(walk.check, weights + i * step, size):
                return False
        elif walk.flags and not pointer(resolve(frame, walk.flags), np.int64)[first + i]:
            return False
    return True


@helper
def count_skipped(walk: Record, frame: int, spare: int) -> None:
    """After a call of the kernel, for a profile."""
    if walk.tally:
        atomic_add(resolve(frame, walk.tally), pointer(spare, np.int64)[0] * walk.products)
