"""Arithmetic on generated row kernels: formulas, windows, reductions, Softmax and LayerNorm."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...codegen.ops.formula import formula_cost, formula_rows
from ...codegen.ops.rows import layer_norm_rows, locate_rows, log_softmax_rows, reduce_rows, softmax_rows
from ...codegen.ops.window import window_rows
from .. import ops
from ..builder import resized
from ..sweep import Sweep, loop_nest
from ..tensors import Tensor, constant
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
# A formula of this cost is one long chain of dependent steps. Vectors of several registers hide its latency.
LONG_CHAIN = 3
CHAINS = 4


@lowers(ops.Elementwise)
def _elementwise(lowering: Lowering, op: ops.Elementwise) -> View:
    shape = op.y.shape
    operands = [lowering.view(operand).broadcast(shape) for operand in op.operands]
    y = lowering.allocate(op.y, leading(operands).order)
    views = loop_nest([y, *(_along_rows(lowering, operand, y.order) for operand in operands)], y.order)
    kinds = tuple((view.dtype.name, view.strides[-1] == 0) for view in views[1:])
    # The kernel's type only sets the number of lanes.
    dtype = np.dtype(np.float64 if y.dtype.itemsize == 8 else np.float32)
    cost = formula_cost(op.formula)
    isa = lowering.isa
    if cost > LONG_CHAIN and views[0].shape[-1] >= 4 * CHAINS * isa.lanes(dtype):
        isa = replace(isa, vector_bytes=CHAINS * isa.vector_bytes)
    lowering.launch(Sweep(formula_rows, isa, dtype, (op.formula, kinds), views, cost=cost))
    return y


def _along_rows(lowering: Lowering, view: View, order: Order) -> View:
    """The operand, dense or uniform along the innermost axis of `order`."""
    axis = next((axis for axis in reversed(order) if view.shape[axis] > 1), None)
    if axis is None or view.strides[axis] in (0, view.dtype.itemsize):
        return view
    stored = tuple(length if stride else 1 for length, stride in zip(view.shape, view.strides, strict=True))
    return lowering.dense(view.restrided(stored, view.strides), order).broadcast(view.shape)


@lowers(ops.Window)
def _window(lowering: Lowering, op: ops.Window) -> View:
    x, taps = lowering.view(op.x), op.taps
    order = x.order
    if min(taps) >= 2 and x.shape[1] >= FEW_CHANNELS:
        order = channels_last(op.x.ndim)
    if x.order != order or x.inner_stride != x.dtype.itemsize:
        x = lowering.dense(x, order)

    grows_into_output = op.y in lowering.graph.outputs and op.y.size > 2 * op.x.size
    if grows_into_output and op.x.ndim - 1 in taps and len(taps) > 1:
        # The caller's order is taken on while the tensor is still small.
        *others, innermost = sorted(taps)
        x = _window_pass(lowering, x, order, op.combine, {innermost: taps[innermost]})
        order, taps = tuple(range(op.x.ndim)), {axis: taps[axis] for axis in others}
        x = lowering.dense(x, order)
    elif order[-1] not in taps and len(taps) <= 3 and _window_size(taps) <= MAX_JOINT_TAPS:
        return _window_pass(lowering, x, order, op.combine, taps, op.y)

    # Shrinking starts with the outer axes and growing ends with them, as their rows are the longest.
    *earlier, last = sorted(taps, key=order.index, reverse=op.y.size > op.x.size)
    for axis in earlier:
        x = _window_pass(lowering, x, order, op.combine, {axis: taps[axis]})
    return _window_pass(lowering, x, order, op.combine, {last: taps[last]}, op.y)


def _window_size(taps: dict[int, ops.Taps]) -> int:
    return math.prod(int(along.counts.max()) for along in taps.values())


def _window_pass(
    lowering: Lowering,
    x: View,
    order: Order,
    combine: str,
    taps: dict[int, ops.Taps],
    result: Tensor | None = None,
) -> View:
    shape = resized(x.shape, {axis: len(along.first) for axis, along in taps.items()})
    y = lowering.allocate(result or Tensor(shape, x.dtype), order)
    views = [y, x.restrided(shape, [0 if axis in taps else stride for axis, stride in enumerate(x.strides)])]
    steps = []
    for axis in sorted(taps, key=order.index):
        first, counts, step, weights = taps[axis]
        tables = [np.stack([first * x.strides[axis], counts], axis=1).astype(np.int64)]
        if combine in ("sum", "blend"):
            assert weights is not None
            tables.append(weights.astype(x.dtype))
        for table in tables:
            view = lowering.view(constant(table))
            strides = [view.strides[0] if other == axis else 0 for other in range(len(shape))]
            views.append(view.restrided(shape, strides))
        steps.append(step * x.strides[axis])

    views = loop_nest(views, order)
    if views[1].strides[-1] != x.dtype.itemsize or any(table.strides[-1] for table in views[2:]):
        views = [view.with_unit_axis() for view in views]
    count = _window_size(taps)
    is_long = combine == "sum" and count > LONG_SUM
    details = (combine, len(taps), is_long, not x.is_dense(order))
    lowering.sweep(window_rows, x.dtype, details, views, tuple(steps), cost=max(count, 1))
    return y


@lowers(ops.Reduce)
def _reduce(lowering: Lowering, op: ops.Reduce) -> View:
    x = lowering.view(op.x)
    order = x.order
    if x.inner_stride != x.dtype.itemsize or 0 in (x.strides[axis] for axis in op.axes):
        x = lowering.dense(x, order)
    # The innermost axes that are reduced, and lie densely, make one row.
    row: list[int] = []
    length = 1
    for axis in (axis for axis in reversed(order) if x.shape[axis] > 1):
        if axis not in op.axes or x.strides[axis] != length * x.dtype.itemsize:
            break
        if row and length * x.shape[axis] > LONG_ROW:
            break
        row.append(axis)
        length *= x.shape[axis]
    combine = "sum" if op.combine == "mean" else op.combine

    if row:
        y = View.allocate(resized(x.shape, dict.fromkeys(row, 1)), x.dtype, order)
        source = x.restrided((*y.shape, length), (*x.strides, x.dtype.itemsize))
        target = y.with_unit_axis().broadcast(source.shape)
        views = loop_nest([target, source], (*order, len(order)), whole_rows=True)
        details = (op.combine, combine == "sum" and length > LONG_SUM)
        lowering.sweep(reduce_rows, x.dtype, details, views, whole_rows=True)
        x = y
    for axis in (axis for axis in order if axis in op.axes and axis not in row):
        count = x.shape[axis]
        weight = np.full((1, 1), 1 / count if op.combine == "mean" else 1)
        whole_axis = ops.Taps(np.array([0]), np.array([count]), 1, weight)
        x = _window_pass(lowering, x, order, combine, {axis: whole_axis})
    return x


def _with_dense_rows(lowering: Lowering, x: View, axis: int) -> tuple[View, Order]:
    """The tensor with `axis` innermost, and that order."""
    order = (*(other for other in x.order if other != axis), axis)
    is_dense = x.shape[axis] == 1 or x.strides[axis] == x.dtype.itemsize
    return x if is_dense else lowering.dense(x, order), order


@lowers(ops.Locate)
def _locate(lowering: Lowering, op: ops.Locate) -> View:
    x, order = _with_dense_rows(lowering, lowering.view(op.x), op.axis)
    y = View.allocate(op.y.shape, op.y.dtype, order)
    views = loop_nest([y.broadcast(x.shape), x], order, whole_rows=True)
    lowering.sweep(locate_rows, x.dtype, (op.combine, op.last), views, cost=2, whole_rows=True)
    return y


def _rows(lowering: Lowering, x: View, axis: int, others: Sequence[View] = ()) -> tuple[View, list[View]]:
    """A result with `axis` innermost, and the loops over its rows, the rows of `x` and those of `others`."""
    x, order = _with_dense_rows(lowering, x, axis)
    y = View.allocate(x.shape, x.dtype, order)
    operands = [_along_rows(lowering, other.broadcast(x.shape), order) for other in others]
    return y, loop_nest([y, x, *operands], order, whole_rows=True)


@lowers(ops.Softmax)
def _softmax(lowering: Lowering, op: ops.Softmax) -> View:
    y, views = _rows(lowering, lowering.view(op.x), op.axis)
    generator = log_softmax_rows if op.log else softmax_rows
    details = () if op.log else (op.x.shape[op.axis] > LONG_SUM,)
    lowering.sweep(generator, y.dtype, details, views, cost=5, whole_rows=True)
    return y


@lowers(ops.LayerNorm)
def _layer_norm(lowering: Lowering, op: ops.LayerNorm) -> View:
    affine = {name: item for name, item in (("scale", op.scale), ("bias", op.bias)) if item is not None}
    y, views = _rows(lowering, lowering.view(op.x), op.x.ndim - 1, [*map(lowering.view, affine.values())])
    kinds = tuple((name, view.strides[-1] == 0) for name, view in zip(affine, views[2:], strict=True))
    (epsilon_bits,) = struct.unpack("q", struct.pack("d", op.epsilon))
    details = (op.x.shape[-1] > LONG_SUM, kinds)
    lowering.sweep(layer_norm_rows, y.dtype, details, views, (epsilon_bits,), cost=3, whole_rows=True)
    return y
