"""Steps that copy a box of up to six axes, with any strides on either side."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base.dtypes import storage_type
from ..codegen import moves
from ..machine.isa import Isa
from ..runtime.native import Record, call, fields, pointer, task
from ..runtime.program import Step, resolve
from . import cost
from .conv.geometry import dense_strides
from .family import Ref


@task(fields("kernel source target source_offset target_offset table"))
def _copy_box(args: Record, frame: int, item: int, scratch: int) -> None:
    """`table` has six extents, then the source's and the target's strides. Items count three of the axes."""
    table = pointer(args.table, np.int64)
    extents, of, to = 0, 6, 12
    source = resolve(frame, args.source) + args.source_offset
    target = resolve(frame, args.target) + args.target_offset
    for axis in range(2, -1, -1):
        item, position = item // table[extents + axis], item % table[extents + axis]
        source += position * table[of + axis]
        target += position * table[to + axis]
    planes, rows, columns = table[extents + 3], table[extents + 4], table[extents + 5]
    call(
        args.kernel, source, target, planes, rows, columns,
        table[of + 3], table[of + 4], table[of + 5], table[to + 3], table[to + 4], table[to + 5],
    )  # fmt: skip


class Place(NamedTuple):
    """One side of a copy. The offset and the strides are in bytes."""

    ref: Ref
    offset: int
    strides: Sequence[int]


def copy_step(isa: Isa, itemsize: int, extents: Sequence[int], source: Place, target: Place) -> Step:
    """An item copies the last two axes, or three if there are six."""
    table = np.array([extents, source.strides, target.strides], np.int64)
    unit_axis = np.array([[1], [0], [0]])
    if len(extents) < 6:
        table = np.hstack([*[unit_axis] * (5 - len(extents)), table[:, :-2], unit_axis, table[:, -2:]])
    bits = storage_type(itemsize)
    args = {
        "kernel": moves.copy(isa, bits, bits, bits),
        "source": source.ref,
        "target": target.ref,
        "source_offset": source.offset,
        "target_offset": target.offset,
        "table": np.ascontiguousarray(table),
    }
    return Step(_copy_box, args, int(table[0, :3].prod()), cost.seconds(math.prod(extents) / 2))


def reorder_step(
    isa: Isa, shape: Sequence[int], dtype: np.dtype, first: Ref, last: Ref, *, to_last: bool
) -> Step:
    """Copy between an array with channels first, which has this shape, and one with channels last."""
    images, channels, *size = shape
    image, channel, *spatial = dense_strides(shape, dtype.itemsize)
    by_image, *by_pixel, by_channel = dense_strides((images, *size, channels), dtype.itemsize)
    # The lines of the caller's array are the inner loop.
    extents = (images, *size[:-1], channels, size[-1])
    planar = Place(first, 0, (image, *spatial[:-1], channel, spatial[-1]))
    interleaved = Place(last, 0, (by_image, *by_pixel[:-1], by_channel, by_pixel[-1]))
    source, target = (planar, interleaved) if to_last else (interleaved, planar)
    return copy_step(isa, dtype.itemsize, extents, source, target)
