"""Convolution of 8-bit integers, exact in int32: dense, grouped and depthwise, in either layout.

A block's input is staged as int16. Its padding is filled with the input's zero point, which is then taken
from the whole patch, so padding counts as zero. Scale, bias, residual and activation follow while the sums
are in cache.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ...codegen import dots, gemm_passes, moves, quantized
from ...impl_type import ImplDescType
from ...machine.isa import Isa
from ...problem import ConvNode
from ...problem.activation import activation_parts
from ...runtime.native import Record, call, ceil_div, fields, task
from ...runtime.program import Step, is_new, resolve
from .. import cost
from ..family import Family, Key, Operands, Target, balanced, is_given
from ..gemm.rules import SELECTORS
from ..tiles import TILE_BOUNDS
from . import blocks, staging
from .blocks import BLOCKS, ZERO, close_output, has_new_shape, locate, open_output, stage
from .depthwise import not_depthwise
from .direct_driver import first_channel, list_rows
from .geometry import BlockPlan, axes_of, count_blocks, fit_block, patch_pixels
from .quantized_weights import BytePanels

_PATCH = np.dtype(np.int16)
_SUM = np.dtype(np.int32)
_NO_ZERO_POINT = np.zeros(1, np.uint8)


@task(
    fields(
        "weights kernel last_kernel taps tap_count depth rows_offset channels group_step channel_step "
        "outputs width per_group panels chunk panel_bytes centre patch_bytes weight_zero "
        "finish constants scale input_scale",
        blocks=BLOCKS,
    )
)
def _convolve(args: Record, frame: int, item: int, scratch: int) -> None:
    """One block of pixels times one chunk of panels."""
    g = args.blocks
    chunks = ceil_div(args.panels, args.chunk)
    block, begin = item // chunks, item % chunks * args.chunk
    end = min(begin + args.chunk, args.panels)
    start, count = locate(g, block)
    patch, rows = scratch + g.patch_offset, scratch + args.rows_offset
    if is_new(scratch, 0, block):
        stage(g, frame, start, count, ZERO, args.channels, scratch)
        if args.centre:
            call(args.centre, patch, resolve(frame, g.zero), args.patch_bytes)
    if has_new_shape(g, count, scratch):
        list_rows(g, count, rows)

    first = first_channel(args, begin)
    channels = first_channel(args, end) - first
    sums, addend = open_output(g, frame, start, count, first, channels, scratch)
    for panel in range(begin, end):
        channel = first_channel(args, panel)
        call(
            args.kernel if (panel + 1) % args.per_group else args.last_kernel,
            patch + panel // args.per_group * args.group_step + channel * args.channel_step,
            resolve(frame, args.weights) + panel * args.panel_bytes,
            sums + 4 * (channel - first),
            rows,
            args.taps,
            resolve(frame, args.weight_zero) + 4 * channel,
            count[0] * count[1] * count[2] * count[3],
            args.tap_count,
            args.depth,
        )
    bias, scale = resolve(frame, g.bias) + 4 * first, resolve(frame, args.scale) + 4 * first
    for line in range(count[0] * count[1] * count[2] if args.finish else 0):
        n, d, h = line // (count[1] * count[2]), line // count[2] % count[1], line % count[2]
        at = n * g.n.sums + d * g.d.sums + h * g.h.sums
        factors = (bias, scale, 0, 0, 0, 0, resolve(frame, args.input_scale), args.constants)
        call(
            args.finish,
            sums + at,
            sums + at,
            addend + at,
            *factors,
            count[3],
            channels,
            g.w.sums,
            g.w.sums,
            0,
        )
    close_output(g, frame, start, count, first, channels, sums)


@dataclass(frozen=True)
class QuantizedPlan(BlockPlan):
    rows: int  # pixels in a register tile
    vectors: int  # of output channels in a register tile, and so in a panel
    chunk: int  # panels in an item

    ALLOWED: ClassVar = BlockPlan.ALLOWED | TILE_BOUNDS | {"chunk": range(1, 1 << 16)}


class Quantized(Family):
    name = "quantized"
    flags = ImplDescType.jit
    key = Key(frozenset({"ConvNode"}), types=frozenset({"q8"}))
    plan_type = QuantizedPlan
    is_depthwise = False

    def decline(self, node: ConvNode, target: Target) -> str | None:
        return self.misfit(node, QuantizedPlan(1, 1, 1, 1, 1, 1, 1), target)

    def plans(self, node: ConvNode, target: Target) -> list[QuantizedPlan]:
        return [self._plan(node, target, 0.25)]

    def variants(self, node: ConvNode, target: Target) -> list[QuantizedPlan]:
        return list(dict.fromkeys(self._plan(node, target, share) for share in (0.25, 0.05, 0.12, 0.5, 1)))

    def _plan(self, node: ConvNode, target: Target, l2_share: float) -> QuantizedPlan:
        """The patch gets this share of L2, and so do the sums."""
        axes, isa, budget = axes_of(node), dots.for_integers(target.isa), int(target.l2_bytes * l2_share)
        pixels = min(max(budget // max(1, node.out_channels * _SUM.itemsize), 96), 1024)
        while pixels > 1:
            size = self._patch_bytes(node, fit_block(axes, pixels))
            if size <= (budget if pixels > 48 else staging.MAX_SCRATCH // 4):
                break
            pixels //= 2
        block = fit_block(axes, pixels)
        groups, lanes = self._groups(node), isa.lanes(_SUM)
        needed = ceil_div(node.out_channels // groups, lanes)
        rows, vectors = SELECTORS[isa.name]["q8"].tile
        vectors = balanced(needed, vectors)
        panels = groups * ceil_div(needed, vectors)
        chunks = ceil_div(4 * target.threads, count_blocks(axes, block)) if target.threads > 1 else 1
        chunk = balanced(panels, min(panels // chunks, 256 // (vectors * lanes)))
        images, depth, height, width = block
        return QuantizedPlan(images, depth, height, width, rows, vectors, chunk)

    def misfit(self, node: ConvNode, plan: QuantizedPlan, target: Target) -> str | None:
        if (plan.rows + 1) * plan.vectors + 2 > target.isa.registers:
            return f"a {plan.rows}x{plan.vectors} tile needs more registers than {target.isa} has"
        block = plan.block(axes_of(node))
        channels = min(node.out_channels, plan.chunk * plan.vectors * target.isa.lanes(_SUM))
        return staging.scratch_misfit(
            node, self._patch_bytes(node, block) + math.prod(block) * (16 + 8 * channels)
        )

    def estimate(self, node: ConvNode, plan: QuantizedPlan, target: Target) -> float:
        cycles, items = self._work(node, plan, target)
        return cost.on_threads(cycles, items, node, math.prod(node.weight_shape), target)

    def _work(self, node: ConvNode, plan: QuantizedPlan, target: Target) -> tuple[float, int]:
        """Cycles on one thread, and the number of items."""
        axes, panels = axes_of(node), self.weight_format(node, plan, target)
        block, lanes = plan.block(axes), panels.width // plan.vectors
        count = count_blocks(axes, block)
        items = max(1, count * ceil_div(panels.groups * panels.per_group, plan.chunk))
        per_pixel = 0.7 * panels.nbytes / (panels.word * lanes) + node.out_channels / 2
        staged = self._patch_bytes(node, block) / 8
        return count * (math.prod(block) * per_pixel + staged) + cost.ITEM * items, items

    def weight_format(self, node: ConvNode, plan: QuantizedPlan, target: Target) -> BytePanels:
        width = plan.vectors * dots.for_integers(target.isa).lanes(_SUM)
        # With few channels, the taps of a line are made one run. The patch then has no gaps between pixels.
        merges = not self.is_depthwise and node.groups == 1 and node.in_channels < 64
        run_taps = node.kernel_size[-1] if merges and node.dilation[-1] == 1 else 1
        word = 1 if self.is_depthwise else 2
        return BytePanels(node.weight_shape, node.weight_dtype, self._groups(node), width, word, run_taps)

    def steps(self, node: ConvNode, plan: QuantizedPlan, target: Target, operands: Operands) -> list[Step]:
        isa, axes, given = dots.for_integers(target.isa), axes_of(node), operands.quantization
        panels, block, scratch = self.weight_format(node, plan, target), plan.block(axes), staging.Scratch()
        # A depthwise patch has each input channel once for each of its outputs.
        copies = self._patch_channels(node) // node.in_channels if node.in_channels else 1
        pitch = self._patch_channels(node) * _PATCH.itemsize
        extents = tuple(axis.patch(size) for axis, size in zip(axes, block, strict=True))
        patch = staging.interleaved(extents, staging.spread(pitch), copies * _PATCH.itemsize)
        sums = staging.interleaved_sums(
            node, operands.strides, block, min(node.out_channels, plan.chunk * panels.width)
        )
        taps = np.ascontiguousarray(staging.tap_offsets(axes, patch.strides)[:: panels.run_taps])

        def kernel(columns: int) -> object:
            details = (node.weight_dtype, is_given(given.weight_zero_point), self.is_depthwise)
            return quantized.convolve(isa, _SUM, quantized.Tile(plan.rows, columns, panels.width, *details))

        args = {
            "blocks": _describe(node, isa, operands, scratch, block, patch, sums, copies),
            "weights": operands.weights,
            "kernel": kernel(min(panels.width, panels.outputs)),
            "last_kernel": kernel(panels.outputs - (panels.per_group - 1) * panels.width),
            "taps": taps,
            "tap_count": len(taps),
            "depth": node.weight_shape[1] * panels.run_taps,
            "rows_offset": scratch.take(16 * math.prod(block)),
            "channels": node.in_channels,
            "group_step": node.weight_shape[1] * _PATCH.itemsize,
            "channel_step": _PATCH.itemsize if self.is_depthwise else 0,
            "outputs": panels.outputs,
            "width": panels.width,
            "per_group": panels.per_group,
            "panels": panels.groups * panels.per_group,
            "chunk": plan.chunk,
            "panel_bytes": panels.panel_bytes,
            "centre": quantized.centre(isa, _PATCH, node.dtype) if is_given(given.input_zero_point) else 0,
            "patch_bytes": patch.nbytes,
            "weight_zero": given.weight_zero_point,
        }
        cycles, items = self._work(node, plan, target)
        return [
            Step(_convolve, args | _finishing(node, isa, operands), items, cost.seconds(cycles), scratch.size)
        ]

    def _groups(self, node: ConvNode) -> int:
        """Of panels. A depthwise panel spans the node's groups."""
        return 1 if self.is_depthwise else node.groups

    def _patch_channels(self, node: ConvNode) -> int:
        return node.out_channels if self.is_depthwise else node.in_channels

    def _patch_bytes(self, node: ConvNode, block: tuple[int, ...]) -> int:
        return patch_pixels(axes_of(node), block) * self._patch_channels(node) * _PATCH.itemsize


class QuantizedPointwise(Quantized):
    """The same code, under the name that it has with a 1×1 kernel."""

    name = "quantized pointwise"
    flags = ImplDescType.jit | ImplDescType._1x1

    def decline(self, node: ConvNode, target: Target) -> str | None:
        if max(node.kernel_size) > 1:
            return f"needs a 1x1 kernel, got {node.kernel_size}"
        return super().decline(node, target)


class QuantizedDepthwise(Quantized):
    name = "quantized depthwise"
    flags = ImplDescType.jit | ImplDescType._dw
    is_depthwise = True

    def decline(self, node: ConvNode, target: Target) -> str | None:
        return not_depthwise(node) or super().decline(node, target)


def _describe(
    node: ConvNode,
    isa: Isa,
    operands: Operands,
    scratch: staging.Scratch,
    block: tuple[int, ...],
    patch: staging.Layout,
    sums: staging.Layout,
    copies: int,
) -> dict[str, Any]:
    """The `BLOCKS` record. `staging` would make a patch of the sums' type, so that part is filled in here."""
    unstaged = replace(patch, is_in_place=True)
    record = staging.describe(replace(node, activation=None), isa, operands, scratch, block, unstaged, sums)
    widen, zero = moves.copy(isa, _PATCH, node.dtype, _PATCH), operands.quantization.input_zero_point
    order = blocks.CHW if node.in_channels == 1 else blocks.HWC if node.channels_last else blocks.HCW
    return record | {
        "reads_in_place": False,
        "patch_offset": scratch.take(patch.nbytes),
        "pieces": np.array([(0, 0, 0, copy * _PATCH.itemsize) for copy in range(copies)], np.int64),
        "piece_count": copies,
        "zero": zero if is_given(zero) else _NO_ZERO_POINT,
        "load": {"kernel": widen, "order": order},
        "clear": {"kernel": widen, "order": blocks.HWC},
    }


def _finishing(node: ConvNode, isa: Isa, operands: Operands) -> dict[str, Any]:
    """The fields for what follows the sums, if anything does."""
    given = operands.quantization
    dtype = np.dtype(np.float32) if is_given(given.scale) else _SUM
    activation, constants = activation_parts(node.activation, dtype)
    what = gemm_passes.Finish(
        sum_dtype=_SUM,
        output_dtype=dtype,
        activation=activation,
        has_bias=is_given(operands.bias),
        has_residual=is_given(operands.residual),
        has_scale=is_given(given.scale),
        has_input_scale=is_given(given.input_scale),
    )
    if what == gemm_passes.Finish(_SUM, _SUM):
        return {}
    kernel = gemm_passes.finish(isa, dtype, what)
    return {"finish": kernel, "constants": constants, "scale": given.scale, "input_scale": given.input_scale}
