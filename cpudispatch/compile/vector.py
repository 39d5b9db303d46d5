"""The vector layer: arithmetic, memory and loops for kernel generators, over llvmlite's IRBuilder.

A `Builder` writes one function for one instruction set and one element type. Its vectors always have
`lanes` elements. Addresses, offsets and strides count bytes, and nothing is assumed to be aligned.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from ..base.dtypes import is_half
from ..machine.isa import Isa
from . import half
from .value import INDEX, INT32, POINTER, Value, element_type

# How many lanes of a vector are in use. One that is known only at run time may lie outside the vector.
Count = int | Value


def _flatten(nested: Any) -> list[Value]:
    if isinstance(nested, list):
        return [value for part in nested for value in _flatten(part)]
    return [nested]


def _nest(values: Iterator[Value], like: Any) -> Any:
    return [_nest(values, part) for part in like] if isinstance(like, list) else next(values)


class Builder:
    """One kernel under construction."""

    def __init__(self, isa: Isa, dtype: np.dtype, name: str) -> None:
        self.isa = isa
        self.dtype = dtype
        self.itemsize = dtype.itemsize
        self.lanes = isa.lanes(dtype)
        self.vector_bytes = isa.vector_bytes
        self.vector = ir.VectorType(element_type(dtype), self.lanes)
        self.module = ir.Module()
        self.ir = ir.IRBuilder()
        self._name = name

    def arguments(self, pointers: int, integers: int = 0, *, returns: bool = False) -> list[Value]:
        """Begin the function. It takes addresses, then 64-bit integers; with `returns`, end with `give`."""
        signature = ir.FunctionType(
            INDEX if returns else ir.VoidType(), [POINTER] * pointers + [INDEX] * integers
        )
        function = ir.Function(self.module, signature, self._name)
        function.attributes.add("nounwind")
        self.ir = ir.IRBuilder(function.append_basic_block())
        return [self.wrap(argument) for argument in function.args]

    def give(self, result: Value) -> None:
        """Return an integer or a condition to the caller."""
        self.ir.ret(self.ir.zext(result.raw, INDEX))

    def finish(self) -> str:
        """End the function and return its module as text."""
        if not self.ir.block.is_terminated:
            self.ir.ret_void()
        return str(self.module)

    def widened(self, factor: int) -> Builder:
        """A builder of the same function whose vectors are `factor` registers long."""
        return self.with_lanes(factor * self.lanes)

    def with_lanes(self, lanes: int) -> Builder:
        """A builder of the same function whose vectors have this many lanes."""
        other = copy.copy(self)
        other.lanes, other.vector_bytes = lanes, lanes * self.vector_bytes // self.lanes
        other.vector = ir.VectorType(self.vector.element, lanes)
        return other

    # Values

    def wrap(self, raw: Any) -> Value:
        return Value(self.ir, raw)

    def index(self, number: Value | int) -> Value:
        """A 64-bit integer."""
        return number if isinstance(number, Value) else self.wrap(INDEX(number))

    def splat(self, number: float) -> Value:
        """A vector with this constant in every lane."""
        return self.wrap(self.vector(ir.Undefined)).like(number)

    def intrinsic(self, name: str, result: Any, *operands: Value) -> Value:
        """Call an LLVM intrinsic. One that the target lacks ends the process, so ask the ISA record first."""
        signature = ir.FunctionType(result, [operand.raw.type for operand in operands])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.wrap(self.ir.call(function, [operand.raw for operand in operands]))

    def unary(self, name: str, x: Value) -> Value:
        """An LLVM intrinsic of one float vector that every target has: "fabs" or "sqrt"."""
        return self.intrinsic(f"llvm.{name}.v{self.lanes}f{8 * self.itemsize}", self.vector, x)

    def copy_sign(self, size: Value, sign: Value) -> Value:
        return self.intrinsic(f"llvm.copysign.v{self.lanes}f{8 * self.itemsize}", self.vector, size, sign)

    def fma(self, a: Value, b: Value | float, c: Value | float) -> Value:
        """a * b + c, in one instruction where the target has it."""
        if not a.is_float:
            return a * b + c
        name = f"llvm.fmuladd.v{self.lanes}f{8 * self.itemsize}"
        return self.intrinsic(name, self.vector, a, a.like(b), a.like(c))

    def select(self, condition: Value, a: Value, b: Value | float) -> Value:
        return self.wrap(self.ir.select(condition.raw, a.raw, a.like(b).raw))

    def at_least(self, x: Value, low: Value | float) -> Value:
        """The larger of the two. A NaN in `x` stays."""
        return self.select(x < low, x.like(low), x)

    def at_most(self, x: Value, high: Value | float) -> Value:
        """The smaller of the two. A NaN in `x` stays."""
        return self.select(x > high, x.like(high), x)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        """The vector whose lane i is lane `picks[i]` of `a` followed by `b`."""
        mask = ir.Constant(ir.VectorType(INT32, len(picks)), list(picks))
        return self.wrap(self.ir.shuffle_vector(a.raw, b.raw, mask))

    def join(self, parts: list[Value], size: int) -> Value:
        """One vector from the first `size` lanes of each part. Their number is a power of two."""
        parts = [self.shuffle(part, part, range(size)) for part in parts]
        while len(parts) > 1:
            size *= 2
            parts = [self.shuffle(a, b, range(size)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def across(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes of `x`, and give the result in every lane."""
        for distance in (32, 16, 8, 4, 2, 1):
            if distance < self.lanes:
                x = combine(x, self.shuffle(x, x, [lane ^ distance for lane in range(self.lanes)]))
        return x

    def any(self, condition: Value) -> Value:
        """Whether a comparison of vectors holds in some lane."""
        return self.wrap(self.ir.bitcast(condition.raw, ir.IntType(self.lanes))).differs(0)

    # Memory

    def read(self, address: Value, kind: Any) -> Value:
        """Load a value of an LLVM type, unconverted."""
        return self.wrap(self.ir.load(address.raw, align=1, typ=kind))

    def write(self, value: Value, address: Value) -> None:
        """Store a value, unconverted."""
        self.ir.store(value.raw, address.raw, align=1)

    def load_index(self, address: Value) -> Value:
        return self.read(address, INDEX)

    def load_pointer(self, address: Value) -> Value:
        return self.read(address, POINTER)

    def load(self, address: Value, count: Count | None = None, dtype: np.dtype | None = None) -> Value:
        """Load `count` elements stored as `dtype`. Further lanes are zero, and are not read."""
        count = self.lanes if count is None else count
        dtype = self.dtype if dtype is None else dtype
        if isinstance(count, Value):
            zeros = self.wrap(ir.VectorType(element_type(dtype), self.lanes)(None))
            name = f"llvm.masked.load.v{self.lanes}{zeros.raw.type.element.intrinsic_name}.p0"
            return self.convert(
                self.intrinsic(name, zeros.raw.type, address, *self._mask(count), zeros), dtype
            )
        stored = self.read(address, ir.VectorType(element_type(dtype), count))
        if count < self.lanes:
            stored = self.shuffle(stored, stored.like(0), [min(lane, count) for lane in range(self.lanes)])
        return self.convert(stored, dtype)

    def broadcast(self, address: Value, dtype: np.dtype | None = None) -> Value:
        """Load one element into every lane."""
        dtype = self.dtype if dtype is None else dtype
        return self.convert(self.spread(self.read(address, element_type(dtype))), dtype)

    def spread(self, scalar: Value) -> Value:
        """A vector with `scalar` in every lane."""
        empty = ir.VectorType(scalar.raw.type, self.lanes)(ir.Undefined)
        first = self.wrap(self.ir.insert_element(empty, scalar.raw, INT32(0)))
        return self.shuffle(first, first, [0] * self.lanes)

    def store(
        self, x: Value, address: Value, count: Count | None = None, dtype: np.dtype | None = None
    ) -> None:
        """Store the first `count` lanes as `dtype`, which is the kernel's own type or a 16-bit float."""
        if dtype is not None and dtype != self.dtype:
            x = half.narrow(x, dtype, self.isa)
        if isinstance(count, Value):  # a masked store is slow on some CPUs, even with every lane on
            with self.when(count >= self.lanes):
                self.write(x, address)
            with self.when((count < self.lanes) & (count > 0)):
                name = f"llvm.masked.store.v{self.lanes}{x.raw.type.element.intrinsic_name}.p0"
                self.intrinsic(name, ir.VoidType(), x, address, *self._mask(count))
        else:
            self.write(
                x if count is None or count >= self.lanes else self.shuffle(x, x, range(count)), address
            )

    def _mask(self, count: Value) -> tuple[Value, Value]:
        """The alignment and the lanes of a masked access."""
        numbers = self.wrap(ir.VectorType(INT32, self.lanes)(list(range(self.lanes))))
        return self.wrap(INT32(1)), numbers < self.spread(count.cast("trunc", INT32))

    def convert(self, x: Value, dtype: np.dtype) -> Value:
        """Widen a vector that was stored as `dtype` to the kernel's type."""
        if is_half(dtype):
            x = half.widen(x, dtype, self.isa)
        if x.raw.type == self.vector:
            return x
        if x.is_float:
            return self.wrap(
                (self.ir.fpext if self.dtype.kind == "f" else self.ir.fptosi)(x.raw, self.vector)
            )
        signed = dtype.kind == "i"
        if self.dtype.kind == "f":
            return self.wrap((self.ir.sitofp if signed else self.ir.uitofp)(x.raw, self.vector))
        return self.wrap((self.ir.sext if signed else self.ir.zext)(x.raw, self.vector))

    def prefetch(self, address: Value, *, level: int = 1) -> None:
        """Ask for a cache line, into L1 or L2. Any address is allowed."""
        hints = [self.wrap(INT32(hint)) for hint in (0, 4 - level, 1)]
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), address, *hints)

    def local(self, size: int) -> Value:
        """The address of `size` bytes on the stack, aligned to a vector. Call it before any loop."""
        memory = self.ir.alloca(ir.IntType(8), size)
        memory.align = self.vector_bytes
        memory.type = POINTER
        return self.wrap(memory)

    def counts(self, elements: int) -> list[int]:
        """How many lanes each vector uses when `elements` are split into vectors."""
        return [min(self.lanes, elements - start) for start in range(0, elements, self.lanes)]

    # Control. `carry` is a list, perhaps of lists, of the values that a block changes. Assign to its
    # elements inside the block; afterwards it holds their final values.

    @contextmanager
    def loop(
        self,
        stop: Value | int,
        *,
        start: Value | int = 0,
        step: Value | int = 1,
        carry: list[Any] | None = None,
    ) -> Iterator[Value]:
        """`for i in range(start, stop, step)`, with a positive step."""
        carry = [] if carry is None else carry
        first = self.index(start)
        with self.when(first < stop, carry=carry):
            before, body = self.ir.block, self.ir.append_basic_block()
            self.ir.branch(body)
            self.ir.position_at_end(body)
            i, *carried = self._merge([first, *_flatten(carry)], before)
            carry[:] = _nest(iter(carried), carry)
            yield i
            following = i + step
            self._repeat(body, following < stop, [i, *carried], [following, *_flatten(carry)])

    @contextmanager
    def while_nonzero(self, carry: list[Any]) -> Iterator[None]:
        """`while carry[-1] != 0`."""
        with self.when(carry[-1].differs(0), carry=carry):
            before, body = self.ir.block, self.ir.append_basic_block()
            self.ir.branch(body)
            self.ir.position_at_end(body)
            carried = self._merge(_flatten(carry), before)
            carry[:] = _nest(iter(carried), carry)
            yield
            self._repeat(body, carry[-1].differs(0), carried, _flatten(carry))

    def _repeat(self, body: Any, condition: Value, phis: list[Value], values: list[Value]) -> None:
        """End a loop."""
        for phi, value in zip(phis, values, strict=True):
            phi.raw.add_incoming(value.raw, self.ir.block)
        after = self.ir.append_basic_block()
        self.ir.cbranch(condition.raw, body, after)
        self.ir.position_at_end(after)

    @contextmanager
    def when(
        self, condition: Value, *, carry: list[Any] | None = None, is_rare: bool = False
    ) -> Iterator[None]:
        """`if condition`. A block that `is_rare` is laid out of the way."""
        carry = [] if carry is None else carry
        unchanged = _flatten(carry)
        before, body, after = self.ir.block, self.ir.append_basic_block(), self.ir.append_basic_block()
        branch = self.ir.cbranch(condition.raw, body, after)
        if is_rare:
            branch.set_weights([1, 1000])
        self.ir.position_at_end(body)
        yield
        end = self.ir.block
        self.ir.branch(after)
        self.ir.position_at_end(after)
        merged = self._merge(unchanged, before)
        for phi, value in zip(merged, _flatten(carry), strict=True):
            phi.raw.add_incoming(value.raw, end)
        carry[:] = _nest(iter(merged), carry)

    def _merge(self, values: list[Value], origin: Any) -> list[Value]:
        phis = [self.ir.phi(value.raw.type) for value in values]
        for phi, value in zip(phis, values, strict=True):
            phi.add_incoming(value.raw, origin)
        return [self.wrap(phi) for phi in phis]


class Words:
    """A record of 64-bit words in memory, by name. They are loaded here, and those never used not at all."""

    def __init__(self, k: Builder, address: Value, names: str) -> None:
        self._words = {name: k.load_index(address + 8 * i) for i, name in enumerate(names.split())}

    def index(self, name: str) -> Value:
        return self._words[name]

    def pointer(self, name: str) -> Value:
        return self._words[name].cast("inttoptr", POINTER)


def typed(k: Builder, dtype: DTypeLike) -> Builder:
    """The same kernel, with as many lanes of another type."""
    twin = copy.copy(k)
    twin.dtype = np.dtype(dtype)
    twin.itemsize = twin.dtype.itemsize
    twin.vector = ir.VectorType(element_type(twin.dtype), k.lanes)
    return twin
