"""`ConvNode`: a convolution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..base.arguments import (
    PaddingLike,
    PerAxis,
    as_padding,
    per_axis,
)
from ..base.symbols import most
from ..errors import ArgumentError
from . import notation
from .activation import Activation
from .borders import as_padding_mode, padding_sources
from .convolution import Convolution


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ConvNode(Convolution):
    """A convolution (a cross-correlation, as in PyTorch and ONNX) over 1, 2 or 3 spatial axes.

    The input is `(n, c, *spatial)`, or `(n, *spatial, c)` with `channels_last`. In either layout the
    weights are `(out, in // groups, *kernel)`. `strict` admits only kernels that add up the plain
    products. `constant_weights` says that packing the weights is paid once. `zeros` is the share of the
    input that is expected to be zero: it guides the choice of kernel, and with 0 no zeros are looked for.
    `padding_mode` is "zeros", "reflect", "replicate" or "circular", as in PyTorch.

    >>> ConvNode((1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3).output_shape
    (1, 64, 112, 112)
    """

    kind, log_kind, is_transposed = "conv", "convolution", False
    _OPTIONAL = ("output_dtype", "zeros")

    padding_mode: str

    def __init__(
        self,
        input_shape: Sequence[int],
        weight_shape: Sequence[int],
        stride: PerAxis = 1,
        padding: PaddingLike = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        padding_mode: str = "zeros",
        dtype: Any = "float32",
        weight_dtype: Any = None,
        channels_last: bool = False,
        activation: Activation = None,
        residual: bool = False,
        strict: bool = False,
        constant_weights: bool = True,
        precision: str | None = None,
        output_dtype: Any = None,
        zeros: float | None = None,
    ) -> None:
        self._set_operands(input_shape, weight_shape, groups, channels_last)
        self._check_channels(self.weight_shape[1] * self.groups)
        strides = per_axis(stride, "stride", self.rank, 1)
        dilations = per_axis(dilation, "dilation", self.rank, 1)
        pads = as_padding(padding, self.rank)
        vars(self).update(padding_mode=as_padding_mode(padding_mode))

        axes = []
        for axis, size in enumerate(self.input_size):
            taps, step = self.kernel_size[axis], strides[axis]
            span = (taps - 1) * dilations[axis] + 1
            same = most((-(-size // step) - 1) * step + span - size, 0)
            pair = pads[axis] if pads else self._split(same)
            padded = size + pair[0] + pair[1]
            # "same" keeps an empty axis empty. So do its numbers, by which a node is copied and written down.
            stays_empty = size == 0 and padded == same
            if span > padded and not stays_empty:
                raise ArgumentError(
                    f"the kernel is larger than the padded input on spatial axis {axis}: weight_shape "
                    f"{self.weight_shape} with dilation {dilations} spans {span}, but input_shape "
                    f"{self.input_shape} with padding {pair} has {padded}"
                )
            if padding_mode != "zeros" and size == 0 and not stays_empty:
                raise ArgumentError(
                    f"padding_mode {padding_mode!r} has nothing to repeat: spatial axis {axis} of "
                    f"input_shape {self.input_shape} is empty"
                )
            outputs = 0 if stays_empty else (padded - span) // step + 1
            axes.append((outputs, pair, dilations[axis] if taps > 1 else 1))

        identity, output_shape = self._set_axes(axes, strides, self.weight_shape[0])
        self._finish(
            (*identity, self.padding_mode),
            output_shape,
            dtype=dtype,
            weight_dtype=weight_dtype,
            output_dtype=output_dtype,
            precision=precision,
            activation=activation,
            constant_weights=constant_weights,
            residual=residual,
            strict=strict,
            zeros=zeros,
        )

    @property
    def arguments(self) -> dict[str, Any]:
        arguments = super().arguments
        if self.padding_mode == "zeros":
            del arguments["padding_mode"]
        return arguments

    def overlaps(self, axis: int, part: slice) -> Iterator[tuple[int, Any, slice]]:
        """With borders every tap reaches all outputs. Its inputs are then one axis of an open mesh."""
        if not self.has_borders:
            yield from super().overlaps(axis, part)
            return
        starts = np.arange(part.start, part.stop) * self.stride[axis] - self.padding[axis][0]
        for tap in range(self.kernel_size[axis]):
            places = (starts + tap * self.dilation[axis]).reshape(-1, *[1] * (self.rank - 1 - axis))
            yield tap, padding_sources(places, self.input_size[axis], self.padding_mode), slice(None)

    @classmethod
    def parse(cls, text: str, options: dict[str, Any]) -> Self | None:
        sizes = notation.read_pairs(text)
        return cls._from_sizes(sizes, options) if sizes.keys() - notation.INNER_PRODUCT_KEYS else None

    @staticmethod
    def _read_axis(axis: dict[str, int]) -> tuple[tuple[int, int], int, int]:
        """End padding is implied; of those that fit, we prefer the symmetric one."""
        stride, dilation = axis.get("s", 1), axis.get("d", 0) + 1
        if "o" not in axis:
            return (axis.get("p", 0),) * 2, dilation, 0
        total = (axis["o"] - 1) * stride + (axis["k"] - 1) * dilation + 1 - axis["i"]
        before = axis.get("p", max(total // 2, 0))
        least = total - before
        return (before, before if least <= before < least + stride else max(least, 0)), dilation, 0
