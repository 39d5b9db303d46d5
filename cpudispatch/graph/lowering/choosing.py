"""Drivers that choose elements. They compare int64 keys, and keep their candidates' positions in heaps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...base.symbols import example, upper
from ...codegen.ops.boxes import BOX_NUMBERS, overlaps_any
from ...runtime.native import Record, call, ceil_div, fields, helper, pointer, record_at, task
from ...runtime.program import SUSPEND_SECONDS, is_resumed, resolve, suspend
from ..choosing import Best, Positions, Suppress
from ..launches import Task
from ..views import View
from .context import Lowering, lowers

_SECONDS_PER_ELEMENT = 2e-9
# These only set how often a long step suspends, so they are on the slow side.
_SECONDS_PER_SINK = 2e-7  # in a heap that fits in the cache
_CACHED_LEVELS, _SECONDS_PER_MISSED_LEVEL = 16, 6e-7
_SECONDS_PER_PAIR = 4e-10

_INT64 = np.dtype(np.int64)
_PROGRESS = fields("waiting count")
_PROGRESS_BYTES = _PROGRESS.itemsize


@task(fields("x y length"))
def list_positions(args: Record, frame: int, item: int, scratch: int) -> None:
    x, y, count = pointer(resolve(frame, args.x), np.uint8), pointer(resolve(frame, args.y), np.int64), 0
    for i in range(args.length):
        y[count + 1] = i  # always, since a branch could not be foreseen
        count += x[i] != 0
    y[0] = count


@lowers(Positions)
def _positions(lowering: Lowering, op: Positions) -> View:
    y = View.allocate(op.y.shape, op.y.dtype)
    args = {"x": lowering.dense(lowering.view(op.x)), "y": y, "length": op.x.size}
    lowering.launch(Task(list_positions, args, 1, example(op.x.size) * _SECONDS_PER_ELEMENT))
    return y


@helper
def _belongs_above(keys: Any, a: int, b: int, best_on_top: int) -> bool:
    return (keys[a] > keys[b] or (keys[a] == keys[b] and a < b)) == best_on_top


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


def _sink_seconds(count: int) -> float:
    return _SECONDS_PER_SINK + max(upper(count).bit_length() - _CACHED_LEVELS, 0) * _SECONDS_PER_MISSED_LEVEL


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


@lowers(Best)
def _best(lowering: Lowering, op: Best) -> View:
    y, (*rows, length) = View.allocate(op.y.shape, op.y.dtype), op.x.shape
    args = {"x": lowering.dense(lowering.view(op.x)), "y": y, "length": length, "count": op.y.shape[-1]}
    seconds, items = example(op.x.size + 30 * op.y.size) * _SECONDS_PER_ELEMENT, math.prod(rows)
    budget = math.ceil(SUSPEND_SECONDS / _sink_seconds(op.y.shape[-1]))
    if resumes := upper(length) > budget:
        args |= {"progress": View.allocate((items,), _INT64), "budget": budget}
    lowering.launch(Task(find_best, args, items, seconds, resumes=resumes))
    return y


@task(fields("kernel boxes keys floor limit y classes length most state state_bytes budget pairs_per_sink"))
def suppress(args: Record, frame: int, item: int, scratch: int) -> None:
    """An item is one class of one image. Its state is `_PROGRESS`, the heap, and the boxes that were kept.

    With a `budget` it suspends after comparing that many pairs of boxes. Without, its state is the scratch.
    """
    keys = pointer(resolve(frame, args.keys) + 8 * item * args.length, np.int64)
    y = pointer(resolve(frame, args.y) + 8 * item * args.most, np.int64)
    boxes = resolve(frame, args.boxes) + item // args.classes * args.length * 4 * BOX_NUMBERS
    state = resolve(frame, args.state) + item * args.state_bytes if args.budget else scratch
    progress, heap = record_at(state, _PROGRESS), pointer(state + _PROGRESS_BYTES, np.int64)
    if not (args.budget and is_resumed(frame)):
        floor, found = pointer(resolve(frame, args.floor), np.int64)[0], 0
        for i in range(args.length):
            heap[found] = i
            found += keys[i] > floor
        for i in range(found // 2 - 1, -1, -1):
            _sink(keys, heap, i, found, 1)
        for i in range(args.most):
            y[i] = -1
        progress.waiting = found
        progress.count = 0

    kept, waiting, count, pairs = (
        state + _PROGRESS_BYTES + 8 * args.length,
        progress.waiting,
        progress.count,
        0,
    )
    while waiting and count < args.most:
        if args.budget and pairs >= args.budget:
            suspend(frame)
            break
        best, waiting, pairs = heap[0], waiting - 1, pairs + count + args.pairs_per_sink
        heap[0] = heap[waiting]
        _sink(keys, heap, 0, waiting, 1)
        box = boxes + best * 4 * BOX_NUMBERS
        if not call(args.kernel, box, kept, resolve(frame, args.limit), count, 4 * args.most):
            for number in range(BOX_NUMBERS):
                pointer(kept, np.int32)[number * args.most + count] = pointer(box, np.int32)[number]
            y[count], count = best, count + 1
    progress.waiting = waiting
    progress.count = count


@lowers(Suppress)
def _suppress(lowering: Lowering, op: Suppress) -> View:
    y, (images, classes, length), most = View.allocate(op.y.shape, op.y.dtype), op.keys.shape, op.y.shape[-1]
    views = {
        name: lowering.dense(lowering.view(getattr(op, name))) for name in ("boxes", "keys", "floor", "limit")
    }
    kernel, items = overlaps_any(lowering.isa, op.boxes.dtype), images * classes
    args = {"kernel": kernel, "y": y, "classes": classes, "length": length, "most": most, **views}
    seconds = 10 * example(op.keys.size) * _SECONDS_PER_ELEMENT
    words = _PROGRESS_BYTES // 8 + length + ceil_div(BOX_NUMBERS * most, 2)
    # How long it takes depends on the boxes, so no estimate can cut it into launches.
    pairs, per_sink = (int(time / _SECONDS_PER_PAIR) for time in (SUSPEND_SECONDS, _sink_seconds(length)))
    if resumes := upper(items) * upper(length) * (upper(most) + per_sink) > 4 * pairs:
        state = View.allocate((items, words), _INT64)
        args |= {"state": state, "state_bytes": 8 * words, "pairs_per_sink": per_sink}
        args |= {"budget": ceil_div(pairs, max(upper(items), 1))}
    lowering.launch(Task(suppress, args, items, seconds, 0 if resumes else upper(8 * words), resumes=resumes))
    return y
