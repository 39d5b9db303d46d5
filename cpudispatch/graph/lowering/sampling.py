"""Operations that read an image between its pixels, with vectors along the channels."""

from __future__ import annotations

import numpy as np

from ...kernels.ops.regions import region_rows
from ...kernels.ops.sampling import TAPS, sample_rows
from ..sampling import PoolRegions, Sample
from ..strided_loop import loop_nest
from ..tensors import Tensor, is_one
from ..views import View
from .context import Lowering, lowers

_USUAL_SAMPLES = 3  # along a side of a bin, where the region decides


def _with_dense_channels(lowering: Lowering, tensor: Tensor) -> View:
    x = lowering.view(tensor)
    x = x if is_one(x.shape[-1]) or x.is_dense_along(-1) else lowering.dense(x)
    return x.restrided(x.shape, (*x.strides[:-1], x.dtype.itemsize))


@lowers(Sample)
def _sample(lowering: Lowering, op: Sample) -> View:
    x, y = _with_dense_channels(lowering, op.x), View.allocate(op.y.shape, op.y.dtype)
    rank, outer = len(op.coordinates), op.y.ndim - 1
    images = x.restrided((*x.shape[:outer], x.shape[-1]), (*x.strides[:outer], x.strides[-1]))
    numbers = [lowering.view(item).with_unit_axis() for item in op.inputs[1:]]
    views = [y, *(view.broadcast(y.shape) for view in (images, *numbers))]
    # The kernel takes a run of points at once, so the axes along which the image changes go first.
    points = [axis for axis in numbers[0].order if axis != outer]
    order = (*sorted(points, key=views[1].is_uniform_along), outer)
    details, parameters = (op.how, rank, op.factor is not None), (*x.shape[outer:-1], *x.strides[outer:-1])
    nest, cost = loop_nest(views, order, whole_rows=True), 1 + TAPS[op.how.mode] ** rank / 4
    lowering.loop(sample_rows, y.dtype, details, nest, parameters, cost=cost, whole_rows=True)
    return y


@lowers(PoolRegions)
def _pool_regions(lowering: Lowering, op: PoolRegions) -> View:
    x, y = _with_dense_channels(lowering, op.x), View.allocate(op.y.shape, op.y.dtype)

    def along(axis: int, view: View) -> View:
        return view.restrided(y.shape, [view.strides[0] if other == axis else 0 for other in range(4)])

    bins = [
        along(axis, lowering.table(np.arange, (y.shape[axis],), y.dtype, y.shape[axis])) for axis in (1, 2)
    ]
    regions, images = (along(0, lowering.dense(lowering.view(item))) for item in (op.regions, op.images))
    flag = lowering.flag(f"node {op.origins[0].name!r} got a batch index outside a batch of", x.shape[0])
    views = [
        y,
        x.restrided(y.shape, (0, 0, 0, x.strides[-1])),
        regions,
        images,
        *bins,
        flag.broadcast(y.shape),
    ]
    axes = [number for axis in (1, 2) for number in (x.shape[axis], x.strides[axis], y.shape[axis])]
    lowering.loop(
        region_rows,
        y.dtype,
        (op.mode, op.is_shifted),
        loop_nest(views, (0, 1, 2, 3), whole_rows=True),
        (x.shape[0], x.strides[0], op.samples, *axes),
        cost=2 * (op.samples or _USUAL_SAMPLES) ** 2,
        whole_rows=True,
    )
    return y
