"""Exact products of small integers, several of which add up in each 32-bit lane.

A *word* is the `group` neighbours along the depth that meet in one lane: a pair of int16, or with VNNI four
bytes. `pmaddubsw` is never used, because it saturates.
"""

import platform
from dataclasses import replace
from functools import cache

import numpy as np
from llvmlite import ir

from ..machine.isa import Isa
from .value import INT32, Value, element_type
from .vector import Builder

_INT16 = ir.IntType(16)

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
_QUADS = (
    ("+avx512vnni", 16, "llvm.x86.avx512.vpdpbusd.512"),
    ("+avxvnni", 8, "llvm.x86.avx512.vpdpbusd.256"),
)

# Without this LLVM splits `vpdpwssd` in two for its latency, which a tile's many sums hide anyway.
_KEEP_FUSED = "+fast-dpwssd"
_X86 = ("x86_64", "amd64")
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


def load_words(k: Builder, address: Value, dtype: np.dtype, group: int) -> Value:
    """One word for each lane, from `group` elements of `dtype` each."""
    return _widen(k, k.read(address, ir.VectorType(element_type(dtype), k.lanes * group)), dtype, group)


def broadcast_word(k: Builder, address: Value, dtype: np.dtype, group: int) -> Value:
    """The same word in every lane."""
    words = k.spread(k.read(address, ir.IntType(8 * dtype.itemsize * group)))
    elements = k.wrap(k.ir.bitcast(words.raw, ir.VectorType(element_type(dtype), k.lanes * group)))
    return _widen(k, elements, dtype, group)


def _widen(k: Builder, elements: Value, dtype: np.dtype, group: int) -> Value:
    if group == 2 and dtype.itemsize == 1:
        return elements.cast("sext" if dtype.kind == "i" else "zext", _INT16)
    return elements


def add_pairs(k: Builder, a: Value, b: Value, total: Value) -> Value:
    """`total` plus each lane's two products of int16."""
    if found := _instruction(k, _FUSED_PAIRS):
        return _vnni(k, found, a, b, total)
    if found := _instruction(k, _PAIRS):
        return _settled(k, total + k.intrinsic(found, k.vector, a, b))
    return _add_products(k, a, "sext", b, total)


def add_quads(k: Builder, unsigned: Value, signed: Value, total: Value) -> Value:
    """`total` plus each lane's four products of bytes. A target without VNNI gets the same sum spelt out."""
    if found := _instruction(k, _QUADS):
        return _vnni(k, found, unsigned, signed, total)
    return _add_products(k, unsigned, "zext", signed, total)


def _vnni(k: Builder, name: str, a: Value, b: Value, total: Value) -> Value:
    return k.intrinsic(name, k.vector, total, *(k.wrap(k.ir.bitcast(x.raw, k.vector)) for x in (a, b)))


def _machine(isa: Isa) -> str:
    return isa.triple or platform.machine().lower()


def _instruction(k: Builder, choices: tuple[tuple[str, int, str], ...]) -> str | None:
    features = k.isa.llvm_features.split(",")
    if _machine(k.isa).startswith(_X86):
        features.append("+sse2")  # the baseline
    return next((name for feature, lanes, name in choices if feature in features and lanes == k.lanes), None)


def _add_products(k: Builder, a: Value, widen_a: str, b: Value, total: Value) -> Value:
    """The portable form, in which LLVM finds Arm's `smlal`."""
    count = a.raw.type.count
    group = count // k.lanes
    for first in range(group):
        x, w = (k.shuffle(words, words, range(first, count, group)) for words in (a, b))
        total += x.cast(widen_a, INT32) * w.cast("sext", INT32)
    return _settled(k, total) if k.vector_bytes == 16 else total


def _settled(k: Builder, total: Value) -> Value:
    """Hide a sum from LLVM, which would regroup an unrolled loop's additions and run out of registers."""
    machine = _machine(k.isa)
    register = next((letter for names, letter in _REGISTERS if machine.startswith(names)), None)
    if register is None:
        return total
    return k.wrap(k.ir.asm(ir.FunctionType(k.vector, [k.vector]), "", f"={register},0", [total.raw], False))
