"""Symbolic sizes: integers that are known only in a call, so that one plan serves many shapes.

A `Size` is a polynomial in symbols, quotients, remainders and minima. A `Scope` gives each symbol a range,
and the value of the call at hand. A comparison that the ranges do not decide is answered for that value, and
leaves a *guard*. What was worked out in a scope holds for all values that meet its guards.

>>> n = symbol("n")
>>> with Scope({n: bucket(47)}) as scope:
...     tiles = (n + 5) // 6
...     print(lower(tiles), example(tiles), upper(tiles), tiles > 4, n % 2 == 0)
6 10 11 True False
>>> [scope.admits({n: value}) for value in (47, 48, 49, 99)]
[True, False, True, False]

Whatever needs a plain number (`int`, `range`, `/`, `repr`) gets it, and *pins* the size with a guard. So code
that knows nothing of symbols stays right, and only serves fewer sizes. `least`, `most`, `choose`, `lower`,
`upper`, `example` and `surely_equal` leave no guard, and take ints too. The value at hand shows only through
guards, so no result depends on which call came first.

A *late* symbol has a range and no value, since a step of the call computes it. A question about it that the
range does not decide raises `Undecided`.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Monomial = tuple["Atom", ...]  # sorted by serial number; () is the constant term
Terms = dict[Monomial, int]

# Formulas are walked by recursion, and a product takes time for each pair of terms.
MAX_DEPTH, MAX_TERMS = 40, 256

_serial_numbers = itertools.count(1)
_SERIAL = operator.attrgetter("serial")
_scope: ContextVar[Scope] = ContextVar("scope")
# Equal formulas are one object.
_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

OPERATIONS: dict[str, Callable[..., int]] = {
    "quotient": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "least": min,
    "if_negative": lambda a, b, c: b if a < 0 else c,
}


class Undecided(LookupError):
    """The answer depends on a symbol that has no value yet."""


class Atom:
    """A factor of a term: one of `OPERATIONS` on sizes, or else a symbol of this name, with no operands."""

    __slots__ = ("__weakref__", "depth", "name", "operands", "serial")

    def __init__(self, name: str, operands: tuple[Any, ...] = ()) -> None:
        self.name, self.operands, self.serial = name, operands, next(_serial_numbers)
        self.depth: int = 1 + max(map(_depth, operands), default=0)


def _depth(x: Any) -> int:
    return max(atom.depth for term in x.terms for atom in term) if type(x) is Size else 0


def _remembered(function: Callable[[Any, Any], Any]) -> Callable[[Size, Any], Any]:
    """An operator on integers. A network repeats its layers, so most results have been worked out before."""

    def apply(self: Size, other: Any) -> Any:
        if type(other) is Size:
            key = function, other.token
        elif isinstance(other, int | np.integer):
            other = int(other)
            key = function, other
        elif isinstance(other, float | np.floating):
            return function(int(self), other)
        else:
            return NotImplemented
        result = self.results.get(key)
        if result is None:
            result = self.results[key] = function(self, other)
        return result

    return apply


def _terms(x: Any) -> Terms:
    return x.terms if type(x) is Size else {(): x} if x else {}


def _from_terms(terms: Terms) -> Any:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    key = frozenset(terms.items())
    size = _interned.get(key)
    if size is None:
        size = _interned[key] = Size(terms)
    return size


def _atom(name: str, *operands: Any) -> Size:
    key = (name, *(x.token if type(x) is Size else x for x in operands))
    atom = _interned.get(key)
    if atom is None:
        atom = _interned[key] = Atom(name, operands)
    return _from_terms({(atom,): 1})


def _is_pinned(a: Any, b: Any) -> bool:
    return isinstance(a, float | np.floating) or isinstance(b, float | np.floating)


def _sum(a: Any, b: Any, sign: int = 1) -> Any:
    if _is_pinned(a, b):
        return a + sign * b
    terms = dict(_terms(a))
    for monomial, factor in _terms(b).items():
        terms[monomial] = terms.get(monomial, 0) + sign * factor
    return _from_terms(terms)


def _product(a: Any, b: Any) -> Any:
    if _is_pinned(a, b):
        return a * b
    terms: Terms = {}
    for (left, p), (right, q) in itertools.product(_terms(a).items(), _terms(b).items()):
        monomial = tuple(sorted(left + right, key=_SERIAL))
        terms[monomial] = terms.get(monomial, 0) + p * q
    return _from_terms(terms)


def _rank(monomial: Monomial) -> tuple[int, list[int]]:
    return len(monomial), [atom.serial for atom in monomial]


def _exact_quotient(a: Any, b: Size) -> Any:
    """The polynomial whose product with `b` is `a`, or None."""
    leading, quotient = max(b.terms, key=_rank), 0
    while terms := _terms(a):
        monomial = max(terms, key=_rank)
        rest = list(monomial)
        for atom in leading:
            if atom not in rest:
                return None
            rest.remove(atom)
        if terms[monomial] % b.terms[leading]:
            return None
        part = _from_terms({tuple(rest): terms[monomial] // b.terms[leading]})
        quotient, a = quotient + part, a - part * b
    return quotient


def _quotient(a: Any, b: Any) -> Any:
    if _is_pinned(a, b):
        return a // b
    if type(b) is Size:
        exact = _exact_quotient(a, b)
        return _atom("quotient", a, b) if exact is None else exact
    if b < 0:
        return -a // -b
    whole = _from_terms({term: f // b for term, f in a.terms.items() if f % b == 0 or not term})
    rest = a - whole * b
    if type(rest) is not Size:
        return whole
    factors = [factor for monomial, factor in rest.terms.items() if monomial]
    if max(factors) < 0:
        return whole - (b - 1 - rest) // b
    if (common := math.gcd(b, *factors)) > 1:
        return whole + _from_terms({term: f // common for term, f in rest.terms.items()}) // (b // common)
    constant = rest.terms.get((), 0)
    inner = _lone_atom(rest - constant)
    divisor = inner.operands[1] if inner and inner.name == "quotient" else None
    if inner and type(divisor) is int and divisor * b < 2**32:  # a call works in int64
        return whole + (inner.operands[0] + constant * divisor) // (divisor * b)
    return whole + _atom("quotient", rest, b)


def _remainder(a: Any, b: Any) -> Any:
    if _is_pinned(a, b):
        return a % b
    if type(b) is Size:
        return _atom("remainder", a, b) if _exact_quotient(a, b) is None else 0
    rest = _from_terms({term: f if term else f % b for term, f in a.terms.items() if f % b})
    return _atom("remainder", rest, b) if type(rest) is Size else rest


def _lone_atom(size: Size) -> Atom | None:
    (monomial, factor), *others = size.terms.items()
    return monomial[0] if len(monomial) == 1 and factor == 1 and not others else None


def _comparison(plain: Callable[[Any, Any], Any], test: Callable[[Scope, Size], bool]) -> Any:
    def compare(self: Size, other: Any) -> Any:
        if type(other) is Size or isinstance(other, int | np.integer):
            difference = self - other
            return test(_scope.get(), difference) if type(difference) is Size else plain(difference, 0)
        return plain(int(self), other) if isinstance(other, float | np.floating) else NotImplemented

    return compare


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(int(self), *others)


class Size:
    """An integer as a formula. Make one from `symbol`. A formula with no symbol left in it is an int."""

    __slots__ = ("__weakref__", "results", "terms", "token")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.token = object()  # stands for the size in keys, since comparing sizes leaves guards
        self.results: dict[Any, Any] = {}

    __add__ = __radd__ = _remembered(_sum)
    __sub__ = _remembered(lambda a, b: _sum(a, b, -1))
    __rsub__ = _remembered(lambda a, b: _sum(b, a, -1))
    __mul__ = __rmul__ = _remembered(_product)
    __floordiv__ = _remembered(_quotient)
    __rfloordiv__ = _remembered(lambda a, b: _quotient(b, a))
    __mod__ = _remembered(_remainder)
    __rmod__ = _remembered(lambda a, b: _remainder(b, a))

    __lt__ = _comparison(operator.lt, lambda scope, x: scope.is_negative(x))
    __le__ = _comparison(operator.le, lambda scope, x: scope.is_negative(x - 1))
    __gt__ = _comparison(operator.gt, lambda scope, x: not scope.is_negative(x - 1))
    __ge__ = _comparison(operator.ge, lambda scope, x: not scope.is_negative(x))
    __eq__ = _comparison(operator.eq, lambda scope, x: scope.is_zero(x))
    __ne__ = _comparison(operator.ne, lambda scope, x: not scope.is_zero(x))

    __float__ = _pinning(float)
    __round__ = _pinning(round)
    __truediv__ = _pinning(operator.truediv)
    __rtruediv__ = _pinning(lambda a, b: b / a)
    __and__ = __rand__ = _pinning(operator.and_)
    __or__ = __ror__ = _pinning(operator.or_)
    __pow__ = _pinning(operator.pow)
    __format__ = _pinning(format)
    bit_length = _pinning(int.bit_length)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self: Any) -> Any:
        return most(self, -self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return not _scope.get().is_zero(self)

    def __index__(self) -> int:
        return _scope.get().pin(self)

    __int__ = __floor__ = __ceil__ = __index__

    def __hash__(self) -> int:
        # Another in each scope, so that no cache answers in one scope with what left its guards in another.
        scope = _scope.get(None)
        return hash((self.token, scope and scope.serial))

    def __repr__(self) -> str:
        return repr(int(self)) if _scope.get(None) else formula(self)

    def split(self) -> tuple[Size, int, int]:
        """`(core, factor, constant)`, of which this is `core * factor + constant`. Multiples share a core."""
        parts = self.results.get("split")
        if parts is None:
            varying = {monomial: factor for monomial, factor in self.terms.items() if monomial}
            common = math.gcd(*varying.values()) * (1 if varying[max(varying, key=_rank)] > 0 else -1)
            core = _from_terms({monomial: factor // common for monomial, factor in varying.items()})
            parts = self.results["split"] = core, common, self.terms.get((), 0)
        return parts


def symbol(name: str) -> Any:
    """A new symbol. Its name is only for people. To type checkers it may pass for an int."""
    return _from_terms({(Atom(name),): 1})


def atom_of(symbol: Size) -> Atom:
    return next(iter(symbol.terms))[0]


def formula(x: Any) -> str:
    """The size as text, such as `2*n + 1`."""

    def factor_text(atom: Atom) -> str:
        return f"{atom.name}({', '.join(map(formula, atom.operands))})" if atom.operands else atom.name

    terms = sorted(_terms(x).items(), key=lambda term: _rank(term[0]), reverse=True)
    texts = ["*".join([*[str(f)] * (f != 1 or not term), *map(factor_text, term)]) for term, f in terms]
    return " + ".join(texts) or "0"


class Range(NamedTuple):
    """What a scope knows of a symbol. `example` belongs to the range, and `value` to the call at hand."""

    lower: int
    upper: int
    example: int
    value: int | None  # None for a late symbol


def bucket(value: int) -> Range:
    """The sizes that share a plan with this one: from above a power of two up to the next.

    The example is seven eighths of the upper end, where the usual sides of images are: 224, 112, 56.
    """
    if value <= 2:
        return Range(value, value, value, value)
    top = 1 << (value - 1).bit_length()
    return Range(top // 2 + 1, top, top - top // 8, value)


def wide_bucket(value: int) -> Range:
    """As `bucket`, but from 5 to 64, and from there on a factor of eight wide."""
    if value <= 4:
        return bucket(value)
    top = 8 ** max(-(-(value - 1).bit_length() // 3), 2)
    return Range(5 if top == 64 else top // 8 + 1, top, top * 7 // 16, value)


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
        self.serial = next(_serial_numbers)
        self.ranges: list[tuple[Size, Range]] = []
        self.example, self.value = Valuation(()), Valuation(())
        self._bounds: dict[Any, tuple[int, int]] = {}
        self._guards: dict[object, Guard] = {}
        self._entries: list[Any] = []
        self._aliases: dict[Atom, Any] = {}  # what guards have shown an atom to be equal to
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
        low, high = self.narrowed(x)
        if low == high or low > 0 or high < 0 or not self._aliases:
            return low == high == 0
        return self.narrowed(self._renamed(x)) == (0, 0)

    def _renamed(self, x: Any) -> Any:
        if type(x) is not Size or not any(atom in self._aliases for term in x.terms for atom in term):
            return x
        total = 0
        for term, factor in x.terms.items():
            for atom in term:
                factor *= self._aliases[atom] if atom in self._aliases else _from_terms({(atom,): 1})
            total += factor
        return total

    def _fix(self, guard: Guard, number: int) -> None:
        """Narrow a guard to one number. If that tells what one of its atoms is, the atom gets an alias."""
        guard.lower = guard.upper = number
        zero = self._renamed(guard.size - number)
        terms = _terms(zero)
        for term in sorted(terms, key=_rank, reverse=True):
            if len(term) == 1 and abs(terms[term]) == 1 and sum(term[0] in other for other in terms) == 1:
                self._aliases[term[0]] = _from_terms({term: 1}) - zero * terms[term]
                self._aliases = {atom: self._renamed(alias) for atom, alias in self._aliases.items()}
                return

    def __enter__(self) -> Scope:
        self._entries.append(_scope.set(self))
        return self

    def __exit__(self, *error: object) -> None:
        _scope.reset(self._entries.pop())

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
    return _scope.get()


def sizes_in(x: Any) -> Iterator[Size]:
    """`x` if it is a `Size`, or those in a tuple or list, at any depth."""
    if type(x) is Size:
        yield x
    elif isinstance(x, tuple | list):
        for item in x:
            yield from sizes_in(item)


def is_symbolic(x: Any) -> bool:
    """Whether `x` is a `Size`, or a tuple or list that holds one."""
    return type(x) is Size or (isinstance(x, tuple | list) and any(map(is_symbolic, x)))


def symbols_in(x: Any) -> set[Atom]:
    """The symbols that a size, or a tuple or list of them, is made of."""
    atoms: set[Atom] = set()
    while new := {atom for size in sizes_in(x) for term in size.terms for atom in term} - atoms:
        atoms |= new
        x = [atom.operands for atom in new]
    return {atom for atom in atoms if not atom.operands}


def shallow(x: Any) -> Any:
    """`x`, but pinned if it has grown unwieldy, as at the end of a long chain of arithmetic."""
    is_unwieldy = type(x) is Size and (len(x.terms) > MAX_TERMS or _depth(x) > MAX_DEPTH)
    return int(x) if is_unwieldy else x


def is_late(x: Any) -> bool:
    """Whether a size, or one in a tuple, depends on a late symbol."""
    try:
        return is_symbolic(x) and _scope.get().value(x) is None
    except Undecided:
        return True


def lower(x: int) -> int:
    """A number that `x` is never below."""
    return _scope.get().bounds(x)[0] if type(x) is Size else x


def upper(x: int) -> int:
    """A number that `x` is never above: for memory."""
    return _scope.get().bounds(x)[1] if type(x) is Size else x


def example(x: Any) -> Any:
    """`x`, or a tuple of sizes, for the ranges' examples: for estimates, and for choices that are all right.

    The example need not meet the guards.
    """
    return _scope.get().example(x) if is_symbolic(x) else x


def surely_equal(a: Any, b: Any) -> bool:
    """Whether the ranges and the guards so far show two sizes, or tuples of them, to be equal."""
    if a is b:
        return True
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(surely_equal, a, b))
    difference = a - b
    return _scope.get().is_surely_zero(difference) if type(difference) is Size else bool(difference == 0)


def least(a: int, b: int) -> int:
    """`min(a, b)`."""
    if upper(difference := a - b) <= 0:
        return a
    if lower(difference) >= 0:
        return b
    for inner, other in ((a, b), (b, a)):
        atom = _lone_atom(inner) if type(inner) is Size else None
        if atom and atom.name == "least" and any(operand is other for operand in atom.operands):
            return inner
    first, second = sorted((a, b), key=lambda x: id(x) if is_symbolic(x) else 0)
    return _atom("least", first if is_symbolic(first) else int(first), second)  # type: ignore[return-value]


def most(a: int, b: int) -> int:
    """`max(a, b)`."""
    return -least(-a, -b)


def smaller(a: int, b: int) -> int:
    """`min(a, b)`. It leaves a guard, which keeps the formula simple, unless a size is late."""
    return least(a, b) if is_late(a - b) else min(a, b)


def larger(a: int, b: int) -> int:
    """`max(a, b)`, as `smaller`."""
    return -smaller(-a, -b)


def choose(a: int, b: int, if_less: int, otherwise: int) -> int:
    """`if_less if a < b else otherwise`."""
    if upper(difference := a - b) < 0 or if_less is otherwise:
        return if_less
    if lower(difference) >= 0:
        return otherwise
    options = (x if is_symbolic(x) else int(x) for x in (if_less, otherwise))
    return _atom("if_negative", difference, *options)  # type: ignore[return-value]
