"""Winograd's driver: transform a block of tiles, multiply plane by plane, and transform back, all in cache.

Height and width are transformed. Taps along the depth are part of the products' reduction. With dilation d,
d tiles are interleaved along an axis, each with its inputs and outputs d apart.

In int16 the depth comes in slices. Rounded ones have their own scales, and add up in float32. Exact ones
each have their own planes of products.

The transforms spread an outlier's rounding error, or a NaN, over its tile. So each tile of floats is
screened, and the outputs in doubt are done again by direct convolution. So are those of uneven filters.
"""

import numpy as np

from ....compile.drivers import Record, call, ceil_div, fields, helper, pointer, record_at, task
from ....runtime.program import is_new, resolve
from ...tile.finishing import EPILOGUE, open_epilogue
from ..blocks import BLOCKS, Box, close_output, locate, open_output, stage
from .outliers import MASK_ROW

_TILING = fields("outputs dilation")
# An item's own values, in scratch: its group, its panels from `begin` to `end`, and its addresses.
WORK = fields("group begin end channels frame weights sums is_uneven")
# What the screen found in one group of one tile. The bits are outputs.
MASKS = fields("doubtful occupied")
_MASKS_BYTES = MASKS.itemsize


@helper
def _tiles(tiling: Record, outputs: int) -> int:
    return ceil_div(outputs, tiling.outputs * tiling.dilation) * tiling.dilation


@helper
def _origin(tiling: Record, tile: int) -> int:
    if tiling.dilation == 1:  # spares two divisions
        return tile * tiling.outputs
    return tile // tiling.dilation * tiling.outputs * tiling.dilation + tile % tiling.dilation


@helper
def _valid(tiling: Record, remaining: int) -> int:
    """How many of a tile's outputs lie within the `remaining` ones from its origin on."""
    if remaining >= tiling.outputs * tiling.dilation:
        return tiling.outputs
    return max(0, ceil_div(remaining, tiling.dilation))


@helper
def _transform_input(args: Record, source: int, tile: int, scratch: int) -> None:
    g, target = args.blocks, scratch + args.data_offset + tile * args.data_pitch
    strides = g.h.patch * args.h.dilation, g.w.patch * args.w.dilation
    squares = scratch + args.squares_offset
    if not args.round:
        call(args.to_planes, source, target, squares, args.data_bytes, *strides, args.data_plane)
        return
    floats, scales = scratch + args.floats_offset, scratch + args.scales_offset + 4 * tile
    for part in range(args.slices):
        first = 2 * part * args.slice_words
        depth = min(2 * args.slice_words, args.inputs - first)
        call(
            args.to_planes,
            source + 4 * first,
            floats,
            squares + 4 * first,
            4 * ceil_div(depth, args.lanes) * args.lanes,
            *strides,
            args.floats_plane,
        )
        places = (floats, target + 2 * first, scales + part * args.scales_bytes)
        call(
            args.round,
            *places,
            args.planes,
            depth,
            args.floats_plane,
            args.data_plane,
            args.slices * args.scales_bytes,
        )


@helper
def _screen(args: Record, weights: int, source: int, tile: int, valid: tuple[int, int], scratch: int) -> None:
    g = args.blocks
    strides = g.h.patch * args.h.dilation, g.w.patch * args.w.dilation
    for group in range(args.groups):
        gains = weights + args.gains_offset + group * args.gains_bytes
        masks = scratch + args.masks_offset + (tile * args.groups + group) * _MASKS_BYTES
        first = group * args.inputs * args.itemsize
        call(
            args.screen,
            source + first,
            scratch + args.squares_offset + first,
            gains,
            masks,
            args.inputs,
            *strides,
            *valid,
        )


@helper
def _transform_inputs(args: Record, weights: int, count: Box, scratch: int) -> None:
    g, tile = args.blocks, 0
    for d in range(count[1] - 1 + g.d.span):
        for n in range(count[0]):
            for i in range(_tiles(args.h, count[2])):
                h = _origin(args.h, i)
                line = scratch + g.patch_offset + n * g.n.patch + d * g.d.patch + h * g.h.patch
                for j in range(_tiles(args.w, count[3])):
                    w = _origin(args.w, j)
                    valid = _valid(args.h, count[2] - h), _valid(args.w, count[3] - w)
                    _transform_input(args, line + w * g.w.patch, tile, scratch)
                    if args.screen and valid[0] and valid[1]:
                        _screen(args, weights, line + w * g.w.patch, tile, valid, scratch)
                    tile += 1


@helper
def _multiply(args: Record, work: Record, count: Box, scratch: int) -> None:
    """For each plane, all tiles times the item's panels."""
    weights, group, begin, end = work.weights, work.group, work.begin, work.end
    per_layer, taps = (
        count[0] * _tiles(args.h, count[2]) * _tiles(args.w, count[3]),
        scratch + args.taps_offset,
    )
    for tap in range(args.depth_taps):
        pointer(taps, np.int64)[tap] = tap * args.depth_dilation * per_layer * args.data_pitch
    tiles, plane_bytes = count[1] * per_layer, args.per_group * args.panel_bytes
    planes = weights + args.planes_offset + group * args.planes * plane_bytes
    epilogue = open_epilogue(args.no_operands, work.frame, scratch + args.record_offset)
    for plane in range(args.planes):
        data = scratch + args.data_offset + plane * args.data_plane + group * args.words * args.itemsize
        for panel in range(begin, end):
            words = planes + plane * plane_bytes + panel * args.panel_bytes
            if panel + 1 < end:
                ahead = words + args.panel_bytes
            elif plane + 1 < args.planes:
                ahead = planes + (plane + 1) * plane_bytes + begin * args.panel_bytes
            else:
                ahead = planes + end % args.per_group * args.panel_bytes
            kernel = args.kernel if panel + 1 < args.per_group else args.last_kernel
            target = (
                scratch
                + args.products_offset
                + plane * args.products_plane
                + (panel - begin) * args.row_bytes
            )
            for part in range(args.slices):
                first, at = part * args.slice_words, part * args.slice_bytes
                depth = min(args.slice_words, args.words - first)
                if args.round:
                    epilogue.scale = words + at + depth * args.row_bytes
                    epilogue.row_scales = (
                        scratch + args.scales_offset + (plane * args.slices + part) * args.scales_bytes
                    )
                    epilogue.target, epilogue.residual = target, target if part else 0
                sums, record = target + part * args.products_slice, scratch + args.record_offset
                pointers = (
                    data + first * args.itemsize,
                    words + at,
                    sums,
                    record,
                    ahead + at,
                    0,
                    args.rows,
                    taps,
                )
                call(kernel, *pointers, tiles, depth, args.ahead_step, args.depth_taps)


@helper
def _is_uneven(args: Record, work: Record) -> int:
    flags, first, found = pointer(work.weights + args.uneven_offset, np.int64), work.group * args.per_group, 0
    for part in range((first + work.begin) * args.depth_taps, (first + work.end) * args.depth_taps):
        found |= flags[part]
    return found


@helper
def _masks(args: Record, work: Record, tile: int, per_layer: int, scratch: int) -> tuple[int, int]:
    """`MASKS` of a tile of outputs, which reads a tile of input for each tap along the depth."""
    doubtful, occupied = 0, 0
    for tap in range(args.depth_taps if args.screen else 0):
        index = (tile + tap * args.depth_dilation * per_layer) * args.groups + work.group
        masks = record_at(scratch + args.masks_offset + index * _MASKS_BYTES, MASKS)
        doubtful, occupied = doubtful | masks.doubtful, occupied | masks.occupied
    return doubtful, occupied


@helper
def _list_outputs(
    args: Record, mask: int, patch: int, place: int, valid: tuple[int, int], scratch: int
) -> int:
    """Put the windows and the places of a tile's outputs in `mask` in the table, and count them."""
    g, offsets, pixels = args.blocks, pointer(scratch + args.redo_offset, np.int64), 0
    for row in range(valid[0]):
        for column in range(valid[1]):
            if mask & 1 << ((row * MASK_ROW + column) & 63):
                h, w = row * args.h.dilation, column * args.w.dilation
                offsets[2 * pixels] = patch + h * g.h.patch + w * g.w.patch
                offsets[2 * pixels + 1] = place + h * g.h.sums + w * g.w.sums
                pixels += 1
    return pixels


@helper
def _redo(args: Record, work: Record, pixels: int, taps: int, scratch: int) -> None:
    """The listed outputs by direct convolution. With no taps, that is the epilogue alone."""
    g, table = args.blocks, scratch + args.redo_offset
    epilogue, inputs = (
        record_at(scratch, EPILOGUE),
        scratch + g.patch_offset + work.group * args.inputs * args.itemsize,
    )
    first = epilogue.column
    for panel in range(work.begin, work.end):
        skipped = (panel - work.begin) * args.width
        epilogue.column = first + skipped
        plain = work.weights + (work.group * args.per_group + panel) * args.direct_panel_bytes
        pointers = (
            inputs,
            plain,
            work.sums + skipped * args.itemsize,
            scratch,
            plain,
            0,
            table,
            args.direct_taps,
        )
        kernel = args.redo_kernel if panel + 1 < args.per_group else args.last_redo_kernel
        call(kernel, *pointers, pixels, args.inputs, 0, taps)
    epilogue.column = first


@helper
def _mend(
    args: Record,
    work: Record,
    masks: tuple[int, int],
    at: tuple[int, int],
    valid: tuple[int, int],
    scratch: int,
) -> None:
    """Redo a tile's outputs. Beside an outlier that is all of them: it may meet a small weight in any."""
    doubtful, occupied = masks
    if _list_outputs(args, doubtful & occupied, *at, valid, scratch):
        doubtful = -1
    for has_terms in range(2):
        pixels = _list_outputs(args, doubtful & (occupied if has_terms else ~occupied), *at, valid, scratch)
        if pixels:
            _redo(args, work, pixels, has_terms * args.direct_tap_count, scratch)


@helper
def _transform_tile(
    args: Record, work: Record, products: int, place: int, rows: int, columns: int, scratch: int
) -> bool:
    """From the planes to the sums: whole vectors, then the rest. Tells if a sum was not finite."""
    g, whole = args.blocks, work.channels & -args.lanes
    shape = (args.products_plane, rows, columns, g.h.sums * args.h.dilation, g.w.sums * args.w.dilation)
    is_poisoned, slices = 0, (args.slices, args.products_slice)
    for kernel, skipped, count in ((args.from_planes, 0, whole), (args.from_planes_tail, whole, args.lanes)):
        if count and skipped < work.channels:
            pointers = (products + skipped * args.itemsize, work.sums + place + skipped * g.c.sums, scratch)
            is_poisoned |= call(kernel, *pointers, skipped, count * args.itemsize, *shape, *slices)
    return is_poisoned != 0


@helper
def _transform_outputs(args: Record, work: Record, count: Box, scratch: int) -> None:
    g, down, across = args.blocks, _tiles(args.h, count[2]), _tiles(args.w, count[3])
    for line in range(count[1] * count[0] * down):
        d, n, h = line // (count[0] * down), line // down % count[0], _origin(args.h, line % down)
        for j in range(across):
            w = _origin(args.w, j)
            rows, columns = _valid(args.h, count[2] - h), _valid(args.w, count[3] - w)
            products = scratch + args.products_offset + (line * across + j) * args.products_pitch
            place = n * g.n.sums + d * g.d.sums + h * g.h.sums + w * g.w.sums
            if rows and columns:
                doubtful, occupied = _masks(args, work, line * across + j, count[0] * down * across, scratch)
                if work.is_uneven or _transform_tile(args, work, products, place, rows, columns, scratch):
                    doubtful, occupied = -1, -1
                patch = n * g.n.patch + d * g.d.patch + h * g.h.patch + w * g.w.patch
                if doubtful:
                    _mend(args, work, (doubtful, occupied), (patch, place), (rows, columns), scratch)


@task(
    fields(
        "weights kernel last_kernel to_planes from_planes from_planes_tail rows no_operands record_offset "
        "redo_kernel last_redo_kernel direct_taps direct_tap_count direct_panel_bytes redo_offset "
        "planes planes_offset panel_bytes row_bytes ahead_step groups inputs outputs width lanes "
        "per_group chunk itemsize depth_taps depth_dilation taps_offset work_offset "
        "words slices slice_words slice_bytes round floats_offset floats_plane scales_offset scales_bytes "
        "screen squares_offset masks_offset gains_offset gains_bytes uneven_offset "
        "data_offset data_bytes data_pitch data_plane "
        "products_offset products_pitch products_plane products_slice",
        h=_TILING,
        w=_TILING,
        blocks=BLOCKS,
    )
)
def convolve(args: Record, frame: int, item: int, scratch: int) -> None:
    """One block of tiles times one chunk of one group's panels."""
    g, chunks = args.blocks, ceil_div(args.per_group, args.chunk)
    block = item // (chunks * args.groups)
    start, count = locate(g, block)
    if is_new(scratch, 0, block):
        stage(g, frame, start, count, 0, args.groups * args.inputs, scratch)
        _transform_inputs(args, resolve(frame, args.weights), count, scratch)

    work = record_at(scratch + args.work_offset, WORK)
    work.frame, work.weights = frame, resolve(frame, args.weights)
    work.group, work.begin = item // chunks % args.groups, item % chunks * args.chunk
    work.end = min(work.begin + args.chunk, args.per_group)
    work.is_uneven = _is_uneven(args, work) if args.screen else 0
    if not work.is_uneven:
        _multiply(args, work, count, scratch)

    first = work.group * args.outputs + work.begin * args.width
    work.channels = min(work.end * args.width, args.outputs) - work.begin * args.width
    work.sums = open_output(g, frame, start, count, first, work.channels, scratch).target
    _transform_outputs(args, work, count, scratch)
    close_output(g, frame, start, count, first, work.channels, work.sums)
