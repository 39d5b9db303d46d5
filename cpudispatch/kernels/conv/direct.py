"""Convolution as a batch-reduce GEMM whose rows are pixels: direct, 1×1, and im2col.

All three multiply a block of pixels by panels of weights. They differ in the patch: direct convolution reads
its taps from a padded piece of the image, 1×1 mostly reads the image itself, and im2col gathers each pixel's
window into a row, which takes little memory however far apart the taps are.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ...codegen.brgemm import UNROLL, Tile, brgemm
from ...impl_type import ImplDescType
from ...problem import ConvNode
from ...runtime.program import Step
from .. import cost
from ..family import Family, Key, Operands, Strides, Target, balanced
from ..panels import Panels
from ..tiles import TILE_BOUNDS, best_tile, register_tiles, tile_misfit
from . import staging
from .direct_driver import PASS, convolve
from .geometry import Axis, BlockPlan, Extents, axes_of, count_blocks, fit_block, patch_pixels


@dataclass(frozen=True)
class DirectPlan(BlockPlan):
    rows: int  # pixels in a register tile
    vectors: int  # of output channels in a register tile, and so in a panel
    chunk: int  # panels in an item
    reduction: int  # products that one pass adds to a sum, at most

    ALLOWED: ClassVar = (
        BlockPlan.ALLOWED | TILE_BOUNDS | {"chunk": range(1, 1 << 16), "reduction": range(16, 1 << 20)}
    )


class Direct(Family):
    name = "direct"
    flags = ImplDescType.jit
    key = Key(frozenset({"ConvNode"}))
    plan_type = DirectPlan

    def decline(self, node: ConvNode, target: Target) -> str | None:
        window = self._patch_bytes(node, (1, 1, 1, 1))
        if staging.scratch_misfit(node, 2 * window):
            return f"needs a window that fits in scratch, got {window >> 20} MB at dilation {node.dilation}"
        return None

    def plans(self, node: ConvNode, target: Target) -> list[DirectPlan]:
        return list(self._plans(node, target, [0.4], [1], is_thorough=False))

    def variants(self, node: ConvNode, target: Target) -> list[DirectPlan]:
        return list(
            dict.fromkeys(self._plans(node, target, [0.1, 0.2, 0.4, 0.8, 2], [0.25, 1, 4], is_thorough=True))
        )

    def _plans(
        self,
        node: ConvNode,
        target: Target,
        l2_shares: list[float],
        l1_shares: list[float],
        *,
        is_thorough: bool,
    ) -> Iterator[DirectPlan]:
        axes, dtype = axes_of(node), staging.work_dtype(node)
        lanes, outputs = target.isa.lanes(dtype), node.out_channels // node.groups
        # Without taps to share, blocks are whole lines, and so follow each other in the output.
        shaping = [axis._replace(kernel=1) for axis in axes] if _is_bound_by_stores(node, target) else axes
        for l2_share, l1_share in itertools.product(l2_shares, l1_shares):
            # The patch stays in L2 while the panels pass, and beside it go the sums of all channels.
            budget = int(target.l2_bytes * l2_share)
            pixels = min(max(budget // 2 // max(1, node.out_channels * dtype.itemsize), 96), 1024)
            if not staging.can_write_in_place(node):  # sums that are moved again should wait in L1
                pixels = min(pixels, max(target.l1_bytes // max(1, node.out_channels * dtype.itemsize), 128))
            if target.threads > 1 and math.prod(node.weight_shape) * dtype.itemsize <= target.l2_bytes // 2:
                # Every thread can keep all the weights, so threads share out pixels, and no cache lines.
                pixels = min(
                    pixels, max(math.prod(axis.out for axis in axes) // (4 * target.threads) + 1, 25)
                )
            block = fit_block(shaping, pixels)
            while (size := self._patch_bytes(node, block)) > budget and pixels > 1:
                if pixels <= 48 and size <= staging.MAX_SCRATCH // 4:
                    break  # fewer pixels would not pay for streaming the weights
                pixels = max(min(pixels * 3 // 4, max(math.prod(block) * budget // size, 48)), 1)
                block = fit_block(shaping, pixels)
            count = math.prod(block)
            tiles = (
                register_tiles(target.isa, count)
                if is_thorough
                else [best_tile(target.isa, count, outputs, lanes)]
            )
            for rows, vectors in tiles:
                panels = node.groups * -(-outputs // (vectors * lanes))
                blocks = count_blocks(axes, block)
                is_even = blocks % target.threads == 0 and blocks >= 4 * target.threads
                chunks = 1 if is_even or target.threads == 1 else -(-8 * target.threads // blocks)
                chunk = balanced(panels, min(panels // chunks, 256 // (vectors * lanes)))
                reduction = max(int(target.l1_bytes * l1_share) // (vectors * target.isa.vector_bytes), 128)
                if _skips_taps(node):
                    reduction = min(reduction, node.weight_shape[1])
                yield DirectPlan.of(block, rows, vectors, chunk, reduction)

    def repeats_another(self, node: ConvNode) -> bool:
        return max(node.kernel_size) == 1 and not self.flags & ImplDescType._1x1

    def misfit(self, node: ConvNode, plan: DirectPlan, target: Target) -> str | None:
        block = plan.block(axes_of(node))
        channels = min(
            node.out_channels, plan.chunk * plan.vectors * target.isa.lanes(staging.work_dtype(node))
        )
        size = self._patch_bytes(node, block) + math.prod(block) * (16 + 16 * channels)
        return tile_misfit(target.isa, plan.rows, plan.vectors) or staging.scratch_misfit(node, size)

    def estimate(self, node: ConvNode, plan: DirectPlan, target: Target) -> float:
        cycles, items = self._work(node, plan, target)
        return cost.on_threads(
            cycles, items, node, cost.packing(self.weight_format(node, plan, target).nbytes), target
        )

    def _work(self, node: ConvNode, plan: DirectPlan, target: Target) -> tuple[float, int]:
        """Cycles on one thread, and the number of items."""
        axes, panels = axes_of(node), self.weight_format(node, plan, target)
        block, itemsize = plan.block(axes), panels.work_dtype.itemsize
        blocks, lanes = count_blocks(axes, block), target.isa.vector_bytes // itemsize
        items = max(1, blocks * -(-node.groups * panels.per_group // plan.chunk))
        pixels = -(-math.prod(axis.out for axis in axes) // blocks)
        run = self._merged_taps(node)
        taps, depth = math.prod(node.kernel_size) // run, node.weight_shape[1] * run

        product = cost.product(
            target.isa, plan.rows, plan.vectors, pixels, panels.outputs, lanes, depth, taps
        )
        if _skips_taps(node) and plan.reduction <= depth:
            product *= math.prod(
                _live_share(axis, size) for axis, size in zip(axes[2:], block[2:], strict=True)
            )
        cycles = cost.overlapped(node.groups * product, cost.stream(panels.nbytes, panels.nbytes, target))
        patch = self._patch_bytes(node, block)
        if patch > target.l2_bytes * 0.7:
            cycles += cost.stream(patch, patch, target) * items / blocks
        if not self._reads_in_place(node):
            transposes = not node.channels_last and node.in_channels > 1
            dense = node.in_channels * (block[3] if node.channels_last and self._is_one_piece(node) else 1)
            copies = max(1, min(target.threads, items) / blocks)
            cycles += copies * cost.move(patch / itemsize, dense, lanes, transposes=transposes)
        if not staging.can_write_in_place(node):
            cycles += cost.move(
                pixels * node.out_channels, node.out_channels, lanes, transposes=not node.channels_last
            )
        return cycles * blocks + cost.ITEM * items, items

    def weight_format(self, node: ConvNode, plan: DirectPlan, target: Target) -> Panels:
        width = plan.vectors * target.isa.lanes(staging.work_dtype(node))
        return Panels.of(node, target.isa, width, keeps_half=target.isa.has_f16c)

    def takes(self, node: ConvNode, strides: Strides) -> bool:
        return staging.takes(node, strides)

    def steps(self, node: ConvNode, plan: DirectPlan, target: Target, operands: Operands) -> list[Step]:
        isa, panels, block = target.isa, self.weight_format(node, plan, target), plan.block(axes_of(node))
        dtype, pixels, scratch = panels.work_dtype, math.prod(block), staging.Scratch()
        patch, axes, pieces, taps = self._patch(node, operands.strides, block)
        sums = staging.interleaved_sums(
            node, operands.strides, block, min(node.out_channels, plan.chunk * panels.width)
        )
        run = self._merged_taps(node)
        if patch.is_in_place and patch.strides[3] != staging.input_in_place(node, Strides()).strides[3]:
            run = 1  # the pixels of a view do not lie end to end
        taps = np.ascontiguousarray(taps[::run])
        passes = _passes(node, run, plan.reduction, dtype.itemsize, panels.row_bytes)

        def kernel(columns: int) -> object:
            return brgemm(isa, dtype, Tile(plan.rows, columns, panels.width, panels.stored_dtype))

        args = {
            "blocks": staging.describe(
                node, isa, operands, scratch, block, patch, sums, axes=axes, pieces=pieces
            ),
            "weights": operands.weights,
            "kernel": kernel(min(panels.width, panels.outputs)),
            "last_kernel": kernel(panels.outputs - (panels.per_group - 1) * panels.width),
            "taps": taps,
            "passes": passes,
            "pass_count": len(passes),
            "rows_offset": scratch.take(16 * pixels),
            "channels": node.in_channels,
            "inputs": node.weight_shape[1],
            "outputs": panels.outputs,
            "width": panels.width,
            "per_group": panels.per_group,
            "panels": node.groups * panels.per_group,
            "chunk": plan.chunk,
            "panel_bytes": panels.panel_bytes,
            "ahead_step": -(-UNROLL * panels.row_bytes // max(2, pixels // plan.rows)),
            "itemsize": dtype.itemsize,
        }
        if _is_bound_by_stores(node, target) and not operands.strides.y:
            per_step = UNROLL * plan.rows * panels.row_bytes // max(1, math.prod(node.weight_shape[1:]))
            args["next_sums"] = pixels * node.out_channels * dtype.itemsize
            args["ahead_step"] = min(2 * panels.row_bytes, per_step)
        cycles, items = self._work(node, plan, target)
        return [Step(convolve, args, items, cost.seconds(cycles), scratch.size)]

    # The patch. Im2col overrides these.

    def _is_one_piece(self, node: ConvNode) -> bool:
        return True

    def _reads_in_place(self, node: ConvNode) -> bool:
        return staging.can_read_in_place(node) and not any(axis.is_padded for axis in axes_of(node))

    def _pitch(self, node: ConvNode) -> int:
        dense = node.in_channels * staging.work_dtype(node).itemsize
        return dense if self._reads_in_place(node) else staging.spread(dense)

    def _merged_taps(self, node: ConvNode) -> int:
        """How many taps lie end to end in the patch, and so make one longer run of the reduction."""
        width = axes_of(node)[3]
        gap = width.dilation if self._reads_in_place(node) else width.dilation // width.step
        is_dense = gap * self._pitch(node) == node.weight_shape[1] * staging.work_dtype(node).itemsize
        return width.kernel if is_dense else 1

    def _patch_bytes(self, node: ConvNode, block: Extents) -> int:
        return patch_pixels(axes_of(node), block) * node.in_channels * staging.work_dtype(node).itemsize

    def _patch(
        self, node: ConvNode, views: Strides, block: Extents
    ) -> tuple[staging.Layout, tuple[Axis, ...], list, np.ndarray]:
        """The patch's layout, the axes and list of its pieces, and each tap's offset."""
        axes = axes_of(node)
        if self._reads_in_place(node):
            patch = staging.input_in_place(node, views)
        else:
            extents = tuple(axis.patch(size) for axis, size in zip(axes, block, strict=True))
            patch = staging.interleaved(extents, self._pitch(node), staging.work_dtype(node).itemsize)
        return patch, axes, [(0, 0, 0, 0)], staging.tap_offsets(axes, patch.strides)


class Pointwise(Direct):
    name = "pointwise"
    flags = ImplDescType.jit | ImplDescType._1x1

    def decline(self, node: ConvNode, target: Target) -> str | None:
        return None if max(node.kernel_size) == 1 else f"needs a 1x1 kernel, got {node.kernel_size}"


class Im2col(Direct):
    name = "im2col"
    flags = ImplDescType.gemm

    def decline(self, node: ConvNode, target: Target) -> str | None:
        return None

    def _is_one_piece(self, node: ConvNode) -> bool:
        return max(node.kernel_size) == 1

    def _reads_in_place(self, node: ConvNode) -> bool:
        return False

    def _merged_taps(self, node: ConvNode) -> int:
        return math.prod(node.kernel_size) if node.groups == 1 and not _skips_taps(node) else 1

    def _patch_bytes(self, node: ConvNode, block: Extents) -> int:
        return (
            math.prod(block)
            * math.prod(node.kernel_size)
            * node.in_channels
            * staging.work_dtype(node).itemsize
        )

    def _patch(
        self, node: ConvNode, views: Strides, block: Extents
    ) -> tuple[staging.Layout, tuple[Axis, ...], list, np.ndarray]:
        axes, itemsize = axes_of(node), staging.work_dtype(node).itemsize
        taps = np.arange(math.prod(node.kernel_size), dtype=np.int64) * node.in_channels * itemsize
        shifts = itertools.product(*(range(0, axis.reach + 1, axis.dilation) for axis in axes[1:]))
        pieces = [(*shift, offset) for shift, offset in zip(shifts, taps, strict=True)]
        patch = staging.interleaved(block, staging.spread(len(taps) * node.in_channels * itemsize), itemsize)
        return patch, tuple(axis._replace(kernel=1) for axis in axes), pieces, taps


def _is_bound_by_stores(node: ConvNode, target: Target) -> bool:
    """With few weights and a large output, the next block's output is prefetched instead of weights."""
    itemsize = node.output_dtype.itemsize
    has_few_weights = math.prod(node.weight_shape) * itemsize <= target.l1_bytes // 2
    is_large = math.prod(node.output_shape) * itemsize > target.l2_bytes
    return has_few_weights and is_large and staging.can_write_in_place(node)


def _live_share(axis: Axis, block: int) -> float:
    """About what share of an axis's taps read more than padding, in blocks of this many outputs."""
    after = (axis.out - 1) * axis.stride + axis.reach + 1 - axis.before - axis.size
    dead = 0.0
    for offset in range(0, min(axis.reach + 1, max(axis.before, after)), axis.dilation):
        for padding in (axis.before, after):
            dead += max(0, (padding - offset) / axis.stride - (block - 1) / 2)
    return max(0.1, 1 - dead / (axis.out * axis.kernel))


def _skips_taps(node: ConvNode) -> bool:
    """Whether so much of the work is padding that each tap should be a pass, which a block can leave out."""
    _, _, h, w = axes_of(node)
    return (
        node.weight_shape[1] >= 64 and max(node.dilation) > 1 and _live_share(h, 4) * _live_share(w, 8) < 0.85
    )


def _passes(node: ConvNode, run: int, reduction: int, itemsize: int, row_bytes: int) -> np.ndarray:
    """`PASS` records that cut the reduction into several runs of taps at a time, or into parts of one."""
    _, _, h, w = axes_of(node)
    runs, depth = math.prod(node.kernel_size) // run, node.weight_shape[1] * run
    together, part = balanced(runs, reduction // max(1, depth)), balanced(depth, reduction, UNROLL)
    passes = []
    for first in range(0, runs, together):
        count = min(together, runs - first)
        taps = range(first * run, (first + count) * run)
        down = [tap // w.kernel % h.kernel * h.dilation for tap in taps]
        across = [tap % w.kernel * w.dilation for tap in taps]
        reach = min(down), max(down), min(across), max(across)
        for at in range(0, max(1, depth), part):
            weight_offset = (first * depth + at) * row_bytes
            passes.append((8 * first, count, at * itemsize, weight_offset, min(part, depth - at), *reach))
    return np.array(passes, PASS)
