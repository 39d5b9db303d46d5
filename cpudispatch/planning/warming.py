"""Plans ahead for all sizes in some ranges.

The sizes make a box with an axis for each range. It is cut at the ends of buckets. In each piece a plan is
made for one point, and that plan's guards show which other points it serves, until none is left.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ..base.symbols import Atom, Guard, Range, Scope, Size, Valuation
from ..errors import ArgumentError, Error, ModelError, UnsupportedError
from . import resources
from .planner import Planner
from .signature import new_symbols, signature_of

# A piece with more points, which no plan is seen to serve whole, is halved.
MAX_POINTS = 1 << 16
# The inputs of a later stage show only in a run. Each piece gets this many, from one corner to the other.
RUNS_FOR_LATER_STAGES = 5

Box = Sequence[range]
Point = Sequence[int]
Region = tuple[Sequence[Size], Sequence[Guard]]
"""The sizes for which these symbols meet these guards."""


def pieces_of(box: Box) -> list[Box]:
    """Within each, all points have one signature and one bucket."""

    def cut(sizes: range) -> Iterator[range]:
        while sizes:
            top = sizes[0] if sizes[0] <= 2 else 1 << (sizes[0] - 1).bit_length()
            count = (top - sizes[0]) // sizes.step + 1
            yield sizes[:count]
            sizes = sizes[count:]

    return list(itertools.product(*map(cut, box)))


class Warming:
    """`values_at(point)` gives the planner's inputs, and `run_at(point)` runs it on made-up ones.

    `axes` says for each input which axis of the box each of its own follows, if any. The plans are pinned.
    Sizes that the computation refuses are passed over, since ranges need not fit each other everywhere.
    """

    def __init__(
        self,
        planner: Planner,
        axes: Sequence[Sequence[int | None]],
        values_at: Callable[[Point], Sequence[Any]],
        run_at: Callable[[Point], object],
    ) -> None:
        self._planner, self._axes, self._values_at, self._run_at = planner, axes, values_at, run_at
        self._refused: dict[Hashable, list[Region]] = defaultdict(list)
        self._plans: set[object] = set()
        self._has_stages = False
        self._error: Error | None = None

    def cover(self, piece: Box) -> None:
        self._cover(piece)
        if self._has_stages:
            turns, last = range(RUNS_FOR_LATER_STAGES), RUNS_FOR_LATER_STAGES - 1
            for point in {tuple(sizes[(len(sizes) - 1) * turn // last] for sizes in piece) for turn in turns}:
                self._run(point)

    def finish(self) -> None:
        """If no size at all could run, this raises the first error."""
        if self._error and not self._plans:
            raise self._error

    def _cover(self, box: Box) -> None:
        point, left = [sizes[0] for sizes in box], None
        while True:
            signature, sizes = signature_of(self._planner.ports, self._values_at(point))
            ranges = self._ranges(signature, sizes, box)
            regions = self._regions(signature, sizes)
            if all(_holds_in(region, ranges, box) for region in regions):
                return
            if math.prod(map(len, box)) > MAX_POINTS:
                axis, longest = max(enumerate(box), key=lambda pair: len(pair[1]))
                for half in (longest[: len(longest) // 2], longest[len(longest) // 2 :]):
                    self._cover([*box[:axis], half, *box[axis + 1 :]])
                return
            left = np.ones(tuple(map(len, box)), bool) if left is None else left
            left &= ~_mask(regions, ranges, box)
            left[tuple(sizes.index(size) for sizes, size in zip(box, point, strict=True))] = False
            if not left.any():
                return
            point = [box[axis][at] for axis, at in enumerate(np.unravel_index(left.argmax(), left.shape))]

    def _ranges(self, signature: Any, sizes: list[int], box: Box) -> list[tuple[int | None, int]]:
        """For each symbol, the axis of the box that it follows, and its value."""
        followed: dict[int, int | None] = {}
        for entry, axes in zip(signature, self._axes, strict=True):
            for code, axis in zip(entry[1] if entry else (), axes, strict=False):
                if code < 0:
                    followed[~code] = axis
        return [(followed.get(number), size) for number, size in enumerate(sizes)]

    def _regions(self, signature: Any, sizes: list[int]) -> list[Region]:
        """Where they all hold, the planner does what it does for these sizes."""
        for symbols, guards in self._refused[signature]:
            value = Valuation(zip(symbols, sizes, strict=True))
            if all(guard.admits(value(guard.size)) for guard in guards):
                return [(symbols, guards)]
        try:
            trace, plan = self._planner.plan_for(signature, sizes)
        except (ModelError, ArgumentError) as error:
            self._error = self._error or error.with_traceback(None)
            self._refused[signature].append(self._refusal(signature, sizes, error))
            return self._refused[signature][-1:]
        plan.is_pinned = True
        self._plans.add(plan)
        if len(self._plans) > resources.MAX_PLANS // 2:
            raise UnsupportedError(f"these ranges need more than {resources.MAX_PLANS // 2} plans")
        self._has_stages |= trace.rest is not None
        return [(guards.symbols, guards.conditions) for guards in (trace.outline.guards, plan.guards)]

    def _refusal(self, signature: Any, sizes: list[int], error: Error) -> Region:
        """The sizes whose trace fails as this one's does. An error from after the trace is raised."""
        scope = _Unpinned(new_symbols(sizes))
        try:
            with self._planner.resources.planning():
                self._planner.tracer(signature, scope)
        except (ModelError, ArgumentError):
            return scope.symbols[: len(sizes)], scope.guards_before_pins()
        raise error

    def _run(self, point: Point) -> None:
        shared = self._planner.resources
        since = shared.clock
        try:
            self._run_at(point)
        except (ModelError, ArgumentError):  # made-up data need not suit it
            pass
        for plan in list(shared.plans):
            plan.is_pinned |= plan.last_used > since


class _Unpinned(Scope):
    """An error's message pins the sizes that it names, although the error does not depend on them."""

    _before: list[Guard] | None = None
    _after: list[Any] | None = None

    def pin(self, x: Size) -> int:
        low, high = self.narrowed(x)
        if low < high:
            self._before = self.guards_before_pins()
            low = super().pin(x)
            self._after = self._state()
        return low

    def guards_before_pins(self) -> list[Guard]:
        """Without the pins that came after the last comparison that left a guard."""
        if self._before is not None and self._after == self._state():
            return self._before
        return [Guard(g.size, g.lower, g.upper, copy.copy(g.excluded)) for g in self.guards]

    def _state(self) -> list[Any]:
        return [(g.size.token, g.lower, g.upper, len(g.excluded)) for g in self.guards]


def _holds_in(region: Region, ranges: Sequence[tuple[int | None, int]], box: Box) -> bool:
    """By the ends of the ranges alone. False may be wrong."""
    ends = [(size, size) if axis is None else (box[axis][0], box[axis][-1]) for axis, size in ranges]
    scope = Scope((item, Range(*pair, pair[0], None)) for item, pair in zip(region[0], ends, strict=True))
    for guard in region[1]:
        low, high = scope.bounds(guard.size)
        if low < guard.lower or high > guard.upper or any(low <= n <= high for n in guard.excluded):
            return False
    return True


def _mask(regions: Sequence[Region], ranges: Sequence[tuple[int | None, int]], box: Box) -> np.ndarray:
    grids = np.ix_(*(np.arange(sizes.start, sizes.stop, sizes.step) for sizes in box))
    values: list[Any] = [size if axis is None else grids[axis] for axis, size in ranges]
    mask = np.ones((), bool)
    for symbols, guards in regions:
        value = _OnGrids(zip(symbols, values, strict=True))
        for guard in guards:
            found = np.asarray(value(guard.size))
            mask = mask & (found >= guard.lower) & (found <= guard.upper) & ~np.isin(found, [*guard.excluded])
    return mask


class _OnGrids(Valuation):
    """For arrays of values."""

    def _factor(self, atom: Atom) -> Any:
        if atom not in self._known:
            self._known[atom] = _OPERATIONS[atom.name](*map(self, atom.operands))
        return self._known[atom]


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "quotient": lambda a, b: np.where(b, a // np.where(b, b, 1), 0),
    "remainder": lambda a, b: np.where(b, a % np.where(b, b, 1), 0),
    "least": np.minimum,
    "if_negative": lambda a, b, c: np.where(a < 0, b, c),
}
