"""Attention reads its operands where they lie, and writes its heads as their reader wants them."""

from __future__ import annotations

from .. import ops
from ..attention import Attention, attention_problem
from ..launches import Dispatch
from ..views import View
from .context import Lowering, lowers


@lowers(Attention)
def _attention(lowering: Lowering, op: Attention) -> View:
    inputs = [lowering.view(tensor) for tensor in op.inputs]
    user = lowering.graph.only_user(op.y)
    is_turned = isinstance(user, ops.Transpose) and user.axes[-1] == op.y.ndim - 1
    y = View.allocate(op.y.shape, op.y.dtype, user.axes if is_turned else None)  # type: ignore[union-attr]
    impl = lowering.select(attention_problem, op)
    lowering.launch(Dispatch(impl, dict(zip(impl.node.inputs, inputs, strict=True), y=y)))
    return y
