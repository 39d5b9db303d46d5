"""Winograd's driver: transform a block of tiles, multiply plane by plane, and transform back, all in cache.

Height and width are transformed. Taps along the depth are part of the products' reduction. With dilation d,
d tiles are interleaved along an axis, each with its inputs and outputs d apart.
"""

import numpy as np

from ...runtime.native import Record, call, ceil_div, fields, helper, pointer, record_at, task
from ...runtime.program import is_new, resolve
from ..finishing import EPILOGUE
from .blocks import BLOCKS, ZERO, Box, close_output, locate, open_output, stage

_TILING = fields("outputs dilation")
# An item's own values, in scratch: its group, its panels from `begin` to `end`, and its addresses.
WORK = fields("group begin end channels weights sums")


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
def _transform_inputs(args: Record, count: Box, scratch: int) -> None:
    g = args.blocks
    target = scratch + args.data_offset
    row_stride, column_stride = g.h.patch * args.h.dilation, g.w.patch * args.w.dilation
    for d in range(count[1] - 1 + g.d.span):
        for n in range(count[0]):
            for i in range(_tiles(args.h, count[2])):
                line = (
                    scratch + g.patch_offset + n * g.n.patch + d * g.d.patch + _origin(args.h, i) * g.h.patch
                )
                for j in range(_tiles(args.w, count[3])):
                    source = line + _origin(args.w, j) * g.w.patch
                    call(
                        args.to_planes,
                        source,
                        target,
                        args.data_bytes,
                        row_stride,
                        column_stride,
                        args.data_plane,
                    )
                    target += args.data_pitch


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
    tiles = count[1] * per_layer
    plane_bytes = args.per_group * args.panel_bytes
    planes = weights + args.planes_offset + group * args.planes * plane_bytes
    for plane in range(args.planes):
        data = scratch + args.data_offset + plane * args.data_plane + group * args.inputs * args.itemsize
        products = scratch + args.products_offset + plane * args.products_plane
        for panel in range(begin, end):
            panel_address = planes + plane * plane_bytes + panel * args.panel_bytes
            if panel + 1 < end:
                ahead = panel_address + args.panel_bytes
            elif plane + 1 < args.planes:
                ahead = planes + (plane + 1) * plane_bytes + begin * args.panel_bytes
            else:
                ahead = planes + end % args.per_group * args.panel_bytes
            kernel = args.kernel if panel + 1 < args.per_group else args.last_kernel
            target = products + (panel - begin) * args.width * args.itemsize
            pointers = (data, panel_address, target, args.no_operands, ahead, 0, args.rows, taps)
            call(kernel, *pointers, tiles, args.inputs, args.ahead_step, args.depth_taps)


@helper
def _redo(args: Record, work: Record, patch: int, place: int, rows: int, columns: int, scratch: int) -> None:
    """The transforms spread a NaN or an infinity over a tile, so do it again by direct convolution."""
    g, table = args.blocks, scratch + args.redo_offset
    offsets = pointer(table, np.int64)
    for pixel in range(rows * columns):
        h, w = pixel // columns * args.h.dilation, pixel % columns * args.w.dilation
        offsets[2 * pixel] = patch + h * g.h.patch + w * g.w.patch
        offsets[2 * pixel + 1] = place + h * g.h.sums + w * g.w.sums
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
        kernel = args.kernel if panel + 1 < args.per_group else args.last_kernel
        call(kernel, *pointers, rows * columns, args.inputs, 0, args.direct_tap_count)
    epilogue.column = first


@helper
def _transform_tile(
    args: Record, work: Record, products: int, place: int, rows: int, columns: int, scratch: int
) -> bool:
    """From the planes to the sums: whole vectors, then the rest. Tells if a sum was not finite."""
    g, whole = args.blocks, work.channels & -args.lanes
    shape = (args.products_plane, rows, columns, g.h.sums * args.h.dilation, g.w.sums * args.w.dilation)
    is_poisoned = 0
    for kernel, skipped, count in ((args.from_planes, 0, whole), (args.from_planes_tail, whole, args.lanes)):
        if count and skipped < work.channels:
            at = skipped * args.itemsize
            is_poisoned |= call(
                kernel, products + at, work.sums + place + at, scratch, skipped, count * args.itemsize, *shape
            )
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
            if columns and _transform_tile(args, work, products, place, rows, columns, scratch):
                patch = n * g.n.patch + d * g.d.patch + h * g.h.patch + w * g.w.patch
                _redo(args, work, patch, place, rows, columns, scratch)


@task(
    fields(
        "weights kernel last_kernel to_planes from_planes from_planes_tail rows direct_taps direct_tap_count "
        "no_operands planes planes_offset panel_bytes direct_panel_bytes ahead_step groups inputs "
        "outputs width lanes per_group chunk itemsize depth_taps depth_dilation "
        "taps_offset redo_offset work_offset "
        "data_offset data_bytes data_pitch data_plane products_offset products_pitch products_plane",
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
        stage(g, frame, start, count, ZERO, args.groups * args.inputs, scratch)
        _transform_inputs(args, count, scratch)

    work = record_at(scratch + args.work_offset, WORK)
    work.weights = resolve(frame, args.weights)
    work.group, work.begin = item // chunks % args.groups, item % chunks * args.chunk
    work.end = min(work.begin + args.chunk, args.per_group)
    _multiply(args, work, count, scratch)

    first = work.group * args.outputs + work.begin * args.width
    work.channels = min(work.end * args.width, args.outputs) - work.begin * args.width
    work.sums = open_output(g, frame, start, count, first, work.channels, scratch).target
    _transform_outputs(args, work, count, scratch)
    close_output(g, frame, start, count, first, work.channels, work.sums)
