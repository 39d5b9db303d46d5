"""What an expression of a driver stands for while it is translated.

An integer or a truth value is an LLVM value of 64 bits, or Python's `int` if it is a constant. A tuple is a
Python tuple of values. Memory is `Addressed`. Anything else, such as a record's layout, is the object
itself. An LLVM value may carry `bounds`, the least and the most that it can be.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir

INT = ir.IntType(64)
LOWEST, HIGHEST = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class Addressed:
    """A record or an array at an address. A pointer is an array of no stated length."""

    address: ir.Value
    dtype: np.dtype

    def field(self, b: ir.IRBuilder, name: str) -> "Addressed":
        fields: Any = self.dtype.fields or {}
        if name not in fields:
            raise TypeError(f"the record has no field {name!r}")
        dtype, offset = fields[name]
        return Addressed(b.add(self.address, INT(offset)), dtype)

    def element(self, b: ir.IRBuilder, index: Any) -> "Addressed":
        if not self.dtype.shape:
            raise TypeError("only a pointer, an array or a tuple can be indexed")
        dtype = np.dtype((self.dtype.base, self.dtype.shape[1:]))
        if length := self.dtype.shape[0]:
            least, most = bounds(index)
            if most < -length or least >= length:
                raise TypeError(f"the index is outside an array of {length}")
            index = from_the_start(b, index, length)
        return Addressed(b.add(self.address, b.mul(word(index), INT(dtype.itemsize))), dtype)

    def load(self, b: ir.IRBuilder) -> Any:
        """The integer here. A record or an array stays where it is."""
        if self.dtype.kind == "V":
            return self
        found = b.load(self._pointer(b), align=1)
        return b.sext(found, INT) if self.dtype.kind == "i" else b.zext(found, INT)

    def store(self, b: ir.IRBuilder, value: Any) -> None:
        pointer = self._pointer(b)
        if self.dtype.kind == "b":
            value = b.zext(truth(b, value), INT)
        b.store(b.trunc(word(value), pointer.type.pointee), pointer, align=1)

    def _pointer(self, b: ir.IRBuilder) -> ir.Value:
        if self.dtype.kind not in "iub" or not self.dtype.isnative:
            raise TypeError(f"a driver reads and writes only integers, not {self.dtype}")
        return b.inttoptr(self.address, ir.IntType(8 * self.dtype.itemsize).as_pointer())


def is_word(value: Any) -> bool:
    return isinstance(value, int | np.int64 | ir.Value)


def word(value: Any) -> ir.Value:
    if not is_word(value):
        raise TypeError(f"expected an integer, got {type(value).__name__}")
    if isinstance(value, ir.Value):
        return value
    if not LOWEST <= value <= HIGHEST:
        raise TypeError(f"a constant of {value.bit_length() + 1} bits does not fit in 64")
    return bounded(INT(int(value)), int(value), int(value))


def bounds(value: Any) -> tuple[int, int]:
    return getattr(word(value), "bounds", (LOWEST, HIGHEST))


def bounded(value: ir.Value, least: int, most: int) -> ir.Value:
    """Note the bounds of a new value, unless it may have wrapped."""
    if LOWEST <= least and most <= HIGHEST:
        value.bounds = least, most
    return value


def from_the_start(b: ir.IRBuilder, index: Any, length: int) -> ir.Value:
    """An index that may count from the end."""
    index = word(index)
    if bounds(index)[0] >= 0:
        return index
    return b.select(b.icmp_signed("<", index, INT(0)), b.add(index, INT(length)), index)


def truth(b: ir.IRBuilder, value: Any) -> ir.Value:
    return b.icmp_signed("!=", word(value), INT(0))


def items(b: ir.IRBuilder, value: Any) -> tuple[Any, ...]:
    """What unpacking gives."""
    if isinstance(value, Addressed) and value.dtype.itemsize and value.dtype.shape:
        return tuple(value.element(b, index).load(b) for index in range(value.dtype.shape[0]))
    if not isinstance(value, tuple):
        raise TypeError("only a tuple or an array can be unpacked")
    return value


class Variable:
    """Holds values of the form of its first, in stack slots that LLVM turns into registers.

    It `keeps_bounds` only if every store is translated before the first load.
    """

    def __init__(self, b: ir.IRBuilder, what: str = "a value", *, keeps_bounds: bool = True) -> None:
        self._b, self._what, self._keeps_bounds = b, what, keeps_bounds
        self._stored: list[list[ir.Value]] = []
        self._form: Any = None
        self._slots: list[ir.Value] | None = None

    def store(self, value: Any) -> None:
        words: list[ir.Value] = []
        form = _form_of(value, words)
        if self._slots is None:
            entry = ir.IRBuilder()
            entry.position_at_start(self._b.function.entry_basic_block)
            self._form, self._slots = form, [entry.alloca(INT) for _ in words]
            self._b.position_at_end(self._b.block)  # which may have grown
        if form != self._form:
            raise TypeError(f"{self._what} must keep one type")
        self._stored.append(words)
        for slot, each in zip(self._slots, words, strict=True):
            self._b.store(each, slot)

    def load(self) -> Any:
        words = [self._b.load(slot) for slot in self._slots or ()]
        if self._keeps_bounds:
            for loaded, *stored in zip(words, *self._stored, strict=True):
                least, most = zip(*map(bounds, stored), strict=True)
                bounded(loaded, min(least), max(most))
        return _filled(self._form, iter(words))


def is_constant(value: Any) -> bool:
    """Whether no part of the value waits for the run."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return (
        all(map(is_constant, value))
        if isinstance(value, tuple)
        else not isinstance(value, Addressed | ir.Value)
    )


@dataclass(frozen=True, eq=False)
class _Fixed:
    """A part of a form that is no integer. Objects that are merely equal may still differ in use."""

    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Fixed) or type(self.value) is not type(other.value):
            return False
        return (
            self.value is other.value or isinstance(self.value, str | np.dtype) and self.value == other.value
        )


def _form_of(value: Any, words: list[ir.Value]) -> Any:
    """The value without the integers in it, which go to `words`."""
    if type(value) is tuple:
        return tuple(_form_of(item, words) for item in value)
    if isinstance(value, Addressed):
        return replace(value, address=_form_of(value.address, words))
    if not is_word(value):
        return _Fixed(value)
    words.append(word(value))
    return ...


def _filled(form: Any, words: Any) -> Any:
    if isinstance(form, tuple):
        return tuple(_filled(item, words) for item in form)
    if isinstance(form, Addressed):
        return replace(form, address=next(words))
    return next(words) if form is ... else form and form.value
