"""Writes new tokens into a key-value cache of `(batch, heads, tokens, size)`, at each batch's own place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...base.dtypes import storage_type
from ...base.symbols import example
from ...compile.drivers import Record, address_of, call, fields, helper, pointer, task
from ...machine.isa import Isa
from ...runtime.program import resolve
from ..copying import moves
from ..copying.driver import SECONDS_PER_ELEMENT

_STRIDES = fields("batch head token element")
APPENDING = fields(
    "x rows y starts flag heads count size held room copy zero",
    x_strides=_STRIDES,
    rows_strides=_STRIDES,
    y_strides=_STRIDES,
)


def append_rows_arguments(
    isa: Isa,
    dtype: np.dtype,
    shape: Sequence[int],
    held: int,
    room: int,
    strides: Mapping[str, Sequence[int]],
) -> tuple[dict[str, Any], int, float]:
    """All but the refs, and the step's items and seconds. `shape` is the rows', and `x` has `held` tokens."""
    batch, heads, count, size = shape
    kind = storage_type(dtype.itemsize)
    args: dict[str, Any] = {"heads": heads, "count": count, "size": size, "held": held, "room": room}
    args |= {
        f"{name}_strides": dict(zip(_STRIDES.names or (), own, strict=True)) for name, own in strides.items()
    }
    tokens = count if strides["x"] is strides["y"] else room
    seconds = example(batch * heads * tokens * size) * SECONDS_PER_ELEMENT
    return args | {"copy": moves.copier(isa, kind, kind)}, batch * heads, seconds


@helper
def _head(args: Record, start: int, strides: Record, item: int) -> int:
    return start + item // args.heads * strides.batch + item % args.heads * strides.head


@helper
def _copy(args: Record, source: int, token: int, element: int, target: int, count: int) -> None:
    to = args.y_strides
    if count > 0:
        call(args.copy, source, target, 1, count, args.size, 0, token, element, 0, to.token, to.element)


@task(APPENDING)
def append_rows(args: Record, frame: int, item: int, scratch: int) -> None:
    """`y` gets the tokens of `x` before the start, the rows, and zeros. If it is `x`, just the rows."""
    start = pointer(resolve(frame, args.starts), np.int64)[item // args.heads]
    end, pitch = start + args.count, args.y_strides.token
    if start < 0 or start > args.room - args.count:
        pointer(resolve(frame, args.flag), np.int64)[0] = 1
        return
    x, y = resolve(frame, args.x), resolve(frame, args.y)
    target, kept = _head(args, y, args.y_strides, item), min(start, args.held)
    if x != y or not args.held:
        source, zero = _head(args, x, args.x_strides, item), address_of(args, "zero")
        _copy(args, source, args.x_strides.token, args.x_strides.element, target, kept)
        _copy(args, zero, 0, 0, target + kept * pitch, start - kept)
        _copy(args, zero, 0, 0, target + end * pitch, args.room - end)
    rows = _head(args, resolve(frame, args.rows), args.rows_strides, item)
    _copy(args, rows, args.rows_strides.token, args.rows_strides.element, target + start * pitch, args.count)
