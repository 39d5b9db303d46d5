"""The native loops around the kernels of a matrix product. One task serves every kernel type and data type.

An item is a rectangle of C, in one matrix or in several. For each chunk of the depth it packs its part of B
if that is to be done here, and then works down the rows a chunk at a time, packing A if that is asked for.
Where items are cut has no effect on the order in which an element's products are added.
"""

from ...runtime.native import Record, call, ceil_div, fields, helper, record_at, task
from ...runtime.program import resolve

# One batch axis, fastest first: its extent, and each operand's stride in bytes.
AXIS = fields("extent a b y column_sums")
_AXIS_BYTES = AXIS.itemsize

# How B becomes panels. `copy` is `moves.copy` or `interleave`. It takes `band` rows at a time across all
# panels, so that it reads along the source's rows.
PACKING = fields("copy zeros width group band from_row from_column to_panel to_row to_column")
# Packing all of B. The panels' rows go position by position, and the source's channel by channel.
PACK_ALL = fields("source target n channels positions columns_per_item", packing=PACKING)

# `kernel` is `gemm_passes.finish`, or 0. Operands are refs.
FINISHING = fields(
    "kernel constants residual bias scale weight_zero column_sums row_sums input_zero input_scale"
)
PRODUCT = fields(
    "kernel tail_kernel strides a b y bias addend bounds"
    " m n k matrices axes axis_count"
    " matrices_per_item rows_per_item columns_per_item row_parts column_parts"
    " row_chunk depth_chunk columns_per_call panel_width group"
    " a_row a_step b_panel b_step y_row y_size sum_size kernel_panel"
    # Places in the scratch. `copy_a` is 0 if A is not packed, and `sums_row` is 0 if sums go straight to y.
    " copy_a packed_a packed_a_row packed_a_step packed_b wide_panel sums sums_row",
    packing=PACKING,
    finishing=FINISHING,
)


@helper
def _pack_panels(how: Record, source: int, target: int, depth: int, columns: int) -> None:
    panels = columns // how.width
    rest = columns - panels * how.width
    from_panel = how.width * how.from_column
    for row in range(0, depth, how.band):
        rows = min(how.band, depth - row)
        start, end = source + row * how.from_row, target + row // how.group * how.to_row
        reading, writing = (
            (from_panel, how.from_row, how.from_column),
            (how.to_panel, how.to_row, how.to_column),
        )
        call(how.copy, start, end, panels, rows, how.width, *reading, *writing)
        if rest:
            start, end = start + panels * from_panel, end + panels * how.to_panel
            # Stray subnormals in the unused lanes would slow the kernel down.
            if how.zeros:
                call(how.copy, how.zeros, end, 1, rows, how.width, 0, 0, 0, *writing)
            call(how.copy, start, end, 1, rows, rest, *reading, *writing)


@task(PACK_ALL)
def pack_all(args: Record, frame: int, item: int, scratch: int) -> None:
    how = args.packing
    left = item * args.columns_per_item
    source = resolve(frame, args.source) + left * how.from_column
    target = resolve(frame, args.target) + left // how.width * how.to_panel
    for position in range(args.positions):
        start = source + position * (how.from_row // args.positions)
        end = target + position * args.channels // how.group * how.to_row
        _pack_panels(how, start, end, args.channels, min(args.columns_per_item, args.n - left))


@task(PRODUCT)
def multiply(args: Record, frame: int, item: int, scratch: int) -> None:
    parts = args.row_parts * args.column_parts
    first = item // parts * args.matrices_per_item
    top = item % args.row_parts * args.rows_per_item
    left = item % parts // args.row_parts * args.columns_per_item
    bottom, right = min(top + args.rows_per_item, args.m), min(left + args.columns_per_item, args.n)
    last, tables = args.finishing, (args.strides, scratch + args.wide_panel)

    for matrix in range(first, min(first + args.matrices_per_item, args.matrices)):
        a = resolve(frame, args.a)
        b = resolve(frame, args.b) + left // args.panel_width * args.b_panel
        y_start = column_sums = 0
        index = matrix
        for i in range(args.axis_count):
            axis = record_at(args.axes + i * _AXIS_BYTES, AXIS)
            index, place = divmod(index, axis.extent)
            a += place * axis.a
            b += place * axis.b
            y_start += place * axis.y
            column_sums += place * axis.column_sums

        for front in range(0, max(args.k, 1), args.depth_chunk):
            depth = min(args.depth_chunk, args.k - front)
            steps = ceil_div(depth, args.group)
            is_last = front + depth == args.k
            weights = b + front // args.group * args.b_step
            if args.packing.copy:
                _pack_panels(args.packing, weights, scratch + args.packed_b, depth, right - left)
                weights = scratch + args.packed_b

            for row in range(top, bottom, args.row_chunk):
                rows = min(args.row_chunk, bottom - row)
                inputs = a + row * args.a_row + front * args.a_step
                if args.copy_a:
                    packed = scratch + args.packed_a
                    strides = (0, args.a_row, args.a_step, 0, args.packed_a_row, args.packed_a_step)
                    call(args.copy_a, inputs, packed, 1, rows, depth, *strides)
                    inputs = packed

                panel = weights
                column = left
                while column < right:
                    columns = min(args.columns_per_call, right - column)
                    panels = columns // args.panel_width
                    kernel = args.kernel
                    if panels:
                        columns = panels * args.panel_width
                    else:
                        kernel, panels = args.tail_kernel, 1
                    place = y_start + row * args.y_row + column * args.y_size
                    y = sums = resolve(frame, args.y) + place
                    if args.sums_row:
                        # Only partial sums have to outlive their chunk of rows.
                        line = row - top if args.depth_chunk < args.k else 0
                        sums = scratch + args.sums + line * args.sums_row + (column - left) * args.sum_size
                    each = column * args.sum_size
                    bias, addend = 0, sums
                    if front == 0:
                        bias = resolve(frame, args.bias) + each if args.bias else 0
                        addend = resolve(frame, args.addend) + place if args.addend else 0
                    bounds = args.bounds if is_last else 0
                    call(kernel, inputs, panel, sums, bias, addend, bounds, *tables, rows, panels, steps)
                    if is_last and last.kernel:
                        call(
                            last.kernel,
                            sums,
                            y,
                            resolve(frame, last.residual) + place,
                            resolve(frame, last.bias) + each,
                            resolve(frame, last.scale) + each,
                            resolve(frame, last.weight_zero) + each,
                            resolve(frame, last.column_sums) + column_sums + each,
                            resolve(frame, last.row_sums) + (matrix * args.m + row) * args.sum_size,
                            resolve(frame, last.input_zero),
                            resolve(frame, last.input_scale),
                            last.constants,
                            rows,
                            columns,
                            args.sums_row or args.y_row,
                            args.y_row,
                            args.k,
                        )
                    panel += panels * args.kernel_panel
                    column += columns
