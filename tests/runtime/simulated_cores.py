"""Runs the scheduler's own source on as many imaginary cores as a test wants.

Each core is a Python thread, and one runs at a time. A core gives up its turn at each atomic operation
and call, so that a tick is one of those on every core.
"""

import ctypes
import random
import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np

from cpudispatch.runtime import scheduler

ACQUIRE, RELEASE, GIVE_WAY, TASK = range(1, 5)  # stand for the addresses of C functions
MAX_TICKS = 100_000


class Stopped(BaseException):
    pass


def word(address):
    return ctypes.c_int64.from_address(address)


class Record:
    def __init__(self, address, layout):
        vars(self).update(_address=address, _layout=layout)

    def __getattr__(self, name):
        kind, address = self._layout[name], address_of(self, name)
        return Record(address, kind) if kind.names else word(address).value

    def __setattr__(self, name, value):
        word(address_of(self, name)).value = value


def address_of(record, name):
    return record._address + record._layout.fields[name][1]


class Cores:
    """The test's own thread is core 0, the caller. With a `seed`, cores stall at random."""

    def __init__(self, count, seed=None):
        self.count, self.ticks, self.core = count, 0, 0
        self.stalled = set()
        self._random = None if seed is None else random.Random(seed)
        self._resumes = [0] * count
        self._turns = [threading.Semaphore(0) for _ in range(count)]
        self._permits = [0] * count  # of each worker's lock
        self._blocked, self._is_over = set(), False
        self._workers, self._state = np.zeros(count, scheduler.WORKER), np.zeros((), scheduler.POOL)
        self._scratch, self._step = np.zeros((count + 1, 8), np.int64), np.zeros((), scheduler.STEP)
        self._pool = pool = Record(self._state.ctypes.data, scheduler.POOL)
        pool.workers, pool.acquire, pool.release = self._workers.ctypes.data, ACQUIRE, RELEASE
        pool.give_way, self._step["task"] = GIVE_WAY, TASK
        pool.current.scratch, pool.current.scratch_stride = self._scratch[1].ctypes.data, 64
        self._workers["pool"] = self._state.ctypes.data
        self._workers["index"] = self._workers["lock"] = range(count)
        self._begin_counting()

    def _begin_counting(self):
        self.visits = Counter()  # (core, "load" | "store" | "update") of other threads' words
        self.updates = Counter()  # by address: the operations that a cache line takes one at a time
        self.wakes, self.woken_by, self.items = Counter(), {}, []

    def share(self, items, ticks=lambda item: 20, threads=None):
        """Run one step whose items take so many ticks. Gives the ticks that it took."""
        self._begin_counting()
        self._step["count"], self._item_ticks, start = items, ticks, self.ticks
        scheduler._share(self._pool, self._step.ctypes.data, threads or self.count)
        return self.ticks - start

    def idle(self, ticks):
        for _ in range(ticks):
            self._tick()

    def let_all_sleep(self):
        while len(self._blocked) < self.count - 1:
            self._tick()

    def _tick(self):
        """Hand the turn to the next core that can run, and wait for it to come back."""
        me = self.core
        if self._random and self._random.random() < 0.05:
            self._resumes[me] = self.ticks + self._random.randrange(60)
        while True:
            self.core = (self.core + 1) % self.count
            self.ticks += self.core == 0
            if self.core not in self._blocked | self.stalled and self._resumes[self.core] <= self.ticks:
                break
        self._turns[self.core].release()
        self._wait_for_turn(me)
        assert me or self.ticks < MAX_TICKS, "the scheduler hangs"

    def _wait_for_turn(self, me):
        self._turns[me].acquire()
        if self._is_over:
            raise Stopped

    def _touch(self, address, kind):
        self._tick()
        owner = (address - self._workers.ctypes.data) // scheduler.WORKER.itemsize
        self.visits[self.core, kind] += 0 <= owner < self.count and owner != self.core
        self.updates[address] += kind == "update"
        return word(address)

    def _add(self, address, value):
        self._touch(address, "update").value += value

    def _replace(self, address, expected, value):
        cell = self._touch(address, "update")
        if matches := cell.value == expected:
            cell.value = value
        return matches

    def _call(self, function, *arguments):
        self._tick()
        if function == ACQUIRE:
            while not self._permits[self.core]:
                self._blocked.add(self.core)
                self._tick()
            self._permits[self.core] -= 1
        elif function == RELEASE:
            (worker,) = arguments
            self._permits[worker] += 1
            self._blocked.discard(worker)
            self.wakes[self.core] += 1
            self.woken_by[worker] = self.core
        elif function == TASK:
            item = arguments[2]
            self.idle(self._item_ticks(item))
            self.items.append((item, self.core))

    def _serve(self, index):
        try:
            self._wait_for_turn(index)
            scheduler._serve(scheduler._worker(self._pool, index))
        except Stopped:
            pass

    @contextmanager
    def running(self, spins_before_sleep=200):
        operations = {
            "record_at": Record,
            "address_of": address_of,
            "pointer": lambda address, kind: (ctypes.c_int64 * 8).from_address(address),
            "atomic_load": lambda address: self._touch(address, "load").value,
            "atomic_store": lambda address, value: setattr(self._touch(address, "store"), "value", value),
            "atomic_add": self._add,
            "atomic_replace": self._replace,
            "call": self._call,
            "pause": lambda: None,
            "swap_float_mode": lambda mode: mode,
        }
        threads = [threading.Thread(target=self._serve, args=[index]) for index in range(1, self.count)]
        with mock.patch.multiple(scheduler, _SPINS_BEFORE_SLEEP=spins_before_sleep, **operations):
            for thread in threads:
                thread.start()
            try:
                yield self
            finally:
                self._is_over = True
                for turn, thread in zip(self._turns[1:], threads, strict=True):
                    turn.release()
                    thread.join()
