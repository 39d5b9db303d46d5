"""The process's one pool of worker threads: started when first needed, and again in a forked child."""

import os

import numpy as np

from ..base.arguments import as_bool
from ..base.dtypes import is_bfloat16
from ..base.locking import LOCK
from ..machine.threads import MAX_THREADS, on_thread_change, own_threads, process_threads
from . import scheduler, system


class Pool:
    """The state that `scheduler` works on. Thread 0 is whichever caller holds the pool."""

    def __init__(self) -> None:
        self._state = np.zeros((), scheduler.POOL)
        self._workers = np.zeros(MAX_THREADS, scheduler.WORKER)
        self.address: int = self._state.ctypes.data
        self._state["workers"] = self._workers.ctypes.data
        self._state["float_mode"] = system.KEEP_SUBNORMALS
        for name, address in system.functions().items():
            self._state[name] = address
        self.reset()

    def __reduce__(self) -> str:
        """A stored program runs on the pool of the process that loads it."""
        return "pool"

    def reset(self) -> None:
        """Forget all workers and any call under way. Only for a process that has neither."""
        self._workers[...] = 0
        self._state["busy"] = 0
        self._state["threads"] = 1
        self._started = 1
        self.threads = 0  # how many a call may use; 0 until `start` has followed the setting

    def start(self) -> int:
        """Have as many threads as the setting says, or as the system gives. Returns their number."""
        threads = self._grow(wanted := process_threads())
        with LOCK:
            if process_threads() == wanted:  # not changed meanwhile
                self._state["threads"] = self.threads = threads
        return threads

    def team(self) -> int:
        """How many threads the caller's next program gets."""
        if own := own_threads.get():
            return own if own <= self._started else self._grow(own)
        return self.threads or self.start()

    def _grow(self, wanted: int) -> int:
        serve = scheduler.serve.code if wanted > 1 else None
        with LOCK:
            while serve and self._started < wanted:
                index = self._started
                worker = self._workers[index : index + 1]
                if not worker["lock"].item():
                    worker["lock"] = system.new_held_lock()
                worker["pool"], worker["index"] = self.address, index
                system.keep_for_ever((self, serve))
                if not system.start_thread(serve.address, worker.ctypes.data):
                    break
                # Counted last, for Ctrl-C: a worker may start twice, but a missing one would wake nobody.
                self._started = index + 1
            return min(wanted, self._started)

    def follow(self, threads: int) -> None:
        """Take note of a new thread count. More workers start at the next call."""
        with LOCK:
            self._state["threads"] = min(threads, self._started)
            self.threads = 0

    @property
    def float_mode(self) -> int:
        return int(self._state["float_mode"])

    @float_mode.setter
    def float_mode(self, mode: int) -> None:
        self._state["float_mode"] = mode


pool = Pool()
on_thread_change(pool.follow)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)


def set_flush_subnormals(flush: bool) -> None:
    """Treat subnormal numbers as zero in convolutions and products. Many CPUs are far faster that way.

    They are kept by default, as in NumPy. The floating-point mode of the caller's thread is left as it was.

    >>> set_flush_subnormals(False)
    """
    pool.float_mode = system.FLUSH_SUBNORMALS if as_bool(flush, "flush") else system.KEEP_SUBNORMALS


def get_flush_subnormals() -> bool:
    """Tell whether subnormal numbers are treated as zero.

    >>> get_flush_subnormals()
    False
    """
    return pool.float_mode == system.FLUSH_SUBNORMALS


def flushed(array: np.ndarray) -> np.ndarray:
    """`array` as a kernel would see it under the present setting, for implementations that run in NumPy."""
    # float16 is summed in float32, where none of its values is subnormal.
    if not get_flush_subnormals() or not (array.dtype.char in "fd" or is_bfloat16(array.dtype)):
        return array
    smallest = np.finfo(np.promote_types(array.dtype, np.float32)).smallest_normal
    with np.errstate(invalid="ignore"):
        return np.where(abs(array) < smallest, array.dtype.type(0), array)
