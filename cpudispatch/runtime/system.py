"""All that the worker pool needs from the operating system, the processor and CPython.

Threads and locks come from CPython's stable C interface. It is the same on every system, and using a lock
needs no GIL.
"""

import ctypes
import sys
from typing import Any

from ..machine.isa import IS_X86

# Where a tuple keeps its items and an array its data. Both are fixed by the binary interfaces.
TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA = object.__basicsize__

# Values of the floating-point control register: round to nearest, no traps, and subnormals kept or not.
KEEP_SUBNORMALS = 0x1F80 if IS_X86 else 0
FLUSH_SUBNORMALS = 0x9FC0 if IS_X86 else 1 << 24


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def functions() -> dict[str, int]:
    """The addresses of the C functions that the pool's native code calls."""
    python = ctypes.pythonapi
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    found = {"acquire": python.PyThread_acquire_lock, "release": python.PyThread_release_lock}
    found["give_way"] = give_way
    if sys.platform == "linux":
        found["get_cpu"] = python.sched_getcpu
        found["get_affinity"], found["set_affinity"] = python.sched_getaffinity, python.sched_setaffinity
    return {name: _address(function) for name, function in found.items()}


def new_held_lock() -> int:
    """A lock that is already taken, so that the next thread to acquire it sleeps."""
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
        ("PyThread_acquire_lock", ctypes.pythonapi)
    )(lock, 0)
    return int(lock)


def start_thread(function: int, argument: int) -> bool:
    """Run a C function on a thread that Python knows nothing of. False if the system has no more threads."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
    return bool(prototype(("PyThread_start_new_thread", ctypes.pythonapi))(function, argument) != -1)


def keep_for_ever(value: object) -> None:
    """Keep an object past the interpreter's end, when native threads may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
