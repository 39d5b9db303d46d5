"""What a graph shows of the zeros in a layer's input, which its kernels may skip."""

from __future__ import annotations

from ..problem.activation import AFTER_RELU, zeros_after
from . import ops
from .attention import Attention
from .graph import Graph
from .tensors import Tensor

_AFTER_SHORTCUT = 0.4  # and a ReLU; in the pretrained ResNet-50, most such layers get 0.3 to 0.6
_REACH = 8  # operations that are followed back
_MOVES = (ops.Reshape, ops.Expand, ops.Transpose, ops.Slice, ops.Concat)
# Their result is zero only by accident, unless all of their operands are.
_DENSE_FUNCTIONS = ("add", "sub", "gelu", "silu", "sigmoid", "tanh", "leaky_relu", "exp")


def expected_zeros(graph: Graph, tensor: Tensor, reach: int = _REACH) -> float | None:
    """A node's `zeros`: 0 where none come, and None where the graph does not tell."""
    op = graph.producer(tensor, ops.Op)
    if op is None or not reach or tensor.dtype.kind != "f":
        return None
    if isinstance(op, ops.Layer):
        share = zeros_after(op.activation)
        return _AFTER_SHORTCUT if share and op.residual else share
    if isinstance(op, ops.LayerNorm | Attention):
        return 0
    if isinstance(op, _MOVES):
        shares = {expected_zeros(graph, part, reach - 1) for part in op.inputs[:_REACH]}
        return shares.pop() if len(shares) == 1 and len(op.inputs) <= _REACH else None
    if isinstance(op, ops.Elementwise):
        return _of_formula(graph, op, len(op.operands) + len(op.formula) - 1, reach - 1)
    return None


def _of_formula(graph: Graph, op: ops.Elementwise, number: int, reach: int) -> float | None:
    """Of an operand or a term."""
    if number < len(op.operands):
        operand = op.operands[number]
        return 0 if operand.scalar() else expected_zeros(graph, operand, reach)
    function, arguments, _ = op.formula[number - len(op.operands)]
    if function == "relu":
        return AFTER_RELU
    if function == "mul" and reach:
        shares = [_of_formula(graph, op, argument, reach - 1) for argument in arguments]
        return max(filter(None, shares), default=None if None in shares else 0)
    return 0 if function in _DENSE_FUNCTIONS else None
