"""`gemm_<isa>` for a FullyConnectedNode, after clDNN's kernel: the weights are reordered for the input.

Features count in channels-first order. For an input with channels last, packing puts the weights in the
input's order once, so that a call reads the input as it lies. Weights that are not packed ahead stay as
they are, and the input, which is far smaller, is reordered instead.
"""

from dataclasses import replace
from math import prod
from typing import Any

from ...base.dtypes import storage_type
from ...codegen import moves
from ...runtime.memory import aligned
from ...runtime.native import Record, call, fields, task
from ...runtime.program import Step, resolve
from ..family import Operands, Target
from .matmul import Gemm
from .product import GemmPlan
from .weights import Panels

_BYTES_PER_SECOND = 10e9


@task(fields("copy source target positions channels size"))
def _move_channels_first(args: Record, frame: int, item: int, scratch: int) -> None:
    offset = item * args.positions * args.channels * args.size
    source, target = resolve(frame, args.source) + offset, resolve(frame, args.target) + offset
    strides = (0, args.channels * args.size, args.size, 0, args.size, args.positions * args.size)
    call(args.copy, source, target, 1, args.positions, args.channels, *strides)


class FullyConnected(Gemm):
    name = "fully_connected"
    key = replace(Gemm.key, nodes=frozenset({"FullyConnectedNode"}))

    def weight_format(self, node: Any, plan: GemmPlan, target: Target) -> Panels | None:
        panels = super().weight_format(node, plan, target)
        # A word of 8-bit weights cannot hold the channels of two positions.
        if panels is None or node.input_shape[-1] % panels.group:
            return panels
        return replace(panels, positions=_positions(node))

    def workspace_bytes(self, node: Any, plan: GemmPlan, target: Target) -> int:
        moved = prod(node.input_shape) * node.dtype.itemsize if self._moves_input(node, plan, target) else 0
        return aligned(moved) + super().workspace_bytes(node, plan, target)

    def steps(self, node: Any, plan: GemmPlan, target: Target, operands: Operands) -> list[Step]:
        if not self._moves_input(node, plan, target):
            return super().steps(node, plan, target, operands)
        size = node.dtype.itemsize
        bits = storage_type(size)
        moved = operands.workspace + super().workspace_bytes(node, plan, target)
        args = {
            "copy": moves.copy(target.isa, bits, bits, bits),
            "source": operands.x,
            "target": moved,
            "positions": _positions(node),
            "channels": node.input_shape[-1],
            "size": size,
        }
        move = Step(_move_channels_first, args, node.batch, prod(node.input_shape) * size / _BYTES_PER_SECOND)
        return [move, *super().steps(node, plan, target, replace(operands, x=moved))]

    def _moves_input(self, node: Any, plan: GemmPlan, target: Target) -> bool:
        if _positions(node) == 1:
            return False
        panels = self.weight_format(node, plan, target)
        return panels is None or panels.positions == 1


def _positions(node: Any) -> int:
    """How many pixels an image has, where that makes the order of its features differ from the weights'."""
    return prod(node.input_shape[1:-1]) if node.channels_last and node.in_features else 1
