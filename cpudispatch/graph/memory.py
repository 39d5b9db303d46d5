"""Lays the buffers of a plan out in one arena, so that those never alive together share memory."""

from __future__ import annotations

from collections.abc import Sequence

from ..runtime.memory import aligned
from .views import Buffer


def assign_offsets(uses: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. `uses` lists the buffers that each launch touches.

    The largest buffers go first, each to the lowest gap that is free for its whole life. Low offsets
    are thus used again and again, which keeps them in cache.
    """
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.in_arena:
                lives[buffer] = (lives.get(buffer, (time, time))[0], time)

    taken: list[list[tuple[int, int]]] = [[] for _ in uses]
    offsets = {}
    arena_bytes = 0
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        birth, death = lives[buffer]
        during = taken[birth : death + 1]
        size = aligned(buffer.nbytes)
        offset = 0
        for start, end in sorted({extent for extents in during for extent in extents}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        for extents in during:
            extents.append((offset, offset + size))
        offsets[buffer] = offset
        arena_bytes = max(arena_bytes, offset + size)
    return offsets, arena_bytes
