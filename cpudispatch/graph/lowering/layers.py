"""Convolutions and matrix products: the operations whose kernels `select_impl` chooses."""

from __future__ import annotations

from typing import Any

from ...kernels.family import Strides
from .. import ops
from ..launches import Dispatch
from ..problems import conv_problem, matmul_problem
from ..quantized_weights import BlockProduct, block_problem
from ..tensors import is_one
from ..views import View, channels_last
from .context import Lowering, lowers


@lowers(ops.Conv)
def _conv(lowering: Lowering, op: ops.Conv) -> View:
    x = lowering.view(op.x)
    # A layer from one caller's array to another changes the layout itself, while its blocks are in cache.
    stands_alone = x.is_dense() and lowering.graph.is_output(op.y)
    order = tuple(range(op.x.ndim)) if stands_alone else channels_last(op.x.ndim)
    impl = lowering.select(conv_problem, op, channels_last=not stands_alone, strict=lowering.options.strict)
    node: Any = impl.node

    def takes(operand: str, view: View) -> bool:
        strides = view.transposed(order).strides
        has_dense_pixels = node.channels_last and view.is_dense_along(1) and all(s > 0 for s in strides)
        return has_dense_pixels and impl.family.takes(node, Strides(**{operand: strides}))

    # A residual must lie like the result, so that one cannot be part of a join.
    place = None if op.residual else lowering.joins.place(op.y, order)
    y = place if place and takes("y", place) else View.allocate(op.y.shape, op.y.dtype, order)
    residual = lowering.dense(lowering.view(op.residual), order).transposed(order) if op.residual else None
    x = x if takes("x", x) else lowering.dense(x, order)
    parameters = [] if node.constant_weights else filter(None, (op.weights, op.bias))
    changing = [lowering.dense(lowering.view(item)) for item in parameters]
    quantisation = _quantisation(lowering, op, node.out_channels)
    operands = (x.transposed(order), changing, y.transposed(order), residual, quantisation)
    lowering.launch(Dispatch(impl, op.weights, op.bias, *operands))
    return y


@lowers(ops.MatMul)
def _matmul(lowering: Lowering, op: ops.MatMul) -> View:
    if op.weights.ndim > 2:
        return _batched_matmul(lowering, op)
    # The rows of all matrices are taken as one matrix, so only a single one can be transposed.
    x = lowering.view(op.x)
    x, transpose_a = _matrices(x) if op.x.ndim == 2 else (x, False)
    changing = []
    if op.weights.constant:
        transpose_b = op.weights.constant.is_column_major
    else:
        weights, transpose_b = _matrices(lowering.view(op.weights))
        changing.append(lowering.dense(weights))
    impl = lowering.select(matmul_problem, op, transpose_a=transpose_a, transpose_b=transpose_b)
    y = View.allocate(op.y.shape, op.y.dtype)
    residual = lowering.dense(lowering.view(op.residual)) if op.residual else None
    operands = (lowering.dense(x), changing, y, residual, _quantisation(lowering, op, op.y.shape[-1]))
    lowering.launch(Dispatch(impl, op.weights, op.bias, *operands))
    return y


@lowers(BlockProduct)
def _block_product(lowering: Lowering, op: BlockProduct) -> View:
    impl, y = lowering.select(block_problem, op), View.allocate(op.y.shape, op.y.dtype)
    residual = lowering.dense(lowering.view(op.residual)) if op.residual else None
    lowering.launch(Dispatch(impl, op.weights, op.bias, lowering.dense(lowering.view(op.x)), [], y, residual))
    return y


def _batched_matmul(lowering: Lowering, op: ops.MatMul) -> View:
    """Only the rows need be dense here, so attention's heads are read and written where they lie."""
    (x, transpose_a), (weights, transpose_b) = (_matrices(lowering.view(item)) for item in (op.x, op.weights))
    x, weights = (view if _has_dense_rows(view) else lowering.dense(view) for view in (x, weights))
    impl = lowering.select(matmul_problem, op, transpose_a=transpose_a, transpose_b=transpose_b)
    user = lowering.graph.only_user(op.y)
    order = None
    if isinstance(user, ops.Transpose) and user.axes[-1] == op.y.ndim - 1 and not op.residual:
        order = user.axes
    y = View.allocate(op.y.shape, op.y.dtype, order)
    residual = lowering.dense(lowering.view(op.residual)) if op.residual else None
    lowering.launch(Dispatch(impl, op.weights, None, x, [weights], y, residual))
    return y


def _matrices(view: View) -> tuple[View, bool]:
    """The matrices as they are stored, and whether that is transposed."""
    *batch, rows, columns = range(len(view.shape))
    flipped = view.transposed([*batch, columns, rows])
    if (
        view.is_dense_along(rows)
        and not view.is_dense_along(columns)
        and not any(map(is_one, view.shape[-2:]))
    ):
        return flipped, True
    return view, False


def _has_dense_rows(view: View) -> bool:
    return view.is_dense_along(-1) and view.strides[-2] > 0 and all(stride >= 0 for stride in view.strides)


def _quantisation(lowering: Lowering, op: ops.Layer, outputs: int) -> dict[str, View]:
    """Kernels take most parameters for each output channel, where a model may have one for all."""
    views = {name: lowering.view(tensor) for name, tensor in op.quantisation.items()}
    for name in views.keys() & {"weight_zero_point", "scale", "sum_bias"}:
        stored = lowering.dense(views[name])
        flat = stored.restrided((stored.size,), (stored.dtype.itemsize,))
        views[name] = lowering.dense(flat.broadcast((outputs,)))
    return views
