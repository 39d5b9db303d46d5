"""The two products of attention for a few queries, which read a block of keys or values once, as it lies.

They are bound by memory. So each fetches the block that the other needs next, evenly through its own work and
in `STREAMS` parts side by side, of which one core draws a fifth more than of a single one.

Both take the states' queries or sums, the scores, the block, and where prefetching starts. Then come the
numbers of rows and of keys, the strides of the states, the scores and the block, the distance between the
streams, and how far each goes on for every `KEYS` keys of a pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...compile.compiler import Generator
from ...compile.value import Value
from ...compile.vector import Builder
from ...machine.isa import CACHE_LINE
from ..tile.dots import settled

KEYS = STREAMS = 4
_UNROLLED = 32  # vectors of a key, at most


@dataclass(frozen=True)
class Streaming:
    """A *pass* goes through the block for `rows` queries, and for `columns` of a value's `size` elements."""

    rows: int
    size: int
    columns: int
    dtype: np.dtype
    prefetch_lines: int


class _Walk:
    def __init__(self, k: Builder, form: Streaming) -> None:
        self.k, self.form = k, form
        self._states, self._scores, self.block, ahead, *integers = k.arguments(4, 7)
        self._rows, self.keys, self._state_row, self._score_row, self.pitch, self._apart, self._step = (
            integers
        )
        self.ahead = [ahead]

    @contextmanager
    def row_tiles(self) -> Iterator[tuple[list[Value], list[Value]]]:
        """The states and the scores of each. What the last has too many of repeats the last row."""
        k = self.k
        with k.loop(self._rows, step=self.form.rows, carry=self.ahead) as top:
            rows = [k.at_most(top + i, self._rows - 1) for i in range(self.form.rows)]
            yield (
                [self._states + row * self._state_row for row in rows],
                [self._scores + row * self._score_row for row in rows],
            )

    def prefetch(self, ahead: Value) -> Value:
        for stream in range(STREAMS):
            for line in range(self.form.prefetch_lines):
                self.k.prefetch(ahead + self._apart * stream + line * CACHE_LINE, level=2)
        return ahead + self._step


@Generator
def score(k: Builder, form: Streaming) -> None:
    """The scores of a block of keys. They are written up to a multiple of `KEYS`."""
    walk = _Walk(k, form)
    # Where the tile takes every register, LLVM would load a query early and spill a sum.
    is_tight = k.lanes >= KEYS and k.isa.registers <= form.rows * (KEYS + 1) + 1
    k = k.with_lanes(max(k.lanes, KEYS))
    whole = form.size - form.size % k.lanes if form.size > _UNROLLED * k.lanes else 0
    with walk.row_tiles() as (queries, scores), k.loop(walk.keys, step=KEYS, carry=walk.ahead) as first:
        walk.ahead[0] = walk.prefetch(walk.ahead[0])
        keys = [walk.block + k.at_most(first + j, walk.keys - 1) * walk.pitch for j in range(KEYS)]
        sums = [[k.splat(0) for _ in keys] for _ in queries]

        def add(at: Value | int, count: int) -> None:
            xs = [k.load(query + at * k.itemsize, count) for query in queries]
            for j, key in enumerate(keys):
                w = k.load(key + at * form.dtype.itemsize, count, form.dtype)
                for row, x in zip(sums, xs, strict=True):
                    total = x * w if isinstance(at, int) and not at else k.fma(x, w, row[j])
                    row[j] = settled(k, total, in_order=True) if is_tight else total

        if whole:
            with k.loop(whole, step=k.lanes, carry=sums) as at:
                add(at, k.lanes)
        for i, count in enumerate(k.counts(form.size - whole)):
            add(whole + i * k.lanes, count)
        for target, row in zip(scores, sums, strict=True):
            k.write(_totals(k, row), target + first * k.itemsize)


def _totals(k: Builder, vectors: list[Value]) -> Value:
    """The sum of each of four vectors. Most shuffles stay within four lanes, where they are cheap."""
    for picks in ((0, k.lanes, 1, k.lanes + 1), (0, 1, k.lanes, k.lanes + 1)):
        low = [part + pick for part in range(0, k.lanes, 4) for pick in picks]
        high, pairs = [lane + 2 for lane in low], zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [k.shuffle(a, b, low) + k.shuffle(a, b, high) for a, b in pairs]
    (x,), lanes = vectors, k.lanes
    while lanes > 4:
        lanes //= 2
        x = k.shuffle(x, x, range(lanes)) + k.shuffle(x, x, range(lanes, 2 * lanes))
    return x


@Generator
def add_values(k: Builder, form: Streaming) -> None:
    """Add a block of values, times their weights, to the sums."""
    walk = _Walk(k, form)
    bulk, whole = walk.keys & -KEYS, form.size - form.size % form.columns

    def one_pass(targets: list[Value], weights: list[Value], column: Value | int, elements: int) -> None:
        counts, start = k.counts(elements), walk.block + column * form.dtype.itemsize
        sums = [[k.splat(0) for _ in counts] for _ in targets]

        def add(sums: list[list[Value]], key: Value) -> None:
            xs, value = [k.broadcast(row + key * k.itemsize) for row in weights], start + key * walk.pitch
            for j, count in enumerate(counts):
                w = k.load(value + j * k.lanes * form.dtype.itemsize, count, form.dtype)
                for row, x in zip(sums, xs, strict=True):
                    row[j] = k.fma(x, w, row[j])

        state: list[Any] = [sums, walk.ahead[0]]
        with k.loop(bulk, step=KEYS, carry=state) as first:
            state[1] = walk.prefetch(state[1])
            for j in range(KEYS):
                add(state[0], first + j)
        sums, walk.ahead[0] = state
        with k.loop(walk.keys, start=bulk, carry=sums) as key:
            add(sums, key)
        # All are loaded before any is stored, since a row may come twice.
        places = [row + (column + j * k.lanes) * k.itemsize for row in targets for j in range(len(counts))]
        totals = [k.load(at) + x for at, x in zip(places, (x for row in sums for x in row), strict=True)]
        for at, total in zip(places, totals, strict=True):
            k.store(total, at)

    with walk.row_tiles() as (targets, weights):
        with k.loop(whole, step=form.columns, carry=walk.ahead) as column:
            one_pass(targets, weights, column, form.columns)
        if whole < form.size:
            one_pass(targets, weights, whole, form.size - whole)
