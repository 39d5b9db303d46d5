"""Einstein's notation as sums over axes and products of pairs, for arrays and for a graph's tensors alike."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from ..errors import ArgumentError

Labels = list[str]  # a letter for each axis, or under an ellipsis its number from the right
Labelled = tuple[Any, Labels]


class Pairing(NamedTuple):
    """The axes of a product: `(*batch, *rows, *depth)` times `(*batch, *depth, *columns)`."""

    batch: Labels
    rows: Labels
    depth: Labels
    columns: Labels


class Algebra(Protocol):
    def arranged(self, operand: Labelled, wanted: Labels) -> Any:
        """With these axes in this order, and summed over the others."""

    def product(self, a: Labelled, b: Labelled, axes: Pairing) -> Labelled:
        """An operand's axes that are not among `axes` are summed first. Extents of 1 broadcast."""


def parse(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each operand, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise ArgumentError(f"{equation!r} has {len(texts)} terms, but there are {len(ranks)} operands")
    terms = [
        _labels(text, rank - len(text.replace("...", ""))) for text, rank in zip(texts, ranks, strict=True)
    ]
    for text, labels, rank in zip(texts, terms, ranks, strict=True):
        if len(labels) != rank:
            raise ArgumentError(f"the term {text!r} does not fit an operand with {rank} axes")
    every = [label for labels in terms for label in labels]
    unnamed = len({label for label in every if not label.isalpha()})
    if not arrow:
        right = "..." + "".join(sorted(name for name in every if name.isalpha() and every.count(name) == 1))
    wanted = _labels(right, unnamed)
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(every):
        raise ArgumentError(f"each axis of the result {right!r} must stand there once, and in some operand")
    return terms, wanted


def _labels(term: str, unnamed: int) -> Labels:
    before, dots, after = term.partition("...")
    if not all(letter.isascii() and letter.isalpha() for letter in before + after):
        raise ArgumentError(f"a term has only letters and at most one '...', got {term!r}")
    return [*before, *map(str, range(unnamed if dots else 0, 0, -1)), *after]


def contract(
    algebra: Algebra, operands: Sequence[Labelled], wanted: Labels, path: Iterable[Sequence[int]]
) -> Any:
    """No operand repeats a label. Each entry of `path` takes some out, and appends their product."""
    waiting = list(operands)
    for places in path:
        found, *others = (waiting[place] for place in sorted(places))
        waiting = [operand for place, operand in enumerate(waiting) if place not in places]
        while others:
            other = others.pop(0)
            needed = {*wanted, *(label for _, labels in waiting + others for label in labels)}
            found = algebra.product(found, other, _pairing(found[1], other[1], needed))
        waiting.append(found)
    return algebra.arranged(waiting[0], wanted)


def _pairing(a: Labels, b: Labels, needed: set[str]) -> Pairing:
    shared = [label for label in a if label in b]
    batch, depth = ([label for label in shared if (label in needed) == is_kept] for is_kept in (True, False))
    rows, columns = ([label for label in own if label in needed and label not in shared] for own in (a, b))
    return Pairing(batch, rows, depth, columns)
