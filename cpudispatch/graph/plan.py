"""A graph that is ready to run at many sizes: launches, bound to an arena and joined into programs."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, repeat
from typing import Any, NamedTuple

import numpy as np

from ..base import capacity, settings
from ..base.symbols import Guard, Scope, Valuation, is_late, upper
from ..dispatch import verbose
from ..runtime import memory
from ..runtime.program import Program
from ..runtime.worksheet import FAILED, Worksheet
from .errors import ModelError
from .launches import Bound, Dispatch, Task
from .linker import Frame, Linker
from .problems import with_sizes
from .resources import Resources
from .schedule import Schedule
from .tensors import Shape
from .views import Buffer

# The Python objects behind one operation of a plan, as tracemalloc counts them.
BYTES_PER_ENTRY = 6000

Part = Callable[[Frame], None]
Targets = Sequence[np.ndarray | None]
"""Empty, or for each output None or a dense array, apart from all others, to compute it in if it fits."""


class Call(NamedTuple):
    """What follows from the sizes of a call's inputs."""

    sizes: Sequence[int]  # of all symbols; the late ones are 0
    value: Valuation
    shapes: Sequence[Shape]  # of the outputs; for one with a late size, of the room that it may need
    tables: Sequence[np.ndarray]


class Plan:
    """Is made in `scope`, and serves all sizes that meet its guards. Any number of threads may run it."""

    def __init__(
        self, schedule: Schedule, scope: Scope, arena: tuple[dict[Buffer, int], int], resources: Resources
    ) -> None:
        self.schedule = schedule
        self.last_used = 0
        self._scope = scope
        self._resources: Resources = weakref.proxy(resources)  # they own the plan
        offsets, self.arena_bytes = arena
        linker = Linker(offsets, resources.store)
        launches = schedule.launches
        self._bound = [launch.bind(linker) for launch in launches]
        self._binds = [isinstance(launch, Task) and launch.binds for launch in launches]
        self._parts = list(self._joined())
        self._separate: list[tuple[Part, bool]] | None = None
        self._is_verbose = settings.verbose()
        self.kept = linker.kept
        # About how much memory goes when this plan does, beside what is `kept`.
        self.nbytes = BYTES_PER_ENTRY * len(schedule.entries) + self._table_bytes()

        self._early = sum(known.value is not None for _, known in scope.ranges)
        self._late_outputs = [number for number, y in enumerate(schedule.outputs) if is_late(y.shape)]
        self._dtypes = [y.dtype for y in schedule.outputs]
        self._cells = len(schedule.symbols) + len(schedule.failures)
        self._sheet = Worksheet(schedule.symbols)
        shapes = [(upper(y.size),) if is_late(y.shape) else y.shape for y in schedule.outputs]
        self._places = [slice(at := self._sheet.append(shape), at + len(shape)) for shape in shapes]
        ranges = [Guard(item, known.lower, known.upper) for item, known in scope.ranges[: self._early]]
        for guard in [*ranges, *scope.guards]:
            self._sheet.require(guard)
        self._sheet.finish()

    def call_for(self, sizes: list[int]) -> Call | None:
        """None unless these values of the early symbols are in their ranges and meet the guards."""
        symbols = self.schedule.symbols
        sizes = sizes + [0] * (len(symbols) - self._early)
        words = self._sheet.filled(sizes)
        if words[FAILED]:
            return None
        value = Valuation(zip(symbols[: self._early], sizes, strict=False))
        with np.errstate(all="ignore"):
            tables = [
                np.asarray(table.function(*value(table.arguments)), table.y.dtype, "C")
                for table in self.schedule.tables
            ]
        return Call(sizes, value, [tuple(words[place]) for place in self._places], tables)

    def run(
        self,
        call: Call,
        inputs: Sequence[np.ndarray],
        seconds: list[float] | None = None,
        targets: Targets = (),
    ) -> tuple[list[np.ndarray], Valuation]:
        """The outputs, from dense inputs, and the values of all sizes.

        With `seconds`, the time of each launch is added there.
        """
        outputs = list(map(_output, call.shapes, self._dtypes, targets or repeat(None)))
        cells = np.zeros(self._cells, np.int64)
        arena = self._resources.borrow(self.arena_bytes)
        frame = Frame((arena, *inputs, *outputs, cells, *call.tables), call.sizes, call.value)
        if seconds is None and not self._is_verbose:
            for part, binds in self._parts:
                part(frame)
                if binds:
                    frame = self._with_late_sizes(frame, cells)
        else:
            frame = self._run_timed(frame, cells, [] if seconds is None else seconds)
        self._resources.give_back(arena)
        if self.schedule.failures:
            self._raise_failure(frame, cells)
        for number in self._late_outputs:
            shape = frame.value(self.schedule.outputs[number].shape)
            outputs[number] = outputs[number][: math.prod(shape)].reshape(shape).copy()
        return outputs, frame.value

    def _joined(self) -> Iterator[tuple[Part, bool]]:
        """Runs of native launches as programs, each with whether it binds sizes. One that does ends there."""
        steps: list[Any] = []
        for binds, group in groupby(zip(self._binds, self._bound, strict=True), key=lambda pair: pair[0]):
            for _, bound in group:
                if isinstance(bound, list):
                    steps += bound
                    continue
                if steps:
                    yield self._part(steps), False
                yield bound, False
                steps = []
            if binds:
                yield self._part(steps), True
                steps = []
        if steps:
            yield self._part(steps), False

    def _part(self, bound: Bound) -> Part:
        if not isinstance(bound, list):
            return bound
        run = Program(bound, symbols=self.schedule.symbols).run
        return lambda frame: run(*frame.arrays, sizes=frame.sizes)

    def _with_late_sizes(self, frame: Frame, cells: np.ndarray) -> Frame:
        symbols = self.schedule.symbols
        sizes = [*frame.sizes[: self._early], *cells[self._early : len(symbols)].tolist()]
        frame = Frame(frame.arrays, sizes, Valuation(zip(symbols, sizes, strict=True)))
        self._raise_failure(frame, cells)
        return frame

    def _raise_failure(self, frame: Frame, cells: np.ndarray) -> None:
        flags = cells[len(self.schedule.symbols) :]
        if np.count_nonzero(flags):
            raise ModelError(" ".join(map(str, frame.value(self.schedule.failures[flags.argmax()]))))

    def _table_bytes(self) -> int:
        """The size of the offset tables that steps carry. Weights are never int64."""
        pending = [step.args for bound in self._bound if isinstance(bound, list) for step in bound]
        total = 0
        while pending:
            for value in pending.pop().values():
                if type(value) is dict:
                    pending.append(value)
                elif type(value) is np.ndarray and value.dtype == np.int64:
                    total += value.nbytes
        return total

    def _run_timed(self, frame: Frame, cells: np.ndarray, seconds: list[float]) -> Frame:
        if self._separate is None:
            with self._resources.planning(), self._scope:
                self._separate = list(zip(map(self._part, self._bound), self._binds, strict=True))
        for launch, (part, binds) in zip(self.schedule.launches, self._separate, strict=True):
            start = time.perf_counter()
            part(frame)
            seconds.append(time.perf_counter() - start)
            if binds:
                frame = self._with_late_sizes(frame, cells)
            if self._is_verbose and isinstance(launch, Dispatch):
                node = with_sizes(launch.impl.node, frame.value)
                verbose.report(node, launch.impl.name, launch.arithmetic, seconds[-1])
        return frame


def _output(shape: Shape, dtype: np.dtype, target: np.ndarray | None) -> np.ndarray:
    if target is not None and target.shape == shape and target.dtype == dtype:
        return target
    if math.prod(shape) * dtype.itemsize < capacity.CHECKED_BYTES:
        return np.empty(shape, dtype)
    return memory.empty(shape, dtype, "an output")
