"""Remembering the latest calls of a one-call function, so that a repeated one is a single look-up.

Weights are never remembered. Programs that serve many sizes are kept in `buckets`.
"""

import os
import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from ..base import precision, remembered
from ..machine.threads import get_num_threads

_Prepared = TypeVar("_Prepared")

MAX_REMEMBERED = 512  # calls for each function; one takes some 20 kB

# `os.environ.get` raises and catches two exceptions for an unset variable. Four of those would take longer
# than all the rest of a small call, so this reads the dictionary behind it.
_variable = vars(os.environ)["_data"].get
_MAX_ISA, _TUNING, _VERBOSE, _PRECISION = (
    os.environ.encodekey(f"CPUDISPATCH_{name}") for name in ("MAX_ISA", "TUNING", "VERBOSE", "PRECISION")
)


def current_settings() -> tuple[Any, ...]:
    """All that decides a call's program, beside its arguments."""
    variables = _variable(_MAX_ISA), _variable(_TUNING), _variable(_VERBOSE), _variable(_PRECISION)
    return get_num_threads(), remembered.generation, precision.chosen, variables


def remember(make: Callable[..., _Prepared]) -> Callable[..., _Prepared]:
    """Cache `make(*described, *options)` as `find(described, options)`, while the settings stay the same.

    `described` is our own shapes and types. `options` is whatever the user gave, which `make` has to check.
    """

    @lru_cache(maxsize=MAX_REMEMBERED)
    def cached(settings: tuple[Any, ...], described: tuple[Any, ...], options: bytes) -> _Prepared:
        return make(*described, *pickle.loads(options))

    def find(described: tuple[Any, ...], options: tuple[Any, ...]) -> _Prepared:
        try:
            key = pickle.dumps(options)  # takes lists and arrays, and tells 1 from 1.0 and True
        except (pickle.PicklingError, TypeError, AttributeError):
            return make(*described, *options)
        return cached(current_settings(), described, key)

    return find
