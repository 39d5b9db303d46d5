"""Direct convolution with few outputs in each group, vectorised along the row instead of over empty lanes.

The patch is planar. A stride splits it into phases, so that every tap reads adjacent elements. Short lines
are computed as one long run, across the gaps between them.
"""

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ....compile.drivers import Record, call, ceil_div, fields, task
from ....impl_type import ImplDescType
from ....machine.isa import Isa
from ....problem import ConvNode
from ....runtime.memory import odd_lines
from ....runtime.program import Step, resolve
from ...extents import balanced
from ...family import Target
from ...key import STAGED_FEATURES, Key
from ...operands import Operands, Strides
from ...tile import cost
from ...tile.dots import Dot
from ...tile.panels import Panels
from .. import staging
from ..blocks import BLOCKS, close_output, locate, open_output, stage
from ..depthwise.family import not_depthwise
from ..family import BlockFamily
from ..geometry import (
    NO_VIEWS,
    Axis,
    BlockPlan,
    Extents,
    axes_of,
    count_blocks,
    dense_strides,
    fit_block,
    narrowest,
    patch_pixels,
    tap_places,
)
from .generator import long_filter, rowwise, two_lines

_MAX_OUTPUTS = 32  # in a group; with more, vectors of channels are nearly full
_MAX_CHANNELS = 6
_MAX_VECTORS = 12
_LONG_FILTER = 64  # taps. With fewer, too many would be left without a partner.


@task(
    fields(
        "weights kernel last_kernel offsets terms line_terms groups chunk "
        "inputs outputs width panel_bytes tile",
        blocks=BLOCKS,
    )
)
def convolve(args: Record, frame: int, item: int, scratch: int) -> None:
    """One block of pixels for one chunk of groups."""
    g = args.blocks
    chunks = ceil_div(args.groups, args.chunk)
    start, count = locate(g, item // chunks)
    begin = item % chunks * args.chunk
    groups, first = min(args.chunk, args.groups - begin), begin * args.outputs
    stage(g, frame, start, count, begin * args.inputs, groups * args.inputs, scratch)
    epilogue = open_output(g, frame, start, count, first, groups * args.outputs, scratch)
    sums, lines, length = epilogue.target, count[2], count[3]
    if not g.writes_in_place:
        lines, length = 1, max((lines - 1) * g.h.sums // g.w.sums + length, args.tile)

    per_group = ceil_div(args.outputs, args.width)
    for plane in range(count[0] * count[1]):
        n, d = plane // count[1], plane % count[1]
        for group in range(groups):
            source = (
                scratch + g.patch_offset + n * g.n.patch + d * g.d.patch + group * args.inputs * g.c.patch
            )
            for panel in range(per_group):
                channel = group * args.outputs + panel * args.width
                place = n * g.n.sums + d * g.d.sums + channel * g.c.sums
                epilogue.column = first + channel
                call(
                    args.kernel if panel + 1 < per_group else args.last_kernel,
                    source,
                    args.offsets,
                    resolve(frame, args.weights) + ((begin + group) * per_group + panel) * args.panel_bytes,
                    sums + place,
                    scratch,
                    args.terms,
                    lines,
                    length,
                    g.h.patch,
                    g.h.sums,
                    g.c.sums,
                    args.line_terms,
                )
    close_output(g, frame, start, count, first, groups * args.outputs, sums)


@dataclass(frozen=True)
class RowPlan(BlockPlan):
    channels: int  # outputs in a register tile
    vectors: int  # of pixels in a register tile
    chunk: int  # groups in an item

    ALLOWED: ClassVar = BlockPlan.ALLOWED | {
        "channels": range(1, _MAX_CHANNELS + 1),
        "vectors": range(1, _MAX_VECTORS + 1),
        "chunk": range(1, 1 << 16),
    }


def _phase_axes(node: ConvNode, views: Strides = NO_VIEWS) -> tuple[Axis, ...]:
    """The axes of one phase, whose patch has one element for each stride."""
    return tuple(a._replace(kernel=a.reach // a.stride + 1, dilation=a.stride) for a in axes_of(node, views))


def _phases(axis: Axis) -> list[int]:
    return sorted({tap * axis.dilation % axis.stride for tap in range(min(axis.kernel, axis.stride))})


def _phase_count(node: ConvNode) -> int:
    return math.prod(len(_phases(axis)) for axis in axes_of(node))


def most_vectors(isa: Isa, channels: int) -> int:
    spare = 1 if isa.has_fma else 2
    fitting = (
        v for v in range(_MAX_VECTORS, 0, -1) if channels * v + min(channels, v) + spare <= isa.registers
    )
    return next(fitting)


class Rowwise(BlockFamily):
    name = "rowwise"
    flags = ImplDescType.jit
    key = Key(frozenset({"ConvNode"}), features=STAGED_FEATURES)
    plan_type = RowPlan

    def impl_type(self, node: ConvNode, isa: Isa) -> ImplDescType:
        is_pointwise = self.flags == ImplDescType.jit and max(node.kernel_size) == 1
        return super().impl_type(node, isa) | (ImplDescType._1x1 if is_pointwise else 0)

    def repeats_another(self, node: ConvNode) -> bool:
        return self.flags == ImplDescType.jit and node.groups > 1 and node.weight_shape[1] == 1

    def decline(self, node: ConvNode, target: Target) -> str | None:
        if (outputs := node.out_channels // node.groups) > _MAX_OUTPUTS:
            return f"needs at most {_MAX_OUTPUTS} outputs in each group, got {outputs}"
        return self.validate_plan(node, RowPlan(1, 1, 1, 1, 1, 1, 1), target)

    def plans(self, node: ConvNode, target: Target) -> list[RowPlan]:
        return self._plans(node, target, [0.25], [_MAX_CHANNELS, 4])

    def variants(self, node: ConvNode, target: Target) -> list[RowPlan]:
        return self._plans(node, target, [0.03, 0.06, 0.12, 0.25, 0.5], [_MAX_CHANNELS, 4, 3])

    def _plans(
        self, node: ConvNode, target: Target, l2_shares: list[float], heights: list[int]
    ) -> list[RowPlan]:
        axes, dtype = _phase_axes(node), staging.work_dtype(node)
        lanes, inputs, outputs = (
            target.isa.lanes(dtype),
            node.weight_shape[1],
            node.out_channels // node.groups,
        )
        # Enough groups together to fill whole cache lines of a channels-last array.
        chunk = balanced(node.groups, 2 * lanes // max(1, min(inputs, outputs)), 1)
        chunk = chunk if node.channels_last else balanced(node.groups, 4096 // (axes[2].out * axes[3].out))
        staged_bytes = chunk * inputs * _phase_count(node) * dtype.itemsize
        plans = []
        for share in l2_shares:
            pixels = max(
                int(target.l2_bytes * share) // max(1, staged_bytes + chunk * outputs * dtype.itemsize), 256
            )
            if target.threads > 1:
                all_pixels = math.prod(axis.out for axis in axes) * -(-node.groups // chunk)
                pixels = min(pixels, max(all_pixels // (4 * target.threads), 256))
            block = fit_block(axes, pixels, (1, 1, min(axes[2].out, 2 * axes[2].kernel), 1))
            while pixels > 1 and patch_pixels(axes, block) * staged_bytes > staging.MAX_SCRATCH // 4:
                pixels //= 2
                block = fit_block(axes, pixels)
            run = (block[2] - 1) * axes[3].patch(block[3]) + block[3]
            for channels in {balanced(outputs, height) for height in heights}:
                vectors = balanced(-(-run // lanes), most_vectors(target.isa, channels))
                plans.append(RowPlan.of(block, channels, vectors, chunk))
        fitting = [plan for plan in dict.fromkeys(plans) if self.validate_plan(node, plan, target) is None]
        return fitting or [RowPlan(1, 1, 1, 1, 1, 1, 1)]

    def validate_plan(self, node: ConvNode, plan: RowPlan, target: Target) -> str | None:
        if plan.vectors > most_vectors(target.isa, plan.channels):
            return f"a {plan.channels}x{plan.vectors} tile needs more registers than {target.isa} has"
        axes = _phase_axes(node)
        planes = node.weight_shape[1] * _phase_count(node) + 2 * node.out_channels // node.groups
        size = patch_pixels(axes, plan.block(axes)) * min(plan.chunk, node.groups) * planes
        return staging.validate_scratch(node, size * staging.work_dtype(node).itemsize)

    def work(self, node: ConvNode, plan: RowPlan, target: Target) -> tuple[float, int]:
        axes, dtype = _phase_axes(node), staging.work_dtype(node)
        block, lanes, costs = plan.block(axes), target.isa.lanes(dtype), target.costs
        tile, outputs = plan.vectors * lanes, node.out_channels // node.groups
        in_place = _writes_in_place(node, axes[3], block, plan, target.isa)
        run = (block[2] - 1) * axes[3].patch(block[3]) + block[3]
        tiles = block[2] * -(-block[3] // tile) if in_place else -(-run // tile)
        is_wide = target.isa.vector_bytes == 64 and node.kernel_size[-1] > 1
        step = max(
            cost.tile_step(costs, Dot(target.isa.has_fma), plan.channels, plan.vectors) * 1.1,
            (costs.wide_row_load if is_wide else costs.row_load) * plan.vectors + plan.channels / 2,
        )
        if in_place and can_pair_lines(node, block):
            step *= 0.65 + 0.35 / axes[2].kernel
        elif _is_long_filter(node):
            paired = cost.tile_step(costs, Dot(target.isa.has_fma), 2, plan.vectors) * 1.1
            step = max(paired, step + costs.row_load) / 2
        per_tile = math.prod(node.weight_shape[1:]) * step + 15 + plan.channels * plan.vectors
        cycles = (
            node.groups * -(-outputs // plan.channels) * block[0] * block[1] * (costs.call + tiles * per_tile)
        )

        def move(pixels: int, channels: int, is_strided: bool) -> float:
            if node.channels_last and channels > 1:
                return cost.move(costs, pixels * channels, min(channels, block[3]), lanes, transposes=True)
            return cost.move(costs, pixels * channels, 1 if is_strided else block[3], lanes, transposes=False)

        cycles += move(patch_pixels(axes, block) * _phase_count(node), node.in_channels, axes[3].stride > 1)
        cycles += 0 if in_place else move(math.prod(block), node.out_channels, False)
        blocks = count_blocks(axes, block)
        items = blocks * -(-node.groups // plan.chunk)
        return cycles * blocks + 2 * costs.item * items, items

    def weight_format(self, node: ConvNode, plan: RowPlan, target: Target) -> Panels:
        return Panels.of(node, target.isa, Dot(target.isa.has_fma), plan.channels, staging.work_dtype(node))

    def takes(self, node: ConvNode, strides: Strides) -> bool:
        # A single output channel is written as a plane, whose lines must be dense.
        return node.out_channels > 1 or not strides.y

    def steps(self, node: ConvNode, plan: RowPlan, target: Target, operands: Operands) -> list[Step]:
        axes, panels = _phase_axes(node, operands.strides), self.weight_format(node, plan, target)
        around = staging.Staging(node, target.isa, operands)
        block, dtype, chunk = plan.block(axes), panels.stored_dtype, min(plan.chunk, node.groups)
        inputs, tile = node.weight_shape[1], plan.vectors * target.isa.lanes(dtype)
        extents = tuple(axis.patch(size) for axis, size in zip(axes, block, strict=True))
        strides = dense_strides(extents, dtype.itemsize)
        plane = odd_lines(math.prod(extents) * dtype.itemsize)
        phases = list(itertools.product(*map(_phases, axes_of(node)[1:])))
        phase_offsets = {phase: index * chunk * inputs * plane for index, phase in enumerate(phases)}
        # A run that is shorter than a tile reads and writes a whole one.
        slack = tile * dtype.itemsize
        patch = staging.Layout(
            dtype, (*strides, plane), len(phases) * chunk * inputs * plane + slack, is_planar=True
        )
        if _writes_in_place(node, axes[3], block, plan, target.isa):
            sums = staging.Layout(
                dtype, staging.output_strides(node, operands.strides), is_in_place=True, is_planar=True
            )
        else:
            image = max(block[2] * strides[2], slack)
            channel = odd_lines(block[0] * block[1] * image)
            sums = staging.Layout(
                dtype,
                (block[1] * image, image, *strides[2:], channel),
                chunk * panels.outputs * channel,
                is_planar=True,
            )

        taps = []
        for places in tap_places(axes_of(node)):
            whole, phase = zip(*map(divmod, places, [axis.stride for axis in axes[1:]]), strict=True)
            taps.append(phase_offsets[phase] + sum(map(math.prod, zip(whole, strides[1:], strict=True))))
        offsets = np.add.outer(np.array(taps, np.int64), np.arange(inputs) * plane).ravel()
        pieces = [(*phase, offset) for phase, offset in phase_offsets.items()]

        def kernel(channels: int) -> object:
            if sums.is_in_place and can_pair_lines(node, block) and plan.channels == 1:
                return two_lines(
                    target.isa, dtype, around.epilogue, min(plan.vectors, most_vectors(target.isa, 2))
                )
            if _is_long_filter(node) and plan.channels == 1:
                return long_filter(target.isa, dtype, around.epilogue, plan.vectors)
            return rowwise(target.isa, dtype, around.epilogue, channels, plan.vectors, plan.channels)

        args = {
            "blocks": around.record(axes, block, patch, sums, pieces),
            "weights": operands.weights,
            "kernel": kernel(min(plan.channels, panels.outputs)),
            "last_kernel": kernel(panels.outputs - (panels.per_group - 1) * plan.channels),
            "offsets": offsets,
            "terms": len(offsets),
            "line_terms": len(offsets) // axes_of(node)[2].kernel,
            "groups": node.groups,
            "chunk": chunk,
            "inputs": inputs,
            "outputs": panels.outputs,
            "width": plan.channels,
            "panel_bytes": panels.panel_bytes,
            "tile": tile,
        }
        items = count_blocks(axes, block) * ceil_div(node.groups, chunk)
        return [Step(convolve, args, items, self.seconds(node, plan, target), around.scratch.size)]


class RowwiseDepthwise(Rowwise):
    """The same code, under the name that it has when each group has one input."""

    name = "rowwise depthwise"
    flags = ImplDescType.jit | ImplDescType._dw

    def decline(self, node: ConvNode, target: Target) -> str | None:
        if node.groups == 1:
            return "needs more than one group"
        return not_depthwise(node) or super().decline(node, target)


def can_pair_lines(node: ConvNode, block: Extents) -> bool:
    """Whether a line's window is that of the line above, moved down by one of its rows."""
    _, depth, height, _ = axes_of(node)
    is_sliding = depth.kernel == height.stride == height.dilation == 1 and height.kernel > 1
    return is_sliding and node.out_channels == node.groups and narrowest(height, block[2]) > 1


def _is_long_filter(node: ConvNode) -> bool:
    """Whether each output sums one long run of adjacent inputs."""
    is_one_run = node.depth == node.kernel_size[-1] and node.stride[-1] == node.dilation[-1] == 1
    return is_one_run and node.depth >= _LONG_FILTER and node.out_channels == node.groups


def _writes_in_place(node: ConvNode, width: Axis, block: Extents, plan: RowPlan, isa: Isa) -> bool:
    """Planar output is written line by line, if lines are long enough that their last tile wastes little."""
    is_paired = can_pair_lines(node, block) and plan.channels == 1
    vectors = min(plan.vectors, most_vectors(isa, 2)) if is_paired else plan.vectors
    tile = vectors * isa.lanes(staging.work_dtype(node))
    is_planar = not node.channels_last or node.out_channels == 1
    return (
        is_planar and node.output_dtype == staging.work_dtype(node) and narrowest(width, block[3]) >= 4 * tile
    )
