"""Programs: lists of steps that run natively, without the GIL. A layer is a short one, a network a long one.

A program is immutable and holds no address: `program.steps` says how it names memory. So it can be pickled.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..base.stopping import stop_if_asked
from ..base.symbols import Size, example, least, most, upper
from ..compile.drivers import ceil_div, helper, pointer
from ..errors import UnsupportedError
from ..machine.threads import get_num_threads
from ..program.image import Assembler, Fixed, PerCall
from ..program.steps import MAX_SLOTS, SLOT_SHIFT, PlacedStep
from ..program.steps import WORKSPACE as WORKSPACE
from ..program.steps import Step as Step
from ..program.steps import slot as slot
from . import memory, scheduler
from .linker import Linked
from .pool import pool

# The words of a frame behind those of the slots, for steps that resume.
_IS_RESUMED, _IS_SUSPENDED = MAX_SLOTS + 2, MAX_SLOTS + 3
FAILURE = MAX_SLOTS + 4  # and for steps that raise

_SECONDS_PER_THREAD = 2e-6  # a smaller share of a step is done before another thread would have helped
# Between two chances for Python to see Ctrl-C. Page faults and cache misses can make it ten times as long.
_SECONDS_PER_LAUNCH = 0.02
SUSPEND_SECONDS = 0.05  # the work after which an item of a step that resumes should call `suspend`
# A step of more than some minutes gets longer launches, so that describing it stays quick.
_MAX_LAUNCHES_PER_STEP = 4096
# Threads' scratch lies at least this far apart, so that it is at the same place in most programs.
_MIN_SCRATCH_STRIDE = 1 << 20

_LAUNCH = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.py_object, ctypes.c_void_p)


@helper
def resolve(frame: int, ref: int) -> int:
    """The address that a ref stands for in this call."""
    return pointer(frame, np.int64)[ref >> SLOT_SHIFT] + (ref & WORKSPACE - 1)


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


class Program:
    """Steps that any number of threads may run at once. It keeps alive all that they point to.

    Any integer in a step, and the workspace's size, may be a `Size` in `symbols`. The program is then made in
    their scope, and `run` takes their values. It does not check the guards.
    """

    def __init__(
        self, steps: Sequence[Step | PlacedStep], workspace_bytes: int = 0, symbols: Sequence[Size] = ()
    ) -> None:
        given = [step if isinstance(step, PlacedStep) else PlacedStep(step, ()) for step in steps]
        busy = {
            key: step for key, step in {id(step): step for step, _ in given}.items() if upper(step.items) > 0
        }
        placed, distinct = [item for item in given if id(item.step) in busy], busy.values()
        self.seconds = sum(step.seconds for step, _ in placed)
        self.workspace_bytes = memory.aligned(upper(workspace_bytes))
        self.raises = next((step.raises for step in distinct if step.raises), None)
        self.is_shared = any(_max_threads(step) > 1 for step in distinct)

        scratch = max((upper(step.scratch) for step in distinct), default=0) + scheduler.MEMO_BYTES
        self.scratch_stride = max(memory.aligned(scratch), _MIN_SCRATCH_STRIDE if self.is_shared else 0)
        # Room for every slot, which also keeps scratch in one place. Only the slots in use are ever touched.
        self.frame_bytes = memory.aligned((FAILURE + 1) * 8)
        assembler = Assembler(symbols)
        groups = list(self._split(placed, assembler))
        self._starts = [self._describe(rows, assembler) for rows, _ in groups]
        self._resuming = {number for number, (_, resumes) in enumerate(groups) if resumes}
        self._linked = Linked(assembler.finish(has_shapes=PerCall in map(type, self._starts)))
        self._find_launches()

    def _find_launches(self) -> None:
        self._code = scheduler.launch.code  # a daemon thread's call outlives the modules
        self._launch = _LAUNCH(self._code.address)
        base = self._linked.address
        self.launches = tuple(at if type(at) is PerCall else base + 8 * at for at in self._starts)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_code", "_launch", "launches")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._find_launches()

    @property
    def nbytes(self) -> int:
        return self._linked.nbytes

    def _describe(self, rows: list[tuple[Any, ...]], assembler: Assembler) -> Fixed | PerCall:
        launch = {
            "pool": pool,
            "steps": assembler.table([word for row in rows for word in row]),
            "step_count": len(rows),
            "frame_bytes": self.frame_bytes,
            "scratch_stride": self.scratch_stride,
        }
        return assembler.record(scheduler.LAUNCH, launch)

    def _split(
        self, steps: Sequence[PlacedStep], assembler: Assembler
    ) -> Iterator[tuple[list[tuple[Any, ...]], bool]]:
        """The steps' native records, in groups that each take about `_SECONDS_PER_LAUNCH`.

        Each comes with whether it resumes. A step that does is a group of its own.
        """
        rows: list[tuple[Any, ...]] = []
        seconds = 0.0
        prepared: dict[int, Any] = {}
        for step, refs in steps:
            if id(step) not in prepared:
                layout = step.task.parameters[0]
                assert layout is not None
                prepared[id(step)] = assembler.draft(layout, step.args), _pieces(step)
            draft, pieces = prepared[id(step)]
            args = assembler.add(draft, refs)
            for code, first, count, threads, share in pieces:
                if rows and (step.resumes or seconds >= _SECONDS_PER_LAUNCH / 2):
                    yield rows, False
                    rows, seconds = [], 0.0
                rows.append((code, args, first, count, threads))
                seconds += share
                if step.resumes:
                    yield rows, True
                    rows, seconds = [], 0.0
        if rows:
            yield rows, False

    def memory_bytes(self, threads: int) -> int:
        """How much memory a call on this many threads needs beside its arrays and its shape program."""
        return self.frame_bytes + threads * self.scratch_stride + self.workspace_bytes

    def run(self, *arrays: np.ndarray, sizes: Sequence[int] = ()) -> None:
        """Run on dense ndarrays in native byte order. Their sizes and types are not checked here."""
        count = len(arrays)
        if count > MAX_SLOTS:
            raise UnsupportedError(f"a program takes at most {MAX_SLOTS} arrays, got {count}")
        threads = pool.team() if self.is_shared else 1
        nbytes, linked = self.frame_bytes + threads * self.scratch_stride + self.workspace_bytes, self._linked
        block = memory.borrow(nbytes + 8 * linked.call_words)
        if linked.call_words:
            linked.fill(block.address + nbytes, sizes)
        if self.raises:
            failure = block.array.data[8 * FAILURE : 8 * FAILURE + 8].cast("q")
            failure[0] = 0
        for number, launch in enumerate(self.launches):
            stop_if_asked()
            address = block.address + nbytes + 8 * launch if type(launch) is PerCall else launch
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


def _pieces(step: Step) -> list[tuple[Any, int, int, int, float]]:
    """Its share of each launch: the code, the first item, their count, the most threads, and the seconds."""
    threads, items = get_num_threads(), most(step.items, 0)
    count = min(math.ceil(step.seconds / threads / _SECONDS_PER_LAUNCH), _MAX_LAUNCHES_PER_STEP)
    count = max(count, ceil_div(upper(items), scheduler.MAX_ITEMS - threads))
    size = items if count == 1 else threads * ceil_div(items, count * threads)
    pieces = []
    for piece in range(count):
        length = most(least(size, items - piece * size), 0) if count > 1 else items
        if not upper(length):
            break
        seconds = step.seconds / threads * example(length) / max(example(items), 1)
        pieces.append((step.task.code, piece * size, length, _max_threads(step), seconds))
    return pieces


def _max_threads(step: Step) -> int:
    return int(min(upper(step.items), step.seconds / _SECONDS_PER_THREAD))
