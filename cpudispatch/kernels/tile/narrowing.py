"""From vectors of float32 to bytes: `saturate(round_half_even(x) + zero)`. NaN gives the lowest."""

from collections.abc import Sequence

import numpy as np

from ...compile.value import INT32, Value, element_type
from ...compile.vector import Builder, typed

ROUNDER = 1.5 * 2**23  # added to a small float32, it leaves the nearest integer in the low bits


def packed_together(k: Builder) -> int:
    """How many of `k`'s vectors share the shuffles that pack them. AVX-512 narrows as it stores."""
    return k.isa.vector_bytes // k.lanes if k.isa.vector_bytes < 64 else 1


def to_bytes(k: Builder, vectors: list[Value], zero: Value, dtype: np.dtype, picks: Sequence[int]) -> Value:
    """Byte i is from lane `picks[i]` of the vectors, one after the other. Their number is a power of two."""
    if "avx2" in k.isa.requires and k.isa.vector_bytes == 32:
        return _packed_in_halves(k, vectors, zero, dtype, picks)
    offset, limits = (ROUNDER - zero).cast("bitcast", INT32), np.iinfo(dtype)
    # The bits of a positive float grow with it, so packing saturates what is too large to round.
    integers = [
        (k.select(x > -ROUNDER / 2, x, -ROUNDER / 2) + ROUNDER).cast("bitcast", INT32) - offset
        for x in vectors
    ]
    joined = k.at_most(k.at_least(k.join(integers, k.lanes), limits.min), limits.max).cast(
        "trunc", element_type(dtype)
    )
    return k.shuffle(joined, joined, picks)


def _packed_in_halves(
    k: Builder, vectors: list[Value], zero: Value, dtype: np.dtype, picks: Sequence[int]
) -> Value:
    """AVX2 packs each half of a register by itself. LLVM would mend the order after every step."""
    integers, shorts, octets = (
        typed(k.with_lanes(32 // np.dtype(kind).itemsize), kind).vector for kind in ("i4", "i2", dtype)
    )

    def whole(x: Value, first: int) -> Value:
        """NaN and all that is too low become the lowest int32."""
        part = k.shuffle(x, x, range(first, first + 8))
        return k.intrinsic("llvm.x86.avx.cvt.ps2dq.256", integers, k.at_most(part, 2**15))

    def packed(a: Value, b: Value) -> Value:
        return k.intrinsic("llvm.x86.avx2.packssdw", shorts, a, b)

    parts = [whole(x, first) for x in vectors for first in range(0, k.lanes, 8)]
    offset = k.intrinsic("llvm.x86.avx.cvt.ps2dq.256", integers, k.shuffle(zero, zero, range(8)))
    pairs = [packed(a, b) for a, b in zip(parts[::2], parts[1::2] or parts, strict=True)]
    pairs = [k.intrinsic("llvm.sadd.sat.v16i16", shorts, pair, packed(offset, offset)) for pair in pairs]
    found = k.intrinsic(
        f"llvm.x86.avx2.pack{'us' if dtype.kind == 'u' else 'ss'}wb", octets, pairs[0], pairs[-1]
    )
    return k.shuffle(found, found, [lane // 4 % 2 * 16 + lane // 8 * 4 + lane % 4 for lane in picks])
