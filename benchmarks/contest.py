"""Runs cases among their contenders: prepare each, check each output, then time them in turn."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.contenders import Settings
from benchmarks.problems import check_output, make_operands, true_answer
from benchmarks.results import CaseResult, Timing
from benchmarks.suites import Case
from benchmarks.worker import ContenderError, Worker

# A peer's variant is timed no more once even its best round is this many times the fastest peer's time.
HOPELESS = 1.6
# A variant gets a second round, in case its first was unlucky, unless a call takes longer than this.
# Of such costly variants, only each peer's best goes on.
COSTLY_SECONDS = 0.06


def _goes_on(timing: Timing, result: CaseResult) -> bool:
    if timing.failure:
        return False
    fastest = result.best(*result.peers)
    if timing.contender == result.subject or fastest is None:
        return True
    in_reach = min(timing.rounds) < HOPELESS * fastest.seconds
    if timing.seconds > COSTLY_SECONDS:
        return in_reach and timing is result.best(timing.contender)
    return in_reach or len(timing.rounds) < 2


class Contest:
    """Keeps each contender's process alive from case to case. Use it in a `with` block."""

    def __init__(self, settings: Settings, rounds: int) -> None:
        self.settings = settings
        self.rounds = rounds
        self.versions: dict[str, str] = {}
        self.missing: dict[str, str] = {}
        self._workers: dict[str, Worker] = {}

    def __enter__(self) -> Contest:
        # This process is never suspended, so its own BLAS must have no pool to spin.
        self._blas_limit = threadpool_limits(1)
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers.values():
            worker.close()
        self._blas_limit.restore_original_limits()

    def run(self, case: Case) -> CaseResult:
        names = (case.subject, *case.peers)
        self._start(names)
        answer = true_answer(case.node, make_operands(case.node))
        entries = [
            entry for name in names if name not in self.missing for entry in self._enter(name, case, answer)
        ]
        timings = [timing for timing, _ in entries]
        result = CaseResult(case.name, case.node.flops, case.count, list(case.targets), case.subject, timings)

        entries = [(timing, variant) for timing, variant in entries if not timing.failure]
        for _ in range(self.rounds):
            for timing, variant in entries:
                try:
                    timing.rounds.append(self._workers[timing.contender].ask("burst", variant))
                except ContenderError as error:
                    timing.failure = str(error)
            entries = [(timing, variant) for timing, variant in entries if _goes_on(timing, result)]
            entries.reverse()  # so that nobody always follows the same neighbour
        return result

    def _start(self, names: Iterable[str]) -> None:
        """Start those that are not running, which includes one that crashed on an earlier case."""
        absent = [name for name in names if name not in self._workers or not self._workers[name].is_alive]
        started = {name: Worker(name, self.settings) for name in absent if name not in self.missing}
        self._workers.update(started)
        for name, worker in started.items():
            try:
                self.versions[name] = worker.wait_until_loaded()
            except ContenderError as error:
                self.missing[name] = str(error)
                worker.close()

    def _enter(self, name: str, case: Case, answer: np.ndarray) -> list[tuple[Timing, int]]:
        """Prepare and check a contender's variants. Each comes back with its number in the worker."""
        worker = self._workers[name]
        try:
            timings = [Timing(name, variant) for variant in worker.ask("prepare", case.node)]
        except ContenderError as error:
            return [(Timing(name, failure=str(error)), 0)]
        for variant, timing in enumerate(timings):
            try:
                timing.error = check_output(worker.ask("output", variant), answer)
            except (ContenderError, ValueError) as error:
                timing.failure = str(error)
        return [(timing, variant) for variant, timing in enumerate(timings)]
