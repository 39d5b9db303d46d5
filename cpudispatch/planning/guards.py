"""Tells whether the sizes of a call are among those that a trace or a plan serves."""

from __future__ import annotations

from collections.abc import Sequence

from ..base.symbols import Guard, Scope, Size
from ..program.image import Assembler
from ..program.shapes import FAILED
from ..runtime.linker import Linked


class Guards:
    """Conditions on symbols, which are checked natively. `shapes` are worked out on the way."""

    def __init__(
        self, symbols: Sequence[Size], conditions: Sequence[Guard], shapes: Sequence[Sequence[int]] = ()
    ) -> None:
        self.symbols, self.conditions = list(symbols), list(conditions)
        assembler = Assembler(symbols)
        self._places = [slice(at := assembler.shapes.append(shape), at + len(shape)) for shape in shapes]
        for condition in conditions:
            assembler.shapes.require(condition)
        self._linked = Linked(assembler.finish(has_shapes=True))

    @classmethod
    def of(cls, scope: Scope, shapes: Sequence[Sequence[int]] = ()) -> Guards:
        """For what was worked out in `scope`: its guards, and the ranges of the symbols that are not late."""
        early = [(item, known) for item, known in scope.ranges if known.value is not None]
        ranges = [Guard(item, known.lower, known.upper) for item, known in early]
        return cls([item for item, _ in early], [*ranges, *scope.guards], shapes)

    def admits(self, sizes: Sequence[int]) -> bool:
        return not (self.conditions and self._linked.filled(sizes)[FAILED])

    def shapes(self, sizes: Sequence[int]) -> list[tuple[int, ...]] | None:
        """None unless it admits the sizes."""
        words = self._linked.filled(sizes)
        return None if words[FAILED] else [tuple(words[place]) for place in self._places]

    def __bytes__(self) -> bytes:
        """Equal bytes mean equal conditions, in any process."""
        return self._linked.image.words.tobytes()
