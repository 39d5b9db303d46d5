"""What all row kernels share: their arguments, and the ways to walk along a row.

A kernel works on `rows` rows of `length` elements. Operand 0 is the result, which overlaps no other
operand. So a row's last vector is simply moved back to end with the row, and computes some elements
twice. Only a row shorter than a vector needs partial ones: `width` is then its length, else the lanes.
A width of 0 serves every row shorter than a vector, with masks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from ...compile.value import INT32, Value, element_type
from ...compile.vector import Builder

WORD = 8


class Rows:
    def __init__(self, k: Builder, operands: int, width: int) -> None:
        self.k = k
        self.width = width
        starts, strides, self.parameters, self.count, self.length = k.arguments(3, 2)
        self._starts = [k.load_pointer(starts + WORD * number) for number in range(operands)]
        self._strides = [k.load_index(strides + WORD * number) for number in range(operands)]

    def parameter(self, number: int) -> Value:
        return self.k.load_index(self.parameters + WORD * number)

    def load(self, k: Builder, address: Value, dtype: np.dtype | None = None) -> Value:
        """One vector of a row, as `k.load` gives it."""
        if self.width:
            return k.load(address, self.width, dtype)
        dtype = k.dtype if dtype is None else dtype
        kind = ir.VectorType(element_type(dtype), k.lanes)
        operands = address, k.wrap(INT32(1)), self._is_inside(), k.wrap(kind(None))
        return k.convert(k.intrinsic(f"llvm.masked.load.{_suffix(kind)}", kind, *operands), dtype)

    def store(self, x: Value, address: Value) -> None:
        k = self.k
        if self.width:
            k.store(x, address, self.width)
        else:
            operands = x, address, k.wrap(INT32(1)), self._is_inside()
            k.intrinsic(f"llvm.masked.store.{_suffix(x.raw.type)}", ir.VoidType(), *operands)

    def _is_inside(self) -> Value:
        """The lanes that a short row fills."""
        return self.lane() < (self.width or self.k.spread(self.length.cast("trunc", INT32)))

    @contextmanager
    def each_row(self) -> Iterator[list[Value]]:
        """Gives each operand's address."""
        with self.k.loop(self.count) as row:
            yield self.addresses(row)

    def addresses(self, row: Value) -> list[Value]:
        return [start + stride * row for start, stride in zip(self._starts, self._strides, strict=True)]

    def column(self, operand: int, first: Value) -> Value:
        """An operand's first element in each row from `first` on. The last row fills any further lanes."""
        k, stride = self.k, self._strides[operand]
        found, offset, last = k.splat(0).raw, first * stride, (self.count - 1) * stride
        for lane in range(k.lanes):
            element = k.read(self._starts[operand] + offset, k.vector.element)
            found = k.ir.insert_element(found, element.raw, INT32(lane))
            offset = k.select(offset.equals(last), offset, offset + stride)
        return k.wrap(found)

    @contextmanager
    def each_vector(self, start: Value | int = 0) -> Iterator[Value]:
        """Gives the number of each vector's first element."""
        k = self.k
        if self.width < k.lanes:
            yield k.index(0)
            return
        with k.loop(self.length, start=start, step=k.lanes) as at:
            yield k.at_most(at, self.length - k.lanes)

    def in_groups(self, vectors: int, compute: Callable[[Value, int], None]) -> None:
        """Call `compute(first element, count)` for so many vectors at a time, and then for single ones."""
        k = self.k
        bulk = self.length & -(vectors * k.lanes)
        if self.width == k.lanes:
            with k.loop(bulk, step=vectors * k.lanes) as at:
                compute(at, vectors)
        with self.each_vector(bulk) as at:
            compute(at, 1)

    def fold(
        self,
        load: Callable[[Value], Value],
        combine: Callable[[Value, Value], Value],
        neutral: Value,
        chains: int = 4,
    ) -> Value:
        """Combine the whole row, each element once, into every lane. Several chains hide the latency."""
        k, lane = self.k, self.lane()
        if self.width < k.lanes:
            return k.across(k.select(self._is_inside(), load(k.index(0)), neutral), combine)
        totals = [neutral] * chains
        bulk = self.length & -(chains * k.lanes)
        with k.loop(bulk, step=chains * k.lanes, carry=totals) as at:
            totals[:] = [combine(total, load(at + chain * k.lanes)) for chain, total in enumerate(totals)]
        with k.loop(self.length, start=bulk, step=k.lanes, carry=totals) as at:
            moved = k.at_most(at, self.length - k.lanes)
            is_new = lane >= k.spread((at - moved).cast("trunc", INT32))
            totals[0] = combine(totals[0], k.select(is_new, load(moved), neutral))
        while len(totals) > 1:
            totals = [combine(a, b) for a, b in zip(totals[::2], totals[1::2], strict=True)]
        return k.across(totals[0], combine)

    def lane(self) -> Value:
        """Each lane's number, as int32."""
        return self.k.wrap(ir.Constant(ir.VectorType(INT32, self.k.lanes), list(range(self.k.lanes))))


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}.p0"


def narrowed(k: Builder, x: Value) -> Value:
    """A float vector, rounded to the kernel's type if it is wider."""
    return x if x.raw.type == k.vector else x.cast("fptrunc", k.vector.element)


def compare(k: Builder, relation: str, a: Value, b: Value) -> Value:
    """Of values of the builder's type, which may be unsigned."""
    instruction = {"f": k.ir.fcmp_ordered, "i": k.ir.icmp_signed}.get(k.dtype.kind, k.ir.icmp_unsigned)
    return k.wrap(instruction(relation, a.raw, b.raw))


def maximum(k: Builder, a: Value, b: Value) -> Value:
    """NaN if either is."""
    larger = k.select(compare(k, "<", a, b), b, a)
    return k.select(b.differs(b), b, larger) if a.is_float else larger


def minimum(k: Builder, a: Value, b: Value) -> Value:
    """NaN if either is."""
    smaller = k.select(compare(k, ">", a, b), b, a)
    return k.select(b.differs(b), b, smaller) if a.is_float else smaller


def combiner(k: Builder, name: str) -> tuple[Callable[[Value, Value], Value], Value]:
    """The function of a reduction, and the value that it leaves unchanged."""
    is_float = k.dtype.kind == "f"
    if name == "max":
        return lambda a, b: maximum(k, a, b), k.splat(-np.inf if is_float else np.iinfo(k.dtype).min)
    if name == "min":
        return lambda a, b: minimum(k, a, b), k.splat(np.inf if is_float else np.iinfo(k.dtype).max)
    return lambda a, b: a + b, k.splat(0)
