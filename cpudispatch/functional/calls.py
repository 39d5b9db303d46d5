"""Remembering what a one-call function has selected and generated. Weights are never remembered."""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from ..arguments import is_sequence
from ..dispatch import remembered
from ..settings import get_num_threads

_Prepared = TypeVar("_Prepared")

MAX_REMEMBERED = 512  # calls for each function; one takes some 20 kB


def remember(make: Callable[..., _Prepared]) -> Callable[..., _Prepared]:
    """Cache a function of shapes, types and options for as long as the settings stay the same."""

    @lru_cache(maxsize=MAX_REMEMBERED, typed=True)
    def cached(settings: tuple[Any, ...], *arguments: Any) -> _Prepared:
        return make(*arguments)

    def find(*arguments: Any) -> _Prepared:
        variable = os.environ.get
        settings = (
            get_num_threads(),
            remembered.generation,
            variable("CPUDISPATCH_MAX_ISA"),
            variable("CPUDISPATCH_TUNING"),
            variable("CPUDISPATCH_VERBOSE"),
        )
        return cached(settings, *arguments)

    return find


def frozen(option: Any) -> Any:
    """An option as something hashable. One that is not valid stays invalid, for the node to refuse."""
    if option is None or type(option) in (int, str, bool):
        return option
    if hasattr(option, "tolist"):
        option = option.tolist()
    if is_sequence(option):
        items = tuple(map(frozen, option))
        return items if {*map(type, items)} <= {int, str, tuple} else _Exact(items)
    return option if isinstance(option, int | float | str) else _Shown(option)


class _Exact(tuple[Any, ...]):
    """A tuple for which 1, 1.0 and True differ, so that a valid call is never remembered for an invalid one."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)


class _Shown:
    """Stands for an option of a wrong type, which may not be hashable."""

    def __init__(self, option: Any) -> None:
        self._text = repr(option)

    def __repr__(self) -> str:
        return self._text
