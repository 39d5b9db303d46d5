"""The driver of direct, 1×1, im2col and sparse convolution: a block of pixels times panels of weights.

The kernels may read a copy of the patch: 8-bit inputs split, or floats rounded to int16. A rounded pixel is
its channels and then the scale of each slice of them. A pass is then one slice of one tap, so every sum has
one scale on each side, and passes add up in float32. What would not round is done again in floats.
"""

import numpy as np

from ....compile.drivers import Record, call, ceil_div, fields, helper, pointer, record_at, task
from ....machine.isa import CACHE_LINE
from ....runtime.program import is_new, resolve
from ...tile.walks import WALK, are_few, are_finite, count_skipped
from ..blocks import (
    BLOCKS,
    Box,
    close_output,
    has_new_shape,
    locate,
    open_output,
    patch_address,
    patch_extents,
    stage,
    window,
)

# One pass over part of the reduction: its taps, where it starts in a tap and in a panel, and its words.
# Where passes are clipped, `d h w` say where in the window its one tap is. `scale_offset` is for rounding.
PASS = fields("tap_offset tap_count input_offset weight_offset depth d h w scale_offset")
_PASS_BYTES = PASS.itemsize
# `kernel` is 0 if nothing is rounded. `n d h w` are the strides of the rounded patch.
ROUNDING = fields(
    "kernel n d h w offset slice scales_offset row_scales_offset "
    "plain_weights plain_bytes redo_kernel last_redo_kernel redo_offset taps tap_count "
    "chunk_kernel finish integers_offset joined_scales_offset"
)
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # in the bits of a float32


@helper
def _list_rows(g: Record, count: Box, strides: Box, rows: int) -> None:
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
    _list_rows(g, (count[0], d[0], h[0], w[0]), (g.n.patch, g.d.patch, g.h.patch, g.w.patch), rows)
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
def _held(g: Record, axis: Record, start: int, count: int) -> tuple[int, int]:
    """The first of a patch's inputs along an axis, and how many there are. In place, it has no padding."""
    _, extent, low, high = window(axis, start, count, 0)
    return (low, high - low) if g.reads_in_place else (0, extent)


@helper
def _look(args: Record, frame: int, patch: int, start: Box, count: Box) -> bool:
    """Whether the patch suits the second walk. It is looked at, and perhaps split, a line at a time."""
    g, walk, found = args.blocks, args.walk, 0
    front, depth = _held(g, g.d, start[1], count[1])
    top, height = _held(g, g.h, start[2], count[2])
    left, width = _held(g, g.w, start[3], count[3])
    lines = count[0] * depth * height
    for line in range(lines):
        n, d, h = line // (depth * height), front + line // height % depth, top + line % height
        source = patch + n * g.n.patch + d * g.d.patch + h * g.h.patch + left * g.w.patch
        places = (source, source + args.to_split, resolve(frame, walk.zero))
        found += call(walk.look, *places, width, args.channels, g.w.patch, g.w.patch)
        if not are_few(walk, found, lines * width * args.channels):
            return False
    return True


@helper
def _round(args: Record, patch: int, count: Box, scratch: int) -> int:
    """Round the patch, a line at a time. Tells whether a pixel would not round."""
    g, to, is_bad = args.blocks, args.rounding, 0
    depth, height, width = patch_extents(g, count)
    if g.h.patch == width * g.w.patch and to.h == width * to.w:
        height, width = 1, height * width
    for line in range(count[0] * depth * height):
        n, d, h = line // (depth * height), line // height % depth, line % height
        source = patch + n * g.n.patch + d * g.d.patch + h * g.h.patch
        target = scratch + to.offset + n * to.n + d * to.d + h * to.h
        for part in range(ceil_div(args.channels, to.slice)):
            first = part * to.slice
            places = (source + 4 * first, target + 2 * first, target + to.scales_offset + 4 * part)
            channels = min(to.slice, args.channels - first)
            is_bad |= call(to.kernel, *places, width, channels, g.w.patch, to.w, to.w)
    return is_bad


@helper
def _scale_bits(args: Record, part: Record, pixel: int, scratch: int) -> int:
    """Of the rounded inputs that a pass reads for a pixel."""
    row = pointer(scratch + args.rows_offset, np.int64)[2 * pixel]
    return pointer(scratch + args.rounding.offset + row + part.scale_offset, np.int32)[0]


@helper
def _list_bad_rows(args: Record, count: Box, all_are_bad: bool, scratch: int) -> int:
    """Make the table of the float patch's windows that hold a pixel which would not round, and count them."""
    g, place, kept = args.blocks, scratch + args.rounding.redo_offset, 0
    _list_rows(g, count, (g.n.patch, g.d.patch, g.h.patch, g.w.patch), place)
    table = pointer(place, np.int64)
    for pixel in range(count[0] * count[1] * count[2] * count[3]):
        is_bad = all_are_bad
        for index in range(args.pass_count):
            part = record_at(args.passes + index * _PASS_BYTES, PASS)
            is_bad |= _scale_bits(args, part, pixel, scratch) & _MAGNITUDE > _INFINITY  # a NaN
        table[2 * kept], table[2 * kept + 1] = table[2 * pixel], table[2 * pixel + 1]
        kept += is_bad
    return kept


@helper
def _join_scales(args: Record, scales: int, place: int) -> int:
    """Put those of the panels that skip zeros together side by side."""
    pairs = args.width // 2
    for panel in range(args.walk.panels):
        for i in range(pairs):
            pointer(place, np.int64)[panel * pairs + i] = pointer(
                scales + panel * args.panel_bytes, np.int64
            )[i]
    return place


@helper
def _first_channel(args: Record, panel: int) -> int:
    return panel // args.per_group * args.outputs + panel % args.per_group * args.width


@task(
    fields(
        "weights kernel last_kernel taps passes pass_count clips rows_offset spare_offset channels "
        "group_bytes outputs width per_group panels chunk panel_bytes ahead_step next_sums "
        "sum_kernel ones sum_rows_offset row_sums_offset to_split verdict_offset",
        blocks=BLOCKS,
        walk=WALK,
        rounding=ROUNDING,
    )
)
def convolve(args: Record, frame: int, item: int, scratch: int) -> None:
    """One block of pixels times one chunk of panels."""
    g, rounding, walk = args.blocks, args.rounding, args.walk
    block, chunk = divmod(item, ceil_div(args.panels, args.chunk))
    begin, end = chunk * args.chunk, min((chunk + 1) * args.chunk, args.panels)
    start, count = locate(g, block)
    rows, pixels = scratch + args.rows_offset, count[0] * count[1] * count[2] * count[3]
    patch, weights = patch_address(g, frame, start, scratch), resolve(frame, args.weights)
    verdict = pointer(scratch + args.verdict_offset, np.int64)  # what `_round` and `_look` said of the block
    if is_new(scratch, 0, block):
        stage(g, frame, start, count, 0, args.channels, scratch)
        verdict[0] = _round(args, patch, count, scratch) if rounding.kernel else 0
        verdict[1] = 1 if walk.look and _look(args, frame, patch, start, count) else 0
    kernel, last_kernel, to_copy = args.kernel, args.last_kernel, 0
    n, d, h, w = g.n.patch, g.d.patch, g.h.patch, g.w.patch
    if rounding.kernel:
        to_copy, n, d, h, w = (
            scratch + rounding.offset - patch,
            rounding.n,
            rounding.d,
            rounding.h,
            rounding.w,
        )
    elif verdict[1] and not walk.panels:
        kernel, last_kernel, to_copy = walk.kernel, walk.tail_kernel, args.to_split
    if has_new_shape(count, scratch):
        _list_rows(g, count, (n, d, h, w), rows)

    first = _first_channel(args, begin)
    channels = _first_channel(args, end) - first
    epilogue = open_output(g, frame, start, count, first, channels, scratch)
    epilogue.row_sums, epilogue.row_scales = (
        scratch + args.row_sums_offset,
        scratch + rounding.row_scales_offset,
    )
    sums, bias, residual, constants = epilogue.target, epilogue.bias, epilogue.residual, epilogue.constants
    is_at_once = rounding.chunk_kernel != 0 and channels == args.chunk * args.width  # for a single pixel
    integers, in_patch, in_sums = scratch + rounding.integers_offset, 0, 0
    for index in range(args.pass_count):
        part, is_last = record_at(args.passes + index * _PASS_BYTES, PASS), index == args.pass_count - 1
        epilogue.constants = constants if is_last else 0
        if args.clips:
            pixels, in_patch, in_sums = _clip(g, start, count, part, rows)
        for pixel in range(pixels if rounding.kernel else 0):
            pointer(epilogue.row_scales, np.int32)[pixel] = _scale_bits(args, part, pixel, scratch)
        if is_at_once:
            words = weights + begin * args.panel_bytes + part.weight_offset
            pointers = (patch + to_copy + part.input_offset, words, integers, scratch, words)
            call(rounding.chunk_kernel, *pointers, 0, rows, args.taps, 1, part.depth, args.panel_bytes, 1)
        skips, following = verdict[1] != 0 and 0 < walk.slice <= part.depth, begin
        while pixels and following < end:
            panel, following = following, following + 1
            group, place = divmod(panel, args.per_group)
            inputs = patch + in_patch + group * args.group_bytes + part.input_offset
            words = weights + panel * args.panel_bytes + part.weight_offset
            if args.sum_kernel and (panel == begin or place == 0):
                _sum_rows(args, inputs, part, pixels, scratch)
            epilogue.column = group * args.outputs + place * args.width
            column = (epilogue.column - first) * g.c.sums
            if rounding.kernel:  # the weights' scales follow each pass's words
                epilogue.scale = words + 4 * (part.depth * args.width - epilogue.column)
            if is_at_once:
                call(rounding.finish, integers + column, sums + column, scratch, 1, args.width, 0, 0)
                continue
            tile, step = kernel if place + 1 < args.per_group else last_kernel, args.ahead_step
            if skips and panel + walk.panels <= end and (place + walk.panels) * args.width <= args.outputs:
                size = part.tap_count * part.depth * walk.row_bytes
                if are_finite(walk, frame, panel, words, args.panel_bytes, size):
                    tile, step, following = walk.kernel, args.panel_bytes, panel + walk.panels
            if rounding.kernel and tile == walk.kernel:
                scales, place = words + part.depth * walk.row_bytes, scratch + rounding.joined_scales_offset
                epilogue.scale = _join_scales(args, scales, place) - 4 * epilogue.column
            if args.next_sums:
                ahead = sums + (args.next_sums + column) * pixels
            elif following < end:
                ahead = words + (following - panel) * args.panel_bytes
            elif is_last:
                ahead = weights + end % args.panels * args.panel_bytes
            else:
                next_pass = record_at(args.passes + (index + 1) * _PASS_BYTES, PASS)
                ahead = weights + begin * args.panel_bytes + next_pass.weight_offset
            pointers = (inputs + to_copy, words, sums + in_sums + column, scratch, ahead)
            tables = (scratch + args.spare_offset, rows, args.taps + part.tap_offset)
            call(tile, *pointers, *tables, pixels, part.depth, step, part.tap_count)
            if tile == walk.kernel:
                count_skipped(walk, frame, scratch + args.spare_offset)
        epilogue.bias, epilogue.residual = 0, sums

    for panel in range(begin, end if rounding.kernel else begin):
        has_bad_column = pointer(weights + (panel + 1) * args.panel_bytes - CACHE_LINE, np.int64)[0] != 0
        if has_bad_column or verdict[0]:
            bad = _list_bad_rows(args, count, has_bad_column, scratch)
            plain = resolve(frame, rounding.plain_weights) + panel * rounding.plain_bytes
            epilogue.bias, epilogue.residual, epilogue.column = bias, residual, panel * args.width
            pointers = (patch, plain, sums + 4 * (epilogue.column - first), scratch, plain)
            tables = (0, scratch + rounding.redo_offset, rounding.taps)
            tile = rounding.redo_kernel if panel + 1 < args.panels else rounding.last_redo_kernel
            call(tile, *pointers, *tables, bad, args.channels, 0, rounding.tap_count)
    close_output(g, frame, start, count, first, channels, sums)
