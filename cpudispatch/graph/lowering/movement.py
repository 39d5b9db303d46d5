"""Operations that relabel a view, or copy parts of views."""

from __future__ import annotations

from ...base.dtypes import storage_type
from ...base.symbols import example
from ...kernels.ops.gather import gather_elements, gather_rows, scatter_rows
from .. import ops
from ..graph import Graph
from ..launches import PythonCall
from ..strided_loop import loop_nest
from ..tensors import Tensor
from ..views import Order, View
from .context import Lowering, lowers


@lowers(ops.Reshape)
def _reshape(lowering: Lowering, op: ops.Reshape) -> View:
    x, shape = lowering.view(op.x), op.y.shape
    if view := x.reshaped(shape):
        return view
    order = x.order_for_reshape(shape)
    copy = View.allocate(x.shape, x.dtype, order).reshaped(shape)
    assert copy is not None
    place = lowering.joins.place(op.y, copy.order)
    if place is not None and (target := place.reshaped(x.shape)):
        lowering.reorder(x, target)
        return place
    view = lowering.dense(x, order).reshaped(shape)
    assert view is not None
    return view


@lowers(ops.Expand)
def _expand(lowering: Lowering, op: ops.Expand) -> View:
    return lowering.view(op.x).broadcast(op.y.shape)


@lowers(ops.Transpose)
def _transpose(lowering: Lowering, op: ops.Transpose) -> View:
    return lowering.view(op.x).transposed(op.axes)


@lowers(ops.Slice)
def _slice(lowering: Lowering, op: ops.Slice) -> View:
    return lowering.view(op.x).sliced(op.starts, op.y.shape, op.steps)


@lowers(ops.Concat)
def _concat(lowering: Lowering, op: ops.Concat) -> View:
    parts = [lowering.view(part) for part in op.parts]
    order = leading(parts).order
    if order[-1] == op.y.ndim - 1 and lowering.ask(Graph.is_output, op.y):
        order = tuple(sorted(order))  # as a decoder's cache is: the same rows, but no second copy
    y = lowering.joins.begun(op) or lowering.allocate(op.y, order)
    start = 0
    for part in parts:
        place = y.along(op.axis, start, part.shape[op.axis])
        if not part.lies_at(place):
            lowering.copy(part, place)
        start += part.shape[op.axis]
    return y


@lowers(ops.Pad)
def _pad(lowering: Lowering, op: ops.Pad) -> View:
    x, fill = lowering.view(op.x), lowering.view(op.fill)
    begun = lowering.joins.begun(op)
    y = inside = begun or View.allocate(op.y.shape, op.y.dtype, x.order)
    for axis in y.order:
        before, after = op.padding[axis]
        lowering.copy(fill, inside.along(axis, 0, before))
        lowering.copy(fill, inside.along(axis, before + x.shape[axis], after))
        inside = inside.along(axis, before, x.shape[axis])
    if not begun:
        lowering.copy(x, inside)
    return y


@lowers(ops.Gather)
def _gather(lowering: Lowering, op: ops.Gather) -> View:
    x, indices, axis = lowering.view(op.x), lowering.view(op.indices), op.axis
    x = x if x.has_dense_rows else lowering.dense(x, x.order)
    # The indices' axes take the place of the axis that they pick from.
    spread = len(indices.shape)
    order: list[int] = []
    for old in x.order:
        order += range(axis, axis + spread) if old == axis else [old if old < axis else old + spread - 1]
    y = View.allocate(op.y.shape, op.y.dtype, tuple(order))

    before, after = x.strides[:axis], x.strides[axis + 1 :]
    source = x.restrided(y.shape, (*before, *[0] * spread, *after))
    picks = indices.restrided(y.shape, (*[0] * len(before), *indices.strides, *[0] * len(after)))
    _pick(lowering, op, [y, source, picks], x.shape[axis], x.strides[axis])
    return y


@lowers(ops.GatherElements)
def _gather_elements(lowering: Lowering, op: ops.GatherElements) -> View:
    x, indices, axis = lowering.view(op.x), lowering.view(op.indices), op.axis
    y = View.allocate(op.y.shape, op.y.dtype, indices.order)
    source = x.restrided(y.shape, (*x.strides[:axis], 0, *x.strides[axis + 1 :]))
    _pick(lowering, op, [y, source, indices], x.shape[axis], x.strides[axis])
    return y


def _pick(lowering: Lowering, op: ops.Op, views: list[View], length: int, stride: int) -> None:
    """The views are the result, the start of the axis to pick from, and the indices, all of one shape."""
    y, index_type = views[0], views[2].dtype.name
    views = loop_nest([*views, _index_flag(lowering, op, length).broadcast(y.shape)], y.order)
    dtype, input_moves = storage_type(y.dtype.itemsize), views[1].is_dense_along(-1)
    if views[2].is_dense_along(-1) and (input_moves or views[1].is_uniform_along(-1)):
        lowering.loop(gather_elements, dtype, (index_type, input_moves), views, (length, stride), cost=3)
        return
    if not (views[2].is_uniform_along(-1) and input_moves):
        views = [view.with_unit_axis() for view in views]
    lowering.loop(gather_rows, dtype, (index_type,), views, (length, stride))


@lowers(ops.Scatter)
def _scatter(lowering: Lowering, op: ops.Scatter) -> View:
    y = lowering.view(op.x)
    if op.in_place:
        if not y.is_dense() or y.buffer.argument is None:
            raise ValueError("only a dense input can be changed in place")
    elif not (y.is_dense() and lowering.ask(_is_disposable, op.x)):
        y = View.allocate(op.y.shape, op.y.dtype)
        lowering.copy(lowering.view(op.x), y)
    if op.rows.is_empty:
        return y
    rows, indices = lowering.dense(lowering.view(op.rows)), lowering.view(op.indices)
    target = y.restrided(rows.shape, (0, *y.strides[1:]))
    picks = indices.restrided(rows.shape, (*indices.strides, *[0] * (op.y.ndim - 1)))
    views = loop_nest(
        [target, rows, picks, _index_flag(lowering, op, y.shape[0]).broadcast(rows.shape)], rows.order
    )
    if not views[2].is_uniform_along(-1):
        views = [view.with_unit_axis() for view in views]
    dtype, parameters = storage_type(y.dtype.itemsize), (y.shape[0], y.strides[0])
    lowering.loop(scatter_rows, dtype, (indices.dtype.name,), views, parameters, in_order=True)
    return y


def _is_disposable(graph: Graph, x: Tensor) -> bool:
    """Whether the tensor has memory of its own and only one reader, so that it may be changed there."""
    while (reader := graph.only_user(x)) and reader.inputs.count(x) == 1:
        if not (reshape := graph.producer(x, ops.Reshape)):
            return isinstance(graph.producer(x, ops.Op), ops.Pad | ops.Elementwise)
        x = reshape.x
    return False


def _index_flag(lowering: Lowering, op: ops.Op, length: int) -> View:
    return lowering.flag(f"node {op.origins[0].name!r} got an index outside an axis of length", length)


@lowers(ops.Foreign)
def _foreign(lowering: Lowering, op: ops.Foreign) -> list[View]:
    results = [View.allocate(result.shape, result.dtype) for result in op.results]
    operands = [lowering.view(operand) for operand in op.operands]
    lowering.launch(PythonCall(op.origins[0].name, op.function, operands, results))
    return results


def order_of_reader(graph: Graph, y: Tensor) -> Order | None:
    """The order in which the only reader wants the tensor, if that is a transposition of whole rows."""
    user = graph.only_user(y)
    return user.axes if isinstance(user, ops.Transpose) and user.axes[-1] == y.ndim - 1 else None


def leading(views: list[View]) -> View:
    """The view whose order the result should take: the largest, and among equals one that we laid out."""
    return max(views, key=lambda view: (example(view.stored_size), view.buffer.in_arena))
