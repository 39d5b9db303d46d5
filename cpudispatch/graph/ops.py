"""The operations of a graph. They are few: a model's many operators are composed from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..base.dtypes import dtype_name
from ..kernels.ops.formula import Term as Term
from .tensors import Tensor

_QUANTIZATION = ("input_zero_point", "weight_zero_point", "scale", "sum_bias", "bounds", "requantization")


class Origin(NamedTuple):
    """The node of the user's model that an operation came from."""

    name: str
    operator: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """`origins` lists the node that the operation stands for, then those fused into it."""

    origins: tuple[Origin, ...]
    y: Tensor

    @property
    def has_effect(self) -> bool:
        """Whether it must run even if nothing reads its result."""
        return False

    @property
    def inputs(self) -> Sequence[Tensor]:
        raise NotImplementedError

    @property
    def outputs(self) -> Sequence[Tensor]:
        return (self.y,)


@dataclass(frozen=True, eq=False, kw_only=True)
class Unary(Op):
    x: Tensor

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.x,)


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer(Op):
    """`activation(x ∗ weights + bias + residual)`: the operations that go through `select_impl`.

    An 8-bit layer may have zero points, and a `scale` that makes its result a float, or with `requantization`
    8 bits again. These mean what they do in `kernels.family.Quantization`.
    """

    x: Tensor
    weights: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: Any = None
    input_zero_point: Tensor | None = None  # a scalar of the input's type
    weight_zero_point: Tensor | None = None  # int32
    scale: Tensor | None = None
    sum_bias: Tensor | None = None
    bounds: Tensor | None = None
    requantization: Tensor | None = None

    @property
    def quantization(self) -> dict[str, Tensor]:
        return {name: tensor for name in _QUANTIZATION if (tensor := getattr(self, name))}

    @property
    def inputs(self) -> Sequence[Tensor]:
        return [*filter(None, (self.x, self.weights, self.bias, self.residual)), *self.quantization.values()]

    @property
    def channel_axis(self) -> int:
        """Of the result."""
        return 1 if isinstance(self, Conv) else self.y.ndim - 1

    @property
    def has_constant_weights(self) -> bool:
        return self.weights.constant is not None and (self.bias is None or self.bias.constant is not None)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Layer):
    """A convolution; a transposed one if `output_padding` is given."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...] | None = None
    padding_mode: str = "zeros"


@dataclass(frozen=True, eq=False, kw_only=True)
class MatMul(Layer):
    """`x @ weights`. The weights are one matrix, or have the same batch axes as `x`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Op):
    """The last term of `formula`, at every position of the broadcast operands."""

    operands: tuple[Tensor, ...]
    formula: tuple[Term, ...]

    @property
    def inputs(self) -> Sequence[Tensor]:
        return self.operands

    @property
    def function(self) -> str | None:
        """The function applied to the operands, until fusion makes a longer formula of it."""
        return self.formula[0].function if len(self.formula) == 1 else None


def single_function(function: str, operands: Sequence[Tensor], y: Tensor, origins: tuple[Origin, ...]) -> Op:
    """The operation `y = function(*operands)`."""
    term = Term(function, tuple(range(len(operands))), dtype_name(y.dtype))
    return Elementwise(origins=origins, y=y, operands=tuple(operands), formula=(term,))


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Unary):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Expand(Unary):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(Unary):
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Unary):
    starts: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Pad(Op):
    x: Tensor
    fill: Tensor
    padding: tuple[tuple[int, int], ...]

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.x, self.fill)


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Op):
    parts: tuple[Tensor, ...]
    axis: int

    @property
    def inputs(self) -> Sequence[Tensor]:
        return self.parts


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Op):
    x: Tensor
    indices: Tensor
    axis: int

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.x, self.indices)


@dataclass(frozen=True, eq=False, kw_only=True)
class GatherElements(Op):
    """`numpy.take_along_axis`. Along the other axes, `indices` may be shorter than `x`."""

    x: Tensor
    indices: Tensor
    axis: int

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.x, self.indices)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scatter(Op):
    """`x`, with the `rows` in the places along its first axis that `indices` lists. The last for one wins.

    With `in_place`, `x` is a dense input that the caller wants changed, and that nothing else reads.
    """

    x: Tensor
    indices: Tensor
    rows: Tensor
    in_place: bool = False

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.x, self.indices, self.rows)


@dataclass(frozen=True, eq=False, kw_only=True)
class LookUp(Op):
    """The entry of a table of 256 bytes for each byte of `x`."""

    x: Tensor
    table: Tensor

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.x, self.table)


class Taps(NamedTuple):
    """The inputs that each output position along an axis reads: `first + step * range(count)`.

    `runs` has `(first, count)` for each position, as int64. `weights` has a row for each: a factor for each
    tap, or one for their sum. No count is above `most`.
    """

    runs: Tensor
    most: int
    step: int = 1
    weights: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Window(Unary):
    """Combines neighbours, one axis after another: pools and interpolation are separable.

    `combine` is "max", "sum" (one weight for each position) or "blend" (one for each tap).
    """

    combine: str
    taps: dict[int, Taps]

    @property
    def inputs(self) -> Sequence[Tensor]:
        return [self.x, *(table for t in self.taps.values() for table in (t.runs, t.weights) if table)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Unary):
    """`combine` is "sum", "mean", "max" or "min". The reduced axes stay, with length 1."""

    combine: str
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Extremes(Unary):
    """The lowest and the highest of all elements, which are floats. The lowest is NaN if any is."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Locate(Unary):
    """Where along `axis` the first, or the last, "max" or "min" is. That axis stays, with length 1."""

    combine: str
    axis: int
    last: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class RunningSum(Unary):
    axis: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(Unary):
    axis: int
    log: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerNorm(Op):
    """Zero mean and unit variance along the last axis, then `* scale + bias`. An RMS norm does not centre."""

    x: Tensor
    epsilon: float
    centres: bool = True
    scale: Tensor | None = None
    bias: Tensor | None = None
    extremes: Tensor | None = None  # a second result: the `Extremes` of each row of the first

    @property
    def inputs(self) -> Sequence[Tensor]:
        return [item for item in (self.x, self.scale, self.bias) if item is not None]

    @property
    def outputs(self) -> Sequence[Tensor]:
        return (self.y, self.extremes) if self.extremes else (self.y,)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sizes(Op):
    """An int64 tensor that holds these sizes."""

    values: tuple[int, ...]

    @property
    def inputs(self) -> Sequence[Tensor]:
        return ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Table(Op):
    """`function(*arguments)`, an array that follows from sizes alone. It is made before the steps run."""

    function: Callable[..., np.ndarray]
    arguments: tuple[Any, ...]

    @property
    def inputs(self) -> Sequence[Tensor]:
        return ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Trim(Op):
    """The first `count` rows of `x`. This gives the late symbol `y.shape[0]` its value."""

    x: Tensor
    count: Tensor

    @property
    def has_effect(self) -> bool:
        return True

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.x, self.count)


@dataclass(frozen=True, eq=False, kw_only=True)
class Foreign(Op):
    """Something that only Python can do: `function` maps the input arrays to the output arrays."""

    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    function: Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

    @property
    def inputs(self) -> Sequence[Tensor]:
        return self.operands

    @property
    def outputs(self) -> Sequence[Tensor]:
        return self.results
