"""What the plans of one model share: packed weights, arenas, a budget of memory, and the planning lock."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from ..codegen import progress
from ..runtime import memory
from .linker import Shared, Store

# Arenas kept between calls. More callers than this still run at once, and pay for fresh memory.
MAX_SPARE_ARENAS = 16
# Plans beyond those of the last call, and in all.
SPARE_PLANS = 512
MAX_PLANS = 32768
# What plans may hold beyond those of the last call, with their packed and folded weights: this much, or half
# as much as the last call's hold.
SPARE_BYTES = 64 << 20

# Threads that miss the cache together would each pack the weights. Running needs no lock.
_lock = threading.RLock()


def _replace_lock() -> None:
    """The thread that held it does not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)


class Budgeted(Protocol):
    """A plan, as the budget sees it."""

    nbytes: int
    kept: set[Shared]
    last_used: int


class Resources:
    def __init__(self) -> None:
        self.store = Store()
        self.clock = 0  # counts the runs of plans
        self.has_grown = False
        self.planning_seconds = self.compiling_seconds = 0.0
        self.plans: dict[Budgeted, Callable[[], None]] = {}  # each with the way to have it forgotten
        self.nbytes = 0
        self._users: Counter[Shared] = Counter()
        self._arenas: list[np.ndarray] = []

    def borrow(self, size: int) -> np.ndarray:
        try:
            arena = self._arenas.pop()
        except IndexError:
            return memory.empty(size)
        return arena if arena.size >= size else memory.empty(size)

    def give_back(self, arena: np.ndarray) -> None:
        if len(self._arenas) < MAX_SPARE_ARENAS:
            self._arenas.append(arena)

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Hold the lock, and count the time."""
        with _lock:
            before, compiled = self.planning_seconds, progress.seconds
            before_compiling, start = self.compiling_seconds, time.perf_counter()
            try:
                yield
            finally:
                compiling = progress.seconds - compiled
                self.compiling_seconds = before_compiling + compiling
                self.planning_seconds = before + time.perf_counter() - start - compiling

    def add(self, plan: Budgeted, forget: Callable[[], None]) -> None:
        """Count a new plan. The caller holds the lock."""
        plan.last_used = self.clock
        self.plans[plan] = forget
        self.nbytes += plan.nbytes + sum(item.nbytes for item in plan.kept if item not in self._users)
        self._users.update(plan.kept)
        self.has_grown = True
        if len(self.plans) > MAX_PLANS:
            self._drop(min(self.plans, key=lambda plan: plan.last_used))

    def trim(self, since: int) -> None:
        """Drop the plans that were used longest ago, but none that has run since the clock showed `since`."""
        with _lock:
            self.has_grown = False
            if self.nbytes <= SPARE_BYTES and len(self.plans) <= SPARE_PLANS:
                return
            current = [plan for plan in self.plans if plan.last_used > since]
            kept = {item for plan in current for item in plan.kept}
            needed = sum(plan.nbytes for plan in current) + sum(item.nbytes for item in kept)
            for plan in sorted(self.plans, key=lambda plan: plan.last_used):
                fits = self.nbytes - needed <= max(SPARE_BYTES, needed // 2)
                if (fits and len(self.plans) - len(current) <= SPARE_PLANS) or plan.last_used > since:
                    break
                self._drop(plan)

    def _drop(self, plan: Budgeted) -> None:
        self.plans.pop(plan)()
        self.nbytes -= plan.nbytes
        for item in plan.kept:
            self._users[item] -= 1
            if not self._users[item]:
                del self._users[item]
                self.nbytes -= item.nbytes
