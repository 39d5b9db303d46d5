"""Arithmetic on generated row kernels: formulas, windows, reductions, Softmax and LayerNorm."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...base.dtypes import dtype_name
from ...base.symbols import example, lower, surely_equal, upper
from ...kernels.ops.formula import formula_cost, formula_rows
from ...kernels.ops.gather import look_up_rows
from ...kernels.ops.rows import (
    extremes_rows,
    layer_norm_rows,
    locate_rows,
    log_softmax_rows,
    reduce_rows,
    running_sum_rows,
    softmax_rows,
)
from ...kernels.ops.window import window_rows
from .. import ops
from ..graph import Graph
from ..strided_loop import StridedLoop, loop_nest
from ..tensors import Tensor, is_one, resized
from ..views import Order, View, channels_last
from .context import Lowering, lowers
from .movement import leading

# Below this many channels, a vector along the channels is mostly empty.
FEW_CHANNELS = 4
# Up to this many taps, one pass over all axes costs less than a pass and a buffer for each axis.
MAX_JOINT_TAPS = 9
# A longer sum is added up in float64, since float32 would lose digits to it.
LONG_SUM = 4096
# A longer row is reduced in pieces, so that all threads take part.
LONG_ROW = 16384
# A row of this length outweighs combining its lanes.
EXTREMES_ROW = 384
# A formula of this cost is one long chain of dependent steps. Vectors of several registers hide its latency.
LONG_CHAIN = 3
CHAINS = 4


@lowers(ops.Elementwise)
def _elementwise(lowering: Lowering, op: ops.Elementwise) -> View:
    shape = op.y.shape
    operands = [lowering.view(operand).broadcast(shape) for operand in op.operands]
    y = lowering.allocate(op.y, leading(operands).order)
    views = loop_nest([y, *(_along_rows(lowering, operand, y.order) for operand in operands)], y.order)
    kinds = tuple((dtype_name(view.dtype), view.is_uniform_along(-1)) for view in views[1:])
    # The kernel's type only sets the number of lanes.
    dtype = np.dtype(np.float64 if y.dtype.itemsize == 8 else np.float32)
    cost = formula_cost(op.formula)
    isa = lowering.isa
    if cost > LONG_CHAIN and lower(views[0].shape[-1]) >= 4 * CHAINS * isa.lanes(dtype):
        isa = replace(isa, vector_bytes=CHAINS * isa.vector_bytes)
    lowering.launch(StridedLoop(formula_rows, isa, dtype, (op.formula, kinds), views, cost=cost))
    return y


@lowers(ops.LookUp)
def _look_up(lowering: Lowering, op: ops.LookUp) -> View:
    x = lowering.view(op.x)
    x = x if x.has_dense_rows else lowering.dense(x, x.order)
    y, table = lowering.allocate(op.y, x.order), lowering.view(op.table).restrided((), ())
    lowering.loop(look_up_rows, op.table.dtype, (), loop_nest([y, x, table.broadcast(y.shape)], y.order))
    return y


def _along_rows(lowering: Lowering, view: View, order: Order) -> View:
    """The operand, dense or uniform along the innermost axis of `order`."""
    axis = next((axis for axis in reversed(order) if not is_one(view.shape[axis])), None)
    if axis is None or view.is_uniform_along(axis) or view.is_dense_along(axis):
        return view
    stored = tuple(1 if view.is_uniform_along(axis) else length for axis, length in enumerate(view.shape))
    return lowering.dense(view.restrided(stored, view.strides), order).broadcast(view.shape)


class _Taps(NamedTuple):
    """`ops.Taps`, with its tables in memory."""

    runs: View
    most: int
    step: int
    weights: View | None


@lowers(ops.Window)
def _window(lowering: Lowering, op: ops.Window) -> View:
    x = lowering.view(op.x)
    taps = {
        axis: _Taps(lowering.view(runs), most, step, lowering.view(weights) if weights else None)
        for axis, (runs, most, step, weights) in op.taps.items()
    }
    growth = example(op.y.size) / max(example(op.x.size), 1)
    order = x.order
    if min(taps) >= 2 and example(x.shape[1]) >= FEW_CHANNELS:
        order = channels_last(op.x.ndim)
    if x.order != order or not x.has_dense_rows:
        x = lowering.dense(x, order)

    grows_into_output = lowering.ask(Graph.is_output, op.y) and growth > 2
    if grows_into_output and op.x.ndim - 1 in taps and len(taps) > 1:
        # The caller's order is taken on while the tensor is still small.
        *others, innermost = sorted(taps)
        x = _window_pass(lowering, x, order, op.combine, {innermost: taps[innermost]})
        order, taps = tuple(range(op.x.ndim)), {axis: taps[axis] for axis in others}
        x = lowering.dense(x, order)
    elif order[-1] not in taps and len(taps) <= 3 and _window_size(taps) <= MAX_JOINT_TAPS:
        return _window_pass(lowering, x, order, op.combine, taps, op.y)

    # Shrinking starts with the outer axes and growing ends with them, as their rows are the longest.
    *earlier, last = sorted(taps, key=order.index, reverse=growth > 1)
    for axis in earlier:
        x = _window_pass(lowering, x, order, op.combine, {axis: taps[axis]})
    return _window_pass(lowering, x, order, op.combine, {last: taps[last]}, op.y)


def _window_size(taps: dict[int, _Taps]) -> int:
    return math.prod(upper(along.most) for along in taps.values())


def _window_pass(
    lowering: Lowering,
    x: View,
    order: Order,
    combine: str,
    taps: dict[int, _Taps],
    result: Tensor | None = None,
) -> View:
    shape = resized(x.shape, {axis: along.runs.shape[0] for axis, along in taps.items()})
    y = lowering.allocate(result or Tensor(shape, x.dtype), order)
    views = [y, x.restrided(shape, [0 if axis in taps else stride for axis, stride in enumerate(x.strides)])]
    axes = sorted(taps, key=order.index)
    for axis in axes:
        for table in (taps[axis].runs, taps[axis].weights)[: 2 if combine in ("sum", "blend") else 1]:
            assert table is not None
            strides = [table.strides[0] if other == axis else 0 for other in range(len(shape))]
            views.append(table.restrided(shape, strides))
    parameters = (*(taps[axis].step * x.strides[axis] for axis in axes), *(x.strides[axis] for axis in axes))

    views = loop_nest(views, order)
    if not (views[1].is_dense_along(-1) and all(table.is_uniform_along(-1) for table in views[2:])):
        views = [view.with_unit_axis() for view in views]
    count = _window_size(taps)
    is_long = combine == "sum" and x.dtype.kind == "f" and count > LONG_SUM
    details = (combine, len(taps), is_long, not x.is_dense(order))
    lowering.loop(window_rows, x.dtype, details, views, parameters, cost=max(count, 1))
    return y


@lowers(ops.Reduce)
def _reduce(lowering: Lowering, op: ops.Reduce) -> View:
    x = lowering.view(op.x)
    order = x.order
    if not x.has_dense_rows or any(map(x.is_uniform_along, op.axes)):
        x = lowering.dense(x, order)
    # The innermost axes that are reduced, and lie densely, make one row.
    row: list[int] = []
    length = 1
    for axis in (axis for axis in reversed(order) if not is_one(x.shape[axis])):
        if axis not in op.axes or not surely_equal(x.strides[axis], length * x.dtype.itemsize):
            break
        if row and example(length * x.shape[axis]) > LONG_ROW:
            break
        row.append(axis)
        length *= x.shape[axis]
    combine = "sum" if op.combine == "mean" else op.combine

    if row:
        y = View.allocate(resized(x.shape, dict.fromkeys(row, 1)), x.dtype, order)
        source = x.restrided((*y.shape, length), (*x.strides, x.dtype.itemsize))
        target = y.with_unit_axis().broadcast(source.shape)
        views = loop_nest([target, source], (*order, len(order)), whole_rows=True)
        details = (op.combine, combine == "sum" and x.dtype.kind == "f" and upper(length) > LONG_SUM)
        lowering.loop(reduce_rows, x.dtype, details, views, whole_rows=True)
        x = y
    for axis in (axis for axis in order if axis in op.axes and axis not in row):
        count = x.shape[axis]
        runs = lowering.table(np.array, (1, 2), np.dtype(np.int64), (0, count))
        weight = lowering.table(np.divide, (1, 1), x.dtype, 1, count if op.combine == "mean" else 1)
        x = _window_pass(lowering, x, order, combine, {axis: _Taps(runs, count, 1, weight)})
    return x


@lowers(ops.Extremes)
def _extremes(lowering: Lowering, op: ops.Extremes) -> View:
    """Those of rows that stay in L1, and then those of their results."""
    x = lowering.view(op.x)
    x = lowering.dense(x, x.order).transposed(x.order)
    inner = range(len(x.shape), 0, -1)
    split = next((axis for axis in inner if example(math.prod(x.shape[axis:])) >= EXTREMES_ROW), 0)
    count, length = math.prod(x.shape[:split]), math.prod(x.shape[split:])
    for _ in range(2 if split else 1):
        y, size = View.allocate((count, 2), x.dtype), x.dtype.itemsize
        views = [
            y.restrided((count, length), (2 * size, 0)),
            x.restrided((count, length), (length * size, size)),
        ]
        lowering.loop(extremes_rows, x.dtype, (), views, whole_rows=True)
        x, count, length = y, 1, 2 * count
    return x.restrided((2,), (x.dtype.itemsize,))


def _with_dense_rows(lowering: Lowering, x: View, axis: int) -> tuple[View, Order]:
    """The tensor with `axis` innermost, and that order."""
    order = (*(other for other in x.order if other != axis), axis)
    is_dense = is_one(x.shape[axis]) or x.is_dense_along(axis)
    return x if is_dense else lowering.dense(x, order), order


@lowers(ops.Locate)
def _locate(lowering: Lowering, op: ops.Locate) -> View:
    x, order = _with_dense_rows(lowering, lowering.view(op.x), op.axis)
    y = View.allocate(op.y.shape, op.y.dtype, order)
    views = loop_nest([y.broadcast(x.shape), x], order, whole_rows=True)
    lowering.loop(locate_rows, x.dtype, (op.combine, op.last), views, cost=2, whole_rows=True)
    return y


def _rows(lowering: Lowering, x: View, axis: int, others: Sequence[View] = ()) -> tuple[View, list[View]]:
    """A result with `axis` innermost, and the loops over its rows, the rows of `x` and those of `others`."""
    x, order = _with_dense_rows(lowering, x, axis)
    y = View.allocate(x.shape, x.dtype, order)
    operands = [_along_rows(lowering, other.broadcast(x.shape), order) for other in others]
    return y, loop_nest([y, x, *operands], order, whole_rows=True)


@lowers(ops.RunningSum)
def _running_sum(lowering: Lowering, op: ops.RunningSum) -> View:
    y, views = _rows(lowering, lowering.view(op.x), op.axis)
    lowering.loop(running_sum_rows, y.dtype, (), views, cost=6, whole_rows=True)
    return y


@lowers(ops.Softmax)
def _softmax(lowering: Lowering, op: ops.Softmax) -> View:
    y, views = _rows(lowering, lowering.view(op.x), op.axis)
    generator = log_softmax_rows if op.log else softmax_rows
    details = () if op.log else (upper(op.x.shape[op.axis]) > LONG_SUM,)
    lowering.loop(generator, y.dtype, details, views, cost=5, whole_rows=True)
    return y


@lowers(ops.LayerNorm)
def _layer_norm(lowering: Lowering, op: ops.LayerNorm) -> list[View]:
    given = (("scale", op.scale), ("bias", op.bias))
    others = {name: lowering.view(item) for name, item in given if item is not None}
    extremes = [View.allocate(op.extremes.shape, op.extremes.dtype)] if op.extremes else []
    for view in extremes:
        others["extremes"] = view.restrided((*view.shape[:-1], 1), view.strides)
    y, views = _rows(lowering, lowering.view(op.x), op.x.ndim - 1, [*others.values()])
    kinds = tuple((name, view.is_uniform_along(-1)) for name, view in zip(others, views[2:], strict=True))
    (epsilon_bits,) = struct.unpack("q", struct.pack("d", op.epsilon))
    details = (op.centres, upper(op.x.shape[-1]) > LONG_SUM, kinds)
    lowering.loop(layer_norm_rows, y.dtype, details, views, (epsilon_bits,), cost=3, whole_rows=True)
    return [y, *extremes]
