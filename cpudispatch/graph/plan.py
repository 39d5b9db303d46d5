"""Makes a plan of a schedule: binds its launches to memory, and joins the native ones into programs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from ..base import settings
from ..base.symbols import Scope
from ..dispatch import verbose
from ..planning.plan import CallSizes, Frame, Part, Plan, Targets, run_part
from ..planning.resources import Resources
from ..problem.sizes import with_sizes
from ..program.steps import PlacedStep
from ..runtime.program import Program
from .launches import Dispatch, DriverLaunch
from .linker import Linker
from .report import Log
from .schedule import Schedule, Spent
from .views import Buffer

# The Python objects behind one operation of a plan that can report, as tracemalloc counts them.
BYTES_PER_ENTRY = 6000

Placed = list[PlacedStep] | Callable[[Frame], None]


def bind(
    schedule: Schedule,
    scope: Scope,
    arena: tuple[dict[Buffer, int], int],
    resources: Resources,
    *,
    can_report: bool,
) -> Plan:
    linker, launches = Linker(arena[0], resources), schedule.launches
    for launch in launches:
        if can_report and isinstance(launch, Dispatch):
            launch.tally = np.zeros(1, np.int64)
    bound = list(_placed(schedule, linker))
    plan = (partial(ReportingPlan, schedule, bound) if can_report else Plan)(
        scope,
        list(_joined(bound, schedule)),
        arena[1],
        [(y.shape, y.dtype) for y in schedule.outputs],
        [(table.function, table.arguments, table.y.dtype) for table in schedule.tables],
        schedule.failures,
        frozenset(linker.kept),
    )
    families = [launch.impl.family for launch in launches if isinstance(launch, Dispatch)]
    plan.is_storable = not can_report and all(family.is_stored for family in families)
    return plan


def _placed(schedule: Schedule, linker: Linker) -> Iterator[tuple[Placed, bool]]:
    """Each launch on its memory, with whether it binds sizes."""
    known: dict[int, Any] = {}
    for _, _, work, renaming in schedule.entries:
        for launch, _ in work:
            if id(launch) not in known:
                known[id(launch)] = launch.bind(linker), linker.take_opened()
            bound, opened = known[id(launch)]
            if isinstance(bound, list):
                memory = linker.memory(opened, renaming)
                bound = [PlacedStep(step, memory) for step in bound]
            yield bound, isinstance(launch, DriverLaunch) and launch.binds


def _joined(bound: Sequence[tuple[Placed, bool]], schedule: Schedule) -> Iterator[tuple[Part, bool]]:
    """Runs of native launches as programs, each with whether it binds sizes. One that does ends there."""
    steps: list[Any] = []
    for binds, group in groupby(bound, key=lambda pair: pair[1]):
        for item, _ in group:
            if isinstance(item, list):
                steps += item
                continue
            if steps:
                yield _part(steps, schedule), False
            yield item, False
            steps = []
        if binds:
            yield _part(steps, schedule), True
            steps = []
    if steps:
        yield _part(steps, schedule), False


def _part(bound: Placed, schedule: Schedule) -> Part:
    return Program(bound, symbols=schedule.symbols) if isinstance(bound, list) else bound


class ReportingPlan(Plan):
    """Keeps its schedule, so that it can tell what ran, and can run and time each launch on its own."""

    can_report = True

    def __init__(
        self, schedule: Schedule, bound: Sequence[tuple[Placed, bool]], scope: Scope, *others: Any
    ) -> None:
        super().__init__(scope, *others)
        self._schedule, self._bound, self._scope = schedule, bound, scope
        self._separate: list[Part] | None = None
        self._is_verbose = settings.verbose()
        self.nbytes += BYTES_PER_ENTRY * len(schedule.entries)

    def run(
        self,
        call: CallSizes,
        inputs: Sequence[np.ndarray],
        resources: Resources,
        targets: Targets,
        log: Log | None,
    ) -> list[np.ndarray]:
        is_timed, spent = log is not None and log.is_timed, list[Spent]()
        parts = self._timed_parts(resources, spent) if is_timed or self._is_verbose else self._parts
        outputs, value = self._run(parts, call, inputs, resources, targets)
        if log is not None:
            self._schedule.report(value, spent if is_timed else None, log)
        return outputs

    def _timed_parts(self, resources: Resources, spent: list[Spent]) -> list[tuple[Part, bool]]:
        if self._separate is None:
            with resources.planning(), self._scope:
                self._separate = [_part(item, self._schedule) for item, _ in self._bound]
        each = zip(self._schedule.launches, self._separate, self._bound, strict=True)
        return [(partial(self._time, launch, part, spent), binds) for launch, part, (_, binds) in each]

    def _time(self, launch: Any, part: Part, spent: list[Spent], frame: Frame) -> None:
        tally: Any = launch.tally if isinstance(launch, Dispatch) else [0]
        before, start = int(tally[0]), time.perf_counter()
        run_part(part, frame)
        spent.append(Spent(time.perf_counter() - start, 2 * (int(tally[0]) - before)))
        if self._is_verbose and isinstance(launch, Dispatch):
            node = with_sizes(launch.impl.node, frame.value)
            verbose.report(node, launch.impl.name, launch.arithmetic, spent[-1].seconds)
