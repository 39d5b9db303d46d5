"""What a comparison found, the ratios that follow from it, and its JSON form."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.contenders import Settings
from benchmarks.suites import Target


@dataclass
class Timing:
    """One variant of one contender on one case. If `failure` is set, it has no time."""

    contender: str
    variant: str = ""
    error: float | None = None  # as a share of the largest output
    rounds: list[float] = field(default_factory=list)  # seconds a call
    failure: str = ""

    @property
    def seconds(self) -> float:
        """The median round. The best one would favour whoever met a quiet moment of the machine."""
        return statistics.median(self.rounds)


@dataclass
class CaseResult:
    name: str
    flops: int
    count: int
    targets: list[Target]
    subject: str
    timings: list[Timing]

    def best(self, *contenders: str) -> Timing | None:
        timed = [t for t in self.timings if t.contender in contenders and t.rounds and not t.failure]
        return min(timed, key=lambda timing: timing.seconds, default=None)

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(t.contender for t in self.timings if t.contender != self.subject))

    @property
    def times(self) -> tuple[float, float] | None:
        """The seconds of (the fastest peer, us), if both ran."""
        peer, ours = self.best(*self.peers), self.best(self.subject)
        return (peer.seconds, ours.seconds) if peer and ours else None

    @property
    def ratio(self) -> float | None:
        return self.times[0] / self.times[1] if self.times else None


@dataclass
class SuiteResult:
    suite: str
    cpu: str
    settings: Settings
    versions: dict[str, str]
    missing: dict[str, str]  # contender: why it could not be loaded
    cases: list[CaseResult]
    left_out: int = 0  # cases that a filter removed


@dataclass(frozen=True)
class Score:
    """How one run did against one target."""

    target: Target
    run: SuiteResult
    cases: list[CaseResult]

    @property
    def ratios(self) -> list[float]:
        return [case.ratio for case in self.cases if case.ratio]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)

    @property
    def worst(self) -> float:
        return min(self.ratios)

    @property
    def total(self) -> float:
        counted = [(case.count, *case.times) for case in self.cases if case.times]
        return sum(count * peer for count, peer, _ in counted) / sum(
            count * ours for count, _, ours in counted
        )

    @property
    def verdict(self) -> str:
        """Empty where no target binds."""
        aims = {name: aim for name in ("mean", "worst", "total") if (aim := getattr(self.target, name))}
        settings = self.run.settings
        if not aims or settings.cold or settings.tuned or settings.threads > 2 or not settings.channels_last:
            return ""
        if self.run.missing or self.run.left_out or len(self.ratios) < len(self.cases):
            return "incomplete"
        missed = [name for name, aim in aims.items() if getattr(self, name) < aim]
        return "missed: " + ", ".join(missed) if missed else "met"


def scores(runs: list[SuiteResult]) -> list[Score]:
    """A score for each target and run, with the runs of one target side by side."""
    found: dict[Target, list[Score]] = {}
    for run in runs:
        for target in dict.fromkeys(target for case in run.cases for target in case.targets):
            cases = [case for case in run.cases if target in case.targets]
            found.setdefault(target, []).append(Score(target, run, cases))
    return [score for group in found.values() for score in group]


def save(runs: list[SuiteResult], path: Path) -> None:
    path.write_text(json.dumps([asdict(run) for run in runs], indent=1), encoding="utf-8")


def load(path: Path) -> list[SuiteResult]:
    try:
        runs = json.loads(path.read_bytes())
        for run in runs:
            for case in run["cases"]:
                case["targets"] = [Target(**target) for target in case["targets"]]
                case["timings"] = [Timing(**timing) for timing in case["timings"]]
            run["cases"] = [CaseResult(**case) for case in run["cases"]]
            run["settings"] = Settings(**run["settings"])
        return [SuiteResult(**run) for run in runs]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold the results of a comparison ({error})") from error
