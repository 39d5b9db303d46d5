"""Drivers: the loops around kernels, written in a small part of Python that `lowering` translates.

A driver is compiled once, for the architecture's baseline CPU, and kept in the same object cache as the
kernels. It works on integers, tuples, records and raw addresses. It cannot allocate or raise, and calls only
`@helper` functions, the operations below, and `min`, `max`, `abs` and `divmod`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..base.locking import LOCK
from ..codegen import compiler
from ..codegen.sources import file_digest
from ..machine.isa import ISAS

_Function = TypeVar("_Function", bound=Callable[..., Any])

# What a driver's record argument is to a type checker. Its fields are read as attributes.
Record = Any


def fields(integers: str = "", **others: Any) -> np.dtype:
    """A record type: 64-bit integers with these names, then fields of other types, such as records."""
    return np.dtype([*((name, np.int64) for name in integers.split()), *others.items()], align=True)


def helper(function: _Function) -> _Function:
    """Let drivers call this function. Python can still call it too."""
    function.__dict__["is_helper"] = True
    return function


class Driver:
    """A Python function as a C function. Each parameter is a record type, or None for an integer."""

    def __init__(self, function: Callable[..., Any], *parameters: np.dtype | None) -> None:
        self.function = function
        self.parameters = parameters
        self._code: compiler.Code | None = None

    @property
    def code(self) -> compiler.Code:
        # Not functools.cached_property: on Python 3.11 that holds a lock, which a forked child would inherit.
        if self._code is None:
            details = (self.parameters, file_digest(Path(__file__)))
            self._code = compiler.load(self.function, ISAS["uni"], details, self._ir)
        return self._code

    def _ir(self, name: str) -> str:
        with LOCK:
            from . import lowering
        return lowering.to_ir(self.function, self.parameters, name)


def task(arguments: np.dtype) -> Callable[[Callable[[Record, int, int, int], None]], Driver]:
    """Make `function(args, frame, item, scratch)` a task: what a program's step does for one item."""
    return lambda function: Driver(function, arguments, None, None, None)


# Operations that exist only inside drivers. `lowering` gives them their code.


def _only_in_drivers() -> Any:
    raise TypeError("this operation exists only in compiled drivers")


def call(address: int, *arguments: Any) -> int:
    """Call a C function of addresses and integers. The result means something only if it returns one."""
    return _only_in_drivers()


def pointer(address: int, element: Any) -> Any:
    """The memory at `address`, to be indexed as elements of a NumPy type such as `np.float32`."""
    return _only_in_drivers()


def record_at(address: int, layout: np.dtype) -> Record:
    """The memory at `address` as a record. The layout is a global of the driver's module."""
    return _only_in_drivers()


def address_of(record: Record, field: str) -> int:
    """Where a record's field is. Its name is a literal."""
    return _only_in_drivers()


def atomic_load(address: int) -> int:
    return _only_in_drivers()


def atomic_store(address: int, value: int) -> None:
    """Whoever sees the value sees all that this thread wrote before. A later load may overtake it."""
    _only_in_drivers()


def atomic_add(address: int, value: int) -> None:
    _only_in_drivers()


def atomic_replace(address: int, expected: int, value: int) -> bool:
    """Store `value` if the memory holds `expected`, and tell whether it did."""
    return _only_in_drivers()


def pause() -> None:
    """Tell the core that it is spinning."""
    _only_in_drivers()


def swap_float_mode(mode: int) -> int:
    """Set this thread's floating-point control register, and return what it held."""
    return _only_in_drivers()


@helper
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
