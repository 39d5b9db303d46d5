"""The values that flow through a graph: tensors of known shape, some of them constant."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Constant:
    """How to get a tensor's contents.

    Equal keys mean equal contents, in any graph of one model. That lets the plans for different input
    shapes share packed weights without computing, say, the weights with BatchNorm folded in again.
    """

    key: Hashable
    compute: Callable[[], np.ndarray]
    # A matrix that is stored transposed is packed as it lies, which saves a slow copy.
    is_column_major: bool = False


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the graph. Its shape is logical: the order in memory is chosen much later."""

    shape: Shape
    dtype: np.dtype
    constant: Constant | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def array(self) -> np.ndarray:
        """The contents of a constant tensor."""
        assert self.constant is not None
        return self.constant.compute()

    def scalar(self) -> float | None:
        """The value of a constant with one element; None for any other tensor."""
        if self.constant is None or self.size != 1:
            return None
        return float(self.array().reshape(()))


def constant(array: np.ndarray) -> Tensor:
    """A tensor that holds `array`, which must not change afterwards."""
    return Tensor(array.shape, array.dtype, Constant(object(), lambda: array, array.flags.fnc))


def literal(value: float, dtype: np.dtype) -> Tensor:
    """A scalar constant, keyed by its value."""
    with np.errstate(over="ignore"):
        array = np.array(value, dtype)
    return Tensor((), dtype, Constant((dtype, array.tobytes()), lambda: array))


def derived(
    function: Callable[..., np.ndarray],
    shape: Shape,
    dtype: np.dtype,
    *arguments: Any,
    is_column_major: bool = False,
) -> Tensor:
    """The constant `function(*arguments)`, computed only when it is asked for, and never kept.

    Constant tensors among the arguments are passed as arrays. The function and the other arguments
    become part of the key, so the function must be the same object every time, not a closure.
    """

    def compute() -> np.ndarray:
        values = [item.array() if isinstance(item, Tensor) else item for item in arguments]
        with np.errstate(all="ignore"):
            return np.asarray(function(*values), dtype).reshape(shape)

    parts = tuple(key_of(item) if isinstance(item, Tensor) else item for item in arguments)
    return Tensor(shape, dtype, Constant((function, shape, dtype, parts), compute, is_column_major))


def key_of(tensor: Tensor | None) -> Hashable:
    """The key of a constant operand, which may be absent."""
    if tensor is None:
        return None
    assert tensor.constant is not None
    return tensor.constant.key
