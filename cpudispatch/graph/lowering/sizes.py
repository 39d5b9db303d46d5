"""Operations that turn sizes into tensors, and a tensor into a size."""

from __future__ import annotations

from ...kernels.copying.driver import copy_words
from .. import ops
from ..launches import DriverLaunch
from ..shape_arithmetic import objects
from ..views import View
from .context import Lowering, lowers


@lowers(ops.Sizes)
def _sizes(lowering: Lowering, op: ops.Sizes) -> View:
    y, count = View.allocate(op.y.shape, op.y.dtype), len(op.values)
    lowering.launch(
        DriverLaunch(copy_words, {"source": objects(op.values, (count,)), "target": y, "count": count})
    )
    return y


@lowers(ops.Table)
def _table(lowering: Lowering, op: ops.Table) -> View:
    return lowering.table(op.function, op.y.shape, op.y.dtype, *op.arguments)


@lowers(ops.Trim)
def _trim(lowering: Lowering, op: ops.Trim) -> View:
    length = op.y.shape[0]
    args = {"source": lowering.view(op.count), "target": lowering.cell(length), "count": 1}
    lowering.launch(DriverLaunch(copy_words, args, binds=True))
    return lowering.view(op.x).along(0, 0, length)
