"""Float32 weights rounded to int16: in each panel `[tap][slice]`, and a slice is its words and their scales.

The float panels come first. They give the exact weights back, and serve operands that cannot be rounded, so
they are seldom read. A rounded panel ends with a word that tells whether it has such a column.
"""

from dataclasses import dataclass

import numpy as np

from ...compile.drivers import Record, call, ceil_div, fields, pointer, task
from ...machine.costs import ZEN
from ...machine.isa import CACHE_LINE
from ...runtime.memory import aligned
from ...runtime.program import Step, resolve
from ..extents import balanced
from ..operands import Ref
from .panels import Panels
from .rounding import MAX_DEPTH, round_columns

_SLICE_UNIT = 32  # inputs: whole vectors on any instruction set


@dataclass(frozen=True)
class Slices:
    """Near-equal parts of one tap's inputs."""

    size: int
    count: int

    @staticmethod
    def of(inputs: int, most: int = MAX_DEPTH, unit: int = _SLICE_UNIT) -> "Slices":
        size = balanced(inputs, most, unit)
        return Slices(size, max(1, ceil_div(inputs, size)))


@task(fields("kernel weights offset taps inputs slice row_bytes panel_bytes"))
def _round(args: Record, frame: int, item: int, scratch: int) -> None:
    """One panel."""
    source = resolve(frame, args.weights) + item * args.taps * args.inputs * args.row_bytes
    target, is_bad = resolve(frame, args.weights) + args.offset + item * args.panel_bytes, 0
    for _ in range(args.taps):
        for first in range(0, args.inputs, args.slice):
            depth = min(args.slice, args.inputs - first)
            is_bad |= call(args.kernel, source, target, depth, args.row_bytes, args.row_bytes)
            source += depth * args.row_bytes
            target += (ceil_div(depth, 2) + 1) * args.row_bytes
    pointer(target, np.int64)[0] = is_bad


@dataclass(frozen=True)
class RoundedPanels:
    """A `WeightFormat`."""

    plain: Panels

    @property
    def offset(self) -> int:
        return aligned(self.plain.nbytes)

    @property
    def panel_bytes(self) -> int:
        rows = ceil_div(self.plain.inputs, 2) + Slices.of(self.plain.inputs).count
        return self.plain.taps * rows * self.plain.row_bytes + CACHE_LINE

    @property
    def nbytes(self) -> int:
        return self.offset + self.plain.per_group * self.panel_bytes

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        plain = self.plain
        args = {
            "kernel": round_columns(plain.isa, plain.stored_dtype),
            "weights": target,
            "offset": self.offset,
            "taps": plain.taps,
            "inputs": plain.inputs,
            "slice": Slices.of(plain.inputs).size,
            "row_bytes": plain.row_bytes,
            "panel_bytes": self.panel_bytes,
        }
        seconds = ZEN.seconds(plain.nbytes / ZEN.packed)
        return [*plain.steps(source, target), Step(_round, args, plain.per_group, seconds)]

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        return self.plain.unpack(packed)
