"""The operations of training: the weights' gradient by `select_impl`, and sums for each channel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...base.symbols import example, is_symbolic
from ...dispatch.runner import Runner
from ...kernels.ops.channel_sums import channel_sums_rows
from ...machine.threads import get_num_threads
from ...problem import Node
from ..gradients import ChannelSums, WeightsGradient, weights_problem, with_input
from ..launches import Dispatch, PythonCall
from ..options import Options
from ..strided_loop import loop_nest
from ..views import View, channels_last
from .context import Lowering, lowers


@lowers(WeightsGradient)
def _weights_gradient(lowering: Lowering, op: WeightsGradient) -> View:
    order, dw = channels_last(op.x.ndim), View.allocate(op.y.shape, op.y.dtype)
    x, dy = (lowering.dense(lowering.view(tensor), order).transposed(order) for tensor in op.inputs)
    if is_symbolic(op.x.shape):  # its plans are for one size each, and the rest of the graph need not be
        lowering.launch(
            PythonCall(op.origins[0].name, partial(_for_any_size, op, lowering.options), [x, dy], [dw])
        )
    else:
        impl = lowering.select(weights_problem, op, strict=lowering.options.strict)
        lowering.launch(Dispatch(impl, {"x": x, "dy": dy, "dw": dw}))
    return dw


def _for_any_size(op: WeightsGradient, options: Options, arrays: Sequence[Any]) -> list[np.ndarray]:
    node = weights_problem(with_input(op, np.moveaxis(arrays[0], -1, 1).shape), strict=options.strict)
    return [_runner(node, options, get_num_threads()).run(None, *arrays)]


@lru_cache(maxsize=512)
def _runner(node: Node, options: Options, threads: int) -> Runner:
    return Runner(options.select(node), None)


@lowers(ChannelSums)
def _channel_sums(lowering: Lowering, op: ChannelSums) -> View:
    y, size = View.allocate(op.y.shape, op.y.dtype), op.y.dtype.itemsize
    images, chunks, results, channels = y.shape
    shape, pixel = (images, chunks, channels), channels * size
    order = (*(axis for axis in range(op.operands[0].ndim) if axis != op.axis), op.axis)
    views = [y.along(2, at, 1).restrided(shape, (*y.strides[:2], size)) for at in range(results)]
    for x in op.operands[:2]:
        strides = (chunks * op.pixels * pixel, op.pixels * pixel, size)
        views.append(lowering.dense(lowering.view(x), order).restrided(shape, strides))
    views += [lowering.dense(lowering.view(x)).restrided(shape, (pixel, 0, size)) for x in op.operands[2:]]
    views, cost = loop_nest(views, (0, 1, 2), whole_rows=True), min(example(op.pixels), 16)
    lowering.loop(channel_sums_rows, y.dtype, (op.kind,), views, (op.pixels, pixel), cost=max(cost, 1))
    return y
