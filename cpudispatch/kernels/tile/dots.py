"""The *dot* of a tile: how operands meet in a lane and are added to its sum. An instruction is one record.

A *word* is the `group` neighbours along the depth that meet in one lane: one float, a pair of 16-bit numbers,
or four or eight bytes. Products of integers are exact. `pmaddubsw` can saturate, so it takes only
4-bit weights or inputs from `outlier_split`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, TypeVar

import numpy as np
from llvmlite import ir

from ...base.dtypes import is_8bit, is_bfloat16
from ...compile.value import INT32, Value, element_type
from ...compile.vector import Builder, Count
from ...machine.isa import Isa, process_triple

_INT16 = ir.IntType(16)
_Row = TypeVar("_Row")

# Widest first: (target feature, lanes, intrinsic).
_PAIRS = (
    ("+avx512bw", 16, "llvm.x86.avx512.pmaddw.d.512"),
    ("+avx2", 8, "llvm.x86.avx2.pmadd.wd"),
    ("+sse2", 4, "llvm.x86.sse2.pmadd.wd"),
)
_FUSED_PAIRS = (
    ("+avx512vnni", 16, "llvm.x86.avx512.vpdpwssd.512"),
    ("+avxvnni", 8, "llvm.x86.avx512.vpdpwssd.256"),
)
_BYTE_PAIRS = (
    ("+avx512bw", 16, "llvm.x86.avx512.pmaddubs.w.512"),
    ("+avx2", 8, "llvm.x86.avx2.pmadd.ub.sw"),
    ("+ssse3", 4, "llvm.x86.ssse3.pmadd.ub.sw.128"),
)
_QUADS = (
    ("+avx512vnni", 16, "llvm.x86.avx512.vpdpbusd.512"),
    ("+avxvnni", 8, "llvm.x86.avx512.vpdpbusd.256"),
)

# Without this LLVM splits `vpdpwssd` in two for its latency, which a tile's many sums hide anyway.
_KEEP_FUSED = "+fast-dpwssd"
_X86 = "x86_64"
# How inline assembly asks for a vector register.
_REGISTERS = ((_X86, "v"), (("aarch64", "arm64"), "w"))


@cache
def for_integers(isa: Isa) -> Isa:
    """`isa` as integer kernels see it."""
    if "avx" in isa.requires and "avx2" not in isa.requires:
        return replace(isa, vector_bytes=16)  # AVX widened only the floats' instructions
    if "vnni" in isa.llvm_features and _KEEP_FUSED not in isa.llvm_features:
        return replace(isa, llvm_features=f"{isa.llvm_features},{_KEEP_FUSED}")
    return isa


@dataclass(frozen=True)
class Dot:
    """One product in each lane, in the type of the sums, to which both operands are widened."""

    is_fused: bool  # whether multiplying and adding are one instruction, with no register for the product

    group: ClassVar[int] = 1

    @property
    def name(self) -> str:
        """Which of a CPU's `Costs.rates` is its own."""
        return "fused" if self.is_fused else "unfused"

    def operand_dtype(self, stored: np.dtype, sum_dtype: np.dtype) -> np.dtype:
        """The type in which an operand's elements are multiplied, and so need no decoding."""
        return sum_dtype

    def weight_shift(self, weight_dtype: np.dtype) -> int:
        """What packing must add to each weight, for the instruction to take it."""
        return 0

    def broadcast(self, k: Builder, address: Value, dtype: np.dtype) -> Value:
        """One word of the input in every lane."""
        return k.broadcast(address, dtype)

    def load(self, k: Builder, address: Value, dtype: np.dtype, count: Count) -> Value:
        """A word of weights in each of `count` lanes."""
        return k.load(address, count, dtype)

    def add(self, k: Builder, x: Value, w: Value, total: Value) -> Value:
        total = k.fma(x, w, total)
        # Left to order SSE's products itself, LLVM spills sums, which costs a quarter of the speed.
        is_sse = total.is_float and not self.is_fused and k.vector_bytes == 16
        return settled(k, total, in_order=True) if is_sse else total

    def add_row(self, k: Builder, x: Value, weights: list[Value], totals: list[Value]) -> list[Value]:
        """`add` for all vectors of a row."""
        return [self.add(k, x, w, total) for w, total in zip(weights, totals, strict=True)]

    def add_word(
        self, k: Builder, xs: Iterator[Value], weights: Iterator[Value], sums: list[list[Value]]
    ) -> None:
        """`add` for a whole tile. Its shorter side waits in registers while the longer one passes."""
        if len(sums) < len(sums[0]):
            held = list(xs)
            for j, w in enumerate(weights):
                for row, x in zip(sums, held, strict=True):
                    row[j] = self.add(k, x, w, row[j])
        else:
            held = list(weights)
            for row, x in zip(sums, xs, strict=True):
                row[:] = self.add_row(k, x, held, row)

    def arranged(self, k: Builder, sums: list[list[Value]]) -> list[list[Value]]:
        """A tile's rows of sums as `add_word` keeps them, or those as rows again."""
        return sums


class _Packed(Dot):
    """Several small integers in a word. Their weights are always in panels, and so in whole vectors."""

    def broadcast(self, k: Builder, address: Value, dtype: np.dtype) -> Value:
        words = k.spread(k.read(address, ir.IntType(8 * dtype.itemsize * self.group)))
        return self._decode(k.wrap(k.ir.bitcast(words.raw, self._elements(k, dtype))), dtype)

    def load(self, k: Builder, address: Value, dtype: np.dtype, count: Count) -> Value:
        return self._decode(k.read(address, self._elements(k, dtype)), dtype)

    def _elements(self, k: Builder, dtype: np.dtype) -> ir.VectorType:
        return ir.VectorType(element_type(dtype), k.lanes * self.group)

    def _decode(self, elements: Value, dtype: np.dtype) -> Value:
        return elements


@dataclass(frozen=True)
class Pairs(_Packed):
    """Two products of int16: `pmaddwd`, `vpdpwssd` or `smlal`."""

    group = 2

    @property
    def name(self) -> str:
        return "fused pairs" if self.is_fused else "pairs"

    def operand_dtype(self, stored: np.dtype, sum_dtype: np.dtype) -> np.dtype:
        return np.dtype(np.int16)

    def _decode(self, elements: Value, dtype: np.dtype) -> Value:
        if dtype.itemsize == 1:
            return elements.cast("sext" if dtype.kind == "i" else "zext", _INT16)
        return elements

    def add(self, k: Builder, x: Value, w: Value, total: Value) -> Value:
        if found := _instruction(k.isa, _FUSED_PAIRS):
            return _vnni(k, found, x, w, total)
        if found := _instruction(k.isa, _PAIRS):
            return added_in_place(k, [total], [k.intrinsic(found, k.vector, x, w)])[0]
        return _add_products(k, x, "sext", w, total)

    def add_row(self, k: Builder, x: Value, weights: list[Value], totals: list[Value]) -> list[Value]:
        found = _instruction(k.isa, _PAIRS)
        if not found or len(totals) != 2 or _instruction(k.isa, _FUSED_PAIRS):
            return super().add_row(k, x, weights, totals)
        # Both products and then both additions keep Zen's pipes 5% busier than one after the other.
        return added_in_place(k, totals, [k.intrinsic(found, k.vector, x, w) for w in weights])


@dataclass(frozen=True)
class _OfBytes(_Packed):
    """Bytes are multiplied as they are stored."""

    is_input_signed: bool

    def operand_dtype(self, stored: np.dtype, sum_dtype: np.dtype) -> np.dtype:
        return stored


@dataclass(frozen=True)
class Quads(_OfBytes):
    """Four products of an unsigned byte and a signed one: `vpdpbusd`."""

    group = 4

    @property
    def name(self) -> str:
        return "quads"

    def weight_shift(self, weight_dtype: np.dtype) -> int:
        if (weight_dtype.kind == "i") != self.is_input_signed:
            return 0
        return 128 if self.is_input_signed else -128

    def add(self, k: Builder, x: Value, w: Value, total: Value) -> Value:
        unsigned, signed = (w, x) if self.is_input_signed else (x, w)
        if found := _instruction(k.isa, _QUADS):
            return _vnni(k, found, unsigned, signed, total)
        return _add_products(k, unsigned, "zext", signed, total)


@dataclass(frozen=True)
class ArmQuads(Quads):
    """Four products of bytes that are all signed or all unsigned: `sdot` or `udot`."""

    def weight_shift(self, weight_dtype: np.dtype) -> int:
        if (weight_dtype.kind == "i") == self.is_input_signed:
            return 0
        return -128 if self.is_input_signed else 128

    def add(self, k: Builder, x: Value, w: Value, total: Value) -> Value:
        if "+dotprod" not in k.isa.llvm_features:
            widen = "sext" if self.is_input_signed else "zext"
            return _add_products(k, x, widen, w, total, widen)
        name = f"llvm.aarch64.neon.{'s' if self.is_input_signed else 'u'}dot.v4i32.v16i8"
        return k.intrinsic(name, k.vector, total, w, x)


@dataclass(frozen=True)
class Octets(_OfBytes):
    """Eight products of bytes, for two rows times two columns at once: `smmla` or `usmmla`.

    So the sums of two rows lie in such squares, and an odd last row is paired with itself.
    """

    group = 8

    @property
    def name(self) -> str:
        return "octets"

    def weight_shift(self, weight_dtype: np.dtype) -> int:
        return 0 if weight_dtype.kind == "i" else -128

    def broadcast(self, k: Builder, address: Value, dtype: np.dtype) -> Value:
        return k.read(address, ir.VectorType(element_type(dtype), self.group))

    def arranged(self, k: Builder, sums: list[list[Value]]) -> list[list[Value]]:
        return [
            [k.shuffle(a, b, picks) for a, b in zip(*rows, strict=True)]
            for rows in _in_twos(sums)
            for picks in ([0, 1, 4, 5], [2, 3, 6, 7])
        ]

    def add_word(
        self, k: Builder, xs: Iterator[Value], weights: Iterator[Value], sums: list[list[Value]]
    ) -> None:
        held = [k.shuffle(a, b, range(16)) for a, b in _in_twos(list(xs))]
        for j, w in enumerate(weights):
            halves = [k.shuffle(w, w, range(at, at + 16)) for at in (0, 16)]
            for i, row in enumerate(sums):
                row[j] = self.add(k, held[i // 2], halves[i % 2], row[j])
        # Or LLVM loads the next words' operands so early that it spills sums.
        sums[-1][-1] = settled(k, sums[-1][-1], in_order=True)

    def add(self, k: Builder, x: Value, w: Value, total: Value) -> Value:
        if "+i8mm" in k.isa.llvm_features:
            name = f"llvm.aarch64.neon.{'s' if self.is_input_signed else 'us'}mmla.v4i32.v16i8"
            return k.intrinsic(name, k.vector, total, x, w)
        rows = k.shuffle(x, x, [8 * row + i for row in (0, 0, 1, 1) for i in range(8)])
        return _add_products(k, rows, "sext" if self.is_input_signed else "zext", k.join([w, w], 16), total)


def _in_twos(rows: list[_Row]) -> Iterator[tuple[_Row, _Row]]:
    return zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)


class _Bfloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


@dataclass(frozen=True)
class Bf16Dot(_Packed):
    """Two products of bfloat16, added in float32: `vdpbf16ps`. It takes subnormals for zeros."""

    group = 2

    @property
    def name(self) -> str:
        return "brain pairs"

    def operand_dtype(self, stored: np.dtype, sum_dtype: np.dtype) -> np.dtype:
        return stored

    def add(self, k: Builder, x: Value, w: Value, total: Value) -> Value:
        operands = (pairs.cast("bitcast", _BFLOAT16) for pairs in (x, w))
        return k.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", k.vector, total, *operands)


_BFLOAT16 = _Bfloat16()


def best_dot(
    isa: Isa, input_dtype: np.dtype, weight_dtype: np.dtype, *, may_pair_floats: bool = False
) -> Dot:
    """The fastest dot for packed weights that rounds no operand.

    Floats can pair only along an even depth, since a weight of 0 would not hide a NaN beyond the end.
    """
    if not (is_8bit(input_dtype) and is_8bit(weight_dtype)):
        pairs = (
            may_pair_floats
            and isa.has_bfloat16_dot
            and is_bfloat16(input_dtype)
            and is_bfloat16(weight_dtype)
        )
        return Bf16Dot(True) if pairs else Dot(isa.has_fma)
    if isa.has_mmla:
        return Octets(True, input_dtype.kind == "i")
    if isa.has_vnni or isa.has_dotprod:
        return (Quads if isa.has_vnni else ArmQuads)(True, input_dtype.kind == "i")
    return Pairs(False)


def has_pmaddwd(isa: Isa) -> bool:
    return _instruction(isa, _PAIRS) is not None


def has_pmaddubsw(isa: Isa) -> bool:
    return _instruction(isa, _BYTE_PAIRS) is not None


def multiply_bytes(k: Builder, unsigned: Value, signed: Value) -> Value:
    """`pmaddubsw`: each int16 is the sum of two products, which the caller must keep from saturating."""
    return k.intrinsic(
        str(_instruction(k.isa, _BYTE_PAIRS)), ir.VectorType(_INT16, 2 * k.lanes), unsigned, signed
    )


def _vnni(k: Builder, name: str, a: Value, b: Value, total: Value) -> Value:
    return k.intrinsic(name, k.vector, total, *(k.wrap(k.ir.bitcast(x.raw, k.vector)) for x in (a, b)))


def _machine(isa: Isa) -> str:
    return isa.triple or process_triple()


def _instruction(isa: Isa, choices: tuple[tuple[str, int, str], ...]) -> str | None:
    features, own = isa.llvm_features.split(","), isa.lanes(np.int32)
    if _machine(isa).startswith(_X86):
        features.append("+sse2")  # the baseline
    return next((name for feature, lanes, name in choices if feature in features and lanes == own), None)


def _add_products(k: Builder, a: Value, widen_a: str, b: Value, total: Value, widen_b: str = "sext") -> Value:
    """The portable form, in which LLVM finds Arm's `smlal`."""
    count = a.raw.type.count
    group = count // k.lanes
    for first in range(group):
        x, w = (k.shuffle(words, words, range(first, count, group)) for words in (a, b))
        total += x.cast(widen_a, INT32) * w.cast(widen_b, INT32)
    return settled(k, total) if k.vector_bytes == 16 else total


def added_in_place(k: Builder, totals: list[Value], terms: list[Value]) -> list[Value]:
    """AVX's addition may write any register. LLVM then lets a full tile's sums wander, and spills some."""
    # SSE's is in place anyway, and LLVM assembles only for the host's architecture.
    if k.vector_bytes == 16 or not process_triple().startswith(_X86):
        return [settled(k, total + term) for total, term in zip(totals, terms, strict=True)]
    n, each, vector = len(totals), range(len(totals)), totals[0].raw.type
    text = "\n".join(
        f"vpadd{'w' if vector.element == _INT16 else 'd'} ${2 * n + i}, ${i}, ${i}" for i in each
    )
    constraints = ",".join([*["=&v"] * n, *map(str, each), *"v" * n])
    signature = ir.FunctionType(ir.LiteralStructType([vector] * n) if n > 1 else vector, [vector] * 2 * n)
    sums = k.ir.asm(signature, text, constraints, [x.raw for x in totals + terms], k.lanes == 16 or n > 1)
    return [k.wrap(k.ir.extract_value(sums, i) if n > 1 else sums) for i in each]


def settled(k: Builder, total: Value, *, in_order: bool = False) -> Value:
    """Hide a sum from LLVM, which would regroup an unrolled loop's additions and run out of registers.

    Sums that are `in_order` are also worked out in the order in which they are written.
    """
    machine = _machine(k.isa)
    register = next((letter for names, letter in _REGISTERS if machine.startswith(names)), None)
    if register is None:
        return total
    return k.wrap(
        k.ir.asm(
            ir.FunctionType(total.raw.type, [total.raw.type]), "", f"={register},0", [total.raw], in_order
        )
    )
