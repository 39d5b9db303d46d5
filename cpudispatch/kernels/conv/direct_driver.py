"""The driver of direct, 1×1, im2col and sparse convolution: a block of pixels times panels of weights."""

import numpy as np

from ...runtime.native import Record, call, ceil_div, fields, helper, pointer, record_at, task
from ...runtime.program import is_new, resolve
from ..sifting import SIFTING, are_few
from .blocks import (
    BLOCKS,
    Box,
    close_output,
    has_new_shape,
    locate,
    open_output,
    patch_address,
    patch_extents,
    stage,
)

# One pass over part of the reduction: its taps, where it starts in a tap and in a panel, and its words.
# Where passes are clipped, the last three say where in the window its one tap is.
PASS = fields("tap_offset tap_count input_offset weight_offset depth d h w")
_PASS_BYTES = PASS.itemsize


@helper
def list_rows(g: Record, count: Box, strides: Box, rows: int) -> None:
    """Write each pixel's offset in a patch with these strides, and in the sums."""
    table = pointer(rows, np.int64)
    at = 0
    for line in range(count[0] * count[1] * count[2]):
        n, d, h = line // (count[1] * count[2]), line // count[2] % count[1], line % count[2]
        patch = n * strides[0] + d * g.d.jump * strides[1] + h * g.h.jump * strides[2]
        sums = n * g.n.sums + d * g.d.sums + h * g.h.sums
        for w in range(count[3]):
            table[at] = patch + w * g.w.jump * strides[3]
            table[at + 1] = sums + w * g.w.sums
            at += 2


@helper
def _reached(axis: Record, start: int, count: int, shift: int) -> tuple[int, int, int]:
    """Of these outputs, those for which a tap meets the image: how many, and where in patch and sums."""
    origin = start * axis.stride - axis.before + shift
    low = ceil_div(max(0, -origin), axis.stride)
    high = min(ceil_div(max(0, axis.size - origin), axis.stride), count)
    return max(0, high - low), low * axis.jump * axis.patch, low * axis.sums


@helper
def _clip(g: Record, start: Box, count: Box, part: Record, rows: int) -> tuple[int, int, int]:
    """List the pixels for which a pass's tap meets the image. Gives what `_reached` does, for all axes."""
    d, h = _reached(g.d, start[1], count[1], part.d), _reached(g.h, start[2], count[2], part.h)
    w = _reached(g.w, start[3], count[3], part.w)
    if not part.depth:  # it begins or ends all sums
        d, h, w = (count[1], 0, 0), (count[2], 0, 0), (count[3], 0, 0)
    list_rows(g, (count[0], d[0], h[0], w[0]), (g.n.patch, g.d.patch, g.h.patch, g.w.patch), rows)
    return count[0] * d[0] * h[0] * w[0], d[1] + h[1] + w[1], d[2] + h[2] + w[2]


@helper
def _sum_rows(args: Record, patch: int, part: Record, pixels: int, scratch: int) -> None:
    """Add up the window of each pixel, which is to multiply it by a column of ones."""
    rows, table = pointer(scratch + args.rows_offset, np.int64), scratch + args.sum_rows_offset
    for pixel in range(pixels):
        pointer(table, np.int64)[2 * pixel] = rows[2 * pixel]
        pointer(table, np.int64)[2 * pixel + 1] = 4 * pixel
    pointers = (patch, args.ones, scratch + args.row_sums_offset, scratch, args.ones, 0, table, args.taps)
    call(args.sum_kernel, *pointers, pixels, part.depth, 0, part.tap_count)


@helper
def _sift(args: Record, frame: int, count: Box, scratch: int) -> bool:
    """Sift the patch, a line at a time. Tells whether that has left few pairs aside."""
    g, how, aside = args.blocks, args.sifting, 0
    depth, height, width = patch_extents(g, count)
    lines = count[0] * depth * height
    for line in range(lines):
        n, d, h = line // (depth * height), line // height % depth, line % height
        source = scratch + g.patch_offset + n * g.n.patch + d * g.d.patch + h * g.h.patch
        places = (source, source + args.to_sifted, resolve(frame, how.zero))
        aside += call(how.kernel, *places, width, args.channels, g.w.patch, g.w.patch)
        if not are_few(aside, lines * width * args.channels):
            return False
    return True


@helper
def _first_channel(args: Record, panel: int) -> int:
    return panel // args.per_group * args.outputs + panel % args.per_group * args.width


@task(
    fields(
        "weights kernel last_kernel taps passes pass_count clips rows_offset spare_offset channels "
        "group_bytes outputs width per_group panels chunk panel_bytes ahead_step next_sums "
        "sum_kernel ones sum_rows_offset row_sums_offset sifted_kernel last_sifted_kernel to_sifted "
        "verdict_offset",
        blocks=BLOCKS,
        sifting=SIFTING,
    )
)
def convolve(args: Record, frame: int, item: int, scratch: int) -> None:
    """One block of pixels times one chunk of panels."""
    g = args.blocks
    block, chunk = divmod(item, ceil_div(args.panels, args.chunk))
    begin, end = chunk * args.chunk, min((chunk + 1) * args.chunk, args.panels)
    start, count = locate(g, block)
    rows, pixels = scratch + args.rows_offset, count[0] * count[1] * count[2] * count[3]
    kernel, last_kernel, to_sifted = args.kernel, args.last_kernel, 0
    is_sifted = pointer(scratch + args.verdict_offset, np.int64)
    if is_new(scratch, 0, block):
        stage(g, frame, start, count, 0, args.channels, scratch)
        is_sifted[0] = 1 if args.sifting.kernel and _sift(args, frame, count, scratch) else 0
    if is_sifted[0]:
        kernel, last_kernel, to_sifted = args.sifted_kernel, args.last_sifted_kernel, args.to_sifted
    if has_new_shape(count, scratch):
        list_rows(g, count, (g.n.patch, g.d.patch, g.h.patch, g.w.patch), rows)

    patch, weights = patch_address(g, frame, start, scratch), resolve(frame, args.weights)
    first = _first_channel(args, begin)
    channels = _first_channel(args, end) - first
    epilogue = open_output(g, frame, start, count, first, channels, scratch)
    epilogue.row_sums = scratch + args.row_sums_offset
    sums, constants, in_patch, in_sums = epilogue.target, epilogue.constants, 0, 0
    for index in range(args.pass_count):
        part = record_at(args.passes + index * _PASS_BYTES, PASS)
        is_last = index == args.pass_count - 1
        epilogue.constants = constants if is_last else 0
        if args.clips:
            pixels, in_patch, in_sums = _clip(g, start, count, part, rows)
        for panel in range(begin, end if pixels else begin):
            if panel + 1 < end:
                ahead = (panel + 1) * args.panel_bytes + part.weight_offset
            elif is_last:
                ahead = end % args.panels * args.panel_bytes
            else:
                following = record_at(args.passes + (index + 1) * _PASS_BYTES, PASS)
                ahead = begin * args.panel_bytes + following.weight_offset
            group, place = divmod(panel, args.per_group)
            inputs = patch + in_patch + group * args.group_bytes + part.input_offset
            if args.sum_kernel and (panel == begin or place == 0):
                _sum_rows(args, inputs, part, pixels, scratch)
            epilogue.column = group * args.outputs + place * args.width
            column = (epilogue.column - first) * g.c.sums
            call(
                kernel if place + 1 < args.per_group else last_kernel,
                inputs + to_sifted,
                weights + panel * args.panel_bytes + part.weight_offset,
                sums + in_sums + column,
                scratch,
                sums + args.next_sums * pixels + column * pixels if args.next_sums else weights + ahead,
                scratch + args.spare_offset,
                rows,
                args.taps + part.tap_offset,
                pixels,
                part.depth,
                args.ahead_step,
                part.tap_count,
            )
        epilogue.bias, epilogue.residual = 0, sums
    close_output(g, frame, start, count, first, channels, sums)
