"""How many threads a call may use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..base.arguments import as_int
from ..base.settings import variable
from ..errors import ArgumentError
from .topology import usable_cores

MAX_THREADS = 1024

_num_threads = 0  # until it is first asked for or set
_thread_callbacks: list[Callable[[int], object]] = []
# The count of the session whose call is under way in this thread. 0 if it has none of its own.
own_threads: ContextVar[int] = ContextVar("own_threads", default=0)


def get_num_threads() -> int:
    """Return how many threads a call may use, the caller's included.

    Unless it was set, this is CPUDISPATCH_NUM_THREADS, then OMP_NUM_THREADS, then the physical cores
    that affinity and the cgroup quota allow.

    >>> get_num_threads() >= 1
    True
    """
    return own_threads.get() or _num_threads or process_threads()


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Plan and run for `count` threads in this block and this thread. 0 is the process's setting."""
    token = own_threads.set(count)
    try:
        yield
    finally:
        own_threads.reset(token)


def process_threads() -> int:
    global _num_threads
    if not _num_threads:
        default = _default_num_threads()
        _num_threads = _num_threads or default  # another thread may have set it meanwhile
    return _num_threads


def set_num_threads(n: int) -> None:
    """Let later calls from any thread use `n` threads, from 1 to 1024.

    >>> before = get_num_threads()
    >>> set_num_threads(1)
    >>> get_num_threads()
    1
    >>> set_num_threads(before)
    """
    global _num_threads
    _num_threads = count = as_int(n, "n, the number of threads,", 1, MAX_THREADS)
    for callback in _thread_callbacks:
        callback(count)


def on_thread_change(callback: Callable[[int], object]) -> None:
    """Have `callback(n)` called after each `set_num_threads(n)`."""
    _thread_callbacks.append(callback)


def _default_num_threads() -> int:
    ours = variable("CPUDISPATCH_NUM_THREADS")
    if ours:
        if not ours.isdecimal() or not 1 <= int(ours) <= MAX_THREADS:
            raise ArgumentError(f"CPUDISPATCH_NUM_THREADS must be from 1 to {MAX_THREADS}, got {ours!r}")
        return int(ours)
    # OpenMP's variable has a count for each level of nesting. It is not ours, so nonsense is no error.
    outermost = variable("OMP_NUM_THREADS").partition(",")[0].strip()
    count = int(outermost) if outermost.isdecimal() else 0
    return min(count or usable_cores(), MAX_THREADS)
