"""The driver of filters. An array is planes of lines of pixels, and an item is a band of a strip.

Each input line is converted once, with its borders, into a *ring* that holds the lines of one window. A dense
filter sums all its taps from there. Otherwise the vertical pass makes one line, which the horizontal pass
reads while it is in L1.
"""

from typing import Any

import numpy as np

from ...compile.drivers import Record, call, ceil_div, fields, helper, pointer, record_at, task
from ...problem.borders import CONSTANT
from ...runtime.program import resolve
from ..borders import source_of

AXIS = fields("size taps before mode stride")
_AXIS_BYTES = AXIS.itemsize
IS_DENSE, IS_SEPARABLE, IS_BOX = range(3)
FEW_TERMS = 8  # of a box, which are added one by one

FILTER = fields(
    "x taps scales fills y one form skips channels size y_size work_size tile band strip "
    "outer outer_count depth "  # the slower axes, and the taps along all of them
    "load copy store add first last "  # three copiers; and sums that are plain, rounded, and stored as y is
    "pitch ring line spare planes table",  # places in the scratch
    h=AXIS,
    w=AXIS,
)


@helper
def _stage(args: Record, source: int, fill: int, left: int, count: int, target: int) -> None:
    """`count` pixels from `left` on. A source of 0 is all fill, and one of 1 writes only the fill."""
    channels, size, work, done = args.channels, args.size, args.work_size, 0
    while done < count:
        at, step, run = source_of(args.w, left + done)
        run, place = min(run, count - done), target + done * channels * work
        if at < 0 or source == 0:
            call(args.copy, fill, place, 1, 1, run * channels, 0, 0, 0, 0, 0, work)
        elif source != 1:
            rows, columns = (1, run * channels) if step == 1 else (run, channels)
            of, to = (0, step * channels * size, size), (0, channels * work, work)
            call(args.load, source + at * channels * size, place, 1, rows, columns, *of, *to)
        done += run


@helper
def _find_planes(args: Record, x: int, plane: int, planes: Any) -> None:
    """The address of each plane in this one's window, or 0 for the fill."""
    for tap in range(args.depth):
        address, place, rest = x, plane, tap
        for i in range(args.outer_count - 1, -1, -1):
            axis = record_at(args.outer + i * _AXIS_BYTES, AXIS)
            at = source_of(axis, place % axis.size + rest % axis.taps - axis.before)[0]
            address = address + at * axis.stride if address and at >= 0 else 0
            place, rest = place // axis.size, rest // axis.taps
        planes[tap] = address


@helper
def _enter(args: Record, table: int, count: int, line: int, weight: int) -> int:
    """Add a term to the table, unless it is a zero to skip. Returns their new count."""
    if args.skips:
        halves = pointer(weight, np.int32)
        if halves[args.work_size // 8] & 0x7FFFFFFF == 0 and (args.work_size == 4 or halves[0] == 0):
            return count
    words = pointer(table, np.int64)
    words[2 * count], words[2 * count + 1] = line, weight
    return count + 1


@helper
def _whole(args: Record, length: int) -> int:
    """Lines in the scratch have room for whole tiles."""
    return ceil_div(length, args.tile) * args.tile


@helper
def _add(args: Record, table: int, a: int, b: int, target: int, length: int) -> None:
    """target = a + b, or a copy of a if b is 0."""
    count = _enter(args, table, 0, a, args.one)
    count = _enter(args, table, count, b, args.one) if b else count
    call(args.add, table, target, args.one, count, length)


@helper
def _run_down(args: Record, scratch: int, i: int, length: int) -> int:
    """List the terms of a tall box's column sums, once line `i` is in the ring. Returns their count.

    The ring is filled and then turned into sums to its end. A window is one of those, and the lines that have
    come since. Nothing is subtracted, so no input leaves a trace outside its windows.
    """
    table, ring, since, j = scratch + args.table, scratch + args.ring, scratch + args.spare, i % args.h.taps
    _add(args, table, ring + j * args.pitch, since if j else 0, since, length)
    if j == args.h.taps - 1:
        for slot in range(j - 1, 0, -1):
            line = ring + slot * args.pitch
            _add(args, table, line, line + args.pitch, line, length)
        return _enter(args, table, 0, since, args.one)
    return _enter(args, table, _enter(args, table, 0, since, args.one), ring + (j + 1) * args.pitch, args.one)


@helper
def _run_across(args: Record, scratch: int, pixels: int) -> int:
    """List the terms of a wide box: sums of 1, 4, 16... pixels, as many as the digits of its width say."""
    table, line, pixel = scratch + args.table, scratch + args.line, args.channels * args.work_size
    count, span, rest, at = 0, 1, args.w.taps, 0
    while rest > FEW_TERMS:
        for _ in range(rest % 4):
            count, at = _enter(args, table, count, line + at * pixel, args.one), at + span
        for term in range(4):
            _enter(args, table, count + term, line + term * span * pixel, args.one)
        span, rest, line = 4 * span, rest // 4, line + args.pitch
        call(
            args.add, table + 16 * count, line, args.one, 4, _whole(args, (pixels - span + 1) * args.channels)
        )
    for _ in range(rest):
        count, at = _enter(args, table, count, line + at * pixel, args.one), at + span
    return count


@helper
def _list_window(args: Record, scratch: int, i: int, taps: int, width: int) -> int:
    """List the ring's lines, oldest first, each at `width` pixels. Returns the count of terms."""
    count, height, step = 0, args.h.taps, 0 if args.form == IS_BOX else args.work_size
    for plane in range(args.depth):
        slot = (i + 1) % height
        for _ in range(height):
            line = scratch + args.ring + (plane * height + slot) * args.pitch
            for column in range(width):
                count = _enter(
                    args, scratch + args.table, count, line + column * args.channels * args.work_size, taps
                )
                taps += step
            slot = 0 if slot + 1 == height else slot + 1
    return count


@task(FILTER)
def filter_band(args: Record, frame: int, item: int, scratch: int) -> None:
    h, w, work, table = args.h, args.w, args.work_size, scratch + args.table
    rest, strip = divmod(item, ceil_div(w.size, args.strip))
    plane, band = divmod(rest, ceil_div(h.size, args.band))
    top, left = band * args.band, strip * args.strip
    width, planes = min(args.strip, w.size - left), pointer(scratch + args.planes, np.int64)
    pixels, length = width + w.taps - 1, width * args.channels
    taps = args.one if args.form == IS_BOX else resolve(frame, args.taps)
    scale, fill = resolve(frame, args.scales), resolve(frame, args.fills)
    has_two_passes = args.form != IS_DENSE and h.taps > 1 and w.taps > 1
    y = resolve(frame, args.y) + ((plane * h.size + top) * w.size + left) * args.channels * args.y_size
    _find_planes(args, resolve(frame, args.x), plane, planes)

    for i in range(min(args.band, h.size - top) + h.taps - 1):
        row = source_of(h, top + i - h.before)[0]
        for tap in range(args.depth):
            source = planes[tap] + row * h.stride if planes[tap] and row >= 0 else 0
            slot = scratch + args.ring + (tap * h.taps + i % h.taps) * args.pitch
            _stage(args, source, fill, left - w.before, pixels, slot)
        is_tall, count = args.form == IS_BOX and h.taps > FEW_TERMS, 0
        if is_tall:
            count = _run_down(args, scratch, i, _whole(args, pixels * args.channels))
        if i < h.taps - 1:
            continue
        if not is_tall:
            count = _list_window(args, scratch, i, taps, w.taps if args.form == IS_DENSE else 1)

        last_scale, line = scale + work if has_two_passes else scale, scratch + args.line
        if has_two_passes:
            call(args.first, table, line, scale, count, _whole(args, pixels * args.channels))
            if w.mode == CONSTANT:
                _stage(args, 1, fill + work, left - w.before, pixels, line)
        if args.form == IS_BOX and w.taps > 1:
            count = _run_across(args, scratch, pixels)
        elif args.form == IS_SEPARABLE and w.taps > 1:
            count, across = 0, taps + h.taps * work if has_two_passes else taps
            for column in range(w.taps):
                count = _enter(
                    args, table, count, line + column * args.channels * work, across + column * work
                )

        if length >= args.tile:
            call(args.last, table, y, last_scale, count, length)
        else:
            short = scratch + args.spare + args.pitch
            call(args.last, table, short, last_scale, count, args.tile)
            call(args.store, short, y, 1, 1, length, 0, 0, args.y_size, 0, 0, args.y_size)
        y += w.size * args.channels * args.y_size
