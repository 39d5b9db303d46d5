"""The depthwise kernel: a few pixels of one line at a time, vectorised over channels."""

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


@Generator
def depthwise(k: Builder, strip: Strip, line: Line, epilogue: Epilogue) -> None:
    """Compute `strips` strips side by side.

    For each of `runs` runs of taps, `table` holds their offset in a panel of weights, the address of the
    first column, and the address of each edge column, which for padding is that of zero points.

    A strip visits memory in an order that hardware cannot foresee. So the next line's input, from `ahead` on,
    and the next strip's sums may be prefetched in order.
    """
    table, weights, sums, operands, ahead, runs, strips, panel_bytes = k.arguments(5, 3)
    k = k.widened(strip.vectors)
    finisher, entry_bytes = Finisher(k, epilogue, operands), 8 * (2 + len(line.edges))
    advance, strip_bytes = strip.pixels * strip.jump * line.column_pitch, strip.pixels * line.sums_pitch
    input_size, output_size = line.input_dtype.itemsize, epilogue.output_dtype.itemsize
    input_zero = None
    if line.input_zero is not None:
        input_zero = k.broadcast(finisher.operands.pointer("input_zero"), line.input_zero)

    def prefetch(index: Value, channel: Value) -> None:
        has_gaps = (
            line.column_pitch > line.channels * input_size or line.sums_pitch > line.channels * output_size
        )
        if has_gaps:  # a view
            coming = ahead + (index * advance + channel * input_size)
            for column in range(strip.pixels * strip.jump):
                k.prefetch(coming + column * line.column_pitch, level=2)
            coming = sums + (index * strip_bytes + channel * output_size)
            for pixel in range(strip.pixels):
                k.prefetch(coming + (strip_bytes + pixel * line.sums_pitch))
            return
        size = strip.pixels * line.prefetches * input_size
        coming = ahead + (index * line.channels + channel) * size
        for offset in range(0, size * k.lanes, CACHE_LINE):
            k.prefetch(coming + offset, level=2)
        coming = sums + (index * strip_bytes + channel * (strip.pixels * output_size))
        for offset in range(0, strip.pixels * output_size * k.lanes, CACHE_LINE):
            k.prefetch(coming + (strip_bytes + offset))

    def one_vector(index: Value, vector: Value, count: int) -> None:
        channel = vector * k.lanes
        offset, panel = index * advance + channel * input_size, weights + vector * panel_bytes
        if line.prefetches:
            prefetch(index, channel)
        target = sums + (index * strip_bytes + channel * output_size)
        region = Region([target] * strip.pixels, [count], channel)
        totals = finisher.start(region)
        with k.loop(runs * entry_bytes, step=entry_bytes, carry=totals) as at:
            entry = table + at
            run, first = panel + k.load_index(entry), k.load_pointer(entry + 8) + offset
            w = [k.load(run + tap * k.vector_bytes) for tap in range(strip.taps)]
            if line.has_weight_zero:
                zero = k.load(
                    finisher.operands.pointer("weight_zero") + channel * 4, count, np.dtype(np.int32)
                )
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
        finisher.store(
            totals, region._replace(places=[target + i * line.sums_pitch for i in range(strip.pixels)])
        )

    vectors, tail = divmod(line.channels, k.lanes)
    with k.loop(strips) as index:
        with k.loop(vectors) as vector:
            one_vector(index, vector, k.lanes)
        if tail:
            one_vector(index, k.index(vectors), tail)
