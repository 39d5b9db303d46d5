"""A matrix product as its kernels see it, whatever node it came from, and the plan for one."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, ClassVar

import numpy as np

from ...base.dtypes import is_8bit, is_half, sum_dtype
from ...base.symbols import surely_equal
from ...machine.isa import Isa
from ...problem import FullyConnectedNode, GemmNode
from ...problem.activation import Activation
from ..family import Plan
from ..operands import Strides
from ..tile import dots, walks
from ..tile.panels import Panels

NATIVE, RESHAPED_ONLY_RHS, RESHAPED = KERNEL_TYPES = ("native", "reshaped_only_rhs", "reshaped")


@dataclass(frozen=True)
class GemmPlan(Plan):
    """What is packed, the register tile, the chunks that stay in cache, and how far to prefetch."""

    kernel: str  # one of KERNEL_TYPES: packs nothing, the right side, or both sides
    tile_rows: int
    tile_columns: int  # the outputs of one pass over the depth
    row_chunk: int
    column_chunk: int
    depth_chunk: int
    prefetch: int  # bytes ahead in the packed weights; 0 is the next panel, or with streams none
    streams: int = 1  # panels, or places in one, that are read side by side

    ALLOWED: ClassVar[dict[str, range | tuple[Any, ...]]] = {
        "kernel": KERNEL_TYPES,
        "tile_rows": range(1, 15),
        "tile_columns": range(1, 129),
        "row_chunk": range(1, 1025),
        "column_chunk": range(1, 8193),
        "depth_chunk": range(4, 32769, 4),
        "prefetch": range(0, 65537, 64),
        "streams": range(1, 9),
    }


@dataclass(frozen=True)
class Matrices:
    """The type of one operand, and its strides in bytes."""

    dtype: np.dtype
    batch: tuple[int, ...]
    row: int
    column: int

    @staticmethod
    def of(dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> "Matrices":
        """An array of this shape, dense unless `strides` are given."""
        *batch, row, column = strides or [dtype.itemsize * prod(shape[i + 1 :]) for i in range(len(shape))]
        # An axis with a single element may as well count as dense.
        row, column = (
            dtype.itemsize if surely_equal(n, 1) else s
            for n, s in zip(shape[-2:], (row, column), strict=True)
        )
        return Matrices(dtype, tuple(batch), row, column)

    def transposed(self) -> "Matrices":
        return Matrices(self.dtype, self.batch, self.column, self.row)

    @property
    def has_dense_rows(self) -> bool:
        return surely_equal(self.column, self.dtype.itemsize)

    @property
    def has_dense_columns(self) -> bool:
        return surely_equal(self.row, self.dtype.itemsize)


@dataclass(frozen=True)
class Product:
    """y = a · b for each index of `batch`, with `a` m by k and `b` k by n."""

    m: int
    n: int
    k: int
    batch: tuple[int, ...]
    a: Matrices
    b: Matrices
    y: Matrices
    is_rhs_constant: bool = False
    activation: Activation = None
    zeros: float | None = 0
    is_lower: bool = False  # whether only the lower triangle of y is needed
    sum_dtype: np.dtype = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["sum_dtype"] = sum_dtype(self.a.dtype, self.b.dtype)

    @staticmethod
    def of(node: GemmNode | FullyConnectedNode, strides: Strides | None = None) -> "Product":
        """The product that `node` asks for. Matrices that share the right side become one, if they can."""
        strides = strides or Strides()
        y = Matrices.of(node.output_dtype, node.output_shape, strides.y)
        b = Matrices.of(node.weight_dtype, node.weight_shape, strides.weights)
        common = (node.constant_weights, node.activation, node.zeros, node.symmetric)
        if isinstance(node, FullyConnectedNode):
            a = Matrices.of(node.dtype, (node.batch, node.in_features))
            return Product(node.batch, node.out_features, node.in_features, (), a, b.transposed(), y, *common)

        a = Matrices.of(node.dtype, node.input_shape, strides.x)
        a, b = a.transposed() if node.transpose_a else a, b.transposed() if node.transpose_b else b
        if node.batch and node.is_rhs_constant:
            if strides.x is None and strides.y is None and not node.transpose_a:
                m = prod(node.batch) * node.m
                a, y = Matrices.of(a.dtype, (m, node.k)), Matrices.of(y.dtype, (m, node.n))
                return Product(m, node.n, node.k, (), a, b, y, *common)
            b = replace(b, batch=(0,) * len(node.batch))
        return Product(node.m, node.n, node.k, node.batch, a, b, y, *common)

    @property
    def is_quantized(self) -> bool:
        return is_8bit(self.a.dtype) and is_8bit(self.b.dtype)

    @property
    def type_class(self) -> str:
        """Which of a selector's rules applies: "f32" (float64 too), "f16" (bfloat16 too) or "q8"."""
        if self.is_quantized:
            return "q8"
        return "f16" if is_half(self.a.dtype) or is_half(self.b.dtype) else "f32"

    @property
    def takes_dot_products(self) -> bool:
        """Whether the native kernel runs along the depth. Otherwise it runs along the rows of B."""
        is_dense = self.a.has_dense_rows and self.b.has_dense_columns
        return is_dense and (surely_equal(self.n, 1) or not self.b.has_dense_rows)

    def kernel_isa(self, isa: Isa) -> Isa:
        return dots.for_integers(isa) if self.is_quantized else isa

    def dot(self, kernel: str, isa: Isa) -> dots.Dot:
        if kernel == NATIVE:
            return dots.Dot(isa.has_fma)
        return dots.best_dot(isa, self.a.dtype, self.b.dtype, may_pair_floats=surely_equal(self.k % 2, 0))

    def panels(self, plan: GemmPlan, isa: Isa) -> Panels:
        """The right side, packed. Constant weights keep their own type, however narrow it is."""
        b, dot = self.b, self.dot(plan.kernel, isa)
        stored = b.dtype if self.is_rhs_constant or dot.group > 1 else self.sum_dtype
        shape = (self.k, self.n) if b.has_dense_rows else (self.n, self.k)
        panels = Panels(
            isa, dot, plan.tile_columns, stored, b.dtype, shape, self.n, self.k, (b.column, b.row)
        )
        return replace(panels, is_checked=self.is_rhs_constant and self.may_skip(panels))

    def may_skip(self, panels: Panels) -> bool:
        return self.a.dtype == self.sum_dtype and walks.may_skip(panels, self.sum_dtype, self.zeros)

    def obstacle(self, kernel: str, isa: Isa) -> str | None:
        """Why a kernel type cannot run this product, or None."""
        if kernel == NATIVE and not (self.b.has_dense_rows or self.takes_dot_products):
            return "native needs one side that is not transposed"
        if kernel == RESHAPED_ONLY_RHS:
            if not self.a.has_dense_rows:
                return "reshaped_only_rhs needs a left side that is not transposed"
            if self.k % (group := self.dot(kernel, isa).group):
                return f"reshaped_only_rhs needs a depth that is a multiple of {group}"
        return None
