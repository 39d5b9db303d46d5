"""Drivers that choose elements. They compare int64 keys, and keep their candidates' positions in heaps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...base.symbols import example, upper
from ...codegen.ops.boxes import BOX_NUMBERS, overlaps_any
from ...runtime.native import Record, call, fields, helper, pointer, task
from ...runtime.program import resolve
from ..choosing import Best, Positions, Suppress
from ..launches import Task
from ..views import View
from .context import Lowering, lowers

_SECONDS_PER_ELEMENT = 2e-9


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


@task(fields("x y length count"))
def find_best(args: Record, frame: int, item: int, scratch: int) -> None:
    """An item is a row. The result is itself the heap, with the worst so far on top."""
    count = args.count
    keys = pointer(resolve(frame, args.x) + 8 * item * args.length, np.int64)
    heap = pointer(resolve(frame, args.y) + 8 * item * count, np.int64)
    if count == 0:
        return
    for i in range(count):
        heap[i] = i
    for i in range(count // 2 - 1, -1, -1):
        _sink(keys, heap, i, count, 0)
    for i in range(count, args.length):
        if keys[i] > keys[heap[0]]:
            heap[0] = i
            _sink(keys, heap, 0, count, 0)
    for end in range(count - 1, 0, -1):
        heap[0], heap[end] = heap[end], heap[0]
        _sink(keys, heap, 0, end, 0)


@lowers(Best)
def _best(lowering: Lowering, op: Best) -> View:
    y, (*rows, length) = View.allocate(op.y.shape, op.y.dtype), op.x.shape
    args = {"x": lowering.dense(lowering.view(op.x)), "y": y, "length": length, "count": op.y.shape[-1]}
    seconds = example(op.x.size + 30 * op.y.size) * _SECONDS_PER_ELEMENT
    lowering.launch(Task(find_best, args, math.prod(rows), seconds))
    return y


@task(fields("kernel boxes keys floor limit y classes length most"))
def suppress(args: Record, frame: int, item: int, scratch: int) -> None:
    """An item is one class of one image. The scratch has the heap, and then the boxes that were kept."""
    keys = pointer(resolve(frame, args.keys) + 8 * item * args.length, np.int64)
    y = pointer(resolve(frame, args.y) + 8 * item * args.most, np.int64)
    boxes = resolve(frame, args.boxes) + item // args.classes * args.length * 4 * BOX_NUMBERS
    floor, heap, waiting = pointer(resolve(frame, args.floor), np.int64)[0], pointer(scratch, np.int64), 0
    for i in range(args.length):
        heap[waiting] = i
        waiting += keys[i] > floor
    for i in range(waiting // 2 - 1, -1, -1):
        _sink(keys, heap, i, waiting, 1)

    kept, count = scratch + 8 * args.length, 0
    while waiting and count < args.most:
        best, waiting = heap[0], waiting - 1
        heap[0] = heap[waiting]
        _sink(keys, heap, 0, waiting, 1)
        box = boxes + best * 4 * BOX_NUMBERS
        if not call(args.kernel, box, kept, resolve(frame, args.limit), count, 4 * args.most):
            for number in range(BOX_NUMBERS):
                pointer(kept, np.int32)[number * args.most + count] = pointer(box, np.int32)[number]
            y[count], count = best, count + 1
    for i in range(count, args.most):
        y[i] = -1


@lowers(Suppress)
def _suppress(lowering: Lowering, op: Suppress) -> View:
    y, (images, classes, length), most = View.allocate(op.y.shape, op.y.dtype), op.keys.shape, op.y.shape[-1]
    views = {
        name: lowering.dense(lowering.view(getattr(op, name))) for name in ("boxes", "keys", "floor", "limit")
    }
    kernel = overlaps_any(lowering.isa, op.boxes.dtype)
    args = {"kernel": kernel, "y": y, "classes": classes, "length": length, "most": most, **views}
    seconds, scratch = (
        10 * example(op.keys.size) * _SECONDS_PER_ELEMENT,
        upper(8 * length + 4 * BOX_NUMBERS * most),
    )
    lowering.launch(Task(suppress, args, images * classes, seconds, scratch))
    return y
