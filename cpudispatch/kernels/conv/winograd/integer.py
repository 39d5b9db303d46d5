"""Winograd's algorithm with products of int16: exact for 8-bit layers, and rounded for float32 ones.

With points that are whole numbers, the transforms of bytes fit int16, and the fractions wait for the very
end: the output transform gives 576 times the result of F(4×4, 3×3), modulo 2³². Multiplying by the inverse of
9 and shifting out six bits leaves the result, if that is below 2²⁵ in size. The depth is cut into slices so
short that it always is, whatever the weights.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ....machine.isa import Isa
from ....problem import ConvNode
from ....runtime.memory import odd_lines
from ....runtime.program import Step
from ...extents import sample
from ...family import Target
from ...operands import Operands, is_given
from ...tile.choice import Arithmetic, int16_kernels, rounded_arithmetic, rounded_kernels
from ...tile.epilogue import USUAL, Epilogue
from ...tile.finishing import Centring
from ...tile.panels import Panels
from ...tile.rounded_panels import Slices
from ...tile.rounding import round_rows
from .. import staging
from ..direct.family import Direct
from ..direct.rounded import cannot_round
from .family import Winograd, WinogradPlan
from .toom_cook import WHOLE_PAIRS
from .transforms import Filter
from .weights import TransformedPanels

_INT32 = np.dtype(np.int32)


def _has_depth(node: ConvNode) -> str | None:
    return "needs one tap along the depth" if math.prod(node.kernel_size[:-2]) > 1 else None


class RoundedWinograd(Winograd):
    name = "rounded winograd"
    key = replace(Winograd.key, features=Winograd.key.features - {"groups"})
    _rounds = True

    def arithmetic(self, node: ConvNode, plan: WinogradPlan, target: Target) -> str:
        return "int16"

    def decline(self, node: ConvNode, target: Target) -> str | None:
        return cannot_round(node, node.in_channels) or _has_depth(node) or super().decline(node, target)

    def _how(self, node: ConvNode, isa: Isa) -> Arithmetic:
        return rounded_arithmetic(isa)

    def _sizes(self, node: ConvNode) -> list[int]:
        """With 8 points the output transform would magnify the rounding too much."""
        return [points for points in (4, 6) if points > max(node.kernel_size)]

    def _slices(self, node: ConvNode, shape: Filter) -> Slices:
        return Slices.of(node.in_channels)

    def _kernels(
        self, weights: TransformedPanels, how: Arithmetic, rows: int, tiles: int, around: staging.Staging
    ) -> dict[str, Any]:
        slices, scratch = Slices.of(weights.plain.inputs), around.scratch
        plane = odd_lines(4 * slices.size)
        return rounded_kernels(weights.plain, how, rows, tiles, around.epilogue) | {
            "round": round_rows(how.isa, how.sum_dtype),
            "floats_offset": scratch.take(weights.planes * plane),
            "floats_plane": plane,
            "scales_offset": scratch.take(weights.planes * slices.count * 4 * tiles),
            "scales_bytes": 4 * tiles,
        }


class _DirectInPairs(Direct):
    """Direct convolution with the plain panels of `ExactWinograd`."""

    def _how(self, node: ConvNode, isa: Isa) -> Arithmetic:
        return Arithmetic.of_pairs(isa, np.int16, node.weight_dtype, _INT32)


class ExactWinograd(Winograd):
    name = "exact winograd"
    key = replace(Winograd.key, types=frozenset({"q8"}))

    def arithmetic(self, node: ConvNode, plan: WinogradPlan, target: Target) -> str:
        return "int16"

    def decline(self, node: ConvNode, target: Target) -> str | None:
        if node.weight_dtype != np.int8 or node.weight_shape[1] % 2 or not node.weight_shape[1]:
            return "needs int8 weights, and an even number of inputs in each group"
        if not 2 <= max(node.kernel_size) <= 3:
            return f"needs a kernel of 2 or 3 taps to be exact, got {node.kernel_size}"
        return _has_depth(node) or super().decline(node, target)

    def steps(self, node: ConvNode, plan: WinogradPlan, target: Target, operands: Operands) -> list[Step]:
        if not is_given(operands.quantization.weight_zero_point):
            return super().steps(node, plan, target, operands)
        # The weights were transformed before their zero points were known.
        direct = _DirectInPairs()
        usual = direct.plans(sample(node), target)[0]
        return direct.steps(node, replace(usual, rows=plan.rows, vectors=plan.vectors), target, operands)

    def _how(self, node: ConvNode, isa: Isa) -> Arithmetic:
        return Arithmetic.of_pairs(isa, node.dtype, node.weight_dtype, _INT32)

    def _sizes(self, node: ConvNode) -> list[int]:
        return list(WHOLE_PAIRS)

    def _slices(self, node: ConvNode, shape: Filter) -> Slices:
        largest = (1 << 31 - shape.lost_bits) - 1
        return Slices.of(node.weight_shape[1], largest // (128 * 128 * math.prod(shape.taps)), 2)

    def _centring(self, node: ConvNode, plain: Panels, operands: Operands) -> Centring:
        shift = -128 if node.dtype == np.uint8 else 0
        return Centring(node.dtype, node.depth, 0, plain.column_sums(operands.weights), input_shift=shift)

    def _kernels(
        self, weights: TransformedPanels, how: Arithmetic, rows: int, tiles: int, around: staging.Staging
    ) -> dict[str, Any]:
        return int16_kernels(weights.plain, how, rows, tiles, Epilogue(USUAL, _INT32, _INT32))
