"""Convolution weights in panels: for each group and each `width` outputs, `[tap][input][output]`."""

import math
from dataclasses import dataclass

import numpy as np

from ..base.dtypes import is_half
from ..codegen import moves
from ..machine.isa import Isa
from ..problem import ConvNode
from ..runtime.native import Record, call, ceil_div, fields, task
from ..runtime.program import Step, resolve
from . import cost
from .conv.staging import work_dtype
from .family import Ref, balanced

_STAGED_BYTES = 16 << 10  # of weights in one item, so that their second move stays in L1
_ZERO = np.zeros(1, np.float64)


@task(fields("source target transpose copy zero outputs inputs taps width slice given_size stored_size"))
def _pack(args: Record, frame: int, item: int, scratch: int) -> None:
    """Pack a slice of one panel's inputs: transpose it, then sort its rows by tap."""
    slices, panels = ceil_div(args.inputs, args.slice), ceil_div(args.outputs, args.width)
    panel, first = item // slices, item % slices * args.slice
    group, column = panel // panels, panel % panels * args.width
    inputs, columns = min(args.slice, args.inputs - first), min(args.width, args.outputs - column)
    given, stored = args.given_size, args.stored_size
    source_row, row = args.inputs * args.taps * given, args.width * stored
    source = (
        resolve(frame, args.source) + (group * args.outputs + column) * source_row + first * args.taps * given
    )
    target = resolve(frame, args.target) + (panel * args.taps * args.inputs + first) * row

    is_sorted = args.taps == 1 or args.inputs == 1
    transposed = target if is_sorted else scratch
    if columns < args.width:
        call(args.copy, args.zero, transposed, 1, 1, inputs * args.taps * args.width, 0, 0, 0, 0, 0, stored)
    call(
        args.transpose,
        source,
        transposed,
        1,
        columns,
        inputs * args.taps,
        0,
        source_row,
        given,
        0,
        stored,
        row,
    )
    if not is_sorted:
        taps = args.taps
        call(
            args.copy,
            scratch,
            target,
            taps,
            inputs,
            args.width,
            row,
            taps * row,
            stored,
            args.inputs * row,
            row,
            stored,
        )


@dataclass(frozen=True)
class Panels:
    """A `WeightFormat`. Each group's last panel is filled up with zeros."""

    isa: Isa
    shape: tuple[int, ...]
    groups: int
    width: int
    given_dtype: np.dtype
    work_dtype: np.dtype
    stored_dtype: np.dtype

    @staticmethod
    def of(
        node: ConvNode, isa: Isa, width: int, *, groups: int | None = None, keeps_half: bool = False
    ) -> "Panels":
        """With `keeps_half`, 16-bit weights stay that small, for a kernel that widens them as it loads."""
        work = work_dtype(node)
        stored = (
            node.weight_dtype if keeps_half and is_half(node.weight_dtype) and work.itemsize == 4 else work
        )
        return Panels(isa, node.weight_shape, groups or node.groups, width, node.weight_dtype, work, stored)

    @property
    def outputs(self) -> int:
        """Of one group."""
        return self.shape[0] // self.groups

    @property
    def per_group(self) -> int:
        return -(-self.outputs // self.width)

    @property
    def row_bytes(self) -> int:
        return self.width * self.stored_dtype.itemsize

    @property
    def panel_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.row_bytes

    @property
    def nbytes(self) -> int:
        return self.groups * self.per_group * self.panel_bytes

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        inputs, taps = self.shape[1], math.prod(self.shape[2:])
        part = balanced(inputs, _STAGED_BYTES // (taps * self.row_bytes))
        args = {
            "source": source,
            "target": target,
            "transpose": moves.copy(self.isa, self.work_dtype, self.given_dtype, self.stored_dtype),
            "copy": moves.copy(self.isa, self.work_dtype, self.stored_dtype, self.stored_dtype),
            "zero": _ZERO,
            "outputs": self.outputs,
            "inputs": inputs,
            "taps": taps,
            "width": self.width,
            "slice": part,
            "given_size": self.given_dtype.itemsize,
            "stored_size": self.stored_dtype.itemsize,
        }
        items = self.groups * self.per_group * -(-inputs // part)
        return [
            Step(_pack, args, items, cost.seconds(cost.packing(self.nbytes)), part * taps * self.row_bytes)
        ]

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        inputs, taps = self.shape[1], math.prod(self.shape[2:])
        panels = packed[: self.nbytes].view(self.stored_dtype)
        panels = panels.reshape(self.groups, self.per_group, taps, inputs, self.width).transpose(
            0, 1, 4, 3, 2
        )
        filled = panels.reshape(self.groups, self.per_group * self.width, inputs, taps)
        return filled[:, : self.outputs].reshape(self.shape).astype(self.given_dtype)
