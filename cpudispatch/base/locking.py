"""The lock under which code is generated and loaded, and which a `fork` waits for.

A child inherits every lock in the state it had, but only the forking thread. So a fork must not happen
while another thread is inside LLVM, Numba's compiler or one of our lazy imports.
"""

# The last hook to be registered runs first. Ours must run before that of `logging`, which takes a lock that
# the thread we wait for may need.
import logging  # noqa: F401
import os
import sys
import threading
from contextlib import ExitStack, nullcontext
from typing import Any

# Never start a Numba compile while holding this: Numba's lock comes first, here and in `@njit` overloads.
LOCK = threading.RLock()

_NO_LOCK = nullcontext()
_PATIENCE_SECONDS = 0.1
_forking = threading.local()


def _lock_of(module: str, *path: str) -> Any:
    """A dependency's lock. One that has not been imported yet has none to hold."""
    found: Any = sys.modules.get(module)
    for name in path:
        found = getattr(found, name, None)
    return _NO_LOCK if found is None else found


def _numba_lock() -> Any:
    return _lock_of("numba.core.compiler_lock", "global_compiler_lock")


def _hold_compilers() -> ExitStack:
    """Wait until no other thread compiles, and keep them all out until the result is closed."""
    while True:
        with LOCK:
            numba_lock = _numba_lock()
        with ExitStack() as held:
            held.enter_context(numba_lock)
            # An import of Numba takes the two in the other order, so let go rather than wait for ever.
            if LOCK.acquire(timeout=_PATIENCE_SECONDS):
                held.callback(LOCK.release)
                if numba_lock is _numba_lock():  # or else it was imported meanwhile, and may be compiling
                    # The garbage collector takes llvmlite's lock on any thread, when it frees an engine.
                    held.enter_context(_lock_of("llvmlite.binding.ffi", "lib", "_lock"))
                    return held.pop_all()


def _before_fork() -> None:
    _forking.held = _hold_compilers()


def _after_fork() -> None:
    vars(_forking).pop("held", ExitStack()).close()  # nothing is held if Ctrl-C ended the wait


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
