"""A convolution of stride 2 as convolutions of stride 1, which Winograd's algorithm can run.

Along an axis, the even taps read only the even inputs, and the odd taps the odd ones. So a 3×3 kernel is the
sum of a 2×2, a 2×1, a 1×2 and a 1×1 kernel, each on a quarter of the pixels, and those take little more than
half the multiplications.
"""

import itertools
import math

from ....problem import ConvNode
from ....runtime.program import Step
from ...family import Family, Plan, Target
from ...key import FEATURES, Key
from ...operands import Operands, Ref, Strides
from ...tile import cost
from .. import staging
from ..direct.family import Direct
from ..direct.rounded import RoundedDirect
from ..winograd.family import Winograd
from ..winograd.integer import RoundedWinograd
from .parts import Chosen, Decomposition, PartsPlan, Reach, SubLayer

# With fewer, the four passes over the output cost what the products save. On Zen 3, 32 inputs gained
# nothing, 64 took three quarters of the time, and 128 two thirds.
MIN_CHANNELS = 64

_WINOGRAD: tuple[Family, ...] = (Winograd(), RoundedWinograd())
_ALL = (*_WINOGRAD, Direct(), RoundedDirect())


class InputPhases(Decomposition):
    name = "input phases"
    flags = Winograd.flags
    key = Key(
        frozenset({"ConvNode"}), ranks=frozenset({2}), features=FEATURES - {"strict", "dilation", "groups"}
    )

    def decline(self, node: ConvNode, target: Target) -> str | None:
        if node.stride != (2, 2) or min(node.kernel_size) < 3:
            return f"needs stride 2 and at least 3 taps, got {node.stride} and {node.kernel_size}"
        if min(node.weight_shape[:2]) < MIN_CHANNELS:
            return f"needs at least {MIN_CHANNELS} inputs and outputs to gain anything at stride 2"
        if node.output_dtype != staging.work_dtype(node):
            return "needs an output of the type that is summed in"
        return self.validate_plan(node, PartsPlan(), target)

    def parts(self, node: ConvNode) -> list[SubLayer]:
        """Each adds to the one before. The last has the most taps, and takes the activation."""
        sides = zip(node.kernel_size, node.output_size, node.padding, strict=True)
        along = [
            [Reach(range(at, taps, 2), size, at - before, 2) for at in (1, 0)]
            for taps, size, (before, _) in sides
        ]
        return [
            SubLayer.of(
                node,
                axes,
                residual=node.residual or index > 0,
                activation=node.activation if index == 3 else None,
            )
            for index, axes in enumerate(itertools.product(*along))
        ]

    def families(self, part: SubLayer, plan: Plan) -> tuple[Family, ...]:
        return _ALL if any(axis.taps.start for axis in part.axes) else _WINOGRAD

    def own_bytes(self, node: ConvNode) -> int:
        return math.prod(node.output_shape) * node.output_dtype.itemsize

    def own_cycles(self, node: ConvNode, target: Target) -> float:
        return 6 * cost.stream(self.own_bytes(node), target)

    def takes(self, node: ConvNode, strides: Strides) -> bool:  # type: ignore[override]
        return not strides.y

    def run(
        self, node: ConvNode, parts: list[tuple[Chosen, Ref]], target: Target, operands: Operands
    ) -> list[Step]:
        steps, bias, residual = [], operands.bias, operands.residual
        # No kernel may write where its residual is, so the sums go back and forth.
        for ((part, _, family, plan), weights), y in zip(
            parts, [operands.workspace, operands.y] * 2, strict=True
        ):
            views = part.views(node, operands)
            inner = views.replace(
                weights=weights, bias=bias, residual=residual, y=y, strides=Strides(x=views.strides.x)
            )
            steps += family.steps(part.node, plan, target, inner)
            bias, residual = 0, y
        return steps
