"""The driver of direct convolution in int16: round a block's patch, multiply, and redo what would not round.

A rounded pixel is its channels and then the scale of each slice of them. A pass is one slice of one tap, so
every sum has one scale on each side, and passes add up in float32.
"""

import numpy as np

from ...machine.isa import CACHE_LINE
from ...runtime.native import Record, call, ceil_div, fields, helper, pointer, record_at, task
from ...runtime.program import is_new, resolve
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
from .direct_driver import list_rows

# Where a pass's inputs and their scale lie in a window, and its weights in a panel.
PASS = fields("input_offset scale_offset weight_offset words")
_PASS_BYTES = PASS.itemsize
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # in the bits of a float32


@helper
def _round_patch(args: Record, patch: int, count: Box, scratch: int) -> int:
    """Tells whether a pixel would not round."""
    g, to, is_bad = args.blocks, args.rounded, 0
    depth, height, width = patch_extents(g, count)
    if g.h.patch == width * g.w.patch and to.h == width * to.w:
        height, width = 1, height * width
    for line in range(count[0] * depth * height):
        n, d, h = line // (depth * height), line // height % depth, line % height
        source = patch + n * g.n.patch + d * g.d.patch + h * g.h.patch
        target = scratch + args.rounded_offset + n * to.n + d * to.d + h * to.h
        for part in range(ceil_div(args.channels, args.slice)):
            first = part * args.slice
            places = (source + 4 * first, target + 2 * first, target + args.scales_offset + 4 * part)
            is_bad |= call(
                args.round, *places, width, min(args.slice, args.channels - first), g.w.patch, to.w, to.w
            )
    return is_bad


@helper
def _list_bad_rows(args: Record, count: Box, all_are_bad: bool, scratch: int) -> int:
    """Make the table of the float patch's windows that hold a pixel which would not round, and count them."""
    g, kept = args.blocks, 0
    list_rows(g, count, (g.n.patch, g.d.patch, g.h.patch, g.w.patch), scratch + args.redo_offset)
    rows, table = pointer(scratch + args.rows_offset, np.int64), pointer(scratch + args.redo_offset, np.int64)
    for pixel in range(count[0] * count[1] * count[2] * count[3]):
        is_bad = all_are_bad
        for index in range(args.pass_count):
            scale = (
                args.rounded_offset
                + rows[2 * pixel]
                + record_at(args.passes + index * _PASS_BYTES, PASS).scale_offset
            )
            is_bad |= pointer(scratch + scale, np.int32)[0] & _MAGNITUDE > _INFINITY  # a NaN
        table[2 * kept], table[2 * kept + 1] = table[2 * pixel], table[2 * pixel + 1]
        kept += is_bad
    return kept


@task(
    fields(
        "weights rounded_weights kernel last_kernel round redo_kernel last_redo_kernel passes pass_count "
        "taps tap_count first_tap channels slice outputs width panels chunk row_bytes panel_bytes "
        "plain_bytes ahead_step rounded_offset scales_offset rows_offset row_scales_offset "
        "redo_offset flag_offset chunk_kernel finish integers_offset",
        rounded=fields("n d h w"),  # strides
        blocks=BLOCKS,
    )
)
def convolve(args: Record, frame: int, item: int, scratch: int) -> None:
    """One block of pixels times one chunk of panels."""
    g, to = args.blocks, args.rounded
    block, chunk = divmod(item, ceil_div(args.panels, args.chunk))
    begin, end = chunk * args.chunk, min((chunk + 1) * args.chunk, args.panels)
    start, count = locate(g, block)
    rows, pixels = scratch + args.rows_offset, count[0] * count[1] * count[2] * count[3]
    patch, has_bad_pixel = (
        patch_address(g, frame, start, scratch),
        pointer(scratch + args.flag_offset, np.int64),
    )
    if is_new(scratch, 0, block):
        stage(g, frame, start, count, 0, args.channels, scratch)
        has_bad_pixel[0] = _round_patch(args, patch, count, scratch)
    if has_new_shape(count, scratch):
        list_rows(g, count, (to.n, to.d, to.h, to.w), rows)

    first, rounded = begin * args.width, scratch + args.rounded_offset
    channels, weights = min(end * args.width, args.outputs) - first, resolve(frame, args.rounded_weights)
    epilogue = open_output(g, frame, start, count, first, channels, scratch)
    sums, bias, residual, constants = epilogue.target, epilogue.bias, epilogue.residual, epilogue.constants
    epilogue.row_scales = scratch + args.row_scales_offset
    integers = scratch + args.integers_offset
    is_at_once = args.chunk_kernel != 0 and channels == args.chunk * args.width
    for index in range(args.pass_count):
        part, is_last = record_at(args.passes + index * _PASS_BYTES, PASS), index == args.pass_count - 1
        epilogue.constants = constants if is_last else 0
        for pixel in range(pixels):
            scale = rounded + pointer(rows, np.int64)[2 * pixel] + part.scale_offset
            pointer(epilogue.row_scales, np.int32)[pixel] = pointer(scale, np.int32)[0]
        if is_at_once:
            words = weights + begin * args.panel_bytes + part.weight_offset
            pointers = (rounded + part.input_offset, words, integers, scratch, words, 0)
            call(args.chunk_kernel, *pointers, rows, args.first_tap, 1, part.words, args.panel_bytes, 1)
        for panel in range(begin, end):
            words = weights + panel * args.panel_bytes + part.weight_offset
            epilogue.column = panel * args.width
            epilogue.scale = words + part.words * args.row_bytes - 4 * epilogue.column
            if is_at_once:
                offset = 4 * (epilogue.column - first)
                call(args.finish, integers + offset, sums + offset, scratch, 1, args.width, 0, 0)
                continue
            ahead = words + args.panel_bytes
            if panel + 1 == end:
                following = (begin - panel) * args.panel_bytes + (part.words + 1) * args.row_bytes
                ahead = weights + end % args.panels * args.panel_bytes if is_last else words + following
            pointers = (
                rounded + part.input_offset,
                words,
                sums + 4 * (epilogue.column - first),
                scratch,
                ahead,
                0,
            )
            kernel = args.kernel if panel + 1 < args.panels else args.last_kernel
            call(kernel, *pointers, rows, args.first_tap, pixels, part.words, args.ahead_step, 1)
        epilogue.bias, epilogue.residual = 0, sums

    epilogue.bias, epilogue.residual = bias, residual
    for panel in range(begin, end):
        has_bad_column = pointer(weights + (panel + 1) * args.panel_bytes - CACHE_LINE, np.int64)[0] != 0
        if has_bad_column or has_bad_pixel[0]:
            bad, plain = (
                _list_bad_rows(args, count, has_bad_column, scratch),
                resolve(frame, args.weights) + panel * args.plain_bytes,
            )
            epilogue.column = panel * args.width
            pointers = (patch, plain, sums + 4 * (epilogue.column - first), scratch, plain, 0)
            kernel = args.redo_kernel if panel + 1 < args.panels else args.last_redo_kernel
            call(
                kernel,
                *pointers,
                scratch + args.redo_offset,
                args.taps,
                bad,
                args.channels,
                0,
                args.tap_count,
            )
    close_output(g, frame, start, count, first, channels, sums)
