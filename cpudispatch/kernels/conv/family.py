"""What the families that work in blocks of pixels share: their estimate, and that they take any view."""

from typing import Any

from ...problem import ConvNode
from ..extents import sample
from ..family import Family, Target
from ..operands import Strides
from ..tile import cost
from . import staging


class BlockFamily(Family):
    def work(self, node: ConvNode, plan: Any, target: Target) -> tuple[float, int]:
        """Cycles on one thread, and the number of items."""
        raise NotImplementedError

    def estimate(self, node: ConvNode, plan: Any, target: Target) -> float:
        weights = None if node.constant_weights else self.weight_format(node, plan, target)
        return cost.on_threads(*self.work(node, plan, target), weights.nbytes if weights else 0, target)

    def seconds(self, node: ConvNode, plan: Any, target: Target) -> float:
        """For the step of a node that may be symbolic."""
        return target.costs.seconds(self.work(sample(node), plan, target)[0])

    def takes(self, node: ConvNode, strides: Strides) -> bool:
        return True

    @staticmethod
    def storing(node: ConvNode, pixels: float, lanes: int, target: Target) -> float:
        """The cycles that it takes to move sums, channels last, to the output if they are not made there."""
        if staging.can_write_in_place(node):
            return 0
        channels = node.out_channels
        return cost.move(target.costs, pixels * channels, channels, lanes, transposes=not node.channels_last)
