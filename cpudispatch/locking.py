"""The lock under which code is generated and loaded, and which a `fork` waits for.

A child inherits every lock in the state it had, but only the forking thread. So a fork must not happen
while another thread is inside LLVM or Numba's compiler.
"""

import os
import sys
import threading
from typing import Any

# Never start a Numba compile while holding this: Numba's lock comes first, here and in `@njit` overloads.
LOCK = threading.RLock()

_held_for_fork: list[Any] = []


def _before_fork() -> None:
    with LOCK:  # waits for an import of Numba that we have begun
        numba_lock = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    locks = [LOCK] if numba_lock is None else [numba_lock, LOCK]
    for lock in locks:
        lock.acquire()
    _held_for_fork.extend(locks)


def _after_fork() -> None:
    locks = _held_for_fork[::-1]
    _held_for_fork.clear()
    for lock in locks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
