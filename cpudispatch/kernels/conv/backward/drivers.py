"""The drivers of the weights' gradient, `dw[o, i, tap] = Σ dy[pixel, o] · x[pixel + tap, i]`.

An item takes a chunk of the inputs and of the outputs, and one *split* of the blocks of pixels. It keeps its
sums in scratch as `[input][tap][output]`, and transposes them at the end. The first split goes to `dw`, and a
second step adds the others in their order. So the plan alone fixes the order of every sum.

Winograd's algorithm mixes the pixels of a tile, but no channels. An input in the *core* of the image is in
the terms of all taps, and one on the *rim* is not. So an input channel is done again by the plain sum if its
rim outweighs its core, or if a result is not finite.
"""

import numpy as np

from ....compile.drivers import Record, address_of, call, ceil_div, fields, helper, pointer, record_at, task
from ....runtime.program import resolve
from ...tile.finishing import EPILOGUE
from ..blocks import BLOCKS, Box, locate, stage

_LINE = 16  # input channels whose rows come together, since they share cache lines
SUMMED_ELEMENTS = 4096  # in an item of the second step

# An item's own values, in scratch: its blocks from `begin` to `end`, its channels, and where its sums go.
WORK = fields("frame begin end first_input inputs x_channels first_output outputs target")
_STEPS = fields("a_step b_step")
_DIRECT = fields(
    "dw others dw_bytes blocks splits inputs outputs input_chunk output_chunk is_depthwise size "
    "kernel last_kernel width taps tap_offsets is_ragged x_elements dy_elements "
    "work_offset rows_offset lines_offset sums_offset sums_pitch",
    steps=_STEPS,
    x=BLOCKS,
    dy=BLOCKS,
)
# Along one axis: a tile's outputs and inputs, and the positions in the padded image that are its core.
_TILING = fields("outputs points taps low high")


@helper
def _clear(g: Record, frame: int, target: int, elements: int) -> None:
    call(g.clear.kernel, resolve(frame, g.zero), target, 1, 1, elements, 0, 0, 0, 0, 0, g.c.patch)


@helper
def _begin(args: Record, frame: int, item: int, scratch: int) -> Record:
    work = record_at(scratch + args.work_offset, WORK)
    item, inputs = divmod(item, ceil_div(args.inputs, args.input_chunk))
    item, outputs = divmod(item, ceil_div(args.outputs, args.output_chunk))
    group, split = divmod(item, args.splits)
    inputs, outputs = inputs * args.input_chunk, outputs * args.output_chunk
    work.frame = frame
    work.begin, work.end = split * args.blocks // args.splits, (split + 1) * args.blocks // args.splits
    work.inputs = min(args.input_chunk, args.inputs - inputs)
    work.outputs = min(args.output_chunk, args.outputs - outputs)
    work.first_output = group * args.outputs + outputs
    work.first_input = outputs if args.is_depthwise else group * args.inputs + inputs
    work.x_channels = work.outputs if args.is_depthwise else work.inputs
    dw = resolve(frame, args.others) + (split - 1) * args.dw_bytes if split else resolve(frame, args.dw)
    work.target = dw + (work.first_output * args.inputs + inputs) * args.taps * args.size
    if args.is_ragged:  # kernels take whole vectors, and what an earlier item left must not count
        _clear(args.x, frame, scratch + args.x.patch_offset, args.x_elements)
        _clear(args.dy, frame, scratch + args.dy.patch_offset, args.dy_elements)
    return work


@helper
def _end(args: Record, work: Record, scratch: int) -> None:
    box = (1, work.outputs, work.inputs * args.taps)
    of, to = (0, args.size, args.sums_pitch), (0, args.inputs * args.taps * args.size, args.size)
    call(args.x.load.kernel, scratch + args.sums_offset, work.target, *box, *of, *to)


@helper
def _list_rows(args: Record, work: Record, chosen: int, scratch: int) -> int:
    """Fill the tile's table for all inputs, or for those with a flag at `chosen`. Returns the rows."""
    table, taps, rows = pointer(scratch + args.rows_offset, np.int64), pointer(args.tap_offsets, np.int64), 0
    for first in range(0, work.inputs, _LINE):
        for tap in range(args.taps):
            for channel in range(first, min(first + _LINE, work.inputs)):
                if chosen == 0 or pointer(chosen, np.int64)[channel] != 0:
                    table[2 * rows] = taps[tap] + channel * args.size
                    table[2 * rows + 1] = (channel * args.taps + tap) * args.sums_pitch
                    rows += 1
    return rows


@helper
def _multiply(
    args: Record,
    work: Record,
    matrices: tuple[int, int, int],
    tables: tuple[int, int, int],
    sizes: tuple[int, int, int],
    scratch: int,
) -> None:
    """All panels. `tables` are the steps, the rows and the runs; `sizes` the rows, the depth and the runs."""
    a, b, c = matrices
    for first in range(0, work.outputs, args.width):
        kernel = args.kernel if first + args.width <= work.outputs else args.last_kernel
        at = first * args.size
        pointers = (a + at * args.is_depthwise, b + at, c + at, scratch, 0, *tables)
        call(kernel, *pointers, sizes[0], sizes[1], 0, sizes[2])


@helper
def _accumulate(is_on: bool, scratch: int) -> None:
    """Whether the tile adds to the sums that are there."""
    epilogue = record_at(scratch, EPILOGUE)
    epilogue.target, epilogue.residual = scratch, scratch if is_on else 0


@helper
def _add_directly(args: Record, work: Record, rows: int, scratch: int) -> None:
    """The listed rows of the sums, over the item's blocks."""
    x, dy, lines = args.x, args.dy, scratch + args.lines_offset
    for block in range(work.begin, work.end):
        start, count = locate(x, block)
        stage(x, work.frame, start, count, work.first_input, work.x_channels, scratch)
        runs = count[0] * count[1] * count[2]
        for line in range(runs):  # those of `dy` follow each other without a gap
            n, d, h = line // (count[1] * count[2]), line // count[2] % count[1], line % count[2]
            offset = n * x.n.patch + d * x.d.jump * x.d.patch + h * x.h.jump * x.h.patch
            pointer(lines, np.int64)[line] = offset
            at, place = (start[0] + n, start[1] + d, start[2] + h, start[3]), line * count[3] * dy.w.patch
            stage(dy, work.frame, at, (1, 1, 1, count[3]), work.first_output, work.outputs, scratch + place)
        _accumulate(block > work.begin, scratch)
        matrices = (scratch + x.patch_offset, scratch + dy.patch_offset, scratch + args.sums_offset)
        tables = (address_of(args, "steps"), scratch + args.rows_offset, lines)
        _multiply(args, work, matrices, tables, (rows, count[3], runs), scratch)


@task(_DIRECT)
def directly(args: Record, frame: int, item: int, scratch: int) -> None:
    work = _begin(args, frame, item, scratch)
    _add_directly(args, work, _list_rows(args, work, 0, scratch), scratch)
    _end(args, work, scratch)


@helper
def _weigh(args: Record, at: Box, tiles: int, size: int, scratch: int) -> None:
    """Add the energy of a line of tiles. Rows of the core that the next line has too are left to that."""
    x, columns = args.direct.x, (tiles - 1) * args.w.outputs + args.w.points
    left = min(max(args.w.low - at[3], 0), columns)
    right = min(max(args.w.high - at[3], left), columns)
    core, rim, pitch = scratch + args.core_offset, scratch + args.rim_offset, x.w.patch
    for row in range(args.h.points):
        line = scratch + x.patch_offset + row * x.h.patch
        if args.h.low <= at[2] + row < args.h.high:
            call(args.add_rim, line, rim, left, pitch, size)
            call(args.add_rim, line + right * pitch, rim, columns - right, pitch, size)
            if row < args.h.outputs:
                call(args.add_core, line + left * pitch, core, right - left, pitch, size)
        else:
            call(args.add_rim, line, rim, columns, pitch, size)


@helper
def _transform_block(args: Record, work: Record, block: int, scratch: int) -> int:
    """Both sides of a block to their planes, a line of tiles at a time. Returns the count of tiles."""
    x, dy, size = args.direct.x, args.tiled_dy, args.direct.size
    start, count = locate(x, block)
    down, across = ceil_div(count[2], args.h.outputs), ceil_div(count[3], args.w.outputs)
    x_bytes, dy_bytes = (
        (work.inputs * size + args.mask) & ~args.mask,
        (work.outputs * size + args.mask) & ~args.mask,
    )
    for line in range(count[0] * count[1] * down):
        n, d, h = line // (count[1] * down), line // down % count[1], line % down * args.h.outputs
        at, extents = (start[0] + n, start[1] + d, start[2] + h, start[3]), (1, 1, 1, count[3])
        stage(x, work.frame, at, extents, work.first_input, work.inputs, scratch)
        _weigh(args, at, across, x_bytes, scratch)
        for j in range(across):
            source = scratch + x.patch_offset + j * args.w.outputs * x.w.patch
            target = scratch + args.x_offset + (line * across + j) * args.steps.a_step
            strides = (x.h.patch, x.w.patch, args.x_plane)
            call(args.x_to_planes, source, target, scratch + args.squares_offset, x_bytes, *strides)
        stage(dy, work.frame, at, extents, work.first_output, work.outputs, scratch)
        for j in range(across):
            source = scratch + dy.patch_offset + j * args.w.outputs * dy.w.patch
            target = scratch + args.dy_offset + (line * across + j) * args.steps.b_step
            call(args.dy_to_planes, source, target, 0, dy_bytes, dy.h.patch, dy.w.patch, args.dy_plane)
    return count[0] * count[1] * down * across


@task(
    fields(
        "x_to_planes dy_to_planes from_planes add_core add_rim is_in_doubt rows one_run mask "
        "x_offset x_plane dy_offset dy_plane products_offset products_plane "
        "squares_offset core_offset rim_offset doubts_offset",
        steps=_STEPS,
        h=_TILING,
        w=_TILING,
        direct=_DIRECT,
        tiled_dy=BLOCKS,
    )
)
def by_winograd(args: Record, frame: int, item: int, scratch: int) -> None:
    direct = args.direct
    work, products = _begin(direct, frame, item, scratch), scratch + args.products_offset
    core, rim, size = scratch + args.core_offset, scratch + args.rim_offset, direct.size
    _clear(direct.x, frame, core, (args.doubts_offset - args.core_offset) // size)
    for block in range(work.begin, work.end):
        tiles = _transform_block(args, work, block, scratch)
        _accumulate(block > work.begin, scratch)
        for plane in range(args.h.points * args.w.points):
            a, b = (
                scratch + args.x_offset + plane * args.x_plane,
                scratch + args.dy_offset + plane * args.dy_plane,
            )
            matrices = (a, b, products + plane * args.products_plane)
            tables = (address_of(args, "steps"), args.rows, args.one_run)
            _multiply(direct, work, matrices, tables, (work.inputs, tiles, 1), scratch)

    pitch, doubts = direct.sums_pitch, scratch + args.doubts_offset
    shape = (args.products_plane, args.h.taps, args.w.taps, args.w.taps * pitch, pitch, 1, 0)
    for channel in range(work.inputs):
        sums = scratch + direct.sums_offset + channel * direct.taps * pitch
        whole = (work.outputs * size + args.mask) & ~args.mask
        is_poisoned = call(args.from_planes, products + channel * pitch, sums, scratch, 0, whole, *shape)
        is_in_doubt = call(args.is_in_doubt, core + channel * size, rim + channel * size)
        pointer(doubts, np.int64)[channel] = is_poisoned | is_in_doubt
    rows = _list_rows(direct, work, doubts, scratch)
    if rows:
        _add_directly(direct, work, rows, scratch)
    _end(direct, work, scratch)


@task(fields("kernel dw others count dw_bytes elements size"))
def add_up(args: Record, frame: int, item: int, scratch: int) -> None:
    first = item * SUMMED_ELEMENTS
    others, dw = resolve(frame, args.others) + first * args.size, resolve(frame, args.dw) + first * args.size
    call(args.kernel, others, dw, args.count, args.dw_bytes, min(SUMMED_ELEMENTS, args.elements - first))
