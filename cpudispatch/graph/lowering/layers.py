"""Convolutions and matrix products: the operations whose kernels `select_impl` chooses."""

from __future__ import annotations

from ...dispatch.ranking import select_impl
from ...nodes import Node
from .. import ops
from ..launches import Dispatch
from ..problems import conv_problem, matmul_problem
from ..views import View, channels_last
from .context import Lowering, lowers


@lowers(ops.Conv)
def _conv(lowering: Lowering, op: ops.Conv) -> View:
    x = lowering.view(op.x)
    # A layer from one caller's array to another changes the layout itself, while its blocks are in cache.
    stands_alone = x.is_dense() and op.y in lowering.graph.outputs
    order = tuple(range(op.x.ndim)) if stands_alone else channels_last(op.x.ndim)
    node = conv_problem(op, channels_last=not stands_alone, strict=lowering.options.strict)
    y = View.allocate(op.y.shape, op.y.dtype, order)
    residual = op.residual and lowering.dense(lowering.view(op.residual), order)
    x = lowering.dense(x, order)
    parameters = [] if node.constant_weights else filter(None, (op.weights, op.bias))
    changing = [lowering.dense(lowering.view(item)) for item in parameters]
    _dispatch(
        lowering,
        op,
        node,
        x.transposed(order),
        changing,
        y.transposed(order),
        residual and residual.transposed(order),
    )
    return y


@lowers(ops.MatMul)
def _matmul(lowering: Lowering, op: ops.MatMul) -> View:
    # Rows of several matrices can only be taken as one matrix if they are not transposed.
    x, transpose_a = _matrices(lowering, lowering.view(op.x), may_transpose=op.x.ndim == op.weights.ndim)
    changing = []
    if op.weights.constant and op.weights.ndim == 2:
        transpose_b = op.weights.constant.is_column_major
    else:
        weights, transpose_b = _matrices(lowering, lowering.view(op.weights), may_transpose=True)
        changing.append(weights)
    node = matmul_problem(op, transpose_a=transpose_a, transpose_b=transpose_b)
    y = View.allocate(op.y.shape, op.y.dtype)
    residual = op.residual and lowering.dense(lowering.view(op.residual))
    _dispatch(lowering, op, node, x, changing, y, residual)
    return y


def _matrices(lowering: Lowering, view: View, *, may_transpose: bool) -> tuple[View, bool]:
    """Dense matrices as they are stored, and whether that is transposed."""
    *batch, rows, columns = range(len(view.shape))
    flipped = view.transposed([*batch, columns, rows])
    if may_transpose and not view.is_dense() and flipped.is_dense():
        return flipped, True
    return lowering.dense(view), False


def _dispatch(
    lowering: Lowering,
    op: ops.Layer,
    node: Node,
    x: View,
    changing: list[View],
    y: View,
    residual: View | None,
) -> None:
    impl = select_impl(node, priority=lowering.options.priority, max_isa=lowering.options.max_isa)
    lowering.launch(Dispatch(node, impl, op.weights, op.bias, x, changing, y, residual))
