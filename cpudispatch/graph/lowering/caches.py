"""Views of a bank's caches, and appending to a cache."""

from __future__ import annotations

from ...kernels.attention.appending import append_rows, append_rows_arguments
from ..caches import Append, Banked
from ..launches import DriverLaunch
from ..views import View
from .context import Lowering, lowers


@lowers(Banked)
def _banked(lowering: Lowering, op: Banked) -> View:
    bank = lowering.view(op.x)
    strides = (*bank.strides[1:-2], op.y.dtype.itemsize)
    cache = lowering.region(bank, op.number * bank.strides[0], bank.strides[0])
    return View(cache, op.y.dtype, op.y.shape, strides, op.offset)


@lowers(Append)
def _append(lowering: Lowering, op: Append) -> View:
    x, rows = lowering.view(op.x), lowering.view(op.rows)
    y, count = x if op.is_in_bank else View.allocate(op.y.shape, op.y.dtype), rows.shape[op.axis]
    if op.starts is None:
        lowering.copy(rows, y.along(op.axis, y.shape[op.axis] - count, count))
        return y
    views = {"x": x, "rows": rows, "y": y}
    room = y.shape[op.axis]
    args, items, seconds = append_rows_arguments(
        lowering.isa, y.dtype, rows.shape, x.shape[op.axis], room, {n: v.strides for n, v in views.items()}
    )
    views["starts"] = lowering.dense(lowering.view(op.starts))
    views["flag"] = lowering.flag(
        f"node {op.origins[0].name!r} got a length that does not fit a cache of", room
    )
    lowering.launch(DriverLaunch(append_rows, args | views, items, seconds))
    return y
