"""The thread count, and what the CPUDISPATCH_* environment variables say. An empty variable is unset."""

import os
from collections.abc import Callable
from pathlib import Path

from ..errors import ArgumentError
from ..machine.topology import usable_cores
from .arguments import as_int

MAX_THREADS = 1024
TUNING_MODES = ("off", "use", "tune")

_num_threads = 0  # until it is first asked for or set
_thread_callbacks: list[Callable[[int], object]] = []


def get_num_threads() -> int:
    """Return how many threads a call may use, the caller's included.

    Unless it was set, this is CPUDISPATCH_NUM_THREADS, then OMP_NUM_THREADS, then the physical cores
    that affinity and the cgroup quota allow.

    >>> get_num_threads() >= 1
    True
    """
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
    ours = _variable("CPUDISPATCH_NUM_THREADS")
    if ours:
        if not ours.isdecimal() or not 1 <= int(ours) <= MAX_THREADS:
            raise ArgumentError(f"CPUDISPATCH_NUM_THREADS must be from 1 to {MAX_THREADS}, got {ours!r}")
        return int(ours)
    # OpenMP's variable has a count for each level of nesting. It is not ours, so nonsense is no error.
    outermost = _variable("OMP_NUM_THREADS").partition(",")[0].strip()
    count = int(outermost) if outermost.isdecimal() else 0
    return min(count or usable_cores(), MAX_THREADS)


def cache_dir() -> Path:
    """The folder for generated code. It may not exist yet, and may not be writable."""
    if folder := _variable("CPUDISPATCH_CACHE_DIR"):
        return Path(os.path.expanduser(folder))
    import platformdirs

    return platformdirs.user_cache_path("cpudispatch", appauthor=False)


def tuning_file() -> Path:
    """The user's tuning results. They cost time to measure, so they are data, not cache."""
    if file := _variable("CPUDISPATCH_TUNING_FILE"):
        return Path(os.path.expanduser(file))
    import platformdirs

    return platformdirs.user_data_path("cpudispatch", appauthor=False) / "tuning.json"


def tuning_mode() -> str:
    """One of "off" (estimates only), "use" (stored results and tables) and "tune" (measure what is new)."""
    mode = _variable("CPUDISPATCH_TUNING") or "use"
    if mode.lower() not in TUNING_MODES:
        raise ArgumentError(f"CPUDISPATCH_TUNING must be off, use or tune, got {mode!r}")
    return mode.lower()


def verbose() -> bool:
    """Tell whether each execution should print a line."""
    return _variable("CPUDISPATCH_VERBOSE").lower() not in ("", "0", "off", "no", "none", "false")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
