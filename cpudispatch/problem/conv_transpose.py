"""`ConvTransposeNode`: a transposed convolution, which oneDNN calls a deconvolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

from ..base.arguments import (
    PaddingLike,
    PerAxis,
    Shape,
    as_padding,
    per_axis,
)
from ..errors import ArgumentError
from . import notation
from .activation import Activation
from .convolution import Convolution

MARK = "deconv:"  # in front of a descriptor, which would otherwise be a convolution's


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ConvTransposeNode(Convolution):
    """A transposed convolution, with weights `(in, out // groups, *kernel)`; otherwise as `ConvNode`.

    `padding` is cut from the output and `output_padding` is added to its end. With "same" the output is
    `stride` times the input.

    >>> ConvTransposeNode((1, 8, 14, 14), (8, 4, 3, 3), stride=2, padding=1, output_padding=1).output_shape
    (1, 4, 28, 28)
    """

    kind, log_kind, is_transposed = "deconv", "deconvolution", True

    output_padding: Shape

    def __init__(
        self,
        input_shape: Sequence[int],
        weight_shape: Sequence[int],
        stride: PerAxis = 1,
        padding: PaddingLike = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        output_padding: PerAxis = 0,
        dtype: Any = "float32",
        weight_dtype: Any = None,
        channels_last: bool = False,
        activation: Activation = None,
        residual: bool = False,
        strict: bool = False,
        constant_weights: bool = True,
        precision: str | None = None,
        output_dtype: Any = None,
    ) -> None:
        self._set_operands(input_shape, weight_shape, groups, channels_last)
        self._check_channels(self.weight_shape[0])
        strides = per_axis(stride, "stride", self.rank, 1)
        dilations = per_axis(dilation, "dilation", self.rank, 1)
        extras = list(per_axis(output_padding, "output_padding", self.rank, 0))
        pads = as_padding(padding, self.rank)

        axes = []
        for axis, size in enumerate(self.input_size):
            taps, step, gap = self.kernel_size[axis], strides[axis], dilations[axis]
            if extras[axis] >= max(step, gap):
                raise ArgumentError(
                    f"output_padding {output_padding} must be less than stride {strides} "
                    f"or dilation {dilations}"
                )
            span = (taps - 1) * gap + 1
            if pads is None:
                extras[axis] = max(extras[axis], step - span)
            pair = pads[axis] if pads else self._split(span + extras[axis] - step)
            length = (size - 1) * step + span + extras[axis] - pair[0] - pair[1]
            if size == 0 or length < 1:
                raise ArgumentError(
                    f"input_shape {self.input_shape} with weight_shape {self.weight_shape} and "
                    f"padding {pair} leaves no output on spatial axis {axis}"
                )
            axes.append((length, pair, gap if taps > 1 or extras[axis] >= step else 1))

        vars(self).update(output_padding=tuple(extras))
        self._finish(
            *self._set_axes(axes, strides, self.weight_shape[1] * self.groups),
            dtype=dtype,
            weight_dtype=weight_dtype,
            output_dtype=output_dtype,
            precision=precision,
            activation=activation,
            constant_weights=constant_weights,
            residual=residual,
            strict=strict,
        )

    @property
    def flops(self) -> int:
        """Multiplications plus additions: every input meets every tap once."""
        return 2 * self.batch * prod(self.input_size) * prod(self.weight_shape)

    @property
    def label(self) -> str:
        return MARK + super().label

    @classmethod
    def parse(cls, text: str, options: dict[str, Any]) -> Self | None:
        return cls.parse_key_sizes(text.removeprefix(MARK), options) if text.startswith(MARK) else None

    @classmethod
    def parse_key_sizes(cls, text: str, options: dict[str, Any]) -> Self | None:
        sizes = notation.read_pairs(text)
        return cls._from_sizes(sizes, options) if sizes else None

    @staticmethod
    def _read_axis(axis: dict[str, int]) -> tuple[tuple[int, int], int, int]:
        """A descriptor shows output padding only as less end padding."""
        stride, dilation = axis.get("s", 1), axis.get("d", 0) + 1
        if "o" not in axis:
            return (axis.get("p", 0),) * 2, dilation, 0
        total = (axis["i"] - 1) * stride + (axis["k"] - 1) * dilation + 1 - axis["o"]
        before = axis.get("p", max(total // 2, 0))
        net = total - before
        after = before if net <= before < net + stride else max(net, 0)
        if axis["k"] == 1:
            dilation = after - net + 1  # it moves no tap, but must exceed the output padding
        return (before, after), dilation, after - net
