"""Shape programs, which work out symbolic sizes in a call.

A shape program is a block of words, and a list of instructions that fill some of them in from the symbols.
Each call does that natively, on a copy of its own. A program keeps there the records that hold sizes, so its
drivers see plain integers.
"""

from collections.abc import Sequence
from typing import Any

from ..base.symbols import Atom, Guard, Size, atom_of

# An instruction is four words: one of these, the word to write, and two operands. An operand is the number
# of a word, except where a name says "number".
ADD_NUMBER, TIMES_NUMBER, ADD, TIMES, QUOTIENT, REMAINDER, LEAST, NEGATIVE, INSIDE, NOT = range(10)
_BINARY = {"quotient": QUOTIENT, "remainder": REMAINDER, "least": LEAST}
# The first words: the number 0, the copy's own address, and whether a guard has failed. The symbols follow.
ZERO, ADDRESS, FAILED, FIRST_SYMBOL = range(4)


class ShapeProgram:
    """While it is being written."""

    def __init__(self, symbols: Sequence[Size]) -> None:
        self.words = [0] * (FIRST_SYMBOL + len(symbols))
        self.code: list[int] = []
        self.symbols = list(symbols)
        # Where each atom and size is. Sizes are kept, so that their tokens stay theirs.
        self._places: dict[Any, int] = {atom_of(item): FIRST_SYMBOL + i for i, item in enumerate(symbols)}
        self._kept: list[Any] = []

    def append(self, words: Sequence[Any]) -> int:
        """Add words, each an int or a size. Gives the number of the first."""
        start = len(self.words)
        self.words += words
        for place, word in enumerate(words, start):
            if type(word) is Size:
                self.put(place, word)
        return start

    def put(self, place: int, size: Size) -> None:
        self.words[place] = 0
        if (source := self._places.get(size.token)) is not None:
            self.code += ADD_NUMBER, place, source, 0
        else:
            constant = size.terms.get((), 0)
            source = self._place(size - constant)
            self.code += ADD_NUMBER, place, source, constant

    def increase(self, place: int, size: Size) -> None:
        """Add a size to what a word holds at the start."""
        source = self._place(size)
        self.code += ADD, place, place, source

    def point(self, place: int, target: int) -> None:
        """Have a word hold the address of another."""
        self.code += ADD_NUMBER, place, ADDRESS, 8 * target

    def require(self, guard: Guard) -> None:
        """Have the word `FAILED` set unless the guard is met."""
        place = self._place(guard.size)
        self.code += INSIDE, place, max(guard.lower, -(2**63)), min(guard.upper, 2**63 - 1)
        for number in guard.excluded:
            self.code += NOT, place, number, 0

    def _emit(self, operation: int, a: int, b: int) -> int:
        self.code += operation, len(self.words), a, b
        self.words.append(0)
        return len(self.words) - 1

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
            is_negative = self._emit(NEGATIVE, self._place(test), 0)
            change = self._emit(TIMES, is_negative, self._place(if_negative - otherwise))
            return self._emit(ADD, change, self._place(otherwise))
        if type(x) is not Size:
            return self.append([x])
        total = ZERO
        for monomial, factor in x.terms.items():
            if monomial:
                term = self._place(monomial[0])
                for atom in monomial[1:]:
                    term = self._emit(TIMES, term, self._place(atom))
                term = term if factor == 1 else self._emit(TIMES_NUMBER, term, factor)
                total = term if total == ZERO else self._emit(ADD, total, term)
        return self._emit(ADD_NUMBER, total, x.terms[()]) if () in x.terms else total
