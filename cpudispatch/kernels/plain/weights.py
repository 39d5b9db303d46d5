"""A kernel's weights: gathered into the plain form, and then packed by its own function if it has one.

They are cut into *parts*: for each group, chunks of columns. A call of the kernel gets one part.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base.symbols import most, surely_equal
from ...compile.drivers import Record, call, ceil_div, fields, helper, task
from ...compile.numba_code import NumbaFunction, reraise
from ...compile.numba_parameters import Array
from ...machine.costs import ZEN
from ...machine.isa import Isa
from ...runtime.memory import aligned
from ...runtime.program import Step, fail_with, resolve
from ..copying import moves
from ..extents import table
from ..operands import Ref

# `tap`, `input` and `column` are the source's strides. A shape is a table, and `last_` is for the last chunk.
PARTS = fields(
    "gather pack taps inputs outputs columns chunks tap input column group itemsize is_in_place part_bytes "
    "plain_shape last_plain_shape packed_shape last_packed_shape"
)
Shape = tuple[int, ...]


@helper
def columns_of(parts: Record, chunk: int) -> int:
    return min(parts.columns, parts.outputs - chunk * parts.columns)


@helper
def make_part(parts: Record, frame: int, weights: int, part: int, target: int, spare: int) -> None:
    """Write a part at `target`. One that is packed needs `spare` room for its plain form."""
    group, chunk = divmod(part, parts.chunks)
    source, count = (
        weights + group * parts.group + chunk * parts.columns * parts.column,
        columns_of(parts, chunk),
    )
    if not parts.is_in_place:
        plain, row = spare if parts.pack else target, count * parts.itemsize
        if parts.taps == 1:
            strides = 0, parts.input, parts.column, 0, row, parts.itemsize
            call(parts.gather, source, plain, 1, parts.inputs, count, *strides)
        else:
            strides = parts.input, parts.tap, parts.column, row, parts.inputs * row, parts.itemsize
            call(parts.gather, source, plain, parts.inputs, parts.taps, count, *strides)
        source = plain
    if parts.pack:
        is_last = chunk == parts.chunks - 1
        plain_shape = parts.last_plain_shape if is_last else parts.plain_shape
        packed_shape = parts.last_packed_shape if is_last else parts.packed_shape
        fail_with(frame, call(parts.pack, source, plain_shape, target, packed_shape))


@task(fields("source target", parts=PARTS))
def _make_parts(args: Record, frame: int, item: int, scratch: int) -> None:
    target = resolve(frame, args.target) + item * args.parts.part_bytes
    make_part(args.parts, frame, resolve(frame, args.source), item, target, scratch)


@dataclass(frozen=True)
class Packing:
    """A kernel's own packing: the function, its constants, and what it writes for a chunk and the last."""

    function: NumbaFunction
    constants: tuple[int, ...]
    dtype: np.dtype
    shapes: tuple[Shape, Shape]


@dataclass(frozen=True)
class KernelWeights:
    """A `WeightFormat` that cannot give the weights back."""

    isa: Isa
    source_dtype: np.dtype
    dtype: np.dtype
    depth: Shape  # the plain form's axes before the columns: (k,) or (*kernel, c)
    groups: int
    outputs: int  # of a group
    columns: int  # of a chunk
    strides: tuple[int, int, int, int]  # in the source, of a tap, an input, a column and a group
    taps: int
    packing: Packing | None = None

    @property
    def chunks(self) -> int:
        return ceil_div(self.outputs, self.columns) if self.packing else 1

    @property
    def plain_shapes(self) -> tuple[Shape, Shape]:
        return (*self.depth, self.columns), (*self.depth, self.outputs - (self.chunks - 1) * self.columns)

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        """Of what the kernel gets, for a chunk and for the last one."""
        return self.packing.shapes if self.packing else self.plain_shapes

    @property
    def part_dtype(self) -> np.dtype:
        return self.packing.dtype if self.packing else self.dtype

    @property
    def part_bytes(self) -> int:
        return aligned(most(*map(math.prod, self.shapes)) * self.part_dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return self.groups * self.chunks * self.part_bytes

    @property
    def has_dense_rows(self) -> bool:
        """Whether the source is a matrix that differs from the plain form in its rows' pitch at most."""
        is_matrix = len(self.depth) == self.taps == 1 and self.source_dtype == self.dtype
        return is_matrix and surely_equal(self.strides[2], self.dtype.itemsize)

    @property
    def spare_bytes(self) -> int:
        is_gathered = self.packing and not self.has_dense_rows
        return math.prod(self.plain_shapes[0]) * self.dtype.itemsize if is_gathered else 0

    def record(self, *, packs: bool = True) -> dict[str, Any]:
        """`PARTS`. A driver that only reads the parts needs no code to make them."""
        args: dict[str, Any] = {"outputs": self.outputs, "columns": self.columns, "chunks": self.chunks}
        args["part_bytes"] = self.part_bytes
        args |= dict(zip(("packed_shape", "last_packed_shape"), map(table, self.shapes), strict=True))
        if not packs:
            return args
        args |= dict(zip(("tap", "input", "column", "group"), self.strides, strict=True))
        args |= {
            "taps": self.taps,
            "inputs": math.prod(self.depth) // self.taps,
            "itemsize": self.dtype.itemsize,
        }
        is_in_place = args["is_in_place"] = bool(self.packing) and self.has_dense_rows
        if not is_in_place:
            args["gather"] = moves.copier(self.isa, self.source_dtype, self.dtype)
        if packing := self.packing:
            plain = Array(0, self.dtype, len(self.depth) + 1, has_pitch=len(self.depth) == 1)
            packed = Array(2, packing.dtype, len(packing.shapes[0]), is_written=True)
            args["pack"] = packing.function(self.isa, (plain, packed, *packing.constants))
            for name, shape in zip(("plain_shape", "last_plain_shape"), self.plain_shapes, strict=True):
                args[name] = table(
                    [*shape, self.strides[1] if is_in_place else shape[-1] * self.dtype.itemsize]
                )
        return args

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        args = {"source": source, "target": target, "parts": self.record()}
        items, seconds = self.groups * self.chunks, ZEN.seconds(self.nbytes / ZEN.packed)
        return [
            Step(
                _make_parts, args, items, seconds, self.spare_bytes, raises=reraise if self.packing else None
            )
        ]

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        raise TypeError("a kernel's weights cannot be unpacked; see `Family.gives_weights_back`")
