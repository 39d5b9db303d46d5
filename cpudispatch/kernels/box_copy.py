"""Steps that copy a box of up to six axes, with any strides on either side."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base.dtypes import storage_type
from ..base.symbols import example
from ..codegen import moves
from ..machine.costs import ZEN
from ..machine.isa import Isa
from ..runtime.native import Record, address_of, call, ceil_div, fields, pointer, task
from ..runtime.program import Step, resolve
from .conv.geometry import dense_strides
from .family import Ref

_ITEM_BYTES = 64 << 10
_SIX = np.dtype((np.int64, 6))


@task(fields("kernel source target rows_per_item", extents=_SIX, of=_SIX, to=_SIX))
def _copy_box(args: Record, frame: int, item: int, scratch: int) -> None:
    """`of` and `to` are the strides of source and target. Items count three axes, and parts of the rows."""
    extents, of, to = (
        pointer(address_of(args, "extents"), np.int64),
        pointer(address_of(args, "of"), np.int64),
        pointer(address_of(args, "to"), np.int64),
    )
    item, part = divmod(item, ceil_div(extents[4], args.rows_per_item))
    top = part * args.rows_per_item
    source, target = resolve(frame, args.source) + top * of[4], resolve(frame, args.target) + top * to[4]
    for axis in range(2, -1, -1):
        item, position = divmod(item, extents[axis])
        source += position * of[axis]
        target += position * to[axis]
    box = extents[3], min(args.rows_per_item, extents[4] - top), extents[5]
    call(args.kernel, source, target, *box, of[3], of[4], of[5], to[3], to[4], to[5])


class Place(NamedTuple):
    """One side of a copy. The strides are in bytes."""

    ref: Ref
    strides: Sequence[int]


def copy_step(isa: Isa, itemsize: int, extents: Sequence[int], source: Place, target: Place) -> Step:
    """An item copies some of the last two axes, or of three if there are six."""

    def six(values: Sequence[int], unit: int) -> list[int]:
        return (
            list(values)
            if len(values) == 6
            else [*[unit] * (5 - len(values)), *values[:-2], unit, *values[-2:]]
        )

    bits, box = storage_type(itemsize), six(extents, 1)
    rows = max(16, _ITEM_BYTES // max(1, example(box[3] * box[5]) * itemsize))
    args = {
        "kernel": moves.copier(isa, bits, bits),
        "source": source.ref,
        "target": target.ref,
        "rows_per_item": rows,
        "extents": box,
        "of": six(source.strides, 0),
        "to": six(target.strides, 0),
    }
    items = math.prod(box[:3]) * ceil_div(box[4], rows)
    return Step(_copy_box, args, items, ZEN.seconds(example(math.prod(box)) / 2))


def reorder_step(
    isa: Isa, shape: Sequence[int], dtype: np.dtype, first: Ref, last: Ref, *, to_last: bool
) -> Step:
    """Copy between an array with channels first, which has this shape, and one with channels last."""
    images, channels, *size = shape
    image, channel, *spatial = dense_strides(shape, dtype.itemsize)
    by_image, *by_pixel, by_channel = dense_strides((images, *size, channels), dtype.itemsize)
    # The lines of the caller's array are the inner loop.
    extents = (images, *size[:-1], channels, size[-1])
    planar = Place(first, (image, *spatial[:-1], channel, spatial[-1]))
    interleaved = Place(last, (by_image, *by_pixel[:-1], by_channel, by_pixel[-1]))
    source, target = (planar, interleaved) if to_last else (interleaved, planar)
    return copy_step(isa, dtype.itemsize, extents, source, target)
