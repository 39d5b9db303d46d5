"""Depthwise convolution, vectorised over channels. Channels-last input is read in place, padding and all."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ...codegen.depthwise import Line, Strip, depthwise
from ...impl_type import ImplDescType
from ...problem import ConvNode
from ...runtime.native import Record, call, fields, pointer, task
from ...runtime.program import Step, resolve
from .. import cost
from ..family import Family, Key, Operands, Strides, Target
from ..panels import Panels
from . import staging
from .blocks import BLOCKS, ZERO, close_output, locate, moved, open_output, patch_address, stage, window
from .geometry import Axis, BlockPlan, Extents, axes_of, count_blocks, fit_block, patch_pixels

_MAX_SHARED_TAPS = 7  # their weights stay in registers
_MAX_PIXELS = 8
_STRIP_CYCLES = 28  # beside arithmetic and stores: addresses, bias, and waiting for new cache lines
_SCATTERED_TAPS = 1.6  # times the cycles, when every tap loads lines of its own; 1.3 to 2.1 on Zen 3


@task(
    fields(
        "weights kernel runs run_count zeros table_offset inputs outputs panel_bytes pixels "
        "edges edge_count reach",
        blocks=BLOCKS,
    )
)
def convolve(args: Record, frame: int, item: int, scratch: int) -> None:
    g = args.blocks
    start, count = locate(g, item)
    stage(g, frame, start, count, ZERO, args.inputs, scratch)
    patch = patch_address(g, frame, start, scratch)
    sums, addend = open_output(g, frame, start, count, ZERO, args.outputs, scratch)
    _, depth, front, back = window(g.d, start[1], count[1], ZERO)
    _, height, top, bottom = window(g.h, start[2], count[2], ZERO)
    _, width, left, right = window(g.w, start[3], count[3], ZERO)
    if not g.reads_in_place:
        front, back, top, bottom, left, right = 0, depth, 0, height, 0, width
    runs, table = pointer(args.runs, np.int64), pointer(scratch + args.table_offset, np.int64)
    edges, per_strip = pointer(args.edges, np.int64), args.pixels * g.w.jump

    for line in range(count[0] * count[1] * count[2]):
        n, d, h = line // (count[1] * count[2]), line // count[2] % count[1], line % count[2]
        w = 0
        while w < count[3]:
            w = min(w, count[3] - args.pixels)  # the last strip is moved back to end with the line
            # Strips that are clear of the padding share one table.
            column, strips = w * g.w.jump, 1
            if column >= left and column + per_strip + args.reach <= right:
                strips = min((right - column - args.reach) // per_strip + 1, (count[3] - w) // args.pixels)
            image = patch + n * g.n.patch
            at = used = 0
            for run in range(args.run_count):
                layer, row = d * g.d.jump + runs[4 * run], h * g.h.jump + runs[4 * run + 1]
                if front <= layer < back and top <= row < bottom:
                    source, first = image + layer * g.d.patch + row * g.h.patch, column + runs[4 * run + 2]
                    table[at], table[at + 1] = runs[4 * run + 3], source + first * g.w.patch
                    for j in range(args.edge_count):
                        x = first + edges[j]
                        table[at + 2 + j] = source + x * g.w.patch if left <= x < right else args.zeros
                    at, used = at + 2 + args.edge_count, used + 1
            place = n * g.n.sums + d * g.d.sums + h * g.h.sums + w * g.w.sums
            next_line = image + d * g.d.jump * g.d.patch + (h * g.h.jump + g.h.span) * g.h.patch
            call(
                args.kernel,
                scratch + args.table_offset,
                resolve(frame, args.weights),
                sums + place,
                resolve(frame, g.bias),
                moved(addend, place),
                g.bounds,
                next_line + g.h.jump * column * g.w.patch,
                used,
                strips,
                args.panel_bytes,
            )
            w += strips * args.pixels
    close_output(g, frame, start, count, ZERO, args.outputs, sums)


def not_depthwise(node: ConvNode) -> str | None:
    inputs = node.weight_shape[1]
    return None if inputs == 1 else f"needs one input channel in each group, got {inputs}"


@dataclass(frozen=True)
class DepthwisePlan(BlockPlan):
    pixels: int  # in a strip
    vectors: int  # of channels at a time

    ALLOWED: ClassVar = BlockPlan.ALLOWED | {"pixels": range(1, _MAX_PIXELS + 1), "vectors": (1, 2)}


class Depthwise(Family):
    name = "depthwise"
    flags = ImplDescType.jit | ImplDescType._dw
    key = Key(frozenset({"ConvNode"}))
    plan_type = DepthwisePlan

    def decline(self, node: ConvNode, target: Target) -> str | None:
        return not_depthwise(node) or self.misfit(node, DepthwisePlan(1, 1, 1, 1, 1, 1), target)

    def plans(self, node: ConvNode, target: Target) -> list[DepthwisePlan]:
        return self._strips(node, target, self._block(node, target, 0.25), (4, 6, 7, 8))

    def variants(self, node: ConvNode, target: Target) -> list[DepthwisePlan]:
        blocks = dict.fromkeys(self._block(node, target, share) for share in (0.06, 0.25, 0.5))
        return [
            plan for block in blocks for plan in self._strips(node, target, block, range(3, _MAX_PIXELS + 1))
        ]

    def _strips(
        self, node: ConvNode, target: Target, block: Extents, widths: Iterable[int]
    ) -> list[DepthwisePlan]:
        """For each width, the plan that takes most of a cache line at a time and fits in the registers."""
        plans = []
        for pixels in sorted({min(block[3], width) for width in widths}):
            plan = DepthwisePlan.of(block, pixels, 2)
            has_room = 2 * (pixels + _strip(node, plan).taps + 1) <= target.isa.registers
            is_full = node.out_channels % (2 * target.isa.lanes(staging.work_dtype(node))) == 0
            plans.append(
                plan if has_room and is_full and target.isa.vector_bytes < 64 else replace(plan, vectors=1)
            )
        return plans

    def _block(self, node: ConvNode, target: Target, l2_share: float) -> Extents:
        axes = axes_of(node)
        pixel_bytes = max(1, node.out_channels) * staging.work_dtype(node).itemsize
        pixels = max(int(target.l2_bytes * l2_share) // pixel_bytes, 16)
        if target.threads > 1:
            pixels = max(min(pixels, math.prod(axis.out for axis in axes) // (4 * target.threads)), 8)
        if _reads_in_place(node):  # then lines share nothing that a block could keep
            return fit_block([axis._replace(kernel=1) for axis in axes], max(pixels, min(axes[3].out, 256)))
        while pixels > 1 and patch_pixels(axes, fit_block(axes, pixels)) * pixel_bytes > 2 * target.l2_bytes:
            pixels //= 2
        return fit_block(axes, pixels)

    def misfit(self, node: ConvNode, plan: DepthwisePlan, target: Target) -> str | None:
        axes = axes_of(node)
        block = plan.block(axes)
        patch = 0 if _reads_in_place(node) else patch_pixels(axes, block)
        sums = 0 if staging.can_write_in_place(node) else 2 * math.prod(block)
        return staging.scratch_misfit(
            node, (patch + sums) * node.out_channels * staging.work_dtype(node).itemsize
        )

    def estimate(self, node: ConvNode, plan: DepthwisePlan, target: Target) -> float:
        cycles, items = self._work(node, plan, target)
        return cost.on_threads(
            cycles, items, node, cost.packing(self.weight_format(node, plan, target).nbytes), target
        )

    def _work(self, node: ConvNode, plan: DepthwisePlan, target: Target) -> tuple[float, int]:
        axes, channels = axes_of(node), node.out_channels
        block, lanes = plan.block(axes), target.isa.lanes(staging.work_dtype(node))
        strip = _strip(node, plan)
        runs = math.prod(node.kernel_size) // strip.taps
        arithmetic = cost.tile_step(target.isa.has_fma, strip.pixels, strip.vectors) * strip.taps
        per_run = max(arithmetic, (strip.columns + strip.taps) * strip.vectors / 1.5)
        if node.dilation[-1] > 1 and strip.taps == 1:
            per_run *= _SCATTERED_TAPS
        per_strip = runs * per_run + _STRIP_CYCLES + 1.5 * strip.pixels * strip.vectors
        per_line = -(-block[3] // strip.pixels) * -(-channels // (lanes * strip.vectors)) * per_strip
        cycles = cost.ITEM + math.prod(block[:3]) * (per_line + 2 * (cost.CALL + 8 * runs))
        if not _reads_in_place(node):
            patch = patch_pixels(axes, block) * channels
            if channels == node.in_channels:
                cycles += cost.move(patch, channels, lanes, transposes=not node.channels_last)
            else:
                cycles += cost.move(patch, 1, lanes, transposes=False)
        if not staging.can_write_in_place(node):
            cycles += cost.move(
                math.prod(block) * channels, channels, lanes, transposes=not node.channels_last
            )
        items = count_blocks(axes, block)
        return cycles * items, items

    def weight_format(self, node: ConvNode, plan: DepthwisePlan, target: Target) -> Panels:
        return Panels.of(
            node, target.isa, plan.vectors * target.isa.lanes(staging.work_dtype(node)), groups=1
        )

    def takes(self, node: ConvNode, strides: Strides) -> bool:
        return staging.takes(node, strides)

    def steps(self, node: ConvNode, plan: DepthwisePlan, target: Target, operands: Operands) -> list[Step]:
        axes, panels, scratch = axes_of(node), self.weight_format(node, plan, target), staging.Scratch()
        block, dtype, channels = plan.block(axes), panels.work_dtype, node.out_channels
        multiplier, strip = channels // node.in_channels, _strip(node, plan)
        if _reads_in_place(node):
            patch = staging.input_in_place(node, operands.strides)
        else:
            # Each input channel is staged once for each of its outputs.
            extents = tuple(axis.patch(size) for axis, size in zip(axes, block, strict=True))
            patch = staging.interleaved(
                extents, staging.spread(channels * dtype.itemsize), multiplier * dtype.itemsize
            )
        pieces = [(0, 0, 0, copy * dtype.itemsize) for copy in range(multiplier)]
        sums = staging.interleaved_sums(node, operands.strides, block, channels)

        # Each run of taps: its depth, height and width in the patch, and its offset in a panel.
        taps = np.indices([axis.kernel for axis in axes[1:]]).reshape(3, -1).T
        places = taps * [axis.dilation // axis.step for axis in axes[1:]]
        runs = np.column_stack([places, np.arange(len(taps)) * panels.row_bytes])[:: strip.taps].astype(
            np.int64, "C"
        )
        spacing = 1 if strip.taps > 1 else axes[3].stride // axes[3].step
        edges = _edges(axes[3], strip, spacing) if patch.is_in_place else ()
        is_far = patch.is_in_place and math.prod(node.input_shape) * dtype.itemsize > target.l2_bytes
        line = Line(
            channels, spacing * patch.strides[3], sums.strides[3], edges, strip.jump**2 if is_far else 0
        )
        args = {
            "blocks": staging.describe(
                node, target.isa, operands, scratch, block, patch, sums, pieces=pieces
            ),
            "weights": operands.weights,
            "kernel": depthwise(target.isa, dtype, strip, line),
            "runs": runs,
            "run_count": len(runs),
            "zeros": np.zeros(channels, dtype),
            "table_offset": scratch.take(8 * len(runs) * (2 + len(edges))),
            "inputs": node.in_channels,
            "outputs": channels,
            "panel_bytes": panels.panel_bytes,
            "pixels": strip.pixels,
            "edges": np.array(edges, np.int64) * spacing,
            "edge_count": len(edges),
            "reach": axes[3].patch(strip.pixels),
        }
        cycles, items = self._work(node, plan, target)
        return [Step(convolve, args, items, cost.seconds(cycles), scratch.size)]


def _reads_in_place(node: ConvNode) -> bool:
    return staging.can_read_in_place(node) and node.in_channels == node.out_channels


def _strip(node: ConvNode, plan: DepthwisePlan) -> Strip:
    width = axes_of(node)[3]
    narrowest = (width.out - 1) % min(plan.width, width.out) + 1
    pixels, jump = min(plan.pixels, narrowest), width.stride // width.step
    if width.dilation == width.step and jump < width.kernel <= _MAX_SHARED_TAPS:
        return Strip(pixels, plan.vectors, width.kernel, jump)
    return Strip(pixels, plan.vectors, 1, 1)


def _edges(width: Axis, strip: Strip, spacing: int) -> tuple[int, ...]:
    """The columns of a strip, `spacing` apart in the patch, that the padding on either side can reach."""
    left = -(-width.before // width.step)
    right = width.patch(width.out) - -(-(width.before + width.size) // width.step)
    columns = range(strip.columns)
    return tuple(j for j in columns if j * spacing < left or (columns[-1] - j) * spacing < right)
