"""What patching another library returns."""

from collections.abc import Callable
from typing import Self


class Patch:
    """In force from its making, until `undo` or the end of a `with` block."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undoing = [undo]

    def undo(self) -> None:
        """Sessions that were made meanwhile stay ours."""
        while self._undoing:
            self._undoing.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
