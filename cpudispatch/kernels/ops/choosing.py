"""Drivers that choose elements. They compare int64 keys, and keep their candidates' positions in heaps."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...compile.drivers import Record, address_of, call, fields, helper, pointer, record_at, task
from ...runtime.program import is_resumed, resolve, suspend
from .boxes import BOX_NUMBERS

# `grid` is the two float64 of `lay_cells`.
_PROGRESS = fields("waiting count cells grid grid_scale")

_BOX_BYTES = 4 * BOX_NUMBERS

PROGRESS_BYTES = _PROGRESS.itemsize
BOXES_FOR_CELLS = 512  # with fewer to keep, holding a box against all of them costs about as much as a sink


@task(fields("x y length"))
def list_positions(args: Record, frame: int, item: int, scratch: int) -> None:
    x, y, count = pointer(resolve(frame, args.x), np.uint8), pointer(resolve(frame, args.y), np.int64), 0
    for i in range(args.length):
        y[count + 1] = i  # always, since a branch could not be foreseen
        count += x[i] != 0
    y[0] = count


@helper
def _belongs_above(keys: Any, a: int, b: int, best_on_top: int) -> bool:
    """Without a branch, which could not be foreseen."""
    return ((keys[a] > keys[b]) | ((keys[a] == keys[b]) & (a < b))) == best_on_top


@helper
def _sink(keys: Any, heap: Any, at: int, count: int, best_on_top: int) -> None:
    moving = heap[at]
    while 2 * at + 1 < count:
        child = 2 * at + 1
        if child + 1 < count:
            child += _belongs_above(keys, heap[child + 1], heap[child], best_on_top)
        if _belongs_above(keys, moving, heap[child], best_on_top):
            break
        heap[at], at = heap[child], child
    heap[at] = moving


@task(fields("x y length count progress budget"))
def find_best(args: Record, frame: int, item: int, scratch: int) -> None:
    """An item is a row. The result is itself the heap, with the worst so far on top.

    Its moves build the heap, try the other elements, and sort. With a `budget` it suspends after that many.
    """
    count, length = args.count, args.length
    keys = pointer(resolve(frame, args.x) + 8 * item * length, np.int64)
    heap = pointer(resolve(frame, args.y) + 8 * item * count, np.int64)
    if count == 0:
        return
    start, end = 0, length + count - 1
    if args.budget:
        progress = pointer(resolve(frame, args.progress), np.int64)
        start = progress[item] if is_resumed(frame) else 0
        if start + args.budget < end:
            end = start + args.budget
            suspend(frame)
        progress[item] = end
    for move in range(start, min(end, count)):
        at = count - 1 - move
        heap[at] = at
        _sink(keys, heap, at, count, 0)
    for i in range(max(start, count), min(end, length)):
        if keys[i] > keys[heap[0]]:
            heap[0] = i
            _sink(keys, heap, 0, count, 0)
    for move in range(max(start, length), end):
        last = length + count - 1 - move
        heap[0], heap[last] = heap[last], heap[0]
        _sink(keys, heap, 0, last, 0)


@helper
def _cell(args: Record, progress: Record, box: int) -> int:
    return call(args.cell_of, box, address_of(progress, "grid")) if progress.cells > 1 else 0


@helper
def _make_cells(args: Record, progress: Record, boxes: int, heap: Any, spans: Any) -> None:
    """Give each cell room for all that wait in it. Its span is where its kept boxes begin and end."""
    progress.cells = 1
    if args.lay_cells and min(progress.waiting, args.most) >= BOXES_FOR_CELLS:
        progress.cells = call(args.lay_cells, boxes, address_of(progress, "grid"), args.length)
    for cell in range(progress.cells):
        spans[2 * cell] = 0
    for i in range(progress.waiting if progress.cells > 1 else 0):
        spans[2 * _cell(args, progress, boxes + heap[i] * _BOX_BYTES)] += 1
    start = 0
    for cell in range(progress.cells):
        room = spans[2 * cell]
        spans[2 * cell], spans[2 * cell + 1], start = start, start, start + room


@task(
    fields(
        "kernel lay_cells cell_of boxes keys floor limit y classes length most room "
        "spans_offset kept_offset state state_bytes budget pairs_per_sink"
    )
)
def suppress(args: Record, frame: int, item: int, scratch: int) -> None:
    """An item is one class of one image. Its state is `_PROGRESS`, the heap, the cells' spans, and `room` for
    the boxes that are kept.

    With a `budget` it suspends after comparing that many pairs of boxes. Without, its state is the scratch.
    """
    keys = pointer(resolve(frame, args.keys) + 8 * item * args.length, np.int64)
    y = pointer(resolve(frame, args.y) + 8 * item * args.most, np.int64)
    boxes = resolve(frame, args.boxes) + item // args.classes * args.length * _BOX_BYTES
    state = resolve(frame, args.state) + item * args.state_bytes if args.budget else scratch
    progress, heap = record_at(state, _PROGRESS), pointer(state + PROGRESS_BYTES, np.int64)
    spans, kept = pointer(state + args.spans_offset, np.int64), state + args.kept_offset
    if not (args.budget and is_resumed(frame)):
        floor, found = pointer(resolve(frame, args.floor), np.int64)[0], 0
        for i in range(args.length):
            heap[found] = i
            found += keys[i] > floor
        progress.waiting = found
        progress.count = 0
        _make_cells(args, progress, boxes, heap, spans)
        for i in range(found // 2 - 1, -1, -1):
            _sink(keys, heap, i, found, 1)
        for i in range(args.most):
            y[i] = -1

    waiting, count, pairs, limit = progress.waiting, progress.count, 0, resolve(frame, args.limit)
    while waiting and count < args.most:
        if args.budget and pairs >= args.budget:
            suspend(frame)
            break
        best, waiting, pairs = heap[0], waiting - 1, pairs + args.pairs_per_sink
        heap[0] = heap[waiting]
        _sink(keys, heap, 0, waiting, 1)
        box, is_hit = boxes + best * _BOX_BYTES, 0
        own = _cell(args, progress, box)
        for cell in (own, own - 1, own + 1):
            if not is_hit and 0 <= cell < progress.cells:
                start, others = spans[2 * cell], spans[2 * cell + 1] - spans[2 * cell]
                is_hit, pairs = (
                    call(args.kernel, box, kept + 4 * start, limit, others, 4 * args.room),
                    pairs + others,
                )
        if not is_hit:
            place = spans[2 * own + 1]
            for number in range(BOX_NUMBERS):
                pointer(kept, np.int32)[number * args.room + place] = pointer(box, np.int32)[number]
            y[count], count, spans[2 * own + 1] = best, count + 1, place + 1
    progress.waiting = waiting
    progress.count = count
