"""The depthwise kernel: a few pixels of one line at a time, vectorised over channels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ....compile.compiler import Generator
from ....compile.value import Value
from ....compile.vector import Builder
from ....machine.isa import CACHE_LINE
from ...tile.epilogue import Epilogue, Finisher, Region


@dataclass(frozen=True)
class Strip:
    """`pixels` outputs side by side. They share the loads for a run of `taps` adjacent taps."""

    pixels: int
    vectors: int  # of channels
    taps: int
    jump: int  # columns from one output's window to the next
    runs: int = 0  # in a window, for the kernel that is unrolled over them

    @property
    def columns(self) -> int:
        return (self.pixels - 1) * self.jump + self.taps


@dataclass(frozen=True)
class Line:
    """Where a strip's pixels are. Constant offsets spare a third of the kernel's instructions."""

    channels: int
    column_pitch: int  # bytes
    sums_pitch: int
    edges: tuple[int, ...]  # the columns of a strip that may be padding
    prefetches: int  # input pixels to prefetch for each output
    input_dtype: np.dtype
    # An 8-bit layer's zero points are taken off as the operands are loaded.
    input_zero: np.dtype | None = None  # its type
    has_weight_zero: bool = False

    @property
    def entry_bytes(self) -> int:
        """Of a run in the table."""
        return 8 * (2 + len(self.edges))


class Walk:
    """Begins a kernel, which computes `strips` strips side by side, and holds its arguments.

    For each of `runs` runs of taps, `table` holds their offset in a panel of weights, the address of the
    first column, and the address of each edge column, which for padding is that of zero points.

    A strip visits memory in an order that hardware cannot foresee. So the next line's input, from `ahead` on,
    and the next strip's sums may be prefetched in order.
    """

    def __init__(
        self, k: Builder, strip: Strip, line: Line, epilogue: Epilogue, order: Sequence[int] = ()
    ) -> None:
        self.table, self.weights, self._sums, operands, self._ahead, *numbers = k.arguments(5, 3)
        self.runs, self._strips, self.panel_bytes = numbers
        self.k, self.strip, self.line = k.widened(strip.vectors), strip, line
        self.finisher = Finisher(self.k, epilogue, operands, order)
        self.advance = strip.pixels * strip.jump * line.column_pitch
        self._strip_bytes, self._output_size = strip.pixels * line.sums_pitch, epilogue.output_dtype.itemsize

    def each_vector(self, compute: Callable[[Value, Value, int], None]) -> None:
        """Call `compute(strip, vector, count of channels)`."""
        k = self.k
        vectors, tail = divmod(self.line.channels, k.lanes)
        with k.loop(self._strips) as index:
            with k.loop(vectors) as vector:
                compute(index, vector, k.lanes)
            if tail:
                compute(index, k.index(vectors), tail)

    def begin(self, index: Value, vector: Value, count: int) -> Region:
        """Prefetch, and give the place of a strip's sums for one vector of channels."""
        channel = vector * self.k.lanes
        if self.line.prefetches:
            self._prefetch(index, channel)
        target = self._sums + (index * self._strip_bytes + channel * self._output_size)
        return Region([target + i * self.line.sums_pitch for i in range(self.strip.pixels)], [count], channel)

    def weight_zero(self, vector: Value, count: int) -> Value | None:
        if not self.line.has_weight_zero:
            return None
        zeros = self.finisher.operands.pointer("weight_zero")
        return self.k.load(zeros + vector * (4 * self.k.lanes), count, np.dtype(np.int32))

    def _prefetch(self, index: Value, channel: Value) -> None:
        k, strip, line, strip_bytes = self.k, self.strip, self.line, self._strip_bytes
        input_size, output_size = line.input_dtype.itemsize, self._output_size
        has_gaps = (
            line.column_pitch > line.channels * input_size or line.sums_pitch > line.channels * output_size
        )
        if has_gaps:  # a view
            coming = self._ahead + (index * self.advance + channel * input_size)
            for column in range(strip.pixels * strip.jump):
                k.prefetch(coming + column * line.column_pitch, level=2)
            coming = self._sums + (index * strip_bytes + channel * output_size)
            for pixel in range(strip.pixels):
                k.prefetch(coming + (strip_bytes + pixel * line.sums_pitch))
            return
        size = strip.pixels * line.prefetches * input_size
        coming = self._ahead + (index * line.channels + channel) * size
        for offset in range(0, size * k.lanes, CACHE_LINE):
            k.prefetch(coming + offset, level=2)
        coming = self._sums + (index * strip_bytes + channel * (strip.pixels * output_size))
        for offset in range(0, strip.pixels * output_size * k.lanes, CACHE_LINE):
            k.prefetch(coming + (strip_bytes + offset))


@Generator
def depthwise(k: Builder, strip: Strip, line: Line, epilogue: Epilogue) -> None:
    """A strip's sums stay in registers while the runs pass. `Walk` describes the arguments."""
    walk = Walk(k, strip, line, epilogue)
    k, finisher, input_zero = walk.k, walk.finisher, None
    if line.input_zero is not None:
        input_zero = k.broadcast(finisher.operands.pointer("input_zero"), line.input_zero)

    def one_vector(index: Value, vector: Value, count: int) -> None:
        region, panel = walk.begin(index, vector, count), walk.weights + vector * walk.panel_bytes
        offset = index * walk.advance + vector * (k.lanes * line.input_dtype.itemsize)
        totals = finisher.start(region)
        with k.loop(walk.runs * line.entry_bytes, step=line.entry_bytes, carry=totals) as at:
            entry = walk.table + at
            run, first = panel + k.load_index(entry), k.load_pointer(entry + 8) + offset
            w = [k.load(run + tap * k.vector_bytes) for tap in range(strip.taps)]
            if (zero := walk.weight_zero(vector, count)) is not None:
                w = [weight - zero for weight in w]
            for column in range(strip.columns):
                if column in line.edges:
                    address = k.load_pointer(entry + 8 * (2 + line.edges.index(column))) + offset
                else:
                    address = first + column * line.column_pitch
                x = k.load(address, count, line.input_dtype)
                x = x if input_zero is None else x - input_zero
                for pixel, total in enumerate(totals):
                    if 0 <= (tap := column - pixel * strip.jump) < strip.taps:
                        total[0] = k.fma(x, w[tap], total[0])
        finisher.store(totals, region)

    walk.each_vector(one_vector)
