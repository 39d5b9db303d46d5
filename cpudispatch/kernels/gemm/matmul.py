"""`gemm_<isa>` for a GemmNode: every type that is summed in float32, float64 or, from 8 bits, int32."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from ...base.symbols import example, upper
from ...impl_type import ImplDescType
from ...runtime.memory import aligned
from ...runtime.program import Step
from ..extents import balanced
from ..family import Family, Target
from ..key import ALL_TYPES, FEATURES, Key
from ..operands import Operands, Ref, is_given
from ..tile.dots import Bf16Dot
from ..tile.finishing import Centring
from ..tile.panels import Panels
from . import rules
from .mirror import mirror_step
from .product import KERNEL_TYPES, NATIVE, GemmPlan, Matrices, Product
from .steps import Blocks

_INT32 = np.dtype(np.int32)
_ONE = np.dtype(np.uint8)
_MAX_SCRATCH_BYTES = 64 << 20  # of one packed chunk
_MAX_SHARED_BYTES = 64 << 20  # of a changing right side that is packed whole


class Gemm(Family):
    name = "gemm"
    flags = ImplDescType.gemm
    key = Key(frozenset({"GemmNode"}), types=ALL_TYPES, features=FEATURES | {"symmetric"})
    plan_type = GemmPlan

    def arithmetic(self, node: Any, plan: Any, target: Target) -> str:
        is_paired = isinstance(Product.of(node).dot(plan.kernel, target.isa), Bf16Dot)
        return "bfloat16" if is_paired else super().arithmetic(node, plan, target)

    def plans(self, node: Any, target: Target) -> list[GemmPlan]:
        product = Product.of(node)
        return [rules.plan_for(product, rules.choose(product, target.isa)[0], target)]

    def variants(self, node: Any, target: Target) -> list[GemmPlan]:
        product = Product.of(node)
        plans = self.plans(node, target)
        kernels = [kernel for kernel in KERNEL_TYPES if not product.obstacle(kernel, target.isa)]
        plans += [rules.plan_for(product, kernel, target) for kernel in kernels]
        plans += _neighbours(product, plans[0], target)
        return [
            plan
            for plan in dict.fromkeys(plans)
            if not (plan.fault() or self.validate_plan(node, plan, target))
        ]

    def validate_plan(self, node: Any, plan: GemmPlan, target: Target) -> str | None:
        product = Product.of(node)
        lanes = product.kernel_isa(target.isa).lanes(product.sum_dtype)
        takes_dots = plan.kernel == NATIVE and product.takes_dot_products
        if plan.kernel != NATIVE and plan.tile_columns % lanes:
            return f"tile_columns must be a multiple of {lanes}"
        if plan.tile_rows * -(-plan.tile_columns // (1 if takes_dots else lanes)) > target.isa.registers:
            return "the tile does not fit in the registers"
        packs_right = plan.kernel != NATIVE and not product.is_rhs_constant
        lines = max(plan.row_chunk, plan.column_chunk * packs_right)
        if min(plan.depth_chunk, upper(product.k)) * lines * product.sum_dtype.itemsize > _MAX_SCRATCH_BYTES:
            return "its chunks are far larger than any cache"
        return product.obstacle(plan.kernel, target.isa)

    def estimate(self, node: Any, plan: GemmPlan, target: Target) -> float:
        return rules.seconds_on_one_thread(Product.of(node), target) / target.threads

    def remarks(self, node: Any, plan: GemmPlan, target: Target) -> list[str]:
        kernel, reason = rules.choose(Product.of(node), target.isa)
        return [reason if kernel == plan.kernel else f"{reason}; measuring has found {plan.kernel} faster"]

    def weight_format(self, node: Any, plan: GemmPlan, target: Target) -> Panels | None:
        if plan.kernel == NATIVE or not node.constant_weights:
            return None
        product = Product.of(node)
        return replace(product.panels(plan, product.kernel_isa(target.isa)), shape=node.weight_shape)

    def workspace_bytes(self, node: Any, plan: GemmPlan, target: Target) -> int:
        """The sums of an 8-bit product's rows and columns, and a right side that threads pack together."""
        product = Product.of(node)
        shared = _shared_panels(product, plan, target)
        return (
            _sums_bytes(product, product.m)
            + _sums_bytes(product, product.n)
            + (shared.nbytes if shared else 0)
        )

    def steps(self, node: Any, plan: GemmPlan, target: Target, operands: Operands) -> list[Step]:
        steps = self._multiplying(node, plan, target, operands)
        if node.symmetric:
            steps.append(mirror_step(Product.of(node, operands.strides), target.isa, operands.y))
        return steps

    def _multiplying(self, node: Any, plan: GemmPlan, target: Target, operands: Operands) -> list[Step]:
        product, given, steps = Product.of(node, operands.strides), operands.quantization, []
        row_sums = operands.workspace
        column_sums: Ref = row_sums + _sums_bytes(product, product.m)
        panels = self.weight_format(node, plan, target)
        if shared := _shared_panels(product, plan, target):
            panels, packed = shared, column_sums + _sums_bytes(product, product.n)
            steps += panels.steps(operands.weights, packed)
            operands = operands.replace(weights=packed)
        blocks = Blocks(product, plan, target, panels)
        if not product.is_quantized:
            return [*steps, blocks.step(operands)]

        shift = blocks.dot.weight_shift(product.b.dtype)
        if shift or is_given(given.weight_zero_point):
            rows = product.a.transposed()
            steps.append(
                _column_sums(rows, product.k, product.m, product.batch, target, operands.x, row_sums)
            )
        if panels:
            column_sums = panels.column_sums(operands.weights)
        elif is_given(given.input_zero_point):
            batch = () if product.is_rhs_constant else product.batch
            steps.append(
                _column_sums(product.b, product.k, product.n, batch, target, operands.weights, column_sums)
            )
        return [
            *steps,
            blocks.step(operands, Centring(product.a.dtype, product.k, shift, column_sums, row_sums)),
        ]


def _shared_panels(product: Product, plan: GemmPlan, target: Target) -> Panels | None:
    """All of a changing right side, if threads that share out its rows would each pack the same part."""
    if (
        target.threads == 1
        or plan.kernel == NATIVE
        or product.is_rhs_constant
        or upper(prod(product.batch)) != 1
    ):
        return None
    panels = product.panels(plan, product.kernel_isa(target.isa))
    is_repeated = product.is_lower or Blocks(product, plan, target).parts()[0] > 1
    return panels if is_repeated and upper(panels.nbytes) <= _MAX_SHARED_BYTES else None


def _sums_bytes(product: Product, count: int) -> int:
    return aligned(prod(product.batch) * count * _INT32.itemsize) if product.is_quantized else 0


def _column_sums(
    matrices: Matrices, k: int, n: int, batch: tuple[int, ...], target: Target, source: Ref, sums: Ref
) -> Step:
    """Add up each column of k by n matrices, which is to multiply a row of ones by them."""
    ones = Matrices(_ONE, (0,) * len(batch), 1, 1)
    product = Product(1, n, k, batch, ones, matrices, Matrices.of(_INT32, (*batch, 1, n)))
    plan = rules.plan_for(replace(product, n=example(n), k=example(k)), NATIVE, target)
    return Blocks(product, plan, target).step(
        Operands(x=np.ones(max(upper(k), 1), _ONE), weights=source, y=sums)
    )


def _neighbours(product: Product, plan: GemmPlan, target: Target) -> Iterator[GemmPlan]:
    """Plans that differ from `plan` in the tile, in one chunk or in the prefetch distance."""
    isa = product.kernel_isa(target.isa)
    unit = 1 if plan.kernel == NATIVE and product.takes_dot_products else isa.lanes(product.sum_dtype)
    for rows in {balanced(product.m, limit) for limit in (3, 4, 6, 8, 14) if limit < isa.registers // 2}:
        widest = rules.widest_tile(product, isa, rows)
        for vectors in {widest, -(-widest // 2)} if rows <= 2 else {widest}:
            width = balanced(product.n, vectors * unit, unit)
            yield rules.plan_for(product, plan.kernel, target, (rows, width))
    for factor in (0.5, 2):
        yield replace(plan, depth_chunk=balanced(product.k, int(plan.depth_chunk * factor), 4))
        yield replace(plan, row_chunk=balanced(product.m, int(plan.row_chunk * factor), plan.tile_rows))
        columns = balanced(product.n, int(plan.column_chunk * factor), plan.tile_columns)
        yield replace(plan, column_chunk=columns)
    if plan.kernel != NATIVE:
        for streams in (1, 4, 8) if product.m <= plan.tile_rows else (1,):
            yield from (replace(plan, streams=streams, prefetch=distance) for distance in (0, 512, 2048))
