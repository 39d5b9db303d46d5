"""The depthwise kernel: a few pixels of one line at a time, vectorised over channels."""

from dataclasses import dataclass

from .brgemm import clip
from .compiler import Generator
from .value import Value
from .vector import Builder


@dataclass(frozen=True)
class Strip:
    """`pixels` outputs side by side. They share the loads for a run of `taps` adjacent taps."""

    pixels: int
    taps: int
    jump: int  # columns from one output's window to the next
    tail: int  # channels after the last whole vector

    @property
    def columns(self) -> int:
        return (self.pixels - 1) * self.jump + self.taps


@Generator
def depthwise(k: Builder, strip: Strip) -> None:
    """Compute `strips` strips, each `advance` bytes of input after the last, and store `valid` pixels of each.

    For each of `runs` runs of taps, `table` holds their offset in a panel of weights and then the address of
    every column. A column of padding points at zeros. Panels are one vector wide.
    """
    table, weights, sums, bias, addend, bounds, *integers = k.arguments(6, 7)
    runs, strips, advance, valid, vectors, pitch, panel_bytes = integers
    entry_bytes = 8 * (1 + strip.columns)

    def one_vector(shift: Value, first_pixel: Value, vector: Value, count: int) -> None:
        channel = vector * k.vector_bytes
        offset, panel = shift + channel, weights + vector * panel_bytes
        start = [k.splat(0)]
        with k.when(bias.differs(0), carry=start):
            start[0] = k.load(bias + channel, count)
        totals = start * strip.pixels
        with k.loop(runs * entry_bytes, step=entry_bytes, carry=totals) as at:
            entry = table + at
            run = panel + k.load_index(entry)
            w = [k.load(run + tap * k.vector_bytes) for tap in range(strip.taps)]
            for column in range(strip.columns):
                x = k.load(k.load_pointer(entry + 8 * (1 + column)) + offset, count)
                for pixel in range(strip.pixels):
                    if 0 <= (tap := column - pixel * strip.jump) < strip.taps:
                        totals[pixel] = k.fma(x, w[tap], totals[pixel])

        # Pixels past the valid ones fall on the last of those, which is stored after them.
        places = [first_pixel + channel + place for place in pixel_offsets]
        with k.when(addend.differs(0), carry=totals):
            totals[:] = [x + k.load(addend + place, count) for x, place in zip(totals, places, strict=True)]
        clipped = [totals]
        clip(k, clipped, bounds)
        for x, place in reversed(list(zip(clipped[0], places, strict=True))):
            k.store(x, sums + place, count)

    pixel_offsets = [k.at_most(k.index(pixel), valid - 1) * pitch for pixel in range(strip.pixels)]
    with k.loop(strips) as index:
        shift, first_pixel = index * advance, index * pitch * strip.pixels
        with k.loop(vectors) as vector:
            one_vector(shift, first_pixel, vector, k.lanes)
        if strip.tail:
            one_vector(shift, first_pixel, vectors, strip.tail)
