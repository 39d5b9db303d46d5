"""Drivers' helpers for one block of a convolution: bringing its input in, and taking its output out.

Kernels read a *patch* and write *sums*, both in the type and layout that suit them. Where the caller's
arrays already are like that, patch and sums are those arrays. Otherwise they are in the thread's scratch, and
padding, layout and type change on the way, while the block is in cache. `staging` fills in the record.
"""

from ...compile.drivers import Record, address_of, call, ceil_div, fields, helper, record_at
from ...problem.borders import CONSTANT
from ...runtime.program import is_new, resolve
from ..borders import source_of
from ..tile.finishing import EPILOGUE, open_epilogue

Box = tuple[int, int, int, int]  # image, depth, height, width

# A patch has `(outputs - 1) * jump + span` elements, `step` inputs apart. The last four are strides.
AXIS = fields("size out blocks unit stride before mode step jump span x y patch sums")
# A copy kernel, and the order in which it takes height, width and channels.
MOVE = fields("kernel order")
# A patch is staged in pieces, each from a shifted origin.
PIECE = fields("d h w offset")
BLOCKS = fields(
    "x y is_planar reads_in_place writes_in_place pieces piece_count zero clears_whole "
    "finish patch_offset sums_offset addend_offset",
    early=EPILOGUE,  # for the kernels
    late=EPILOGUE,  # for `finish`, which applies an activation that they do not have
    n=AXIS,
    d=AXIS,
    h=AXIS,
    w=AXIS,
    c=AXIS,
    load=MOVE,
    clear=MOVE,
    load_residual=MOVE,
    store=MOVE,
)
_PIECE_BYTES = PIECE.itemsize

HWC, HCW, CHW = range(3)


@helper
def _cut(axis: Record, block: int) -> tuple[int, int, int]:
    """A block's start and extent along one axis, and what is left of its number for the slower axes."""
    if axis.blocks == 1:
        return 0, axis.out, block
    rest, index = divmod(block, axis.blocks)
    units = ceil_div(axis.out, axis.unit)
    start, end = ceil_div(index * units, axis.blocks), ceil_div((index + 1) * units, axis.blocks)
    return start * axis.unit, min(end * axis.unit, axis.out) - start * axis.unit, rest


@helper
def locate(g: Record, block: int) -> tuple[Box, Box]:
    """Where a block starts in the output, and its extents."""
    w, width, block = _cut(g.w, block)
    h, height, block = _cut(g.h, block)
    d, depth, block = _cut(g.d, block)
    n, images, block = _cut(g.n, block)
    return (n, d, h, w), (images, depth, height, width)


@helper
def has_new_shape(count: Box, scratch: int) -> bool:
    """Whether this thread's last block had other extents. Without units, they differ by one at most."""
    return is_new(scratch, 1, (count[0] & 1) + 2 * (count[1] & 1) + 4 * (count[2] & 1) + 8 * (count[3] & 1))


@helper
def window(axis: Record, start: int, count: int, shift: int) -> tuple[int, int, int, int]:
    """Along one axis: the patch's first input, its extent, and the range of it that is not padding."""
    origin = start * axis.stride - axis.before + shift
    extent = (ceil_div(count, axis.unit) * axis.unit - 1) * axis.jump + axis.span
    low = min(ceil_div(max(0, -origin), axis.step), extent)
    high = min(ceil_div(max(0, axis.size - origin), axis.step), extent)
    return origin, extent, low, max(low, high)


@helper
def patch_extents(g: Record, count: Box) -> tuple[int, int, int]:
    """The depth, height and width of a block's patch."""
    return window(g.d, 0, count[1], 0)[1], window(g.h, 0, count[2], 0)[1], window(g.w, 0, count[3], 0)[1]


@helper
def _move(
    how: Record, source: int, target: int, box: tuple[int, int, int], of: tuple[int, ...], to: tuple[int, ...]
) -> None:
    """Copy (height, width, channels) from the strides `of` to the strides `to`, in runs as long as can be."""
    h, w, c = box
    if h == 0 or w == 0:
        return
    if of[0] == w * of[1] and to[0] == w * to[1]:
        h, w = 1, h * w
    if how.order == HCW:
        call(how.kernel, source, target, h, c, w, of[0], of[2], of[1], to[0], to[2], to[1])
    elif how.order == CHW:
        call(how.kernel, source, target, c, h, w, of[2], of[0], of[1], to[2], to[0], to[1])
    elif of[1] == c * of[2] and to[1] == c * to[2]:
        call(how.kernel, source, target, 1, h, w * c, 0, of[0], of[2], 0, to[0], to[2])
    else:
        call(how.kernel, source, target, h, w, c, of[0], of[1], of[2], to[0], to[1], to[2])


@helper
def _run(axis: Record, place: int, most: int) -> tuple[int, int, int]:
    """The patch's elements from a place on whose inputs are evenly spaced: offset, stride and count."""
    at, direction, inputs = source_of(axis, place)
    return at * axis.x, direction * axis.step * axis.x, min(ceil_div(inputs, axis.step), most)


@helper
def _stage_with_borders(
    g: Record, source: int, plane: int, origin: tuple[int, int], box: tuple[int, int, int]
) -> None:
    """Fill one plane of a patch whose padding repeats the input, a rectangle at a time."""
    h = 0
    while h < box[0]:
        top, down, lines = _run(g.h, origin[0] + h * g.h.step, box[0] - h)
        w = 0
        while w < box[1]:
            left, across, pixels = _run(g.w, origin[1] + w * g.w.step, box[1] - w)
            target, to = plane + h * g.h.patch + w * g.w.patch, (g.h.patch, g.w.patch, g.c.patch)
            _move(g.load, source + top + left, target, (lines, pixels, box[2]), (down, across, g.c.x), to)
            w += pixels
        h += lines


@helper
def stage(g: Record, frame: int, start: Box, count: Box, first: int, channels: int, scratch: int) -> None:
    """Fill the patch with a block's input, from channel `first` on."""
    if g.reads_in_place:
        return
    of = (g.h.x * g.h.step, g.w.x * g.w.step, g.c.x)
    to, zero = (g.h.patch, g.w.patch, g.c.patch), resolve(frame, g.zero)
    for index in range(g.piece_count):
        piece = record_at(g.pieces + index * _PIECE_BYTES, PIECE)
        d0, depth, front, back = window(g.d, start[1], count[1], piece.d)
        h0, height, top, bottom = window(g.h, start[2], count[2], piece.h)
        w0, width, left, right = window(g.w, start[3], count[3], piece.w)
        corner = resolve(frame, g.x) + first * g.c.x + h0 * g.h.x + w0 * g.w.x + top * of[0] + left * of[1]
        lines = bottom - top
        margins = (
            (0, 0, top, width),
            (bottom, 0, height - bottom, width),
            (top, 0, lines, left),
            (top, right, lines, width - right),
        )
        for image in range(count[0] * depth):
            n, d = image // depth, image % depth
            plane = scratch + g.patch_offset + piece.offset + n * g.n.patch + d * g.d.patch
            if g.w.mode != CONSTANT:
                layer = _run(g.d, d0 + d * g.d.step, 1)[0]
                source = resolve(frame, g.x) + first * g.c.x + (start[0] + n) * g.n.x + layer
                _stage_with_borders(g, source, plane, (h0, w0), (height, width, channels))
                continue
            is_inside = front <= d < back
            if g.clears_whole or not is_inside:
                _move(g.clear, zero, plane, (height, width, channels), (0, 0, 0), to)
            else:
                for h, w, down, across in margins:
                    _move(
                        g.clear, zero, plane + h * to[0] + w * to[1], (down, across, channels), (0, 0, 0), to
                    )
            if is_inside:
                source = corner + (start[0] + n) * g.n.x + (d0 + d * g.d.step) * g.d.x
                _move(
                    g.load,
                    source,
                    plane + top * to[0] + left * to[1],
                    (lines, right - left, channels),
                    of,
                    to,
                )


@helper
def patch_address(g: Record, frame: int, start: Box, scratch: int) -> int:
    """Where the patch begins. In place, that may be in padding, which the kernel must not read."""
    if not g.reads_in_place:
        return scratch + g.patch_offset
    address = resolve(frame, g.x) + start[0] * g.n.x + (start[1] * g.d.stride - g.d.before) * g.d.x
    return (
        address + (start[2] * g.h.stride - g.h.before) * g.h.x + (start[3] * g.w.stride - g.w.before) * g.w.x
    )


@helper
def _output_offset(g: Record, start: Box, first: int) -> int:
    return start[0] * g.n.y + start[1] * g.d.y + start[2] * g.h.y + start[3] * g.w.y + first * g.c.y


@helper
def open_output(
    g: Record, frame: int, start: Box, count: Box, first: int, channels: int, scratch: int
) -> Record:
    """The kernels' epilogue, at `scratch`. Its `target` is the block's sums, from channel `first` on."""
    epilogue, offset = open_epilogue(address_of(g, "early"), frame, scratch), _output_offset(g, start, first)
    epilogue.column = first
    epilogue.target = resolve(frame, g.y) + offset if g.writes_in_place else scratch + g.sums_offset
    if epilogue.residual:
        epilogue.residual += offset
    if epilogue.residual and not g.writes_in_place:
        for n in range(count[0]):
            for d in range(count[1]):
                source = epilogue.residual + n * g.n.y + d * g.d.y
                target = scratch + g.addend_offset + n * g.n.sums + d * g.d.sums
                of, to = (g.h.y, g.w.y, g.c.y), (g.h.sums, g.w.sums, g.c.sums)
                _move(g.load_residual, source, target, (count[2], count[3], channels), of, to)
        epilogue.residual = scratch + g.addend_offset
    return epilogue


@helper
def close_output(g: Record, frame: int, start: Box, count: Box, first: int, channels: int, sums: int) -> None:
    """Finish a block's sums, and store them if they are not in place."""
    y = resolve(frame, g.y) + _output_offset(g, start, first)
    lines, length = (1, count[2] * count[3]) if g.h.sums == count[3] * g.w.sums else (count[2], count[3])
    rows, columns, pitch = (channels, length, g.c.sums) if g.is_planar else (length, channels, g.w.sums)
    for n in range(count[0]):
        for d in range(count[1]):
            plane = sums + n * g.n.sums + d * g.d.sums
            for h in range(lines if g.finish else 0):
                line = plane + h * g.h.sums
                call(g.finish, line, line, address_of(g, "late"), rows, columns, pitch, pitch)
            if not g.writes_in_place:
                of, to = (g.h.sums, g.w.sums, g.c.sums), (g.h.y, g.w.y, g.c.y)
                _move(g.store, plane, y + n * g.n.y + d * g.d.y, (count[2], count[3], channels), of, to)
