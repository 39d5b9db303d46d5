"""The dots for block-quantized weights, whose *word* is a whole span (see `problem.block_format`).

The products of a span's codes are summed on their own, and then scaled and added to the tile's floats. The
input is either float32, or has been rounded to integers with a scale for each span (see `block_inputs`).

Codes are taken from a pack by a shift and a mask. For several in a lane that yields every second or fourth
one, so rounded inputs are stored in the same `order`.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from llvmlite import ir

from ...compile.value import INT32, Value, element_type
from ...compile.vector import Builder, typed
from ...machine.isa import Isa
from ...problem.block_format import PANEL, BlockFormat
from .dots import Dot, Pairs, Quads, has_pmaddubsw, multiply_bytes, settled

FLOAT = ir.FloatType()
# Adding this to a small float rounds it to an integer, and adding a small integer to its bits converts that.
MAGIC, MAGIC_BITS = 1.5 * 2**23, 0x4B400000
# Of an 8-bit row's spans, the one in so many with the largest values gets 8 more bits.
SPANS_PER_REFINEMENT = 12
RUN = 8  # operands of a span that are unrolled; as many results of `pmaddubsw` on 4-bit codes fit in 16 bits


@dataclass(frozen=True)
class BlockDot(Dot):
    """float32 inputs. Each code less its zero point becomes a float."""

    blocks: BlockFormat

    arithmetic: ClassVar[str] = "float32"
    input_dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    in_lane: ClassVar[int] = 1  # codes that one instruction multiplies
    factor_count: ClassVar[int] = 0  # that a widened span keeps

    @property
    def per_pack(self) -> int:
        """How many operands come out of one pack."""
        return 32 // self.blocks.bits // self.in_lane

    @property
    def input_bytes(self) -> int:
        """Of one span of a row."""
        return self.blocks.span * 4

    @property
    def wide_vectors(self) -> int:
        """That one span of one vector of outputs is widened to."""
        return self.blocks.packs * self.per_pack + self.factor_count

    def _stored_factors(self, k: Builder, record: Value, column: int) -> tuple[Value, Value | None]:
        """The scales and zero points of a vector of outputs, from `column` of a panel's record on."""

        def load(name: str) -> Value:
            field, offset = self.blocks.record.fields[name][:2]  # type: ignore[index]
            at = record + (offset + column * field.base.itemsize)
            if field.base == np.uint16:
                return (typed(k, np.int32).load(at, dtype=field.base) << 16).cast("bitcast", FLOAT)
            return k.load(at, dtype=field.base)

        return load("scales"), load("zeros") if self.blocks.zero_type else None

    def factors(self, k: Builder, record: Value, column: int) -> list[Value]:
        """What `operands` and `end` need to know of a span."""
        scale, zero = self._stored_factors(k, record, column)
        zero = k.splat(self.blocks.middle) if zero is None else zero
        return [scale, zero, *(zero + 2.0 ** (23 - at) for at in range(0, 8, self.blocks.bits))]

    def _pack(self, k: Builder, record: Value, column: int, pack: Value | int) -> Value:
        return typed(k, np.int32).load(record + (pack * (4 * PANEL) + 4 * column))

    def operands(
        self, k: Builder, record: Value, column: int, pack: Value | int, factors: list[Value]
    ) -> list[Value]:
        """The codes of one pack, as `add` takes them."""
        bits, codes, (_, zero, *raised) = self.blocks.bits, self._pack(k, record, column, pack), factors
        mask = (1 << bits) - 1
        if self.blocks.zero_type == "float32":
            return [(codes >> at & mask).cast("sitofp", FLOAT) - zero for at in range(0, 32, bits)]
        # A code stays where it is in its byte, under the exponent that makes its last bit worth 1.
        return [
            (codes >> byte & mask << at | 150 - at << 23).cast("bitcast", FLOAT) - raised[at // bits]
            for byte in range(0, 32, 8)
            for at in range(0, 8, bits)
        ]

    def widened(self, operand: Value, factors: list[Value]) -> Value:
        return operand * factors[0]

    def input(self, k: Builder, address: Value) -> Value:
        """The inputs that meet one operand, in every lane."""
        return k.broadcast(address)

    def begin(self, k: Builder, inputs: Value) -> Value:
        """The sum of a span before its first product."""
        return k.splat(0)

    def end(self, k: Builder, part: Value, inputs: Value, factors: list[Value], total: Value) -> Value:
        """`total` plus what the sum of a span stands for."""
        return k.fma(part, factors[0], total)


@dataclass(frozen=True)
class Int16Blocks(BlockDot):
    """Inputs of 16 bits. A span of them is followed by its scale, and by its `offset` for the zero points."""

    arithmetic = "int16"
    input_dtype = np.dtype(np.int16)
    in_lane = 2
    start_bits: ClassVar[int] = 0  # what a sum begins with

    @property
    def name(self) -> str:
        return Pairs(self.is_fused).name

    @property
    def factor_count(self) -> int:  # type: ignore[override]
        return 1 + (self.start_bits != 0) + (self.blocks.zero_type is not None)

    @property
    def scale_at(self) -> int:
        return self.blocks.span * self.input_dtype.itemsize

    @property
    def input_bytes(self) -> int:
        return self.scale_at + 8

    def order(self, count: int) -> list[int]:
        """Which of `count` inputs lies at each place."""
        size = self.per_pack * self.in_lane
        return [
            i - i % size + i % self.in_lane * self.per_pack + i % size // self.in_lane for i in range(count)
        ]

    def offset(self, input_sum: Value) -> Value:
        """With zero points, the sum of a span's inputs as a float. Otherwise, its products' start."""
        if self.blocks.zero_type:
            return input_sum.cast("sitofp", FLOAT)
        return self.start_bits - input_sum * self.blocks.middle

    def factors(self, k: Builder, record: Value, column: int) -> list[Value]:
        scale, zero = self._stored_factors(k, record, column)
        return [scale] if zero is None else [scale, -zero * scale]

    def operands(
        self, k: Builder, record: Value, column: int, pack: Value | int, factors: list[Value]
    ) -> list[Value]:
        bits, codes = self.blocks.bits, self._pack(k, record, column, pack)
        mask = sum((1 << bits) - 1 << at for at in range(0, 32, 32 // self.in_lane))
        return [codes if self.per_pack == 1 else codes >> bits * i & mask for i in range(self.per_pack)]

    def widened(self, operand: Value, factors: list[Value]) -> Value:
        return operand

    def input(self, k: Builder, address: Value) -> Value:
        return typed(k, np.int32).broadcast(address)

    def begin(self, k: Builder, inputs: Value) -> Value:
        whole = typed(k, np.int32)
        return (
            whole.splat(self.start_bits)
            if self.blocks.zero_type
            else whole.broadcast(inputs + (self.scale_at + 4))
        )

    def add(self, k: Builder, x: Value, w: Value, total: Value) -> Value:
        return Pairs(self.is_fused).add(typed(k, np.int32), _as(k, x, np.int16), _as(k, w, np.int16), total)

    def _scaled(self, k: Builder, part: Value, factors: list[Value]) -> Value:
        return part.cast("sitofp", FLOAT) * factors[0]

    def end(self, k: Builder, part: Value, inputs: Value, factors: list[Value], total: Value) -> Value:
        scaled = self._scaled(k, part, factors)
        if self.blocks.zero_type:
            scaled = k.fma(k.broadcast(inputs + (self.scale_at + 4)), factors[-1], scaled)
        return k.fma(scaled, k.broadcast(inputs + self.scale_at), total)


@dataclass(frozen=True)
class Int8Blocks(Int16Blocks):
    """Inputs of 8 bits, by `vpdpbusd`. A sum begins with `MAGIC`, so one FMA both converts and scales it."""

    arithmetic = "int8"
    input_dtype = np.dtype(np.int8)
    in_lane = 4
    start_bits = MAGIC_BITS

    @property
    def name(self) -> str:
        return "quads"

    def factors(self, k: Builder, record: Value, column: int) -> list[Value]:
        scale, *zero = super().factors(k, record, column)
        if self.blocks.scale_type == "float32":  # without its last two bits, it times MAGIC is exact
            scale = (scale.cast("bitcast", INT32) & -4).cast("bitcast", FLOAT)
        return [scale, scale * -MAGIC, *zero]

    def add(self, k: Builder, x: Value, w: Value, total: Value) -> Value:
        return Quads(True, True).add(typed(k, np.int32), _as(k, x, np.int8), _as(k, w, np.int8), total)

    def _scaled(self, k: Builder, part: Value, factors: list[Value]) -> Value:
        part = part.cast("bitcast", FLOAT)
        return k.fma(part, factors[0], factors[1]) if k.isa.has_fma else (part - MAGIC) * factors[0]


@dataclass(frozen=True)
class NibbleBlocks(Int8Blocks):
    """4-bit codes by `pmaddubsw`, which they cannot saturate. Up to `RUN` results are added in 16 bits."""

    @property
    def name(self) -> str:
        return "nibbles"

    def add(self, k: Builder, x: Value, w: Value, total: Value | None) -> Value:
        part = multiply_bytes(k, _as(k, w, np.int8), _as(k, x, np.int8))
        part = part if total is None else part + _as(k, total, np.int16)
        return settled(typed(k, np.int32), _as(k, part, np.int32), in_order=True)

    def fold(self, k: Builder, run: Value, total: Value) -> Value:
        """`total` plus the 16-bit sums of a run."""
        shorts = _as(k, run, np.int16)
        return Pairs(False).add(typed(k, np.int32), shorts, shorts.like(1), total)


def block_dot(arithmetic: str, blocks: BlockFormat, isa: Isa) -> BlockDot | None:
    """The dot that computes in this type, if `isa` has instructions for it."""
    blocks = replace(blocks, block=blocks.span, accuracy_level=0)  # kernels do not depend on more
    if arithmetic == "float32":
        return BlockDot(isa.has_fma, blocks)
    if arithmetic == "int16":
        return Int16Blocks(isa.has_vnni, blocks)
    if isa.has_vnni:
        return Int8Blocks(True, blocks)
    return NibbleBlocks(False, blocks) if blocks.bits == 4 and has_pmaddubsw(isa) else None


def refinements(spans: Value | int) -> Value | int:
    """How many of a row's spans get 8 more bits."""
    return (spans + (SPANS_PER_REFINEMENT - 1)) // SPANS_PER_REFINEMENT


def _as(k: Builder, x: Value, dtype: type) -> Value:
    """The same register, as elements of another type."""
    kind = np.dtype(dtype)
    return k.wrap(k.ir.bitcast(x.raw, ir.VectorType(element_type(kind), k.vector_bytes // kind.itemsize)))
