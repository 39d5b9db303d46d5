"""The process's one pool of worker threads: started when first needed, and again in a forked child."""

import os

import numpy as np

from .. import settings
from ..arguments import as_bool
from ..locking import LOCK
from . import scheduler, system


class Pool:
    """The state that `scheduler` works on. Thread 0 is whichever caller holds the pool."""

    def __init__(self) -> None:
        self._state = np.zeros((), scheduler.POOL)
        self._workers = np.zeros(settings.MAX_THREADS, scheduler.WORKER)
        self.address: int = self._state.ctypes.data
        self._state["workers"] = self._workers.ctypes.data
        self._state["float_mode"] = system.KEEP_SUBNORMALS
        for name, address in system.functions().items():
            self._state[name] = address
        self.reset()

    def reset(self) -> None:
        """Forget all workers and any call under way. Only for a process that has neither."""
        self._workers[...] = 0
        self._state["busy"] = 0
        self._state["threads"] = 1
        self._started = 1
        self.threads = 0  # how many a call may use; 0 until `start` has followed the setting

    def start(self) -> int:
        """Have as many threads as the setting says, or as the system gives. Returns their number."""
        serve = scheduler.serve.code if settings.get_num_threads() > 1 else None
        with LOCK:
            wanted = settings.get_num_threads() if serve else 1
            while serve and self._started < wanted:
                worker = self._workers[self._started : self._started + 1]
                worker["lock"], worker["pool"], worker["index"] = (
                    system.new_held_lock(),
                    self.address,
                    self._started,
                )
                system.keep_for_ever((self, serve))
                if not system.start_thread(serve.address, worker.ctypes.data):
                    break
                self._started += 1
            self._state["threads"] = self.threads = threads = min(wanted, self._started)
            if settings.get_num_threads() != wanted:  # changed meanwhile
                self.threads = 0
        return threads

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
settings.on_thread_change(pool.follow)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)


def set_flush_subnormals(flush: bool) -> None:
    """Have generated kernels treat subnormal numbers as zero, which many CPUs compute with far faster.

    They are kept by default, as in NumPy. The floating-point mode of the caller's thread is never changed.

    >>> set_flush_subnormals(False)
    """
    pool.float_mode = system.FLUSH_SUBNORMALS if as_bool(flush, "flush") else system.KEEP_SUBNORMALS


def get_flush_subnormals() -> bool:
    """Tell whether generated kernels treat subnormal numbers as zero.

    >>> get_flush_subnormals()
    False
    """
    return pool.float_mode == system.FLUSH_SUBNORMALS
