"""Two logs side by side, matched by problem: what changed implementation, and what got slower."""

from __future__ import annotations

from dataclasses import dataclass

from .events import Execution
from .rebuild import problem_name
from .summary import Executions, Summary, Tally, group, total_of

# A call counts as slower or faster beyond this ratio. Two runs of one program differ by less.
_NOISE = 1.1


@dataclass(frozen=True)
class Side:
    """How one log ran a problem."""

    impl_names: tuple[str, ...]
    tally: Tally


@dataclass(frozen=True)
class Pair:
    """A problem in the two logs. A side is None if that log does not have it."""

    kind: str
    problem: str
    before: Side | None
    after: Side | None

    @property
    def changed_impl(self) -> bool:
        return bool(self.before and self.after and set(self.before.impl_names) != set(self.after.impl_names))

    @property
    def ratio(self) -> float | None:
        """The time of a call after, over that before."""
        if self.before and self.after and self.before.tally.call_ms:
            return self.after.tally.call_ms / self.before.tally.call_ms
        return None

    @property
    def verdict(self) -> str:
        if not self.before or not self.after:
            return "gone" if self.before else "new"
        before_ms, after_ms = self.before.tally.call_ms, self.after.tally.call_ms
        if after_ms > before_ms * _NOISE:
            return "slower"
        return "faster" if before_ms > after_ms * _NOISE else "same"

    @property
    def lost_ms(self) -> float:
        """The time that the change adds to the second log, which may have more calls than the first."""
        before, after = (side.tally if side else Tally() for side in (self.before, self.after))
        if not before.calls or not after.calls:
            return after.total_ms - before.total_ms
        return (after.call_ms - before.call_ms) * after.calls


def compare(before: Summary, after: Summary) -> list[Pair]:
    """Every problem of either log, the greatest loss first."""
    old, new = (group(summary.executions(), _match_key) for summary in (before, after))
    pairs = [Pair(*key, _side(old.get(key)), _side(new.get(key))) for key in old | new]
    return sorted(pairs, key=lambda pair: -pair.lost_ms)


def _match_key(call: Execution) -> tuple[str, str]:
    # Types, layouts and post-ops are left out: they are what a new release or setting changes.
    return call.kind.removesuffix("_v2"), problem_name(call)


def _side(executions: Executions | None) -> Side | None:
    if executions is None:
        return None
    return Side(tuple(group(executions, lambda call: call.impl_name)), total_of(executions))
