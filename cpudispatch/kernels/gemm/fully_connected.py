"""`gemm_<isa>` for a FullyConnectedNode, after clDNN's kernel: the weights are reordered for the input.

Features count in channels-first order. For an input with channels last, packing puts the weights in the
input's order once, so that a call reads the input as it lies. Weights that are not packed ahead stay as
they are, and the input, which is far smaller, is reordered instead.
"""

from dataclasses import replace
from math import prod
from typing import Any

from ...runtime.memory import aligned
from ...runtime.program import Step
from ..copying.driver import BoxSide, copy_step
from ..family import Target
from ..operands import Operands
from ..tile.panels import Panels
from .matmul import Gemm
from .product import GemmPlan


class FullyConnected(Gemm):
    name = "fully_connected"
    key = replace(Gemm.key, nodes=frozenset({"FullyConnectedNode"}))

    def weight_format(self, node: Any, plan: GemmPlan, target: Target) -> Panels | None:
        panels = super().weight_format(node, plan, target)
        if panels is None or (positions := _positions(node)) == 1:
            return panels
        channels = node.input_shape[-1]
        strides = panels.strides[0], positions * node.weight_dtype.itemsize
        run = positions if channels % panels.dot.group else 1
        return replace(panels, inputs=channels, taps=positions, strides=strides, run=run)

    def workspace_bytes(self, node: Any, plan: GemmPlan, target: Target) -> int:
        moved = prod(node.input_shape) * node.dtype.itemsize if self._moves_input(node, plan, target) else 0
        return aligned(moved) + super().workspace_bytes(node, plan, target)

    def steps(self, node: Any, plan: GemmPlan, target: Target, operands: Operands) -> list[Step]:
        if not self._moves_input(node, plan, target):
            return super().steps(node, plan, target, operands)
        size, positions, channels = node.dtype.itemsize, _positions(node), node.input_shape[-1]
        moved, image = (
            operands.workspace + super().workspace_bytes(node, plan, target),
            node.in_features * size,
        )
        source, copy = (
            BoxSide(operands.x, (image, channels * size, size)),
            BoxSide(moved, (image, size, positions * size)),
        )
        move = copy_step(target.isa, size, (node.batch, positions, channels), source, copy)
        return [move, *super().steps(node, plan, target, operands.replace(x=moved))]

    def _moves_input(self, node: Any, plan: GemmPlan, target: Target) -> bool:
        return _positions(node) > 1 and self.weight_format(node, plan, target) is None


def _positions(node: Any) -> int:
    """How many pixels an image has, where that makes the order of its features differ from the weights'."""
    return prod(node.input_shape[1:-1]) if node.channels_last and node.in_features else 1
