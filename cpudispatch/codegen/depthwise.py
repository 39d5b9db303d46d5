"""The depthwise kernel: a few pixels of one line at a time, vectorised over channels."""

from dataclasses import dataclass

from ..machine.isa import CACHE_LINE
from .brgemm import clip
from .compiler import Generator
from .value import Value
from .vector import Builder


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


@Generator
def depthwise(k: Builder, strip: Strip, line: Line) -> None:
    """Compute `strips` strips side by side.

    For each of `runs` runs of taps, `table` holds their offset in a panel of weights, the address of the
    first column, and the address of each edge column, which for padding is that of zeros.

    A strip visits memory in an order that hardware cannot foresee. So the next line's input, from `ahead` on,
    and the next strip's sums may be prefetched in order.
    """
    table, weights, sums, bias, addend, bounds, ahead, runs, strips, panel_bytes = k.arguments(7, 3)
    k = k.widened(strip.vectors)
    entry_bytes = 8 * (2 + len(line.edges))
    advance, strip_bytes = strip.pixels * strip.jump * line.column_pitch, strip.pixels * line.sums_pitch

    def prefetch(index: Value, channel: Value) -> None:
        if max(line.column_pitch, line.sums_pitch) > line.channels * k.itemsize:  # a view, with gaps
            for column in range(strip.pixels * strip.jump):
                k.prefetch(ahead + (index * advance + channel) + column * line.column_pitch, level=2)
            for pixel in range(strip.pixels):
                k.prefetch(sums + (index * strip_bytes + channel) + (strip_bytes + pixel * line.sums_pitch))
            return
        pixels = strip.pixels * line.prefetches
        coming = ahead + (index * (line.channels * k.itemsize) + channel) * pixels
        for offset in range(0, pixels * k.vector_bytes, CACHE_LINE):
            k.prefetch(coming + offset, level=2)
        coming = sums + (index * strip_bytes + channel * strip.pixels)
        for offset in range(0, strip.pixels * k.vector_bytes, CACHE_LINE):
            k.prefetch(coming + (strip_bytes + offset))

    def one_vector(index: Value, vector: Value, count: int) -> None:
        channel = vector * k.vector_bytes
        offset, panel = index * advance + channel, weights + vector * panel_bytes
        if line.prefetches:
            prefetch(index, channel)
        start = [k.splat(0)]
        with k.when(bias.differs(0), carry=start):
            start[0] = k.load(bias + channel, count)
        totals = start * strip.pixels
        with k.loop(runs * entry_bytes, step=entry_bytes, carry=totals) as at:
            entry = table + at
            run, first = panel + k.load_index(entry), k.load_pointer(entry + 8) + offset
            w = [k.load(run + tap * k.vector_bytes) for tap in range(strip.taps)]
            for column in range(strip.columns):
                if column in line.edges:
                    x = k.load(k.load_pointer(entry + 8 * (2 + line.edges.index(column))) + offset, count)
                else:
                    x = k.load(first + column * line.column_pitch, count)
                for pixel in range(strip.pixels):
                    if 0 <= (tap := column - pixel * strip.jump) < strip.taps:
                        totals[pixel] = k.fma(x, w[tap], totals[pixel])

        place = index * strip_bytes + channel
        with k.when(addend.differs(0), carry=totals):
            source = addend + place
            totals[:] = [x + k.load(source + i * line.sums_pitch, count) for i, x in enumerate(totals)]
        clipped, target = [totals], sums + place
        clip(k, clipped, bounds)
        for i, x in enumerate(clipped[0]):
            k.store(x, target + i * line.sums_pitch, count)

    vectors, tail = divmod(line.channels, k.lanes)
    with k.loop(strips) as index:
        with k.loop(vectors) as vector:
            one_vector(index, vector, k.lanes)
        if tail:
            one_vector(index, k.index(vectors), tail)
