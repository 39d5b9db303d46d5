"""A float32 product through int16: the rounded 1×1 convolution whose pixels are the rows of A."""

from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

from ...base.symbols import is_symbolic, upper
from ...compile.drivers import ceil_div
from ...impl_type import ImplDescType
from ...problem import ConvNode, GemmNode
from ...runtime.program import Step
from ..conv.direct.family import DirectPlan
from ..conv.direct.rounded import RoundedDirect, cannot_round
from ..family import Family, Target
from ..key import Key
from ..operands import Operands, Strides
from ..tile import cost
from ..tile.choice import rounded_arithmetic
from ..tile.rounded_panels import RoundedPanels, Slices
from .product import Product

MAX_CHANGING_BYTES = 256 << 20  # of a right side that is rounded, whole, in each call

_POINTWISE = RoundedDirect()


@lru_cache(maxsize=64)
def _as_convolution(node: Any) -> ConvNode:
    *batch, rows, outputs = node.output_shape
    pixels = (*batch, rows) if batch else (1, rows)
    options = {"activation": node.activation, "residual": node.residual, "precision": node.precision}
    options["zeros"] = node.zeros
    return ConvNode(
        (*pixels, node.depth), (outputs, node.depth, *[1] * (len(pixels) - 1)), channels_last=True, **options
    )


class RoundedProduct(Family):
    name = "rounded product"
    flags = ImplDescType.gemm
    key = Key(frozenset({"GemmNode", "FullyConnectedNode"}), frozenset({"float32"}))
    plan_type = DirectPlan

    def arithmetic(self, node: Any, plan: DirectPlan, target: Target) -> str:
        return "int16"

    def decline(self, node: Any, target: Target) -> str | None:
        if reason := cannot_round(node, node.depth):
            return reason
        if not isinstance(node, GemmNode):
            return "needs features in the weights' order" if node.channels_last else None
        if node.transpose_a or len(node.batch) > 3:
            return "needs a left side that is not transposed, with at most three batch axes"
        if upper(prod(node.weight_shape[:-2])) > 1 or is_symbolic((node.n, node.k)):
            return "needs one right side of a fixed size"
        if not node.constant_weights and 4 * node.n * node.k > MAX_CHANGING_BYTES:
            return f"needs a right side that is constant, or at most {MAX_CHANGING_BYTES >> 20} MB"
        return None

    def plans(self, node: Any, target: Target) -> list[DirectPlan]:
        return _POINTWISE.plans(_as_convolution(node), target)

    def variants(self, node: Any, target: Target) -> list[DirectPlan]:
        return _POINTWISE.variants(_as_convolution(node), target)

    def validate_plan(self, node: Any, plan: DirectPlan, target: Target) -> str | None:
        return _POINTWISE.validate_plan(_as_convolution(node), plan, target)

    def estimate(self, node: Any, plan: DirectPlan, target: Target) -> float:
        """In the rough terms of `rules.seconds_on_one_thread`, with which it competes."""
        how, costs, slices = rounded_arithmetic(target.isa), target.costs, Slices.of(node.depth).count
        m, n, k = prod(node.output_shape[:-1]), node.out_channels, node.depth
        compute = (
            m
            * ceil_div(n, how.lanes)
            * (k / (costs.fmas * costs.rates[how.dot.name]) + slices * costs.scaling)
        )
        cycles = max(compute, (4 * m * k + 2 * k * n + 4 * m * n) / costs.from_l3) + 2 * costs.item
        cycles += m * cost.rounding(costs, slices, ceil_div(k, how.lanes))
        cycles += 0 if node.constant_weights else 6 * k * n / costs.packed
        return costs.seconds(cycles) / target.threads

    def _panels(self, node: Any, plan: DirectPlan, target: Target, strides: Strides) -> RoundedPanels:
        b, plain = (
            Product.of(node, strides).b,
            _POINTWISE.weight_format(_as_convolution(node), plan, target).plain,
        )
        return RoundedPanels(replace(plain, shape=node.weight_shape, strides=(b.column, b.row)))

    def weight_format(self, node: Any, plan: DirectPlan, target: Target) -> RoundedPanels | None:
        return self._panels(node, plan, target, Strides()) if node.constant_weights else None

    def workspace_bytes(self, node: Any, plan: DirectPlan, target: Target) -> int:
        return 0 if node.constant_weights else self._panels(node, plan, target, Strides()).nbytes

    def steps(self, node: Any, plan: DirectPlan, target: Target, operands: Operands) -> list[Step]:
        layer, views, packing = _as_convolution(node), operands.strides, []
        if not node.constant_weights:
            packing = self._panels(node, plan, target, views).steps(operands.weights, operands.workspace)
            operands = operands.replace(weights=operands.workspace)
        x, y = (view and (0,) * (len(layer.input_shape) - len(view)) + view for view in (views.x, views.y))
        return packing + _POINTWISE.steps(layer, plan, target, operands.replace(strides=Strides(x=x, y=y)))
