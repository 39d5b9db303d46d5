"""What is known of symbols while a plan is made: their ranges, and the guards that questions have left."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .buckets import Range
from .formulas import (
    OPERATIONS,
    Atom,
    Size,
    active_scope,
    atom_of,
    from_terms,
    serial_numbers,
    symbols_in,
    term_order,
    terms_of,
)


class Undecided(LookupError):
    """The answer depends on a symbol that has no value yet."""


@dataclass
class Guard:
    """`size` is from `lower` to `upper`, and none of `excluded`."""

    size: Size
    lower: int
    upper: int
    excluded: set[int] = field(default_factory=set)

    def admits(self, value: int) -> bool:
        return self.lower <= value <= self.upper and value not in self.excluded


class Valuation:
    """Sizes as numbers, for one value of each symbol."""

    def __init__(self, values: Iterable[tuple[Size, int]]) -> None:
        self._known: dict[Any, int] = {atom_of(symbol): value for symbol, value in values}

    def add(self, symbol: Size, value: int) -> None:
        self._known[atom_of(symbol)] = value

    def __call__(self, x: Any) -> Any:
        """The value of a size, or of a tuple of them at any depth. Anything else stays as it is."""
        if type(x) is not Size:
            return tuple(map(self, x)) if type(x) is tuple else x
        value = self._known.get(x.token)
        if value is None:
            terms = (math.prod(map(self._factor, term), start=factor) for term, factor in x.terms.items())
            value = self._known[x.token] = sum(terms)
        return value

    def _factor(self, atom: Atom) -> int:
        if atom not in self._known:
            if not atom.operands:
                raise Undecided(f"the symbol {atom.name} has no value here")
            self._known[atom] = OPERATIONS[atom.name](*map(self, atom.operands))
        return self._known[atom]


class Scope:
    """The ranges of some symbols, and the guards that were left while this was the thread's scope."""

    def __init__(self, ranges: Mapping[Any, Range] | Iterable[tuple[Any, Range]] = ()) -> None:
        self.serial = next(serial_numbers)
        self.ranges: list[tuple[Size, Range]] = []
        self.example, self.value = Valuation(()), Valuation(())
        self._bounds: dict[Any, tuple[int, int]] = {}
        self._guards: dict[object, Guard] = {}
        self._entries: list[Any] = []
        self._aliases: dict[Atom, Any] = {}  # what guards have shown an atom to be equal to
        self._zeros: dict[object, bool] = {}  # the answers of `is_surely_zero` since a guard last changed
        self.results: dict[Any, Any] = {}  # of the functions that are `remembered_in_scope`
        for item in ranges.items() if isinstance(ranges, Mapping) else ranges:
            self.declare(*item)

    def declare(self, symbol: Size, known: Range) -> None:
        self.ranges.append((symbol, known))
        self._bounds[atom_of(symbol)] = known.lower, known.upper
        self.example.add(symbol, known.example)
        if known.value is not None:
            self.value.add(symbol, known.value)

    def assume(self, guard: Guard) -> None:
        """Take over a guard of another scope, whose work this one goes on with."""
        own = self._guard(guard.size)
        self._zeros.clear()
        own.lower, own.upper = max(own.lower, guard.lower), min(own.upper, guard.upper)
        own.excluded |= {number for number in guard.excluded if own.lower <= number <= own.upper}
        if own.lower == own.upper:
            self._fix(own, own.lower)

    def fit_example(self) -> None:
        """Where a guard rules the example out as too small, as a large kernel does, take the largest sizes.

        Call it before any choice is made for the example.
        """
        largest = Valuation((symbol, known.upper) for symbol, known in self.ranges)
        short = [g.size for g in self.guards if self.example(g.size) < g.lower <= largest(g.size) <= g.upper]
        moved = symbols_in(short)
        self.results.clear()
        self.example = Valuation(
            (symbol, known.upper if atom_of(symbol) in moved else known.example)
            for symbol, known in self.ranges
        )

    def narrowed(self, x: Any) -> tuple[int, int]:
        """As `bounds`, but with what the guards so far say about `x` or its multiples."""
        if type(x) is not Size:
            return x, x
        core, factor, constant = x.split()
        guard = self._guard(core)
        ends = guard.lower * factor + constant, guard.upper * factor + constant
        return min(ends), max(ends)

    def is_surely_zero(self, x: Size) -> bool:
        """Whether the ranges and the guards so far show it."""
        if x.token not in self._zeros:
            low, high = self.narrowed(x)
            if low < high and low <= 0 <= high and self._aliases:
                low, high = self.narrowed(self._renamed(x))
            self._zeros[x.token] = low == high == 0
        return self._zeros[x.token]

    def _renamed(self, x: Any) -> Any:
        if type(x) is not Size or not any(atom in self._aliases for term in x.terms for atom in term):
            return x
        total = 0
        for term, factor in x.terms.items():
            for atom in term:
                factor *= self._aliases[atom] if atom in self._aliases else from_terms({(atom,): 1})
            total += factor
        return total

    def _fix(self, guard: Guard, number: int) -> None:
        """Narrow a guard to one number. If that tells what one of its atoms is, the atom gets an alias."""
        guard.lower = guard.upper = number
        self._zeros.clear()
        zero = self._renamed(guard.size - number)
        terms = terms_of(zero)
        for term in sorted(terms, key=term_order, reverse=True):
            if len(term) == 1 and abs(terms[term]) == 1 and sum(term[0] in other for other in terms) == 1:
                self._aliases[term[0]] = from_terms({term: 1}) - zero * terms[term]
                self._aliases = {atom: self._renamed(alias) for atom, alias in self._aliases.items()}
                return

    def __enter__(self) -> Scope:
        self._entries.append(active_scope.set(self))
        return self

    def __exit__(self, *error: object) -> None:
        active_scope.reset(self._entries.pop())

    @property
    def symbols(self) -> list[Size]:
        return [symbol for symbol, _ in self.ranges]

    @property
    def guards(self) -> list[Guard]:
        """Those that say more than the ranges do."""
        guards = self._guards.values()
        return [g for g in guards if g.excluded or (g.lower, g.upper) != self.bounds(g.size)]

    def admits(self, values: Mapping[Any, int]) -> bool:
        """Whether these values of the symbols are in their ranges, and meet the guards."""
        value = Valuation(values.items())
        in_range = all(known.lower <= value(symbol) <= known.upper for symbol, known in self.ranges)
        return in_range and all(guard.admits(value(guard.size)) for guard in self.guards)

    def bounds(self, x: Any) -> tuple[int, int]:
        """Two numbers between which `x` lies, by the ranges alone. They need not be reached."""
        if type(x) is not Size:
            return x, x
        found = self._bounds.get(x.token)
        if found is None:
            low = high = 0
            for monomial, factor in x.terms.items():
                ends = [factor, factor]
                for atom in monomial:
                    ends = [end * other for end in (min(ends), max(ends)) for other in self._extent(atom)]
                low, high = low + min(ends), high + max(ends)
            found = self._bounds[x.token] = low, high
        return found

    def _extent(self, atom: Atom) -> tuple[int, int]:
        if atom not in self._bounds:
            if not atom.operands:
                raise LookupError(f"the symbol {atom.name} has no range here")
            self._bounds[atom] = _operation_bounds(atom.name, *map(self.bounds, atom.operands))
        return self._bounds[atom]

    def _guard(self, core: Size) -> Guard:
        guard = self._guards.get(core.token)
        if guard is None:
            guard = self._guards[core.token] = Guard(core, *self.bounds(core))
        return guard

    def is_negative(self, x: Size) -> bool:
        core, factor, constant = x.split()
        guard = self._guard(core)
        # The answer changes between `last` and the number after it.
        last = (-constant - 1) // factor if factor > 0 else constant // -factor
        if guard.lower <= last < guard.upper:
            self._zeros.clear()
            if self.value(core) <= last:
                guard.upper = last
            else:
                guard.lower = last + 1
        return (guard.upper <= last) == (factor > 0)

    def is_zero(self, x: Size) -> bool:
        core, factor, constant = x.split()
        guard, root = self._guard(core), -constant // factor
        if constant % factor or not guard.admits(root):
            return False
        if guard.lower < guard.upper:
            if self.value(core) != root:
                guard.excluded.add(root)
                return False
            self._fix(guard, root)
        return True

    def pin(self, x: Size) -> int:
        core, factor, constant = x.split()
        guard = self._guard(core)
        if guard.lower < guard.upper:
            self._fix(guard, self.value(core))
        return guard.lower * factor + constant


def _operation_bounds(name: str, a: tuple[int, int], b: tuple[int, int], *c: Any) -> tuple[int, int]:
    if name == "least":
        return min(a[0], b[0]), min(a[1], b[1])
    if name == "if_negative":
        return b if a[1] < 0 else c[0] if a[0] >= 0 else (min(b[0], c[0][0]), max(b[1], c[0][1]))
    if name == "remainder":
        if b[0] == b[1] > 0 and a[0] // b[0] == a[1] // b[0]:
            return a[0] % b[0], a[1] % b[0]
        return min(b[0] + 1, 0), max(b[1] - 1, 0) if a[0] < 0 else min(max(b[1] - 1, 0), a[1])
    divisors = [divisor for divisor in (*b, -1, 0, 1) if b[0] <= divisor <= b[1]]
    quotients = [OPERATIONS[name](end, divisor) for end in a for divisor in divisors]
    return min(quotients), max(quotients)


def current_scope() -> Scope:
    return active_scope.get()
