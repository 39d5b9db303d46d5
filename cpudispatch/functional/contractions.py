"""`einsum` and `tensordot`, as calls of `matmul` on views. NumPy chooses the order of the products."""

import math
import string
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..base import arrays
from ..base.arguments import as_int
from ..base.dtypes import as_dtype, is_8bit, is_half
from ..errors import ArgumentError, ArgumentTypeError
from ..problem.einsum import Labelled, Labels, Pairing, contract, parse
from .products import matmul

_FEW_TERMS = 30_000  # NumPy's own loops have added as many before a product has been set up
_LEAST_SIDE = 24  # of the matrices of a view, below which a copy that makes them larger pays


def einsum(subscripts: str, *operands: Any, out: Any = None) -> Any:
    """Return `numpy.einsum(subscripts, *operands, optimize=True)`, with the products on our kernels.

    The result has NumPy's type, and any order in memory.

    >>> einsum("bij,jk->bki", np.ones((5, 2, 3)), np.ones((3, 4))).shape
    (5, 4, 2)
    """
    if not isinstance(subscripts, str):
        raise ArgumentTypeError(
            f"subscripts must be a str such as 'ij,jk->ik', got {type(subscripts).__name__}"
        )
    given = [arrays.as_array(x, "an operand") for x in operands]
    for x in given:
        if x.dtype.kind not in "biufc":
            as_dtype(x.dtype, "the type of an operand")
    plan = _plan(subscripts, *[x.shape for x in given])
    try:
        dtype = np.result_type(*given)
    except TypeError:
        raise ArgumentTypeError(f"the types {[str(x.dtype) for x in given]} have no common one") from None
    if out is not None:
        out = arrays.checked_out(out, "out", plan.shape, dtype)
    # Halves are summed in float32. Sums of bytes wrap around, as the low bytes of wider sums do.
    work = np.dtype(np.float32 if is_half(dtype) else np.int16 if is_8bit(dtype) else dtype)
    given = [x.astype(work, copy=False) for x in given]
    if plan.path is None:
        y = np.einsum(subscripts, *given)
    else:
        labelled = [_diagonal(x, labels) for x, labels in zip(given, plan.terms, strict=True)]
        y = contract(_OnArrays(), labelled, plan.wanted, plan.path)
    if out is None:
        return y.astype(dtype, copy=False)[()]
    out[...] = y
    return out


def tensordot(a: Any, b: Any, axes: Any = 2) -> np.ndarray:
    """Return the sum of products over `axes`, as `numpy.tensordot` does.

    `axes` counts the last of `a` and the first of `b`, or is a pair that lists the axes of each.

    >>> tensordot(np.ones((2, 3, 4)), np.ones((4, 5, 3)), ([1, 2], [2, 0])).shape
    (2, 5)
    """
    a, b = arrays.as_array(a, "a"), arrays.as_array(b, "b")
    if not np.iterable(axes):
        count = as_int(axes, "axes", 0, min(a.ndim, b.ndim))
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"axes must be a number or a pair, got {axes!r}")
    left, right = (
        [
            as_int(axis, "an axis", -x.ndim, x.ndim - 1) % x.ndim
            for axis in (own if np.iterable(own) else [own])
        ]
        for x, own in zip((a, b), axes, strict=True)
    )
    is_distinct = len(set(left)) == len(left) and len(set(right)) == len(right)
    if not is_distinct or [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ArgumentError(
            f"the axes {left} of a {a.shape} do not pair with the axes {right} of b {b.shape}"
        )
    if a.ndim + b.ndim > len(letters := string.ascii_letters):
        raise ArgumentError(f"a and b may have {len(letters)} axes together, got {a.ndim + b.ndim}")
    first, paired = letters[: a.ndim], dict(zip(right, left, strict=True))
    second = "".join(letters[paired.get(axis, a.ndim + axis)] for axis in range(b.ndim))
    kept = "".join(letter for letter in first + second if (letter in first) != (letter in second))
    return np.asarray(einsum(f"{first},{second}->{kept}", a, b))


class _Plan(NamedTuple):
    terms: list[Labels]
    wanted: Labels
    shape: tuple[int, ...]
    path: Sequence[Any] | None  # None where there is too little to multiply


@lru_cache(maxsize=512)
def _plan(subscripts: str, *shapes: tuple[int, ...]) -> _Plan:
    terms, wanted = parse(subscripts, list(map(len, shapes)))
    extents: dict[str, int] = {}
    for labels, shape in zip(terms, shapes, strict=True):
        for label, n in zip(labels, shape, strict=True):
            known = extents[label] = n if extents.get(label, 1) == 1 else extents[label]
            if n not in (1, known) or n != shape[labels.index(label)]:
                name = f"axis {label!r}" if label.isalpha() else "an axis under '...'"
                raise ArgumentError(
                    f"{name} of {subscripts!r} has several sizes in the shapes {list(shapes)}"
                )
    if any(not label.isalpha() and label not in wanted for label in extents):
        raise ArgumentError(f"the result of {subscripts!r} needs '...' for the axes that have no letter")
    path = None
    if len(shapes) > 1 and math.prod(extents.values()) > _FEW_TERMS:
        stand_ins = [np.broadcast_to(0.0, shape) for shape in shapes]
        # With NumPy's own limit on memory, it would rather leave several operands to one slow loop.
        path = np.einsum_path(subscripts, *stand_ins, optimize=("greedy", 2**37))[0][1:]
    return _Plan(terms, wanted, tuple(extents[label] for label in wanted), path)


def _diagonal(x: np.ndarray, labels: Labels) -> Labelled:
    distinct = list(dict.fromkeys(labels))
    if len(distinct) < len(labels):
        x = np.einsum(x, list(map(distinct.index, labels)), range(len(distinct)))
    return x, distinct


class _OnArrays:
    def arranged(self, operand: Labelled, wanted: Labels) -> np.ndarray:
        x, labels = operand
        if summed := tuple(axis for axis, label in enumerate(labels) if label not in wanted):
            x, labels = np.asarray(x.sum(summed, x.dtype)), [label for label in labels if label in wanted]
        return x.transpose(list(map(labels.index, wanted)))

    def product(self, a: Labelled, b: Labelled, axes: Pairing) -> Labelled:
        batch, rows, depth, columns = axes
        # In the order in which they lie, axes merge without a copy.
        depth = _by_stride(a if a[0].size >= b[0].size else b, depth)
        rows, columns = _by_stride(a, rows), _by_stride(b, columns)
        x, w = self.arranged(a, batch + rows + depth), self.arranged(b, batch + columns + depth)
        n, k = len(batch), len(depth)
        summed = np.broadcast_shapes(x.shape[x.ndim - k :], w.shape[w.ndim - k :])
        shape = *np.broadcast_shapes(x.shape[:n], w.shape[:n]), *x.shape[n : x.ndim - k]
        shape += w.shape[n : w.ndim - k]
        x, w = _as_matrices(x, n, summed), _as_matrices(w, n, summed)
        # The axes that did not merge are a batch, along which the other side repeats.
        i, j = x.ndim - n - 2, w.ndim - n - 2
        x, w = x[(..., *[None] * j, slice(None), slice(None))], w[(*[slice(None)] * n, *[None] * i, ...)]
        if not depth:
            y = x * w.mT
        elif x.shape[-2] == w.shape[-2] == 1 and x.ndim > 2:
            y = np.einsum("...k,...k", x, w)[..., None]
        else:
            y = matmul(x, w.mT)
        return np.moveaxis(y, -2, n + i).reshape(shape), batch + rows + columns


def _by_stride(operand: Labelled, labels: Labels) -> Labels:
    x, own = operand
    return sorted(labels, key=lambda label: -abs(x.strides[own.index(label)]))


def _as_matrices(x: np.ndarray, n: int, summed: tuple[int, ...]) -> np.ndarray:
    """From `n` batch axes, free axes and `summed` ones to `(*batch, *outer, merged, depth)`."""
    end = x.ndim - len(summed)
    if x.shape[end:] != summed:
        x = np.broadcast_to(x, (*x.shape[:end], *summed))
    moving = [axis for axis in range(n, end) if x.shape[axis] > 1]
    gaps = [
        inner for outer, inner in pairwise(moving) if x.strides[outer] != x.strides[inner] * x.shape[inner]
    ]
    start = gaps[-1] if gaps and math.prod(x.shape[gaps[-1] : end]) >= _LEAST_SIDE else n
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), math.prod(summed))
