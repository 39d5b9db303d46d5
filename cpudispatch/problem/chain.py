"""`ChainNode`: convolutions of which each reads the result of the one before, and nothing else does."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from ..base.arguments import Shape
from ..errors import ArgumentError
from .activation import Activation, zeros_after
from .conv import ConvNode
from .node import Node, OperandSpec

MAX_LINKS = 6  # so that a key stays within its length
MARK = "chain:"


class Link(NamedTuple):
    """One layer, as the arguments of its `ConvNode` that the chain does not give."""

    weight_shape: Sequence[int]
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    activation: Activation = None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ChainNode(Node):
    """Two to six convolutions in a row, over two axes, with channels last and constant weights.

    A link is `(weight_shape, stride, padding, dilation, groups, activation)`, of which the end may be left
    out. `weights` are those of all layers, flattened and joined, and so is `bias`. A `residual` goes into the
    last layer, and `zeros` is about the first one's input.

    >>> node = ChainNode((1, 56, 56, 24), [((144, 24, 1, 1),), ((144, 1, 3, 3), 2, 1, 1, 144, "relu")])
    >>> node.output_shape, node.weight_shape
    ((1, 28, 28, 144), (4752,))
    """

    kind, log_kind = "chain", "convolution_chain"
    _OPTIONAL = ("zeros",)

    input_shape: Shape
    links: tuple[tuple[Any, ...], ...]
    dtype: np.dtype
    residual: bool
    strict: bool
    precision: str

    layers: tuple[ConvNode, ...] = field(init=False)

    def __init__(
        self,
        input_shape: Sequence[int],
        links: Sequence[Sequence[Any]],
        *,
        dtype: Any = "float32",
        residual: bool = False,
        strict: bool = False,
        precision: str | None = None,
        zeros: float | None = None,
    ) -> None:
        layers: list[ConvNode] = []
        shared: dict[str, Any] = {"dtype": dtype, "strict": strict, "precision": precision}
        for number, link in enumerate(checked := _checked(links), 1):
            shape = layers[-1].output_shape if layers else input_shape
            own: dict[str, Any] = link._asdict() | {"residual": residual if number == len(checked) else False}
            own["zeros"] = zeros_after(layers[-1].activation) if layers else zeros
            layers.append(ConvNode(shape, channels_last=True, **own, **shared))
        first, last = layers[0], layers[-1]
        if first.rank != 2 or first.dtype.kind != "f":
            raise ArgumentError(
                f"a chain takes floats with two spatial axes, got {first.dtype} of {first.input_shape}"
            )
        vars(self).update(
            input_shape=first.input_shape,
            links=tuple(map(link_of, layers)),
            layers=tuple(layers),
            weight_shape=(sum(math.prod(layer.weight_shape) for layer in layers),),
            out_channels=last.out_channels,
        )
        fixed: dict[str, Any] = {"weight_dtype": None, "activation": None, "constant_weights": True}
        self._finish(self.layers, last.output_shape, residual=residual, zeros=zeros, **shared, **fixed)

    @property
    def operands(self) -> dict[str, OperandSpec]:
        operands = super().operands
        return operands | {"bias": operands["bias"]._replace(shape=(self.starts("bias")[-1],))}

    def starts(self, operand: str) -> list[int]:
        """Where each layer's part of "weights" or "bias" begins, and then their size."""
        return [0, *itertools.accumulate(math.prod(layer.operands[operand].shape) for layer in self.layers)]

    @property
    def depth(self) -> int:
        return max(layer.depth for layer in self.layers)

    @property
    def flops(self) -> int:
        return sum(layer.flops for layer in self.layers)

    def reference(  # type: ignore[override]
        self, x: np.ndarray, weights: np.ndarray, bias: Any = None, residual: np.ndarray | None = None
    ) -> np.ndarray:
        filters = np.split(weights, self.starts("weights")[1:-1])
        biases = [None] * len(filters) if bias is None else np.split(bias, self.starts("bias")[1:-1])
        for layer, own, offsets in zip(self.layers, filters, biases, strict=True):
            x = layer.reference(
                x, own.reshape(layer.weight_shape), offsets, residual if layer.residual else None
            )
        return x

    @property
    def descriptor(self) -> str:
        """Those of the layers, between slashes, and each with its activation behind an @."""
        return MARK + "/".join(layer.descriptor + _activation_text(layer.activation) for layer in self.layers)

    @property
    def label(self) -> str:
        return MARK + "/".join(layer.label + _activation_text(layer.activation) for layer in self.layers)

    @classmethod
    def parse(cls, text: str, options: dict[str, Any]) -> Self | None:
        if not text.startswith(MARK):
            return None
        layers: list[ConvNode] = []
        for part in text.removeprefix(MARK).split("/"):
            sizes, _, activation = part.partition("@")
            layer = ConvNode.parse(sizes, {"channels_last": True, "activation": _activation_of(activation)})
            if layer is None or (layers and layer.input_shape != layers[-1].output_shape):
                raise ArgumentError(f"{sizes!r} is no convolution of what comes before it")
            layers.append(layer)
        return cls(layers[0].input_shape, list(map(link_of, layers)), **cls._own(options))

    @property
    def log_layouts(self) -> tuple[str, str, str]:
        return "acdb", "a", "acdb"


def link_of(layer: ConvNode) -> tuple[Any, ...]:
    return tuple(getattr(layer, name) for name in Link._fields)


def _checked(links: Any) -> list[Link]:
    try:
        found = [Link(*link) for link in links]
    except TypeError:
        raise ArgumentError(f"each of links must be ({', '.join(Link._fields)}), got {links!r}") from None
    if not 2 <= len(found) <= MAX_LINKS:
        raise ArgumentError(f"a chain has 2 to {MAX_LINKS} links, got {len(found)}")
    return found


def _activation_text(activation: Activation) -> str:
    if activation is None:
        return ""
    return "@" + (activation if isinstance(activation, str) else ":".join(map(str, activation)))


def _activation_of(text: str) -> Any:
    name, *constants = text.split(":")
    try:
        return (name, *map(float, constants)) if constants else name or None
    except ValueError:
        raise ArgumentError(f"{text!r} is no activation") from None
