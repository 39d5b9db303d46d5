"""Depthwise convolution of an image with a few channels last, such as RGB, as it lies in memory.

A line of W pixels is one row of W·C elements with taps C apart, so vectors are full and nothing is
transposed. Each lane has its channel's weight.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from ....compile.drivers import Record, call, ceil_div, fields, task
from ....impl_type import ImplDescType
from ....machine.isa import Isa
from ....problem import ConvNode
from ....runtime.program import Step, is_new, resolve
from ...copying import moves
from ...extents import balanced, table
from ...family import Target
from ...key import STAGED_FEATURES, Key
from ...operands import Operands, Strides
from ...tile import cost
from ...tile.dots import Dot
from .. import staging
from ..blocks import BLOCKS, close_output, locate, open_output, stage
from ..depthwise.family import not_depthwise
from ..family import BlockFamily
from ..geometry import BlockPlan, Extents, axes_of, count_blocks, fit_block, narrowest, patch_pixels
from .family import RowPlan, can_pair_lines, most_vectors
from .generator import interleaved

_CHANNELS = range(2, 7)  # more fill most of a vector by themselves


@task(
    fields(
        "weights weight_size kernel offsets terms line_terms channels span "
        "convert copy repeats weights_offset bias_offset",
        blocks=BLOCKS,
    )
)
def convolve(args: Record, frame: int, item: int, scratch: int) -> None:
    g = args.blocks
    start, count = locate(g, item)
    stage(g, frame, start, count, 0, args.channels, scratch)
    epilogue = open_output(g, frame, start, count, 0, args.channels, scratch)
    weights, bias = scratch + args.weights_offset, scratch + args.bias_offset
    if is_new(scratch, 0, 0):  # repeat the weights and the bias for each pixel of a period
        box, to = (args.repeats, args.channels), (args.repeats * g.w.patch, g.w.patch, g.c.patch)
        of = (args.weight_size, 0, args.terms * args.weight_size)
        call(args.convert, resolve(frame, args.weights), weights, args.terms, *box, *of, *to)
        if epilogue.bias:
            call(args.copy, epilogue.bias, bias, 1, *box, 0, 0, g.c.patch, *to)
    epilogue.bias = bias if epilogue.bias else 0

    sums, length = epilogue.target, max(count[3] * args.channels, args.span)
    for plane in range(count[0] * count[1]):
        n, d = divmod(plane, count[1])
        source = scratch + g.patch_offset + n * g.n.patch + d * g.d.jump * g.d.patch
        pointers = (source, args.offsets, weights, sums + n * g.n.sums + d * g.d.sums, scratch)
        strides = (g.h.jump * g.h.patch, g.h.sums)
        call(args.kernel, *pointers, args.terms, count[2], length, *strides, args.line_terms)
    close_output(g, frame, start, count, 0, args.channels, sums)


@dataclass(frozen=True)
class InterleavedPlan(BlockPlan):
    vectors: int  # of one line in a register tile, at most

    ALLOWED: ClassVar = BlockPlan.ALLOWED | {"vectors": RowPlan.ALLOWED["vectors"]}


@dataclass(frozen=True)
class _Tile:
    height: int
    vectors: int
    period: int  # vectors after which the lanes' channels repeat
    span: int  # the elements of a line that the tiles of one period cover

    @staticmethod
    def of(node: ConvNode, block: Extents, vectors: int, isa: Isa) -> "_Tile":
        lanes, height = isa.lanes(staging.work_dtype(node)), 1 + can_pair_lines(node, block)
        vectors, period = min(vectors, most_vectors(isa, height)), math.lcm(node.out_channels, lanes) // lanes
        return _Tile(height, vectors, period, vectors * period * lanes)


class InterleavedDepthwise(BlockFamily):
    name = "interleaved depthwise"
    flags = ImplDescType.jit | ImplDescType._dw
    key = Key(frozenset({"ConvNode"}), layouts=frozenset({"channels last"}), features=STAGED_FEATURES)
    plan_type = InterleavedPlan

    def decline(self, node: ConvNode, target: Target) -> str | None:
        if reason := not_depthwise(node):
            return reason
        if node.in_channels != node.out_channels or node.in_channels not in _CHANNELS:
            return f"needs {_CHANNELS[0]} to {_CHANNELS[-1]} channels, with one output each"
        if node.stride[-1] > 1:
            return f"needs stride 1 along the last axis, got {node.stride}"
        return self.validate_plan(node, InterleavedPlan(1, 1, 1, 1, 1), target)

    def plans(self, node: ConvNode, target: Target) -> list[InterleavedPlan]:
        """Large blocks keep the lines of a photograph whole, which memory streams a fifth faster."""
        return self._plans(node, target, [0.6])

    def variants(self, node: ConvNode, target: Target) -> list[InterleavedPlan]:
        return self._plans(node, target, [0.06, 0.12, 0.25, 0.6, 1])

    def _plans(self, node: ConvNode, target: Target, l2_shares: list[float]) -> list[InterleavedPlan]:
        axes, pixel_bytes = axes_of(node), node.out_channels * staging.work_dtype(node).itemsize
        plans = []
        for share in l2_shares:
            pixels = max(int(target.l2_bytes * share) // (2 * pixel_bytes), 256)
            if target.threads > 1:
                pixels = min(pixels, max(math.prod(axis.out for axis in axes) // (4 * target.threads), 256))
            block = fit_block(axes, pixels, (1, 1, min(axes[2].out, 2 * axes[2].kernel), 1))
            widest = _Tile.of(node, block, InterleavedPlan.ALLOWED["vectors"][-1], target.isa)
            periods = ceil_div(block[3] * node.out_channels * widest.vectors, widest.span)
            plans.append(InterleavedPlan.of(block, balanced(periods, widest.vectors)))
        fitting = [plan for plan in dict.fromkeys(plans) if self.validate_plan(node, plan, target) is None]
        return fitting or [InterleavedPlan(1, 1, 1, 1, 1)]

    def validate_plan(self, node: ConvNode, plan: InterleavedPlan, target: Target) -> str | None:
        axes, channels = axes_of(node), node.out_channels
        block = plan.block(axes)
        tile = _Tile.of(node, block, plan.vectors, target.isa)
        sums = math.prod(block[:3]) * max(block[3] * channels, tile.span)
        elements = patch_pixels(axes, block) * channels + 2 * sums + node.depth * tile.span // tile.vectors
        return staging.validate_scratch(node, elements * staging.work_dtype(node).itemsize)

    def work(self, node: ConvNode, plan: InterleavedPlan, target: Target) -> tuple[float, int]:
        axes, channels, costs, isa = axes_of(node), node.out_channels, target.costs, target.isa
        block, lanes = plan.block(axes), isa.lanes(staging.work_dtype(node))
        tile, length = _Tile.of(node, block, plan.vectors, isa), block[3] * channels
        load = costs.wide_row_load if isa.vector_bytes == 64 else costs.row_load
        arithmetic = cost.tile_step(costs, Dot(isa.has_fma), tile.height, tile.vectors)
        step = max(1.1 * arithmetic, load * tile.vectors + tile.height / 2)
        terms = node.depth + (tile.height - 1) * node.depth // axes[2].kernel
        tiles = ceil_div(block[2], tile.height) * ceil_div(length, tile.span) * tile.period
        per_plane = costs.call + tiles * (terms * step + costs.tile + tile.height * tile.vectors)
        moved = patch_pixels(axes, block) + (0 if _writes_in_place(node, block, tile) else math.prod(block))
        cycles = block[0] * block[1] * per_plane + cost.move(
            costs, moved * channels, length, lanes, transposes=False
        )
        items, repeating = count_blocks(axes, block), node.depth * tile.period * lanes * costs.move_element
        return (cycles + 2 * costs.item) * items + repeating * min(items, target.threads), items

    def takes(self, node: ConvNode, strides: Strides) -> bool:
        return False

    def steps(self, node: ConvNode, plan: InterleavedPlan, target: Target, operands: Operands) -> list[Step]:
        axes, channels, dtype, isa = axes_of(node), node.out_channels, staging.work_dtype(node), target.isa
        block, around = plan.block(axes), staging.Staging(node, isa, operands)
        tile, pitch = _Tile.of(node, block, plan.vectors, isa), channels * dtype.itemsize
        extents = tuple(axis.patch(size) for axis, size in zip(axes, block, strict=True))
        patch = staging.interleaved(dtype, extents, pitch)
        # A line that is shorter than a span reads and writes a whole one.
        patch = replace(patch, nbytes=patch.nbytes + tile.span * dtype.itemsize)
        if _writes_in_place(node, block, tile):
            sums = staging.interleaved_sums(node, operands.strides, block, channels)
        else:
            sums = staging.interleaved(dtype, (*block[:3], max(block[3], tile.span // channels)), pitch)
        period_bytes = tile.period * isa.vector_bytes
        args = {
            "blocks": around.record(axes, block, patch, sums),
            "weights": operands.weights,
            "weight_size": node.weight_dtype.itemsize,
            "kernel": interleaved(isa, dtype, around.epilogue, tile.height, tile.vectors, tile.period),
            "offsets": table(staging.tap_offsets(axes, patch.strides)),
            "terms": node.depth,
            "line_terms": node.depth // axes[2].kernel,
            "channels": channels,
            "span": tile.span,
            "convert": moves.copier(isa, node.weight_dtype, dtype),
            "copy": moves.copier(isa, dtype, dtype),
            "repeats": period_bytes // pitch,
            "weights_offset": around.scratch.take(node.depth * period_bytes),
            "bias_offset": around.scratch.take(period_bytes),
        }
        seconds = self.seconds(node, plan, target)
        return [Step(convolve, args, count_blocks(axes, block), seconds, around.scratch.size)]


def _writes_in_place(node: ConvNode, block: Extents, tile: _Tile) -> bool:
    is_long = narrowest(axes_of(node)[3], block[3]) * node.out_channels >= tile.span
    return is_long and staging.can_write_in_place(node)
