"""Convolutions and matrix products: the operations whose kernels `select_impl` chooses."""

from __future__ import annotations

from typing import Any

from ...dispatch.impl import Impl
from ...kernels.operands import Strides
from .. import ops
from ..graph import Graph
from ..launches import Dispatch
from ..problems import conv_problem, matmul_problem
from ..quantized_weights import BlockProduct, block_problem
from ..tensors import is_one
from ..views import Order, View, channels_last
from ..zeros import expected_zeros
from .context import Lowering, lowers
from .movement import order_of_reader


@lowers(ops.Conv)
def _conv(lowering: Lowering, op: ops.Conv) -> View:
    x = lowering.view(op.x)
    # A layer from one caller's array to another changes the layout itself, while its blocks are in cache.
    stands_alone = x.is_dense() and lowering.ask(Graph.is_output, op.y)
    order = tuple(range(op.x.ndim)) if stands_alone else channels_last(op.x.ndim)
    strict, zeros = lowering.options.strict, lowering.ask(expected_zeros, op.x)
    impl = lowering.select(conv_problem, op, channels_last=not stands_alone, strict=strict, zeros=zeros)
    node: Any = impl.node

    def takes(operand: str, view: View) -> bool:
        strides = view.transposed(order).strides
        has_dense_pixels = node.channels_last and view.is_dense_along(1) and all(s > 0 for s in strides)
        return has_dense_pixels and impl.family.takes(node, Strides(**{operand: strides}))

    # A residual must lie like the result, so that one cannot be part of a join.
    place = None if op.residual else lowering.joins.place(op.y, order)
    y = place if place and takes("y", place) else View.allocate(op.y.shape, op.y.dtype, order)
    views = _residual(lowering, op, order) | {"y": y.transposed(order)}
    views["x"] = (x if takes("x", x) else lowering.dense(x, order)).transposed(order)
    changing = {} if node.constant_weights else {"weights": op.weights, "bias": op.bias}
    views |= {name: lowering.dense(lowering.view(item)) for name, item in changing.items() if item}
    _launch(lowering, impl, op, views | _quantization(lowering, op, node.out_channels))
    return y


@lowers(ops.MatMul)
def _matmul(lowering: Lowering, op: ops.MatMul) -> View:
    if op.weights.ndim > 2:
        return _batched_matmul(lowering, op)
    # The rows of all matrices are taken as one matrix, so only a single one can be transposed.
    x = lowering.view(op.x)
    x, transpose_a = _matrices(x) if op.x.ndim == 2 else (x, False)
    views = {}
    if op.weights.constant:
        transpose_b = op.weights.constant.is_column_major
    else:
        weights, transpose_b = _matrices(lowering.view(op.weights))
        views["weights"] = lowering.dense(weights)
    zeros = lowering.ask(expected_zeros, op.x)
    impl = lowering.select(matmul_problem, op, transpose_a=transpose_a, transpose_b=transpose_b, zeros=zeros)
    y = View.allocate(op.y.shape, op.y.dtype)
    views |= _residual(lowering, op) | {"y": y, "x": lowering.dense(x)}
    _launch(lowering, impl, op, views | _quantization(lowering, op, op.y.shape[-1]))
    return y


@lowers(BlockProduct)
def _block_product(lowering: Lowering, op: BlockProduct) -> View:
    impl, y = lowering.select(block_problem, op), View.allocate(op.y.shape, op.y.dtype)
    _launch(lowering, impl, op, _residual(lowering, op) | {"y": y, "x": lowering.dense(lowering.view(op.x))})
    return y


def _batched_matmul(lowering: Lowering, op: ops.MatMul) -> View:
    """Only the rows need be dense here, so attention's heads are read and written where they lie."""
    (x, transpose_a), (weights, transpose_b) = (_matrices(lowering.view(item)) for item in (op.x, op.weights))
    x, weights = (view if _has_dense_rows(view) else lowering.dense(view) for view in (x, weights))
    zeros = lowering.ask(expected_zeros, op.x)
    impl = lowering.select(matmul_problem, op, transpose_a=transpose_a, transpose_b=transpose_b, zeros=zeros)
    y = View.allocate(op.y.shape, op.y.dtype, None if op.residual else lowering.ask(order_of_reader, op.y))
    _launch(lowering, impl, op, _residual(lowering, op) | {"y": y, "x": x, "weights": weights})
    return y


def _launch(lowering: Lowering, impl: Impl, op: ops.Layer, views: dict[str, View]) -> None:
    lowering.launch(
        Dispatch(impl, views) if "weights" in views else Dispatch(impl, views, op.weights, op.bias)
    )


def _residual(lowering: Lowering, op: ops.Layer, order: Order | None = None) -> dict[str, View]:
    if not op.residual:
        return {}
    view = lowering.dense(lowering.view(op.residual), order)
    return {"residual": view.transposed(order) if order else view}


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


def _quantization(lowering: Lowering, op: ops.Layer, outputs: int) -> dict[str, View]:
    """Kernels take most parameters for each output channel, where a model may have one for all."""
    views = {name: lowering.view(tensor) for name, tensor in op.quantization.items()}
    for name in views.keys() & {"weight_zero_point", "scale", "sum_bias"}:
        stored = lowering.dense(views[name])
        flat = stored.restrided((stored.size,), (stored.dtype.itemsize,))
        views[name] = lowering.dense(flat.broadcast((outputs,)))
    return views
