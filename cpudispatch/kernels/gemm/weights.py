"""The right side of a product as panels: for each few columns, all of their rows, one after the other."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base.dtypes import storage_type
from ...codegen import gemm_passes, moves
from ...codegen.gemm import BAND
from ...machine.isa import Isa
from ...runtime.memory import aligned
from ...runtime.program import Step
from ..family import Ref
from .driver import pack_all
from .product import Matrices, Product

_ZEROS = np.zeros(1, np.int64)
_BYTES_PER_SECOND = 5e9


def weight_shift(product: Product, group: int) -> int:
    """What packing adds to each weight. VNNI multiplies unsigned by signed, so equal kinds cannot stay."""
    if group != 4 or product.a.dtype != product.b.dtype:
        return 0
    return 128 if product.b.dtype.kind == "i" else -128


def packing(
    isa: Isa, b: Matrices, stored: np.dtype, width: int, group: int, flips: bool, panel_bytes: int
) -> dict[str, Any]:
    """A `gemm_driver.PACKING` record for panels of `width` columns and the type `stored`."""
    if group > 1:
        copy = gemm_passes.interleave(isa, np.int32, group, flips)
    elif stored == b.dtype:
        bits = storage_type(stored.itemsize)
        copy = moves.copy(isa, bits, bits, bits)
    else:
        copy = moves.copy(isa, stored, b.dtype, stored)
    return {
        "copy": copy,
        "zeros": _ZEROS if group == 1 else 0,
        "width": width,
        "group": group,
        "band": BAND if b.has_dense_rows else 1 << 30,
        "from_row": b.row,
        "from_column": b.column,
        "to_panel": panel_bytes,
        "to_row": width * group * stored.itemsize,
        "to_column": stored.itemsize,
    }


@dataclass(frozen=True)
class Panels:
    """Constant weights, which keep their own type however narrow it is.

    With `positions` above 1 the depth is reordered, from channel by channel to position by position.
    """

    isa: Isa
    source: Matrices
    k: int
    n: int
    width: int
    group: int
    flips: bool
    is_transposed: bool  # whether the node's weights are n by k
    positions: int = 1

    @property
    def panel_bytes(self) -> int:
        return aligned(-(-self.k // self.group) * self.group * self.width * self.source.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return -(-self.n // self.width) * self.panel_bytes

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        if not self.nbytes:
            return []
        how = packing(
            self.isa, self.source, self.source.dtype, self.width, self.group, self.flips, self.panel_bytes
        )
        how["from_row"] *= self.positions
        columns = self.width * max(1, 256 // self.width)
        args = {
            "source": source,
            "target": target,
            "n": self.n,
            "channels": self.k // self.positions,
            "positions": self.positions,
            "columns_per_item": columns,
            "packing": how,
        }
        return [Step(pack_all, args, -(-self.n // columns), self.nbytes / _BYTES_PER_SECOND)]

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        dtype, count, words = self.source.dtype, -(-self.n // self.width), -(-self.k // self.group)
        panels = packed[: count * self.panel_bytes].reshape(count, self.panel_bytes)
        panels = panels[:, : words * self.width * self.group * dtype.itemsize]
        panels = (
            (panels ^ np.uint8(128 * self.flips)).view(dtype).reshape(count, words, self.width, self.group)
        )
        rows = panels.transpose(1, 3, 0, 2).reshape(words * self.group, count * self.width)[
            : self.k, : self.n
        ]
        rows = rows.reshape(self.positions, self.k // self.positions, self.n).swapaxes(0, 1)
        rows = rows.reshape(self.k, self.n)
        return np.ascontiguousarray(rows.T if self.is_transposed else rows)
