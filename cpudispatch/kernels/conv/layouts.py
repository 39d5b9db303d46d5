"""Running a family that needs channels last on channels first, with a change of layout before and after."""

import math
from functools import lru_cache
from typing import TypeVar

from ...machine.isa import Isa
from ...problem import Convolution
from ...runtime.memory import aligned
from ...runtime.program import Step
from ..copying.driver import reorder_step
from ..family import Target
from ..operands import Operands
from ..tile import cost

_Node = TypeVar("_Node", bound=Convolution)


@lru_cache(maxsize=64)
def channels_last(node: _Node) -> _Node:
    if node.channels_last:
        return node
    return node.with_options(input_shape=(node.batch, *node.input_size, node.in_channels), channels_last=True)


def _copies(node: Convolution) -> tuple[int, int]:
    """The bytes of the input's copy and of the output's. One channel lies the same in both layouts."""
    x = math.prod(node.input_shape) * node.dtype.itemsize * (node.in_channels > 1)
    y = math.prod(node.output_shape) * node.output_dtype.itemsize * (node.out_channels > 1)
    return (0, 0) if node.channels_last else (aligned(x), aligned(y))


def workspace_bytes(node: Convolution) -> int:
    x, y = _copies(node)
    return x + y * (1 + node.residual)


def cycles(node: Convolution, target: Target) -> float:
    size, run = workspace_bytes(node), min(node.in_channels, node.out_channels)
    moving = cost.move(target.costs, size / 4, run, target.isa.vector_bytes // 4, transposes=True)
    return moving + 2 * cost.stream(size, target)


def around(node: Convolution, isa: Isa, operands: Operands) -> tuple[list[Step], Operands, list[Step]]:
    """The steps before, the operands of `channels_last(node)`, and the steps after."""
    before, after, x = [], [], operands.workspace
    y, inner = x + _copies(node)[0], operands.replace(workspace=x + workspace_bytes(node))
    if not node.channels_last and node.in_channels > 1:
        before.append(reorder_step(isa, node.input_shape, node.dtype, operands.x, x, to_last=True))
        inner = inner.replace(x=x)
    if not node.channels_last and node.out_channels > 1:
        output, residual = (
            (node.output_shape, node.output_dtype),
            y + _copies(node)[1] if node.residual else 0,
        )
        if node.residual:
            before.append(reorder_step(isa, *output, operands.residual, residual, to_last=True))
        after.append(reorder_step(isa, *output, operands.y, y, to_last=False))
        inner = inner.replace(y=y, residual=residual)
    return before, inner, after
