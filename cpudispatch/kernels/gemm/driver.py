"""The native loops around the kernels of a matrix product. One task serves every kernel type and data type.

An item is a rectangle of C, in one matrix or in several. For each chunk of the depth it packs its part of B
if that is to be done here, and then works down the rows a chunk at a time, packing A if that is asked for.
Where items are cut has no effect on the order in which an element's products are added.
"""

from ...compile.drivers import Record, address_of, call, ceil_div, fields, helper, record_at, task
from ...runtime.program import resolve
from ..tile.addressing import STRIDES
from ..tile.finishing import EPILOGUE, open_epilogue
from ..tile.panels import PACKING, pack_panels
from ..tile.walks import WALK, are_few, are_finite, count_skipped

# One batch axis, fastest first: its extent, and each operand's stride in bytes.
AXIS = fields("extent a b y column_sums")
_AXIS_BYTES = AXIS.itemsize

PRODUCT = fields(
    "kernel tail_kernel a b y m n k is_lower matrices axes axis_count"
    " matrices_per_item rows_per_item columns_per_item row_parts column_parts"
    " row_chunk depth_chunk columns_per_call tile_rows panel_width group"
    " a_row a_step b_panel b_step y_row y_size sum_size ahead ahead_step panel_bytes"
    # Places in the scratch. `copy_a` is 0 if A is not packed, and `sums_row` is 0 if sums go straight to y.
    " copy_a packed_a packed_a_step packed_b spare sums sums_row"
    " finish late_place",  # the kernel of the `late` part of the epilogue, or 0, and room for its record
    strides=fields(STRIDES),  # as the kernel sees the operands
    packing=PACKING,
    walk=WALK,
    early=EPILOGUE,
    late=EPILOGUE,
)


@helper
def _end(args: Record, bottom: int) -> int:
    """Of the columns that the rows above `bottom` need."""
    return ceil_div(bottom, args.panel_width) * args.panel_width if args.is_lower else args.n


@task(PRODUCT)
def multiply(args: Record, frame: int, item: int, scratch: int) -> None:
    parts = args.row_parts * args.column_parts
    first = item // parts * args.matrices_per_item
    top = item % args.row_parts * args.rows_per_item
    left = item % parts // args.row_parts * args.columns_per_item
    bottom, right = min(top + args.rows_per_item, args.m), min(left + args.columns_per_item, args.n)
    right = min(right, _end(args, bottom))
    if top >= bottom or left >= right:  # parts are counted for the largest of the sizes that a plan serves
        return
    row_chunk = bottom - top
    if row_chunk > args.row_chunk:
        row_chunk = ceil_div(ceil_div(row_chunk, args.tile_rows), ceil_div(row_chunk, args.row_chunk))
        row_chunk *= args.tile_rows
    strides, spare, walk = address_of(args, "strides"), scratch + args.spare, args.walk
    early = late = open_epilogue(address_of(args, "early"), frame, scratch)
    bias, residual, constants = early.bias, early.residual, early.constants
    if args.finish:
        late = open_epilogue(address_of(args, "late"), frame, scratch + args.late_place)
        late.target = resolve(frame, args.y)
    early_sums, late_sums = early.column_sums, late.column_sums

    for matrix in range(first, min(first + args.matrices_per_item, args.matrices)):
        a = resolve(frame, args.a)
        b = resolve(frame, args.b) + left // args.panel_width * args.b_panel
        y_start = sums_start = 0
        index = matrix
        for i in range(args.axis_count):
            axis = record_at(args.axes + i * _AXIS_BYTES, AXIS)
            index, place = divmod(index, axis.extent)
            a += place * axis.a
            b += place * axis.b
            y_start += place * axis.y
            sums_start += place * axis.column_sums
        early.column_sums, late.column_sums = early_sums + sums_start, late_sums + sums_start

        for front in range(0, max(args.k, 1), args.depth_chunk):
            depth = min(args.depth_chunk, args.k - front)
            words = ceil_div(depth, args.group)
            is_last = front + depth == args.k
            early.bias, early.constants = bias if front == 0 else 0, constants if is_last else 0
            weights = b + front // args.group * args.b_step
            if args.packing.copy:
                pack_panels(args.packing, weights, scratch + args.packed_b, depth, right - left)
                weights = scratch + args.packed_b

            for row in range(top, bottom, row_chunk):
                rows = min(row_chunk, bottom - row)
                early.row = late.row = matrix * args.m + row
                inputs = a + row * args.a_row + front * args.a_step
                packed, suits = scratch + args.packed_a, False
                if walk.look and depth >= walk.slice:
                    places = (inputs, packed, resolve(frame, walk.zero))
                    found = call(walk.look, *places, rows, depth, args.a_row, args.strides.a_row)
                    suits = are_few(walk, found, rows * depth)
                is_split, skipping = suits and not walk.panels, walk.panels * walk.width if suits else 0
                if args.copy_a and not is_split:
                    of, to = (0, args.a_row, args.a_step), (0, args.strides.a_row, args.packed_a_step)
                    call(args.copy_a, inputs, packed, 1, rows, depth, *of, *to)
                inputs = packed if args.copy_a else inputs
                whole_kernel = walk.kernel if is_split else args.kernel
                tail_kernel = walk.tail_kernel if is_split else args.tail_kernel

                panel, column, end = weights, left, min(right, _end(args, row + rows))
                while column < end:
                    kernel, columns = tail_kernel, min(args.columns_per_call, end - column)
                    ahead, step = args.ahead, args.ahead_step
                    if 0 < skipping <= end - column:
                        columns, size = skipping, words * walk.row_bytes
                        if are_finite(walk, frame, column // walk.width, panel, args.panel_bytes, size):
                            kernel, ahead, step = (
                                walk.kernel,
                                walk.panels * args.panel_bytes,
                                args.panel_bytes,
                            )
                    panels, skips = columns // args.panel_width, skipping != 0 and kernel == walk.kernel
                    if panels and not skips:
                        kernel, columns = whole_kernel, panels * args.panel_width
                    place = y_start + row * args.y_row + column * args.y_size
                    y = sums = resolve(frame, args.y) + place
                    if args.sums_row:
                        # Only partial sums have to outlive their chunk of rows.
                        line = row - top if args.depth_chunk < args.k else 0
                        sums = scratch + args.sums + line * args.sums_row + (column - left) * args.sum_size
                    early.target, early.column, late.column = sums, column, column
                    early.residual = sums if front else residual + place if residual else 0
                    pointers = (inputs, panel, sums, scratch, panel + ahead, spare, strides)
                    call(kernel, *pointers, rows, words, step, columns)
                    if skips:
                        count_skipped(walk, frame, spare)
                    if is_last and args.finish:
                        record = scratch + args.late_place
                        call(args.finish, sums, y, record, rows, columns, args.strides.c_row, args.y_row)
                    panel += panels * args.strides.b_panel
                    column += columns
