"""A graph that is ready to run: its launches, bound to an arena and joined into programs."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from ..base import capacity, settings
from ..dispatch import verbose
from ..runtime import memory
from ..runtime.program import Program
from .errors import ModelError
from .launches import Bound, Dispatch, Linker, Memory, Shared, bind
from .lowering import Schedule
from .memory import assign_offsets
from .report import Row
from .tensors import Tensor

# Arenas kept between calls. More callers than this still run at once, and pay for fresh memory.
MAX_SPARE_ARENAS = 16
# The Python objects behind one operation of a plan, as tracemalloc counts them.
BYTES_PER_ROW = 6000


class Resources:
    """What the plans of one model share: packed weights, and an arena for each concurrent call."""

    def __init__(self) -> None:
        self.store: weakref.WeakValueDictionary[Hashable, Shared] = weakref.WeakValueDictionary()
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


class Plan:
    """Immutable, so any number of threads may run it."""

    def __init__(self, schedule: Schedule, resources: Resources) -> None:
        self._schedule = schedule
        self._resources = resources
        launches = [launch for _, launch in schedule.launches]
        offsets, self.arena_bytes = assign_offsets(
            [[view.buffer for view in item.views] for item in launches]
        )
        linker = Linker(offsets, resources.store)
        self._bound = [bind(launch, linker) for launch in launches]
        self._kept = linker.kept
        # About how much memory goes when this plan does.
        self.nbytes = BYTES_PER_ROW * len(schedule.rows) + linker.constant_bytes + self._table_bytes()
        self._is_verbose = settings.verbose()
        self._separate: list[Callable[[Memory], None]] | None = None

        self._parts: list[Callable[[Memory], None]] = []
        for _, group in groupby(self._bound, key=lambda bound: isinstance(bound, list) or id(bound)):
            run = list(group)
            steps = [step for bound in run if isinstance(bound, list) for step in bound]
            self._parts.append(_callable(steps if isinstance(run[0], list) else run[0]))

    def run(self, inputs: Sequence[np.ndarray], timings: list[Row] | None = None) -> list[np.ndarray]:
        """New arrays with the outputs, from dense inputs. With `timings`, rows with times are added there."""
        schedule = self._schedule
        outputs = [_new_output(tensor) for tensor in schedule.outputs]
        flags = np.zeros(len(schedule.failures), np.int64)
        arena = self._resources.borrow(self.arena_bytes)
        arrays = (arena, *inputs, *outputs, flags)
        if timings is None and not self._is_verbose:
            for part in self._parts:
                part(arrays)
        else:
            rows = self._run_timed(arrays)
            if timings is not None:
                timings += rows
        self._resources.give_back(arena)
        if schedule.failures and flags.any():
            raise ModelError(schedule.failures[flags.argmax()])
        return outputs

    def _table_bytes(self) -> int:
        """The size of the offset tables that steps carry. Weights are never int64."""
        pending = [step.args for bound in self._bound if isinstance(bound, list) for step in bound]
        total = 0
        while pending:
            for value in pending.pop().values():
                if isinstance(value, dict):
                    pending.append(value)
                elif isinstance(value, np.ndarray) and value.dtype == np.int64:
                    total += value.nbytes
        return total

    def _run_timed(self, arrays: Memory) -> list[Row]:
        if self._separate is None:
            self._separate = [_callable(bound) for bound in self._bound]
        seconds = [0.0] * len(self._schedule.rows)
        for (row, launch), part in zip(self._schedule.launches, self._separate, strict=True):
            start = time.perf_counter()
            part(arrays)
            spent = time.perf_counter() - start
            seconds[row] += spent
            if self._is_verbose and isinstance(launch, Dispatch):
                verbose.report(launch.node, launch.impl.name, spent)
        return [replace(row, seconds=spent) for row, spent in zip(self._schedule.rows, seconds, strict=True)]


def _new_output(tensor: Tensor) -> np.ndarray:
    if tensor.nbytes < capacity.CHECKED_BYTES:
        return np.empty(tensor.shape, tensor.dtype)
    return memory.empty(tensor.shape, tensor.dtype, "an output")


def _callable(bound: Bound) -> Callable[[Memory], None]:
    if not isinstance(bound, list):
        return bound
    program = Program(bound)
    return lambda arrays: program.run(*arrays)
