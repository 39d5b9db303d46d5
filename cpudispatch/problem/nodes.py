"""Nodes: frozen descriptions of a problem, checked and normalised when they are made.

Every node has `input_shape`, `weight_shape`, `output_shape`, `dtype`, `weight_dtype`, `output_dtype`,
`activation`, `residual`, `strict`, `constant_weights` and `flops`, so generic code can treat them alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from math import prod
from typing import Any, TypeAlias

import numpy as np

from ..base.arguments import (
    MAX_ELEMENTS,
    MAX_STEP,
    Padding,
    Shape,
    as_bool,
    as_int,
    as_padding,
    as_shape,
    check_elements,
    is_sequence,
    per_axis,
)
from ..base.dtypes import as_dtype, is_8bit, result_dtype
from ..errors import ArgumentError
from .activation import Activation, as_activation, clip_bounds

PerAxis: TypeAlias = int | Sequence[int]
PaddingLike: TypeAlias = int | str | Sequence[int | Sequence[int]]


@dataclass(frozen=True, init=False, eq=False)
class _Node:
    """What all nodes share. Constructors fill `vars(self)`, which is the fast way into a frozen record.

    A field with `init=False` follows from the arguments, and `dataclasses.replace` works it out afresh.
    """

    dtype: np.dtype
    activation: Activation
    output_dtype: np.dtype = field(init=False, repr=False)
    output_shape: Shape = field(init=False, repr=False)
    # Everything that decides the result or the choice of kernel. Nodes are equal when this is.
    _identity: tuple[Any, ...] = field(init=False, repr=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Node) and type(other) is type(self) and other._identity == self._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        arguments = {item.name: getattr(self, item.name) for item in fields(self) if item.init}
        # The shapes say most, so they go before the fields inherited from this class.
        names = [*list(arguments)[2:], "dtype", "activation"]
        plain = {name: v.name if isinstance(v, np.dtype) else v for name, v in arguments.items()}
        return f"{type(self).__name__}({', '.join(f'{name}={plain[name]!r}' for name in names)})"

    def _set_types(self, dtype: Any, weight_dtype: Any, weight_name: str, activation: Any) -> tuple[Any, ...]:
        """Set the types and the activation, and return them for the identity."""
        dtype = as_dtype(dtype, "dtype")
        weight_dtype = dtype if weight_dtype is None else as_dtype(weight_dtype, weight_name)
        output_dtype = result_dtype(dtype, weight_dtype)
        if activation is not None:
            activation = as_activation(activation)
        if activation is not None and output_dtype.kind in "iubc":
            # 8-bit operands may yet be given a scale, which makes the result a float.
            scalable = is_8bit(dtype) and is_8bit(weight_dtype)
            if not scalable and (output_dtype.kind in "bc" or clip_bounds(activation) is None):
                raise ArgumentError(f"activation {activation!r} is not defined for {output_dtype} results")
        vars(self).update(
            dtype=dtype, weight_dtype=weight_dtype, output_dtype=output_dtype, activation=activation
        )
        return dtype, weight_dtype, activation


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _Convolution(_Node):
    """What a convolution and a transposed one share."""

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

    rank: int = field(init=False, repr=False)
    batch: int = field(init=False, repr=False)
    in_channels: int = field(init=False, repr=False)
    out_channels: int = field(init=False, repr=False)
    input_size: Shape = field(init=False, repr=False)
    output_size: Shape = field(init=False, repr=False)
    kernel_size: Shape = field(init=False, repr=False)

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

    def _finish(
        self,
        axes: list[tuple[int, tuple[int, int], int]],
        stride: Shape,
        out_channels: int,
        types: tuple[Any, ...],
        residual: Any,
        strict: Any,
        constant_weights: Any,
    ) -> None:
        """Set what remains, from each axis's (output size, padding, dilation)."""
        size, padding, dilation = zip(*axes, strict=True)
        shape = (self.batch, *size, out_channels) if self.channels_last else (self.batch, out_channels, *size)
        residual = as_bool(residual, "residual")
        strict = as_bool(strict, "strict")
        constant_weights = as_bool(constant_weights, "constant_weights")
        # The output's size stands in for the end padding, of which a stride may leave a part unread.
        # So the layer in a log, which prints no end padding, equals the layer in the program.
        leading = tuple([before for before, _ in padding])
        reach = tuple([(taps - 1) * gap for taps, gap in zip(self.kernel_size, dilation, strict=True)])
        geometry = (size, stride, leading, reach, self.groups)
        switches = (self.channels_last, residual, strict, constant_weights)
        vars(self).update(
            stride=stride,
            padding=padding,
            dilation=dilation,
            residual=residual,
            strict=strict,
            constant_weights=constant_weights,
            out_channels=out_channels,
            output_size=size,
            output_shape=check_elements(shape, "the output"),
            _identity=(self.input_shape, self.weight_shape, geometry, types, switches),
        )


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ConvNode(_Convolution):
    """A convolution (a cross-correlation, as in PyTorch and ONNX) over 1, 2 or 3 spatial axes.

    The input is `(n, c, *spatial)`, or `(n, *spatial, c)` with `channels_last`. In either layout the
    weights are `(out, in // groups, *kernel)`. `strict` admits only kernels that add up the plain
    products. `constant_weights` says that packing the weights is paid once.

    >>> ConvNode((1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3).output_shape
    (1, 64, 112, 112)
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        weight_shape: Sequence[int],
        stride: PerAxis = 1,
        padding: PaddingLike = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        dtype: Any = "float32",
        weight_dtype: Any = None,
        channels_last: bool = False,
        activation: Activation = None,
        residual: bool = False,
        strict: bool = False,
        constant_weights: bool = True,
    ) -> None:
        self._set_operands(input_shape, weight_shape, groups, channels_last)
        self._check_channels(self.weight_shape[1] * self.groups)
        strides = per_axis(stride, "stride", self.rank, 1)
        dilations = per_axis(dilation, "dilation", self.rank, 1)
        pads = as_padding(padding, self.rank)

        axes = []
        for axis, size in enumerate(self.input_size):
            taps, step = self.kernel_size[axis], strides[axis]
            span = (taps - 1) * dilations[axis] + 1
            same = max((-(-size // step) - 1) * step + span - size, 0)
            pair = pads[axis] if pads else _split(same)
            padded = size + pair[0] + pair[1]
            # "same" keeps an empty axis empty. So do its numbers, by which a node is copied and written down.
            stays_empty = size == 0 and padded == same
            if span > padded and not stays_empty:
                raise ArgumentError(
                    f"the kernel is larger than the padded input on spatial axis {axis}: weight_shape "
                    f"{self.weight_shape} with dilation {dilations} spans {span}, but input_shape "
                    f"{self.input_shape} with padding {pair} has {padded}"
                )
            outputs = 0 if stays_empty else (padded - span) // step + 1
            axes.append((outputs, pair, dilations[axis] if taps > 1 else 1))

        types = self._set_types(dtype, weight_dtype, "weight_dtype", activation)
        self._finish(axes, strides, self.weight_shape[0], types, residual, strict, constant_weights)

    @property
    def flops(self) -> int:
        """Multiplications plus additions of the direct algorithm, taps on the padding included."""
        return 2 * self.batch * prod(self.output_size) * prod(self.weight_shape)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ConvTransposeNode(_Convolution):
    """A transposed convolution, with weights `(in, out // groups, *kernel)`; otherwise as `ConvNode`.

    `padding` is cut from the output and `output_padding` is added to its end. With "same" the output is
    `stride` times the input.

    >>> ConvTransposeNode((1, 8, 14, 14), (8, 4, 3, 3), stride=2, padding=1, output_padding=1).output_shape
    (1, 4, 28, 28)
    """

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
            pair = pads[axis] if pads else _split(span + extras[axis] - step)
            length = (size - 1) * step + span + extras[axis] - pair[0] - pair[1]
            if size == 0 or length < 1:
                raise ArgumentError(
                    f"input_shape {self.input_shape} with weight_shape {self.weight_shape} and "
                    f"padding {pair} leaves no output on spatial axis {axis}"
                )
            axes.append((length, pair, gap if taps > 1 or extras[axis] >= step else 1))

        vars(self).update(output_padding=tuple(extras))
        types = self._set_types(dtype, weight_dtype, "weight_dtype", activation)
        out_channels = self.weight_shape[1] * self.groups
        self._finish(axes, strides, out_channels, types, residual, strict, constant_weights)

    @property
    def flops(self) -> int:
        """Multiplications plus additions: every input meets every tap once."""
        return 2 * self.batch * prod(self.input_size) * prod(self.weight_shape)


def _split(total: int) -> tuple[int, int]:
    """Share out "same" padding. An odd one goes to the end, as in ONNX's SAME_UPPER."""
    before = total // 2
    return before, as_int(total - before, "padding 'same'", 0, MAX_STEP)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class GemmNode(_Node):
    """The product of an `m` by `k` and a `k` by `n` matrix, for each index of `batch`.

    `input_shape` and `weight_shape` are the shapes of the two sides as stored, with the transposes
    applied. A constant right side is one matrix, shared by the whole batch and packed once.

    >>> GemmNode(128, 3072, 768, transpose_b=True).weight_shape
    (3072, 768)
    """

    m: int
    n: int
    k: int
    rhs_dtype: np.dtype
    is_rhs_constant: bool
    batch: Shape
    transpose_a: bool
    transpose_b: bool
    residual: bool

    input_shape: Shape = field(init=False, repr=False)
    weight_shape: Shape = field(init=False, repr=False)
    weight_dtype: np.dtype = field(init=False, repr=False)
    constant_weights: bool = field(init=False, repr=False)
    strict: bool = field(init=False, repr=False)

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        *,
        dtype: Any = "float32",
        rhs_dtype: Any = None,
        is_rhs_constant: bool = False,
        batch: PerAxis = (),
        transpose_a: bool = False,
        transpose_b: bool = False,
        activation: Activation = None,
        residual: bool = False,
    ) -> None:
        m = as_int(m, "m", 0, MAX_ELEMENTS)
        n = as_int(n, "n", 0, MAX_ELEMENTS)
        k = as_int(k, "k", 0, MAX_ELEMENTS)
        batch = as_shape(batch if is_sequence(batch) else (batch,), "batch")
        constant = as_bool(is_rhs_constant, "is_rhs_constant")
        transpose_a = as_bool(transpose_a, "transpose_a")
        transpose_b = as_bool(transpose_b, "transpose_b")
        residual = as_bool(residual, "residual")
        types = self._set_types(dtype, rhs_dtype, "rhs_dtype", activation)
        left = (k, m) if transpose_a else (m, k)
        right = (n, k) if transpose_b else (k, n)
        vars(self).update(
            m=m,
            n=n,
            k=k,
            rhs_dtype=self.weight_dtype,
            is_rhs_constant=constant,
            batch=batch,
            transpose_a=transpose_a,
            transpose_b=transpose_b,
            residual=residual,
            input_shape=check_elements(batch + left, "the left side"),
            weight_shape=check_elements(right if constant else batch + right, "the right side"),
            output_shape=check_elements((*batch, m, n), "the output"),
            constant_weights=constant,
            strict=False,
            _identity=(m, n, k, batch, types, constant, transpose_a, transpose_b, residual),
        )

    @property
    def flops(self) -> int:
        """Multiplications plus additions."""
        return 2 * prod(self.output_shape) * self.k


@dataclass(frozen=True, init=False, eq=False, repr=False)
class FullyConnectedNode(_Node):
    """A layer with weights `(out, features)`, which flattens all of its input but the batch axis.

    The features are in channels-first order, whatever the layout of the input.

    >>> FullyConnectedNode((8, 512, 7, 7), (4096, 25088)).output_shape
    (8, 4096)
    """

    input_shape: Shape
    weight_shape: Shape
    weight_dtype: np.dtype
    channels_last: bool
    constant_weights: bool

    batch: int = field(init=False, repr=False)
    in_features: int = field(init=False, repr=False)
    out_features: int = field(init=False, repr=False)
    residual: bool = field(init=False, repr=False)
    strict: bool = field(init=False, repr=False)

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
        constant_weights = as_bool(constant_weights, "constant_weights")
        types = self._set_types(dtype, weight_dtype, "weight_dtype", activation)
        vars(self).update(
            input_shape=input_shape,
            weight_shape=weight_shape,
            channels_last=channels_last,
            constant_weights=constant_weights,
            batch=input_shape[0],
            in_features=features,
            out_features=weight_shape[0],
            output_shape=check_elements((input_shape[0], weight_shape[0]), "the output"),
            residual=False,
            strict=False,
            _identity=(input_shape, weight_shape, types, channels_last, constant_weights),
        )

    @property
    def flops(self) -> int:
        """Multiplications plus additions."""
        return 2 * self.batch * prod(self.weight_shape)


Node: TypeAlias = ConvNode | ConvTransposeNode | GemmNode | FullyConnectedNode
