"""`ref_any`: a node's NumPy reference as a family. It takes every valid node, and comes last."""

import math
from typing import Any

from ..impl_type import ImplDescType
from ..problem import KINDS, Node
from .family import Family, Plan, Target
from .key import Key


class Everything(Key):
    """The key that refuses nothing."""

    def is_for(self, node: Node) -> bool:
        return True

    def refusal(self, *_: Any) -> None:
        return None


class Fallback(Family):
    name = "reference"
    flags = ImplDescType.ref_any
    key = Everything(frozenset(kind.__name__ for kind in KINDS.values()))
    is_native = False

    def estimate(self, node: Node, plan: Plan, target: Target) -> float:
        return math.inf

    def compute(self, node: Node, *inputs: Any, **quantization: Any) -> Any:
        return node.reference(*inputs, **quantization)
