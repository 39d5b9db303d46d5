"""Drivers: the loops around kernels, written in a small part of Python that `translator` translates.

A driver is compiled once, for the architecture's baseline CPU, and kept in the same object cache as the
kernels. It works on integers, tuples, records and raw addresses. It cannot allocate or raise, and calls only
`@helper` functions, those of `intrinsics`, and `min`, `max`, `abs` and `divmod`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..machine.isa import ISAS
from . import compiler, translator
from .intrinsics import Record as Record
from .intrinsics import address_of as address_of
from .intrinsics import atomic_add as atomic_add
from .intrinsics import atomic_load as atomic_load
from .intrinsics import atomic_replace as atomic_replace
from .intrinsics import atomic_store as atomic_store
from .intrinsics import call as call
from .intrinsics import pause as pause
from .intrinsics import pointer as pointer
from .intrinsics import record_at as record_at
from .intrinsics import swap_float_mode as swap_float_mode

_Function = TypeVar("_Function", bound=Callable[..., Any])


def fields(integers: str = "", **others: Any) -> np.dtype:
    """A record type: 64-bit integers with these names, then fields of other types, such as records."""
    return np.dtype([*((name, np.int64) for name in integers.split()), *others.items()], align=True)


def helper(function: _Function) -> _Function:
    """Let drivers call this function. Python can still call it too."""
    translator.keep_source(function)
    function.__dict__["helper"] = function  # a mere flag would be copied to wrappers by `functools.wraps`
    return function


class Driver:
    """A Python function as a C function. Each parameter is a record type, or None for an integer."""

    def __init__(self, function: Callable[..., Any], *parameters: np.dtype | None) -> None:
        translator.keep_source(function)
        self.function = function
        self.parameters = parameters
        self._code: compiler.Code | None = None

    @property
    def code(self) -> compiler.Code:
        # Not functools.cached_property: on Python 3.11 that holds a lock, which a forked child would inherit.
        if self._code is None:
            self._code = compiler.load(self.function, ISAS["uni"], self.parameters, translator.to_ir)
        return self._code

    def adopt(self, code: compiler.Code) -> None:
        """Take what `code` was in another process of the same package."""
        self._code = self._code or code

    def key_parts(self) -> tuple[Any, ...]:
        return self.function, self.parameters


def task(arguments: np.dtype) -> Callable[[Callable[[Record, int, int, int], None]], Driver]:
    """Make `function(args, frame, item, scratch)` a task: what a program's step does for one item."""
    return lambda function: Driver(function, arguments, None, None, None)


@helper
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
