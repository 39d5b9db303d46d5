"""The kernel for few channels: vectorised along the lines of planar input, with the weights broadcast."""

from .brgemm import clip
from .compiler import Generator
from .vector import Builder


@Generator
def rowwise(k: Builder, channels: int, vectors: int, panel_width: int) -> None:
    """Compute `lines` lines of `length` outputs, at least one tile's worth, for `channels` output channels.

    `offsets` leads from an output's place in `source` to each of the `terms` inputs that it sums. The weights
    have a row of `panel_width` for each term.
    """
    source, offsets, weights, sums, bias, addend, bounds, *integers = k.arguments(7, 6)
    terms, lines, length, source_line, sums_line, sums_channel = integers
    tile = vectors * k.lanes

    with k.loop(lines) as line, k.loop(length, step=tile) as position:
        # The last tile is moved back to end with the line.
        at = k.at_most(position, length - tile) * k.itemsize
        window = source + (line * source_line + at)
        start = [k.splat(0) for _ in range(channels)]
        with k.when(bias.differs(0), carry=start):
            start[:] = [k.broadcast(bias + channel * k.itemsize) for channel in range(channels)]

        totals = [[value] * vectors for value in start]
        with k.loop(terms, carry=totals) as term:
            inputs = window + k.load_index(offsets + term * 8)
            row = weights + term * (panel_width * k.itemsize)
            # The smaller operand stays in registers while the other passes.
            if channels <= vectors:
                w = [k.broadcast(row + channel * k.itemsize) for channel in range(channels)]
                for j in range(vectors):
                    x = k.load(inputs + j * k.vector_bytes)
                    for channel in range(channels):
                        totals[channel][j] = k.fma(x, w[channel], totals[channel][j])
            else:
                xs = [k.load(inputs + j * k.vector_bytes) for j in range(vectors)]
                for channel in range(channels):
                    weight = k.broadcast(row + channel * k.itemsize)
                    totals[channel] = [k.fma(x, weight, t) for x, t in zip(xs, totals[channel], strict=True)]

        places = [line * sums_line + at + sums_channel * channel for channel in range(channels)]
        with k.when(addend.differs(0), carry=totals):
            for values, place in zip(totals, places, strict=True):
                values[:] = [x + k.load(addend + place + j * k.vector_bytes) for j, x in enumerate(values)]
        clip(k, totals, bounds)
        for values, place in zip(totals, places, strict=True):
            for j, x in enumerate(values):
                k.store(x, sums + place + j * k.vector_bytes)
