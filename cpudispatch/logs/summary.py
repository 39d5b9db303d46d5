"""Adds logs up. Memory grows with the number of distinct primitives, never with the number of lines."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from .events import Aside, Creation, Diagnostic, Execution, Header, Incomplete, Refusal
from .scan import Source, scan

HOW_TO_LOG = (
    "To get a log, run the program with ONEDNN_VERBOSE=1 (DNNL_VERBOSE or MKLDNN_VERBOSE in old releases) "
    "or CPUDISPATCH_VERBOSE=1 and save its standard output, or run OpenVINO's benchmark_app with -pc."
)

# Enough line numbers to find the damage by.
_INCOMPLETE_LINES_KEPT = 5

Key = TypeVar("Key", bound=Hashable)


@dataclass(slots=True)
class Tally:
    """Calls and their time. First calls are also kept apart, since they can include one-off work."""

    calls: int = 0
    total_ms: float = 0.0
    first_calls: int = 0
    first_ms: float = 0.0

    def add(self, time_ms: float) -> None:
        if not self.calls:
            self.first_calls, self.first_ms = 1, time_ms
        self.calls += 1
        self.total_ms += time_ms

    def merge(self, other: Tally) -> None:
        self.calls += other.calls
        self.total_ms += other.total_ms
        self.first_calls += other.first_calls
        self.first_ms += other.first_ms

    @property
    def call_ms(self) -> float:
        """The mean time of a call. Each primitive's first call is left out if it has later ones."""
        later_calls = self.calls - self.first_calls
        if later_calls:
            return max(self.total_ms - self.first_ms, 0.0) / later_calls
        return self.total_ms / self.calls if self.calls else 0.0


Executions = list[tuple[Execution, Tally]]


def total(tallies: Iterable[Tally]) -> Tally:
    result = Tally()
    for tally in tallies:
        result.merge(tally)
    return result


def group(executions: Executions, key: Callable[[Execution], Key]) -> dict[Key, Executions]:
    """The executions under each key, the costliest group first."""
    groups: dict[Key, Executions] = defaultdict(list)
    for call, tally in executions:
        groups[key(call)].append((call, tally))
    return dict(sorted(groups.items(), key=lambda item: -sum(tally.total_ms for _, tally in item[1])))


def total_of(executions: Executions) -> Tally:
    return total(tally for _, tally in executions)


@dataclass
class LogFile:
    """What is known about one file, beside its times."""

    name: str
    header: dict[str, str] = field(default_factory=dict)
    has_records: bool = False
    incomplete: int = 0
    incomplete_lines: list[int] = field(default_factory=list)


@dataclass
class Run:
    """What ran under one header. A file may hold several runs, and their CPUs may differ."""

    announced_isa: str = ""
    executions: dict[Execution, Tally] = field(default_factory=lambda: defaultdict(Tally))


class Summary:
    """The sum of one or more logs."""

    def __init__(self) -> None:
        self.files: list[LogFile] = []
        self.runs: list[Run] = []
        self.creations: dict[Creation, Tally] = defaultdict(Tally)
        self.asides: dict[Aside, Tally] = defaultdict(Tally)
        self.diagnostics: Counter[str] = Counter()
        self.refusals: Counter[Refusal] = Counter()
        # By (kind, problem, propagation). The inner dictionaries are sets that keep oneDNN's order.
        self.refusals_of: dict[tuple[str, str, str], dict[Refusal, None]] = defaultdict(dict)

    def add(self, source: Source, name: str) -> None:
        log = LogFile(name)
        self.files.append(log)
        runs = {"": Run()}
        executions = runs[""].executions
        unclaimed: dict[str, dict[Refusal, None]] = defaultdict(dict)

        for subject, time_ms in scan(source):
            log.has_records = True
            match subject:
                case Execution():
                    executions[subject].add(time_ms)
                    if subject.kind in unclaimed:
                        self._claim(unclaimed.pop(subject.kind), subject, just_created=False)
                case Creation(call):
                    self.creations[subject].add(time_ms)
                    if call.kind in unclaimed:
                        self._claim(unclaimed.pop(call.kind), call, just_created=True)
                case Refusal(kind=kind, problem=problem, propagation=propagation):
                    self.refusals[subject] += 1
                    unclaimed[kind][subject] = None
                    if problem:
                        self.refusals_of[kind, problem, propagation][subject] = None
                case Aside():
                    self.asides[subject].add(time_ms)
                case Diagnostic(text):
                    self.diagnostics[text] += 1
                case Header(fact, value):
                    log.header[fact] = value
                    if fact == "isa":
                        executions = runs.setdefault(value, Run(value)).executions
                case Incomplete(line_number):
                    log.incomplete += 1
                    if log.incomplete <= _INCOMPLETE_LINES_KEPT:
                        log.incomplete_lines.append(line_number)
        self.runs += runs.values()

    def _claim(self, refusals: dict[Refusal, None], call: Execution, just_created: bool) -> None:
        """Give `call` the refusals that led up to it. Most name no problem, so only their place can tell."""
        named = {refusal.problem for refusal in refusals if refusal.problem}
        if named == {call.problem} or (just_created and not named):
            key = call.kind, call.problem, call.propagation
            self.refusals_of[key] = refusals | self.refusals_of[key]

    def executions(self, on_cpu: bool = True) -> Executions:
        """What ran on the CPU, or else what ran on a GPU."""
        return [
            (call, tally)
            for run in self.runs
            for call, tally in run.executions.items()
            if call.on_cpu == on_cpu
        ]
