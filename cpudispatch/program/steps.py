"""Steps, and the *refs* by which they name memory: a kind and an offset in bytes.

| Kind | Ref |
|---|---|
| The i-th array of a call: an argument, an arena, a table or state | `slot(i) + offset` |
| Memory that lives as long as the call | `WORKSPACE + offset` |
| A constant, such as packed weights | `ConstantRef(array) + offset` |
| Any of these, in a step that is placed later | `OpenRef(i) + offset` |
| An operand that is absent | 0 |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import UnsupportedError

SLOT_SHIFT = 50
MAX_SLOTS = (1 << 63 - SLOT_SHIFT) - 2
WORKSPACE = 1 << SLOT_SHIFT


def slot(index: int) -> int:
    """The ref of the start of a call's array."""
    if index >= MAX_SLOTS:
        raise UnsupportedError(f"a program takes at most {MAX_SLOTS} arrays")
    return index + 2 << SLOT_SHIFT


class ConstantRef:
    """A place in a dense array that never changes. The offset may be symbolic."""

    __slots__ = ("array", "offset")

    def __init__(self, array: np.ndarray, offset: int = 0) -> None:
        self.array, self.offset = array, offset

    def __add__(self, offset: int) -> ConstantRef:
        return ConstantRef(self.array, self.offset + offset)

    __radd__ = __add__

    def __sub__(self, offset: int) -> ConstantRef:
        return ConstantRef(self.array, self.offset - offset)


class OpenRef:
    """A place in the memory that a `PlacedStep` lists under this number. The offset may be symbolic."""

    __slots__ = ("number", "offset")

    def __init__(self, number: int, offset: int = 0) -> None:
        self.number, self.offset = number, offset

    def __add__(self, offset: int) -> OpenRef:
        return OpenRef(self.number, self.offset + offset)

    __radd__ = __add__

    def __sub__(self, offset: int) -> OpenRef:
        return OpenRef(self.number, self.offset - offset)


class Task(Protocol):
    """A native function that takes one record, such as a `Driver`."""

    @property
    def parameters(self) -> Sequence[np.dtype | None]: ...

    @property
    def code(self) -> Any: ...


@dataclass(frozen=True)
class Step:
    """`items` independent calls of a task. The next step begins when all of them are done.

    `args` is the task's record by field. A nested record is a dict, and a missing field is 0. Code, or a
    dense ndarray, stands for its address, and another step for that of its record. An array of objects is a
    table of int64. Sizes may be symbolic.

    Where one item may outlast a launch, the step `resumes`: an item notes how far it is, and calls `suspend`.
    """

    task: Task
    args: dict[str, Any]
    items: int
    seconds: float  # estimated, for all items on one thread
    scratch: int = 0  # bytes for each thread, aligned to a cache line
    resumes: bool = False
    raises: Callable[[int], None] | None = None  # gets what the task gave to `fail_with`


class PlacedStep(NamedTuple):
    """A step with the refs that its open ones stand for. One that is placed many times is laid out once."""

    step: Step
    memory: Sequence[int | ConstantRef]  # only the ints may be symbolic
