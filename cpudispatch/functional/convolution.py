"""`conv` and `conv_transpose`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..base import arrays, capacity
from ..dispatch.names import Name
from ..dispatch.runner import Runner
from ..problem import ConvNode, ConvTransposeNode
from .buckets import ChangingSizes, runner_for
from .calls import remember

_OPTIONS = (
    "stride",
    "padding",
    "dilation",
    "groups",
    "channels_last",
    "activation",
    "strict",
    "precision",
)


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    channels_last: bool = False,
    activation: Any = None,
    residual: Any = None,
    strict: bool = False,
    precision: str | None = None,
    impl: Name | None = None,
    out: Any = None,
) -> np.ndarray:
    """Return `activation(x ⋆ w + bias + residual)`: cross-correlation over 1, 2 or 3 axes, as in PyTorch.

    `x` is `(n, c, *spatial)`, or `(n, *spatial, c)` with `channels_last`. `w` is
    `(out, c // groups, *kernel)`. `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    `strict=True` rules out Winograd and the FFT, `precision` is as in `set_precision`, and `impl` demands an
    implementation by name. The weights are packed at every call. To pack them only once, use
    `select_impl(node).prepare(w, bias)`.

    >>> conv(np.float32([[[1, 2, 3, 4]]]), np.float32([[[1, -1]]]), bias=[3], activation="relu")
    array([[[2., 2., 2.]]], dtype=float32)
    """
    options = (
        impl,
        stride,
        padding,
        dilation,
        groups,
        channels_last,
        activation,
        strict,
        precision,
        padding_mode,
    )
    return _run(ConvNode, x, w, bias, residual, out, options)


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    output_padding: Any = 0,
    channels_last: bool = False,
    activation: Any = None,
    residual: Any = None,
    strict: bool = False,
    precision: str | None = None,
    impl: Name | None = None,
    out: Any = None,
) -> np.ndarray:
    """Return the transposed convolution, with `conv`'s options. `w` is `(c, out // groups, *kernel)`.

    >>> conv_transpose(np.float32([[[1, 2]]]), np.float32([[[1, 10]]]), stride=2)
    array([[[ 1., 10.,  2., 20.]]], dtype=float32)
    """
    options = (
        impl,
        stride,
        padding,
        dilation,
        groups,
        channels_last,
        activation,
        strict,
        precision,
        output_padding,
    )
    return _run(ConvTransposeNode, x, w, bias, residual, out, options)


def _run(
    kind: type, x: Any, w: Any, bias: Any, residual: Any, out: Any, options: tuple[Any, ...]
) -> np.ndarray:
    x, w = arrays.as_array(x, "x"), arrays.as_array(w, "w")
    described = (kind, x.shape, w.shape, x.dtype, w.dtype, bias is not None, residual is not None)
    runner, shortcut = _runner(described, options)
    if shortcut is not None:
        y = runner.new_output() if out is None else out
        if shortcut(y, x, w) if bias is None else shortcut(y, x, w, bias):
            return y
    node = runner.impl.node
    inputs = [capacity.contiguous(x, node.dtype, "x"), capacity.contiguous(w, node.weight_dtype, "w")]
    if bias is not None:
        inputs.append(runner.impl.dense_bias(bias))
    if residual is not None:
        inputs.append(arrays.converted(residual, "residual", runner.shape, runner.dtype))
    return runner.run(out, *inputs)


@remember
def _runner(
    kind: type,
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    x_type: np.dtype,
    w_type: np.dtype,
    has_bias: bool,
    has_residual: bool,
    impl: Name | None,
    *options: Any,
) -> tuple[Runner, Callable[..., bool] | None]:
    own = "padding_mode" if kind is ConvNode else "output_padding"
    named = dict(zip((*_OPTIONS, own), options, strict=True))
    node = kind(
        x_shape,
        w_shape,
        dtype=x_type,
        weight_dtype=w_type,
        residual=has_residual,
        constant_weights=False,
        **named,
    )
    channels = len(x_shape) - 1 if node.channels_last else 1
    changing = ChangingSizes("input_shape", [axis for axis in range(len(x_shape)) if axis != channels])
    runner = runner_for(node, impl, changing, takes_bias=has_bias)
    return runner, None if has_residual else runner.shortcut()
