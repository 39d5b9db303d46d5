"""`GemmNode`: a matrix product."""

import re
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import numpy as np

from ..base.arguments import (
    MAX_ELEMENTS,
    PerAxis,
    Shape,
    as_bool,
    as_int,
    as_shape,
    check_elements,
    is_sequence,
)
from ..errors import ArgumentError
from . import notation, sums
from .activation import Activation
from .node import Node

_SHAPE = r"[0-9]+(?:x[0-9]+)*"
_MATMUL = re.compile(rf"({_SHAPE}):({_SHAPE})(?::({_SHAPE}))?(?:_*n.*)?")
_OLD_MATMUL = re.compile(r"(?:m?b([0-9]+))?_*m([0-9]+)_*n([0-9]+)_*k([0-9]+)(?:_*n.*)?")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class GemmNode(Node):
    """The product of an `m` by `k` and a `k` by `n` matrix, for each index of `batch`.

    `input_shape` and `weight_shape` are the shapes of the two sides as stored, with the transposes
    applied. A constant right side is one matrix, shared by the whole batch and packed once.
    A `symmetric` node computes only the lower triangle, and mirrors it: that suits `a @ a.T`.

    >>> GemmNode(128, 3072, 768, transpose_b=True).weight_shape
    (3072, 768)
    """

    kind, log_kind, log_propagation = "matmul", "matmul", "undef"
    _ALIASES = {"weight_dtype": "rhs_dtype", "constant_weights": "is_rhs_constant"}
    _OPTIONAL = ("output_dtype", "weight_blocks", "zeros", "symmetric")

    m: int
    n: int
    k: int
    rhs_dtype: np.dtype
    is_rhs_constant: bool
    batch: Shape
    transpose_a: bool
    transpose_b: bool
    residual: bool
    dtype: np.dtype
    activation: Activation
    precision: str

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
        precision: str | None = None,
        output_dtype: Any = None,
        weight_blocks: str | None = None,
        zeros: float | None = None,
        symmetric: bool = False,
    ) -> None:
        m = as_int(m, "m", 0, MAX_ELEMENTS)
        n = as_int(n, "n", 0, MAX_ELEMENTS)
        k = as_int(k, "k", 0, MAX_ELEMENTS)
        batch = as_shape(batch if is_sequence(batch) else (batch,), "batch")
        constant = as_bool(is_rhs_constant, "is_rhs_constant")
        transpose_a = as_bool(transpose_a, "transpose_a")
        transpose_b = as_bool(transpose_b, "transpose_b")
        if weight_blocks is not None and not transpose_b:
            raise ArgumentError("quantized weights are (n, k), so they need transpose_b=True")
        if (symmetric := as_bool(symmetric, "symmetric")) and (m != n or batch or constant or residual):
            raise ArgumentError(
                "a symmetric product needs m = n, and has no batch, constant right side or residual"
            )
        left = (k, m) if transpose_a else (m, k)
        right = (n, k) if transpose_b else (k, n)
        vars(self).update(
            m=m,
            n=n,
            k=k,
            out_channels=n,
            is_rhs_constant=constant,
            batch=batch,
            transpose_a=transpose_a,
            transpose_b=transpose_b,
            symmetric=symmetric,
            input_shape=check_elements(batch + left, "the left side"),
            weight_shape=check_elements(right if constant else batch + right, "the right side"),
        )
        self._finish(
            (m, n, k, batch, transpose_a, transpose_b, symmetric),
            (*batch, m, n),
            dtype=dtype,
            weight_dtype=rhs_dtype,
            output_dtype=output_dtype,
            weight_blocks=weight_blocks,
            zeros=zeros,
            precision=precision,
            activation=activation,
            constant_weights=constant,
            residual=residual,
        )
        vars(self)["rhs_dtype"] = self.weight_dtype

    @property
    def _optional_arguments(self) -> dict[str, Any]:
        return super()._optional_arguments | ({"symmetric": True} if self.symmetric else {})

    @property
    def batch_size(self) -> int:
        return prod(self.batch)

    def with_batch_size(self, size: int) -> Self:
        return self.with_options(batch=() if size == 1 else size)

    @property
    def has_weights(self) -> bool:
        return self.is_rhs_constant

    @property
    def depth(self) -> int:
        return self.k

    def matrices(self, x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The two sides as they are multiplied."""
        return x.mT if self.transpose_a else x, weights.mT if self.transpose_b else weights

    def reference(self, *operands: Any, **keywords: Any) -> np.ndarray:  # type: ignore[override]
        y = super().reference(*operands, **keywords)
        return np.where(np.tri(self.n, dtype=bool), y, y.T) if self.symmetric else y

    def _sums(
        self, x: np.ndarray, weights: np.ndarray, work: np.dtype, x_zero: Any, weight_zero: Any
    ) -> sums.Sums:
        left, right = self.matrices(x, weights)
        left = np.broadcast_to(left, (*self.batch, self.m, self.k))
        return sums.of_matrices(left, right, self.output_shape, work, x_zero, weight_zero)

    @property
    def descriptor(self) -> str:
        right_batch = (1,) * len(self.batch) if self.is_rhs_constant else self.batch
        return ":".join(map(notation.join, [(*self.batch, self.m, self.k), (*right_batch, self.k, self.n)]))

    @classmethod
    def parse(cls, text: str, options: dict[str, Any]) -> Self | None:
        if match := _MATMUL.fullmatch(text):
            left, right, *result = (notation.read_shape(part) for part in match.groups() if part)
        elif match := _OLD_MATMUL.fullmatch(text):
            *outer, m, n, k = (int(size) for size in match.groups() if size)
            left, right, result = (*outer, m, k), (*outer, k, n), []
        else:
            return None
        if len(left) < 2 or len(left) != len(right):
            raise ArgumentError("both sides need the same number of axes, and at least two")
        if left[-1] != right[-2]:
            raise ArgumentError(
                f"the left side has {left[-1]} columns, but the right side has {right[-2]} rows"
            )
        batch = []
        for a, b in zip(left[:-2], right[:-2], strict=True):
            if a != b and 1 not in (a, b):
                raise ArgumentError(f"the batch sizes {a} and {b} do not broadcast")
            batch.append(b if a == 1 else a)

        options = cls._own(options)
        # A constant right side is one matrix for the whole batch, and a node shares a matrix in no other way.
        shared = prod(right[:-2]) == 1
        constant = options.pop("is_rhs_constant", prod(batch) != 1) and shared
        node = cls(left[-2], right[-1], left[-1], batch=batch, is_rhs_constant=constant, **options)
        if result and result[0] != node.output_shape:
            raise ArgumentError(f"the result is {notation.join(node.output_shape)}, not {match[3]}")
        return node

    @property
    def log_layouts(self) -> tuple[str, str, str]:
        plain = notation.layout(len(self.output_shape))
        turned = plain[:-2] + plain[-1] + plain[-2]
        return turned if self.transpose_a else plain, turned if self.transpose_b else plain, plain
