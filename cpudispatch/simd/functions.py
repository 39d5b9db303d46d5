"""Arithmetic, selection and reductions. Beside a vector, a number stands for itself in every lane."""

from typing import Any

from llvmlite import ir
from numba.core.errors import TypingError
from numba.extending import intrinsic

from .vector import (
    INT32,
    Emit,
    Vector,
    as_vector,
    call_llvm,
    common_type,
    compare,
    element_of,
    lanewise,
)


def _extreme(relation: str) -> Emit:
    def emit(builder: Any, vector: Vector, a: Any, b: Any) -> Any:
        takes_a = builder.or_(compare(builder, vector, relation, a, b), compare(builder, vector, "!=", a, a))
        return builder.select(takes_a, a, b)

    return emit


def _reduction(name: str, v: Any, kinds: str, combine: Emit) -> Any:
    def emit(builder: Any, vector: Vector, x: Any) -> Any:
        while half := x.type.count // 2:
            picks = [ir.VectorType(INT32, half)(list(range(first, first + half))) for first in (0, half)]
            x = combine(builder, vector, *(builder.shuffle_vector(x, x, pick) for pick in picks))
        return builder.extract_element(x, INT32(0))

    return lanewise(f"simd.{name}", (v,), kinds, emit, lambda vector: vector.dtype)


@intrinsic
def fma(context: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction and with one rounding where the instruction set has that."""

    def emit(builder: Any, vector: Vector, a: Any, b: Any, c: Any) -> Any:
        if vector.kind == "f":
            return call_llvm(builder, "llvm.fmuladd.{}", a.type, a.type, a, b, c)
        return builder.add(builder.mul(a, b), c)

    return lanewise("simd.fma", (a, b, c), "fiu", emit)


@intrinsic
def minimum(context: Any, a: Any, b: Any) -> Any:
    """The smaller value in each lane. A NaN on either side stays."""
    return lanewise("simd.minimum", (a, b), "fiu", _extreme("<"))


@intrinsic
def maximum(context: Any, a: Any, b: Any) -> Any:
    """The larger value in each lane. A NaN on either side stays."""
    return lanewise("simd.maximum", (a, b), "fiu", _extreme(">"))


@intrinsic
def clip(context: Any, v: Any, low: Any, high: Any) -> Any:
    """`v` held between two bounds, in two instructions. A NaN in `v` stays."""

    def emit(builder: Any, vector: Vector, v: Any, low: Any, high: Any) -> Any:
        v = builder.select(compare(builder, vector, "<", v, low), low, v)
        return builder.select(compare(builder, vector, ">", v, high), high, v)

    return lanewise("simd.clip", (v, low, high), "fiu", emit)


@intrinsic
def abs(context: Any, v: Any) -> Any:
    """The absolute value of each lane."""

    def emit(builder: Any, vector: Vector, v: Any) -> Any:
        if vector.kind == "f":
            return call_llvm(builder, "llvm.fabs.{}", v.type, v.type, v)
        zero = v.type(None)
        return builder.select(compare(builder, vector, "<", v, zero), builder.sub(zero, v), v)

    return lanewise("simd.abs", (v,), "fiu", emit)


@intrinsic
def sqrt(context: Any, v: Any) -> Any:
    """The square root of each lane."""
    return lanewise(
        "simd.sqrt", (v,), "f", lambda builder, _, v: call_llvm(builder, "llvm.sqrt.{}", v.type, v.type, v)
    )


@intrinsic
def where(context: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes where a comparison of vectors held, and `b` in the others."""
    vector = common_type("simd.where", (a, b), "fiub")
    if mask != vector.mask:
        raise TypingError(f"simd.where needs a {vector.mask} to choose by, got {mask}")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], (a, b), strict=True)
        return builder.select(values[0], *(as_vector(context, builder, *pair, vector) for pair in pairs))

    return vector(mask, a, b), generate


@intrinsic
def convert(context: Any, v: Any, dtype: Any) -> Any:
    """The same lanes as another type, such as `np.float32` or `y.dtype`. Floats saturate as integers."""
    source = common_type("simd.convert", (v,), "fiub")
    target = Vector(element_of(dtype), source.lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, kind = values[0], context.get_value_type(target)
        if x.type == kind:
            return x
        if source.kind == "f" and target.kind != "f":
            name = f"llvm.fpto{'s' if target.kind == 'i' else 'u'}i.sat.v{kind.count}{kind.element}.{{}}"
            return call_llvm(builder, name, x.type, kind, x)
        if target.kind == "f" and source.kind != "f":
            return (builder.sitofp if source.kind == "i" else builder.uitofp)(x, kind)
        if source.kind != "b" and source.dtype.bitwidth > target.dtype.bitwidth:
            return (builder.fptrunc if source.kind == "f" else builder.trunc)(x, kind)
        return {"f": builder.fpext, "i": builder.sext}.get(source.kind, builder.zext)(x, kind)

    return target(v, dtype), generate


@intrinsic
def times_i(context: Any, v: Any) -> Any:
    """Each two lanes as a complex number, times i: (p, q) becomes (-q, p)."""
    kind = common_type("simd.times_i", (v,), "fiu")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, lanes = values[0], kind.lanes
        negated = builder.fneg(x) if kind.kind == "f" else builder.neg(x)
        order = [lane - 1 if lane % 2 else lanes + lane + 1 for lane in range(lanes)]
        return builder.shuffle_vector(x, negated, ir.VectorType(INT32, lanes)(order))

    return kind(v), generate


@intrinsic
def sum(context: Any, v: Any) -> Any:
    """The sum of the lanes, in their own type. Halves are added until one lane is left."""
    return _reduction("sum", v, "fiu", lambda b, vector, *x: b.fadd(*x) if vector.kind == "f" else b.add(*x))


@intrinsic
def min(context: Any, v: Any) -> Any:
    """The smallest lane, or NaN if there is one."""
    return _reduction("min", v, "fiu", _extreme("<"))


@intrinsic
def max(context: Any, v: Any) -> Any:
    """The largest lane, or NaN if there is one."""
    return _reduction("max", v, "fiu", _extreme(">"))


def _bits(name: str, mask: Any, relation: str, pattern: int) -> Any:
    def emit(builder: Any, vector: Vector, mask: Any) -> Any:
        bits = ir.IntType(vector.lanes)
        return builder.icmp_unsigned(relation, builder.bitcast(mask, bits), bits(pattern))

    return lanewise(f"simd.{name}", (mask,), "b", emit, lambda vector: vector.dtype)


@intrinsic
def any(context: Any, mask: Any) -> Any:
    """Whether a comparison held in some lane."""
    return _bits("any", mask, "!=", 0)


@intrinsic
def all(context: Any, mask: Any) -> Any:
    """Whether a comparison held in every lane."""
    return _bits("all", mask, "==", -1)
