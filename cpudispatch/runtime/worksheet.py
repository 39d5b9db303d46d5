"""Works out symbolic sizes in a call.

A worksheet is a block of words, and a list of instructions that fill some of them in from the symbols. Each
call does that natively, on a copy of its own. A program keeps there the records that hold sizes, so its
drivers see plain integers.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.symbols import Atom, Guard, Size, atom_of
from .native import Driver, Record, fields, helper, pointer

# An instruction is four words: one of these, the word to write, and two operands. An operand is the number
# of a word, except where a name says "number".
_ADD_NUMBER, _TIMES_NUMBER, _ADD, _TIMES, _QUOTIENT, _REMAINDER, _LEAST, _NEGATIVE, _INSIDE, _NOT = range(10)
_BINARY = {"quotient": _QUOTIENT, "remainder": _REMAINDER, "least": _LEAST}
# The first words: the number 0, the copy's own address, and whether a guard has failed. The symbols follow.
_ZERO, _ADDRESS, FAILED, _FIRST_SYMBOL = range(4)

_SHEET = fields("template words symbols code instructions")


@helper
def _execute(address: int, instructions: int, count: int) -> None:
    words, code = pointer(address, np.int64), pointer(instructions, np.int64)
    for at in range(0, 4 * count, 4):
        operation, target, a, b = code[at], code[at + 1], code[at + 2], code[at + 3]
        if operation == _ADD_NUMBER:
            words[target] = words[a] + b
        elif operation == _TIMES_NUMBER:
            words[target] = words[a] * b
        elif operation == _ADD:
            words[target] = words[a] + words[b]
        elif operation == _TIMES:
            words[target] = words[a] * words[b]
        elif operation == _QUOTIENT:
            words[target] = words[a] // words[b] if words[b] else 0
        elif operation == _REMAINDER:
            words[target] = words[a] % words[b] if words[b] else 0
        elif operation == _LEAST:
            words[target] = min(words[a], words[b])
        elif operation == _NEGATIVE:
            words[target] = words[a] < 0
        elif not a <= words[target] <= b if operation == _INSIDE else words[target] == a:
            words[FAILED] = 1


def _fill(sheet: Record, address: int, values: int) -> None:
    words, template = pointer(address, np.int64), pointer(sheet.template, np.int64)
    for i in range(sheet.words):
        words[i] = template[i]
    words[_ADDRESS] = address
    for i in range(sheet.symbols):
        words[_FIRST_SYMBOL + i] = pointer(values, np.int64)[i]
    _execute(address, sheet.code, sheet.instructions)


fill = Driver(_fill, _SHEET, None, None)
_FILL = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)


class Worksheet:
    """Is written by one thread, then finished, and then filled in by any number."""

    def __init__(self, symbols: Sequence[Size]) -> None:
        self._words = [0] * (_FIRST_SYMBOL + len(symbols))
        self._code: list[int] = []
        self._symbols = list(symbols)
        # Where each atom and size is. Sizes are kept, so that their tokens stay theirs.
        self._places: dict[Any, int] = {atom_of(item): _FIRST_SYMBOL + i for i, item in enumerate(symbols)}
        self._kept: list[Any] = []

    def append(self, words: Sequence[Any]) -> int:
        """Add words, each an int or a size. Gives the number of the first."""
        start = len(self._words)
        self._words += words
        for place, word in enumerate(words, start):
            if type(word) is Size:
                self.put(place, word)
        return start

    def put(self, place: int, size: Size) -> None:
        constant = size.terms.get((), 0)
        self._words[place] = 0
        source = self._place(size - constant)
        self._code += _ADD_NUMBER, place, source, constant

    def point(self, place: int, target: int) -> None:
        """Have a word hold the address of another."""
        self._code += _ADD_NUMBER, place, _ADDRESS, 8 * target

    def require(self, guard: Guard) -> None:
        """Have the word `FAILED` set unless the guard is met."""
        place = self._place(guard.size)
        self._code += _INSIDE, place, max(guard.lower, -(2**63)), min(guard.upper, 2**63 - 1)
        for number in guard.excluded:
            self._code += _NOT, place, number, 0

    def finish(self) -> None:
        template, code = np.array(self._words, np.int64), np.array(self._code, np.int64)
        addresses = template.ctypes.data, len(template), len(self._symbols), code.ctypes.data, len(code) // 4
        record = np.array(addresses, _SHEET)
        self._kept = [template, code, record, fill.code]
        self._words, self._code, self._places = [], [], {}
        self.words, self.nbytes = len(template), template.nbytes + code.nbytes
        self._record, self._fill = record.ctypes.data, _FILL(fill.code.address)

    def fill(self, address: int, values: Sequence[int]) -> None:
        """Write the filled-in copy to `address`, for these values of the symbols."""
        self._fill(self._record, address, (ctypes.c_int64 * len(self._symbols))(*values))

    def filled(self, values: Sequence[int]) -> Any:
        """A filled-in copy, which gives ints and lists of them when it is indexed."""
        words = (ctypes.c_int64 * self.words)()
        self.fill(ctypes.addressof(words), values)
        return words

    def _emit(self, operation: int, a: int, b: int) -> int:
        self._code += operation, len(self._words), a, b
        self._words.append(0)
        return len(self._words) - 1

    def _place(self, x: Any) -> int:
        key = x.token if type(x) is Size else x
        if key not in self._places:
            self._places[key] = self._compute(x)
            self._kept.append(x)
        return self._places[key]

    def _compute(self, x: Any) -> int:
        if isinstance(x, Atom):
            if not x.operands:
                raise LookupError(f"the symbol {x.name} has no value here")
            if x.name in _BINARY:
                return self._emit(_BINARY[x.name], *map(self._place, x.operands))
            test, if_negative, otherwise = x.operands
            is_negative = self._emit(_NEGATIVE, self._place(test), 0)
            change = self._emit(_TIMES, is_negative, self._place(if_negative - otherwise))
            return self._emit(_ADD, change, self._place(otherwise))
        if type(x) is not Size:
            return self.append([x])
        total = _ZERO
        for monomial, factor in x.terms.items():
            if monomial:
                term = self._place(monomial[0])
                for atom in monomial[1:]:
                    term = self._emit(_TIMES, term, self._place(atom))
                term = term if factor == 1 else self._emit(_TIMES_NUMBER, term, factor)
                total = term if total == _ZERO else self._emit(_ADD, total, term)
        return self._emit(_ADD_NUMBER, total, x.terms[()]) if () in x.terms else total
