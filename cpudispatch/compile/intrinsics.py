"""Operations that exist only inside drivers. `translator` gives them their code."""

from typing import Any

import numpy as np

# What a driver's record argument is to a type checker. Its fields are read as attributes.
Record = Any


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
