"""Adds operations to a graph, and works out and checks their shapes on the way.

A shape that does not fit raises ValueError. Kernels trust the shapes that pass here. Sizes may be symbolic,
and the checks then leave guards. An operation that cannot take a late size raises `Undecided`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.dtypes import is_half
from ..base.symbols import (
    Range,
    Undecided,
    current_scope,
    is_late,
    is_symbolic,
    remembered_in_scope,
    shallow,
    surely_equal,
    symbol,
    upper,
)
from ..planning.signature import MAX_SIZE_LIST
from . import ops
from . import shape_arithmetic as arithmetic
from .limits import check_fits_memory
from .problems import conv_problem
from .tensors import Shape, Tensor, constant, derived, is_one, is_zero, literal, resized

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
COMPARISONS = ("less", "less_equal", "equal", "is_nan")
# What estimates assume for a size that depends on data.
USUAL_LATE_SIZE = 256

# Arithmetic that is put off when all operands are constant, such as BatchNorm's scale / sqrt(variance).
_FOLDED: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "cast": np.asarray,
    "equal": np.equal,
    "where": np.where,
}


class Span(NamedTuple):
    """`length` positions along an axis. Unlike a `range`, it may hold sizes."""

    start: int
    length: int
    step: int = 1

    def as_range(self) -> range:
        return range(self.start, self.start + self.length * self.step, self.step)


class GraphBuilder:
    """Set `origin` to the model's node before adding the operations that stand for it."""

    def __init__(self) -> None:
        self.ops: list[ops.Op] = []
        self.origin = ops.Origin("", "")
        self._fractions: dict[Tensor, arithmetic.Fraction] = {}
        self._reshaped: dict[Tensor, Tensor] = {}
        self._widened: dict[Tensor, Tensor] = {}
        self._made: dict[Any, Any] = {}

    def add(self, kind: type[ops.Op], shape: Shape, dtype: np.dtype, /, **fields: Any) -> Tensor:
        """Add an operation with one result. Its operands must have been checked."""
        y = new_tensor(shape, dtype)
        self.ops.append(kind(origins=(self.origin,), y=y, **fields))
        return y

    def once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(self, *arguments)`, for what every layer of a network would add anew, such as a mask."""
        key = (function, *arguments)
        if key not in self._made:
            self._made[key] = function(self, *arguments)
        return self._made[key]

    def abandon(self, start: int) -> None:
        """Give up what was added from `ops[start]` on. A graph itself drops the rest, which is unread."""
        self.ops[start:] = [op for op in self.ops[start:] if not isinstance(op, ops.Trim)]

    # What is made from sizes

    def sizes(self, values: Any, dtype: np.dtype = INT64) -> Tensor:
        """A tensor that holds a size, a tuple of them, or an array of objects."""
        if not isinstance(values, np.ndarray):
            is_list = isinstance(values, tuple | list)
            values = arithmetic.objects(values if is_list else [values], (len(values),) if is_list else ())
        values = arithmetic.mapped(shallow, values)
        flat = tuple(values.flat)
        if not is_symbolic(flat):
            return constant(values.astype(dtype))
        y = Tensor(values.shape, INT64, formulas=values)
        self.ops.append(ops.Sizes(origins=(self.origin,), y=y, values=flat))
        if dtype == INT64:
            return y
        converted = Tensor(values.shape, dtype, formulas=values)
        self.ops.append(ops.single_function("cast", [y], converted, (self.origin,)))
        return converted

    def table(self, function: Callable[..., Any], shape: Shape, dtype: np.dtype, *arguments: Any) -> Tensor:
        """`function(*arguments)` in NumPy, with the values of the sizes among the arguments.

        It is a constant if there are none, and is otherwise computed for each new shape, so keep it to about
        a row or a column. The function must be the same object every time, and the arguments hashable.
        """
        require_early(*shape, arguments)
        check_fits_memory(shape, dtype)
        if not is_symbolic((shape, arguments)):
            return derived(function, shape, dtype, *arguments)
        return self.once(GraphBuilder._new_table, function, shape, dtype, arguments)

    def _new_table(self, function: Any, shape: Shape, dtype: np.dtype, arguments: Any) -> Tensor:
        return self.add(ops.Table, shape, dtype, function=function, arguments=arguments)

    def zeros(self, shape: Shape, dtype: np.dtype) -> Tensor:
        return self.expand(literal(0, dtype), shape)

    def arange(self, length: int, start: int = 0, step: int = 1, dtype: np.dtype = INT64) -> Tensor:
        if is_late((length, start)):  # no table can be made before the call
            counts = self.add(
                ops.RunningSum, (length,), INT64, x=self.expand(literal(step, INT64), (length,)), axis=0
            )
            return self.cast(self.apply("add", counts, start - step), dtype)
        return self.table(np.arange, (length,), dtype, start, start + length * step, step)

    def trim(self, x: Tensor, count: Tensor) -> Tensor:
        """The first rows of `x`, as many as the int64 `count` says in the call. That is a new late size."""
        room = x.shape[0]
        if is_late(room) or not is_symbolic(room):
            limit = upper(room)
        else:
            limit = next(4**power for power in range(6, 32) if room <= 4**power)
        length = symbol("count")
        current_scope().declare(length, Range(0, limit, min(limit, USUAL_LATE_SIZE), None))
        return self.add(ops.Trim, (length, *x.shape[1:]), x.dtype, x=x, count=count)

    # Arithmetic

    def apply(self, function: str, *operands: Tensor | float, dtype: np.dtype | None = None) -> Tensor:
        """An elementwise function of broadcast operands. Numbers and sizes take the last tensor's type."""
        common = [item.dtype for item in operands if isinstance(item, Tensor)][-1]
        tensors = [item if isinstance(item, Tensor) else self._number(item, common) for item in operands]
        if any(item.dtype != common for item in tensors[function == "where" :]):
            raise ValueError(f"operands must have one type, got {', '.join(str(t.dtype) for t in tensors)}")
        shape = broadcast(*(item.shape for item in tensors))
        if dtype is None:
            dtype = BOOL if function in COMPARISONS else common
        is_foldable = function in _FOLDED and (function != "div" or dtype.kind == "f")
        if is_foldable and all(item.constant for item in tensors):
            return derived(_FOLDED[function], shape, dtype, *tensors)
        if tensors[0] in self._fractions:
            known = arithmetic.rounded(function, self._fractions[tensors[0]], dtype)
        else:
            known = arithmetic.folded(function, tensors, dtype)
        if known is not None:
            return self.sizes(known, dtype)
        y = new_tensor(shape, dtype)
        self.ops.append(ops.single_function(function, tensors, y, (self.origin,)))
        if fraction := arithmetic.as_fraction(function, tensors):
            self._fractions[y] = fraction
        return y

    def _number(self, value: Any, dtype: np.dtype) -> Tensor:
        return self.sizes(value, dtype) if is_symbolic(value) else literal(value, dtype)

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        for same in (x, self.unwidened(x)):
            if same.dtype == dtype:
                return same
        y = self.apply("cast", x, dtype=dtype)
        if is_half(x.dtype) and dtype == np.float32:
            self._widened[y] = x
        return y

    def unwidened(self, x: Tensor) -> Tensor:
        """The half-precision tensor that this is a cast of, or else itself."""
        return self._widened.get(x, x)

    def conv(self, x: Tensor, weights: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
        """A convolution, with the geometry and zero points that `ops.Conv` names."""
        require_early(x.shape, weights.shape)
        if weights.size == 0:
            return self._conv_without_channels(x, weights, bias, geometry)
        draft = ops.Conv(origins=(), y=x, x=x, weights=weights, bias=bias, **geometry)
        node = conv_problem(draft, channels_last=False)
        shape = node.output_shape
        if bias is not None and bias.shape != shape[1:2]:
            raise ValueError(f"the bias has shape {bias.shape}, but the weights have {shape[1]} outputs")
        return self.add(ops.Conv, shape, node.output_dtype, x=x, weights=weights, bias=bias, **geometry)

    def _conv_without_channels(
        self, x: Tensor, weights: Tensor, bias: Tensor | None, geometry: Any
    ) -> Tensor:
        """No node describes that, so one with a single channel gives the size of the image."""
        (first, second, *kernel), groups = weights.shape, geometry.get("groups", 1)
        inputs, outputs = (second * groups, first)[:: 1 if geometry.get("output_padding") is None else -1]
        if x.shape[1] != inputs:
            raise ValueError(f"an input of shape {x.shape} does not fit weights of shape {weights.shape}")
        x, weights = Tensor(resized(x.shape, {1: 1}), x.dtype), Tensor((1, 1, *kernel), weights.dtype)
        like = GraphBuilder().conv(x, weights, None, **geometry | {"groups": 1})
        shape = resized(like.shape, {1: outputs})
        if bias is None:
            return self.zeros(shape, like.dtype)
        return self.expand(self.reshape(bias, (outputs, *[1] * len(kernel))), shape)

    def matmul(self, a: Tensor, b: Tensor, *, dtype: np.dtype | None = None, **zero_points: Any) -> Tensor:
        """A product with `numpy.matmul`'s rules for vectors and batches."""
        require_early(a.shape, b.shape)
        if min(a.ndim, b.ndim) == 0 or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
            raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        result_shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
        m = a.shape[-2] if a.ndim > 1 else 1
        k, n = b.shape[-2:] if b.ndim > 1 else (b.size, 1)
        if a.size == 0 or b.size == 0:
            return self.zeros(result_shape, dtype or a.dtype)
        a = self.expand(a, (*batch, m, k))
        b = self.reshape(b, (k, n)) if all(map(is_one, b.shape[:-2])) else self.expand(b, (*batch, k, n))
        y = self.add(ops.MatMul, (*batch, m, n), dtype or a.dtype, x=a, weights=b, **zero_points)
        return self.reshape(y, result_shape)

    def window(self, x: Tensor, combine: str, taps: dict[int, ops.Taps]) -> Tensor:
        require_early(x.shape)
        shape = resized(x.shape, {axis: along.runs.shape[0] for axis, along in taps.items()})
        return self.add(ops.Window, shape, x.dtype, x=x, combine=combine, taps=taps) if taps else x

    def reduce(self, x: Tensor, combine: str, axes: Sequence[int]) -> Tensor:
        """Reduce `axes` to length 1."""
        require_early(x.shape)
        axes = tuple(sorted({axis for axis in axes if not is_one(x.shape[axis])}))
        shape = resized(x.shape, dict.fromkeys(axes, 1))
        if any(x.shape[axis] == 0 for axis in axes):
            return self.expand(literal(_of_nothing(combine, x.dtype), x.dtype), shape)
        return self.add(ops.Reduce, shape, x.dtype, x=x, combine=combine, axes=axes) if axes else x

    def extremes(self, x: Tensor) -> list[Tensor]:
        """The lowest and the highest element of a tensor that is not empty, as scalars."""
        require_early(x.shape)
        both = self.add(ops.Extremes, (2,), x.dtype, x=x)
        return [self.reshape(self.slice(both, {0: Span(i, 1, 1)}), ()) for i in range(2)]

    def locate(self, x: Tensor, combine: str, axis: int, *, last: bool) -> Tensor:
        shape = resized(x.shape, {axis: 1})
        return self.add(ops.Locate, shape, INT64, x=x, combine=combine, axis=axis, last=last)

    def softmax(self, x: Tensor, axis: int, *, log: bool) -> Tensor:
        return self.add(ops.Softmax, x.shape, x.dtype, x=x, axis=axis, log=log)

    def foreign(self, function: Any, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Have Python compute `results`, which are new tensors."""
        for result in results:
            check_fits_memory(result.shape, result.dtype)
        op = ops.Foreign(
            origins=(self.origin,),
            y=results[0],
            operands=tuple(operands),
            results=tuple(results),
            function=function,
        )
        self.ops.append(op)

    # Movement

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        shape = tuple(shape)
        if math.prod(shape) != x.size or any(length < 0 for length in shape):
            raise ValueError(f"cannot reshape {x.shape} to {shape}")
        for same in (x, x := self.unreshaped(x)):
            if surely_equal(shape, same.shape):
                return same
        if x.constant and not is_symbolic(shape):
            return derived(np.asarray, shape, x.dtype, x)
        if x.formulas is not None:
            return self.sizes(x.formulas.reshape(shape), x.dtype)
        self._reshaped[y := self.add(ops.Reshape, shape, x.dtype, x=x)] = x
        return y

    def unreshaped(self, x: Tensor) -> Tensor:
        """The tensor that this is a reshape of, or else itself."""
        return self._reshaped.get(x, x)

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        shape = broadcast(x.shape, tuple(shape))
        if surely_equal(shape, x.shape):
            return x
        if (x.constant or x.formulas is not None) and _is_short(shape):
            if x.formulas is not None:
                return self.sizes(np.broadcast_to(x.formulas, shape), x.dtype)
            return derived(np.broadcast_to, shape, x.dtype, x, shape)
        return self.add(ops.Expand, shape, x.dtype, x=x)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        axes = tuple(axes)
        if sorted(axes) != list(range(x.ndim)):
            raise ValueError(f"{axes} is not an order of the {x.ndim} axes of shape {x.shape}")
        shape = tuple(x.shape[axis] for axis in axes)
        if x.constant:
            flips = axes == (1, 0) and not x.constant.is_column_major
            return derived(np.transpose, shape, x.dtype, x, axes, is_column_major=flips)
        if x.formulas is not None:
            return self.sizes(x.formulas.transpose(axes), x.dtype)
        return self.add(ops.Transpose, shape, x.dtype, x=x, axes=axes)

    def slice(self, x: Tensor, spans: Mapping[int, Span]) -> Tensor:
        """The positions in `spans` along the axes that it names. Those with late sizes go unchecked."""
        whole = [Span(0, length) for length in x.shape]
        chosen = list(whole)
        for axis, (start, length, step) in spans.items():
            last, limit = start + (length - 1) * step, x.shape[axis]
            if not is_late((last, limit)) and length and not (0 <= start < limit and 0 <= last < limit):
                raise ValueError(f"positions {start} to {last} are outside shape {x.shape}")
            chosen[axis] = (
                Span(0, 0) if is_zero(length) else Span(start, length, 1 if is_one(length) else step)
            )
        if surely_equal(chosen, whole):
            return x
        starts, shape, steps = zip(*chosen, strict=True)
        if (x.constant or x.formulas is not None) and not is_symbolic(chosen):
            ranges = tuple(span.as_range() for span in chosen)
            if x.formulas is not None:
                return self.sizes(pick(x.formulas, ranges), x.dtype)
            return derived(pick, shape, x.dtype, x, ranges)
        return self.add(ops.Slice, shape, x.dtype, x=x, starts=starts, steps=steps)

    def pad(self, x: Tensor, padding: Sequence[tuple[int, int]], fill: Tensor) -> Tensor:
        shape = tuple(length + sum(pair) for length, pair in zip(x.shape, padding, strict=True))
        if surely_equal(shape, x.shape):
            return x
        if x.constant and fill.constant and not is_symbolic(shape):
            return derived(_padded, shape, x.dtype, x, tuple(padding), fill)
        return self.add(ops.Pad, shape, x.dtype, x=x, fill=self.reshape(fill, ()), padding=tuple(padding))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        first = parts[0]
        for part in parts:
            if part.ndim != first.ndim or resized(part.shape, {axis: 0}) != resized(first.shape, {axis: 0}):
                raise ValueError(f"cannot join shapes {first.shape} and {part.shape} along axis {axis}")
            if part.dtype != first.dtype:
                raise ValueError(f"cannot join {first.dtype} and {part.dtype}")
        if len(parts) == 1:
            return first
        shape = resized(first.shape, {axis: sum(part.shape[axis] for part in parts)})
        if all(part.constant for part in parts):
            return derived(_join, shape, first.dtype, axis, *parts)
        if _is_short(shape) and (known := arithmetic.all_elements(parts)):
            return self.sizes(np.concatenate(known, axis), first.dtype)
        return self.add(ops.Concat, shape, first.dtype, parts=tuple(parts), axis=axis)

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """`numpy.take`. Indices that are only known at run time are checked then."""
        length = x.shape[axis]
        shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
        if indices.constant and indices.size and not is_late(length):
            values = indices.array()
            low, high = int(values.min()), int(values.max())
            if low < -length or high >= length:
                raise ValueError(f"indices {low} to {high} are outside an axis of {length}")
            if x.constant:
                return derived(np.take, shape, x.dtype, x, indices, axis)
            if x.formulas is not None and _is_short(shape):
                return self.sizes(x.formulas.take(values.ravel(), axis).reshape(shape), x.dtype)
            if indices.size == 1:
                return self.reshape(self.slice(x, {axis: Span(low + length if low < 0 else low, 1)}), shape)
        return self.add(ops.Gather, shape, x.dtype, x=x, indices=indices, axis=axis)

    def repeat(self, x: Tensor, times: Mapping[int, int]) -> Tensor:
        """Each element several times in a row, along some axes, as one broadcast copy."""
        pairs = [(length, times.get(axis, 1)) for axis, length in enumerate(x.shape)]
        spaced = self.reshape(x, [extent for length, _ in pairs for extent in (length, 1)])
        repeated = self.expand(spaced, tuple(extent for pair in pairs for extent in pair))
        return self.reshape(repeated, [length * count for length, count in pairs])


def pick(array: np.ndarray, ranges: tuple[range, ...]) -> np.ndarray:
    """The view of these positions along each axis."""
    stops = [None if positions.stop < 0 and positions else positions.stop for positions in ranges]
    return array[tuple(slice(r.start, stop, r.step) for r, stop in zip(ranges, stops, strict=True))]


def _of_nothing(combine: str, dtype: np.dtype) -> float:
    """What a reduction of no elements gives. The mean is 0, as in ONNX Runtime."""
    ends = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"max": ends[0], "min": ends[1]}.get(combine, 0)


def _padded(x: np.ndarray, padding: tuple[tuple[int, int], ...], fill: np.ndarray) -> np.ndarray:
    return np.pad(x, padding, constant_values=fill.reshape(()))


def _join(axis: int, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis)


def _is_short(shape: Shape) -> bool:
    return not is_symbolic(shape) and 0 <= math.prod(shape) <= MAX_SIZE_LIST and min(shape, default=0) >= 0


def new_tensor(shape: Shape, dtype: np.dtype) -> Tensor:
    return Tensor(_checked(tuple(shape), dtype), dtype)


@remembered_in_scope
def _checked(shape: Shape, dtype: np.dtype) -> Shape:
    check_fits_memory(shape, dtype)
    return tuple(map(shallow, shape))


def require_early(*sizes: Any) -> None:
    """For an operation whose lowering leaves guards, and so needs sizes that are known before the call."""
    if is_late(sizes):
        raise Undecided


@remembered_in_scope
def broadcast(*shapes: Shape) -> Shape:
    ndim = max(map(len, shapes))
    result = [1] * ndim
    for shape in shapes:
        for axis, length in enumerate(shape, ndim - len(shape)):
            other = result[axis]
            if length is other or is_one(length):
                continue
            if is_one(other):
                result[axis] = length
            elif length == other:
                result[axis] = other if is_symbolic(length) else length
            elif other == 1:
                result[axis] = length
            elif length != 1:
                raise ValueError(f"cannot broadcast shapes {' and '.join(map(str, shapes))}")
    return tuple(result)
