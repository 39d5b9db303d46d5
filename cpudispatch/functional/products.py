"""`matmul`, `linear` and `quantized_matmul`. Views are multiplied where they lie, by their strides."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..base import arrays, capacity
from ..base.dtypes import as_dtype, is_8bit
from ..dispatch import quantization
from ..dispatch.names import Name
from ..dispatch.runner import Runner
from ..dispatch.selection import demand_impl
from ..errors import ArgumentError, ArgumentTypeError
from ..kernels.operands import Strides
from ..problem import GemmNode
from ..problem.block_format import BlockFormat
from ..problem.quantized_weights import QuantizedWeights
from .buckets import ChangingSizes, runner_for
from .calls import remember

# A smaller `a @ a.T` gains less from one triangle than finding that out takes.
_LEAST_GRAM_ELEMENTS, _LEAST_GRAM_SIDE = 2048, 32


def matmul(
    a: Any, b: Any, *, precision: str | None = None, impl: Name | None = None, out: Any = None
) -> np.ndarray:
    """Return the matrix product, with `numpy.matmul`'s shapes and broadcasting.

    float16 and bfloat16 are summed in float32 and rounded once. Two 8-bit integers give the exact int32.
    To pack a constant right side only once, use `select_impl(GemmNode(..., is_rhs_constant=True))`.

    >>> matmul(np.float32([[1, 2], [3, 4]]), np.float32([1, 10]))
    array([21., 43.], dtype=float32)
    """
    a, b = arrays.as_array(a, "a"), arrays.as_array(b, "b")
    described = a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype
    is_gram = a.size >= _LEAST_GRAM_ELEMENTS and impl is None and _is_transpose(a, b)
    call = (_gram_call if is_gram else _call)(described, (impl, precision))
    return call.run(out, a, b)


def _is_transpose(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether `b` is `a.T`, in the same memory."""
    is_alike = (
        a.ndim == 2 and a.strides == b.strides[::-1] and a.shape == b.shape[::-1] and a.dtype == b.dtype
    )
    return is_alike and len(a) >= _LEAST_GRAM_SIDE and a.ctypes.data == b.ctypes.data


def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: Any = None,
    precision: str | None = None,
    impl: Name | None = None,
    out: Any = None,
) -> np.ndarray:
    """Return `activation(x @ w.T + bias)` over the last axis of `x`. `w` is `(out, features)`.

    It may come from `quantize_weights`.

    >>> linear(np.float32([1, 2]), np.float32([[3, 4], [-5, 0]]), [1, 1], activation="relu")
    array([12.,  0.], dtype=float32)
    """
    x, w = arrays.as_array(x, "x"), w if isinstance(w, QuantizedWeights) else arrays.as_array(w, "w")
    if len(w.shape) != 2 or x.shape[-1:] != w.shape[1:]:
        raise ArgumentError(
            f"w must be (out, features) and x must be (..., features), got w {w.shape} and x {x.shape}"
        )
    if isinstance(w, QuantizedWeights):
        runner = _for_blocks(
            (x.shape, x.dtype, w.shape, w.blocks), (impl, precision, activation, bias is not None)
        )
        others = () if bias is None else (runner.impl.dense_bias(bias),)
        node = runner.impl.node
        return runner.run(
            out, capacity.contiguous(x, node.dtype, "x").reshape(node.input_shape), w.stored, *others
        )
    return _fused(x, w.T, bias, activation, {}, precision, impl, out)


def quantized_matmul(
    a: Any,
    b: Any,
    *,
    a_zero_point: Any = 0,
    b_zero_point: Any = 0,
    scale: Any = None,
    bias: Any = None,
    precision: str | None = None,
    impl: Name | None = None,
    out: Any = None,
) -> np.ndarray:
    """Return `(a - a_zero_point) @ (b - b_zero_point) + bias` of 8-bit integers, exactly, in int32.

    With `scale` the result is `scale * sum + bias` in float32. `b_zero_point` and `scale` are a scalar or
    one value for each column, and `bias` has one for each column. Shapes are those of `matmul`.

    >>> quantized_matmul(np.uint8([[255, 255]]), np.int8([[127], [127]]), a_zero_point=5)
    array([[63500]], dtype=int32)
    """
    a, b = arrays.as_array(a, "a"), arrays.as_array(b, "b")
    for name, array in (("a", a), ("b", b)):
        if not is_8bit(array.dtype):
            raise ArgumentTypeError(f"{name} must have type uint8 or int8, got {array.dtype}")
    values, names = (a_zero_point, b_zero_point, scale), ("a_zero_point", "b_zero_point", "scale")
    given = quantization.checked((a.dtype, b.dtype), b.shape[-1] if b.ndim > 1 else 1, values, names)
    return _fused(a, b, bias, None, given, precision, impl, out)


def _fused(
    a: np.ndarray,
    b: np.ndarray,
    bias: Any,
    activation: Any,
    given: dict[str, np.ndarray],
    precision: str | None,
    impl: Name | None,
    out: Any,
) -> np.ndarray:
    options = (impl, precision, activation, bias is not None, tuple(given))
    call = _call((a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype), options)
    others = list(given.values())
    if bias is not None:
        bias = call.runner.impl.dense_bias(bias, is_scaled="scale" in given)
        others.insert(0, bias)
    quantization.check_range(call.runner.impl.node, given, bias)
    return call.run(out, a, b, *others)


@remember
def _for_blocks(
    x_shape: tuple[int, ...],
    x_type: np.dtype,
    w_shape: tuple[int, ...],
    blocks: BlockFormat,
    impl: Name | None,
    precision: str | None,
    activation: Any,
    has_bias: bool,
) -> Runner:
    """A float input gives its own type, and any other is multiplied as float32."""
    dtype = as_dtype(x_type, "the type of x")
    dtype = np.dtype(np.float32) if dtype.kind in "iub" else dtype
    node = GemmNode(
        prod(x_shape[:-1]),
        *w_shape,
        dtype=dtype,
        rhs_dtype=np.float32 if dtype.kind == "c" else dtype,
        is_rhs_constant=True,
        transpose_b=True,
        activation=activation,
        precision=precision,
        weight_blocks=str(blocks),
    )
    return Runner(demand_impl(node, impl), None, takes_bias=has_bias, shape=(*x_shape[:-1], w_shape[0]))


class _Side(NamedTuple):
    """An operand as a stack of matrices, as the kernels will see it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    needs_copy: bool

    @staticmethod
    def of(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, name: str) -> "_Side":
        native = as_dtype(dtype, f"the type of {name}")
        size = native.itemsize
        if len(shape) == 1:
            is_usable = strides[0] == size
            shape, strides = ((1, *shape), (0, size)) if name == "a" else ((*shape, 1), (size, size))
        else:
            is_usable = any(n > 1 and step == size for n, step in zip(shape[-2:], strides[-2:], strict=True))
        if is_usable and dtype.isnative and 0 not in shape:
            return _Side(shape, strides, native, False)
        return _Side(shape, tuple(size * prod(shape[i + 1 :]) for i in range(len(shape))), native, True)

    def swapped(self) -> "_Side":
        """Each matrix transposed."""
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    @property
    def is_transposed(self) -> bool:
        """Whether it is the columns that are dense, rather than the rows."""
        return self.shape[-1] > 1 and self.strides[-1] != self.dtype.itemsize

    @property
    def is_turned(self) -> bool:
        """Whether it is the transpose of one dense matrix."""
        return self.is_transposed and self.strides == (
            self.dtype.itemsize,
            self.shape[0] * self.dtype.itemsize,
        )

    def stacked(self) -> "_Side":
        """As one tall matrix, if all of its rows are equally far apart."""
        axes = [(n, step) for n, step in zip(self.shape[:-1], self.strides[:-1], strict=True) if n != 1]
        if any(outer[1] != inner[0] * inner[1] for outer, inner in pairwise(axes)):
            return self
        row = axes[-1][1] if axes else 0
        return self._replace(shape=(prod(self.shape[:-1]), self.shape[-1]), strides=(row, self.strides[-1]))

    def stored_strides(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """The strides of the shape that a node with this batch gives the operand."""
        own = [step * (n != 1) for n, step in zip(self.shape[:-2], self.strides[:-2], strict=True)]
        matrix = (self.swapped() if self.is_transposed else self).strides[-2:]
        return (*[0] * (len(batch) - len(own)), *own, *matrix)


@dataclass(frozen=True)
class _Call:
    """How the operands of one combination of shapes, strides and types are multiplied."""

    runner: Runner
    sides: tuple[_Side, _Side]  # of a and b
    is_mirrored: bool  # whether the node is the product of b's transpose and a's
    strides: Strides
    is_direct: bool  # whether the runner takes the user's arrays as they are
    shortcut: Callable[..., bool] | None
    turns: tuple[bool, bool]  # whether the shortcut, which takes dense arrays, gets a side's transpose

    def run(self, out: Any, a: np.ndarray, b: np.ndarray, *others: np.ndarray) -> np.ndarray:
        if self.shortcut is not None:
            y = self.runner.new_output() if out is None else out
            if self.shortcut(y, a.T if self.turns[0] else a, b.T if self.turns[1] else b, *others):
                return y
        return self.runner.run(out, *((a, b) if self.is_direct else self.operands(a, b)), *others)

    def operands(self, a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
        """The runner's two inputs."""
        given = [
            capacity.contiguous(x, side.dtype, "an operand") if side.needs_copy else x
            for x, side in zip((a, b), self.sides, strict=True)
        ]
        a, b = reversed(given) if self.is_mirrored else given
        if self.runner.impl.is_native:
            return [a, b]
        node = self.runner.impl.node
        views = (a, node.input_shape, self.strides.x), (b, node.weight_shape, self.strides.weights)
        # By way of plain bytes, since `as_strided` cannot describe every type.
        return [as_strided(x.view(f"V{x.itemsize}"), shape, steps).view(x.dtype) for x, shape, steps in views]


def _new_call(
    a_shape: tuple[int, ...],
    a_strides: tuple[int, ...],
    a_type: np.dtype,
    b_shape: tuple[int, ...],
    b_strides: tuple[int, ...],
    b_type: np.dtype,
    impl: Name | None,
    precision: str | None,
    activation: Any = None,
    has_bias: bool = False,
    quantized: tuple[str, ...] = (),
    is_own: bool = False,
    *,
    is_gram: bool = False,
) -> _Call:
    shape = _result_shape(a_shape, b_shape)
    a, b = sides = _Side.of(a_shape, a_strides, a_type, "a"), _Side.of(b_shape, b_strides, b_type, "b")
    if prod(b.shape[:-2]) == 1:
        b = b._replace(shape=b.shape[-2:], strides=b.strides[-2:])
        a = a if a.is_transposed else a.stacked()
    # A transposed matrix times a vector is the vector times the matrix as it lies, with the same bytes out.
    is_mirrored = a.is_transposed and b.shape[-1] == 1 and not (has_bias or quantized)
    if is_mirrored:
        a, b = b.swapped(), a.swapped()
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.shape[:-2] or b.shape[:-2] else ()
    node = GemmNode(
        a.shape[-2],
        b.shape[-1],
        a.shape[-1],
        dtype=a.dtype,
        rhs_dtype=b.dtype,
        batch=batch,
        transpose_a=a.is_transposed,
        transpose_b=b.is_transposed,
        activation=activation,
        precision=precision,
    )
    if is_gram and node.dtype.kind in "fV" and not node.may_round:
        node = node.with_options(symmetric=True)
    if not quantized:
        quantization.check_range(node, {})
    strides = Strides(x=a.stored_strides(batch), weights=b.stored_strides(batch))
    changing = None if batch or a.is_transposed or node.symmetric else ChangingSizes("m")
    runner = runner_for(
        node,
        impl,
        changing,
        is_own=is_own,
        shape=shape,
        takes_bias=has_bias,
        takes=quantized,
        strides=strides,
    )
    is_direct = runner.impl.is_native and not (is_mirrored or sides[0].needs_copy or sides[1].needs_copy)
    turns = len(a_shape) == 2 and sides[0].is_turned, len(b_shape) == 2 and sides[1].is_turned
    shapes = (shape[::-1] if turn else shape for shape, turn in zip((a_shape, b_shape), turns, strict=True))
    shortcut = runner.shortcut(*shapes) if is_direct else None
    return _Call(runner, sides, is_mirrored, strides, is_direct, shortcut, turns)


_call, _gram_call = remember(_new_call), remember(partial(_new_call, is_gram=True))


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise ArgumentError(f"a and b must each have at least one axis, got shapes {a} and {b}")
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise ArgumentError(f"a of shape {a} has {a[-1]} columns, but b of shape {b} has {depth} rows")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ArgumentError(f"the batch axes of a {a} and b {b} do not broadcast together") from None
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
