"""The tile's walk along the depth of block-quantized weights, a span at a time.

A few rows decode the weights in registers as they come from memory. For many rows a panel is first widened to
the dot's operands. The stride `b_column` leads from 16 outputs to the next 16.

One core draws the most from memory by several streams that are each tens of kB long. So a tile that decodes
takes its groups of 16 outputs from equal parts of the call's columns, and the next tile goes on in each part.
"""

from collections.abc import Callable
from typing import Any

from ...compile.compiler import Generator
from ...compile.value import Value
from ...compile.vector import Builder, typed
from ...machine.isa import CACHE_LINE
from ...problem.block_format import PANEL
from .block_dots import RUN, BlockDot, Int8Blocks, NibbleBlocks, refinements
from .epilogue import Region, Sums
from .generator import ByRows, Tile

# For the number of a pack: for each vector of outputs, its operands.
_Operands = Callable[[Value | int], list[list[Value]]]


class _ByBlocks(ByRows):
    def __init__(self, k: Builder, tile: Tile) -> None:
        super().__init__(k, tile)
        assert isinstance(tile.dot, BlockDot)
        self.dot, self.is_wide = tile.dot, tile.wide_dtype is not None
        self.record_bytes = self.dot.blocks.record.itemsize
        self.wide_row = len(self.counts) * k.vector_bytes  # one operand or factor for each vector
        self.vectors = range(len(self.counts))
        self.streams = -(-tile.columns // PANEL)
        self.apart = self.walk.stride("b_column")  # from one stream to the next

    def emit(self) -> None:
        if self.is_wide or self.tile.is_masked or self.tile.columns % PANEL:
            return super().emit()
        walk, tiles = self.walk, self.walk.columns // self.tile.columns
        self.apart = walk.stride("b_column") * tiles
        with self.k.loop(tiles) as number:
            offset = walk.stride("b_column") * number
            columns = [(number + tiles * stream) * PANEL for stream in range(self.streams)]
            walk.down_rows(self.heights, lambda rows: self._streamed_tile(rows, columns, offset))

    def _streamed_tile(self, rows: list[Value], columns: list[Value], offset: Value) -> None:
        each = PANEL // self.k.lanes

        def regions() -> list[Region]:
            return [self.region(rows, column)._replace(counts=self.counts[:each]) for column in columns]

        starts = [self._start(region) for region in regions()]
        sums = [[x for start in starts for x in start[row]] for row in range(len(rows))]
        state: list[Any] = [sums, self.walk.b + offset, self.walk.ahead + offset]
        with self.walk.runs(rows, state) as sources:
            self._add_run(state, sources)
        for first, region in zip(self.vectors[::each], regions(), strict=True):
            self.finisher.store([row[first : first + each] for row in state[0]], region)

    def _stored(self, record: Value, vectors: range) -> tuple[Sums, _Operands]:
        """The factors of a span for these vectors of outputs, and a reader of their operands."""
        k, dot = self.k, self.dot
        firsts = (divmod(j * k.lanes, PANEL) for j in vectors)
        places = [(record + self.apart * stream, column) for stream, column in firsts]
        factors = [dot.factors(k, *place) for place in places]
        return factors, lambda pack: [
            dot.operands(k, *at, pack, f) for at, f in zip(places, factors, strict=True)
        ]

    def _widen(self, panel: Value) -> Value:
        """A widened span has a row for each operand, and then one for each factor."""
        k, dot = self.k, self.dot
        with k.loop(self.walk.words) as span:
            factors, read = self._stored(panel + span * self.record_bytes, self.vectors)
            target = self.walk.spare + span * (dot.wide_vectors * self.wide_row)
            with k.loop(dot.blocks.packs) as pack:
                rows = target + pack * (dot.per_pack * self.wide_row)
                for j, operands in enumerate(read(pack)):
                    for i, w in enumerate(operands):
                        k.write(dot.widened(w, factors[j]), rows + (i * self.wide_row + j * k.vector_bytes))
            for j, own in enumerate(factors):
                for i, factor in enumerate(own[: dot.factor_count], dot.wide_vectors - dot.factor_count):
                    k.write(factor, target + (i * self.wide_row + j * k.vector_bytes))
        return self.walk.spare

    def _add_run(self, state: list[Any], sources: list[Value]) -> None:
        k, dot, spans, panel = self.k, self.dot, self.walk.depth, state[1]
        b_step = dot.wide_vectors * self.wide_row if self.is_wide else self.record_bytes
        with k.loop(spans, carry=state) as span:
            self._prefetch(state[2])
            self._add_span(state[0], [source + span * dot.input_bytes for source in sources], state[1])
            state[1:] = state[1] + b_step, state[2] + self.walk.ahead_step
        if isinstance(dot, Int8Blocks):
            # Each row names the spans that it has further bits for.
            with k.loop(refinements(spans), carry=state[0]) as i:
                offset = spans * dot.input_bytes + i * (dot.input_bytes + 8)
                for row, source in zip(state[0], sources, strict=True):
                    span = k.load_index(source + offset + dot.input_bytes)
                    self._add_span([row], [source + offset], panel + span * b_step)

    def _prefetch(self, ahead: Value) -> None:
        for stream in range(self.streams):
            for line in range(self.tile.prefetch_lines):
                at = ahead + self.apart * stream + line * CACHE_LINE
                self.k.prefetch(at, level=2 if self.is_wide else 1)

    def _add_span(self, sums: Sums, inputs: list[Value], weights: Value) -> None:
        """A tile that decodes takes a few vectors at a time, since their codes need registers too."""
        together = len(self.vectors) if self.is_wide else max(2, self.k.isa.registers // 8 // len(sums))
        for first in self.vectors[::together]:
            some = [row[first : first + together] for row in sums]
            self._add_vectors(some, inputs, weights, self.vectors[first : first + together])
            for row, own in zip(sums, some, strict=True):
                row[first : first + together] = own

    def _add_vectors(self, sums: Sums, inputs: list[Value], weights: Value, vectors: range) -> None:
        k, dot = self.k, self.dot

        def wide(kind: Builder, first: Value | int, count: int) -> Sums:
            at = weights + first * self.wide_row
            return [
                [kind.load(at + (i * self.wide_row + j * k.vector_bytes)) for i in range(count)]
                for j in vectors
            ]

        if not self.is_wide:
            factors, read = self._stored(weights, vectors)
        else:
            kind = typed(k, "int32") if dot.in_lane > 1 else k

            def read(pack: Value | int) -> Sums:
                return wide(kind, pack * dot.per_pack, dot.per_pack)

            if not dot.factor_count:  # widening has scaled the weights
                self._add_packs(sums, inputs, read)
                return
        # Where a whole span is one run of 16-bit sums, nothing else holds a register until its end.
        is_one_run = isinstance(dot, NibbleBlocks) and dot.blocks.packs * dot.per_pack <= RUN
        parts: list[Any] = [[None if is_one_run else dot.begin(k, at)] * len(vectors) for at in inputs]
        if is_one_run:
            self._add_operands(parts, inputs, read, 0)
        else:
            self._add_packs(parts, inputs, read)
        if self.is_wide:
            factors = wide(k, dot.wide_vectors - dot.factor_count, dot.factor_count)
        for row, own, at in zip(sums, parts, inputs, strict=True):
            if isinstance(dot, NibbleBlocks) and is_one_run:
                own = [dot.fold(k, run, dot.begin(k, at)) for run in own]
            row[:] = [dot.end(k, own[j], at, factors[j], total) for j, total in enumerate(row)]

    def _add_operands(self, sums: Sums, inputs: list[Value], read: _Operands, first: Value | int) -> None:
        """Up to `RUN` of them, from pack `first` on."""
        k, dot = self.k, self.dot
        starts = [at + first * (4 * dot.per_pack) for at in inputs]
        for pack in range(min(dot.blocks.packs, RUN // dot.per_pack)):
            for i, ws in enumerate(zip(*read(first + pack), strict=True), pack * dot.per_pack):
                for row, at in zip(sums, starts, strict=True):
                    x = dot.input(k, at + 4 * i)
                    row[:] = [dot.add(k, x, w, total) for w, total in zip(ws, row, strict=True)]

    def _add_packs(self, sums: Sums, inputs: list[Value], read: _Operands) -> None:
        k, dot = self.k, self.dot
        with k.loop(dot.blocks.packs, step=RUN // dot.per_pack, carry=sums) as first:
            if isinstance(dot, NibbleBlocks):
                runs: list[Any] = [[None] * len(row) for row in sums]
                self._add_operands(runs, inputs, read, first)
                for row, own in zip(sums, runs, strict=True):
                    row[:] = [dot.fold(k, *pair) for pair in zip(own, row, strict=True)]
            else:
                self._add_operands(sums, inputs, read, first)


@Generator
def by_blocks(k: Builder, tile: Tile) -> None:
    """The tile for a `BlockDot`. Its depth counts spans."""
    _ByBlocks(k, tile).emit()
