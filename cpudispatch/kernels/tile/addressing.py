"""The *addressing* of a tile: where the rows of A and C are, and the walk over them.

A kernel's arguments are the addresses `a, b, c, operands, ahead, spare`, those of its addressing, the
integers `rows, depth, ahead_step`, and one of its addressing. `operands` is the epilogue's record, and
`spare` is room for one widened panel, or for sums that wait. The depth counts words. While a panel is at
work the memory from `ahead` on is prefetched, `ahead_step` bytes further for every few words.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from ...compile.value import Value
from ...compile.vector import Builder, Words

# In bytes. A step is one word along the depth. Packed operands need no steps, and B no columns.
STRIDES = "a_row a_step b_step b_column b_panel c_row"


class _Below(Value):
    """The number of a row that is a constant `distance` below `top`. LLVM forgets that between blocks."""

    __slots__ = ("distance", "top")

    def __init__(self, top: Value, distance: int) -> None:
        super().__init__(top.ir, (top + distance).raw)
        self.top, self.distance = top, distance


class Addressing:
    """Begins a kernel, and holds its arguments."""

    own_pointers: ClassVar[int]
    words: Value  # in a column of B

    def __init__(self, k: Builder) -> None:
        self.k = k
        self.a, self.b, self.c, self.operands, self.ahead, self.spare, *rest = k.arguments(
            6 + self.own_pointers, 4
        )
        *self._pointers, self.rows, self.depth, self.ahead_step, self._count = rest

    @contextmanager
    def panels(self, width: int) -> Iterator[tuple[Value | int, Value | int]]:
        """For each panel: its first column, and its offset from `b`."""
        yield 0, 0

    @contextmanager
    def runs(self, rows: list[Value], carry: list[Any]) -> Iterator[list[Value]]:
        """For each run of `depth` words: where it starts in each of these rows of A."""
        with self.origins(carry) as origin:
            yield [self.source(origin, row) for row in rows]

    @contextmanager
    def origins(self, carry: list[Any]) -> Iterator[Value]:
        """For each run: the address that its rows are counted from."""
        yield self.a

    def source(self, origin: Value, row: Value) -> Value:
        raise NotImplementedError

    def places(self, rows: list[Value]) -> list[Value]:
        """Where these rows of C start."""
        raise NotImplementedError

    def down_rows(
        self,
        heights: tuple[int, ...],
        one_tile: Callable[[list[Value]], None],
        carry: list[Any] | None = None,
    ) -> None:
        """Call `one_tile` with the numbers of each tile's rows.

        With two heights that differ by one, no short tail runs at a fraction of the speed. What the last
        tile still has too many of repeats the last row.
        """
        k, tall, low = self.k, heights[0], heights[-1]
        done = k.index(0)
        if low < tall:
            done = k.at_least(self.rows - (self.rows + low) // tall * low, 0) * tall
            with k.loop(done, step=tall, carry=carry) as top:
                one_tile([_Below(top, row) for row in range(tall)])
        with k.loop(self.rows, start=done, step=low, carry=carry) as top:
            one_tile([top, *(k.at_most(top + row, self.rows - 1) for row in range(1, low))])


class Strided(Addressing):
    """Matrices. Takes a record of `STRIDES`, and the number of `columns`, which may be several panels'."""

    own_pointers = 1

    def __init__(self, k: Builder) -> None:
        super().__init__(k)
        self.stride, self.columns, self.words = (
            Words(k, self._pointers[0], STRIDES).index,
            self._count,
            self.depth,
        )

    @contextmanager
    def panels(self, width: int) -> Iterator[tuple[Value | int, Value | int]]:
        with self.k.loop((self.columns + (width - 1)) // width) as panel:
            yield panel * width, panel * self.stride("b_panel")

    def source(self, origin: Value, row: Value) -> Value:
        return origin + row * self.stride("a_row")

    def places(self, rows: list[Value]) -> list[Value]:
        c_row = self.stride("c_row")
        return [self.c + row * c_row for row in rows]


class Tabled(Addressing):
    """Pixels and taps, for one panel. Takes a table of pixels, a table of taps, and the number of taps.

    A pixel has two offsets, into `a` and into `c`, so a tile may span lines of an image. A tap has the offset
    of its run in a pixel's window. B has all taps in order.
    """

    own_pointers = 2

    def __init__(self, k: Builder) -> None:
        super().__init__(k)
        self._pixels, self._taps = self._pointers
        self.words = self.depth * self._count

    @contextmanager
    def origins(self, carry: list[Any]) -> Iterator[Value]:
        with self.k.loop(self._count, carry=carry) as tap:
            yield self.a + self.k.load_index(self._taps + tap * 8)

    def source(self, origin: Value, row: Value) -> Value:
        return origin + self.k.load_index(self._entry(row))

    def places(self, rows: list[Value]) -> list[Value]:
        return [self.c + self.k.load_index(self._entry(row) + 8) for row in rows]

    def _entry(self, row: Value) -> Value:
        top, distance = (row.top, row.distance) if isinstance(row, _Below) else (row, 0)
        return self._pixels + top * 16 + distance * 16
