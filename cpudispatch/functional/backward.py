"""`conv_backward`."""

from typing import Any

import numpy as np

from ..base import arrays, capacity
from ..base.arguments import as_bool
from ..base.dtypes import result_dtype, sum_dtype
from ..dispatch.runner import Runner
from ..dispatch.selection import select_impl
from ..errors import ArgumentError
from ..problem import ConvBackwardDataNode, ConvBackwardWeightsNode, ConvNode, ConvTransposeNode
from .calls import remember

_OPTIONS = ("stride", "padding", "dilation", "groups", "channels_last", "strict", "precision")


def conv_backward(
    x: Any,
    w: Any,
    dy: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    channels_last: bool = False,
    *,
    transposed: bool = False,
    output_padding: Any = 0,
    strict: bool = False,
    precision: str | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `(dx, dw, dbias)`, the gradients of `conv(x, w, bias)` if its output has the gradient `dy`.

    The options are those of `conv`, or with `transposed` those of `conv_transpose`. For one gradient alone,
    select a `ConvBackwardDataNode` or a `ConvBackwardWeightsNode`.

    >>> dx, dw, dbias = conv_backward([[[1.0, 2, 3]]], [[[1.0, 10]]], [[[1.0, 2]]])
    >>> dx.tolist(), dw.tolist(), dbias.tolist()
    ([[[1.0, 12.0, 20.0]]], [[[5.0, 8.0]]], [3.0])
    """
    x, w, dy = arrays.as_array(x, "x"), arrays.as_array(w, "w"), arrays.as_array(dy, "dy")
    options = (
        transposed,
        output_padding,
        stride,
        padding,
        dilation,
        groups,
        channels_last,
        strict,
        precision,
    )
    data, weights = _runners((x.shape, w.shape, dy.shape, x.dtype, w.dtype, dy.dtype), options)
    dtype = data.dtype
    x, w, dy = (capacity.contiguous(array, dtype, name) for array, name in ((x, "x"), (w, "w"), (dy, "dy")))
    return data.run(None, dy, w), weights.run(None, x, dy), _channel_sums(dy, channels_last)


def _channel_sums(dy: np.ndarray, channels_last: bool) -> np.ndarray:
    """An axis at a time, which keeps each running sum short."""
    with np.errstate(all="ignore"):
        sums = dy.sum(1 if channels_last else -1, sum_dtype(dy.dtype, dy.dtype))
        others = tuple(axis for axis in range(sums.ndim) if axis != (sums.ndim - 1 if channels_last else 1))
        return sums.sum(others, np.float64).astype(dy.dtype)


@remember
def _runners(x: Any, w: Any, dy: Any, x_type: Any, w_type: Any, dy_type: Any, *options: Any) -> list[Runner]:
    transposed, output_padding, *rest = options
    named: dict[str, Any] = dict(
        zip(_OPTIONS, rest, strict=True), dtype=result_dtype(result_dtype(x_type, w_type), dy_type)
    )
    if as_bool(transposed, "transposed"):
        layer: Any = ConvTransposeNode(x, w, output_padding=output_padding, constant_weights=False, **named)
    elif np.any(output_padding):
        raise ArgumentError("output_padding needs transposed=True")
    else:
        layer = ConvNode(x, w, constant_weights=False, **named)
    if dy != layer.output_shape:
        raise ArgumentError(f"dy must have the shape of the layer's output, {layer.output_shape}, got {dy}")
    return [
        Runner(select_impl(kind(layer)), None) for kind in (ConvBackwardDataNode, ConvBackwardWeightsNode)
    ]
