"""The families of the weights' gradient: direct, 1×1, depthwise and Winograd. `drivers` has the method.

For a transposed layer `x` and `dy` swap their roles. Plans and estimates ignore the thread count, so the same
bits come out with any. Only the chunks of inputs, which change no sum, are cut finer for more threads.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ....base.strides import dense_strides
from ....compile.drivers import ceil_div
from ....impl_type import ImplDescType
from ....machine.isa import CACHE_LINE, Isa
from ....problem import ConvBackwardWeightsNode
from ....runtime.memory import aligned, odd_lines
from ....runtime.program import Step
from ...copying import moves
from ...extents import balanced
from ...family import Family, Target
from ...key import FEATURES, Key
from ...operands import Operands, Ref
from ...tile import cost
from ...tile.choice import TILE_BOUNDS, best_tile, validate_tile
from ...tile.dots import Dot
from ...tile.epilogue import Epilogue
from ...tile.finishing import Scratch
from ...tile.generator import Tile, by_rows
from .. import blocks, staging
from ..geometry import Axis, BlockPlan, Extents, count_blocks, fit_block, patch_pixels
from ..winograd.transforms import from_planes, to_planes
from . import drivers, generators
from .generators import AlongPixels, GradientFilter, Lanewise

_ZERO = np.zeros(4, np.int64)  # as a value, as the one piece of a patch, and as the one run of a plane
_ITEMS = 64  # that splits aim at
_SPLITTING = 0.04  # the share of the work that splits may add
_MAX_SPLIT_BYTES = 64 << 20
_MARGIN = 1.1  # in a near tie, the more accurate plain sum wins
_MOST_TAPS = 9  # in a depthwise tile; each keeps its address in a general register


@dataclass(frozen=True)
class WeightsPlan(BlockPlan):
    rows: int
    vectors: int
    inputs: int  # in a chunk
    panels: int  # of outputs in a chunk
    splits: int
    points: int = 1  # of Winograd's algorithm, along each axis with taps

    ALLOWED: ClassVar = (
        BlockPlan.ALLOWED
        | TILE_BOUNDS
        | dict.fromkeys(("inputs", "panels", "splits"), range(1, 1 << 12))
        | {"rows": range(1, _MOST_TAPS + 1), "points": (1, 4, 6)}
    )


class _Side(NamedTuple):
    """One of the two images, with the strides of (image, depth, height, width, channel)."""

    name: str
    strides: Extents


class _Layer(NamedTuple):
    """`x` is the side that the taps slide over. The channels are those of one group."""

    axes: tuple[Axis, ...]
    x: _Side
    dy: _Side
    groups: int
    inputs: int
    outputs: int

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)


@lru_cache(maxsize=64)
def _layer(node: ConvBackwardWeightsNode) -> _Layer:
    layer, images = node.forward, node.forward.batch
    order = -1 if layer.is_transposed else 1
    sizes = (layer.input_size, layer.output_size)[::order]
    parts = zip(*sizes, layer.kernel_size, layer.stride, layer.dilation, strict=True)
    spatial = [
        Axis(*part)._replace(before=before) for part, (before, _) in zip(parts, layer.padding, strict=True)
    ]
    if all(axis == Axis(axis.out, axis.out) for axis in spatial):  # all pixels make one line
        pixels = math.prod(sizes[0])
        images, pixels = (1, images * pixels) if layer.channels_last else (images, pixels)
        spatial = [Axis(pixels, pixels)]
    axes = (Axis(images, images), *[Axis(1, 1)] * (3 - len(spatial)), *spatial)

    def side(name: str, extents: list[int], channels: int) -> _Side:
        if layer.channels_last:
            return _Side(name, dense_strides((*extents, channels), node.dtype.itemsize))
        image, channel, *rest = dense_strides((images, channels, *extents[1:]), node.dtype.itemsize)
        return _Side(name, (image, *rest, channel))

    names, (outputs, inputs) = ("x", "dy")[::order], node.weight_shape[:2]
    x = side(names[0], [axis.size for axis in axes], inputs * layer.groups)
    dy = side(names[1], [axis.out for axis in axes], outputs)
    return _Layer(axes, x, dy, layer.groups, inputs, outputs // layer.groups)


def _patches(
    isa: Isa,
    side: _Side,
    ref: Ref,
    axes: tuple[Axis, ...],
    units: Extents,
    patch: staging.Layout,
    offset: int,
) -> dict[str, Any]:
    """The `BLOCKS` record that stages one side."""
    copy, is_last = moves.copier(isa, patch.dtype, patch.dtype), side.strides[4] == patch.dtype.itemsize
    record: dict[str, Any] = {
        "x": ref,
        "zero": _ZERO,
        "pieces": _ZERO,
        "piece_count": 1,
        "patch_offset": offset,
    }
    record["load"] = {"kernel": copy, "order": blocks.HWC if is_last else blocks.HCW}
    record["clear"] = {"kernel": copy, "order": blocks.HWC}
    for name, given, staged in zip("ndhwc", side.strides, patch.strides, strict=True):
        record[name] = {"x": given, "patch": staged}
    for name, axis, unit in zip("ndhw", axes, units, strict=True):
        record[name] |= {"size": axis.size, "out": axis.out, "stride": axis.stride, "before": axis.before}
        record[name] |= {
            "unit": unit,
            "step": axis.step,
            "jump": axis.stride // axis.step,
            "span": axis.patch(1),
        }
    return record


class _Cut(NamedTuple):
    """What a plan makes of a layer."""

    block: Extents
    blocks: int
    splits: int
    inputs: int  # in a chunk
    outputs: int
    x: staging.Layout
    dy: staging.Layout

    def chunks(self, layer: _Layer) -> int:
        return layer.groups * ceil_div(layer.inputs, self.inputs) * ceil_div(layer.outputs, self.outputs)


class DirectWeights(Family):
    name = "backward weights"
    flags = ImplDescType.jit
    key = Key(frozenset({"ConvBackwardWeightsNode"}))
    plan_type = WeightsPlan
    _is_depthwise = False

    def _layer(self, node: ConvBackwardWeightsNode) -> _Layer:
        return _layer(node)

    def _units(self, layer: _Layer, points: int) -> Extents:
        return 1, 1, 1, 1

    def _points(self, layer: _Layer) -> list[int]:
        return [1]

    def _unsuited(self, node: ConvBackwardWeightsNode) -> str | None:
        return None

    def decline(self, node: ConvBackwardWeightsNode, target: Target) -> str | None:
        if node.dtype.itemsize < 4:
            return f"needs float32 or float64, got {node.dtype}"
        if 0 in (*node.input_shape, *node.forward.output_shape):
            return "needs operands that are not empty"
        return self._unsuited(node) or self.validate_plan(node, self._smallest(node), target)

    def _smallest(self, node: ConvBackwardWeightsNode) -> WeightsPlan:
        return WeightsPlan(1, 1, 1, 1, 4, 1, 1, 1, 1, self._points(self._layer(node))[0])

    def plans(self, node: ConvBackwardWeightsNode, target: Target) -> list[WeightsPlan]:
        return self._fitting(node, target, (1,))

    def variants(self, node: ConvBackwardWeightsNode, target: Target) -> list[WeightsPlan]:
        return self._fitting(node, target, (0.5, 1, 2))

    def _fitting(self, node: ConvBackwardWeightsNode, target: Target, scales: tuple[float, ...]) -> list[Any]:
        plans = dict.fromkeys(
            plan for a in scales for b in scales for plan in self._plans(node, target, a, b)
        )
        return [plan for plan in plans if not self.validate_plan(node, plan, target)] or [
            self._smallest(node)
        ]

    def _sizes(self, layer: _Layer, size: int, target: Target) -> tuple[int, int, int]:
        """A block's pixels or tiles, and a chunk's inputs and outputs.

        A panel of `dy` and a cache line of each pixel of `x` share L1, and the sums take half of L2.
        """
        outputs = min(layer.outputs, 256 if layer.taps == 1 else 128)
        return (
            target.l1_bytes // (3 * CACHE_LINE),
            target.l2_bytes // (2 * size * layer.taps * outputs),
            outputs,
        )

    def _tile(self, layer: _Layer, lanes: int, target: Target) -> tuple[int, int]:
        dot, vectors = Dot(target.isa.has_fma), ceil_div(layer.outputs, lanes)
        return best_tile(target.isa, target.costs, dot, layer.inputs * layer.taps, vectors)

    def _plans(
        self, node: ConvBackwardWeightsNode, target: Target, block_scale: float, chunk_scale: float
    ) -> Iterator[WeightsPlan]:
        layer, lanes = self._layer(node), target.isa.lanes(node.dtype)
        count, inputs, outputs = self._sizes(layer, node.dtype.itemsize, target)
        rows, vectors = self._tile(layer, lanes, target)
        inputs = balanced(layer.inputs, min(int(inputs * chunk_scale), 2048), lanes)
        panels = balanced(
            ceil_div(layer.outputs, vectors * lanes), ceil_div(int(outputs * chunk_scale), vectors * lanes)
        )
        for points in self._points(layer):
            units = self._units(layer, points)
            block = fit_block(layer.axes, int(count * block_scale) * math.prod(units), units)
            chosen = (rows, vectors, min(inputs, layer.inputs), panels)
            plan = WeightsPlan.of(block, *chosen, 1, points)
            cut, (work, each) = self._cut(node, plan, target), self._cycles(node, plan, target)
            most = min(_SPLITTING * work / each + 1, cut.blocks, _ITEMS / cut.chunks(layer))
            most = min(most, _MAX_SPLIT_BYTES / (math.prod(node.weight_shape) * node.dtype.itemsize))
            yield WeightsPlan.of(block, *chosen, 1 << max(int(most).bit_length() - 1, 0), points)

    def _cut(self, node: ConvBackwardWeightsNode, plan: WeightsPlan, target: Target) -> _Cut:
        layer, lanes = self._layer(node), target.isa.lanes(node.dtype)
        units = self._units(layer, plan.points)
        block = tuple(
            ceil_div(size, unit) * unit for size, unit in zip(plan.block(layer.axes), units, strict=True)
        )
        inputs, outputs = (
            min(plan.inputs, layer.inputs),
            min(plan.panels * plan.vectors * lanes, layer.outputs),
        )

        def patch(extents: Extents, channels: int, unit: int) -> staging.Layout:
            pitch = ceil_div(channels, unit) * unit * node.dtype.itemsize
            return staging.interleaved(
                node.dtype, extents, pitch if pitch <= 2 * CACHE_LINE else odd_lines(pitch)
            )

        extents = tuple(axis.patch(size) for axis, size in zip(layer.axes, block, strict=True))
        is_vectorised = self._is_depthwise or plan.points > 1
        x = patch(extents, outputs if self._is_depthwise else inputs, lanes if is_vectorised else 1)
        count = count_blocks(layer.axes, block)
        return _Cut(block, count, min(plan.splits, count), inputs, outputs, x, patch(block, outputs, lanes))

    def validate_plan(self, node: ConvBackwardWeightsNode, plan: WeightsPlan, target: Target) -> str | None:
        layer = self._layer(node)
        if plan.points not in self._points(layer):
            return f"{plan.points} points do not suit this family and a kernel of {node.forward.kernel_size}"
        if self._is_depthwise and plan.vectors > 1:
            return "a depthwise tile has one vector"
        if self.workspace_bytes(node, plan, target) > _MAX_SPLIT_BYTES:
            return f"{plan.splits} splits need more than {_MAX_SPLIT_BYTES >> 20} MB"
        cut = self._cut(node, plan, target)
        tiles = math.prod(cut.block) // math.prod(self._units(layer, plan.points))
        planes = (
            (plan.points > 1)
            * plan.points**2
            * (tiles * cut.x.strides[3] + (tiles + cut.inputs) * cut.dy.strides[3])
        )
        size = cut.x.nbytes + cut.dy.nbytes + cut.inputs * layer.taps * (cut.dy.strides[3] + 16) + planes
        forward: Any = node.forward
        return validate_tile(target.isa, plan.rows, plan.vectors) or staging.validate_scratch(forward, size)

    def _staging(self, node: ConvBackwardWeightsNode, cut: _Cut, target: Target) -> float:
        """Cycles to bring all blocks in, for all chunks."""
        layer, lanes, cycles = self._layer(node), target.isa.lanes(node.dtype), 0.0
        x_channels = cut.outputs if self._is_depthwise else cut.inputs
        for pixels, channels in (
            (patch_pixels(layer.axes, cut.block), x_channels),
            (math.prod(cut.block), cut.outputs),
        ):
            elements = pixels * channels
            cycles += cost.move(
                target.costs, elements, channels, lanes, transposes=not node.forward.channels_last
            )
            cycles += elements * node.dtype.itemsize / target.costs.from_l3
        return (cycles + target.costs.item * math.prod(cut.block[:3]) / 2) * cut.blocks * cut.chunks(layer)

    def _cycles(
        self, node: ConvBackwardWeightsNode, plan: WeightsPlan, target: Target
    ) -> tuple[float, float]:
        """On one thread: for all blocks, and what each split adds."""
        layer, cut, costs = self._layer(node), self._cut(node, plan, target), target.costs
        vectors, lines = ceil_div(cut.outputs, target.isa.lanes(node.dtype)), math.prod(cut.block[:3])
        tile, rows = (plan.rows, plan.vectors), cut.inputs * layer.taps
        product = cost.product(costs, Dot(target.isa.has_fma), tile, rows, vectors, cut.block[3], lines)
        work = product * node.depth / math.prod(cut.block) * cut.chunks(layer) + self._staging(
            node, cut, target
        )
        return work, math.prod(node.weight_shape) * costs.move_element + 4 * costs.item * cut.chunks(layer)

    def estimate(self, node: ConvBackwardWeightsNode, plan: WeightsPlan, target: Target) -> float:
        work, each = self._cycles(node, plan, target)
        cycles = (work + each * self._cut(node, plan, target).splits) * (_MARGIN if plan.points > 1 else 1)
        return target.costs.seconds(cycles) / target.threads

    def workspace_bytes(self, node: ConvBackwardWeightsNode, plan: WeightsPlan, target: Target) -> int:
        return (self._cut(node, plan, target).splits - 1) * aligned(
            math.prod(node.weight_shape) * node.dtype.itemsize
        )

    def steps(
        self, node: ConvBackwardWeightsNode, plan: WeightsPlan, target: Target, operands: Operands
    ) -> list[Step]:
        layer, cut, size = self._layer(node), self._cut(node, plan, target), node.dtype.itemsize
        seconds, lanes = self.estimate(node, plan, target) * target.threads, target.isa.lanes(node.dtype)
        while (items := cut.chunks(layer) * cut.splits) < 4 * target.threads and items % target.threads:
            if cut.inputs <= 2 * lanes:
                break
            finer = balanced(layer.inputs, cut.inputs - lanes, lanes)
            cut = self._cut(node, WeightsPlan(**vars(plan) | {"inputs": finer}), target)
        scratch, elements = Scratch(), math.prod(node.weight_shape)
        shared = {
            "dw": operands.dw,
            "others": operands.workspace,
            "dw_bytes": aligned(elements * size),
            "size": size,
        }
        args = shared | self._record(node, plan, cut, target.isa, operands, scratch)
        task, args = self._task(node, plan, cut, target.isa, args, scratch)
        steps = [Step(task, args, items, seconds, scratch.size)]
        if cut.splits > 1:
            args = shared | {"kernel": generators.add_splits(target.isa, node.dtype), "elements": elements}
            seconds = target.costs.seconds(cut.splits * elements * size / target.costs.from_l3)
            items = ceil_div(elements, drivers.SUMMED_ELEMENTS)
            steps.append(Step(drivers.add_up, args | {"count": cut.splits - 1}, items, seconds))
        return steps

    def _record(
        self,
        node: ConvBackwardWeightsNode,
        plan: WeightsPlan,
        cut: _Cut,
        isa: Isa,
        operands: Operands,
        scratch: Scratch,
    ) -> dict[str, Any]:
        layer, dtype, lanes = self._layer(node), node.dtype, isa.lanes(node.dtype)
        dot, width = (Lanewise if self._is_depthwise else Dot)(isa.has_fma), plan.vectors * lanes
        parts = (AlongPixels, dot, Epilogue(("residual",), dtype, dtype), dtype, dtype)

        def kernel(columns: int) -> object:
            return by_rows(
                isa, dtype, Tile(plan.rows, ceil_div(columns, lanes) * lanes, *parts, is_small=True)
            )

        def patches(
            side: _Side, axes: tuple[Axis, ...], units: Extents, patch: staging.Layout
        ) -> dict[str, Any]:
            return _patches(
                isa, side, getattr(operands, side.name), axes, units, patch, scratch.take(patch.nbytes)
            )

        x = patches(layer.x, layer.axes, self._units(layer, plan.points), cut.x)
        for name, axis, extent in zip("ndhw", layer.axes, cut.block, strict=True):
            x[name]["blocks"] = ceil_div(axis.out, extent)
        rows, pitch = cut.inputs * layer.taps, cut.dy.strides[3]
        return {
            "x": x,
            "dy": patches(layer.dy, tuple(Axis(axis.out, axis.out) for axis in layer.axes), (1,) * 4, cut.dy),
            "steps": {"a_step": x["w"]["jump"] * cut.x.strides[3], "b_step": pitch},
            "kernel": kernel(min(width, layer.outputs)),
            "last_kernel": kernel(layer.outputs % width or width),
            "width": width,
            "blocks": cut.blocks,
            "splits": cut.splits,
            "inputs": layer.inputs,
            "outputs": layer.outputs,
            "input_chunk": cut.inputs,
            "output_chunk": cut.outputs,
            "is_depthwise": self._is_depthwise,
            "taps": layer.taps,
            "tap_offsets": np.array(staging.tap_offsets(layer.axes, cut.x.strides), np.int64),
            "is_ragged": layer.outputs % lanes > 0 or (plan.points > 1 and layer.inputs % lanes > 0),
            "x_elements": cut.x.nbytes // dtype.itemsize,
            "dy_elements": cut.dy.nbytes // dtype.itemsize,
            "work_offset": scratch.take(drivers.WORK.itemsize),
            "rows_offset": scratch.take(16 * rows),
            "lines_offset": scratch.take(8 * math.prod(cut.block[:3])),
            "sums_offset": scratch.take(rows * pitch),
            "sums_pitch": pitch,
        }

    def _task(
        self,
        node: ConvBackwardWeightsNode,
        plan: WeightsPlan,
        cut: _Cut,
        isa: Isa,
        args: dict[str, Any],
        scratch: Scratch,
    ) -> tuple[Any, dict[str, Any]]:
        return drivers.directly, args

    def repeats_another(self, node: ConvBackwardWeightsNode) -> bool:
        return type(self) is DirectWeights and _layer(node).taps == 1


class PointwiseWeights(DirectWeights):
    name = "backward weights 1x1"
    flags = ImplDescType.jit | ImplDescType._1x1

    def _unsuited(self, node: ConvBackwardWeightsNode) -> str | None:
        return f"needs a kernel of one tap, got {node.forward.kernel_size}" if _layer(node).taps > 1 else None


class DepthwiseWeights(DirectWeights):
    name = "backward weights depthwise"
    flags = ImplDescType.jit | ImplDescType._dw
    _is_depthwise = True

    def _layer(self, node: ConvBackwardWeightsNode) -> _Layer:
        return _layer(node)._replace(groups=1, outputs=node.forward.groups)

    def _unsuited(self, node: ConvBackwardWeightsNode) -> str | None:
        _, _, _, _, inputs, outputs = _layer(node)
        return (
            None
            if inputs == outputs == 1
            else f"needs one input and one output in each group, got {inputs} and {outputs}"
        )

    def _sizes(self, layer: _Layer, size: int, target: Target) -> tuple[int, int, int]:
        """Whole lines of whole pixels stream best, and both patches stay in L2."""
        outputs = min(layer.outputs, 1024)
        stride = math.prod(axis.stride // axis.step for axis in layer.axes)
        return min(512, 2 * target.l2_bytes // (3 * (1 + stride) * outputs * size)), 1, outputs

    def _tile(self, layer: _Layer, lanes: int, target: Target) -> tuple[int, int]:
        return balanced(layer.taps, _MOST_TAPS if target.isa.has_fma else _MOST_TAPS // 2 + 1), 1


def _filter(layer: _Layer, points: int) -> GradientFilter:
    *_, h, w = layer.axes
    return GradientFilter(
        (points if h.kernel > 1 else 1, points if w.kernel > 1 else 1), (h.kernel, w.kernel)
    )


class WinogradWeights(DirectWeights):
    name = "backward weights by winograd"
    flags = ImplDescType.jit | ImplDescType.winograd
    key = Key(DirectWeights.key.nodes, features=FEATURES - {"strict"})

    def _points(self, layer: _Layer) -> list[int]:
        return [points for points in (4, 6) if points > max(axis.kernel for axis in layer.axes)]

    def _units(self, layer: _Layer, points: int) -> Extents:
        return tuple(points - axis.kernel + 1 if axis.kernel > 1 else 1 for axis in layer.axes)

    def _unsuited(self, node: ConvBackwardWeightsNode) -> str | None:
        layer, forward = _layer(node), node.forward
        if max(*forward.stride, *forward.dilation) > 1:
            return f"needs stride 1 and dilation 1, got {forward.stride} and {forward.dilation}"
        if layer.taps == 1 or layer.axes[1].kernel > 1 or not self._points(layer):
            return f"needs a kernel of 2 to 5 taps, along the last two axes only, got {forward.kernel_size}"
        if any(
            max(axis.reach, axis.before) >= min(axis.out, axis.before + axis.size) for axis in layer.axes[2:]
        ):
            return "needs an image with pixels that all taps read"
        return None

    def _sizes(self, layer: _Layer, size: int, target: Target) -> tuple[int, int, int]:
        """Each chunk transforms its tiles anew, so chunks are large, though their planes then lie in L3."""
        return 64, 512 // size, 512 // size

    def _tile(self, layer: _Layer, lanes: int, target: Target) -> tuple[int, int]:
        return best_tile(
            target.isa, target.costs, Dot(target.isa.has_fma), layer.inputs, ceil_div(layer.outputs, lanes)
        )

    def _cycles(
        self, node: ConvBackwardWeightsNode, plan: WeightsPlan, target: Target
    ) -> tuple[float, float]:
        layer, cut, costs = self._layer(node), self._cut(node, plan, target), target.costs
        units, planes = self._units(layer, plan.points), math.prod(_filter(layer, plan.points).points)
        inputs, outputs = (ceil_div(each, target.isa.lanes(node.dtype)) for each in (cut.inputs, cut.outputs))
        tiles, tile = ceil_div(count_blocks(layer.axes, units), cut.blocks), (plan.rows, plan.vectors)
        product = cost.product(costs, Dot(target.isa.has_fma), tile, cut.inputs, outputs, tiles, 1)
        per_vector = costs.transform + costs.spill * target.isa.vector_bytes
        block = planes * (product + tiles * (inputs + outputs) * per_vector) + 2 * tiles * costs.call
        ending = planes * cut.inputs * outputs * per_vector * cut.chunks(layer)
        work = block * cut.blocks * cut.chunks(layer) + self._staging(node, cut, target)
        return work, ending + super()._cycles(node, plan, target)[1]

    def _task(
        self,
        node: ConvBackwardWeightsNode,
        plan: WeightsPlan,
        cut: _Cut,
        isa: Isa,
        args: dict[str, Any],
        scratch: Scratch,
    ) -> tuple[Any, dict[str, Any]]:
        layer, dtype = self._layer(node), node.dtype
        shape, units = _filter(layer, plan.points), self._units(layer, plan.points)
        tiles, planes = math.prod(cut.block) // math.prod(units), math.prod(shape.points)
        x_pitch, pitch = cut.x.strides[3], cut.dy.strides[3]
        record = {
            "direct": args,
            "tiled_dy": args["dy"]
            | {name: args["dy"][name] | {"unit": units[at]} for at, name in ((2, "h"), (3, "w"))},
            "steps": {"a_step": x_pitch, "b_step": pitch},
            "x_to_planes": to_planes(isa, dtype, shape, "data", dtype),
            "dy_to_planes": to_planes(isa, dtype, shape, "weight", dtype),
            "from_planes": from_planes(isa, dtype, shape, Epilogue((), dtype, dtype), isa.lanes(dtype), True),
            "add_core": generators.add_energy(isa, dtype, False),
            "add_rim": generators.add_energy(isa, dtype, True),
            "is_in_doubt": generators.is_in_doubt(isa, dtype),
            "rows": np.outer(np.arange(cut.inputs, dtype=np.int64), [dtype.itemsize, pitch]),
            "one_run": _ZERO,
            "mask": isa.vector_bytes - 1,
        }
        for name, axis, unit, points in zip("hw", layer.axes[2:], units[2:], shape.points, strict=True):
            record[name] = {
                "outputs": unit,
                "points": points,
                "taps": axis.kernel,
                "low": axis.reach,
                "high": axis.out,
            }
        for name, size in (("x", tiles * x_pitch), ("dy", tiles * pitch), ("products", cut.inputs * pitch)):
            record |= {
                f"{name}_plane": odd_lines(size),
                f"{name}_offset": scratch.take(planes * odd_lines(size)),
            }
        record |= {f"{name}_offset": scratch.take(x_pitch) for name in ("squares", "core", "rim")}
        return drivers.by_winograd, record | {"doubts_offset": scratch.take(8 * cut.inputs)}
