"""The depthwise kernel for bytes and small windows. It multiplies int16, two taps in each lane.

It is unrolled over the window. A vector of int16 holds two vectors' worth of channels. Two of them interleave
without crossing the 16-byte parts of a register, so the sums' channels are out of order until the store.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from ....compile.compiler import Generator
from ....compile.value import Value
from ....compile.vector import Builder, typed
from ...tile.dots import Pairs, has_pmaddwd
from ...tile.epilogue import Epilogue
from .generator import Line, Strip, Walk

Tap = tuple[int, int]  # a run, and a place along it
Word = tuple[Tap, Tap]  # the taps that meet in a lane


def words_of(runs: int, taps: int) -> list[Word]:
    """Taps pair across runs where they can, since then all windows that hold a column share its words.

    The last word may reach beyond its run, where the weight is 0.
    """
    across = [((run, tap), (run + 1, tap)) for run in range(0, runs - 1, 2) for tap in range(taps)]
    return across + [((runs - 1, tap), (runs - 1, tap + 1)) for tap in range(0, taps * (runs % 2), 2)]


def _uses(strip: Strip, words: list[Word]) -> list[dict[Word, list[tuple[int, int]]]]:
    """For each column, the words of input that begin there, and the pixels and weights that each meets."""
    uses: list[dict[Word, list[tuple[int, int]]]] = [defaultdict(list) for _ in range(strip.columns)]
    for pixel in range(strip.pixels):
        for number, word in enumerate(words):
            low, high = ((run, min(pixel * strip.jump + tap, strip.columns - 1)) for run, tap in word)
            uses[low[1]][low, high].append((pixel, number))
    return uses


@Generator
def depthwise_pairs(k: Builder, strip: Strip, line: Line, epilogue: Epilogue) -> None:
    """As `depthwise`, but the table lists every run. Each begins with its step from strip to strip, which is
    0 for a run in the padding.
    """
    order = [channel for half in (0, 1) for channel in range(2 * k.lanes) if channel // 4 % 2 == half]
    walk, dot, words = (
        Walk(k, strip, line, epilogue, order),
        Pairs(k.isa.has_vnni),
        words_of(strip.runs, strip.taps),
    )
    shorts, uses = typed(walk.k, np.int16), _uses(strip, words)
    halves = order[: k.lanes], order[k.lanes :]

    # Arm's `smlal` widens a half of each operand, so there the two taps of a word stay apart.
    is_paired = has_pmaddwd(k.isa)

    def interleaved(a: Value, b: Value) -> list[Any]:
        if not is_paired:
            return [[k.convert(k.shuffle(x, x, half), shorts.dtype) for x in (a, b)] for half in halves]
        return [k.shuffle(a, b, [at + i * shorts.lanes for at in half for i in (0, 1)]) for half in halves]

    def added(xs: list[Any], ws: list[Any], totals: list[Value]) -> list[Value]:
        return [
            dot.add(k, x, w, total) if is_paired else total + x[0] * w[0] + x[1] * w[1]
            for x, w, total in zip(xs, ws, totals, strict=True)
        ]

    def one_vector(index: Value, vector: Value, count: int) -> None:
        region, entries = (
            walk.begin(index, vector, count),
            range(0, strip.runs * line.entry_bytes, line.entry_bytes),
        )
        offsets = [index * k.load_index(walk.table + entry) + vector * shorts.lanes for entry in entries]
        firsts = [
            k.load_pointer(walk.table + (entry + 8)) + at for entry, at in zip(entries, offsets, strict=True)
        ]
        inputs: dict[Tap, Value] = {}

        def load(run: int, column: int) -> Value:
            if (run, column) not in inputs:
                address = firsts[run] + column * line.column_pitch
                if column in line.edges:
                    edge = entries[run] + 8 * (2 + line.edges.index(column))
                    address = k.load_pointer(walk.table + edge) + offsets[run]
                inputs[run, column] = shorts.load(address, count, line.input_dtype)
            return inputs[run, column]

        taps, nothing = _taps(shorts, walk, vector, count), shorts.splat(0)
        weights = [interleaved(taps[low], taps.get(high, nothing)) for low, high in words]
        ((first,),) = walk.finisher.start(region._replace(places=region.places[:1]))
        start = [k.shuffle(first, first, range(at, at + k.lanes)) for at in (0, k.lanes)]
        if line.input_zero is not None:
            zero = shorts.broadcast(walk.finisher.operands.pointer("input_zero"), line.input_zero)
            start = added(
                interleaved(-zero, nothing), interleaved(sum(taps.values(), nothing), nothing), start
            )

        totals = [start] * strip.pixels
        for here in uses:
            for (low, high), meetings in here.items():
                xs = interleaved(load(*low), load(*high))
                for pixel, number in meetings:
                    totals[pixel] = added(xs, weights[number], totals[pixel])
        walk.finisher.store([[k.join(pair, k.lanes)] for pair in totals], region)

    walk.each_vector(one_vector)


def _taps(shorts: Builder, walk: Walk, vector: Value, count: int) -> dict[Tap, Value]:
    """The weights, less their zero point."""
    panel, strip, zero = walk.weights + vector * walk.panel_bytes, walk.strip, walk.weight_zero(vector, count)
    taps = {
        divmod(number, strip.taps): shorts.load(panel + number * shorts.lanes * shorts.itemsize)
        for number in range(strip.runs * strip.taps)
    }
    return (
        taps
        if zero is None
        else {tap: w - zero.cast("trunc", shorts.vector.element) for tap, w in taps.items()}
    )
