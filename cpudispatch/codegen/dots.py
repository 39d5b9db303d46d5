"""Exact products of small integers, several of which add up in each 32-bit lane.

A *word* is the `group` neighbours along the depth that meet in one lane: a pair of int16, or with VNNI four
bytes. `pmaddubsw` is never used, because it saturates.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from llvmlite import ir

from ..isa import Isa
from .value import INT32, Value, element_type
from .vector import Builder

_INT16 = ir.IntType(16)

# Widest first: (target feature, lanes, intrinsic).
_PAIRS = (
    ("+avx512bw", 16, "llvm.x86.avx512.pmaddw.d.512"),
    ("+avx2", 8, "llvm.x86.avx2.pmadd.wd"),
    ("+sse4.2", 4, "llvm.x86.sse2.pmadd.wd"),
)
_QUADS = (
    ("+avx512vnni", 16, "llvm.x86.avx512.vpdpbusd.512"),
    ("+avxvnni", 8, "llvm.x86.avx512.vpdpbusd.256"),
)


@cache
def for_integers(isa: Isa) -> Isa:
    """`isa` as integer kernels see it: AVX widened only the floats' instructions."""
    return replace(isa, vector_bytes=16) if "avx" in isa.requires and "avx2" not in isa.requires else isa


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
    if found := _instruction(k, _PAIRS):
        return total + k.intrinsic(found, k.vector, a, b)
    return total + _lane_sums(k, a.cast("sext", INT32) * b.cast("sext", INT32), 2)


def add_quads(k: Builder, unsigned: Value, signed: Value, total: Value) -> Value:
    """`total` plus each lane's four products of bytes. A target without VNNI gets the same sum spelt out."""
    if found := _instruction(k, _QUADS):
        words = [k.wrap(k.ir.bitcast(x.raw, k.vector)) for x in (unsigned, signed)]
        return k.intrinsic(found, k.vector, total, *words)
    return total + _lane_sums(k, unsigned.cast("zext", INT32) * signed.cast("sext", INT32), 4)


def _instruction(k: Builder, choices: tuple[tuple[str, int, str], ...]) -> str | None:
    features = k.isa.llvm_features.split(",")
    return next((name for feature, lanes, name in choices if feature in features and lanes == k.lanes), None)


def _lane_sums(k: Builder, products: Value, group: int) -> Value:
    first, *others = (k.shuffle(products, products, range(i, k.lanes * group, group)) for i in range(group))
    return sum(others, first)
