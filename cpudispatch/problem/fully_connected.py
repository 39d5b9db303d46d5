"""`FullyConnectedNode`: a layer that oneDNN calls an inner product."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Self

import numpy as np

from ..base.arguments import (
    Shape,
    as_bool,
    as_shape,
)
from ..errors import ArgumentError
from . import notation, sums
from .activation import Activation
from .node import Node


@dataclass(frozen=True, init=False, eq=False, repr=False)
class FullyConnectedNode(Node):
    """A layer with weights `(out, features)`, which flattens all of its input but the batch axis.

    The features are in channels-first order, whatever the layout of the input.

    >>> FullyConnectedNode((8, 512, 7, 7), (4096, 25088)).output_shape
    (8, 4096)
    """

    kind, log_kind = "fc", "inner_product"
    _OPTIONAL = ("output_dtype", "weight_blocks", "zeros")

    input_shape: Shape
    weight_shape: Shape
    weight_dtype: np.dtype
    channels_last: bool
    constant_weights: bool
    dtype: np.dtype
    activation: Activation
    precision: str

    batch: int = field(init=False)
    in_features: int = field(init=False)
    out_features: int = field(init=False)

    def __init__(
        self,
        input_shape: Sequence[int],
        weight_shape: Sequence[int],
        *,
        dtype: Any = "float32",
        weight_dtype: Any = None,
        channels_last: bool = False,
        activation: Activation = None,
        constant_weights: bool = True,
        precision: str | None = None,
        output_dtype: Any = None,
        weight_blocks: str | None = None,
        zeros: float | None = None,
    ) -> None:
        input_shape = as_shape(input_shape, "input_shape")
        weight_shape = as_shape(weight_shape, "weight_shape")
        if len(input_shape) < 2:
            raise ArgumentError(f"input_shape must have a batch axis and features, got {input_shape}")
        features = prod(input_shape[1:])
        if len(weight_shape) != 2 or weight_shape[1] != features:
            raise ArgumentError(
                f"weight_shape must be (out, {features}) for input_shape {input_shape}, got {weight_shape}"
            )
        # Without spatial axes the two layouts are one.
        channels_last = as_bool(channels_last, "channels_last") and len(input_shape) > 2
        vars(self).update(
            input_shape=input_shape,
            weight_shape=weight_shape,
            channels_last=channels_last,
            batch=input_shape[0],
            in_features=features,
            out_features=weight_shape[0],
            out_channels=weight_shape[0],
        )
        self._finish(
            (input_shape, weight_shape, channels_last),
            (input_shape[0], weight_shape[0]),
            dtype=dtype,
            weight_dtype=weight_dtype,
            output_dtype=output_dtype,
            weight_blocks=weight_blocks,
            zeros=zeros,
            precision=precision,
            activation=activation,
            constant_weights=constant_weights,
        )

    @property
    def depth(self) -> int:
        return self.in_features

    def matrices(self, x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The two sides as they are multiplied. A row of the left one is not yet flattened."""
        return np.moveaxis(x, -1, 1) if self.channels_last else x, weights.T

    def _sums(
        self, x: np.ndarray, weights: np.ndarray, work: np.dtype, x_zero: Any, weight_zero: Any
    ) -> sums.Sums:
        return sums.of_matrices(*self.matrices(x, weights), self.output_shape, work, x_zero, weight_zero)

    @property
    def descriptor(self) -> str:
        channels, *size = self.input_shape[1:]
        if self.channels_last:
            *size, channels = self.input_shape[1:]
        if len(size) > len(notation.AXES):
            channels, size = self.in_features, []
        axes = zip(notation.AXES[-len(size) :], size, strict=False)
        spatial = "".join(f"i{axis}{extent}" for axis, extent in axes)
        return f"mb{self.batch}ic{channels}{spatial}oc{self.out_features}"

    @classmethod
    def parse(cls, text: str, options: dict[str, Any]) -> Self | None:
        sizes = notation.read_pairs(text)
        if not sizes or sizes.keys() - notation.INNER_PRODUCT_KEYS:
            return None
        shape = notation.input_shape(sizes, notation.read_axes(sizes, "i"), options)
        return cls(shape, (sizes["oc"], prod(shape[1:])), **cls._own(options))

    @property
    def key_sizes(self) -> str:
        return f"{notation.join(self.input_shape)}:{notation.join(self.weight_shape)}"

    @classmethod
    def parse_key_sizes(cls, text: str, options: dict[str, Any]) -> Self:
        input_shape, weight_shape = map(notation.read_shape, text.split(":"))
        return cls(input_shape, weight_shape, **cls._own(options))

    @property
    def log_layouts(self) -> tuple[str, str, str]:
        axes = len(self.input_shape)
        if axes > 2 + len(notation.AXES):  # the descriptor has folded them into one
            return "ab", "ab", "ab"
        return notation.layout(axes, self.channels_last), notation.layout(axes), "ab"
