"""What lowering makes of a graph: launches in order. It also tells which node each one counts for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..base.symbols import Size, Valuation
from ..impl_type import ImplDescType, format_impl_name
from ..machine.isa import Isa
from ..problem import Node
from ..problem.sizes import with_sizes
from .launches import Dispatch, Launch, PythonCall
from .ops import Op, Slice, Table
from .repeats import Renaming
from .report import Log, Row
from .tensors import Shape, Tensor
from .views import Buffer


class Work(NamedTuple):
    """A launch. One that only changes a tensor's order in memory says the tensor's shape."""

    launch: Launch
    reordered: Shape | None = None


class Spent(NamedTuple):
    """What was measured of a launch."""

    seconds: float
    skipped_flops: int


class Entry(NamedTuple):
    """The work for an operation, or for delivering an output.

    A repeat has the work of its original, whose buffers and constants are to be seen through `renaming`.
    """

    name: str
    op: Op | None
    work: Sequence[Work]
    renaming: Renaming


@dataclass(eq=False)
class Schedule:
    """Its buffers' arguments are numbered as the arrays of a `Frame` that follow the arena."""

    outputs: Sequence[Tensor]
    symbols: Sequence[Size]
    isa: Isa
    entries: list[Entry] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    # For each flag, the error that it stands for: words and sizes.
    failures: list[tuple[str | int, ...]] = field(default_factory=list)
    # Nodes that do not run, since the ranking prefers their parts. Tuning them may change that.
    alternatives: Sequence[Node] = ()

    @property
    def launches(self) -> list[Launch]:
        return [work.launch for entry in self.entries for work in entry.work]

    def uses(self) -> list[list[Buffer]]:
        """The buffers that each launch touches."""
        return [
            [renaming[view.buffer] for view in launch.views]
            for _, _, work, renaming in self.entries
            for launch, _ in work
        ]

    def report(self, value: Valuation, spent: list[Spent] | None, log: Log) -> None:
        """For these sizes, and with the time of each launch if it was taken."""
        rows, numbers = self._rows(value)
        seconds, skipped = [0.0] * len(rows), [0] * len(rows)
        for number, part in zip(numbers, spent or (), strict=False):
            seconds[number] += part.seconds
            skipped[number] += part.skipped_flops
        for number, row in enumerate(rows):
            timed = replace(row, seconds=seconds[number], skipped_flops=skipped[number])
            log.add((self, number), row if spent is None else timed)
        log.problems.update(with_sizes(i.impl.node, value) for i in self.launches if isinstance(i, Dispatch))
        log.problems.update({with_sizes(node, value): 0 for node in self.alternatives})

    def _rows(self, value: Valuation) -> tuple[list[Row], list[int]]:
        """The report's rows for these sizes, and the row of each launch. Reorders get rows of their own.

        A node that became several operations has one row, with the implementation that does the most.
        """
        rows: list[Row] = []
        numbers: list[int] = []
        # Each node's row, and the flops of its largest part. By its origin's id, since names may repeat.
        row_of: dict[int, tuple[int, int]] = {}
        for name, op, work, _ in self.entries:
            reorders = iter(range(len(rows), len(rows) + len(work)))
            rows += [Row(name, "Reorder", "reorder", value(shape)) for _, shape in work if shape is not None]
            own, number = [launch for launch, shape in work if shape is None], 0
            if op is not None:
                origin, *fused = op.origins
                number, heaviest = row_of.get(id(origin), (len(rows), -1))
                if isinstance(op, Slice) and heaviest < 0:
                    number = len(rows)  # each piece of a Split has a shape of its own
                if number == len(rows):
                    rows.append(Row(*origin, "view", None))
                row = rows[number]
                flops = sum(with_sizes(i.impl.node, value).flops for i in own if isinstance(i, Dispatch))
                if own and flops > heaviest:
                    arithmetic = own[0].arithmetic if isinstance(own[0], Dispatch) else None
                    row, heaviest = replace(row, impl=self._impl_name(own[0]), arithmetic=arithmetic), flops
                elif isinstance(op, Table) and heaviest < 0:
                    row = replace(row, impl="table")
                all_fused = tuple(dict.fromkeys([*row.fused, *fused]))
                rows[number] = replace(row, shape=value(op.y.shape), fused=all_fused, flops=row.flops + flops)
                row_of[id(origin)] = number, heaviest
            numbers += [number if shape is None else next(reorders) for _, shape in work]
        return rows, numbers

    def _impl_name(self, launch: Launch) -> str:
        if isinstance(launch, Dispatch):
            return launch.impl.name
        return (
            "ref_any"
            if isinstance(launch, PythonCall)
            else format_impl_name(ImplDescType.jit | self.isa.flag)
        )
