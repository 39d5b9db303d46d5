"""`ConvBackwardDataNode` and `ConvBackwardWeightsNode`: the two gradients of a convolution."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from ..base.dtypes import is_half, sum_dtype
from ..errors import ArgumentError, ArgumentTypeError
from .conv import ConvNode
from .conv_transpose import MARK, ConvTransposeNode
from .convolution import Convolution
from .node import Node, OperandSpec

_Slices = tuple[slice, ...]


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ConvBackward(Node):
    """A gradient of `forward`, in its layout and type, from the gradient `dy` of its output."""

    log_kind = "convolution"
    LAST_PARAMETERS: ClassVar[dict[str, str]] = {"out": ""}

    forward: Convolution

    def __init__(self, forward: Convolution) -> None:
        raise NotImplementedError

    def _set_forward(self, forward: Any, result: str, **fixed: Any) -> None:
        if not isinstance(forward, Convolution):
            raise ArgumentTypeError(f"forward must be a ConvNode or a ConvTransposeNode, got {forward!r}")
        if forward.dtype != forward.weight_dtype or not (forward.dtype.kind == "f" or is_half(forward.dtype)):
            raise ArgumentError(
                f"a gradient needs an input and weights of one float type, "
                f"got {forward.dtype} and {forward.weight_dtype}"
            )
        if forward.activation is not None:
            raise ArgumentError(
                f"a gradient needs a layer without an activation, got {forward.activation!r}: "
                f"multiply dy by its derivative first"
            )
        if forward.has_borders:
            raise ArgumentError(
                f"a gradient needs a layer padded with zeros, got padding_mode {forward.padding_mode!r}"
            )
        fixed["padding_mode"] = "zeros"  # all are alike where there is no padding
        forward = forward.with_options(residual=False, zeros=None, **fixed)
        shared = ("input_shape", "weight_shape", "out_channels", "channels_last", "log_kind")
        vars(self).update({name: getattr(forward, name) for name in shared}, forward=forward)
        self._finish(
            (forward,),
            getattr(forward, result),
            dtype=forward.dtype,
            weight_dtype=None,
            activation=None,
            constant_weights=forward.constant_weights,
            strict=forward.strict,
            precision=forward.precision,
        )

    def with_options(self, **options: Any) -> Self:
        """The gradient of the layer with these options."""
        options |= {"activation": None, "weight_dtype": options.get("dtype", self.dtype)}
        return type(self)(self.forward.with_options(**options))

    @property
    def flops(self) -> int:
        return self.forward.flops

    def _grouped(self, array: np.ndarray) -> np.ndarray:
        """An array like the layer's input or output as `(groups, n, *spatial, channels)`, ready for sums."""
        last, groups = self.forward.with_channels_last(array), self.forward.groups
        last = last.astype(sum_dtype(self.dtype, self.dtype), copy=False)
        return np.moveaxis(last.reshape(*last.shape[:-1], groups, last.shape[-1] // groups), -2, 0)

    def _taps(self) -> Iterator[tuple[Any, _Slices, _Slices]]:
        """Each tap, with the parts of the layer's input and of its output that it ties together."""
        layer = self.forward
        along = (layer.overlaps(axis, slice(0, size)) for axis, size in enumerate(layer.output_size))
        for overlap in itertools.product(*along):
            tap, inputs, outputs = zip(*overlap, strict=True)
            yield tap, inputs, outputs

    @property
    def descriptor(self) -> str:
        return self.forward.descriptor

    @property
    def label(self) -> str:
        return f"{self.log_propagation}:{self.forward.label}"

    @classmethod
    def parse(cls, text: str, options: dict[str, Any]) -> Self | None:
        mark, _, sizes = text.partition(":")
        return cls.parse_key_sizes(sizes, options) if mark == cls.log_propagation else None

    @property
    def key_sizes(self) -> str:
        return MARK * self.forward.is_transposed + self.descriptor

    @classmethod
    def parse_key_sizes(cls, text: str, options: dict[str, Any]) -> Self | None:
        layer = ConvTransposeNode.parse(text, options) or ConvNode.parse(text, options)
        return cls(layer) if layer else None

    @property
    def log_layouts(self) -> tuple[str, str, str]:
        return self.forward.log_layouts

    def log_notes(self, impl_name: str) -> list[str]:
        return self.forward.log_notes(impl_name)


def _matrices(grouped: np.ndarray) -> np.ndarray:
    """A row for each pixel."""
    return grouped.reshape(len(grouped), prod(grouped.shape[1:-1]), grouped.shape[-1])


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ConvBackwardDataNode(ConvBackward):
    """The gradient of a layer's input: `select_impl(node).prepare(w)(dy)` is `dx`.

    `forward` is a `ConvNode` or a `ConvTransposeNode` of one float type, without an activation.

    >>> ConvBackwardDataNode(ConvNode((1, 3, 8, 8), (16, 3, 3, 3), stride=2)).output_shape
    (1, 3, 8, 8)
    """

    kind, log_propagation = "conv_backward_data", "backward_data"

    def __init__(self, forward: Convolution) -> None:
        self._set_forward(forward, "input_shape")

    @property
    def operands(self) -> dict[str, OperandSpec]:
        return {
            "dy": OperandSpec(self.forward.output_shape, self.dtype),
            "weights": OperandSpec(self.weight_shape, self.dtype),
            "dx": OperandSpec(self.output_shape, self.dtype, "write"),
        }

    @property
    def depth(self) -> int:
        return self.out_channels // self.forward.groups * prod(self.forward.kernel_size)

    @cached_property
    def adjoint(self) -> Convolution | None:
        """The layer that makes `dx` of `dy` with the same weights, if a node describes it."""
        layer = self.forward
        arguments: dict[str, Any] = layer.arguments | {"input_shape": layer.output_shape}
        with suppress(ArgumentError):
            if isinstance(layer, ConvTransposeNode):
                ends = zip(layer.padding, arguments.pop("output_padding"), strict=True)
                arguments["padding"] = [(before, max(after - extra, 0)) for (before, after), extra in ends]
                found: Convolution = ConvNode(**arguments)
            else:
                axes = zip(layer.input_size, layer.padding, layer.kernel_size, layer.dilation, strict=True)
                room = [size + sum(pair) - (taps - 1) * gap - 1 for size, pair, taps, gap in axes]
                unread = [size % stride for size, stride in zip(room, layer.stride, strict=True)]
                found = ConvTransposeNode(**arguments, output_padding=unread)
            return found if found.output_shape == self.output_shape else None
        return None

    def reference(self, dy: np.ndarray, weights: np.ndarray) -> np.ndarray:  # type: ignore[override]
        dx, dy = np.zeros(self.output_shape, sum_dtype(self.dtype, self.dtype)), self._grouped(dy)
        sums, filters = self._grouped(dx), self.forward.filters(weights.astype(dx.dtype, copy=False))
        with np.errstate(all="ignore"):
            for tap, inputs, outputs in self._taps():
                part = sums[:, :, *inputs]
                part += (_matrices(dy[:, :, *outputs]) @ filters[..., *tap].swapaxes(1, 2)).reshape(
                    part.shape
                )
            return dx.astype(self.dtype, copy=False)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ConvBackwardWeightsNode(ConvBackward):
    """The gradient of a layer's weights: `select_impl(node).prepare()(x, dy)` is `dw`.

    `forward` is a `ConvNode` or a `ConvTransposeNode` of one float type, without an activation.

    >>> ConvBackwardWeightsNode(ConvNode((1, 3, 8, 8), (16, 3, 3, 3), stride=2)).output_shape
    (16, 3, 3, 3)
    """

    kind, log_propagation = "conv_backward_weights", "backward_weights"

    def __init__(self, forward: Convolution) -> None:
        self._set_forward(forward, "weight_shape", constant_weights=False)

    @property
    def operands(self) -> dict[str, OperandSpec]:
        return {
            "x": OperandSpec(self.input_shape, self.dtype),
            "dy": OperandSpec(self.forward.output_shape, self.dtype),
            "dw": OperandSpec(self.output_shape, self.dtype, "write"),
        }

    @property
    def depth(self) -> int:
        layer = self.forward
        return layer.batch * prod(layer.input_size if layer.is_transposed else layer.output_size)

    def reference(self, x: np.ndarray, dy: np.ndarray) -> np.ndarray:  # type: ignore[override]
        x, dy = self._grouped(x), self._grouped(dy)
        dw = np.zeros(self.output_shape, x.dtype)
        with np.errstate(all="ignore"):
            for tap, inputs, outputs in self._taps():
                sums = _matrices(x[:, :, *inputs]).swapaxes(1, 2) @ _matrices(dy[:, :, *outputs])
                self.forward.filters(dw)[..., *tap] = sums
            return dw.astype(self.dtype, copy=False)
