"""The driver that takes a chain through an image a line at a time. Each layer is another family's step.

A layer computes a line when the next layer needs it, and puts it into a *ring* that holds just one window of
that layer. A line in the padding is zeros there.
"""

import numpy as np

from ....compile.drivers import Record, address_of, call, fields, helper, pointer, record_at, task
from ....problem.chain import MAX_LINKS
from ....program.steps import SLOT_SHIFT, slot
from ....runtime.program import is_new, resolve
from ....runtime.scheduler import forget

# The steps have a frame of their own, with the lines and the operands of the layer at hand. `RING_START`
# stands for no address, but for the place of the window's first line in the ring.
X, Y, RESIDUAL, WEIGHTS, BIAS, RING_START = map(slot, range(6))
FRAME_BYTES = 8 * ((RING_START >> SLOT_SHIFT) + 1)

# Line i of a layer reads `span` lines from `i * stride - before` on. `ring_offset` is that of its input.
LAYER = fields("task args items scratch_offset stride before span lines line_bytes ring_offset")
_LAYER_BYTES = LAYER.itemsize


@helper
def _layer(args: Record, number: int) -> Record:
    return record_at(address_of(args, "layers") + number * _LAYER_BYTES, LAYER)


@helper
def _first_read(layer: Record, line: int) -> int:
    return max(line, 0) * layer.stride - layer.before


@helper
def _copy(args: Record, source: int, target: int, nbytes: int) -> None:
    """A source of 0 stands for zeros."""
    source, step = (source, args.itemsize) if source else (args.zero, 0)
    call(args.copy, source, target, 1, 1, nbytes // args.itemsize, 0, 0, step, 0, 0, args.itemsize)


@helper
def _first_window(args: Record, image: int, first: int, scratch: int) -> int:
    """The first layer reads the image itself, or where it meets the padding, a copy."""
    layer, size = _layer(args, 0), args.input_line_bytes
    if first >= 0 and first + layer.span <= args.input_lines:
        return image + first * size
    for line in range(first, first + layer.span):
        source = image + line * size if 0 <= line < args.input_lines else 0
        _copy(args, source, scratch + layer.ring_offset + (line - first) * size, size)
    return scratch + layer.ring_offset


@task(
    fields(
        "x y residual weights bias copy zero itemsize input_lines input_line_bytes last frame_offset "
        "progress_offset",
        layers=(LAYER, MAX_LINKS),
    )
)
def by_lines(args: Record, frame: int, item: int, scratch: int) -> None:
    """An item is a line of the result. A thread that did the line before goes on with what its rings hold."""
    end, coming = _layer(args, args.last), pointer(scratch + args.progress_offset, np.int64)
    image, wanted = divmod(item, end.lines)
    if is_new(scratch, 0, item) or wanted == 0:
        coming[args.last] = wanted
        for number in range(args.last, 0, -1):
            coming[number - 1] = _first_read(_layer(args, number), coming[number])
    is_new(scratch, 0, item + 1)

    x = resolve(frame, args.x) + image * args.input_lines * args.input_line_bytes
    slots = pointer(scratch + args.frame_offset, np.int64)
    slots[0], slots[RESIDUAL >> SLOT_SHIFT] = 0, resolve(frame, args.residual) + item * end.line_bytes
    slots[WEIGHTS >> SLOT_SHIFT] = resolve(frame, args.weights)
    slots[BIAS >> SLOT_SHIFT] = resolve(frame, args.bias)
    number = args.last
    while number <= args.last:
        layer, line = _layer(args, number), coming[number]
        first, is_inside = _first_read(layer, line), 0 <= line < layer.lines
        if is_inside and number and coming[number - 1] < first + layer.span:
            number -= 1
            continue
        target = resolve(frame, args.y) + item * end.line_bytes
        if number < args.last:
            reader = _layer(args, number + 1)
            target = scratch + reader.ring_offset + line % reader.span * layer.line_bytes
        if is_inside:
            slots[X >> SLOT_SHIFT] = (
                scratch + layer.ring_offset if number else _first_window(args, x, first, scratch)
            )
            slots[Y >> SLOT_SHIFT], slots[RING_START >> SLOT_SHIFT] = target, first % layer.span
            forget(scratch + layer.scratch_offset)
            for part in range(layer.items):
                call(
                    layer.task, layer.args, scratch + args.frame_offset, part, scratch + layer.scratch_offset
                )
        else:
            _copy(args, 0, target, layer.line_bytes)
        coming[number], number = line + 1, number + 1
