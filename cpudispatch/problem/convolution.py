"""What a convolution and a transposed one share: their checks, their reference and their descriptor.

The reference is one matrix product per filter tap. It makes no padded copy, so padding takes no memory.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from ..base.arguments import MAX_STEP, Padding, Shape, as_bool, as_int, as_shape
from ..base.symbols import upper
from ..errors import ArgumentError
from . import notation
from .activation import Activation
from .node import Node
from .sums import Sums, boxes, centred

# Others log a 1-D convolution as a 2-D one of height 1. This says that ours really has two axes.
TWO_AXES = "rank:2"


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Convolution(Node):
    """A `ConvNode` or a `ConvTransposeNode`."""

    is_transposed: ClassVar[bool]
    _OPTIONAL: ClassVar[tuple[str, ...]] = ("output_dtype",)

    input_shape: Shape
    weight_shape: Shape
    stride: Shape
    padding: Padding
    dilation: Shape
    groups: int
    weight_dtype: np.dtype
    channels_last: bool
    residual: bool
    strict: bool
    constant_weights: bool
    dtype: np.dtype
    activation: Activation
    precision: str

    rank: int = field(init=False)
    batch: int = field(init=False)
    in_channels: int = field(init=False)
    input_size: Shape = field(init=False)
    output_size: Shape = field(init=False)
    kernel_size: Shape = field(init=False)

    def _set_operands(self, input_shape: Any, weight_shape: Any, groups: Any, channels_last: Any) -> None:
        input_shape = as_shape(input_shape, "input_shape")
        weight_shape = as_shape(weight_shape, "weight_shape")
        channels_last = as_bool(channels_last, "channels_last")
        if not 3 <= len(input_shape) <= 5:
            raise ArgumentError(
                f"input_shape must have a batch axis, a channel axis and 1 to 3 spatial axes, "
                f"got {input_shape}"
            )
        if len(weight_shape) != len(input_shape):
            raise ArgumentError(
                f"weight_shape {weight_shape} must have as many axes as input_shape {input_shape}"
            )
        if 0 in weight_shape[2:]:
            raise ArgumentError(f"weight_shape {weight_shape} has a kernel axis of size 0")
        vars(self).update(
            input_shape=input_shape,
            weight_shape=weight_shape,
            groups=as_int(groups, "groups", 1, MAX_STEP),
            channels_last=channels_last,
            rank=len(input_shape) - 2,
            batch=input_shape[0],
            in_channels=input_shape[-1 if channels_last else 1],
            input_size=input_shape[1:-1] if channels_last else input_shape[2:],
            kernel_size=weight_shape[2:],
        )

    def _check_channels(self, expected: int) -> None:
        if self.in_channels != expected:
            raise ArgumentError(
                f"input_shape {self.input_shape} has {self.in_channels} channels "
                f"(channels_last={self.channels_last}), but weight_shape {self.weight_shape} "
                f"with groups={self.groups} needs {expected}"
            )
        if self.weight_shape[0] % self.groups:
            raise ArgumentError(
                f"groups={self.groups} must divide the first axis of weight_shape {self.weight_shape}"
            )

    @staticmethod
    def _split(total: int) -> tuple[int, int]:
        """Share out "same" padding. An odd one goes to the end, as in ONNX's SAME_UPPER."""
        before = total // 2
        return before, as_int(total - before, "padding 'same'", 0, MAX_STEP)

    def _set_axes(
        self, axes: list[tuple[int, tuple[int, int], int]], stride: Shape, out_channels: int
    ) -> tuple[tuple[Any, ...], Shape]:
        """From each axis's (output size, padding, dilation). Returns the identity and the output's shape."""
        size, padding, dilation = zip(*axes, strict=True)
        vars(self).update(
            stride=stride, padding=padding, dilation=dilation, out_channels=out_channels, output_size=size
        )
        # The output's size stands in for the end padding, of which a stride may leave a part unread.
        # So the layer in a log, which prints no end padding, equals the layer in the program.
        leading = tuple([before for before, _ in padding])
        reach = tuple([(taps - 1) * gap for taps, gap in zip(self.kernel_size, dilation, strict=True)])
        shape = (self.batch, *size, out_channels) if self.channels_last else (self.batch, out_channels, *size)
        geometry = (size, stride, leading, reach, self.groups, self.channels_last)
        return (self.input_shape, self.weight_shape, geometry), shape

    @property
    def depth(self) -> int:
        return self.in_channels // self.groups * prod(self.kernel_size)

    @property
    def has_borders(self) -> bool:
        """Whether there is padding that repeats the input, and so is not zeros."""
        return self.padding_mode != "zeros" and any(upper(side) for pair in self.padding for side in pair)

    def with_channels_last(self, array: np.ndarray) -> np.ndarray:
        """A view of an array of the input's or the output's shape."""
        return array if self.channels_last else np.moveaxis(array, 1, -1)

    def filters(self, weights: np.ndarray) -> np.ndarray:
        """The weights as `(groups, inputs, outputs, *kernel)`."""
        grouped = weights.reshape(self.groups, len(weights) // self.groups, *weights.shape[1:])
        return grouped if self.is_transposed else grouped.swapaxes(1, 2)

    def _sums(
        self, x: np.ndarray, weights: np.ndarray, work: np.dtype, x_zero: Any, weight_zero: Any
    ) -> Sums:
        x, weights = self.with_channels_last(x), self.filters(weights)
        groups, inputs, outputs = weights.shape[:3]
        if np.size(weight_zero) > 1:
            weight_zero = np.reshape(weight_zero, (groups, 1, outputs))
        filters = centred(np.moveaxis(weights, (0, 1, 2), (-3, -2, -1)), work, weight_zero)

        for index in boxes((self.batch, *self.output_size), max(self.in_channels, self.out_channels)):
            images, *box = index
            total = np.zeros([part.stop - part.start for part in index] + [self.out_channels], work)
            for overlap in itertools.product(*(self.overlaps(axis, part) for axis, part in enumerate(box))):
                tap, source, target = zip(*overlap, strict=True)
                pixels = centred(x[images, *source], work, x_zero)
                rows = pixels.reshape(prod(pixels.shape[:-1]), groups, inputs)
                if inputs == 1:
                    products = rows * filters[tap][:, 0]
                else:
                    products = (rows.swapaxes(0, 1) @ filters[tap]).swapaxes(0, 1)
                total[:, *target] += products.reshape(*pixels.shape[:-1], self.out_channels)
            yield index, total

    def overlaps(self, axis: int, part: slice) -> Iterator[tuple[int, Any, slice]]:
        """For each tap of an axis that reaches this part of the output: (tap, inputs, places in the part).

        A tap ties position p of one side to `p * stride + offset` of the other: from output to input in a
        convolution, and from input to output in a transposed one.
        """
        stride, forward = self.stride[axis], not self.is_transposed
        whole_input = slice(0, self.input_size[axis])
        dense, strided = (part, whole_input) if forward else (whole_input, part)
        for tap in range(self.kernel_size[axis]):
            offset = tap * self.dilation[axis] - self.padding[axis][0] - strided.start
            first = max(dense.start, -(offset // stride))
            last = min(dense.stop - 1, (strided.stop - strided.start - 1 - offset) // stride)
            if first <= last:
                run = slice(first - dense.start, last - dense.start + 1)
                steps = slice(first * stride + offset, last * stride + offset + 1, stride)
                yield (tap, steps, run) if forward else (tap, run, steps)

    @property
    def descriptor(self) -> str:
        groups = f"g{self.groups}" if self.groups > 1 else ""
        parts = [f"{groups}mb{self.batch}", f"ic{self.in_channels}oc{self.out_channels}"]
        for index, axis in enumerate(notation.AXES[-self.rank :]):
            taps = self.kernel_size[index]
            values = (
                self.input_size[index],
                self.output_size[index],
                taps,
                self.stride[index],
                self.dilation[index] - 1 if taps > 1 else 0,
                self.padding[index][0],
            )
            pairs = zip(notation.AXIS_LETTERS, values, strict=True)
            parts.append("".join(f"{key}{axis}{value}" for key, value in pairs))
        return "_".join(parts)

    @property
    def label(self) -> str:
        text = re.sub(r"s[dhw]1(?![0-9])|d[dhw]0", "", self.descriptor)
        if not any(map(any, self.padding)):
            text = re.sub("p[dhw]0", "", text)
        parts = text.split("_")
        axes = {re.sub("[dhw](?=[0-9])", "", part) for part in parts[2:]}
        return "_".join(parts[:3] if len(axes) == 1 else parts)

    @classmethod
    def _from_sizes(cls, sizes: dict[str, int], options: dict[str, Any]) -> Self:
        axes = notation.read_axes(sizes, "ik")
        if not axes:
            raise ArgumentError("a convolution needs a spatial axis, such as ih56kh3")
        groups, inputs, outputs = sizes.get("g", 1), sizes["ic"], sizes["oc"]
        if inputs % groups or outputs % groups:
            raise ArgumentError(f"g{groups} must divide both ic{inputs} and oc{outputs}")
        whole, grouped = (inputs, outputs) if cls.is_transposed else (outputs, inputs)
        padding, dilation, extra = zip(*map(cls._read_axis, axes), strict=True)
        arguments = {
            "input_shape": notation.input_shape(sizes, axes, options),
            "weight_shape": (whole, grouped // groups, *(axis["k"] for axis in axes)),
            "stride": [axis.get("s", 1) for axis in axes],
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
            "output_padding": extra,
        }
        node = cls(**cls._own(options | arguments))
        for axis, length in zip(axes, node.output_size, strict=True):
            if axis.get("o", length) != length:
                raise ArgumentError(
                    f"an output of {axis['o']} is too small for its input, which gives {length}"
                )
        return node

    @staticmethod
    def _read_axis(axis: dict[str, int]) -> tuple[tuple[int, int], int, int]:
        """The padding, dilation and output padding that a descriptor's axis implies."""
        raise NotImplementedError

    @property
    def log_layouts(self) -> tuple[str, str, str]:
        image = notation.layout(self.rank + 2, self.channels_last)
        return image, notation.layout(self.rank + 2 + (self.groups > 1)), image

    def log_notes(self, impl_name: str) -> list[str]:
        method = next((word for word in ("winograd", "fft") if word in impl_name), "direct")
        algorithm = f"alg:{self.log_kind}_{method}"
        return [algorithm, TWO_AXES] if self.rank == 2 and self.input_size[0] == 1 else [algorithm]
