"""The *epilogue*: what is done to sums of products on their way to memory. Every kernel ends with it.

It is a list of operations, in this order. With za and zb for the zero points of 8-bit operands, the first
three follow from Σ (a - za)(b - zb) = Σ a·b - za · Σ b - zb · (Σ a - depth · za), which holds in wrapping
integers too.

    input_zero     x -= za * column_sums[column]
    weight_zero    x -= zb[column] * (row_sums[row] - depth * za)
    weight_shift   x -= shift * row_sums[row], for what packing has added to each weight
    sum_bias       x += sum_bias[column], an int32
                   (the sums now become `work_dtype`)
    scale          x *= scale[column] * input_scale
    row_scale      x *= row_scales[row]
    round          x = the nearest whole number between the two `bounds`
    bias           x += bias[column]
    residual       x += the element of a matrix that lies like the output
    "clip", "gelu" or another activation, with its two `constants`
                   (the sums are stored as `output_dtype`)

The last three are left out at run time where their operand's address is 0, so that few kernels serve many
layers. So is `input_scale`. An 8-bit output and its residual convert as `problem.sums.requantized` says.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ...base.dtypes import is_8bit, is_bfloat16
from ...compile import functions
from ...compile.compiler import Generator
from ...compile.value import INT32, Value
from ...compile.vector import Builder, Count, Words, typed
from .narrowing import ROUNDER, packed_together, to_bytes

# A kernel's record of operands. The residual of the output at `target` is at `residual`. The kernel counts
# its rows and columns from `row` and `column` on.
OPERANDS = (
    "bias constants scale input_scale input_zero weight_zero column_sums row_sums depth "
    "row_scales sum_bias bounds requantization residual target row column"
)
# What each operation reads of it. An activation reads `constants`.
READS = {
    "input_zero": ("input_zero", "column_sums"),
    "weight_zero": ("weight_zero", "row_sums", "depth"),
    "weight_shift": ("row_sums",),
    "sum_bias": ("sum_bias",),
    "scale": ("scale", "input_scale"),
    "round": ("bounds",),
    "row_scale": ("row_scales",),
    "bias": ("bias",),
    "residual": ("residual",),
}
USUAL = ("bias", "residual", "clip")
# Each is a long chain of dependent steps, which needs more registers than a tile has to spare.
LONG_ACTIVATIONS = ("gelu", "sigmoid", "silu", "tanh")
_CENTRING = ("input_zero", "weight_zero", "weight_shift", "sum_bias")
_INT32 = np.dtype(np.int32)
_CHAINS = 4  # vectors that `finish` takes side by side, to hide such a chain's latency

Sums = list[list[Value]]  # for each row, its vectors


@dataclass(frozen=True)
class Epilogue:
    operations: tuple[str, ...]
    work_dtype: np.dtype
    output_dtype: np.dtype
    input_dtype: np.dtype | None = None  # of the input's zero point, if it has one
    weight_shift: int = 0
    input_shift: int = 0  # what was added to each input before it was multiplied


class Region(NamedTuple):
    """Where some sums belong. Their vectors run along the output's columns, unless `channels` is given."""

    places: Sequence[Value]  # of each row's first vector in the output
    counts: Sequence[Count]  # for each vector of a row
    column: Value | int = 0  # of the first vector
    rows: Sequence[Value] = ()  # their numbers
    channels: Sequence[int] | None = None  # for each row the one column that all of it belongs to


class Finisher:
    """Emits an epilogue. `operands` is the address of the record.

    With an `order`, lane i of a vector of sums belongs to its column `order[i]`.
    """

    def __init__(self, k: Builder, epilogue: Epilogue, operands: Value, order: Sequence[int] = ()) -> None:
        self._k, self._epilogue, self._order = k, epilogue, order
        self._lanes = np.argsort(order).tolist() if order else range(k.lanes)  # of each column
        self.operands = Words(k, operands, OPERANDS)
        self._work = typed(k, epilogue.work_dtype)
        self._remaining = epilogue.operations

    def start(self, region: Region) -> Sums:
        """The sums before the first product. Operations that only add to each column cost less here."""
        early = ["input_zero", *["bias"] * (self._work.dtype == self._k.dtype)]
        early += ["sum_bias"] * (self._k.dtype.kind == "i")  # sums in floats would no longer be exact
        leading = list(takewhile(early.__contains__, self._epilogue.operations))
        self._remaining = self._epilogue.operations[len(leading) :]
        # What all rows, or all vectors of a row, have in common is worked out once.
        is_planar = region.channels is not None
        one = (
            region._replace(counts=region.counts[:1])
            if is_planar
            else region._replace(places=region.places[:1])
        )
        sums = [[self._k.splat(0) for _ in one.counts] for _ in one.places]
        for name in leading:
            self._apply(name, sums, one)
        return (
            [row * len(region.counts) for row in sums]
            if is_planar
            else [list(sums[0]) for _ in region.places]
        )

    def store(self, sums: Sums, region: Region) -> None:
        """Do all that `start` has not done. Everything is read before anything is written."""
        k, dtype = self._work, self._epilogue.output_dtype
        centring = [name for name in self._remaining if name in _CENTRING]
        for name in centring:
            self._apply(name, sums, region)
        sums = [[k.convert(x, self._k.dtype) for x in row] for row in sums]
        for name in self._remaining[len(centring) :]:
            if not (name == "clip" and is_8bit(dtype)):
                self._apply(name, sums, region)
        if is_8bit(dtype):
            return self._store_bytes(sums, region)
        if self._order:
            sums = [[k.shuffle(x, x, self._lanes) for x in row] for row in sums]
        for row, addresses in zip(sums, self.addresses(region), strict=True):
            parts = list(zip(row, addresses, region.counts, strict=True))
            # Two vectors of sums narrow to one whole vector, which takes half the shuffles.
            while is_bfloat16(dtype) and len(parts) > 1 and parts[1][2] == k.lanes:
                (low, at, _), (high, _, _), *parts = parts
                k.store(k.join([low, high], k.lanes), at, dtype=dtype)
            for x, at, count in parts:
                k.store(x, at, count, dtype)

    def _store_bytes(self, sums: Sums, region: Region) -> None:
        k = self._work
        factor, zero = self._requantization()[:2]
        with k.when(k.any(factor.differs(1)), carry=sums):  # a model mostly has it in the scale
            sums[:] = [[x * factor for x in row] for row in sums]
        if "clip" in self._remaining:
            with k.when(self.operands.index("constants").differs(0), carry=sums):
                constants = self.operands.pointer("constants")
                low, high = (k.broadcast(constants + at) * factor for at in (0, k.itemsize))
                sums[:] = [[k.at_most(k.select(x > low, x, low), high) for x in row] for row in sums]
        parts = [
            (x, at, count)
            for row, addresses in zip(sums, self.addresses(region), strict=True)
            for x, at, count in zip(row, addresses, region.counts, strict=True)
        ]
        done, dtype = 0, self._epilogue.output_dtype
        while left := len(parts) - done:
            together = next(n for n in (4, 2, 1) if n <= min(left, packed_together(k)))
            picks = [vector * k.lanes + lane for vector in range(together) for lane in self._lanes]
            joined, first = (
                to_bytes(k, [x for x, _, _ in parts[done : done + together]], zero, dtype, picks),
                0,
            )
            while first < together:  # whole vectors that lie side by side are stored at once
                (_, at, count), beside = (
                    parts[done + first],
                    region.counts[(done + first) % len(region.counts) :],
                )
                fit = (
                    n for n in (4, 2) if n <= min(together - first, len(beside)) and beside[n - 1] == k.lanes
                )
                n = next(fit, 1)
                piece = k.shuffle(joined, joined, range(first * k.lanes, (first + n) * k.lanes))
                typed(k.widened(n), dtype).store(piece, at, count if n == 1 else None)
                first += n
            done += together

    def _in_order(self, x: Value) -> Value:
        """A vector from memory, in the order of the sums."""
        return self._k.shuffle(x, x, self._order) if self._order else x

    def _requantization(self) -> list[Value]:
        return [self._work.broadcast(self.operands.pointer("requantization") + 4 * i) for i in range(4)]

    def addresses(self, region: Region) -> Sums:
        """Of each vector in the output."""
        step = self._k.lanes * self._epilogue.output_dtype.itemsize
        return [[place + j * step for j in range(len(region.counts))] for place in region.places]

    def only_accumulates(self) -> Value:
        """Whether this call of a kernel with the usual operations just adds its products to the output."""
        word = self.operands.index
        return word("residual").equals(word("target")) & (word("bias") | word("constants")).equals(0)

    def _apply(self, name: str, sums: Sums, region: Region) -> None:
        k, work, words = self._k, self._work, self.operands
        match name:
            case "input_zero":
                zero = self._input_zero() + self._epilogue.input_shift
                _add(sums, self._by_column(k, "column_sums", region, -zero))
            case "weight_zero":
                offset = self._input_zero() * k.spread(words.index("depth").cast("trunc", INT32))
                zeros = self._by_column(k, "weight_zero", region)
                totals = [offset - total for total in self._by_row(k, "row_sums", region)]
                _add(sums, [[zero * total for zero in row] for row, total in zip(zeros, totals, strict=True)])
            case "weight_shift":
                shift = self._epilogue.weight_shift
                _add(
                    sums,
                    [[total * -shift] * len(region.counts) for total in self._by_row(k, "row_sums", region)],
                )
            case "sum_bias":
                terms = self._by_column(typed(k, _INT32), "sum_bias", region)
                _add(sums, [[k.convert(term, _INT32) for term in row] for row in terms])
            case "round":
                low, high = (work.broadcast(words.pointer("bounds") + at) for at in (0, work.itemsize))
                for row in sums:
                    row[:] = [work.at_most(work.at_least(x, low), high) + ROUNDER - ROUNDER for x in row]
            case "scale":
                factor = [work.splat(1)]
                with k.when(words.index("input_scale").differs(0), carry=factor):
                    factor[0] = work.broadcast(words.pointer("input_scale"))
                for row, scales in zip(sums, self._by_column(work, "scale", region, factor[0]), strict=True):
                    row[:] = [x * scale for x, scale in zip(row, scales, strict=True)]
            case "row_scale":
                for row, scale in zip(sums, self._by_row(work, "row_scales", region), strict=True):
                    row[:] = [x * scale for x in row]
            case "bias":
                with k.when(words.index("bias").differs(0), carry=sums):
                    _add(sums, self._by_column(work, "bias", region))
            case "residual":
                with k.when(words.index("residual").differs(0), carry=sums):
                    distance, dtype = (
                        words.index("residual") - words.index("target"),
                        self._epilogue.output_dtype,
                    )
                    there = self.addresses(
                        region._replace(places=[place + distance for place in region.places])
                    )
                    terms = [
                        [self._in_order(work.load(*at, dtype)) for at in zip(row, region.counts, strict=True)]
                        for row in there
                    ]
                    if is_8bit(dtype):
                        scale, zero = self._requantization()[2:]
                        terms = [[(x - zero) * scale for x in row] for row in terms]
                    _add(sums, terms)
            case _:
                with k.when(words.index("constants").differs(0), carry=sums):
                    self._activate(name, sums)

    def _activate(self, name: str, sums: Sums) -> None:
        values, lanes = [x for row in sums for x in row], self._work.lanes
        # In one long vector the chains advance together.
        together = _CHAINS if name in LONG_ACTIVATIONS and len(values) % _CHAINS == 0 else 1
        k, constants = self._work.widened(together), self.operands.pointer("constants")
        first, second = k.broadcast(constants), k.broadcast(constants + k.itemsize)
        results = []
        for i in range(0, len(values), together):
            y = functions.activation(k, k.join(values[i : i + together], lanes), name, first, second)
            results += [k.shuffle(y, y, range(at, at + lanes)) for at in range(0, k.lanes, lanes)]
        width = len(sums[0])
        sums[:] = [results[at : at + width] for at in range(0, len(results), width)]

    def _by_column(self, k: Builder, name: str, region: Region, factor: Value | None = None) -> Sums:
        """An operand with a value for each column, as it lines up with the sums."""
        first = self.operands.pointer(name) + (self.operands.index("column") + region.column) * k.itemsize
        if region.channels is None:
            values = [
                self._in_order(k.load(first + j * k.lanes * k.itemsize, n))
                for j, n in enumerate(region.counts)
            ]
        else:
            values = [k.broadcast(first + channel * k.itemsize) for channel in region.channels]
        values = values if factor is None else [x * factor for x in values]
        return (
            [values] * len(region.places)
            if region.channels is None
            else [[x] * len(region.counts) for x in values]
        )

    def _by_row(self, k: Builder, name: str, region: Region) -> list[Value]:
        first = self.operands.pointer(name) + self.operands.index("row") * k.itemsize
        return [k.broadcast(first + row * k.itemsize) for row in region.rows]

    def _input_zero(self) -> Value:
        dtype = self._epilogue.input_dtype
        return (
            self._k.splat(0)
            if dtype is None
            else self._k.broadcast(self.operands.pointer("input_zero"), dtype)
        )


def _add(sums: Sums, terms: Sums) -> None:
    for row, others in zip(sums, terms, strict=True):
        row[:] = [x + term for x, term in zip(row, others, strict=True)]


@Generator
def finish(k: Builder, epilogue: Epilogue) -> None:
    """An epilogue as a pass of its own, from sums in memory to `y`, which may be the same memory."""
    sums, y, operands, rows, columns, sums_row, y_row = k.arguments(3, 4)
    finisher, size = Finisher(k, epilogue, operands), epilogue.output_dtype.itemsize
    if not READS.keys() & epilogue.operations:  # then rows that lie end to end are as good as one
        is_dense = sums_row.equals(columns * k.itemsize) & y_row.equals(columns * size)
        rows, columns = k.select(is_dense, k.index(1), rows), k.select(is_dense, rows * columns, columns)

    def one_tile(numbers: list[Value], column: Value, counts: list[Count]) -> None:
        starts = [sums + (row * sums_row + column * k.itemsize) for row in numbers]
        values = [[k.load(start + j * k.vector_bytes, n) for j, n in enumerate(counts)] for start in starts]
        places = [y + (row * y_row + column * size) for row in numbers]
        finisher.store(values, Region(places, counts, column, numbers))

    bulk = columns & -(_CHAINS * k.lanes)
    with k.loop(rows) as row, k.loop(bulk, step=_CHAINS * k.lanes) as column:
        one_tile([row], column, [k.lanes] * _CHAINS)
    with k.loop(rows, step=_CHAINS) as top, k.loop(columns, start=bulk, step=k.lanes) as column:
        one_tile([k.at_most(top + i, rows - 1) for i in range(_CHAINS)], column, [columns - column])
