"""A value in generated code, with Python's operators. A Python number takes the other operand's type."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from ..base.dtypes import is_half

INDEX = ir.IntType(64)
INT32 = ir.IntType(32)
POINTER = ir.PointerType()


def element_type(dtype: np.dtype) -> Any:
    """How LLVM holds one stored element. The 16-bit floats are plain bits until they are widened."""
    if dtype.kind == "f" and not is_half(dtype):
        return {4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    return ir.IntType(8 * dtype.itemsize)


class Value:
    """A vector, a signed integer, a condition or an address. Adding to an address counts bytes."""

    __slots__ = ("ir", "raw")

    def __init__(self, builder: Any, raw: Any) -> None:
        self.ir = builder
        self.raw = raw

    @property
    def is_float(self) -> bool:
        return isinstance(getattr(self.raw.type, "element", self.raw.type), ir.FloatType | ir.DoubleType)

    def like(self, other: Value | float) -> Value:
        """`other` as a value of this one's type."""
        if isinstance(other, Value):
            return other
        kind = self.raw.type
        if other == 0:
            return Value(self.ir, kind(None))
        number = float(other) if self.is_float else int(other)
        return Value(self.ir, kind([number] * kind.count if isinstance(kind, ir.VectorType) else number))

    def cast(self, instruction: str, element: Any) -> Value:
        """Apply an LLVM cast, such as "bitcast" or "sitofp", to each lane."""
        kind = self.raw.type
        target = ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element
        return Value(self.ir, getattr(self.ir, instruction)(self.raw, target))

    def _apply(self, for_floats: str, for_integers: str, other: Value | float) -> Value:
        instruction = getattr(self.ir, for_floats if self.is_float else for_integers)
        return Value(self.ir, instruction(self.raw, self.like(other).raw))

    def _compare(self, relation: str, other: Value | float) -> Value:
        instruction = self.ir.fcmp_ordered if self.is_float else self.ir.icmp_signed
        return Value(self.ir, instruction(relation, self.raw, self.like(other).raw))

    def __add__(self, other: Value | float) -> Value:
        if not isinstance(self.raw.type, ir.PointerType):
            return self._apply("fadd", "add", other)
        if not isinstance(other, Value) and other == 0:
            return self
        offset = other.raw if isinstance(other, Value) else INDEX(other)
        return Value(self.ir, self.ir.gep(self.raw, [offset], source_etype=ir.IntType(8)))

    def __sub__(self, other: Value | float) -> Value:
        return self._apply("fsub", "sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self._apply("fmul", "mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Value | float) -> Value:
        return Value(self.ir, self.ir.fdiv(self.raw, self.like(other).raw))

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Value | int) -> Value:
        """Of integers that are not negative."""
        return Value(self.ir, self.ir.udiv(self.raw, self.like(other).raw))

    def __neg__(self) -> Value:
        return Value(self.ir, self.ir.fneg(self.raw) if self.is_float else self.ir.neg(self.raw))

    def __invert__(self) -> Value:
        return self ^ -1

    def __and__(self, other: Value | int) -> Value:
        return Value(self.ir, self.ir.and_(self.raw, self.like(other).raw))

    def __or__(self, other: Value | int) -> Value:
        return Value(self.ir, self.ir.or_(self.raw, self.like(other).raw))

    def __xor__(self, other: Value | int) -> Value:
        return Value(self.ir, self.ir.xor(self.raw, self.like(other).raw))

    def __lshift__(self, other: Value | int) -> Value:
        return Value(self.ir, self.ir.shl(self.raw, self.like(other).raw))

    def __rshift__(self, other: Value | int) -> Value:
        return Value(self.ir, self.ir.ashr(self.raw, self.like(other).raw))

    def __lt__(self, other: Value | float) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Value | float) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Value | float) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Value | float) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Value | float) -> Value:
        return self._compare("==", other)

    def differs(self, other: Value | float) -> Value:
        """Not equal. `x.differs(x)` finds NaN, and `address.differs(0)` an operand that was given."""
        return ~self.equals(other)

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth value in Python; use Builder.when or Builder.select")
