"""What ran, or would run, for each node of a model: the result of `explain` and `profile`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..base.text import printable

if TYPE_CHECKING:
    from ..problem import Node
    from .ops import Origin


@dataclass(frozen=True)
class Row:
    """One operation. `impl` is "view" where no data moves, and `seconds` is None unless it was timed."""

    name: str
    operator: str
    impl: str
    shape: tuple[int, ...] | None
    fused: tuple[Origin, ...] = ()
    flops: int = 0
    seconds: float | None = None
    arithmetic: str | None = None  # of a layer's products
    skipped_flops: int = 0  # those of `flops` that were left out, since they met a zero

    @property
    def skipped(self) -> float | None:
        """The share of a timed layer's products that were left out."""
        return self.skipped_flops / self.flops if self.flops and self.seconds is not None else None

    @property
    def gflops(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.flops and self.seconds else None

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "operator": self.operator,
            "impl": self.impl,
            "arithmetic": self.arithmetic,
            "shape": None if self.shape is None else list(self.shape),
            "fused": [origin._asdict() for origin in self.fused],
            "flops": self.flops,
            "time_ms": None if self.seconds is None else self.seconds * 1e3,
            "gflops": self.gflops,
            "skipped": self.skipped,
        }


class Log:
    """Collects what runs, for reports. Unless `is_timed`, only what later sizes depend on is run."""

    def __init__(self, *, is_timed: bool) -> None:
        self.is_timed = is_timed
        self.rows: dict[Hashable, Row] = {}
        self.problems: Counter[Node] = Counter()

    def add(self, key: Hashable, row: Row) -> None:
        """What runs again under the same key, as a loop's body does, adds up in one row."""
        if (old := self.rows.get(key)) is not None:
            seconds = None if row.seconds is None else row.seconds + (old.seconds or 0)
            skipped = row.skipped_flops + old.skipped_flops
            row = replace(row, seconds=seconds, flops=row.flops + old.flops, skipped_flops=skipped)
        self.rows[key] = row


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, iterate over its rows, or take `to_json()`.

    A profile also tells how long the model has spent so far on planning, with packing, and on compiling.
    """

    rows: Sequence[Row]
    input_shapes: dict[str, tuple[int, ...]]
    planning_seconds: float | None = None
    compiling_seconds: float | None = None

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def seconds(self) -> float:
        return sum(row.seconds or 0.0 for row in self.rows)

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": {name: list(shape) for name, shape in self.input_shapes.items()},
            "nodes": [row.to_json() for row in self.rows],
            "time_ms": self.seconds * 1e3 if self._is_timed else None,
            "planning_ms": None if self.planning_seconds is None else self.planning_seconds * 1e3,
            "compiling_ms": None if self.compiling_seconds is None else self.compiling_seconds * 1e3,
        }

    def __repr__(self) -> str:
        timed = ["ms", "GFLOP/s"] if self._is_timed else []
        timed += ["skipped"] * any(row.skipped for row in self.rows)
        table = [["node", "operator", "implementation", "arithmetic", "output", *timed, "fused"]]
        for row in self.rows:
            times = [f"{(row.seconds or 0) * 1e3:.3f}", f"{row.gflops:.1f}" if row.gflops else ""]
            times.append(f"{row.skipped:.0%}" if row.skipped else "")
            shape = "?" if row.shape is None else _shape_text(row.shape)
            cells = [row.name, row.operator, row.impl, row.arithmetic or "", shape, *times[: len(timed)]]
            table.append([printable(cell) for cell in (*cells, " ".join(o.operator for o in row.fused))])
        inputs = ", ".join(f"{name} {_shape_text(shape)}" for name, shape in self.input_shapes.items())
        opening = [*self._by_operator(), ""] if self._is_timed else []
        return "\n".join([printable(f"inputs: {inputs}"), *opening, *_aligned(table, timed), self._summary()])

    def _by_operator(self) -> list[str]:
        seconds: dict[str, list[float]] = defaultdict(list)
        for row in self.rows:
            if row.seconds:
                seconds[printable(row.operator)].append(row.seconds)
        table = [["operator", "nodes", "ms", "share"]]
        for operator, times in sorted(seconds.items(), key=lambda item: -sum(item[1])):
            table.append(
                [operator, str(len(times)), f"{sum(times) * 1e3:.3f}", f"{sum(times) / self.seconds:.0%}"]
            )
        planning, compiling = (
            1e3 * (spent or 0) for spent in (self.planning_seconds, self.compiling_seconds)
        )
        once = f"beside the kernels, since loading: planning {planning:.0f} ms, compiling {compiling:.0f} ms"
        return [*_aligned(table, table[0][1:]), once]

    @property
    def _is_timed(self) -> bool:
        return any(row.seconds is not None for row in self.rows)

    def _summary(self) -> str:
        if not self._is_timed:
            counts = Counter(row.impl for row in self.rows).most_common()
            return f"{len(self.rows)} operations: " + ", ".join(f"{count} {impl}" for impl, count in counts)
        seconds: dict[str, float] = {}
        for row in self.rows:
            if row.seconds:
                seconds[row.impl] = seconds.get(row.impl, 0.0) + row.seconds
        ranked = sorted(seconds.items(), key=lambda item: -item[1])
        shares = ", ".join(f"{impl} {spent / self.seconds:.0%}" for impl, spent in ranked)
        return f"total {self.seconds * 1e3:.3f} ms: {shares}"


def _aligned(table: list[list[str]], numbers: Sequence[str]) -> list[str]:
    """`numbers` are the headings of the columns that go to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    justify = [str.rjust if heading in numbers else str.ljust for heading in table[0]]
    return [
        "  ".join(
            align(cell, width) for cell, width, align in zip(cells, widths, justify, strict=True)
        ).rstrip()
        for cells in table
    ]


def _shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
