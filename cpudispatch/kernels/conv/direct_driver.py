"""The driver of direct, 1×1 and im2col convolution: a block of pixels times panels of weights."""

import numpy as np

from ...runtime.native import Record, call, ceil_div, fields, helper, pointer, record_at, task
from ...runtime.program import is_new, resolve
from .blocks import (
    BLOCKS,
    ZERO,
    Box,
    close_output,
    has_new_shape,
    locate,
    moved,
    open_output,
    patch_address,
    stage,
)

# One pass over part of the reduction: its taps, where it starts in a tap and in a panel, and its depth.
# The last four are how far down and across a window its first and last taps lie.
PASS = fields("tap_offset tap_count input_offset weight_offset depth top bottom left right")
_PASS_BYTES = PASS.itemsize


@helper
def list_rows(g: Record, count: Box, rows: int) -> None:
    """Write each pixel's offset in the patch and in the sums."""
    table = pointer(rows, np.int64)
    at = 0
    for line in range(count[0] * count[1] * count[2]):
        n, d, h = line // (count[1] * count[2]), line // count[2] % count[1], line % count[2]
        patch = n * g.n.patch + d * g.d.jump * g.d.patch + h * g.h.jump * g.h.patch
        sums = n * g.n.sums + d * g.d.sums + h * g.h.sums
        for w in range(count[3]):
            table[at] = patch + w * g.w.jump * g.w.patch
            table[at + 1] = sums + w * g.w.sums
            at += 2


@helper
def _meets_image(axis: Record, start: int, count: int, nearest: int, furthest: int) -> bool:
    """Whether taps in this range of the window read anything but padding, for any of these outputs."""
    origin = start * axis.stride - axis.before
    return origin + (count - 1) * axis.stride + furthest >= 0 and origin + nearest < axis.size


@helper
def first_channel(args: Record, panel: int) -> int:
    return panel // args.per_group * args.outputs + panel % args.per_group * args.width


@task(
    fields(
        "weights kernel last_kernel taps passes pass_count rows_offset channels inputs outputs width "
        "per_group panels chunk panel_bytes ahead_step next_sums itemsize",
        blocks=BLOCKS,
    )
)
def convolve(args: Record, frame: int, item: int, scratch: int) -> None:
    """One block of pixels times one chunk of panels."""
    g = args.blocks
    chunks = ceil_div(args.panels, args.chunk)
    block, begin = item // chunks, item % chunks * args.chunk
    end = min(begin + args.chunk, args.panels)
    start, count = locate(g, block)
    rows, pixels = scratch + args.rows_offset, count[0] * count[1] * count[2] * count[3]
    if is_new(scratch, 0, block):
        stage(g, frame, start, count, ZERO, args.channels, scratch)
    if has_new_shape(g, count, scratch):
        list_rows(g, count, rows)

    patch, weights = patch_address(g, frame, start, scratch), resolve(frame, args.weights)
    first = first_channel(args, begin)
    channels = first_channel(args, end) - first
    sums, addend = open_output(g, frame, start, count, first, channels, scratch)
    bias = moved(resolve(frame, g.bias), first * args.itemsize)
    for index in range(args.pass_count):
        part = record_at(args.passes + index * _PASS_BYTES, PASS)
        is_last = index == args.pass_count - 1
        is_live = _meets_image(g.h, start[2], count[2], part.top, part.bottom)
        is_live &= _meets_image(g.w, start[3], count[3], part.left, part.right)
        if not (is_live or is_last or index == 0):  # the first brings the bias, and the last clamps
            continue
        for panel in range(begin, end):
            if panel + 1 < end:
                ahead = (panel + 1) * args.panel_bytes + part.weight_offset
            elif is_last:
                ahead = end % args.panels * args.panel_bytes
            else:
                ahead = (
                    begin * args.panel_bytes
                    + record_at(args.passes + (index + 1) * _PASS_BYTES, PASS).weight_offset
                )
            column = (first_channel(args, panel) - first) * args.itemsize
            call(
                args.kernel if (panel + 1) % args.per_group else args.last_kernel,
                patch + panel // args.per_group * args.inputs * args.itemsize + part.input_offset,
                weights + panel * args.panel_bytes + part.weight_offset,
                sums + column,
                rows,
                args.taps + part.tap_offset,
                moved(bias, column),
                moved(addend, column),
                g.bounds if is_last else 0,
                sums + args.next_sums + column * pixels if args.next_sums else weights + ahead,
                pixels,
                part.tap_count if is_live else 0,
                part.depth,
                args.ahead_step,
            )
        bias, addend = 0, sums
    close_output(g, frame, start, count, first, channels, sums)
