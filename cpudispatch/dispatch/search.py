"""The search for one node's fastest plan, within a time budget.

1. Admission: candidates are prepared and checked, the most promising first.
2. Heats: they run in interleaved rounds, so that drift hits all alike, and the slower half drops out.
3. The duel: the survivor meets the incumbent on fresh timings, since the best of many noisy ones is
   partly luck. It wins only by a margin above the noise.
"""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain

from ..compile.numba_code import only_if_compiled
from ..errors import Error
from ..kernels.candidates import by_estimate
from ..kernels.family import LAST_RESORT, Family, Target
from ..machine.topology import usable_cores
from .impl import Impl
from .ranking import Ranking
from .runner import Runner
from .workload import Workload

# Shares of the budget by which each phase ends. The rest is for saving the result.
_ADMISSION_END, _HEATS_END, _DUEL_END = 0.55, 0.75, 0.95
# Rounds that suffice; a search that has had them ends early.
_HEAT_ROUNDS, _DUEL_ROUNDS = 5, 40
_MIN_DUEL_ROUNDS = 3

# A plan is not tried if it is expected to take this many times as long as the best.
_PRUNE_FAMILY, _PRUNE_PLAN = 4.0, 2.0
_MAX_PACKED_BYTES = 512 << 20  # for all candidates together

# A gain must exceed both: placing the same arrays elsewhere in memory moves a time by about 2%.
_MIN_GAIN = 0.02
_STANDARD_ERRORS = 3.0
# BLAS is timed apart from the rest, so drift is not cancelled and it needs a wider margin.
_MIN_BLAS_GAIN = 0.1
# About how many times longer than a generated kernel the float64 reference takes.
_REFERENCE_SLOWDOWN = 50
_NUMBA_COMPILE_SECONDS = 4.0


@dataclass(eq=False)
class Contender:
    impl: Impl
    runner: Runner
    times: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


@dataclass(frozen=True)
class Outcome:
    """What a search found. `after` is `before` unless something clearly beat it."""

    before: Impl
    after: Impl
    before_seconds: float
    after_seconds: float
    timed: int  # candidates
    wrong: tuple[Impl, ...]  # candidates whose output failed the check


def is_clear_win(incumbent: Sequence[float], challenger: Sequence[float]) -> bool:
    """Tell from the times of paired rounds whether the challenger is faster beyond noise."""
    gains = [math.log(old / new) for old, new in zip(incumbent, challenger, strict=True)]
    if len(gains) < _MIN_DUEL_ROUNDS:
        return False
    gain = statistics.median(gains)
    # The standard error of a median, from the median deviation, which a descheduled round does not move.
    error = 1.86 * statistics.median(abs(each - gain) for each in gains) / math.sqrt(len(gains))
    return gain > max(_MIN_GAIN, _STANDARD_ERRORS * error)


def _identity(impl: Impl) -> tuple[object, ...]:
    return impl.family, impl.target, impl.plan


class Search:
    """One search. `run` may be called once."""

    def __init__(self, ranking: Ranking, incumbent: Impl, budget: float, cold: bool) -> None:
        self._ranking, self._incumbent = ranking, incumbent
        self._budget, self._cold = budget, cold
        self._start = time.perf_counter()
        self._work = Workload(ranking.node)
        self._admitted: list[Contender] = []
        self._wrong: list[Impl] = []
        self._has_reference = False  # until then, outputs are checked against the incumbent's
        self._admission_seconds = 0.0  # what the latest candidate took to admit

    def run(self) -> Outcome:
        """Search. What is found wrong never wins, even if only NumPy is left."""
        before = self._begin()
        self._admit_users_kernels()
        self._admit_all()
        self._admit_our_numba_kernels()
        best = self._heats(list(self._admitted) or [self._any_right()])
        if before in self._admitted and not self._duel(before, best):
            best = before
        best = self._try_blas(best)
        if best not in self._admitted:  # BLAS disagreed with it, and so did the reference
            best = self._any_right()
        return Outcome(
            before.impl, best.impl, before.seconds, best.seconds, len(self._admitted), tuple(self._wrong)
        )

    def _any_right(self) -> Contender:
        """The first in the whole ranking that passes the check, however long it takes."""
        for candidate in chain(self._admitted, map(self._offer, self._ranking.in_order(None))):
            if candidate:
                return candidate
        raise Error(f"every implementation gave a wrong output for {self._ranking.node!r}")

    def _has_time(self, seconds: float, phase_end: float) -> bool:
        return time.perf_counter() + seconds < self._start + phase_end * self._budget

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        paused = time.perf_counter()
        yield
        self._start += time.perf_counter() - paused

    def _prepared(self, impl: Impl) -> Contender:
        return Contender(impl, self._work.prepare(impl))

    def _begin(self) -> Contender:
        """Time the incumbent, and settle what outputs are checked against."""
        with self._clock_stopped():  # this code would be generated without tuning too
            first = self._prepared(self._incumbent)
        first.times.append(self._work.time(first.runner, cold=self._cold))
        self._admission_seconds = 2 * first.seconds
        if _REFERENCE_SLOWDOWN * min(first.seconds, first.impl.estimate) < self._budget / 10:
            self._consult_reference()
            self._admit(first.impl)
            return self._admitted[0] if self._admitted else first
        self._work.expect(*(array.copy() for array in self._work.written.values()))
        if self._has_time(first.seconds, _ADMISSION_END):
            first.times = [
                self._work.time(first.runner, cold=self._cold)
            ]  # the first call paid for page faults
        self._admitted.append(first)
        return first

    def _is_right(self, candidate: Contender) -> bool:
        return self._work.check(candidate.runner) <= self._work.tolerance

    def _consult_reference(self) -> None:
        """Check against the reference from now on, and check again what has been admitted without it."""
        self._work.expect_reference()
        self._has_reference = True
        for candidate in [candidate for candidate in self._admitted if not self._is_right(candidate)]:
            self._admitted.remove(candidate)
            self._wrong.append(candidate.impl)

    def _admit(self, impl: Impl) -> Contender | None:
        """Prepare, check and time a candidate."""
        candidate = self._prepared(impl)
        start = time.perf_counter()
        is_right = self._is_right(candidate)
        if not is_right and not self._has_reference:  # the fault may be the incumbent's
            self._consult_reference()
            is_right = self._is_right(candidate)
        if not is_right:
            self._wrong.append(impl)
            return None
        candidate.times.append(self._work.time(candidate.runner, cold=self._cold))
        self._admission_seconds = time.perf_counter() - start
        self._admitted.append(candidate)
        return candidate

    def _admit_users_kernels(self) -> None:
        """Whoever registers a kernel wants it timed. So each variant is, whatever the budget has left."""
        kernels: dict[Family, Target] = {}
        for family, target in self._ranking.runnable(lambda family, _: not family.is_trusted):
            kernels.setdefault(family, target)
        with self._clock_stopped():
            for family, target in kernels.items():
                for each in by_estimate(family, self._ranking.node, target):
                    if math.isfinite(each.estimate):
                        self._offer(Impl(self._ranking.node, *each), is_owed=True)

    def _admit_our_numba_kernels(self) -> None:
        """Those that are not the default come last, and are compiled only if the budget has room for that."""
        for favourite, *_ in self._plans(are_default=False):
            may_compile = self._has_time(_NUMBA_COMPILE_SECONDS, _ADMISSION_END)
            with nullcontext() if may_compile else only_if_compiled():
                self._offer(favourite)

    def _plans(self, *, are_default: bool = True) -> list[list[Impl]]:
        """The plans of each promising family and instruction set. Both are ordered by estimate."""
        node, groups = self._ranking.node, []
        # A narrower vector can suit few channels. Two steps down, or older code of one width, never pays.
        best, *lower = self._ranking.targets
        targets = [best, *(t for t in lower[:1] if t.isa.vector_bytes < best.isa.vector_bytes)]
        for family, target in self._ranking.runnable():
            is_wanted = family.is_tuned and target in targets and not family.repeats_another(node)
            if is_wanted and are_default == (family.is_default(node, target) or not family.is_trusted):
                groups.append(
                    [Impl(node, *each) for each in by_estimate(family, node, target, is_thorough=True)]
                )
        groups.sort(key=lambda group: group[0].estimate)
        limit = _PRUNE_FAMILY * groups[0][0].estimate if groups else 0
        return [group for group in groups if group[0].estimate <= limit or not group[0].family.is_trusted]

    def _admit_all(self) -> None:
        """Try each family's favourite, then the other plans.

        An estimate compares the plans of one family better than it compares families. So the favourite's
        measured time scales the estimates of the rest.
        """
        groups = self._plans()
        queue: list[tuple[float, Impl]] = []
        for favourite, *others in groups:
            if candidate := self._offer(favourite):
                scale = candidate.seconds / max(favourite.estimate, 1e-12)
                kept = [impl for impl in others if impl.estimate < LAST_RESORT or not impl.family.is_trusted]
                queue += [(scale * impl.estimate, impl) for impl in kept]
        fastest = min((candidate.seconds for candidate in self._admitted), default=0.0)
        for expected, impl in sorted(queue, key=lambda pair: pair[0]):
            if expected < _PRUNE_PLAN * fastest:
                self._offer(impl)

    def _offer(self, impl: Impl, *, is_owed: bool = False) -> Contender | None:
        """Admit a plan, unless it has been tried or time or memory has run out."""
        for candidate in self._admitted:
            if _identity(candidate.impl) == _identity(impl):
                return candidate
        has_room = self._work.packed_bytes < _MAX_PACKED_BYTES
        is_new = _identity(impl) not in map(_identity, self._wrong)
        can_try = has_room and self._has_time(self._admission_seconds, _ADMISSION_END)
        return self._admit(impl) if is_new and (can_try or is_owed or not self._admitted) else None

    def _rounds(self, candidates: list[Contender], count: int, phase_end: float) -> list[list[float]]:
        """Time the candidates in turn, for as many of `count` rounds as fit. Return each one's new times."""
        fresh: dict[Contender, list[float]] = {candidate: [] for candidate in candidates}
        cost = sum(candidate.seconds for candidate in candidates)
        for number in range(count):
            if not self._has_time(cost, phase_end):
                break
            # What ran just before decides what the caches hold, so the order alternates.
            for candidate in candidates[:: -1 if number % 2 else 1]:
                fresh[candidate].append(self._work.time(candidate.runner, cold=self._cold))
        for candidate, times in fresh.items():
            if len(times) >= _MIN_DUEL_ROUNDS:
                candidate.times = list(
                    times
                )  # these were taken side by side, which the earlier ones were not
            else:
                candidate.times += times
        return list(fresh.values())

    def _heats(self, runners: list[Contender]) -> Contender:
        while len(runners) > 1:
            # Each halving gets an equal part of the time left, so the close ones at the end get more rounds.
            left = self._start + _HEATS_END * self._budget - time.perf_counter()
            part = left / math.ceil(math.log2(len(runners)))
            rounds = int(part / sum(candidate.seconds for candidate in runners))
            enough = max(_HEAT_ROUNDS, _DUEL_ROUNDS // len(runners))
            self._rounds(runners, min(max(rounds, 1), enough), _HEATS_END)
            runners = sorted(runners, key=lambda candidate: candidate.seconds)[: (len(runners) + 1) // 2]
        return runners[0]

    def _duel(self, incumbent: Contender, challenger: Contender) -> bool:
        if challenger is incumbent:
            self._rounds([incumbent], _HEAT_ROUNDS, _DUEL_END)
            return False
        return is_clear_win(*self._rounds([incumbent, challenger], _DUEL_ROUNDS, _DUEL_END))

    def _try_blas(self, best: Contender) -> Contender:
        """BLAS goes last, because its idle threads spin and would slow down whatever is timed next."""
        node = self._ranking.node
        for family, target in self._ranking.runnable():
            # It brings its own threads, so it would win unfairly where we are held to fewer than all cores.
            if family.is_tuned or family is self._incumbent.family or target.threads < usable_cores():
                continue
            impl = Impl(node, *by_estimate(family, node, target)[0])
            if math.isfinite(impl.estimate) and self._has_time(20 * best.seconds, _DUEL_END):
                if (rival := self._admit(impl)) and rival.seconds < 2 * best.seconds:
                    (times,) = self._rounds([rival], _HEAT_ROUNDS, _DUEL_END)
                    if len(times) >= _MIN_DUEL_ROUNDS and rival.seconds < (1 - _MIN_BLAS_GAIN) * min(
                        best.times
                    ):
                        best = rival
        return best
