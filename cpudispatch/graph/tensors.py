"""The values that flow through a graph: tensors whose sizes are ints or formulas, some of them constant."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..base.dtypes import dtype_name
from ..base.snapshots import release_pages
from ..base.symbols import surely_equal

Shape = tuple[int, ...]

# A derived constant up to this size is kept once it has been computed.
SMALL_BYTES = 4096

_serial_numbers = itertools.count()


@dataclass(eq=False)
class Constant:
    """A tensor's contents: `stored`, or else `function(*arguments)`.

    Equal keys mean equal contents, in any graph of one model. That lets the plans for different input
    shapes share packed weights without computing, say, the weights with BatchNorm folded in again.
    """

    key: Hashable
    stored: np.ndarray | None = None
    function: Any = None
    arguments: tuple[Any, ...] = ()
    # A matrix that is stored transposed is packed as it lies, which saves a slow copy.
    is_column_major: bool = False


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the graph. Its shape is logical: the order in memory is chosen much later.

    A small tensor that was computed from shapes has its elements as `formulas`, in an array of objects.
    """

    shape: Shape
    dtype: np.dtype
    constant: Constant | None = field(default=None, repr=False)
    formulas: np.ndarray | None = None
    size: int = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["size"] = math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_empty(self) -> bool:
        """Whether it surely has no elements."""
        return is_zero(self.size)

    def array(self) -> np.ndarray:
        """The contents of a constant tensor."""
        assert self.constant is not None
        return _computed(self) if self.constant.stored is None else self.constant.stored

    def scalar(self) -> float | None:
        """The value of a constant with one element; None for any other tensor."""
        if self.constant is None or self.size != 1:
            return None
        return float(self.array().reshape(()))


def is_one(size: int) -> bool:
    """Whether a size surely is 1. This leaves no guard."""
    return size == 1 if type(size) is int else surely_equal(size, 1)


def is_zero(size: int) -> bool:
    """Whether a size surely is 0. This leaves no guard."""
    return size == 0 if type(size) is int else surely_equal(size, 0)


def resized(shape: Shape, lengths: dict[int, int]) -> Shape:
    """`shape` with new lengths along some axes."""
    return tuple(lengths.get(axis, length) for axis, length in enumerate(shape))


def constant(array: np.ndarray) -> Tensor:
    """A tensor that holds `array`, which must not change afterwards. A small one is keyed by its value."""
    is_small = array.nbytes <= SMALL_BYTES
    key = (dtype_name(array.dtype), array.shape, array.tobytes()) if is_small else next(_serial_numbers)
    return Tensor(array.shape, array.dtype, Constant(key, array, is_column_major=array.flags.fnc))


def literal(value: float, dtype: np.dtype) -> Tensor:
    """A scalar constant."""
    with np.errstate(over="ignore"):
        return constant(np.array(value, dtype))


def derived(
    function: Callable[..., np.ndarray],
    shape: Shape,
    dtype: np.dtype,
    *arguments: Any,
    is_column_major: bool = False,
) -> Tensor:
    """The constant `function(*arguments)`, computed only when it is asked for, and kept only if it is small.

    Constant tensors among the arguments are passed as arrays. The function and the `repr` of the other
    arguments become part of the key, so the function must be the same object every time, not a closure.
    """
    shape = tuple(map(int, shape))
    parts = [[key_of(item)] if isinstance(item, Tensor) else item for item in arguments]
    # A digest, because a key that held its operands' keys would be as deep as the graph.
    key = hashlib.blake2b(repr((id(function), shape, dtype.num, parts)).encode(), digest_size=16).digest()
    return Tensor(shape, dtype, Constant(key, None, function, arguments, is_column_major))


def key_of(tensor: Tensor | None) -> Hashable:
    """The key of a constant operand, which may be absent."""
    if tensor is None:
        return None
    assert tensor.constant is not None
    return tensor.constant.key


def _sources(tensor: Any) -> list[Tensor]:
    """The operands of a derived constant that have to be computed themselves."""
    operands: list[Any] = [item for item in tensor.constant.arguments if isinstance(item, Tensor)]
    return [item for item in operands if item.constant.stored is None]


def _computed(root: Tensor) -> np.ndarray:
    """Work out a derived constant without recursion. What it is made from goes after its last use."""
    uses: Counter[Tensor] = Counter()
    order: list[Any] = []
    sources = {root: _sources(root)}
    path = [(root, iter(sources[root]))]
    while path:
        source = next(path[-1][1], None)
        if source is None:
            order.append(path.pop()[0])
            continue
        uses[source] += 1
        if source not in sources:
            sources[source] = _sources(source)
            path.append((source, iter(sources[source])))

    arrays: dict[Tensor, np.ndarray] = {}
    for tensor in order:
        recipe = tensor.constant
        values = [
            arrays.get(item, item.constant and item.constant.stored) if isinstance(item, Tensor) else item
            for item in recipe.arguments
        ]
        with np.errstate(all="ignore"):
            arrays[tensor] = np.asarray(recipe.function(*values), tensor.dtype).reshape(tensor.shape)
        if tensor.nbytes <= SMALL_BYTES:
            recipe.stored = arrays[tensor].copy()  # a view would keep all of its base
        release_pages(*values)
        for source in sources[tensor]:
            uses[source] -= 1
            if not uses[source]:
                del arrays[source]
    return arrays[root]
