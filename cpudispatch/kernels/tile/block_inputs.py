"""Rows of the input as a `BlockDot` reads them: whole spans of float32, or rounded to integers.

A span is rounded in steps of its own largest value, so one outlier coarsens its neighbours. An 8-bit row
therefore goes on with *refinements*: for its spans with the largest values, what the rounding has left over,
rounded in turn, and the span's number. After those lies a key for each span, by which they are picked.

A span with an infinity or a NaN gets the scale NaN.
"""

from collections.abc import Callable
from operator import add

import numpy as np

from ...compile.compiler import Generator
from ...compile.value import INDEX, INT32, Value, element_type
from ...compile.vector import Builder, typed
from ...machine.isa import CACHE_LINE
from .block_dots import FLOAT, MAGIC, MAGIC_BITS, BlockDot, Int8Blocks, Int16Blocks, refinements

MAX_SPANS = 1 << 16  # in a rounded row: a key has a span's number below the upper half of its largest value
_TOGETHER = 4  # spans that share their reductions across lanes
_SMALLEST = 2.0**-110  # a span's range is at least this, so that neither its step nor the inverse overflows
_FINER = 254  # steps of a refinement in one step of the first rounding


def row_bytes(dot: BlockDot, spans: int) -> int:
    size = spans * dot.input_bytes
    if isinstance(dot, Int8Blocks):
        size += int(refinements(spans)) * (dot.input_bytes + 8) + 4 * spans + CACHE_LINE  # type: ignore[arg-type]
    return size


class _Row:
    """Emits the work on one row."""

    def __init__(
        self, k: Builder, dot: BlockDot, dtype: np.dtype, tail: int, spans: Value, source: Value
    ) -> None:
        self.k, self.whole, self.size, self.dtype = k, typed(k, np.int32), dot.blocks.span, dtype
        self.tail, self.spans, self.source = tail, spans, source

    def load(self, span: Value) -> list[Value]:
        """A span's vectors, with zeros beyond the row's end."""
        k, at = self.k, self.source + span * (self.size * self.dtype.itemsize)
        left = k.select(span < self.spans - 1, k.index(self.size), self.tail)
        return [
            k.load(at + i * self.dtype.itemsize, left - i if self.tail else None, self.dtype)
            for i in range(0, self.size, k.lanes)
        ]

    def _reduce(self, groups: list[list[Value]], combine: Callable[[Value, Value], Value]) -> Value:
        """One vector whose i-th equal part has, in each lane, the combination of all lanes of group i."""
        k, vectors, width = self.k, [], self.k.lanes
        for group in groups:
            while len(group) > 1:
                group = [combine(a, b) for a, b in zip(group[::2], group[1::2], strict=True)]
            vectors += group
        while width > 1:
            width //= 2
            if len(vectors) > 1:
                halves = [[i for i in range(2 * k.lanes) if i // width % 2 == half] for half in (0, 1)]
                pairs = zip(vectors[::2], vectors[1::2], strict=True)
                vectors = [combine(*(k.shuffle(a, b, picks) for picks in halves)) for a, b in pairs]
            else:
                (x,) = vectors
                vectors = [combine(x, k.shuffle(x, x, [lane ^ width for lane in range(k.lanes)]))]
        return vectors[0]

    def _lane(self, x: Value, part: int, parts: int) -> Value:
        return self.k.wrap(self.k.ir.extract_element(x.raw, INT32(part * self.k.lanes // parts)))

    def ranges(self, spans: list[list[Value]]) -> Value:
        """The largest magnitudes, as `_reduce` lays them out. Compared as integers, a NaN is the largest."""
        bits = [[x.cast("bitcast", INT32) & 0x7FFFFFFF for x in span] for span in spans]
        return self.k.at_least(self._reduce(bits, self.k.at_least).cast("bitcast", FLOAT), _SMALLEST)

    def write(self, dot: Int16Blocks, spans: list[list[Value]], steps: Value, places: list[Value]) -> None:
        """Write spans whose values have had `MAGIC` added."""
        k, count = self.k, len(spans)
        bits = [[x.cast("bitcast", INT32) for x in span] for span in spans]
        excess = (self.size * MAGIC_BITS + 2**31) % 2**32 - 2**31
        offsets = dot.offset(self._reduce(bits, add) - excess)
        scales = steps + (steps - steps)  # an infinity becomes NaN
        for i, (span, place) in enumerate(zip(bits, places, strict=True)):
            together = min(len(span), 4 // dot.input_dtype.itemsize)
            for first in range(0, len(span), together):
                codes = k.join(span[first : first + together], k.lanes).cast(
                    "trunc", element_type(dot.input_dtype)
                )
                at = place + first * k.lanes * dot.input_dtype.itemsize
                k.write(k.shuffle(codes, codes, dot.order(together * k.lanes)), at)
            k.write(self._lane(scales, i, count), place + dot.scale_at)
            k.write(self._lane(offsets, i, count), place + (dot.scale_at + 4))

    def round(self, dot: Int16Blocks, target: Value) -> None:
        k, top = self.k, np.iinfo(dot.input_dtype).max
        extra = target + self.spans * dot.input_bytes
        keys = extra + refinements(self.spans) * (dot.input_bytes + 8)
        with k.loop(self.spans, step=_TOGETHER) as first:
            numbers = [k.at_most(first + i, self.spans - 1) for i in range(_TOGETHER)]
            spans = [self.load(number) for number in numbers]
            ranges = self.ranges(spans)
            inverses, starts = top / ranges, range(0, k.lanes, k.lanes // _TOGETHER)
            rounded = [
                [k.fma(x, k.shuffle(inverses, inverses, [lane] * k.lanes), MAGIC) for x in span]
                for lane, span in zip(starts, spans, strict=True)
            ]
            self.write(dot, rounded, ranges * (1 / top), [target + n * dot.input_bytes for n in numbers])
            if isinstance(dot, Int8Blocks):
                k.write(k.shuffle(ranges, ranges, starts), keys + first * 4)
        if isinstance(dot, Int8Blocks):
            self._refine(dot, keys, extra)

    def _refine(self, dot: Int8Blocks, keys: Value, target: Value) -> None:
        k, whole = self.k, self.whole
        lanes, count = k.wrap(whole.vector(list(range(k.lanes)))), k.spread(self.spans.cast("trunc", INT32))
        ceiling = [whole.splat(0x7FFFFFFF)]
        with k.loop(refinements(self.spans), carry=ceiling) as i:
            best = [whole.splat(0)]
            with k.loop(self.spans, step=k.lanes, carry=best) as first:
                numbers = lanes + k.spread(first.cast("trunc", INT32))
                found = whole.load(keys + first * 4) & -MAX_SPANS | numbers
                best[0] = k.at_least(best[0], k.select((numbers < count) & (found <= ceiling[0]), found, 0))
            largest = k.across(best[0], k.at_least)
            ceiling[0], number = largest - 1, (self._lane(largest, 0, 1) & MAX_SPANS - 1).cast("zext", INDEX)
            ranges, place = k.broadcast(keys + number * 4), target + i * (dot.input_bytes + 8)
            inverse = 127 / ranges
            rests = [k.fma(x, inverse, MAGIC - k.fma(x, inverse, MAGIC)) for x in self.load(number)]
            self.write(
                dot,
                [[k.fma(x, x.like(_FINER), MAGIC) for x in rests]],
                ranges * (1 / (127 * _FINER)),
                [place],
            )
            k.write(number, place + dot.input_bytes)


@Generator
def stage_rows(k: Builder, dot: BlockDot, dtype: np.dtype, tail: int) -> None:
    """Takes the arguments of `moves.copier`, for rows of spans. The last span has `tail` inputs, unless 0."""
    source, target, _, rows, spans, _, source_row, _, _, target_row, _ = k.arguments(2, 9)
    with k.loop(rows) as number:
        row, place = (
            _Row(k, dot, dtype, tail, spans, source + number * source_row),
            target + number * target_row,
        )
        if isinstance(dot, Int16Blocks):
            row.round(dot, place)
        else:
            with k.loop(spans) as span:
                for i, x in enumerate(row.load(span)):
                    k.write(x, place + (span * dot.input_bytes + i * k.vector_bytes))
