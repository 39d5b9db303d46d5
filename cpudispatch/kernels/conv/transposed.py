"""Transposed convolution as one ordinary convolution for each *phase* of the stride.

The outputs whose position leaves the same remainder by the stride all meet the same taps. Those taps,
reversed, are a convolution of stride 1, whose result is spread over the output. No zero is ever multiplied.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...impl_type import ImplDescType
from ...machine.isa import Isa
from ...problem import ConvNode, ConvTransposeNode
from ...runtime.memory import aligned
from ...runtime.program import Step
from .. import cost
from ..box_copy import Place, copy_step, reorder_step
from ..family import Family, Key, Operands, Plan, Ref, Target, WeightFormat, after
from .depthwise import Depthwise
from .direct import Direct
from .geometry import dense_strides

# Each phase is a few steps, and takes a millisecond to plan.
MAX_PHASES = 4096
MIN_CHANNELS_TO_REORDER = 8

_INNER: dict[str, Family] = {family.name: family for family in (Direct(), Depthwise())}


class _AxisPhase(NamedTuple):
    """The outputs `remainder + stride * range(outputs)` along one axis, as a convolution."""

    remainder: int
    outputs: int
    taps: range  # of the weights, in the convolution's order
    dilation: int
    padding: tuple[int, int]
    skipped: int  # results of the convolution that lie before the output's start


def _axis_phase(node: ConvTransposeNode, axis: int, remainder: int) -> _AxisPhase:
    stride, dilation = node.stride[axis], node.dilation[axis]
    outputs = len(range(remainder, node.output_size[axis], stride))
    # Output `remainder + stride * q` meets tap t at input `q + (shift - t * dilation) / stride`.
    shift, common = remainder + node.padding[axis][0], math.gcd(stride, dilation)
    last_taps = range(node.kernel_size[axis] - 1, -1, -1)[: stride // common]
    last = next((tap for tap in last_taps if (shift - tap * dilation) % stride == 0), None)
    if last is None:
        return _AxisPhase(remainder, outputs, range(0), 1, (0, 0), 0)
    taps = range(last, -1, -(stride // common))
    first_input = (shift - last * dilation) // stride
    last_input = first_input + max(outputs, 1) - 1 + (len(taps) - 1) * (dilation // common)
    padding = max(-first_input, 0), max(last_input + 1 - node.input_size[axis], 0)
    return _AxisPhase(remainder, outputs, taps, dilation // common, padding, max(first_input, 0))


class _Phase(NamedTuple):
    axes: tuple[_AxisPhase, ...]
    node: ConvNode


def _phase(node: ConvTransposeNode, axes: tuple[_AxisPhase, ...]) -> _Phase:
    size, channels, groups = node.input_size, node.in_channels, node.groups
    if not all(axis.taps for axis in axes):
        # No tap reaches these outputs. A convolution of no channels gives them bias, residual and activation.
        axes = tuple(_AxisPhase(axis.remainder, axis.outputs, range(1), 1, (0, 0), 0) for axis in axes)
        size, channels, groups = tuple(max(axis.outputs, 1) for axis in axes), 0, 1
    inner = ConvNode(
        (node.batch, *size, channels) if node.channels_last else (node.batch, channels, *size),
        (node.out_channels, channels // groups, *(len(axis.taps) for axis in axes)),
        padding=[axis.padding for axis in axes],
        dilation=[axis.dilation for axis in axes],
        groups=groups,
        dtype=node.dtype,
        weight_dtype=node.weight_dtype,
        channels_last=node.channels_last,
        activation=node.activation,
        residual=node.residual,
    )
    return _Phase(axes, inner)


@lru_cache(maxsize=16)
def _working(node: ConvTransposeNode) -> ConvTransposeNode:
    """The node that is computed. Changing the layout once is cheaper than having each phase do it."""
    if node.channels_last or node.out_channels < MIN_CHANNELS_TO_REORDER:
        return node
    return replace(node, input_shape=(node.batch, *node.input_size, node.in_channels), channels_last=True)


@lru_cache(maxsize=16)
def _phases(node: ConvTransposeNode) -> list[_Phase]:
    node = _working(node)
    along = [[_axis_phase(node, axis, r) for r in range(stride)] for axis, stride in enumerate(node.stride)]
    return [_phase(node, axes) for axes in itertools.product(*along)]


@lru_cache(maxsize=256)
def _inner(node: ConvNode, name: str, target: Target) -> tuple[Family, Any, float] | None:
    """The family for a phase, its best plan and the seconds that this takes; None if it declines."""
    family = _INNER[name if node.in_channels else Direct.name]
    if family.key.refusal(Key.of(node), node, target.isa) or family.decline(node, target):
        return None
    timed = [(plan, family.estimate(node, plan, target)) for plan in family.plans(node, target)]
    return family, *min(timed, key=lambda pair: pair[1])


@dataclass(frozen=True)
class PhasedWeights:
    """A `WeightFormat`: each phase's taps as its convolution wants them, then room to gather one phase's."""

    isa: Isa
    shape: tuple[int, ...]
    groups: int
    dtype: np.dtype
    phases: tuple[tuple[tuple[range, ...], WeightFormat], ...]  # those that have taps

    @property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(aligned(inner.nbytes) for _, inner in self.phases)]

    @property
    def nbytes(self) -> int:
        most_taps = max((math.prod(map(len, taps)) for taps, _ in self.phases), default=0)
        return self.offsets[-1] + math.prod(self.shape[:2]) * most_taps * self.dtype.itemsize

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        inputs, outputs, itemsize = self.shape[0] // self.groups, self.shape[1], self.dtype.itemsize
        group, by_input, by_output, *by_tap = dense_strides((self.groups, inputs, *self.shape[1:]), itemsize)
        *offsets, spare = self.offsets
        steps = []
        for (taps, inner), offset in zip(self.phases, offsets, strict=True):
            kernel = [len(along) for along in taps]
            start = sum(along.start * stride for along, stride in zip(taps, by_tap, strict=True))
            of = [along.step * stride for along, stride in zip(taps, by_tap, strict=True)]
            to = dense_strides((self.groups, outputs, inputs, *kernel), itemsize)
            given = Place(source, start, (*of, group, by_output, by_input))
            gathered = Place(target, spare, (*to[3:], *to[:3]))
            steps.append(
                copy_step(self.isa, itemsize, (*kernel, self.groups, outputs, inputs), given, gathered)
            )
            steps += inner.steps(after(target, spare), after(target, offset))
        return steps

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        weights = np.empty((self.groups, self.shape[0] // self.groups, *self.shape[1:]), self.dtype)
        for (taps, inner), offset in zip(self.phases, self.offsets, strict=False):
            part = inner.unpack(packed[offset:])
            part = part.reshape(self.groups, self.shape[1], *part.shape[1:]).swapaxes(1, 2)
            where: Any = (..., *np.ix_(*taps))
            weights[where] = part
        return weights.reshape(self.shape)


@dataclass(frozen=True)
class PhasePlan(Plan):
    inner: str  # the family that runs the phases

    ALLOWED: ClassVar = {"inner": tuple(_INNER)}


class ConvTranspose(Family):
    name = "conv_transpose"
    flags = ImplDescType.jit
    key = Key(frozenset({"ConvTransposeNode"}))
    plan_type = PhasePlan

    def decline(self, node: ConvTransposeNode, target: Target) -> str | None:
        if math.prod(node.stride) > MAX_PHASES:
            return f"needs strides whose product is at most {MAX_PHASES}, got {node.stride}"
        if not self.plans(node, target):
            return f"needs a window that fits in scratch memory, got dilation {node.dilation}"
        return None

    def plans(self, node: ConvTransposeNode, target: Target) -> list[PhasePlan]:
        return [plan for plan in map(PhasePlan, _INNER) if not self.misfit(node, plan, target)]

    def misfit(self, node: ConvTransposeNode, plan: PhasePlan, target: Target) -> str | None:
        if all(_inner(phase.node, plan.inner, target) for phase in _phases(node)):
            return None
        return f"{plan.inner} cannot run the phases"

    def _parts(
        self, node: ConvTransposeNode, plan: PhasePlan, target: Target
    ) -> list[tuple[_Phase, Family, Any, float]]:
        found = [(phase, _inner(phase.node, plan.inner, target)) for phase in _phases(node)]
        return [(phase, *inner) for phase, inner in found if inner]

    def estimate(self, node: ConvTransposeNode, plan: PhasePlan, target: Target) -> float:
        lanes = target.isa.lanes(node.output_dtype)
        run = node.out_channels if _working(node).channels_last else 1
        cycles = cost.move(math.prod(node.output_shape) * (1 + node.residual), run, lanes, transposes=False)
        if not node.constant_weights:
            cycles += 2 * cost.packing(self.weight_format(node, plan, target).nbytes)
        phases = sum(seconds for *_, seconds in self._parts(node, plan, target))
        return phases + cost.seconds(cycles) / target.threads

    def weight_format(self, node: ConvTransposeNode, plan: PhasePlan, target: Target) -> PhasedWeights:
        phases = []
        for phase, family, inner_plan, _ in self._parts(node, plan, target):
            if phase.node.in_channels:
                inner = family.weight_format(phase.node, inner_plan, target)
                assert inner is not None
                phases.append((tuple(axis.taps for axis in phase.axes), inner))
        return PhasedWeights(target.isa, node.weight_shape, node.groups, node.weight_dtype, tuple(phases))

    def workspace_bytes(self, node: ConvTransposeNode, plan: PhasePlan, target: Target) -> int:
        """One phase's result and its residual, then perhaps the input, output and residual, channels last."""
        size = _phase_bytes(node) * (1 + node.residual)
        if _working(node) != node:
            size += _input_bytes(node) + _output_bytes(node) * (1 + node.residual)
        return size

    def steps(
        self, node: ConvTransposeNode, plan: PhasePlan, target: Target, operands: Operands
    ) -> list[Step]:
        if _working(node) == node:
            return self._phase_steps(node, plan, target, operands)
        isa = target.isa
        x = operands.workspace + _phase_bytes(node) * (1 + node.residual)
        y = x + _input_bytes(node)
        residual = y + _output_bytes(node) if node.residual else 0
        steps = [reorder_step(isa, node.input_shape, node.dtype, operands.x, x, to_last=True)]
        if node.residual:
            steps.append(
                reorder_step(
                    isa, node.output_shape, node.output_dtype, operands.residual, residual, to_last=True
                )
            )
        steps += self._phase_steps(
            _working(node), plan, target, replace(operands, x=x, y=y, residual=residual)
        )
        return [*steps, reorder_step(isa, node.output_shape, node.output_dtype, operands.y, y, to_last=False)]

    def _phase_steps(
        self, node: ConvTransposeNode, plan: PhasePlan, target: Target, operands: Operands
    ) -> list[Step]:
        result = operands.workspace
        residual = result + _phase_bytes(node) if node.residual else 0
        offsets = iter(self.weight_format(node, plan, target).offsets)
        itemsize = node.output_dtype.itemsize
        steps = []
        for phase, family, inner_plan, _ in self._parts(node, plan, target):
            weights = after(operands.weights, next(offsets)) if phase.node.in_channels else operands.weights
            if not all(axis.outputs for axis in phase.axes):
                continue
            extents, in_phase, in_output = _correspondence(node, phase)
            if node.residual:
                source, copy = in_output._replace(ref=operands.residual), in_phase._replace(ref=residual)
                steps.append(copy_step(target.isa, itemsize, extents, source, copy))
            inner = replace(operands, weights=weights, y=result, residual=residual, workspace=0)
            steps += family.steps(phase.node, inner_plan, target, inner)
            source, spread = in_phase._replace(ref=result), in_output._replace(ref=operands.y)
            steps.append(copy_step(target.isa, itemsize, extents, source, spread))
        return steps


def _phase_bytes(node: ConvTransposeNode) -> int:
    return aligned(
        max(math.prod(phase.node.output_shape) for phase in _phases(node)) * node.output_dtype.itemsize
    )


def _input_bytes(node: ConvTransposeNode) -> int:
    return aligned(math.prod(node.input_shape) * node.dtype.itemsize)


def _output_bytes(node: ConvTransposeNode) -> int:
    return aligned(math.prod(node.output_shape) * node.output_dtype.itemsize)


def _correspondence(node: ConvTransposeNode, phase: _Phase) -> tuple[list[int], Place, Place]:
    """A phase's outputs: their extents, where they are in its own result, and where in the whole output."""
    extents = list(node.output_shape)
    own, whole = (
        list(dense_strides(item.output_shape, node.output_dtype.itemsize)) for item in (phase.node, node)
    )
    own_offset = whole_offset = 0
    first_spatial = 1 if node.channels_last else 2
    for index, (axis, stride) in enumerate(zip(phase.axes, node.stride, strict=True), first_spatial):
        extents[index] = axis.outputs
        own_offset += axis.skipped * own[index]
        whole_offset += axis.remainder * whole[index]
        whole[index] *= stride
    return extents, Place(0, own_offset, own), Place(0, whole_offset, whole)
