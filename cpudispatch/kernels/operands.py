"""Where a node's operands lie in a call: the references and strides that a family's steps are given."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..problem import Node

# A ref (see `runtime.program`), or a dense array that stands for its address.
Ref = int | np.ndarray


@dataclass(frozen=True)
class Quantization:
    """What an 8-bit node's sums are centred and scaled by. 0 stands for a zero point of 0, or for no scale.

    With `scale` the bias is float32. So are the output and the residual, unless the node's output has 8 bits.
    Such a node needs `scale` and `requantization`.
    """

    input_zero_point: Ref = 0  # one value of the input's type
    weight_zero_point: Ref = 0  # an int32 for each output channel
    scale: Ref = 0  # a float32 for each output channel
    input_scale: Ref = 0  # one float32, a further factor of `scale`
    requantization: Ref = 0  # four float32; see `problem.sums.requantized`
    sum_bias: Ref = 0  # an int32 for each output channel, which is added before the scale
    bounds: Ref = 0  # two float32, between which the scaled sums of an 8-bit output are made whole at once


class Strides(SimpleNamespace):
    """The strides, in bytes, of those of a node's operands that are views, by their names.

    A product's have a dense last axis, and a batch axis of an input may have stride 0. A residual lies like
    `y`. A convolution gets only the views that its family `takes`. Attention takes any for what it reads.
    """

    x: tuple[int, ...] | None = None
    weights: tuple[int, ...] | None = None  # only for a right side that is not constant
    y: tuple[int, ...] | None = None

    def of(self, name: str) -> tuple[int, ...] | None:
        """None for a dense operand."""
        return vars(self).get(name)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(vars(self).items()))


def is_given(ref: Ref) -> bool:
    """Tell whether an operand is there."""
    return isinstance(ref, np.ndarray) or ref != 0


def after(ref: Ref, offset: int) -> Ref:
    """The place `offset` bytes further on. An array for a ref is one of bytes."""
    return ref[offset:] if isinstance(ref, np.ndarray) else ref + offset


class Operands(SimpleNamespace):
    """Where a node's operands are: a `Ref` under each name. One that is written overlaps no other."""

    bias: Ref = 0
    residual: Ref = 0
    workspace: int = 0  # aligned to a cache line
    tally: Ref = 0  # for a profile: an int64, to which the count of products that were skipped is added
    quantization = Quantization()
    strides = Strides()

    @staticmethod
    def of(node: Node, refs: Mapping[str, Any], workspace: int, strides: Strides) -> "Operands":
        """`refs` has the operands that are given, and beside them any fields of `Quantization`."""
        own = {name: refs.get(name, 0) for name in node.operands}
        quantization = Quantization(**{name: ref for name, ref in refs.items() if name not in own})
        return Operands(**own, workspace=workspace, quantization=quantization, strides=strides)

    def replace(self, **changes: Any) -> "Operands":
        return Operands(**vars(self) | changes)
