"""Depthwise convolution, vectorised over channels. Channels last are read in place, padded zeros and all."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ....base.symbols import example, upper
from ....compile.drivers import Record, call, ceil_div, fields, pointer, task
from ....impl_type import ImplDescType
from ....machine.isa import CACHE_LINE, Isa
from ....problem import ConvNode
from ....runtime.program import Step, is_new, resolve
from ...family import Target
from ...key import ALL_TYPES, STAGED_FEATURES, Key
from ...operands import Operands, Ref, Strides, is_given
from ...tile import cost, dots
from ...tile.panels import Panels
from .. import staging
from ..blocks import BLOCKS, close_output, locate, open_output, patch_address, stage, window
from ..family import BlockFamily
from ..geometry import (
    NO_VIEWS,
    Axis,
    BlockPlan,
    Extents,
    axes_of,
    count_blocks,
    fit_block,
    narrowest,
    patch_pixels,
)
from .generator import Line, Strip, depthwise
from .pairs import depthwise_pairs, words_of

_MAX_SHARED_TAPS = 7  # their weights stay in registers
_MAX_PIXELS = 8
_MAX_PAIRED_TAPS = 25  # the kernel is unrolled over them
_MAX_ZERO_BYTES = 1 << 18  # of a strip's columns in the padding
_MAX_FLOAT_TAPS = (1 << 24) // 255**2  # so many products of bytes add up exactly in float32


@task(
    fields(
        "weights kernel runs run_count zeros_offset table_offset inputs outputs panel_bytes pixels "
        "edges edge_count reach zero_pixels lists_padding ring_lines ring_start",
        blocks=BLOCKS,
    )
)
def convolve(args: Record, frame: int, item: int, scratch: int) -> None:
    g = args.blocks
    start, count = locate(g, item)
    stage(g, frame, start, count, 0, args.inputs, scratch)
    patch = patch_address(g, frame, start, scratch)
    sums, zeros = (
        open_output(g, frame, start, count, 0, args.outputs, scratch).target,
        scratch + args.zeros_offset,
    )
    if args.zero_pixels and is_new(scratch, 0, 0):
        box, to = (1, args.zero_pixels, args.outputs), (0, g.w.patch, g.c.patch)
        call(g.clear.kernel, resolve(frame, g.zero), zeros, *box, 0, 0, 0, *to)
    _, depth, front, back = window(g.d, start[1], count[1], 0)
    _, height, top, bottom = window(g.h, start[2], count[2], 0)
    _, width, left, right = window(g.w, start[3], count[3], 0)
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
                    if args.ring_lines:
                        row = (row + resolve(frame, args.ring_start)) % args.ring_lines
                    source, first = image + layer * g.d.patch + row * g.h.patch, column + runs[4 * run + 2]
                    table[at] = per_strip * g.w.patch if args.lists_padding else runs[4 * run + 3]
                    table[at + 1] = source + first * g.w.patch
                    for j in range(args.edge_count):
                        x = first + edges[j]
                        table[at + 2 + j] = source + x * g.w.patch if left <= x < right else zeros
                    at, used = at + 2 + args.edge_count, used + 1
                elif args.lists_padding:
                    table[at] = 0
                    for j in range(1 + args.edge_count):
                        table[at + 1 + j] = zeros
                    at += 2 + args.edge_count
            place = n * g.n.sums + d * g.d.sums + h * g.h.sums + w * g.w.sums
            next_line = image + d * g.d.jump * g.d.patch + (h * g.h.jump + g.h.span) * g.h.patch
            pointers = (scratch + args.table_offset, resolve(frame, args.weights), sums + place, scratch)
            call(
                args.kernel,
                *pointers,
                next_line + g.h.jump * column * g.w.patch,
                used,
                strips,
                args.panel_bytes,
            )
            w += strips * args.pixels
    close_output(g, frame, start, count, 0, args.outputs, sums)


def on_ring(step: Step, lines: int, start: Ref) -> Step:
    """The step of one line of output, for an input whose first line is number `start` in a ring."""
    assert step.task is convolve and step.args["blocks"]["reads_in_place"]
    return replace(step, args=step.args | {"ring_lines": lines, "ring_start": start})


def not_depthwise(node: ConvNode) -> str | None:
    inputs = node.weight_shape[1]
    return None if inputs == 1 else f"needs one input channel in each group, got {inputs}"


@dataclass(frozen=True)
class DepthwisePlan(BlockPlan):
    pixels: int  # in a strip
    vectors: int  # of channels at a time

    ALLOWED: ClassVar = BlockPlan.ALLOWED | {"pixels": range(1, _MAX_PIXELS + 1), "vectors": (1, 2)}


class Depthwise(BlockFamily):
    name = "depthwise"
    flags = ImplDescType.jit | ImplDescType._dw
    key = Key(frozenset({"ConvNode"}), types=ALL_TYPES, features=STAGED_FEATURES)
    plan_type = DepthwisePlan

    def decline(self, node: ConvNode, target: Target) -> str | None:
        return not_depthwise(node) or self.validate_plan(node, DepthwisePlan(1, 1, 1, 1, 1, 1), target)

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
            has_room = 2 * (pixels + _strip(node, block[3], plan).taps + 1) <= target.isa.registers
            is_full = node.out_channels % (2 * _lanes(node, target.isa)) == 0
            is_double = _pairs_taps(node) or (has_room and is_full and target.isa.vector_bytes < 64)
            plans.append(plan if is_double else replace(plan, vectors=1))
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

    def validate_plan(self, node: ConvNode, plan: DepthwisePlan, target: Target) -> str | None:
        axes = axes_of(node)
        block = plan.block(axes)
        patch = 0 if _reads_in_place(node) else patch_pixels(axes, block)
        sums = 0 if staging.can_write_in_place(node) else 2 * math.prod(block)
        return staging.validate_scratch(
            node, (patch + sums) * node.out_channels * staging.work_dtype(node).itemsize
        )

    def work(self, node: ConvNode, plan: DepthwisePlan, target: Target) -> tuple[float, int]:
        axes, channels, costs = axes_of(node), node.out_channels, target.costs
        block, lanes = plan.block(axes), _lanes(node, target.isa)
        strip = _strip(node, block[3], plan)
        runs, outputs = math.prod(node.kernel_size) // strip.taps, strip.pixels * strip.vectors
        if strip.runs:
            products = len(words_of(runs, strip.taps)) * outputs * 2 / (costs.fmas * costs.rates["pairs"])
            per_strip = products + runs * strip.columns + costs.strip + 4 * outputs
        else:
            per_tap = max(
                outputs / (costs.fmas * costs.rates[dots.Dot(target.isa.has_fma).name]), costs.fma_latency
            )
            per_run = max(per_tap * strip.taps, (strip.columns + strip.taps) * strip.vectors / 1.5)
            if node.dilation[-1] > 1 and strip.taps == 1:
                per_run *= costs.scattered_taps
            if strip.vectors * target.isa.vector_bytes < CACHE_LINE and _input_bytes(node) > target.l2_bytes:
                per_run *= costs.half_lines
            per_strip = runs * per_run + costs.strip + 1.5 * outputs
        per_line = ceil_div(block[3], strip.pixels) * ceil_div(channels, lanes * strip.vectors) * per_strip
        cycles = costs.item + math.prod(block[:3]) * (per_line + 2 * (costs.call + 8 * runs))
        if not _reads_in_place(node):
            run = channels if channels == node.in_channels else 1
            transposes = run > 1 and not node.channels_last
            cycles += cost.move(
                costs, patch_pixels(axes, block) * channels, run, lanes, transposes=transposes
            )
        cycles += self.storing(node, math.prod(block), lanes, target)
        items = count_blocks(axes, block)
        return cycles * items, items

    def weight_format(self, node: ConvNode, plan: DepthwisePlan, target: Target) -> Panels:
        isa, width = _isa(node, target.isa), _strip(node, 1, plan).vectors * _lanes(node, target.isa)
        return Panels.of(node, isa, dots.Dot(isa.has_fma), width, _product_dtype(node), groups=1)

    def steps(self, node: ConvNode, plan: DepthwisePlan, target: Target, operands: Operands) -> list[Step]:
        views, given, panels = operands.strides, operands.quantization, self.weight_format(node, plan, target)
        axes, around, dtype = (
            axes_of(node, views),
            staging.Staging(node, panels.isa, operands),
            _patch_dtype(node),
        )
        block, channels, copies = plan.block(axes), node.out_channels, node.out_channels // node.in_channels
        if _reads_in_place(node):
            patch = staging.input_in_place(node, views)
        else:  # each input channel is staged once for each of its outputs
            extents = tuple(axis.patch(size) for axis, size in zip(axes, block, strict=True))
            patch = staging.interleaved(dtype, extents, staging.spread(channels * dtype.itemsize), copies)
        pieces = [(0, 0, 0, copy * dtype.itemsize) for copy in range(copies)]
        sums, strip = (
            staging.interleaved_sums(node, views, block, channels),
            _strip(node, block[3], plan, views),
        )

        # Each run of taps: its depth, height and width in the patch, and its offset in a panel.
        taps = np.indices([axis.kernel for axis in axes[1:]]).reshape(3, -1).T
        places = taps * [axis.dilation // axis.step for axis in axes[1:]]
        runs = np.column_stack([places, np.arange(len(taps)) * panels.row_bytes])[:: strip.taps]
        spacing = 1 if strip.taps > 1 else axes[3].stride // axes[3].step
        edges = _edges(axes[3], strip, spacing) if patch.is_in_place else ()
        # With a stride, prefetching from L3 costs a fifth more than it saves.
        near_bytes = target.l2_bytes if strip.jump == 1 else target.l3_bytes // 4
        is_far = patch.is_in_place and _input_bytes(node) > near_bytes
        pitches = int(spacing * patch.strides[3]), int(sums.strides[3])
        zero_points = (
            node.dtype if is_given(given.input_zero_point) else None,
            is_given(given.weight_zero_point),
        )
        zero_pixels = min(len(edges), 1)
        if strip.runs and patch.is_in_place and any(axis.is_padded for axis in axes[:3]):
            zero_pixels = strip.columns
            if strip.columns * pitches[0] > _MAX_ZERO_BYTES:  # then the table finds each column
                zero_pixels, edges = 1, tuple(range(strip.columns))
        generate, sum_dtype = (depthwise_pairs, np.int32) if strip.runs else (depthwise, panels.stored_dtype)
        line = Line(channels, *pitches, edges, strip.jump**2 if is_far else 0, dtype, *zero_points)
        args = {
            "blocks": around.record(axes, block, patch, sums, pieces),
            "weights": operands.weights,
            "kernel": generate(panels.isa, sum_dtype, strip, line, around.epilogue),
            "runs": runs.astype(np.int64, "C"),
            "run_count": len(runs),
            "lists_padding": strip.runs > 0,
            "zero_pixels": zero_pixels,
            "zeros_offset": around.scratch.take(
                max(zero_pixels - 1, 0) * pitches[0] + channels * dtype.itemsize
            ),
            "table_offset": around.scratch.take(len(runs) * line.entry_bytes),
            "inputs": node.in_channels,
            "outputs": channels,
            "panel_bytes": panels.panel_bytes,
            "pixels": strip.pixels,
            "edges": np.array(edges, np.int64) * spacing,
            "edge_count": len(edges),
            "reach": axes[3].patch(strip.pixels),
        }
        seconds = self.seconds(node, plan, target)
        return [Step(convolve, args, count_blocks(axes, block), seconds, around.scratch.size)]


def _isa(node: ConvNode, isa: Isa) -> Isa:
    return dots.for_integers(isa) if node.is_quantized else isa


def _input_bytes(node: ConvNode) -> int:
    return example(math.prod(node.input_shape)) * node.dtype.itemsize


def _lanes(node: ConvNode, isa: Isa) -> int:
    return _isa(node, isa).lanes(staging.work_dtype(node))


def _shares_loads(width: Axis) -> bool:
    """Whether neighbours in a strip have columns in common."""
    return width.dilation == width.step and width.stride // width.step < width.kernel <= _MAX_SHARED_TAPS


def _pairs_taps(node: ConvNode) -> bool:
    is_small = math.prod(node.kernel_size) <= _MAX_PAIRED_TAPS
    return node.is_quantized and is_small and _shares_loads(axes_of(node)[3])


def _product_dtype(node: ConvNode) -> np.dtype:
    """Floats are multiplied several times as fast as int32."""
    if _pairs_taps(node):
        return np.dtype(np.int16)
    is_exact = node.is_quantized and math.prod(node.kernel_size) <= _MAX_FLOAT_TAPS
    return np.dtype(np.float32) if is_exact else staging.work_dtype(node)


def _patch_dtype(node: ConvNode) -> np.dtype:
    return node.dtype if node.is_quantized else staging.work_dtype(node)


def _reads_in_place(node: ConvNode) -> bool:
    is_plain = node.in_channels == node.out_channels and not node.has_borders
    return is_plain and staging.can_read_in_place(node, _patch_dtype(node))


def _strip(node: ConvNode, block: int, plan: DepthwisePlan, views: Strides = NO_VIEWS) -> Strip:
    width = axes_of(node, views)[3]
    pixels, jump = min(plan.pixels, narrowest(width, block)), width.stride // width.step
    if _pairs_taps(node):
        return Strip(pixels, 2, width.kernel, jump, math.prod(node.kernel_size) // width.kernel)
    return Strip(pixels, plan.vectors, *((width.kernel, jump) if _shares_loads(width) else (1, 1)))


def _edges(width: Axis, strip: Strip, spacing: int) -> tuple[int, ...]:
    """The columns of a strip, `spacing` apart in the patch, that the padding on either side can reach."""
    left, right = ceil_div(upper(width.before), width.step), ceil_div(width.overhang, width.step)
    columns = range(strip.columns)
    return tuple(j for j in columns if j * spacing < left or (columns[-1] - j) * spacing < right)
