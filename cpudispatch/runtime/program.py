"""Programs: lists of steps that run natively, without the GIL. A layer is a short one, a network a long one.

A program is immutable, so it names memory by *refs*. A ref is an integer: `slot(i)` plus a byte offset for
the i-th array of a call, `WORKSPACE` plus an offset for memory that lives as long as the call, or a plain
address. 0 stands for an operand that is absent.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base import settings
from ..codegen.compiler import Code
from ..errors import UnsupportedError
from . import memory, scheduler
from .native import Driver, helper, pointer
from .pool import pool

_SLOT_SHIFT = 50
_MAX_SLOTS = (1 << 63 - _SLOT_SHIFT) - 2
WORKSPACE = 1 << _SLOT_SHIFT

_SECONDS_TO_SHARE = 4e-6  # a shorter step is over before a second thread would have helped
_SECONDS_PER_LAUNCH = 0.05  # between two chances for Python to see Ctrl-C
# A step of more than some minutes gets longer launches, so that describing it stays quick.
_MAX_LAUNCHES_PER_STEP = 4096
# Threads' scratch lies at least this far apart, so that it is at the same place in most programs.
_MIN_SCRATCH_STRIDE = 1 << 20

_LAUNCH = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.py_object, ctypes.c_void_p)


def slot(index: int) -> int:
    """The ref of the start of a call's array."""
    if index >= _MAX_SLOTS:
        raise UnsupportedError(f"a program takes at most {_MAX_SLOTS} arrays")
    return index + 2 << _SLOT_SHIFT


@helper
def resolve(frame: int, ref: int) -> int:
    """The address that a ref stands for in this call."""
    return pointer(frame, np.int64)[ref >> _SLOT_SHIFT] + (ref & WORKSPACE - 1)


@helper
def is_new(scratch: int, memo: int, tag: int) -> bool:
    """Whether this thread's last `tag` for `memo` (0 to 7) in this step was another. Tags are not negative.

    A task uses it to fill its scratch once for several items.
    """
    memos = pointer(scratch - scheduler.MEMO_BYTES, np.int64)
    previous, memos[memo] = memos[memo], tag
    return previous != tag


@dataclass(frozen=True)
class Step:
    """`items` independent calls of a task. The next step begins when all of them are done."""

    task: Driver
    args: dict[str, Any]  # the task's record by field; see `Program`
    items: int
    seconds: float  # estimated, for all items on one thread
    scratch: int = 0  # bytes for each thread, aligned to a cache line


def _flatten(layout: np.dtype, values: dict[str, Any], keep: list[Any]) -> tuple[Any, ...]:
    names = layout.names or ()
    if unknown := values.keys() - names:
        raise TypeError(f"the task's record has no field {unknown.pop()!r}")
    record = []
    for name in names:
        value = values.get(name, 0)
        if isinstance(value, dict):
            value = _flatten(layout[name], value, keep)
        elif isinstance(value, Code | np.ndarray):
            keep.append(value)
            value = value.address if isinstance(value, Code) else value.ctypes.data
        record.append(value)
    return tuple(record)


class Program:
    """Steps that any number of threads may run at once.

    In a step's arguments a nested record is a dict, and a missing field is 0. A `Code` or a dense ndarray
    stands for its address, and the program keeps it alive.
    """

    def __init__(self, steps: Sequence[Step], workspace_bytes: int = 0) -> None:
        self.steps = tuple(step for step in steps if step.items)
        self.workspace_bytes = workspace_bytes
        self._keep: list[Any] = [scheduler.launch.code, pool]  # a daemon thread's call outlives the modules
        self._launch = _LAUNCH(scheduler.launch.code.address)
        self.is_shared = any(_is_shared(step) for step in self.steps)

        scratch = max((step.scratch for step in self.steps), default=0) + scheduler.MEMO_BYTES
        self.scratch_stride = max(memory.aligned(scratch), _MIN_SCRATCH_STRIDE if self.is_shared else 0)
        # Room for every slot, which also keeps scratch in one place. Only the slots in use are ever touched.
        self.frame_bytes = (_MAX_SLOTS + 2) * 8
        self.launches = tuple(self._describe(rows) for rows in self._split())

    def _address(self, values: Any, layout: np.dtype) -> int:
        array = np.array(values, layout)
        self._keep.append(array)
        return int(array.ctypes.data)

    def _describe(self, rows: list[tuple[int, ...]]) -> int:
        steps = self._address(rows, scheduler.STEP)
        return self._address(
            (pool.address, steps, len(rows), self.frame_bytes, self.scratch_stride), scheduler.LAUNCH
        )

    def _split(self) -> Iterator[list[tuple[int, ...]]]:
        """The steps' native records, in groups that each take about `_SECONDS_PER_LAUNCH`."""
        threads = settings.get_num_threads()
        rows: list[tuple[int, ...]] = []
        seconds = 0.0
        for step in self.steps:
            layout = step.task.parameters[0]
            assert layout is not None
            args = self._address(_flatten(layout, step.args, self._keep), layout)
            pieces = max(1, math.ceil(step.seconds / threads / _SECONDS_PER_LAUNCH))
            pieces = min(pieces, _MAX_LAUNCHES_PER_STEP)
            size = min(threads * math.ceil(step.items / pieces / threads), scheduler.MAX_ITEMS)
            for first in range(0, step.items, size):
                count = min(size, step.items - first)
                if seconds >= _SECONDS_PER_LAUNCH / 2:
                    yield rows
                    rows, seconds = [], 0.0
                rows.append((step.task.code.address, args, first, count, _is_shared(step)))
                seconds += step.seconds / threads * count / step.items
        if rows:
            yield rows

    def memory_bytes(self, threads: int) -> int:
        """How much memory a call on this many threads needs beside its arrays."""
        return self.frame_bytes + threads * self.scratch_stride + self.workspace_bytes

    def run(self, *arrays: np.ndarray) -> None:
        """Run on dense ndarrays in native byte order. Their sizes and types are not checked here."""
        count = len(arrays)
        if count > _MAX_SLOTS:
            raise UnsupportedError(f"a program takes at most {_MAX_SLOTS} arrays, got {count}")
        threads = (pool.threads or pool.start()) if self.is_shared else 1
        block = memory.borrow(self.frame_bytes + threads * self.scratch_stride + self.workspace_bytes)
        for launch in self.launches:
            self._launch(launch, block.address, threads, arrays, count)
        memory.give_back(block)


def _is_shared(step: Step) -> bool:
    return step.items > 1 and step.seconds >= _SECONDS_TO_SHARE
