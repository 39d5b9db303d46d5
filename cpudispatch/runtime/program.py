"""Programs: lists of steps that run natively, without the GIL. A layer is a short one, a network a long one.

A program is immutable, so it names memory by *refs*. A ref is an integer: `slot(i)` plus a byte offset for
the i-th array of a call, `WORKSPACE` plus an offset for memory that lives as long as the call, or a plain
address. 0 stands for an operand that is absent.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.stopping import stop_if_asked
from ..base.symbols import Size, example, least, most, upper
from ..codegen.compiler import Code
from ..errors import UnsupportedError
from ..machine.threads import get_num_threads
from . import memory, scheduler
from .native import Driver, ceil_div, helper, pointer
from .pool import pool
from .worksheet import Worksheet

_SLOT_SHIFT = 50
_MAX_SLOTS = (1 << 63 - _SLOT_SHIFT) - 2
WORKSPACE = 1 << _SLOT_SHIFT
# The words of a frame behind those of the slots, for steps that resume.
_IS_RESUMED, _IS_SUSPENDED = _MAX_SLOTS + 2, _MAX_SLOTS + 3
FAILURE = _MAX_SLOTS + 4  # and for steps that raise

_SECONDS_PER_THREAD = 2e-6  # a smaller share of a step is done before another thread would have helped
# Between two chances for Python to see Ctrl-C. Page faults and cache misses can make it ten times as long.
_SECONDS_PER_LAUNCH = 0.02
SUSPEND_SECONDS = 0.05  # the work after which an item of a step that resumes should call `suspend`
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


@helper
def suspend(frame: int) -> None:
    """Have the items of this launch called again, once Python has looked for a request to stop."""
    pointer(frame, np.int64)[_IS_SUSPENDED] = 1


@helper
def is_resumed(frame: int) -> bool:
    """Whether this item has been called before. It means something only in a step that `resumes`."""
    return pointer(frame, np.int64)[_IS_RESUMED] != 0


@helper
def fail_with(frame: int, failure: int) -> None:
    """In a step that `raises`: end the call after this launch, unless `failure` is 0."""
    if failure:
        pointer(frame, np.int64)[FAILURE] = failure


@helper
def has_failed(frame: int) -> bool:
    return pointer(frame, np.int64)[FAILURE] != 0


@dataclass(frozen=True)
class Step:
    """`items` independent calls of a task. The next step begins when all of them are done.

    Where one item may outlast a launch, the step `resumes`: an item notes how far it is, and calls `suspend`.
    """

    task: Driver
    args: dict[str, Any]  # the task's record by field; see `Program`
    items: int
    seconds: float  # estimated, for all items on one thread
    scratch: int = 0  # bytes for each thread, aligned to a cache line
    resumes: bool = False
    raises: Callable[[int], None] | None = None  # gets what the task gave to `fail_with`


class _Records:
    """Lays out records and tables. Those that hold a size, or point to one that does, go on the worksheet."""

    def __init__(self, symbols: Sequence[Size]) -> None:
        self.sheet = Worksheet(symbols)
        self.keep: list[Any] = []
        self.is_symbolic = False

    def record(self, layout: np.dtype, values: dict[str, Any]) -> "int | _OnSheet":
        open_words: list[tuple[int, Any]] = []
        array = np.array(self._fields(layout, values, 0, open_words), layout)
        if not open_words:
            self.keep.append(array)
            return int(array.ctypes.data)
        words = array.reshape(1).view(np.int64).tolist()
        for offset, value in open_words:
            words[offset // 8] = value
        return self.table(words)

    def table(self, words: list[Any]) -> "int | _OnSheet":
        if not any(type(word) in (Size, _OnSheet) for word in words):
            self.keep.append(array := np.array(words, np.int64))
            return int(array.ctypes.data)
        self.is_symbolic = True
        start = self.sheet.append([0 if type(word) is _OnSheet else word for word in words])
        for place, word in enumerate(words, start):
            if type(word) is _OnSheet:
                self.sheet.point(place, word)
        return _OnSheet(start)

    def _fields(self, layout: np.dtype, values: dict[str, Any], at: int, open_words: list[Any]) -> Any:
        fields: Any = layout.fields
        if unknown := values.keys() - fields.keys():
            raise TypeError(f"the task's record has no field {unknown.pop()!r}")
        record = []
        for name, (kind, offset) in fields.items():
            value = values.get(name, 0)
            if type(value) is not int:
                value = self._field(kind, value, at + offset, open_words)
            record.append(value)
        return tuple(record)

    def _field(self, kind: np.dtype, value: Any, at: int, open_words: list[Any]) -> Any:
        if isinstance(value, dict):
            return self._fields(kind, value, at, open_words)
        if isinstance(value, tuple | list) and kind.subdtype:
            inner = np.dtype((kind.base, kind.shape[1:]))
            return [self._field(inner, v, at + i * inner.itemsize, open_words) for i, v in enumerate(value)]
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = self.table(value.ravel().tolist())
        elif isinstance(value, Code | np.ndarray):
            self.keep.append(value)
            return value.address if isinstance(value, Code) else value.ctypes.data
        if type(value) in (Size, _OnSheet) and kind == np.int64:
            open_words.append((at, value))
            return 0
        return value


class _OnSheet(int):
    """The number of a word of the worksheet, which stands for its address."""


class Program:
    """Steps that any number of threads may run at once.

    In a step's arguments a nested record is a dict, and a missing field is 0. A `Code` or a dense ndarray
    stands for its address, and the program keeps it alive. An array of objects is a table of int64.

    Any of those integers, the number of items and the workspace's size may be a `Size` in `symbols`. The
    program is then made in their scope, and `run` takes their values. It does not check the guards.
    """

    def __init__(self, steps: Sequence[Step], workspace_bytes: int = 0, symbols: Sequence[Size] = ()) -> None:
        self.steps = tuple(step for step in steps if upper(step.items) > 0)
        self.workspace_bytes = memory.aligned(upper(workspace_bytes))
        self._launch = _LAUNCH(scheduler.launch.code.address)
        self.raises = next((step.raises for step in self.steps if step.raises), None)
        self.is_shared = any(_max_threads(step) > 1 for step in self.steps)

        scratch = max((upper(step.scratch) for step in self.steps), default=0) + scheduler.MEMO_BYTES
        self.scratch_stride = max(memory.aligned(scratch), _MIN_SCRATCH_STRIDE if self.is_shared else 0)
        # Room for every slot, which also keeps scratch in one place. Only the slots in use are ever touched.
        self.frame_bytes = memory.aligned((FAILURE + 1) * 8)
        records = _Records(symbols)
        groups = list(self._split(records))
        self.launches = tuple(self._describe(rows, records) for rows, _ in groups)
        self._resuming = {number for number, (_, resumes) in enumerate(groups) if resumes}
        # A daemon thread's call outlives the modules.
        self._keep = [scheduler.launch.code, pool, *records.keep]
        self.sheet = records.sheet if records.is_symbolic else None
        if self.sheet:
            self.sheet.finish()

    def _describe(self, rows: list[tuple[int, ...]], records: _Records) -> int:
        launch = {
            "pool": pool.address,
            "steps": records.table([word for row in rows for word in row]),
            "step_count": len(rows),
            "frame_bytes": self.frame_bytes,
            "scratch_stride": self.scratch_stride,
        }
        return records.record(scheduler.LAUNCH, launch)

    def _split(self, records: _Records) -> Iterator[tuple[list[tuple[int, ...]], bool]]:
        """The steps' native records, in groups that each take about `_SECONDS_PER_LAUNCH`.

        Each comes with whether it resumes. A step that does is a group of its own.
        """
        threads = get_num_threads()
        rows: list[tuple[int, ...]] = []
        seconds = 0.0
        for step in self.steps:
            layout = step.task.parameters[0]
            assert layout is not None
            args, items = records.record(layout, step.args), most(step.items, 0)
            pieces = min(math.ceil(step.seconds / threads / _SECONDS_PER_LAUNCH), _MAX_LAUNCHES_PER_STEP)
            pieces = max(pieces, ceil_div(upper(items), scheduler.MAX_ITEMS - threads))
            size = items if pieces == 1 else threads * ceil_div(items, pieces * threads)
            for piece in range(pieces):
                count = most(least(size, items - piece * size), 0) if pieces > 1 else items
                if not upper(count):
                    break
                if rows and (step.resumes or seconds >= _SECONDS_PER_LAUNCH / 2):
                    yield rows, False
                    rows, seconds = [], 0.0
                rows.append((step.task.code.address, args, piece * size, count, _max_threads(step)))
                seconds += step.seconds / threads * example(count) / max(example(items), 1)
                if step.resumes:
                    yield rows, True
                    rows, seconds = [], 0.0
        if rows:
            yield rows, False

    def memory_bytes(self, threads: int) -> int:
        """How much memory a call on this many threads needs beside its arrays and its worksheet."""
        return self.frame_bytes + threads * self.scratch_stride + self.workspace_bytes

    def run(self, *arrays: np.ndarray, sizes: Sequence[int] = ()) -> None:
        """Run on dense ndarrays in native byte order. Their sizes and types are not checked here."""
        count = len(arrays)
        if count > _MAX_SLOTS:
            raise UnsupportedError(f"a program takes at most {_MAX_SLOTS} arrays, got {count}")
        threads = pool.team() if self.is_shared else 1
        nbytes, sheet = self.frame_bytes + threads * self.scratch_stride + self.workspace_bytes, self.sheet
        block = memory.borrow(nbytes + 8 * sheet.words if sheet else nbytes)
        if sheet:
            sheet.fill(block.address + nbytes, sizes)
        if self.raises:
            failure = block.array.data[8 * FAILURE : 8 * FAILURE + 8].cast("q")
            failure[0] = 0
        for number, launch in enumerate(self.launches):
            stop_if_asked()
            address = block.address + nbytes + 8 * launch if type(launch) is _OnSheet else launch
            if number in self._resuming:
                self._launch_until_done(address, block, threads, arrays)
            else:
                self._launch(address, block.address, threads, arrays, count)
            if self.raises and failure[0]:
                self.raises(failure[0])
        memory.give_back(block)

    def _launch_until_done(self, address: int, block: memory.Block, threads: int, arrays: Any) -> None:
        frame = block.array.data[: self.frame_bytes].cast("q")
        frame[_IS_RESUMED] = 0
        while True:
            frame[_IS_SUSPENDED] = 0
            self._launch(address, block.address, threads, arrays, len(arrays))
            if not frame[_IS_SUSPENDED]:
                return
            frame[_IS_RESUMED] = 1
            stop_if_asked()


def _max_threads(step: Step) -> int:
    return int(min(upper(step.items), step.seconds / _SECONDS_PER_THREAD))
