"""Adds operations to a graph, and works out and checks their shapes on the way.

A shape that does not fit raises ValueError. Kernels trust the shapes that pass here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import ops
from .limits import check_fits_memory
from .problems import conv_problem
from .tensors import Shape, Tensor, constant, derived, literal

BOOL = np.dtype(bool)
COMPARISONS = ("less", "less_equal", "equal")

# Arithmetic that is put off when all operands are constant, such as BatchNorm's scale / sqrt(variance).
_FOLDED: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "cast": np.asarray,
}


class GraphBuilder:
    """Set `origin` to the model's node before adding the operations that stand for it."""

    def __init__(self) -> None:
        self.ops: list[ops.Op] = []
        self.origin = ops.Origin("", "")

    def apply(self, function: str, *operands: Tensor | float, dtype: np.dtype | None = None) -> Tensor:
        """An elementwise function of broadcast operands. Numbers take the type of the last tensor."""
        common = [item.dtype for item in operands if isinstance(item, Tensor)][-1]
        tensors = [item if isinstance(item, Tensor) else literal(item, common) for item in operands]
        if any(item.dtype != common for item in tensors[function == "where" :]):
            raise ValueError(f"operands must have one type, got {', '.join(str(t.dtype) for t in tensors)}")
        shape = broadcast(*(item.shape for item in tensors))
        if dtype is None:
            dtype = BOOL if function in COMPARISONS else common
        if function in _FOLDED and all(item.constant for item in tensors):
            return derived(_FOLDED[function], shape, dtype, *tensors)
        y = _tensor(shape, dtype)
        self.ops.append(ops.single_function(function, tensors, y, (self.origin,)))
        return y

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return x if x.dtype == dtype else self.apply("cast", x, dtype=dtype)

    def conv(self, x: Tensor, weights: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
        """A convolution, with the geometry and zero points that `ops.Conv` names."""
        draft = ops.Conv(origins=(), y=x, x=x, weights=weights, bias=bias, **geometry)
        node = conv_problem(draft, channels_last=False)
        shape = node.output_shape
        if bias is not None and bias.shape != shape[1:2]:
            raise ValueError(f"the bias has shape {bias.shape}, but the weights have {shape[1]} outputs")
        return self._add(ops.Conv, shape, node.output_dtype, x=x, weights=weights, bias=bias, **geometry)

    def matmul(self, a: Tensor, b: Tensor, *, dtype: np.dtype | None = None, **zero_points: Any) -> Tensor:
        """A product with `numpy.matmul`'s rules for vectors and batches."""
        if min(a.ndim, b.ndim) == 0 or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
            raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        result_shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
        m, k = (1, *a.shape)[-2:]
        n = b.shape[-1] if b.ndim > 1 else 1
        a = self.expand(a, (*batch, m, k))
        b = self.reshape(b, (k, n)) if b.size == k * n else self.expand(b, (*batch, k, n))
        y = self._add(ops.MatMul, (*batch, m, n), dtype or a.dtype, x=a, weights=b, **zero_points)
        return self.reshape(y, result_shape)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        shape = tuple(shape)
        if math.prod(shape) != x.size or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape {x.shape} to {shape}")
        if shape == x.shape:
            return x
        if x.constant:
            return derived(np.asarray, shape, x.dtype, x)
        return self._add(ops.Reshape, shape, x.dtype, x=x)

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        shape = broadcast(x.shape, shape)
        return x if shape == x.shape else self._add(ops.Expand, shape, x.dtype, x=x)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        axes = tuple(axes)
        if sorted(axes) != list(range(x.ndim)):
            raise ValueError(f"{axes} is not an order of the {x.ndim} axes of shape {x.shape}")
        shape = tuple(x.shape[axis] for axis in axes)
        if x.constant:
            flips = axes == (1, 0) and not x.constant.is_column_major
            return derived(np.transpose, shape, x.dtype, x, axes, is_column_major=flips)
        return self._add(ops.Transpose, shape, x.dtype, x=x, axes=axes)

    def slice(self, x: Tensor, ranges: dict[int, range]) -> Tensor:
        """The positions in `ranges` along the axes that it names."""
        whole = [range(length) for length in x.shape]
        chosen = [ranges.get(axis, positions) for axis, positions in enumerate(whole)]
        if chosen == whole:
            return x
        for positions, length in zip(chosen, x.shape, strict=True):
            if positions and not (0 <= positions[0] < length and 0 <= positions[-1] < length):
                raise ValueError(f"positions {positions[0]} to {positions[-1]} are outside shape {x.shape}")
        if x.constant:
            return derived(pick, tuple(map(len, chosen)), x.dtype, x, tuple(chosen))
        starts = tuple(positions.start if positions else 0 for positions in chosen)
        steps = tuple(positions.step if len(positions) > 1 else 1 for positions in chosen)
        return self._add(ops.Slice, tuple(map(len, chosen)), x.dtype, x=x, starts=starts, steps=steps)

    def pad(self, x: Tensor, padding: Sequence[tuple[int, int]], fill: Tensor) -> Tensor:
        shape = tuple(length + sum(pair) for length, pair in zip(x.shape, padding, strict=True))
        if shape == x.shape:
            return x
        return self._add(ops.Pad, shape, x.dtype, x=x, fill=self.reshape(fill, ()), padding=tuple(padding))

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
        return self._add(ops.Concat, shape, first.dtype, parts=tuple(parts), axis=axis)

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """`numpy.take`. Indices that are only known at run time are checked then."""
        length = x.shape[axis]
        shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
        if indices.constant and indices.size:
            values = indices.array()
            if values.min() < -length or values.max() >= length:
                raise ValueError(f"indices {values.min()} to {values.max()} are outside an axis of {length}")
            if x.constant:
                return derived(np.take, shape, x.dtype, x, indices, axis)
            if indices.size == 1:
                position = values.item() % length
                return self.reshape(self.slice(x, {axis: range(position, position + 1)}), shape)
        elif length == 0 and indices.size:
            raise ValueError(f"cannot take from the empty axis {axis} of shape {x.shape}")
        return self._add(ops.Gather, shape, x.dtype, x=x, indices=indices, axis=axis)

    def take(self, x: Tensor, positions: dict[int, np.ndarray]) -> Tensor:
        """Pick known positions along several axes. Even repeats become one broadcast copy."""
        repeats = {}
        for axis, chosen in sorted(positions.items(), reverse=True):
            times = len(chosen) // max(x.shape[axis], 1)
            if times and np.array_equal(chosen, np.arange(x.shape[axis]).repeat(times)):
                repeats[axis] = times
            else:
                x = self.gather(x, constant(chosen.astype(np.int64)), axis)
        pairs = [(length, repeats.get(axis, 1)) for axis, length in enumerate(x.shape)]
        spaced = self.reshape(x, [extent for length, _ in pairs for extent in (length, 1)])
        repeated = self.expand(spaced, tuple(extent for pair in pairs for extent in pair))
        return self.reshape(repeated, [length * times for length, times in pairs])

    def window(self, x: Tensor, combine: str, taps: dict[int, ops.Taps]) -> Tensor:
        for axis, (first, count, step, _) in taps.items():
            inside = (first >= 0) & (first + (count - 1) * step < x.shape[axis])
            assert (inside | (count == 0)).all()
        shape = resized(x.shape, {axis: len(along.first) for axis, along in taps.items()})
        return self._add(ops.Window, shape, x.dtype, x=x, combine=combine, taps=taps) if taps else x

    def reduce(self, x: Tensor, combine: str, axes: Sequence[int]) -> Tensor:
        """Reduce `axes` to length 1."""
        axes = tuple(sorted({axis for axis in axes if x.shape[axis] != 1}))
        shape = resized(x.shape, dict.fromkeys(axes, 1))
        return self._add(ops.Reduce, shape, x.dtype, x=x, combine=combine, axes=axes) if axes else x

    def locate(self, x: Tensor, combine: str, axis: int, *, last: bool) -> Tensor:
        shape = resized(x.shape, {axis: 1})
        return self._add(ops.Locate, shape, np.dtype(np.int64), x=x, combine=combine, axis=axis, last=last)

    def softmax(self, x: Tensor, axis: int, *, log: bool) -> Tensor:
        return self._add(ops.Softmax, x.shape, x.dtype, x=x, axis=axis, log=log)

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

    def _add(self, kind: type[ops.Op], shape: Shape, dtype: np.dtype, **fields: Any) -> Tensor:
        y = _tensor(shape, dtype)
        self.ops.append(kind(origins=(self.origin,), y=y, **fields))
        return y


def pick(array: np.ndarray, ranges: tuple[range, ...]) -> np.ndarray:
    """The view of these positions along each axis."""
    stops = [None if positions.stop < 0 and positions else positions.stop for positions in ranges]
    return array[tuple(slice(r.start, stop, r.step) for r, stop in zip(ranges, stops, strict=True))]


def _join(axis: int, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis)


def _tensor(shape: Shape, dtype: np.dtype) -> Tensor:
    check_fits_memory(shape, dtype)
    return Tensor(shape, dtype)


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"cannot broadcast shapes {' and '.join(map(str, shapes))}") from None


def resized(shape: Shape, lengths: dict[int, int]) -> Shape:
    """`shape` with new lengths along some axes."""
    return tuple(lengths.get(axis, length) for axis, length in enumerate(shape))
