"""Lays the buffers of a plan out in one arena, so that those never alive together share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..base.symbols import upper
from ..runtime.memory import aligned
from .views import Buffer

# Fitting a buffer costs time for each one that it meets. Those born into a larger crowd get a simpler rule.
MAX_CROWD = 48


def assign_offsets(uses: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. `uses` lists the buffers that each launch touches.

    A buffer has room for the upper end of its size. The largest go first, each to the lowest gap that is
    free for its whole life. Low offsets are thus used again and again, which keeps them in cache.
    """
    deaths = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
    sizes = {buffer: aligned(max(upper(buffer.nbytes), 0)) for buffer in deaths if buffer.in_arena}
    deaths = {buffer: deaths[buffer] for buffer, size in sizes.items() if size}
    meets: dict[Buffer, list[Buffer]] = {}
    alive: dict[Buffer, None] = {}
    crowd = _Shelves()
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in deaths or buffer in meets or buffer in crowd.offsets:
                continue
            if len(alive) >= MAX_CROWD:
                crowd.take(buffer, sizes[buffer])
                continue
            meets[buffer] = list(alive)
            for other in alive:
                meets[other].append(buffer)
            alive[buffer] = None
        for buffer in dict.fromkeys(buffers):
            if deaths.get(buffer) == time:
                if buffer in alive:
                    del alive[buffer]
                else:
                    crowd.release(buffer, sizes[buffer])

    extents: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(meets, key=sizes.__getitem__, reverse=True):
        offset, size = 0, sizes[buffer]
        for start, end in sorted([extents[other] for other in meets[buffer] if other in extents]):
            if offset + size <= start:
                break
            if end > offset:
                offset = end
        extents[buffer] = offset, offset + size
    top = max((end for _, end in extents.values()), default=0)
    offsets = dict.fromkeys(sizes, 0) | {buffer: start for buffer, (start, _) in extents.items()}
    return offsets | {buffer: top + offset for buffer, offset in crowd.offsets.items()}, top + crowd.nbytes


class _Shelves:
    """Memory in which a buffer takes the place of a dead one of just its size, or else new room."""

    def __init__(self) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.nbytes = 0
        self._free: dict[int, list[int]] = defaultdict(list)

    def take(self, buffer: Buffer, size: int) -> None:
        if not self._free[size]:
            self._free[size].append(self.nbytes)
            self.nbytes += size
        self.offsets[buffer] = self._free[size].pop()

    def release(self, buffer: Buffer, size: int) -> None:
        self._free[size].append(self.offsets[buffer])
