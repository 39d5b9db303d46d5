"""`gemm_<isa>` for a GemmNode: every type that is summed in float32, float64 or, from 8 bits, int32."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ...impl_type import ImplDescType
from ...runtime.memory import aligned
from ...runtime.program import Step
from ..family import Family, Key, Operands, Ref, Target, after, balanced, is_given
from . import rules as gemm_rules
from .product import KERNEL_TYPES, NATIVE, GemmPlan, Matrices, Product
from .steps import Blocks
from .weights import Panels, weight_shift

_INT32 = np.dtype(np.int32)
_ONE = np.dtype(np.uint8)
_MAX_SCRATCH_BYTES = 64 << 20  # of one packed chunk


class Gemm(Family):
    name = "gemm"
    flags = ImplDescType.gemm
    key = Key(frozenset({"GemmNode"}), types=frozenset({"float32", "float64", "q8"}))
    plan_type = GemmPlan

    def plans(self, node: Any, target: Target) -> list[GemmPlan]:
        product = Product.of(node)
        return [gemm_rules.plan_for(product, gemm_rules.choose(product, target.isa)[0], target)]

    def variants(self, node: Any, target: Target) -> list[GemmPlan]:
        product = Product.of(node)
        plans = self.plans(node, target)
        kernels = [kernel for kernel in KERNEL_TYPES if not product.obstacle(kernel, target.isa)]
        plans += [gemm_rules.plan_for(product, kernel, target) for kernel in kernels]
        plans += _neighbours(product, plans[0], target)
        return [
            plan for plan in dict.fromkeys(plans) if not (plan.fault() or self.misfit(node, plan, target))
        ]

    def misfit(self, node: Any, plan: GemmPlan, target: Target) -> str | None:
        product = Product.of(node)
        lanes = product.kernel_isa(target.isa).lanes(product.sum_dtype)
        takes_dots = plan.kernel == NATIVE and product.takes_dot_products
        if plan.kernel != NATIVE and plan.tile_columns % lanes:
            return f"tile_columns must be a multiple of {lanes}"
        if plan.tile_rows * -(-plan.tile_columns // (1 if takes_dots else lanes)) > target.isa.registers:
            return "the tile does not fit in the registers"
        packs_right = plan.kernel != NATIVE and not product.is_rhs_constant
        lines = max(plan.row_chunk, plan.column_chunk * packs_right)
        if min(plan.depth_chunk, product.k) * lines * product.sum_dtype.itemsize > _MAX_SCRATCH_BYTES:
            return "its chunks are far larger than any cache"
        return product.obstacle(plan.kernel, target.isa)

    def estimate(self, node: Any, plan: GemmPlan, target: Target) -> float:
        product = Product.of(node)
        return gemm_rules.seconds_on_one_thread(product, product.kernel_isa(target.isa)) / target.threads

    def remarks(self, node: Any, plan: GemmPlan, target: Target) -> list[str]:
        kernel, reason = gemm_rules.choose(Product.of(node), target.isa)
        return [reason if kernel == plan.kernel else f"{reason}; measuring has found {plan.kernel} faster"]

    def weight_format(self, node: Any, plan: GemmPlan, target: Target) -> Panels | None:
        if plan.kernel == NATIVE or not node.constant_weights:
            return None
        product = Product.of(node)
        group = product.group(plan.kernel, target.isa)
        return (SummedPanels if product.is_quantized else Panels)(
            isa=product.kernel_isa(target.isa),
            source=replace(product.b, batch=()),
            k=product.k,
            n=product.n,
            width=plan.tile_columns,
            group=group,
            flips=weight_shift(product, group) != 0,
            is_transposed=getattr(node, "transpose_b", True),
        )

    def workspace_bytes(self, node: Any, plan: GemmPlan, target: Target) -> int:
        product = Product.of(node)
        return (
            _sums_bytes(product, product.m) + _sums_bytes(product, product.n) if product.is_quantized else 0
        )

    def steps(self, node: Any, plan: GemmPlan, target: Target, operands: Operands) -> list[Step]:
        given = operands.quantization
        product = Product.of(node, operands.strides, np.dtype(np.float32) if is_given(given.scale) else None)
        panels = self.weight_format(node, plan, target)
        blocks = Blocks(product, plan, target, panels)
        steps: list[Step] = []
        row_sums: Ref = 0
        column_sums: Ref = 0
        if is_given(given.weight_zero_point) or weight_shift(product, blocks.group):
            row_sums = operands.workspace
            rows = product.a.transposed()
            steps.append(
                _column_sums(rows, product.k, product.m, product.batch, target, operands.x, row_sums)
            )
        if is_given(given.input_zero_point):
            if isinstance(panels, SummedPanels):
                column_sums = panels.sums_in(operands.weights)
            else:
                column_sums = operands.workspace + _sums_bytes(product, product.m)
                batch = () if product.is_rhs_constant else product.batch
                place = (operands.weights, column_sums)
                steps.append(_column_sums(product.b, product.k, product.n, batch, target, *place))
        return [*steps, blocks.step(operands, column_sums, row_sums)]


@dataclass(frozen=True)
class SummedPanels(Panels):
    """8-bit panels, followed by the sum of each column, which an input's zero point is multiplied by."""

    @property
    def nbytes(self) -> int:
        return super().nbytes + aligned(self.n * _INT32.itemsize)

    def sums_in(self, packed: Ref) -> Ref:
        return after(packed, super().nbytes)

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        if not self.n:
            return []
        machine = Target(self.isa, 1, 32 << 10, 256 << 10, 0)
        sums = _column_sums(self.source, self.k, self.n, (), machine, source, self.sums_in(target))
        return [*super().steps(source, target), sums]


def _sums_bytes(product: Product, count: int) -> int:
    return aligned(prod(product.batch) * count * _INT32.itemsize)


def _column_sums(
    matrices: Matrices, k: int, n: int, batch: tuple[int, ...], target: Target, source: Ref, sums: Ref
) -> Step:
    """Add up each column of k by n matrices, which is to multiply a row of ones by them."""
    ones = Matrices(_ONE, (0,) * len(batch), 1, 1)
    product = Product(1, n, k, batch, ones, matrices, Matrices.of(_INT32, (*batch, 1, n)))
    plan = gemm_rules.plan_for(product, NATIVE, target)
    return Blocks(product, plan, target).step(Operands(np.ones(max(k, 1), _ONE), source, sums))


def _neighbours(product: Product, plan: GemmPlan, target: Target) -> Iterator[GemmPlan]:
    """Plans that differ from `plan` in the tile, in one chunk or in the prefetch distance."""
    isa = product.kernel_isa(target.isa)
    unit = 1 if plan.kernel == NATIVE and product.takes_dot_products else isa.lanes(product.sum_dtype)
    for rows in {balanced(product.m, limit) for limit in (3, 4, 6, 8, 14) if limit < isa.registers // 2}:
        widest = gemm_rules.widest_tile(product, isa, rows)
        for vectors in {widest, -(-widest // 2)} if rows <= 2 else {widest}:
            width = balanced(product.n, vectors * unit, unit)
            yield gemm_rules.plan_for(product, plan.kernel, target, (rows, width))
    for factor in (0.5, 2):
        yield replace(plan, depth_chunk=balanced(product.k, int(plan.depth_chunk * factor), 4))
        yield replace(plan, row_chunk=balanced(product.m, int(plan.row_chunk * factor), plan.tile_rows))
        columns = balanced(product.n, int(plan.column_chunk * factor), plan.tile_columns)
        yield replace(plan, column_chunk=columns)
    if plan.kernel != NATIVE:
        for streams in (1, 4, 8) if product.m <= plan.tile_rows else (1,):
            yield from (replace(plan, streams=streams, prefetch=distance) for distance in (0, 512, 2048))
