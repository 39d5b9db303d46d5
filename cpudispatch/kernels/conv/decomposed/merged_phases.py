"""Transposed convolution as one ordinary convolution, and a depth-to-space.

If the stride divides the kernel, the phases of a *cell* of outputs all read the same window. As the channels
of one layer they read the input once, fill the vectors however few the outputs are, and can take Winograd's
algorithm. The outputs that padding crops from the outer cells are computed too.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ....base.strides import dense_strides
from ....base.symbols import least, most
from ....compile.drivers import ceil_div
from ....impl_type import ImplDescType
from ....problem import ConvTransposeNode
from ....runtime.memory import aligned
from ....runtime.program import Step
from ...copying.driver import BoxSide, copy_step
from ...family import Family, Plan, Target
from ...key import FEATURES, Key
from ...operands import Operands, Ref, Strides, after, is_given
from ...tile import cost
from .. import staging
from ..direct.family import Direct
from ..direct.rounded import RoundedDirect
from ..rowwise.family import Rowwise
from ..winograd.family import Winograd
from ..winograd.integer import RoundedWinograd
from .parts import Chosen, Decomposition, PartsPlan, Reach, SubLayer

MAX_PHASES = 256


class _Run(NamedTuple):
    """Along one axis: some adjacent phases of some cells, and the first output that they make."""

    cell: int
    cells: int
    phase: int
    phases: int
    output: int


class MergedPhases(Decomposition):
    name = "merged phases"
    flags = ImplDescType.jit
    key = Key(frozenset({"ConvTransposeNode"}), features=FEATURES - {"dilation", "groups", "residual"})
    _families: tuple[Family, ...] = (Direct(), Rowwise(), RoundedDirect())

    def decline(self, node: ConvTransposeNode, target: Target) -> str | None:
        if any(taps % step for taps, step in zip(node.kernel_size, node.stride, strict=True)):
            return f"needs a stride that divides the kernel, got {node.stride} and {node.kernel_size}"
        if math.prod(node.stride) > MAX_PHASES:
            return f"needs strides whose product is at most {MAX_PHASES}, got {node.stride}"
        return self.validate_plan(node, PartsPlan(), target)

    def parts(self, node: ConvTransposeNode) -> list[SubLayer]:
        axes, phases = [], []
        for size, taps, step, (before, _) in zip(
            node.output_size, node.kernel_size, node.stride, node.padding, strict=True
        ):
            phases.append([range(taps - step + phase, -1, -step) for phase in range(step)])
            cells = ceil_div(before % step + size, step)
            axes.append(Reach(phases[-1][0], cells, before // step + 1 - taps // step))
        return [SubLayer.of(node, axes, list(itertools.product(*phases)))]

    def families(self, part: SubLayer, plan: Plan) -> tuple[Family, ...]:
        return self._families

    def own_bytes(self, node: ConvTransposeNode) -> int:
        """The bias for every phase, and the cells."""
        (part,) = self.parts(node)
        return (
            aligned(8 * part.node.out_channels)
            + math.prod(part.node.output_shape) * node.output_dtype.itemsize
        )

    def own_cycles(self, node: ConvTransposeNode, target: Target) -> float:
        elements, run = math.prod(node.output_shape), node.out_channels * node.stride[-1]
        moving = cost.move(target.costs, elements, run, target.isa.lanes(node.output_dtype), transposes=False)
        return moving + cost.stream(2 * elements * node.output_dtype.itemsize, target)

    def run(
        self, node: Any, parts: list[tuple[Chosen, Ref]], target: Target, operands: Operands
    ) -> list[Step]:
        (((part, _, family, plan), weights),) = parts
        cells, bias, steps = operands.workspace + aligned(8 * part.node.out_channels), 0, []
        if is_given(operands.bias):
            bias, size = operands.workspace, staging.work_dtype(part.node).itemsize
            copies = BoxSide(operands.bias, (0, size)), BoxSide(bias, (node.out_channels * size, size))
            steps.append(copy_step(target.isa, size, (len(part.filters), node.out_channels), *copies))
        views = part.views(node, operands)
        inner = views.replace(weights=weights, bias=bias, y=cells, strides=Strides(x=views.strides.x))
        steps += family.steps(part.node, plan, target, inner)
        return [*steps, *_spread(node, part, cells, target, operands)]


class MergedWinograd(MergedPhases):
    name = "merged phases by winograd"
    flags = Winograd.flags
    key = replace(MergedPhases.key, features=MergedPhases.key.features - {"strict"})
    _families = (Winograd(), RoundedWinograd())


def _runs(node: ConvTransposeNode, axis: int) -> list[_Run]:
    """Each phase by itself, or along the last axis: the cropped first cell, whole cells, and the last."""
    size, step = node.output_size[axis], node.stride[axis]
    cropped = node.padding[axis][0] % step
    if axis < node.rank - 1:
        return [
            _Run((cropped + at) // step, ceil_div(size - at, step), (cropped + at) % step, 1, at)
            for at in range(step)
        ]
    head = least(-cropped % step, size)
    whole, tail = divmod(most(size - head, 0), step)
    first = int(cropped > 0)
    return [
        _Run(0, 1, cropped, head, 0),
        _Run(first, whole, 0, step, head),
        _Run(first + whole, 1, 0, tail, size - tail),
    ]


def _spread(
    node: ConvTransposeNode, part: SubLayer, cells: int, target: Target, operands: Operands
) -> Iterator[Step]:
    """Depth to space."""
    size, channels = node.output_dtype.itemsize, node.out_channels
    by_image, *by_cell, _ = dense_strides(part.node.output_shape, size)
    by_phase = dense_strides(node.stride, channels * size)
    to_image, *to_pixel, _ = operands.strides.y or dense_strides(node.output_shape, size)
    to_cell = [step * stride for step, stride in zip(node.stride, to_pixel, strict=True)]
    for runs in itertools.product(*(_runs(node, axis) for axis in range(node.rank))):
        source = cells + sum(
            r.cell * c + r.phase * p for r, c, p in zip(runs, by_cell, by_phase, strict=True)
        )
        place = after(
            operands.y, sum(run.output * stride for run, stride in zip(runs, to_pixel, strict=True))
        )
        # Adjacent phases are one run, unless the output is a view with gaps between its pixels.
        apart, length = (
            (1, runs[-1].phases * channels)
            if to_pixel[-1] == channels * size
            else (runs[-1].phases, channels)
        )
        extents = node.batch, *(run.cells for run in runs[:-1]), apart, runs[-1].cells, length
        of = by_image, *by_cell[:-1], by_phase[-1], by_cell[-1], size
        to = to_image, *to_cell[:-1], to_pixel[-1], to_cell[-1], size
        yield copy_step(target.isa, size, extents, BoxSide(source, of), BoxSide(place, to))
