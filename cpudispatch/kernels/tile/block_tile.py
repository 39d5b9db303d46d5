"""The tile's walk along the depth of block-quantized weights, a span at a time.

A few rows decode the weights in registers as they come from memory. For many rows a panel is first widened to
the dot's operands. The stride `b_column` leads from 16 outputs to the next 16.
"""

from collections.abc import Callable
from typing import Any

from ...compile.compiler import Generator
from ...compile.value import Value
from ...compile.vector import Builder, typed
from ...machine.isa import CACHE_LINE
from ...problem.block_format import PANEL
from .block_dots import RUN, BlockDot, Int8Blocks, NibbleBlocks, refinements
from .epilogue import Sums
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

    def _stored(self, record: Value) -> tuple[Sums, _Operands]:
        """The factors of a span for each vector of outputs, and a reader of its operands."""
        k, dot = self.k, self.dot
        firsts = (divmod(j * k.lanes, PANEL) for j in range(len(self.counts)))
        places = [(record + self.walk.stride("b_column") * panel, column) for panel, column in firsts]
        factors = [dot.factors(k, *place) for place in places]
        return factors, lambda pack: [
            dot.operands(k, *at, pack, f) for at, f in zip(places, factors, strict=True)
        ]

    def _widen(self, panel: Value) -> Value:
        """A widened span has a row for each operand, and then one for each factor."""
        k, dot = self.k, self.dot
        with k.loop(self.walk.words) as span:
            factors, read = self._stored(panel + span * self.record_bytes)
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
            self._prefetch(state[2], panel)
            self._add_span(state[0], [source + span * dot.input_bytes for source in sources], state[1])
            state[1:] = state[1] + b_step, state[2] + self.walk.ahead_step
        if isinstance(dot, Int8Blocks):
            # Each row names the spans that it has further bits for.
            with k.loop(refinements(spans), carry=state[0]) as i:
                offset = spans * dot.input_bytes + i * (dot.input_bytes + 8)
                for row, source in zip(state[0], sources, strict=True):
                    span = k.load_index(source + offset + dot.input_bytes)
                    self._add_span([row], [source + offset], panel + span * b_step)

    def _prefetch(self, ahead: Value, weights: Value) -> None:
        """Each 16 outputs are a stream. One core draws more from memory by several than by one."""
        k, apart = self.k, self.walk.stride("b_column")
        if not self.is_wide:  # a stream that has ended goes on in the next tile's weights
            ahead += k.select(ahead < weights + apart, k.index(0), self.walk.stride("b_panel") - apart)
        for stream in range(-(-self.tile.columns // PANEL)):
            for line in range(self.tile.prefetch_lines):
                k.prefetch(ahead + apart * stream + line * CACHE_LINE, level=2 if self.is_wide else 1)

    def _add_span(self, sums: Sums, inputs: list[Value], weights: Value) -> None:
        k, dot, vectors = self.k, self.dot, range(len(self.counts))

        def wide(kind: Builder, first: Value | int, count: int) -> Sums:
            at = weights + first * self.wide_row
            return [
                [kind.load(at + (i * self.wide_row + j * k.vector_bytes)) for i in range(count)]
                for j in vectors
            ]

        if not self.is_wide:
            factors, read = self._stored(weights)
        else:
            kind = typed(k, "int32") if dot.in_lane > 1 else k

            def read(pack: Value | int) -> Sums:
                return wide(kind, pack * dot.per_pack, dot.per_pack)

            if not dot.factor_count:  # widening has scaled the weights
                self._add_packs(sums, inputs, read)
                return
        parts = [[dot.begin(k, at)] * len(vectors) for at in inputs]
        self._add_packs(parts, inputs, read)
        if self.is_wide:
            factors = wide(k, dot.wide_vectors - dot.factor_count, dot.factor_count)
        for row, own, at in zip(sums, parts, inputs, strict=True):
            row[:] = [dot.end(k, own[j], at, factors[j], row[j]) for j in vectors]

    def _add_packs(self, sums: Sums, inputs: list[Value], read: _Operands) -> None:
        k, dot = self.k, self.dot
        together = min(dot.blocks.packs, RUN // dot.per_pack)

        def add_some(first: Value | int) -> None:
            run: list[Any] = [[None] * len(row) for row in sums] if isinstance(dot, NibbleBlocks) else sums
            starts = [at + first * (4 * dot.per_pack) for at in inputs]
            for pack in range(together):
                for i, ws in enumerate(zip(*read(first + pack), strict=True), pack * dot.per_pack):
                    for row, at in zip(run, starts, strict=True):
                        x = dot.input(k, at + 4 * i)
                        row[:] = [dot.add(k, x, w, total) for w, total in zip(ws, row, strict=True)]
            if isinstance(dot, NibbleBlocks):
                for row, own in zip(sums, run, strict=True):
                    row[:] = [dot.fold(k, *pair) for pair in zip(own, row, strict=True)]

        if together == dot.blocks.packs:
            add_some(0)
            return
        with k.loop(dot.blocks.packs, step=together, carry=sums) as first:
            add_some(first)


@Generator
def by_blocks(k: Builder, tile: Tile) -> None:
    """The tile for a `BlockDot`. Its depth counts spans."""
    _ByBlocks(k, tile).emit()
