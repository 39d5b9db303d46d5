"""The kernel for few channels: vectorised along the lines of planar input, with the weights broadcast."""

from .brgemm import clip
from .compiler import Generator
from .value import Value
from .vector import Builder


@Generator
def rowwise(k: Builder, channels: int, vectors: int, panel_width: int) -> None:
    """Compute `lines` lines of `length` outputs, at least one tile's worth, for `channels` output channels.

    `offsets` leads from an output's place in `source` to each of the `terms` inputs that it sums. The weights
    have a row of `panel_width` for each term. The last argument is for `two_lines`.
    """
    source, offsets, weights, sums, bias, addend, bounds, *integers = k.arguments(7, 7)
    terms, lines, length, source_line, sums_line, sums_channel, _ = integers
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
        _finish(k, totals, places, sums, addend, bounds)


@Generator
def two_lines(k: Builder, vectors: int) -> None:
    """`rowwise` for one output channel, which would load a vector for every product.

    Two lines at a time share all input lines but the first and the last, each of `line_terms` terms.
    """
    source, offsets, weights, sums, bias, addend, bounds, *integers = k.arguments(7, 7)
    terms, lines, length, source_line, sums_line, _, line_terms = integers
    tile = vectors * k.lanes

    with k.loop(lines, step=2) as pair, k.loop(length, step=tile) as position:
        line, at = k.at_most(pair, lines - 2), k.at_most(position, length - tile) * k.itemsize
        window = source + (line * source_line + at)
        start = [k.splat(0)]
        with k.when(bias.differs(0), carry=start):
            start[0] = k.broadcast(bias)
        totals = [start * vectors, start * vectors]

        def add(inputs: Value, term_by_line: dict[int, Value]) -> None:
            w = {i: k.broadcast(weights + term * k.itemsize) for i, term in term_by_line.items()}
            for j in range(vectors):
                x = k.load(inputs + j * k.vector_bytes)
                for i, weight in w.items():
                    totals[i][j] = k.fma(x, weight, totals[i][j])

        with k.loop(line_terms, carry=totals) as term:
            add(window + k.load_index(offsets + term * 8), {0: term})
        with k.loop(terms, start=line_terms, carry=totals) as term:
            add(window + k.load_index(offsets + term * 8), {0: term, 1: term - line_terms})
        with k.loop(terms, start=terms - line_terms, carry=totals) as term:
            add(window + source_line + k.load_index(offsets + term * 8), {1: term})
        _finish(k, totals, [line * sums_line + at, (line + 1) * sums_line + at], sums, addend, bounds)


def _finish(
    k: Builder, totals: list[list[Value]], places: list[Value], sums: Value, addend: Value, bounds: Value
) -> None:
    with k.when(addend.differs(0), carry=totals):
        for values, place in zip(totals, places, strict=True):
            values[:] = [x + k.load(addend + place + j * k.vector_bytes) for j, x in enumerate(values)]
    clip(k, totals, bounds)
    for values, place in zip(totals, places, strict=True):
        for j, x in enumerate(values):
            k.store(x, sums + place + j * k.vector_bytes)
