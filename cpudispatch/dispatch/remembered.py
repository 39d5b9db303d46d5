"""How ranking sees tuning: as one look-up, which the package installs. Nothing here is slow to import."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Choice:
    """A stored result. Nothing in it is trusted until ranking has checked it."""

    source: str  # "tuned" or "table"
    impl_name: str
    family: str
    plan: Mapping[str, Any]


# Takes a node and the `Target` of its best usable instruction set. Gives choices in order of precedence.
lookup: Callable[[Any, Any], Iterable[Choice]] = lambda node, target: ()  # noqa: E731

# Part of the key of every cache of selections.
generation = 0


def invalidate() -> None:
    """Have every later call select again."""
    global generation
    generation += 1
