"""Tells when the end of a model should run node by node in NumPy, instead of being planned.

A detector ends in hundreds of operators on a few boxes, whose number differs from image to image. Planning
those for each number would take several times as long as the network before them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .operators import OPERATORS
from .source import SourceNode, nested_nodes

# So few nodes are planned in about a millisecond.
MAX_ALWAYS_PLANNED = 8
# On this many, NumPy takes about as long as planning the node does.
MAX_ELEMENTS = 1 << 16
# The native operators that are one call of NumPy, and mean the same in the reference from this opset on.
FIRST_OPSET = 11
LIGHT = frozenset(
    """
    Abs Add And ArgMax ArgMin Cast Ceil Clip Concat Div Equal Exp Expand Flatten Floor Gather Greater
    GreaterOrEqual Identity Less LessOrEqual Log Max Min Mul Neg Not Or Pow Reciprocal ReduceMax ReduceMin
    ReduceSum Relu Reshape Round Shape Sigmoid Size Slice Split Sqrt Squeeze Sub Tile Transpose
    Unsqueeze Where
    """.split()
)


def are_light(nodes: Sequence[SourceNode]) -> bool:
    """Whether these are many nodes, each of which is light or would run in NumPy anyway."""
    if len(nodes) <= MAX_ALWAYS_PLANNED or nodes[0].opset < FIRST_OPSET:
        return False
    operators = (inner.op_type for node in nodes for inner in nested_nodes(node.proto))
    return all(name in LIGHT or name not in OPERATORS for name in operators)


def is_worth_a_plan(result: Any) -> bool:
    """Whether a node has computed so much that kernels would be quicker after all. A view costs nothing."""
    return isinstance(result, np.ndarray) and result.size > MAX_ELEMENTS and result.flags.owndata
