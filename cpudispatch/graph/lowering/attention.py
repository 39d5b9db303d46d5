"""Attention reads its operands where they lie, and writes its heads as their reader wants them."""

from __future__ import annotations

from ..attention import Attention, attention_problem
from ..launches import Dispatch
from ..views import View
from .context import Lowering, lowers
from .movement import order_of_reader


@lowers(Attention)
def _attention(lowering: Lowering, op: Attention) -> View:
    inputs = [lowering.view(tensor) for tensor in op.inputs]
    y = View.allocate(op.y.shape, op.y.dtype, lowering.ask(order_of_reader, op.y))
    impl = lowering.select(attention_problem, op)
    lowering.launch(Dispatch(impl, dict(zip(impl.node.inputs, inputs, strict=True), y=y)))
    return y
