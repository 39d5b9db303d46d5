"""The one format of packed weights: for each group and each `width` outputs, `[tap][word][output]`.

A word holds as many neighbouring inputs as the dot takes in a lane. A tap begins with a new word, unless
several make one *run*. Zeros fill up the last word and a group's last panel. 8-bit panels are followed by the
sum of each column, which an input's zero point is multiplied by. Float panels that are *checked* are followed
by an int64 for each, which tells whether it is finite, so that zeros may be skipped.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...base.dtypes import storage_type
from ...base.symbols import example, upper
from ...compile.drivers import Record, call, ceil_div, fields, helper, pointer, task
from ...machine.costs import ZEN
from ...machine.isa import Isa
from ...problem import ConvNode
from ...runtime.memory import aligned
from ...runtime.program import Step, resolve
from ..copying import moves
from ..extents import balanced
from ..operands import Ref, after
from . import nonzeros, packing
from .dots import Dot
from .generator import BAND

_STAGED_BYTES = 16 << 10  # of weights in one item, so that their second move stays in L1
_ITEM_BYTES = 256 << 10  # of weights that are moved once
_ZERO = np.zeros(1, np.float64)

# How a matrix becomes panels. `copy` takes `band` rows at a time across all panels, so that it reads along
# the source's rows, or with `is_transposed` its columns. `clear` copies elements of `clear_size` bytes.
PACKING = fields(
    "copy clear clear_size zero is_transposed band width group size from_row from_column to_panel to_row"
)


@helper
def _clear(how: Record, target: int, panels: int, words: int) -> None:
    count = words * how.to_row // how.clear_size
    call(how.clear, how.zero, target, 1, panels, count, 0, 0, 0, 0, how.to_panel, how.clear_size)


@helper
def _copy(how: Record, source: int, target: int, panels: int, rows: int, columns: int) -> None:
    box, of, to = (rows, columns), (how.from_row, how.from_column), (how.to_row, how.size)
    if how.is_transposed:
        box, of, to = (columns, rows), (how.from_column, how.from_row), (how.size, how.to_row)
    call(how.copy, source, target, panels, *box, how.width * how.from_column, *of, how.to_panel, *to)


@helper
def pack_panels(how: Record, source: int, target: int, depth: int, columns: int) -> None:
    panels, rest = divmod(columns, how.width)
    last_source, last_target = source + panels * how.width * how.from_column, target + panels * how.to_panel
    if depth % how.group:
        _clear(how, target + depth // how.group * how.to_row, panels, 1)
    if rest:  # stray subnormals in the unused lanes would slow the kernel down
        _clear(how, last_target, 1, ceil_div(depth, how.group))
    for row in range(0, depth, how.band):
        rows, of, to = min(how.band, depth - row), row * how.from_row, row // how.group * how.to_row
        _copy(how, source + of, target + to, panels, rows, how.width)
        if rest:
            _copy(how, last_source + of, last_target + to, 1, rows, rest)


@task(
    fields(
        "source target transpose outputs inputs taps run slice columns by_output by_input given_size",
        how=PACKING,
    )
)
def _pack(args: Record, frame: int, item: int, scratch: int) -> None:
    """A `slice` of the inputs for some `columns`. With taps, they are transposed in scratch first."""
    how = args.how
    part, first = divmod(item, ceil_div(args.inputs, args.slice))
    group, left = divmod(part, ceil_div(args.outputs, args.columns))
    first, left = first * args.slice, left * args.columns
    inputs, columns = min(args.slice, args.inputs - first), min(args.columns, args.outputs - left)
    panel = group * ceil_div(args.outputs, how.width) + left // how.width
    source = (
        resolve(frame, args.source) + (group * args.outputs + left) * args.by_output + first * args.by_input
    )
    target = resolve(frame, args.target) + panel * how.to_panel + first // how.group * how.to_row
    row = how.width * how.size
    if args.transpose:
        of, to = (0, args.by_output, args.given_size), (0, how.size, row)
        call(args.transpose, source, scratch, 1, columns, inputs * args.taps, *of, *to)
        source = scratch
    words = ceil_div(args.run * args.inputs, how.group)
    if args.run == 1:
        for tap in range(args.taps):
            pack_panels(how, source + tap * row, target + tap * words * how.to_row, inputs, columns)
        return
    _clear(how, target, 1, args.taps // args.run * words)
    for tap in range(args.taps):
        for i in range(inputs):
            word, place = divmod(tap % args.run * inputs + i, how.group)
            end = target + (tap // args.run * words + word) * how.to_row + place * how.size
            _copy(how, source + tap * row + i * how.from_row, end, 1, 1, columns)


@task(fields("kernel panels sums outputs width words row_bytes start"))
def _sum_columns(args: Record, frame: int, item: int, scratch: int) -> None:
    group, panel = divmod(item, ceil_div(args.outputs, args.width))
    source = resolve(frame, args.panels) + item * args.words * args.row_bytes
    sums = resolve(frame, args.sums) + 4 * (group * args.outputs + panel * args.width)
    columns = min(args.width, args.outputs - panel * args.width)
    call(args.kernel, source, sums, columns, args.words, args.row_bytes, args.start)


@task(fields("kernel panels flags panel_bytes"))
def _check(args: Record, frame: int, item: int, scratch: int) -> None:
    panel = resolve(frame, args.panels) + item * args.panel_bytes
    pointer(resolve(frame, args.flags), np.int64)[item] = call(args.kernel, panel, args.panel_bytes)


@dataclass(frozen=True)
class Panels:
    """A `WeightFormat`."""

    isa: Isa
    dot: Dot
    width: int
    stored_dtype: np.dtype
    # The weights as they are given. Their taps are adjacent.
    given_dtype: np.dtype
    shape: tuple[int, ...]
    outputs: int  # of one group
    inputs: int
    strides: tuple[int, int]  # in bytes, from one output to the next, and from one input to the next
    groups: int = 1
    taps: int = 1
    run: int = 1  # taps
    is_checked: bool = False

    @staticmethod
    def of(
        node: ConvNode,
        isa: Isa,
        dot: Dot,
        width: int,
        stored: np.dtype,
        *,
        groups: int | None = None,
        run: int = 1,
    ) -> "Panels":
        """A convolution's weights, whose taps are to be read `run` at a time."""
        shape, size, groups = node.weight_shape, node.weight_dtype.itemsize, groups or node.groups
        inputs, taps = shape[1], math.prod(shape[2:])
        if inputs == 1 == dot.group:  # then taps lie as inputs do, and need no sorting
            inputs, taps = taps, 1
        strides = inputs * taps * size, taps * size
        run = run if inputs % dot.group else 1
        return Panels(
            isa,
            dot,
            width,
            stored,
            node.weight_dtype,
            shape,
            shape[0] // groups,
            inputs,
            strides,
            groups,
            taps,
            run,
        )

    @property
    def per_group(self) -> int:
        return ceil_div(self.outputs, self.width)

    @property
    def row_bytes(self) -> int:
        """Of one word for each output."""
        return self.width * self.dot.group * self.stored_dtype.itemsize

    @property
    def words(self) -> int:
        return self.taps // self.run * ceil_div(self.run * self.inputs, self.dot.group)

    @property
    def panel_bytes(self) -> int:
        return self.words * self.row_bytes

    @property
    def weight_shift(self) -> int:
        return self.dot.weight_shift(self.given_dtype)

    @property
    def _has_sums(self) -> bool:
        return self.dot.group > 1 and self.stored_dtype.kind in "iu"

    @cached_property
    def _trailer_offset(self) -> int:
        return aligned(self.groups * self.per_group * self.panel_bytes)

    @property
    def nbytes(self) -> int:
        trailer = 4 * self.outputs if self._has_sums else 8 * self.per_group if self.is_checked else 0
        return self._trailer_offset + self.groups * trailer

    def column_sums(self, packed: Ref) -> Ref:
        return after(packed, self._trailer_offset)

    flags = column_sums

    def packing(self, panel_bytes: int) -> dict[str, Any]:
        """The `PACKING` record, for panels that lie this far apart."""
        stored, clear = self.stored_dtype, storage_type(max(4, self.stored_dtype.itemsize))
        given, (from_column, from_row) = self.given_dtype, self.strides
        if self.taps > 1:
            given, from_column, from_row = stored, stored.itemsize, self.taps * self.width * stored.itemsize
        has_dense_rows = from_column == given.itemsize
        copy = (
            moves.copier(self.isa, given, stored)
            if self.dot.group == 1
            else packing.interleave(self.isa, np.int32, stored, self.dot.group, self.weight_shift != 0)
        )
        return {
            "copy": copy,
            "clear": moves.copier(self.isa, clear, clear),
            "clear_size": clear.itemsize,
            "zero": _ZERO,
            "is_transposed": self.dot.group == 1 and not has_dense_rows,
            "band": BAND if has_dense_rows and self.taps == 1 else 1 << 30,
            "width": self.width,
            "group": self.dot.group,
            "size": stored.itemsize,
            "from_row": from_row,
            "from_column": from_column,
            "to_panel": panel_bytes,
            "to_row": self.row_bytes,
        }

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        row, inputs, columns = self.width * self.stored_dtype.itemsize, upper(self.inputs), self.width
        if self.taps > 1:
            part = (
                balanced(inputs, _STAGED_BYTES // (self.taps * row), self.dot.group)
                if self.run == 1
                else inputs
            )
        elif self.strides[0] == self.given_dtype.itemsize:  # long parts of the source's rows
            columns *= max(1, 256 // self.width)
            part = balanced(inputs, _ITEM_BYTES // (columns * self.stored_dtype.itemsize), BAND)
        else:
            part = balanced(inputs, _STAGED_BYTES // row, BAND)
            columns *= max(1, _STAGED_BYTES // (part * row))
        args = {
            "source": source,
            "target": target,
            "transpose": moves.copier(self.isa, self.given_dtype, self.stored_dtype) if self.taps > 1 else 0,
            "outputs": self.outputs,
            "inputs": self.inputs,
            "taps": self.taps,
            "run": self.run,
            "slice": part,
            "columns": columns,
            "by_output": self.strides[0],
            "by_input": self.strides[1],
            "given_size": self.given_dtype.itemsize,
            "how": self.packing(self.panel_bytes),
        }
        items = self.groups * ceil_div(self.outputs, columns) * ceil_div(self.inputs, max(1, part))
        seconds = ZEN.seconds(example(self.nbytes) / ZEN.packed)
        steps = [Step(_pack, args, items, seconds, part * self.taps * row if self.taps > 1 else 0)]
        if self.is_checked:
            args = {
                "kernel": nonzeros.are_finite(self.isa, self.stored_dtype),
                "panel_bytes": self.panel_bytes,
            }
            args |= {"panels": target, "flags": self.flags(target)}
            return [*steps, Step(_check, args, self.groups * self.per_group, seconds / 4)]
        if not self._has_sums:
            return steps
        # The sums are of the weights as they were given.
        stored = (
            self.stored_dtype if not self.weight_shift else np.dtype("u1" if self.weight_shift > 0 else "i1")
        )
        args = {
            "kernel": packing.sum_columns(self.isa, np.int32, stored, self.dot.group),
            "panels": target,
            "sums": self.column_sums(target),
            "outputs": self.outputs,
            "width": self.width,
            "words": self.words,
            "row_bytes": self.row_bytes,
            "start": -self.weight_shift * self.inputs * self.taps,
        }
        return [*steps, Step(_sum_columns, args, self.groups * self.per_group, seconds / 4)]

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        runs, group = self.taps // self.run, self.dot.group
        values = packed[: self.groups * self.per_group * self.panel_bytes] ^ np.uint8(abs(self.weight_shift))
        values = values.view(self.stored_dtype).reshape(
            self.groups, self.per_group, runs, self.words // runs, self.width, group
        )
        values = values.transpose(0, 1, 4, 2, 3, 5).reshape(
            self.groups, self.per_group * self.width, runs, self.words // runs * group
        )
        values = values[:, : self.outputs, :, : self.run * self.inputs].reshape(
            self.groups * self.outputs, self.taps, self.inputs
        )
        weights = np.empty(self.shape, self.given_dtype)
        strides = self.strides[0], weights.itemsize, self.strides[1]
        if weights.size:
            np.ndarray(values.shape, weights.dtype, weights.reshape(-1).view(np.uint8), 0, strides)[...] = (
                values
            )
        return weights
