"""A computation that is ready to run at many sizes: programs on an arena, and any Python between them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from ..base import capacity
from ..base.python_share import charge_python
from ..base.stopping import stop_if_asked
from ..base.symbols import Scope, Valuation, is_late, upper
from ..errors import ModelError
from ..runtime import memory
from ..runtime.program import Program
from .guards import Guards
from .resources import Budgeted, Resources, Shared

# What a plan takes beside its programs' words, as tracemalloc counts it.
_BYTES_PER_PLAN = 16 << 10

Shape = tuple[int, ...]
Targets = Sequence[np.ndarray | None]
"""Empty, or for each output None or a dense array, apart from all others, to compute it in if it fits."""


class Frame(NamedTuple):
    """One call: its arrays, and the values of its sizes.

    The arrays are the arena, the inputs, the outputs, the cells and the tables. There is an int64 cell for
    each symbol, where a step puts a late one's value, and then one for each failure.
    """

    arrays: Sequence[np.ndarray]
    sizes: Sequence[int]
    value: Valuation


Part = Program | Callable[[Frame], None]


class ArrayAt(NamedTuple):
    """A view of a constant, or of the call's array with this number. Calling it gives the ndarray."""

    memory: np.ndarray | int
    dtype: np.dtype
    layout: tuple[Shape, int, Shape]  # shape, offset and strides

    def __call__(self, frame: Frame) -> np.ndarray:
        shape, start, strides = frame.value(self.layout)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        whole = frame.arrays[self.memory] if isinstance(self.memory, int) else self.memory
        return np.ndarray(shape, self.dtype, whole.reshape(-1).view(np.uint8), start, strides)


@dataclass(frozen=True)
class PythonPart:
    """`function` maps the operands' arrays to the results'."""

    name: str
    function: Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
    operands: Sequence[ArrayAt]
    results: Sequence[ArrayAt]

    def __call__(self, frame: Frame) -> None:
        stop_if_asked()
        start = time.perf_counter()
        for get, found in zip(
            self.results, self.function([get(frame) for get in self.operands]), strict=True
        ):
            target = get(frame)
            if np.shape(found) != target.shape:
                raise ModelError(f"node {self.name!r} gave shape {np.shape(found)} instead of {target.shape}")
            target[...] = found
        charge_python(time.perf_counter() - start)


class CallSizes(NamedTuple):
    """What follows from the sizes of a call's inputs."""

    sizes: Sequence[int]  # of all symbols; the late ones are 0
    value: Valuation
    shapes: Sequence[Shape]  # of the outputs; for one with a late size, of the room that it may need
    tables: Sequence[np.ndarray]


class Plan(Budgeted):
    """Is made in `scope`, and serves all sizes that meet its guards. Any number of threads may run it.

    Each of `parts` comes with whether it gives late symbols their values. A table is `function(*arguments)`
    in a type, for each new shape. A failure is the words and sizes of an error that a step can flag.
    """

    is_storable = True  # unless one of its Python functions does not pickle
    can_report = False

    def __init__(
        self,
        scope: Scope,
        parts: Sequence[tuple[Part, bool]],
        arena_bytes: int,
        outputs: Sequence[tuple[Shape, np.dtype]],
        tables: Sequence[tuple[Callable[..., Any], tuple[Any, ...], np.dtype]],
        failures: Sequence[tuple[str | int, ...]],
        kept: frozenset[Shared],
    ) -> None:
        self._symbols, self._parts, self._arena_bytes = scope.symbols, parts, arena_bytes
        self._tables, self._failures, self.kept = tables, failures, kept
        self._dtypes = [dtype for _, dtype in outputs]
        self._late_outputs = {number: shape for number, (shape, _) in enumerate(outputs) if is_late(shape)}
        room = [(upper(math.prod(shape)),) if is_late(shape) else shape for shape, _ in outputs]
        self.guards = Guards.of(scope, room)
        self.nbytes = _BYTES_PER_PLAN + sum(part.nbytes for part, _ in parts if isinstance(part, Program))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in vars(Budgeted)}

    def call_for(self, sizes: list[int]) -> CallSizes:
        """For values of the early symbols that the guards admit."""
        shapes = self.guards.shapes(sizes)
        assert shapes is not None
        value = Valuation(zip(self._symbols, sizes, strict=False))
        with np.errstate(all="ignore"):
            tables = [np.asarray(make(*value(given)), dtype, "C") for make, given, dtype in self._tables]
        return CallSizes(sizes + [0] * (len(self._symbols) - len(sizes)), value, shapes, tables)

    def run(
        self, call: CallSizes, inputs: Sequence[np.ndarray], resources: Resources, targets: Targets, log: Any
    ) -> list[np.ndarray]:
        """The outputs, from dense inputs. Only a plan that `can_report` gets a log."""
        return self._run(self._parts, call, inputs, resources, targets)[0]

    def _run(
        self,
        parts: Sequence[tuple[Part, bool]],
        call: CallSizes,
        inputs: Sequence[np.ndarray],
        resources: Resources,
        targets: Targets,
    ) -> tuple[list[np.ndarray], Valuation]:
        outputs = list(map(_output, call.shapes, self._dtypes, targets or repeat(None)))
        cells = np.zeros(len(self._symbols) + len(self._failures), np.int64)
        arena = resources.borrow(self._arena_bytes)
        frame = Frame((arena, *inputs, *outputs, cells, *call.tables), call.sizes, call.value)
        for part, binds in parts:
            run_part(part, frame)
            if binds:
                frame = self._with_late_sizes(frame, cells)
        resources.give_back(arena)
        if self._failures:
            self._raise_failure(frame, cells)
        for number, formulas in self._late_outputs.items():
            shape = frame.value(formulas)
            outputs[number] = outputs[number][: math.prod(shape)].reshape(shape).copy()
        return outputs, frame.value

    def _with_late_sizes(self, frame: Frame, cells: np.ndarray) -> Frame:
        symbols, early = self._symbols, len(self.guards.symbols)
        sizes = [*frame.sizes[:early], *cells[early : len(symbols)].tolist()]
        frame = Frame(frame.arrays, sizes, Valuation(zip(symbols, sizes, strict=True)))
        self._raise_failure(frame, cells)
        return frame

    def _raise_failure(self, frame: Frame, cells: np.ndarray) -> None:
        flags = cells[len(self._symbols) :]
        if np.count_nonzero(flags):
            raise ModelError(" ".join(map(str, frame.value(self._failures[int(flags.argmax())]))))


def run_part(part: Part, frame: Frame) -> None:
    if isinstance(part, Program):
        part.run(*frame.arrays, sizes=frame.sizes)
    else:
        part(frame)


def _output(shape: Shape, dtype: np.dtype, target: np.ndarray | None) -> np.ndarray:
    if target is not None and target.shape == shape and target.dtype == dtype:
        return target
    if math.prod(shape) * dtype.itemsize < capacity.CHECKED_BYTES:
        return np.empty(shape, dtype)
    return memory.empty(shape, dtype, "an output")
