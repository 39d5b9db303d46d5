"""The two ways to run a chain: its layers in turn, or all of them a line at a time."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ....base.symbols import upper
from ....impl_type import ImplDescType
from ....problem import ChainNode, ConvNode
from ....problem.chain import MAX_LINKS
from ....runtime.memory import aligned
from ....runtime.program import Step
from ....runtime.scheduler import MEMO_BYTES
from ...candidates import Candidate, ranked
from ...copying import moves
from ...extents import sample
from ...family import Family, Plan, Target, WeightFormat
from ...key import Key
from ...operands import Operands, Ref, after, is_given
from ...tile import cost
from ...tile.finishing import Scratch
from .. import staging
from ..depthwise.family import Depthwise, on_ring
from ..direct.family import Direct, Pointwise
from ..direct.rounded import RoundedDirect
from . import driver

_DEPTHWISE = Depthwise()
# Each makes one step of a layer, and needs no workspace.
LAYER_FAMILIES = (Pointwise(), _DEPTHWISE, Direct(), RoundedDirect())
_MAX_RING_BYTES = staging.MAX_SCRATCH // 2
_ZERO = np.zeros(1, np.float64)


@dataclass(frozen=True)
class ChainWeights:
    """A `WeightFormat`: each layer's in its own."""

    formats: tuple[WeightFormat, ...]
    starts: tuple[int, ...]  # in bytes, among the given weights

    @property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(aligned(inner.nbytes) for inner in self.formats)]

    @property
    def nbytes(self) -> int:
        return self.offsets[-1]

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        places = zip(self.formats, self.starts, self.offsets, strict=False)
        return [
            step for inner, of, to in places for step in inner.steps(after(source, of), after(target, to))
        ]

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        places = zip(self.formats, self.offsets, strict=False)
        return np.concatenate([inner.unpack(packed[at:]).ravel() for inner, at in places])


@lru_cache(maxsize=256)
def _best(families: tuple[Family, ...], layer: ConvNode, target: Target) -> Candidate | None:
    return next(iter(ranked(families, layer, target)), None)


def _bytes(node: ConvNode) -> int:
    return math.prod(node.output_shape) * node.dtype.itemsize


def _spill(nbytes: float, footprint: float, target: Target) -> float:
    """The cycles that so many bytes take beyond those in L2, if `footprint` bytes pass before their use."""
    return (
        nbytes * (cost.stream(footprint, target) / footprint - 1 / target.costs.from_l2) if footprint else 0
    )


class ChainFamily(Family):
    """Runs a convolution for each layer, on the best of `LAYER_FAMILIES`."""

    key = Key(frozenset({"ChainNode"}))

    def chosen(self, node: ChainNode, target: Target) -> list[tuple[ConvNode, Any]]:
        """The convolutions, each with its `Candidate` or None."""
        raise NotImplementedError

    def decline(self, node: ChainNode, target: Target) -> str | None:
        if node.dtype != staging.work_dtype(node.layers[0]):
            return f"needs float32 or float64, got {node.dtype}"
        if any(0 in map(upper, layer.input_shape + layer.output_shape) for layer in node.layers):
            return "needs layers that are not empty"
        if not all(best for _, best in self.chosen(node, target)):
            return "needs layers that the direct and depthwise families can run"
        return None

    def arithmetic(self, node: ChainNode, plan: Any, target: Target) -> str:
        """The coarsest among the layers."""
        found = [
            best.family.arithmetic(part, best.plan, best.target) for part, best in self.chosen(node, target)
        ]
        return "int16" if "int16" in found else found[0]

    def remarks(self, node: ChainNode, plan: Any, target: Target) -> list[str]:
        return [
            f"{part.label} runs on {best.family.name}: {best.plan}"
            for part, best in self.chosen(sample(node), target)
        ]

    def weight_format(self, node: ChainNode, plan: Any, target: Target) -> ChainWeights:
        formats = (
            best.family.weight_format(part, best.plan, best.target)
            for part, best in self.chosen(node, target)
        )
        return ChainWeights(tuple(formats), tuple(at * node.dtype.itemsize for at in node.starts("weights")))

    def layer_steps(
        self, node: ChainNode, target: Target, operands: Operands, places: list[tuple[Ref, Ref]]
    ) -> list[Step]:
        """`places` are each layer's input and output."""
        steps, offsets, starts = [], self.weight_format(node, None, target).offsets, node.starts("bias")
        for (part, best), (x, y), offset, start in zip(
            self.chosen(node, target), places, offsets, starts, strict=False
        ):
            bias = operands.bias
            if is_given(bias):
                bias = bias[start:] if isinstance(bias, np.ndarray) else bias + start * node.dtype.itemsize
            residual = operands.residual if part.residual else 0
            own = Operands(x=x, y=y, weights=after(operands.weights, offset), bias=bias, residual=residual)
            (step,) = best.family.steps(part, best.plan, best.target, own.replace(tally=operands.tally))
            steps.append(step)
        return steps


class InTurn(ChainFamily):
    """What a model does with layers that it does not chain."""

    name = "layers in turn"
    flags = ImplDescType.jit

    def chosen(self, node: ChainNode, target: Target) -> list[tuple[ConvNode, Any]]:
        return [(layer, _best(LAYER_FAMILIES, sample(layer), target)) for layer in node.layers]

    def estimate(self, node: ChainNode, plan: Plan, target: Target) -> float:
        sizes = [_bytes(layer) for layer in node.layers[:-1]]
        spills = sum(_spill(size, size, target) for size in sizes if leaves_l2(size, target))
        layers = sum(best.estimate for _, best in self.chosen(node, target))
        return layers + target.costs.seconds(spills) / target.threads

    def workspace_bytes(self, node: ChainNode, plan: Plan, target: Target) -> int:
        return 2 * aligned(max(upper(_bytes(layer)) for layer in node.layers[:-1]))

    def steps(self, node: ChainNode, plan: Plan, target: Target, operands: Operands) -> list[Step]:
        half = self.workspace_bytes(node, plan, target) // 2
        between = [operands.workspace + number % 2 * half for number in range(len(node.layers) - 1)]
        return self.layer_steps(
            node, target, operands, list(itertools.pairwise([operands.x, *between, operands.y]))
        )


def leaves_l2(nbytes: int, target: Target) -> bool:
    """Whether a tensor goes through L3. With more threads its parts may fit in L2, but pass between them."""
    return nbytes > target.l2_bytes


def _span(layer: ConvNode) -> int:
    return (layer.kernel_size[0] - 1) * layer.dilation[0] + 1


def _can_follow(layer: ConvNode) -> bool:
    """Whether it can read its input from a ring of lines."""
    return _span(layer) == 1 or layer.in_channels == layer.groups == layer.out_channels


@lru_cache(maxsize=64)
def _line(layer: ConvNode) -> ConvNode:
    """The layer for one line of one image's output."""
    shape, padding = (1, _span(layer), *layer.input_shape[2:]), ((0, 0), layer.padding[1])
    return layer.with_options(input_shape=shape, stride=(1, layer.stride[1]), padding=padding)


def _line_bytes(shape: tuple[int, ...], node: ChainNode) -> int:
    return math.prod(shape[2:]) * node.dtype.itemsize


def _ring_bytes(node: ChainNode) -> list[int]:
    """For the input of each layer."""
    return [_span(layer) * upper(_line_bytes(layer.input_shape, node)) for layer in node.layers]


class ByLines(ChainFamily):
    """Every line is computed by the same steps, so it does not matter to the result which thread does it."""

    name = "layers by lines"
    flags = ImplDescType.jit | ImplDescType._1x1 | ImplDescType._dw

    def chosen(self, node: ChainNode, target: Target) -> list[tuple[ConvNode, Any]]:
        lines, alone = map(_line, node.layers), replace(target, threads=1)
        return [
            (
                line,
                _best((_DEPTHWISE,) if number and _span(line) > 1 else LAYER_FAMILIES, sample(line), alone),
            )
            for number, line in enumerate(lines)
        ]

    def decline(self, node: ChainNode, target: Target) -> str | None:
        if not all(map(_can_follow, node.layers[1:])):
            return "needs layers after the first that are depthwise, or have a kernel of height 1"
        if (size := sum(_ring_bytes(node))) > _MAX_RING_BYTES:
            return f"needs {size >> 20} MB of lines for each thread; the limit is {_MAX_RING_BYTES >> 20}"
        return super().decline(node, target)

    def estimate(self, node: ChainNode, plan: Plan, target: Target) -> float:
        return cost.on_threads(self._cycles(node, target), math.prod(node.output_shape[:2]), 0, target)

    def _cycles(self, node: ChainNode, target: Target) -> float:
        cycles, shared, footprint = 0.0, 0, sum(_ring_bytes(node)[1:])
        for layer, (_, best) in zip(node.layers[::-1], self.chosen(node, target)[::-1], strict=True):
            per_line = best.estimate * target.costs.hertz + target.costs.chained_line
            if layer is not node.layers[-1]:
                per_line += _spill(_line_bytes(layer.output_shape, node), footprint, target)
            # Where two threads' parts of the image meet, both compute the `shared` lines.
            cycles += per_line * (math.prod(layer.output_shape[:2]) + shared * (target.threads - 1))
            shared = max((shared - 1) * layer.stride[0] + _span(layer), 0)
        return cycles

    def steps(self, node: ChainNode, plan: Plan, target: Target, operands: Operands) -> list[Step]:
        bias, scratch = driver.BIAS if is_given(operands.bias) else 0, Scratch()
        inner = Operands(weights=driver.WEIGHTS, bias=bias, residual=driver.RESIDUAL, tally=operands.tally)
        steps = self.layer_steps(node, target, inner, [(driver.X, driver.Y)] * len(node.layers))
        records: list[dict[str, Any]] = [{} for _ in range(MAX_LINKS)]
        for record, layer, step, ring in zip(records, node.layers, steps, _ring_bytes(node), strict=False):
            if record is not records[0] and _span(layer) > 1:
                step = on_ring(step, _span(layer), driver.RING_START)
            record |= {"task": step.task.code, "args": step, "items": step.items}
            record |= {"stride": layer.stride[0], "before": layer.padding[0][0], "span": _span(layer)}
            record |= {"lines": layer.output_size[0], "line_bytes": _line_bytes(layer.output_shape, node)}
            record["scratch_offset"] = scratch.take(MEMO_BYTES + upper(step.scratch)) + MEMO_BYTES
            record["ring_offset"] = scratch.take(ring)
        args = {name: getattr(operands, name) for name in ("x", "y", "residual", "weights", "bias")} | {
            "copy": moves.copier(target.isa, node.dtype, node.dtype),
            "zero": _ZERO,
            "itemsize": node.dtype.itemsize,
            "input_lines": node.input_shape[1],
            "input_line_bytes": _line_bytes(node.input_shape, node),
            "last": len(steps) - 1,
            "frame_offset": scratch.take(driver.FRAME_BYTES),
            "progress_offset": scratch.take(8 * len(steps)),
            "layers": records,
        }
        seconds = target.costs.seconds(self._cycles(sample(node), target))
        return [Step(driver.by_lines, args, math.prod(node.output_shape[:2]), seconds, scratch.size)]
