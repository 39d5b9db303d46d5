"""Convolution as a product whose rows are pixels: direct, 1×1, and im2col, in floats or in 8 bits.

All three multiply a block of pixels by panels of weights. They differ in the patch: direct convolution reads
its taps from a padded piece of the image, 1×1 mostly reads the image itself, and im2col gathers each pixel's
window into a row, which takes little memory however far apart the taps are. An 8-bit patch is padded with the
input's zero point, so that padding counts as zero.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ....base.symbols import example, surely_equal
from ....compile.drivers import ceil_div
from ....impl_type import ImplDescType
from ....machine.isa import Isa
from ....problem import ConvNode
from ....runtime.program import Step
from ...extents import balanced, table
from ...family import Target
from ...key import ALL_TYPES, STAGED_FEATURES, Key
from ...operands import Operands, Strides, is_given
from ...tile import cost
from ...tile.addressing import Tabled
from ...tile.choice import (
    TILE_BOUNDS,
    TILES_TO_WIDEN,
    Arithmetic,
    best_tile,
    panel_kernels,
    register_tiles,
    shallow_tile,
    validate_tile,
)
from ...tile.dots import Bf16Dot
from ...tile.epilogue import Epilogue
from ...tile.finishing import Centring, Scratch
from ...tile.generator import UNROLL, Tile, by_rows
from ...tile.outlier_split import by_split_rows
from ...tile.panels import Panels
from ...tile.walks import InputBlock, Skipping, may_skip, may_split, splitting
from .. import staging
from ..family import BlockFamily
from ..geometry import (
    Axis,
    BlockPlan,
    Extents,
    axes_of,
    count_blocks,
    fit_block,
    patch_pixels,
    share_on_image,
    tap_places,
)
from .driver import PASS, convolve

WHOLE_REDUCTION = (1 << 20) - 1


@dataclass(frozen=True)
class DirectPlan(BlockPlan):
    rows: int  # pixels in a register tile
    vectors: int  # of output channels in a register tile, and so in a panel
    chunk: int  # panels in an item
    reduction: int  # products that one pass adds to a float sum, at most; 8-bit sums take one pass

    ALLOWED: ClassVar = (
        BlockPlan.ALLOWED
        | TILE_BOUNDS
        | {"chunk": range(1, 1 << 16), "reduction": range(16, WHOLE_REDUCTION + 1)}
    )


class InputPatch(NamedTuple):
    layout: staging.Layout
    axes: Sequence[Axis]  # of one piece
    pieces: Sequence[staging.Piece]
    taps: list[int]  # their offsets from a window's start


class Direct(BlockFamily):
    name = "direct"
    flags = ImplDescType.jit
    key = Key(frozenset({"ConvNode"}), types=ALL_TYPES, features=STAGED_FEATURES)
    plan_type = DirectPlan

    def arithmetic(self, node: ConvNode, plan: DirectPlan, target: Target) -> str:
        is_paired = isinstance(self._how(node, target.isa).dot, Bf16Dot)
        return "bfloat16" if is_paired else super().arithmetic(node, plan, target)

    def decline(self, node: ConvNode, target: Target) -> str | None:
        window = self._patch_bytes(node, self._how(node, target.isa), (1, 1, 1, 1))
        if staging.validate_scratch(node, 2 * window):
            return f"needs a window that fits in scratch, got {window >> 20} MB at dilation {node.dilation}"
        return None

    def plans(self, node: ConvNode, target: Target) -> list[DirectPlan]:
        return list(self._plans(node, target, [0.4], [1], is_thorough=False))

    def variants(self, node: ConvNode, target: Target) -> list[DirectPlan]:
        plans = self._plans(node, target, [0.1, 0.2, 0.4, 0.8, 2], [0.25, 1, 4], is_thorough=True)
        return list(dict.fromkeys(plans))

    def _plans(
        self,
        node: ConvNode,
        target: Target,
        l2_shares: list[float],
        l1_shares: list[float],
        *,
        is_thorough: bool,
    ) -> Iterator[DirectPlan]:
        how, threads = self._how(node, target.isa), target.threads
        needed = ceil_div(node.out_channels // node.groups, how.lanes)
        for l2_share, l1_share in itertools.product(l2_shares, l1_shares):
            block = self._block(node, how, target, int(target.l2_bytes * l2_share))
            count, blocks = math.prod(block), count_blocks(axes_of(node), block)
            shallow = shallow_tile(how.isa, how.dot, count, needed, node.depth)
            tiles = [shallow or best_tile(how.isa, target.costs, how.dot, count, needed)]
            for rows, vectors in register_tiles(how.isa, how.dot, count) if is_thorough else tiles:
                panels = node.groups * ceil_div(needed, vectors)
                is_even = blocks % threads == 0 and blocks >= 4 * threads
                chunks = 1 if is_even or threads == 1 else ceil_div(8 * threads, blocks)
                most = min(panels // chunks, 256 // (vectors * how.lanes))
                reduction = max(int(target.l1_bytes * l1_share) // (vectors * how.isa.vector_bytes), 128)
                reduction = WHOLE_REDUCTION if node.is_quantized else reduction
                plan = DirectPlan.of(block, rows, vectors, balanced(panels, most), reduction)
                # The tile that skips zeros takes several panels, which an item should not cut apart.
                wide = replace(plan, chunk=balanced(panels, 256 // (vectors * how.lanes)))
                skipping = self._skipping(node, wide, target, self._merged_taps(node, how))
                if skipping and blocks * panels // skipping.panels >= (2 if node.zeros else 4) * threads:
                    plan = replace(plan, chunk=balanced(panels, most, skipping.panels))
                yield plan

    def _block(self, node: ConvNode, how: Arithmetic, target: Target, budget: int) -> Extents:
        """The patch stays in `budget` bytes of L2 while the panels pass, and beside it go the sums."""
        axes, pixel_bytes = self._window_axes(node), max(1, node.out_channels * how.sum_dtype.itemsize)
        if _is_bound_by_stores(node, target):
            # Without taps to share, blocks are whole lines, and so follow each other in the output.
            axes = [axis._replace(kernel=1) for axis in axes]
        # A tile that skips zeros is done with its weights sooner, so more pixels have to share them.
        is_skipped = node.zeros and how.dot.group == 1 and node.out_channels >= 8 * how.lanes * node.groups
        pace = 3 if is_skipped else 1
        pixels = min(max(budget // 2 // pixel_bytes, pace * self._least_pixels), 1024)
        if not staging.can_write_in_place(node):  # sums that are moved again should wait in L1
            pixels = min(pixels, max(target.l1_bytes // pixel_bytes, 128))
        weight_bytes = math.prod(node.weight_shape) * how.weight_dtype.itemsize
        if target.threads > 1 and weight_bytes <= target.l2_bytes // 2:
            # Every thread can keep all the weights, so threads share out pixels, and no cache lines.
            pixels = min(pixels, max(math.prod(axis.out for axis in axes) // (4 * target.threads) + 1, 25))
        block = fit_block(axes, pixels)
        while (size := self._patch_bytes(node, how, block)) > budget and pixels > 1:
            if pixels <= 48 * pace and size <= staging.MAX_SCRATCH // 4:
                break  # fewer pixels would not pay for streaming the weights
            pixels = max(min(pixels * 3 // 4, max(math.prod(block) * budget // size, 48 * pace)), 1)
            block = fit_block(axes, pixels)
        return block

    def repeats_another(self, node: ConvNode) -> bool:
        return max(node.kernel_size) == 1 and not self.flags & ImplDescType._1x1

    def validate_plan(self, node: ConvNode, plan: DirectPlan, target: Target) -> str | None:
        how, block = self._how(node, target.isa), plan.block(axes_of(node))
        channels = min(node.out_channels, plan.chunk * plan.vectors * how.lanes)
        size = self._patch_bytes(node, how, block) + math.prod(block) * (16 + 16 * channels)
        return validate_tile(target.isa, plan.rows, plan.vectors) or staging.validate_scratch(node, size)

    def work(self, node: ConvNode, plan: DirectPlan, target: Target) -> tuple[float, int]:
        axes, panels, costs = axes_of(node), self.weight_format(node, plan, target), target.costs
        how, block = self._how(node, target.isa), plan.block(axes)
        blocks = count_blocks(axes, block)
        items = max(1, blocks * ceil_div(node.groups * panels.per_group, plan.chunk))
        pixels = ceil_div(math.prod(axis.out for axis in axes), blocks)
        run = self._merged_taps(node, how)
        taps, depth = math.prod(node.kernel_size) // run, node.weight_shape[1] * run
        vectors = ceil_div(panels.outputs, how.lanes)
        product = cost.product(costs, how.dot, (plan.rows, plan.vectors), pixels, vectors, depth, taps)
        product *= node.groups * self._share_computed(node)
        if node.zeros and (skipping := self._skipping(node, plan, target, run)):
            product *= skipping.cost(1 - (1 - node.zeros) * share_on_image(node) / self._share_computed(node))
        cycles = cost.overlapped(product, cost.stream(panels.nbytes, target))
        patch = self._patch_bytes(node, how, block)
        if patch > target.l2_bytes * 0.7:
            cycles += cost.stream(patch, target) * items / blocks
        if not self._reads_in_place(node, how):
            transposes = not node.channels_last and node.in_channels > 1
            dense = node.in_channels * (block[3] if node.channels_last and self._is_one_piece(node) else 1)
            elements = patch / how.patch_dtype.itemsize * max(1, min(target.threads, items) / blocks)
            cycles += cost.move(costs, elements, dense, how.lanes, transposes=transposes)
        cycles += self.storing(node, pixels, how.lanes, target)
        return cycles * blocks + costs.item * items, items

    def weight_format(self, node: ConvNode, plan: DirectPlan, target: Target) -> Panels:
        how = self._how(node, target.isa)
        run = self._merged_taps(node, how)
        panels = Panels.of(node, how.isa, how.dot, plan.vectors * how.lanes, how.weight_dtype, run=run)
        return replace(panels, is_checked=node.constant_weights and self._may_skip(node, how, panels))

    def steps(self, node: ConvNode, plan: DirectPlan, target: Target, operands: Operands) -> list[Step]:
        how, panels, views = (
            self._how(node, target.isa),
            self.weight_format(node, plan, target),
            operands.strides,
        )
        block, centring = plan.block(axes_of(node, views)), None
        if node.is_quantized:
            centring = Centring(
                node.dtype, node.depth, panels.weight_shift, panels.column_sums(operands.weights)
            )
        around, patch = (
            staging.Staging(node, how.isa, operands, centring),
            self._patch(node, how, views, block),
        )
        sums = staging.interleaved_sums(node, views, block, min(node.out_channels, plan.chunk * panels.width))
        run, pixels = self._merged_taps(node, how), math.prod(block)
        if run > 1 and not surely_equal(patch.taps[1], node.weight_shape[1] * how.patch_dtype.itemsize):
            run = 1  # the pixels of a view do not lie end to end
        wide: np.dtype | None = how.dot.operand_dtype(how.weight_dtype, how.sum_dtype)
        wide = wide if wide != how.weight_dtype and pixels >= TILES_TO_WIDEN * plan.rows else None
        splits = wide is not None and self._may_split(node, how)
        run = 1 if splits else run  # each pixel is split by itself
        passes = self._passes(node, how, panels, run, plan.reduction)
        words = int((passes["tap_count"] * passes["depth"]).max())
        tile = (panels, plan.rows, pixels, around.epilogue, how.patch_dtype, how.sum_dtype)
        args: dict[str, Any] = panel_kernels(*tile, wide_dtype=wide) | {
            "blocks": around.record(patch.axes, block, patch.layout, sums, patch.pieces),
            "weights": operands.weights,
            "taps": table(patch.taps[::run]),
            "clips": self._clips,
            "spare_offset": around.scratch.take(words * plan.vectors * how.isa.vector_bytes if wide else 0),
            "group_bytes": node.weight_shape[1] * how.patch_dtype.itemsize,
            "panel_bytes": panels.panel_bytes,
        }
        if splits:
            kernels = panel_kernels(*tile, by_split_rows, wide_dtype=wide)
            args["walk"] = splitting(how.isa, node.dtype, how.patch_dtype, operands)
            args["walk"] |= {"kernel": kernels["kernel"], "tail_kernel": kernels["last_kernel"]}
            args["to_split"] = around.scratch.take(patch.layout.nbytes) - args["blocks"]["patch_offset"]
        elif skipping := self._skipping(node, plan, target, run):
            types = (how.patch_dtype, how.weight_dtype)
            plain = Tile(plan.rows, panels.width, Tabled, how.dot, around.epilogue, *types, panels.width)
            args["walk"] = skipping.record(panels, plain, pixels, operands)
            args["spare_offset"] = around.scratch.take(skipping.spare_bytes(panels, pixels))
        if node.is_quantized and (panels.weight_shift or is_given(operands.quantization.weight_zero_point)):
            args |= _row_sums(how, panels, pixels, around.scratch)
        if _is_bound_by_stores(node, target) and not views.y:
            per_step = UNROLL * plan.rows * panels.width * sums.dtype.itemsize // max(1, panels.words)
            args["next_sums"] = node.out_channels * sums.dtype.itemsize
            args["ahead_step"] = min(2 * panels.row_bytes, per_step)
        args |= shared_fields(node, plan, panels, passes, pixels, around.scratch)
        items = count_blocks(patch.axes, block) * ceil_div(args["panels"], plan.chunk)
        return [Step(convolve, args, items, self.seconds(node, plan, target), around.scratch.size)]

    # The patch and the passes over it. Subclasses override these.

    _clips = False
    _least_pixels = 96  # in a block, if their patch fits

    def _how(self, node: ConvNode, isa: Isa) -> Arithmetic:
        return Arithmetic.of(
            isa, node.dtype, node.weight_dtype, node.weight_shape[1] % 2 == 0 and not node.strict
        )

    def _is_one_piece(self, node: ConvNode) -> bool:
        return True

    def _may_split(self, node: ConvNode, how: Arithmetic) -> bool:
        is_plain = node.groups == 1 and self._is_one_piece(node) and not self._clips
        return is_plain and may_split(how.isa, how.dot, how.weight_dtype, node.in_channels, node.out_channels)

    def _may_skip(self, node: ConvNode, how: Arithmetic, panels: Panels) -> bool:
        is_plain = self._is_one_piece(node) and how.patch_dtype == how.sum_dtype and how.dot.group == 1
        return is_plain and node.in_channels >= how.lanes and may_skip(panels, how.patch_dtype, node.zeros)

    def _skipping(self, node: ConvNode, plan: DirectPlan, target: Target, run: int) -> Skipping | None:
        """How zeros are skipped, if they are, where `run` taps lie end to end."""
        how, panels = self._how(node, target.isa), Direct.weight_format(self, node, plan, target)
        if not self._may_skip(node, how, panels):
            return None
        pixels, whole = math.prod(plan.block(axes_of(node))), min(plan.chunk, panels.outputs // panels.width)
        depth = balanced(run * node.weight_shape[1], plan.reduction, UNROLL)
        return Skipping.best(panels, InputBlock(pixels, whole, depth, (plan.rows, plan.vectors)), target)

    def _share_computed(self, node: ConvNode) -> float:
        return 1

    def _window_axes(self, node: ConvNode) -> Sequence[Axis]:
        """The axes of what one pass reads."""
        return axes_of(node)

    def _reads_in_place(self, node: ConvNode, how: Arithmetic) -> bool:
        is_whole = node.weight_shape[1] % how.dot.group == 0 and not any(a.is_padded for a in axes_of(node))
        return is_whole and staging.can_read_in_place(node, how.patch_dtype)

    def _pitch(self, node: ConvNode, how: Arithmetic) -> int:
        dense = node.in_channels * how.patch_dtype.itemsize
        return dense if self._reads_in_place(node, how) else staging.spread(dense)

    def _merged_taps(self, node: ConvNode, how: Arithmetic) -> int:
        """How many taps lie end to end in the patch, and so make one longer run of the reduction."""
        width = axes_of(node)[3]
        gap = width.dilation if self._reads_in_place(node, how) else width.dilation // width.step
        is_dense = gap * self._pitch(node, how) == node.weight_shape[1] * how.patch_dtype.itemsize
        return width.kernel if is_dense else 1

    def _patch_bytes(self, node: ConvNode, how: Arithmetic, block: Extents) -> int:
        return patch_pixels(self._window_axes(node), block) * node.in_channels * how.patch_dtype.itemsize

    def _patch(self, node: ConvNode, how: Arithmetic, views: Strides, block: Extents) -> InputPatch:
        axes = axes_of(node, views)
        if self._reads_in_place(node, how):
            layout = staging.input_in_place(node, views)
        else:
            extents = tuple(axis.patch(size) for axis, size in zip(axes, block, strict=True))
            layout = staging.interleaved(how.patch_dtype, extents, self._pitch(node, how))
        return InputPatch(layout, axes, [(0, 0, 0, 0)], staging.tap_offsets(axes, layout.strides))

    def _passes(
        self, node: ConvNode, how: Arithmetic, panels: Panels, run: int, reduction: int
    ) -> np.ndarray:
        """`PASS` records that cut the reduction into several runs of taps at a time, or into parts of one."""
        runs, words = math.prod(node.kernel_size) // run, ceil_div(node.weight_shape[1] * run, how.dot.group)
        most = max(runs * words, UNROLL) + UNROLL if node.is_quantized else reduction
        together, part = balanced(runs, most // max(1, words)), balanced(words, most, UNROLL)
        size = how.dot.group * how.patch_dtype.itemsize
        passes = [
            (
                8 * first,
                min(together, runs - first),
                at * size,
                (first * words + at) * panels.row_bytes,
                min(part, words - at),
            )
            for first in range(0, runs, together)
            for at in range(0, max(1, words), part)
        ]
        return np.array([(*each, 0, 0, 0, 0) for each in passes], PASS)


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

    def _reads_in_place(self, node: ConvNode, how: Arithmetic) -> bool:
        return False

    def _merged_taps(self, node: ConvNode, how: Arithmetic) -> int:
        return math.prod(node.kernel_size) if node.groups == 1 else 1

    def _patch_bytes(self, node: ConvNode, how: Arithmetic, block: Extents) -> int:
        return math.prod((*block, *node.kernel_size, node.in_channels, how.patch_dtype.itemsize))

    def _patch(self, node: ConvNode, how: Arithmetic, views: Strides, block: Extents) -> InputPatch:
        axes, tap_bytes = axes_of(node, views), node.in_channels * how.patch_dtype.itemsize
        pieces = [(*place, tap * tap_bytes) for tap, place in enumerate(tap_places(axes))]
        layout = staging.interleaved(how.patch_dtype, block, staging.spread(len(pieces) * tap_bytes))
        return InputPatch(
            layout, [axis._replace(kernel=1) for axis in axes], pieces, [piece[3] for piece in pieces]
        )


def shared_fields(
    node: ConvNode, plan: DirectPlan, panels: Panels, passes: np.ndarray, pixels: int, scratch: Scratch
) -> dict[str, Any]:
    """The driver's fields that do not depend on the arithmetic."""
    return {
        "passes": passes,
        "pass_count": len(passes),
        "rows_offset": scratch.take(16 * pixels),
        "verdict_offset": scratch.take(16),
        "channels": node.in_channels,
        "outputs": panels.outputs,
        "width": panels.width,
        "per_group": panels.per_group,
        "panels": node.groups * panels.per_group,
        "chunk": plan.chunk,
    }


def _is_bound_by_stores(node: ConvNode, target: Target) -> bool:
    """With few weights and a large output, the next block's output is prefetched instead of weights."""
    itemsize = node.output_dtype.itemsize
    has_few_weights = math.prod(node.weight_shape) * itemsize <= target.l1_bytes // 2
    is_large = example(math.prod(node.output_shape)) * itemsize > target.l2_bytes
    return has_few_weights and is_large and staging.can_write_in_place(node)


def _row_sums(how: Arithmetic, panels: Panels, pixels: int, scratch: Scratch) -> dict[str, Any]:
    """The driver's fields for adding up each window, which the weights' zero points are multiplied by."""
    runs, group = panels.taps // panels.run, how.dot.group
    ones = np.zeros((runs, panels.words // runs * group, how.lanes), how.weight_dtype)
    ones[:, : panels.run * panels.inputs] = 1
    plain = Epilogue((), how.sum_dtype, how.sum_dtype)
    tile = Tile(6, 1, Tabled, how.dot, plain, how.patch_dtype, how.weight_dtype, how.lanes, is_small=True)
    return {
        "sum_kernel": by_rows(how.isa, how.sum_dtype, tile),
        "ones": ones.reshape(panels.words, group, how.lanes).swapaxes(1, 2).copy(),
        "sum_rows_offset": scratch.take(16 * pixels),
        "row_sums_offset": scratch.take(4 * pixels),
    }
