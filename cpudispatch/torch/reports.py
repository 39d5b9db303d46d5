"""Counts what we run of the compiled graphs, and what PyTorch does."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    """What became of the graphs that were compiled. Operators are counted by their names in ATen."""

    graphs: int = 0
    parts: int = 0  # the runs of our operators, between which PyTorch runs the others
    ours: Counter[str] = field(default_factory=Counter)
    in_pytorch: Counter[str] = field(default_factory=Counter)
    refused_calls: int = 0  # of parts, which PyTorch then ran: for sizes or data that we do not take

    def __str__(self) -> str:
        others = ", ".join(f"{count} {name}" for name, count in self.in_pytorch.most_common()) or "nothing"
        counts = f"graphs: {self.graphs}, parts: {self.parts}, our operators: {self.ours.total()}"
        refused = f"\ncalls of our parts that PyTorch ran: {self.refused_calls}" if self.refused_calls else ""
        return f"{counts}\nin PyTorch: {others}{refused}"


_reports: list[Report] = []


def report(*, clear: bool = False) -> Report:
    """Of all that was compiled in this process, or since the last call with `clear`."""
    total = Report()
    for part in _reports:
        total = Report(*(a + b for a, b in zip(vars(total).values(), vars(part).values(), strict=True)))
    if clear:
        _reports.clear()
    return total


def new_report() -> Report:
    """For one graph, to be filled in."""
    _reports.append(started := Report(graphs=1))
    return started
