"""Attention reads its operands where they lie, and writes its heads as their reader wants them."""

from __future__ import annotations

from typing import Any

from ...kernels.family import Operands, Strides
from ...planning.plan import Frame
from .. import ops
from ..attention import Attention, attention_problem
from ..launches import Bound, Dispatch
from ..linker import Linker
from ..problems import with_sizes
from ..views import View
from .context import Lowering, lowers


class _Attend(Dispatch):
    """`changing` holds the keys, the values and perhaps the mask."""

    def bind(self, linker: Linker) -> Bound:
        node = self.impl.node
        views = dict(zip(["y", *node.operands], [self.y, self.x, *self.changing], strict=True))
        if self.impl.is_native:
            refs: dict[str, Any] = {name: linker.ref(view) for name, view in views.items()}
            strides = Strides(**{name: view.strides for name, view in views.items()})
            return self.impl.steps(Operands(**refs, workspace=linker.ref(self.workspace), strides=strides))
        y, *operands = map(linker.array, views.values())

        def run(frame: Frame) -> None:
            y(frame)[...] = with_sizes(node, frame.value).reference(*(get(frame) for get in operands))

        return run


@lowers(Attention)
def _attention(lowering: Lowering, op: Attention) -> View:
    q, *others = map(lowering.view, op.inputs)
    user = lowering.graph.only_user(op.y)
    is_turned = isinstance(user, ops.Transpose) and user.axes[-1] == op.y.ndim - 1
    y = View.allocate(op.y.shape, op.y.dtype, user.axes if is_turned else None)  # type: ignore[union-attr]
    lowering.launch(_Attend(lowering.select(attention_problem, op), op.k, None, q, others, y, None))
    return y
