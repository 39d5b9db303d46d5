"""What the plans of one model share: packed weights, arenas, a budget of memory, and the stored plans."""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from ..compile import progress
from ..runtime import memory
from .guards import Guards

if TYPE_CHECKING:
    from .stored import StoredPlans

# Arenas kept between calls. More callers than this still run at once, and pay for fresh memory.
MAX_SPARE_ARENAS = 16
# Plans beyond those of the last call and those that are pinned, and in all.
SPARE_PLANS = 512
MAX_PLANS = 32768
# What plans may hold beyond those, with their packed and folded weights: this much, or half as much as those.
SPARE_BYTES = 64 << 20
# How long a thread that plans keeps the GIL from one that wants it. Python's 5 ms would be added to every
# return from native code.
_SWITCH_SECONDS = 1e-4
# New objects between two runs of the cycle collector, while a thread plans. At Python's 700, a large graph
# sets off a full collection, which finds nothing and stops all threads for a tenth of a second.
_OBJECTS_PER_COLLECTION = 50_000


class _Locks:
    """Running a plan needs neither. A forked child gets new ones, since it lacks their holders."""

    def __init__(self) -> None:
        self.planning = threading.RLock()  # or else threads that miss together would each pack the weights
        self.tables = threading.RLock()  # held briefly, to add and to drop plans
        self.usual_switch_seconds: float | None = None
        self.usual_threshold: int | None = None

    def renew(self) -> None:
        if self.usual_switch_seconds:
            sys.setswitchinterval(self.usual_switch_seconds)
        if self.usual_threshold:
            gc.set_threshold(self.usual_threshold)
        vars(self).update(vars(_Locks()))


locks = _Locks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=locks.renew)


@contextmanager
def _giving_way() -> Iterator[None]:
    """For the holder of the planning lock."""
    usual = sys.getswitchinterval()
    if usual < 2 * _SWITCH_SECONDS or threading.active_count() == 1:
        yield
        return
    locks.usual_switch_seconds = usual = usual + 1e-7  # Python cuts it to whole microseconds
    try:
        sys.setswitchinterval(_SWITCH_SECONDS)
        yield
    finally:
        sys.setswitchinterval(usual)
        locks.usual_switch_seconds = None


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """For the holder of the planning lock."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < _OBJECTS_PER_COLLECTION:
        yield
        return
    locks.usual_threshold = usual
    try:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        yield
    finally:
        gc.set_threshold(usual)
        locks.usual_threshold = None


@dataclass(frozen=True, eq=False)
class Shared:
    """Something made from constants, which lives as long as a plan uses it. `nbytes` go when it does."""

    value: Any
    nbytes: int


class Budgeted:
    """A plan of any kind, as a table of plans and the budget see it."""

    guards: Guards
    nbytes: int  # about how much memory goes when it does, beside what is `kept`
    kept: frozenset[Shared] = frozenset()
    last_used = 0
    is_pinned = False


_Plan = TypeVar("_Plan", bound=Budgeted)


class Plans(Generic[_Plan]):
    """Plans by a key, such as their bucket, within the budget of `resources`.

    The method `on_drop` gets the key of each plan that goes. Its object is not kept alive.
    """

    def __init__(self, resources: Resources, on_drop: Callable[[Any], None] | None = None) -> None:
        self._resources, self._on_drop = resources, on_drop and weakref.WeakMethod(on_drop)
        self._table: dict[Hashable, tuple[_Plan, ...]] = {}

    def find(self, key: Hashable, sizes: Sequence[int]) -> _Plan | None:
        for plan in self._table.get(key, ()):
            if plan.guards.admits(sizes):
                return plan
        return None

    def add(self, key: Hashable, plan: _Plan) -> None:
        """The key must not lead to the resources, or only the cycle collector could free them."""
        with locks.tables:
            self._table[key] = (plan, *self._table.get(key, ()))
            self._resources.add(plan, partial(Plans._forget, weakref.ref(self), key, plan))

    @staticmethod
    def _forget(owner: weakref.ref[Plans[Any]], key: Hashable, plan: Budgeted) -> None:
        if plans := owner():
            remove(plans._table, key, plan)
            if on_drop := plans._on_drop and plans._on_drop():
                on_drop(key)


def remove(table: dict[Hashable, Any], key: Hashable, item: Any) -> None:
    """From a table of tuples, which other threads read meanwhile."""
    table[key] = tuple(other for other in table.get(key, ()) if other is not item)
    if not table[key]:
        del table[key]


class Resources:
    def __init__(self, stored: StoredPlans | None = None) -> None:
        self.stored = stored
        self.shared: weakref.WeakValueDictionary[Hashable, Shared] = weakref.WeakValueDictionary()
        self.clock = 0  # counts the runs of plans
        self.has_grown = False
        self.planning_seconds = self.compiling_seconds = 0.0
        self.plans: dict[Budgeted, Callable[[], None]] = {}  # each with the way to have it forgotten
        self.nbytes = 0
        self._users: Counter[Shared] = Counter()
        self.arenas: list[np.ndarray] = []

    def borrow(self, size: int) -> np.ndarray:
        try:
            arena = self.arenas.pop()
        except IndexError:
            return memory.empty(size)
        return arena if arena.size >= size else memory.empty(size)

    def give_back(self, arena: np.ndarray) -> None:
        if len(self.arenas) < MAX_SPARE_ARENAS:
            self.arenas.append(arena)

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Hold the planning lock, and count the time."""
        with locks.planning, _giving_way(), _collecting_seldom():
            before, compiled = self.planning_seconds, progress.seconds
            before_compiling, start = self.compiling_seconds, time.perf_counter()
            try:
                yield
            finally:
                compiling = progress.seconds - compiled
                self.compiling_seconds = before_compiling + compiling
                self.planning_seconds = before + time.perf_counter() - start - compiling

    def add(self, plan: Budgeted, forget: Callable[[], None]) -> None:
        """Count a new plan. The caller holds the lock of the tables."""
        plan.last_used = self.clock
        self.plans[plan] = forget
        self.nbytes += plan.nbytes + sum(item.nbytes for item in plan.kept if item not in self._users)
        self._users.update(plan.kept)
        self.has_grown = True
        if len(self.plans) > MAX_PLANS:
            self.drop(min(self.plans, key=lambda plan: plan.last_used))

    def trim(self, since: int) -> None:
        """Drop the plans that were used longest ago, but none that has run since the clock showed `since`.

        It does not wait for another thread, since a later call will do as well.
        """
        lock = locks.tables
        if lock.acquire(blocking=False):
            try:
                self._trim(since)
            finally:
                lock.release()

    def _trim(self, since: int) -> None:
        self.has_grown = False
        if self.nbytes <= SPARE_BYTES and len(self.plans) <= SPARE_PLANS:
            return
        current = {plan for plan in self.plans if plan.last_used > since or plan.is_pinned}
        kept = {item for plan in current for item in plan.kept}
        needed = sum(plan.nbytes for plan in current) + sum(item.nbytes for item in kept)
        for plan in sorted([plan for plan in self.plans if plan not in current], key=lambda p: p.last_used):
            fits = self.nbytes - needed <= max(SPARE_BYTES, needed // 2)
            if fits and len(self.plans) - len(current) <= SPARE_PLANS:
                break
            self.drop(plan)

    def drop(self, plan: Budgeted) -> None:
        """The caller holds the lock of the tables."""
        self.plans.pop(plan)()
        self.nbytes -= plan.nbytes
        for item in plan.kept:
            self._users[item] -= 1
            if not self._users[item]:
                del self._users[item]
                self.nbytes -= item.nbytes
