"""Copying a box of elements, with any strides and types."""

from dataclasses import replace

import numpy as np

from ...base.dtypes import is_half, storage_type
from ...compile.compiler import Code, Generator
from ...compile.value import Value
from ...compile.vector import Builder
from ...machine.isa import Isa


def _transpose(k: Builder, vectors: list[Value]) -> list[Value]:
    """Transpose each 16-byte part of the vectors by itself, which is what shuffles do cheaply."""
    size = len(vectors)

    def interleave(a: Value, b: Value, half: int) -> Value:
        lanes = [part + half * size // 2 + i for part in range(0, k.lanes, size) for i in range(size // 2)]
        return k.shuffle(a, b, [lane + side for lane in lanes for side in (0, k.lanes)])

    for _ in range(size.bit_length() - 1):
        pairs = zip(vectors[: size // 2], vectors[size // 2 :], strict=True)
        vectors = [interleave(a, b, half) for a, b in pairs for half in (0, 1)]
    return vectors


@Generator
def copy(k: Builder, source_type: np.dtype, target_type: np.dtype) -> None:
    """Copy a box of three axes, converting through the kernel's type. Source and target do not overlap.

    The arguments are source, target, three extents, three source strides and three target strides. It is
    vectorised when the last axis is dense on both sides (or has source stride 0, which fills), or when it
    is dense on one side and the middle axis is dense on the other. The last axis is the inner loop, so it
    should be the one that is dense in the memory furthest away.
    """
    source, target, planes, rows, columns, *strides = k.arguments(2, 9)
    from_plane, from_row, from_column, to_plane, to_row, to_column = strides
    from_size, to_size = source_type.itemsize, target_type.itemsize
    part = 16 // k.itemsize

    def transpose(origin: Value, from_stride: Value, destination: Value, to_stride: Value) -> None:
        """`lanes` short runs of the source become `part` whole vectors of the target."""
        runs = [k.load(origin + from_stride * i, part, source_type) for i in range(k.lanes)]
        for i, x in enumerate(_transpose(k, [k.join(runs[i::part], part) for i in range(part)])):
            k.store(x, destination + to_stride * i, dtype=target_type)

    def transpose_few(origin: Value, destination: Value) -> None:
        """The other way round: `part` whole vectors become `lanes` short runs."""
        vectors = _transpose(k, [k.load(origin + from_row * i, dtype=source_type) for i in range(part)])
        for lane in range(k.lanes):
            x, first = vectors[lane % part], lane - lane % part
            run = k.shuffle(x, x, [first + i % part for i in range(k.lanes)])
            k.store(run, destination + to_column * lane, part, target_type)

    def interleave_colours(origin: Value, plane_stride: Value, destination: Value, pixels: Value) -> None:
        with k.loop(pixels, step=k.lanes) as pixel:
            at = k.at_most(pixel, pixels - k.lanes)
            planes = [k.load(origin + plane_stride * i + at * from_size, dtype=source_type) for i in range(3)]
            two, third = k.join(planes[:2], k.lanes), k.join(planes[2:] * 2, k.lanes)
            mixed = k.shuffle(two, third, [i % 3 * k.lanes + i // 3 for i in range(3 * k.lanes)])
            k.widened(3).store(mixed, destination + at * (3 * to_size), dtype=target_type)

    reads_along, writes_along = from_column.equals(from_size), to_column.equals(to_size)
    is_straight = reads_along & writes_along & (columns >= k.lanes)
    is_fill = from_column.equals(0) & writes_along & (columns >= k.lanes)
    scatters = reads_along & to_row.equals(to_size) & (rows >= k.lanes) & (columns >= part) & ~is_straight
    gathers = writes_along & from_row.equals(from_size) & (rows >= part) & (columns >= k.lanes) & ~is_straight

    scatters_few = (
        reads_along
        & to_row.equals(to_size)
        & (rows >= part)
        & (columns >= k.lanes)
        & ~is_straight
        & ~scatters
    )

    # Three planes that become one run of pixels, whichever of the two axes counts the colours.
    by_row = reads_along & rows.equals(3) & to_row.equals(to_size) & to_column.equals(3 * to_size)
    by_column = writes_along & columns.equals(3) & from_row.equals(from_size) & to_row.equals(3 * to_size)
    pixels, colour_stride = k.select(by_row, columns, rows), k.select(by_row, from_row, from_column)
    is_image = (by_row | by_column) & (pixels >= k.lanes) & ~(scatters | scatters_few | gathers)
    is_vectorised = is_straight | is_fill | scatters | scatters_few | gathers | is_image

    # A last vector that would pass the end is moved back, and copies some elements a second time.
    with k.loop(planes) as plane:
        origin, destination = source + plane * from_plane, target + plane * to_plane
        with k.when(is_straight), k.loop(rows) as row:
            start, end = origin + row * from_row, destination + row * to_row
            last = columns - k.lanes
            with k.loop(last - k.lanes, step=2 * k.lanes) as column:
                for at in (column, column + k.lanes):
                    k.store(
                        k.load(start + at * from_size, dtype=source_type),
                        end + at * to_size,
                        dtype=target_type,
                    )
            for at in (k.at_least(last - k.lanes, 0), last):
                k.store(
                    k.load(start + at * from_size, dtype=source_type), end + at * to_size, dtype=target_type
                )
        with k.when(is_fill), k.loop(rows) as row:
            x = k.broadcast(origin + row * from_row, source_type)
            with k.loop(columns, step=k.lanes) as column:
                at = k.at_most(column, columns - k.lanes)
                k.store(x, destination + row * to_row + at * to_size, dtype=target_type)
        with k.when(scatters), k.loop(rows, step=k.lanes) as row:
            row = k.at_most(row, rows - k.lanes)
            start, end = origin + row * from_row, destination + row * to_size
            with k.loop(columns, step=part) as column:
                at = k.at_most(column, columns - part)
                transpose(start + at * from_size, from_row, end + at * to_column, to_column)
        with k.when(gathers), k.loop(rows, step=part) as row:
            row = k.at_most(row, rows - part)
            start, end = origin + row * from_size, destination + row * to_row
            with k.loop(columns, step=k.lanes) as column:
                at = k.at_most(column, columns - k.lanes)
                transpose(start + at * from_column, from_column, end + at * to_size, to_row)
        with k.when(scatters_few), k.loop(rows, step=part) as row:
            row = k.at_most(row, rows - part)
            start, end = origin + row * from_row, destination + row * to_size
            with k.loop(columns, step=k.lanes) as column:
                at = k.at_most(column, columns - k.lanes)
                transpose_few(start + at * from_size, end + at * to_column)
        with k.when(is_image):
            interleave_colours(origin, colour_stride, destination, pixels)
        with k.when(~is_vectorised), k.loop(rows) as row:
            start, end = origin + row * from_row, destination + row * to_row
            with k.loop(columns) as column:
                x = k.load(start + column * from_column, 1, source_type)
                k.store(x, end + column * to_column, 1, target_type)


@Generator
def _copy_complex(k: Builder, source_type: np.dtype) -> None:
    """`copy` to complex numbers whose parts have the kernel's type, an element at a time."""
    source, target, *extents = k.arguments(2, 9)
    (planes, rows, columns), of, to = extents[:3], extents[3:6], extents[6:]
    pair, part = k.with_lanes(2), np.empty(0, source_type).real.dtype
    with k.loop(planes) as plane, k.loop(rows) as row, k.loop(columns) as column:
        x = pair.load(
            source + plane * of[0] + row * of[1] + column * of[2], 1 + (source_type.kind == "c"), part
        )
        pair.store(x, target + plane * to[0] + row * to[1] + column * to[2])


def copier(isa: Isa, source_type: np.dtype, target_type: np.dtype) -> Code:
    """`copy` for two types. All types of one size share the kernel that converts nothing."""
    if source_type == target_type:
        source_type = target_type = storage_type(source_type.itemsize)
    if target_type.kind == "c":
        return _copy_complex(isa, np.empty(0, target_type).real.dtype, source_type)
    through = source_type if is_half(target_type) else target_type
    # With more than 16 lanes, the channels of many a pixel would be too few for a vector.
    isa = replace(isa, vector_bytes=min(isa.vector_bytes, 16 * through.itemsize))
    return copy(isa, through, source_type, target_type)
