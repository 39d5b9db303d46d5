"""The kernel that rounds one panel of weights to a block format. A lane is an output.

A block starts with the scale that just *covers* it. With 4 bits, that is then searched: from each of a few
trial scales the weights are rounded, the scale is fitted to those codes by least squares, and they are
rounded again. Nothing is fused or reordered, so every instruction set gives the same bytes.
"""

from collections.abc import Callable

import numpy as np

from ...compile import half
from ...compile.compiler import Generator
from ...compile.value import INT32, Value, element_type
from ...compile.vector import Builder, typed
from ...problem.block_format import PANEL, BlockFormat
from ..tile.epilogue import ROUNDER

ROOM_VECTORS = 3  # for each weight of a block: itself, itself in covering steps, and the cost of its error
_TRIALS = (0.92, 0.95, 0.975, 1.0, 1.025, 1.05)  # times the covering scale


def is_searched(blocks: BlockFormat) -> bool:
    """With 8 bits a search gains next to nothing."""
    return blocks.bits == 4


class _Block:
    """Emits the work on `size` weights of a vector of outputs."""

    def __init__(self, k: Builder, blocks: BlockFormat, room: Value, size: Value) -> None:
        self.k, self.blocks, self.room, self.size, self.top = k, blocks, room, size, 2 * blocks.middle - 1

    def _place(self, i: Value, vector: int = 0) -> Value:
        return self.room + (i * ROOM_VECTORS + vector) * self.k.vector_bytes

    def _code(self, steps: Value) -> Value:
        """Less the zero point."""
        return self.k.at_most(self.k.at_least(steps, -self.zero), self.top - self.zero) + ROUNDER - ROUNDER

    def _representable(self, x: Value, *, upwards: bool = False) -> Value:
        """The nearest scale that the format holds; `upwards`, one that is no smaller."""
        k, name = self.k, self.blocks.scale_type
        if name == "bfloat16":
            bits = x.cast("bitcast", INT32) + (0xFFFF if upwards else 0x8000)
            return (bits & -0x10000).cast("bitcast", k.vector.element)
        if name == "float32":
            return x
        bits = half.narrow(x, np.dtype(name), k.isa)
        nearest, above = (half.widen(each, np.dtype(name), k.isa) for each in (bits, bits + 1))
        return k.select(nearest < x, above, nearest) if upwards else nearest

    def cover(self, load: Callable[[Value], Value]) -> None:
        """Sets the scale, the zero point and the range's `width`. A weight that is not finite spoils them."""
        k, middle, state = self.k, self.blocks.middle, [self.k.splat(0)] * 3
        with k.loop(self.size, carry=state) as i:
            k.store(w := load(i), self._place(i))
            state[:] = k.at_most(state[0], w), k.at_least(state[1], w), state[2] + (w - w)
        low, high, spoilt = state
        if self.blocks.zero_type:
            self.width = high - low
            self.scale = self._representable(self.width / self.top, upwards=True)
            self.zero = k.at_most((0 - low) / self._divisor(), self.top) + ROUNDER - ROUNDER
        else:  # there is one more code below zero than above, which the scale's sign gives to the longer side
            longer, shorter = k.at_least(high, -low), k.at_most(high, -low)
            scale = self._representable(k.at_least(longer / middle, shorter / (middle - 0.5)), upwards=True)
            self.scale, self.zero, self.width = (
                k.select(high > -low, -scale, scale),
                k.splat(middle),
                2 * longer,
            )
        self.scale += spoilt

    def _divisor(self) -> Value:
        return self.k.select(self.scale.equals(0), self.k.splat(1), self.scale)

    def search(self, emphasis: Value) -> None:
        """Everything is counted in covering steps, so that no square overflows."""
        k, covering, power = self.k, self.scale, [self.k.splat(0)]
        with k.loop(self.size, carry=power) as i:
            k.store(w := k.load(self._place(i)) / covering, self._place(i, 1))
            power[0] += w * w
        mean = power[0] / k.spread(self.size.cast("sitofp", k.vector.element))
        with k.loop(self.size) as i:  # a model depends on its large weights more than their squares say
            w = k.load(self._place(i, 1))
            k.store(k.broadcast(emphasis + i * 4) * k.unary("sqrt", mean + w * w), self._place(i, 2))

        least, limit = self._errors(k.splat(1))[0], self.width / (2 * self.top) / covering
        for trial in _TRIALS:
            scale = self._representable(self._fitted(trial) * covering)
            total, worst = self._errors(scale / covering)
            is_better = (total < least) & (worst <= limit * limit)  # and so not NaN
            self.scale, least = k.select(is_better, scale, self.scale), k.select(is_better, total, least)

    def _fitted(self, step: float) -> Value:
        k, sums = self.k, [self.k.splat(0)] * 2
        with k.loop(self.size, carry=sums) as i:
            w, cost = k.load(self._place(i, 1)), k.load(self._place(i, 2))
            code = self._code(w * (1 / step))
            sums[:] = sums[0] + cost * code * w, sums[1] + cost * code * code
        return sums[0] / sums[1]

    def _errors(self, step: Value) -> list[Value]:
        """The weighted sum of their squares, and the largest square."""
        k, found, inverse = self.k, [self.k.splat(0)] * 2, 1 / step
        with k.loop(self.size, carry=found) as i:
            w, cost = k.load(self._place(i, 1)), k.load(self._place(i, 2))
            error = self._code(w * inverse) * step - w
            found[:] = found[0] + cost * (error * error), k.at_least(error * error, found[1])
        return found

    def write(self, records: Value, column: Value) -> None:
        k, blocks, divisor = self.k, self.blocks, self._divisor()
        per_pack, fields = 32 // blocks.bits, {"scales": self.scale, "zeros": self.zero}
        with k.loop(self.size // blocks.span) as span:
            record = records + span * blocks.record.itemsize
            with k.loop(blocks.packs) as pack:
                word = typed(k, np.int32).splat(0)
                for i in range(per_pack):
                    w = k.load(self._place(span * blocks.span + pack * per_pack + i))
                    word |= (self._code(w / divisor) + self.zero).cast("fptosi", INT32) << blocks.bits * i
                k.write(word, record + (pack * PANEL + column) * 4)
            for name in (blocks.record.names or ())[1:]:
                field, offset = blocks.record.fields[name][:2]  # type: ignore[index]
                x, at = fields[name], record + (offset + column * field.base.itemsize)
                if field.base.kind == "f":
                    k.store(x, at, dtype=field.base)
                else:
                    whole = x.cast("bitcast", INT32) >> 16 if name == "scales" else x.cast("fptosi", INT32)
                    k.write(whole.cast("trunc", element_type(field.base)), at)


@Generator
def round_panel(k: Builder, blocks: BlockFormat) -> None:
    """For each feature, `values` has `pitch` bytes, and `gains` and `emphasis` a float.

    `features` and a block's `length` are whole spans. `failed` is set if a scale is not finite.
    """
    values, gains, emphasis, records, room, failed, pitch, features, length = k.arguments(6, 3)
    with k.loop(features, step=length) as first, k.loop(PANEL, step=k.lanes) as column:
        block = _Block(k, blocks, room, k.at_most(length, features - first))
        block.cover(
            lambda i: (
                k.load(values + ((first + i) * pitch + column * 4)) * k.broadcast(gains + (first + i) * 4)
            )
        )
        with k.when(k.any((block.scale - block.scale).differs(0))):
            k.write(k.index(1), failed)
        if is_searched(blocks):
            block.search(emphasis + first * 4)
        block.write(records + first // blocks.span * blocks.record.itemsize, column)
