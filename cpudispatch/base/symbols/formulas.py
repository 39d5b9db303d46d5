"""Sizes as formulas: polynomials in symbols, quotients, remainders and minima, with Python's operators."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from .scope import Scope

Monomial = tuple["Atom", ...]  # sorted by serial number; () is the constant term

Terms = dict[Monomial, int]

serial_numbers = itertools.count(1)

_INTEGERS, _FLOATS, SEQUENCES = (int, np.integer), (float, np.floating), (tuple, list)

_SERIAL = operator.attrgetter("serial")

active_scope: ContextVar[Scope] = ContextVar("scope")

# Equal formulas are one object.
_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

OPERATIONS: dict[str, Callable[..., int]] = {
    "quotient": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "least": min,
    "if_negative": lambda a, b, c: b if a < 0 else c,
}


class Atom:
    """A factor of a term: one of `OPERATIONS` on sizes, or else a symbol of this name, with no operands."""

    __slots__ = ("__weakref__", "depth", "name", "operands", "serial")

    def __init__(self, name: str, operands: tuple[Any, ...] = ()) -> None:
        self.name, self.operands, self.serial = name, operands, next(serial_numbers)
        self.depth: int = 1 + max(map(depth_of, operands), default=0)


def depth_of(x: Any) -> int:
    return max(atom.depth for term in x.terms for atom in term) if type(x) is Size else 0


def _remembered(function: Callable[[Any, Any], Any]) -> Callable[[Size, Any], Any]:
    """An operator on integers. A network repeats its layers, so most results have been worked out before."""

    def apply(self: Size, other: Any) -> Any:
        if type(other) is int:
            key: Any = function, other
        elif type(other) is Size:
            key = function, other.token
        elif isinstance(other, _INTEGERS):
            other = int(other)
            key = function, other
        elif isinstance(other, _FLOATS):
            return function(int(self), other)
        else:
            return NotImplemented
        result = self.results.get(key)
        if result is None:
            result = self.results[key] = function(self, other)
        return result

    return apply


def terms_of(x: Any) -> Terms:
    return x.terms if type(x) is Size else {(): x} if x else {}


def from_terms(terms: Terms) -> Any:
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
    return from_terms({(atom,): 1})


def _is_pinned(a: Any, b: Any) -> bool:
    return isinstance(a, _FLOATS) or isinstance(b, _FLOATS)


def _sum(a: Any, b: Any, sign: int = 1) -> Any:
    if _is_pinned(a, b):
        return a + sign * b
    terms = dict(terms_of(a))
    for monomial, factor in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + sign * factor
    return from_terms(terms)


def _product(a: Any, b: Any) -> Any:
    if _is_pinned(a, b):
        return a * b
    terms: Terms = {}
    for (left, p), (right, q) in itertools.product(terms_of(a).items(), terms_of(b).items()):
        monomial = tuple(sorted(left + right, key=_SERIAL))
        terms[monomial] = terms.get(monomial, 0) + p * q
    return from_terms(terms)


def term_order(monomial: Monomial) -> tuple[int, list[int]]:
    return len(monomial), [atom.serial for atom in monomial]


def _exact_quotient(a: Any, b: Size) -> Any:
    """The polynomial whose product with `b` is `a`, or None."""
    leading, quotient = max(b.terms, key=term_order), 0
    while terms := terms_of(a):
        monomial = max(terms, key=term_order)
        rest = list(monomial)
        for atom in leading:
            if atom not in rest:
                return None
            rest.remove(atom)
        if terms[monomial] % b.terms[leading]:
            return None
        part = from_terms({tuple(rest): terms[monomial] // b.terms[leading]})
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
    whole = from_terms({term: f // b for term, f in a.terms.items() if f % b == 0 or not term})
    rest = a - whole * b
    if type(rest) is not Size:
        return whole
    factors = [factor for monomial, factor in rest.terms.items() if monomial]
    if max(factors) < 0:
        return whole - (b - 1 - rest) // b
    if (common := math.gcd(b, *factors)) > 1:
        return whole + from_terms({term: f // common for term, f in rest.terms.items()}) // (b // common)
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
    rest = from_terms({term: f if term else f % b for term, f in a.terms.items() if f % b})
    return _atom("remainder", rest, b) if type(rest) is Size else rest


def _lone_atom(size: Size) -> Atom | None:
    (monomial, factor), *others = size.terms.items()
    return monomial[0] if len(monomial) == 1 and factor == 1 and not others else None


def _comparison(plain: Callable[[Any, Any], Any], test: Callable[[Scope, Size], bool]) -> Any:
    def compare(self: Size, other: Any) -> Any:
        if type(other) is Size or isinstance(other, _INTEGERS):
            difference = self - other
            return test(active_scope.get(), difference) if type(difference) is Size else plain(difference, 0)
        return plain(int(self), other) if isinstance(other, _FLOATS) else NotImplemented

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
        return not active_scope.get().is_zero(self)

    def __index__(self) -> int:
        return active_scope.get().pin(self)

    __int__ = __floor__ = __ceil__ = __index__

    def __hash__(self) -> int:
        # Another in each scope, so that no cache answers in one scope with what left its guards in another.
        scope = active_scope.get(None)
        return hash((self.token, scope and scope.serial))

    def __repr__(self) -> str:
        return repr(int(self)) if active_scope.get(None) else formula(self)

    @property
    def symbols(self) -> frozenset[Atom]:
        if "symbols" not in self.results:
            atoms = {atom for term in self.terms for atom in term}
            inner = symbols_in([atom.operands for atom in atoms])
            self.results["symbols"] = frozenset(inner.union(atom for atom in atoms if not atom.operands))
        return self.results["symbols"]

    def split(self) -> tuple[Size, int, int]:
        """`(core, factor, constant)`, of which this is `core * factor + constant`. Multiples share a core."""
        parts = self.results.get("split")
        if parts is None:
            varying = {monomial: factor for monomial, factor in self.terms.items() if monomial}
            common = math.gcd(*varying.values()) * (1 if varying[max(varying, key=term_order)] > 0 else -1)
            core = from_terms({monomial: factor // common for monomial, factor in varying.items()})
            parts = self.results["split"] = core, common, self.terms.get((), 0)
        return parts


def symbol(name: str) -> Any:
    """A new symbol. Its name is only for people. To type checkers it may pass for an int."""
    return from_terms({(Atom(name),): 1})


def atom_of(symbol: Size) -> Atom:
    return next(iter(symbol.terms))[0]


def formula(x: Any) -> str:
    """The size as text, such as `2*n + 1`."""

    def factor_text(atom: Atom) -> str:
        return f"{atom.name}({', '.join(map(formula, atom.operands))})" if atom.operands else atom.name

    terms = sorted(terms_of(x).items(), key=lambda term: term_order(term[0]), reverse=True)
    texts = ["*".join([*[str(f)] * (f != 1 or not term), *map(factor_text, term)]) for term, f in terms]
    return " + ".join(texts) or "0"


def sizes_in(x: Any) -> Iterator[Size]:
    """`x` if it is a `Size`, or those in a tuple or list, at any depth."""
    if type(x) is Size:
        yield x
    elif isinstance(x, SEQUENCES):
        for item in x:
            if type(item) is Size:
                yield item
            elif isinstance(item, SEQUENCES):
                yield from sizes_in(item)


def is_symbolic(x: Any) -> bool:
    """Whether `x` is a `Size`, or a tuple or list that holds one."""
    if not isinstance(x, SEQUENCES):
        return type(x) is Size
    for item in x:
        if type(item) is not int and (type(item) is Size or is_symbolic(item)):
            return True
    return False


def symbols_in(x: Any) -> set[Atom]:
    """The symbols that a size, or a tuple or list of them, is made of."""
    return set().union(*[size.symbols for size in sizes_in(x)])


def lower(x: int) -> int:
    """A number that `x` is never below."""
    return active_scope.get().bounds(x)[0] if type(x) is Size else x


def upper(x: int) -> int:
    """A number that `x` is never above: for memory."""
    return active_scope.get().bounds(x)[1] if type(x) is Size else x


def least(a: int, b: int) -> int:
    """`min(a, b)`."""
    if type(a) is type(b) is int:
        return a if a <= b else b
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


def choose(a: int, b: int, if_less: int, otherwise: int) -> int:
    """`if_less if a < b else otherwise`."""
    if upper(difference := a - b) < 0 or if_less is otherwise:
        return if_less
    if lower(difference) >= 0:
        return otherwise
    options = (x if is_symbolic(x) else int(x) for x in (if_less, otherwise))
    return _atom("if_negative", difference, *options)  # type: ignore[return-value]
