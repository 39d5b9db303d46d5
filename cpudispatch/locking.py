"""The lock under which code is generated and loaded, and which a `fork` waits for.

A child inherits every lock in the state it had, but only the forking thread. So a fork must not happen
while another thread is inside LLVM or Numba's compiler, or in one of our lazy imports.
"""

import os
import sys
import threading
from contextlib import ExitStack
from typing import Any

# Never start a Numba compile while holding this: Numba's lock comes first, here and in `@njit` overloads.
LOCK = threading.RLock()

_forking = threading.local()


def _compiler_locks() -> list[Any]:
    """The locks of the compilers that have been imported so far, and ours, in the order they are taken in."""
    numba_lock = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    # The garbage collector takes llvmlite's on any thread, when it frees an engine.
    llvm = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    locks = (numba_lock, LOCK, getattr(llvm, "_lock", None))
    return [lock for lock in locks if lock is not None]


def _hold_compilers() -> ExitStack:
    """Wait until no other thread compiles, and keep them all out until the result is closed."""
    while True:
        with ExitStack() as held:
            locks = _compiler_locks()
            for lock in locks:
                held.enter_context(lock)
            # The thread that we waited for may have imported a compiler, and be inside it by now.
            if locks == _compiler_locks():
                return held.pop_all()


def _before_fork() -> None:
    _forking.held = _hold_compilers()


def _after_fork() -> None:
    vars(_forking).pop("held", ExitStack()).close()  # nothing is held if Ctrl-C ended the wait


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
