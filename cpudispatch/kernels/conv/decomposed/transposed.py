"""Transposed convolution as one ordinary convolution for each *phase* of the stride.

The outputs whose position leaves the same remainder by the stride all meet the same taps. Those taps,
reversed, are a convolution of stride 1, whose result is spread over the output. No zero is ever multiplied.
"""

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

from ....compile.drivers import ceil_div
from ....impl_type import ImplDescType
from ....problem import ConvTransposeNode
from ....runtime.program import Step
from ...family import Family, Plan, Target
from ...key import ALL_TYPES, Key
from ...operands import Operands, Ref
from ..depthwise.family import Depthwise
from ..direct.family import Direct
from ..direct.rounded import RoundedDirect
from .parts import Chosen, Decomposition, PartsPlan, Reach, SubLayer

# Each phase is a step, and takes a millisecond to plan.
MAX_PHASES = 4096

_INNER: dict[str, tuple[Family, ...]] = {"direct": (Direct(), RoundedDirect()), "depthwise": (Depthwise(),)}


@dataclass(frozen=True)
class PhasePlan(PartsPlan):
    inner: str  # the family that runs the phases

    ALLOWED: ClassVar = PartsPlan.ALLOWED | {"inner": tuple(_INNER)}


class ConvTranspose(Decomposition):
    name = "conv_transpose"
    flags = ImplDescType.jit
    key = Key(frozenset({"ConvTransposeNode"}), types=ALL_TYPES)
    plan_type: type[Plan] = PhasePlan

    def decline(self, node: ConvTransposeNode, target: Target) -> str | None:
        if math.prod(node.stride) > MAX_PHASES:
            return f"needs strides whose product is at most {MAX_PHASES}, got {node.stride}"
        if not self.plans(node, target):
            return f"needs a window that fits in scratch memory, got dilation {node.dilation}"
        return None

    def plans(self, node: ConvTransposeNode, target: Target) -> list[PhasePlan]:
        return [plan for plan in map(PhasePlan, _INNER) if not self.validate_plan(node, plan, target)]

    def parts(self, node: ConvTransposeNode) -> list[SubLayer]:
        along = [[_phase(node, axis, r) for r in range(stride)] for axis, stride in enumerate(node.stride)]
        return [SubLayer.of(node, axes) for axes in itertools.product(*along)]

    def families(self, part: SubLayer, plan: PhasePlan) -> tuple[Family, ...]:
        return _INNER[plan.inner if part.node.in_channels else "direct"]

    def run(
        self, node: ConvTransposeNode, parts: list[tuple[Chosen, Ref]], target: Target, operands: Operands
    ) -> list[Step]:
        steps = []
        for (part, _, family, plan), weights in parts:
            if all(axis.outputs > 0 for axis in part.axes):
                steps += family.steps(
                    part.node, plan, target, part.views(node, operands).replace(weights=weights)
                )
        return steps


def _phase(node: ConvTransposeNode, axis: int, remainder: int) -> Reach:
    """The outputs `remainder + stride * q` meet tap t at input `q + (shift - t * dilation) / stride`."""
    stride, dilation = node.stride[axis], node.dilation[axis]
    outputs = ceil_div(node.output_size[axis] - remainder, stride)
    shift, common = remainder + node.padding[axis][0], math.gcd(stride, dilation)
    last_taps = range(node.kernel_size[axis] - 1, -1, -1)[: stride // common]
    last = next((tap for tap in last_taps if (shift - tap * dilation) % stride == 0), -1)
    taps, first_input = range(last, -1, -(stride // common)), (shift - last * dilation) // stride
    return Reach(taps, outputs, first_input if taps else 0, 1, remainder, stride, dilation // common)
