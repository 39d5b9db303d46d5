"""The kernel for few channels: vectorised along the lines of planar input, with the weights broadcast."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ....compile.compiler import Generator
from ....compile.value import Value
from ....compile.vector import Builder
from ...tile.epilogue import Epilogue, Finisher, Region, Sums

_SHORT_SUM = 49  # terms that are added in one run: a filter of 7×7
_RUN, _MOST_RUNS = 32, 64


@contextmanager
def _in_runs(k: Builder, start: Value, stop: Value, totals: Sums, subtotals: Value) -> Iterator[Value]:
    """A loop over terms. A long sum rounds less in runs that each begin at zero, as BLAS's do in lanes."""
    is_long = stop - start > _SHORT_SUM
    run = k.select(is_long, k.at_least((stop - start) // _MOST_RUNS, _RUN), _SHORT_SUM)
    places = [
        (i, j, subtotals + (i * len(row) + j) * k.vector_bytes)
        for i, row in enumerate(totals)
        for j in range(len(row))
    ]
    with k.when(is_long):
        for _, _, place in places:
            k.store(k.splat(0), place)
    with k.loop(stop, start=start, step=run, carry=totals) as first:
        with k.loop(k.at_most(first + run, stop), start=first, carry=totals) as term:
            yield term
        with k.when(first + run < stop, carry=totals):
            for i, j, place in places:
                k.store(k.load(place) + totals[i][j], place)
                totals[i][j] = k.splat(0)
    with k.when(is_long, carry=totals):
        for i, j, place in places:
            totals[i][j] += k.load(place)


@Generator
def rowwise(k: Builder, epilogue: Epilogue, channels: int, vectors: int, panel_width: int) -> None:
    """Compute `lines` lines of `length` outputs, at least one tile's worth, for `channels` output channels.

    `offsets` leads from an output's place in `source` to each of the `terms` inputs that it sums. The weights
    have a row of `panel_width` for each term. The last argument is for `two_lines`.
    """
    source, offsets, weights, sums, operands, *integers = k.arguments(5, 7)
    terms, lines, length, source_line, sums_line, sums_channel, _ = integers
    tile, counts, finisher = vectors * k.lanes, [k.lanes] * vectors, Finisher(k, epilogue, operands)
    subtotals = k.local(channels * vectors * k.vector_bytes)

    with k.loop(lines) as line, k.loop(length, step=tile) as position:
        # The last tile is moved back to end with the line.
        at = k.at_most(position, length - tile) * k.itemsize
        window = source + (line * source_line + at)
        first = sums + (line * sums_line + at)
        region = Region([first] * channels, counts, channels=range(channels))
        totals = finisher.start(region)
        with _in_runs(k, k.index(0), terms, totals, subtotals) as term:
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

        places = [first + sums_channel * channel for channel in range(channels)]
        finisher.store(totals, region._replace(places=places))


@Generator
def long_filter(k: Builder, epilogue: Epilogue, vectors: int) -> None:
    """`rowwise` for one output channel and one row of adjacent taps, which need not load for each product.

    Two taps that lie a vector apart share all their loads but one. The taps left over make the first run.
    """
    source, _, weights, sums, operands, *integers = k.arguments(5, 7)
    terms, lines, length, source_line, sums_line, _, _ = integers
    tile, finisher = vectors * k.lanes, Finisher(k, epilogue, operands)
    subtotals, paired = k.local(vectors * k.vector_bytes), terms & -(2 * k.lanes)
    pairs, run = paired // 2, k.at_least(terms // _MOST_RUNS, _RUN) // 2

    with k.loop(lines) as line, k.loop(length, step=tile) as position:
        at = k.at_most(position, length - tile) * k.itemsize
        window = source + (line * source_line + at)
        region = Region([sums + (line * sums_line + at)], [k.lanes] * vectors, channels=(0,))
        (totals,) = finisher.start(region)

        def add(term: Value, taps: int) -> None:
            place = term * k.itemsize
            w = [k.broadcast(weights + place + tap * k.vector_bytes) for tap in range(taps)]
            for j in range(vectors + taps - 1):
                x = k.load(window + place + j * k.vector_bytes)
                for tap in range(max(0, j + 1 - vectors), min(taps, j + 1)):
                    totals[j - tap] = k.fma(x, w[tap], totals[j - tap])

        with k.loop(terms, start=paired, carry=totals) as term:
            add(term, 1)
        for j, total in enumerate(totals):
            k.store(total, subtotals + j * k.vector_bytes)
        with k.loop(pairs, step=run) as first:
            totals[:] = [k.splat(0) for _ in totals]
            with k.loop(k.at_most(first + run, pairs), start=first, carry=totals) as pair:
                add(pair + (pair & -k.lanes), 2)
            for j, total in enumerate(totals):
                place = subtotals + j * k.vector_bytes
                k.store(k.load(place) + total, place)
        finisher.store([[k.load(subtotals + j * k.vector_bytes) for j in range(vectors)]], region)


def _add_two_lines(
    k: Builder,
    add: Callable[[Value, dict[int, Value]], None],
    totals: Sums,
    subtotals: Value,
    *integers: Value,
) -> None:
    """Call `add(offset, term for each line)` for all inputs of two lines, of which most serve both."""
    offsets, terms, line_terms, source_line = integers
    with k.loop(line_terms, carry=totals) as term:
        add(k.load_index(offsets + term * 8), {0: term})
    with _in_runs(k, line_terms, terms, totals, subtotals) as term:
        add(k.load_index(offsets + term * 8), {0: term, 1: term - line_terms})
    with k.loop(terms, start=terms - line_terms, carry=totals) as term:
        add(source_line + k.load_index(offsets + term * 8), {1: term})


@Generator
def two_lines(k: Builder, epilogue: Epilogue, vectors: int) -> None:
    """`rowwise` for one output channel, which would load a vector for every product.

    Two lines at a time share all input lines but the first and the last, each of `line_terms` terms.
    """
    source, offsets, weights, sums, operands, *integers = k.arguments(5, 7)
    terms, lines, length, source_line, sums_line, _, line_terms = integers
    tile, counts, finisher = vectors * k.lanes, [k.lanes] * vectors, Finisher(k, epilogue, operands)
    subtotals = k.local(2 * vectors * k.vector_bytes)

    with k.loop(lines, step=2) as pair, k.loop(length, step=tile) as position:
        line, at = k.at_most(pair, lines - 2), k.at_most(position, length - tile) * k.itemsize
        window = source + (line * source_line + at)
        region = Region([sums + ((line + i) * sums_line + at) for i in (0, 1)], counts, channels=(0, 0))
        totals = finisher.start(region)

        def add(offset: Value, term_by_line: dict[int, Value]) -> None:
            inputs = window + offset
            w = {i: k.broadcast(weights + term * k.itemsize) for i, term in term_by_line.items()}
            for j in range(vectors):
                x = k.load(inputs + j * k.vector_bytes)
                for i, weight in w.items():
                    totals[i][j] = k.fma(x, weight, totals[i][j])

        _add_two_lines(k, add, totals, subtotals, offsets, terms, line_terms, source_line)
        finisher.store(totals, region)


@Generator
def interleaved(k: Builder, epilogue: Epilogue, height: int, vectors: int, period: int) -> None:
    """A depthwise layer on `height` lines at a time, one or two, in which the channels take turns.

    The lanes' channels repeat after `period` vectors, which is what a term's weights and the bias fill. The
    vectors of a tile lie that far apart, so that they share their weights.
    """
    source, offsets, weights, sums, operands, *integers = k.arguments(5, 6)
    terms, lines, length, source_line, sums_line, line_terms = integers
    span, gap = vectors * period * k.lanes, period * k.vector_bytes
    finisher, subtotals = Finisher(k, epilogue, operands), k.local(height * vectors * k.vector_bytes)

    with k.loop(lines, step=height) as top, k.loop(length, step=span) as position, k.loop(period) as phase:
        line, shift = k.at_most(top, lines - height), phase * k.vector_bytes
        at = k.at_most(position, length - span) * k.itemsize + shift
        window = source + (line * source_line + at)
        places = [
            sums + ((line + i) * sums_line + at) + j * gap for i in range(height) for j in range(vectors)
        ]
        region = Region(places, [k.lanes], phase * k.lanes)
        totals = finisher.start(region)

        def add(offset: Value, term_by_line: dict[int, Value]) -> None:
            inputs = window + offset
            w = {i: k.load(weights + (term * gap + shift)) for i, term in term_by_line.items()}
            for j in range(vectors):
                x = k.load(inputs + j * gap)
                for i, weight in w.items():
                    totals[i * vectors + j][0] = k.fma(x, weight, totals[i * vectors + j][0])

        if height == 2:
            _add_two_lines(k, add, totals, subtotals, offsets, terms, line_terms, source_line)
        else:
            with _in_runs(k, k.index(0), terms, totals, subtotals) as term:
                add(k.load_index(offsets + term * 8), {0: term})
        finisher.store(totals, region)
