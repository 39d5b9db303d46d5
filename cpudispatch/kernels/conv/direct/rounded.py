"""Direct and 1×1 convolution of float32 through int16, where the precision permits it.

`tile/rounding.py` has the arithmetic. Each pixel has its own scales, so no result depends on the blocks.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ....base.strides import dense_strides
from ....base.symbols import surely_equal
from ....compile.drivers import ceil_div
from ....impl_type import ImplDescType
from ....machine.isa import Isa
from ....problem import ConvNode, Node
from ....runtime.memory import odd_lines
from ....runtime.program import Step
from ...extents import table
from ...family import Target
from ...key import STAGED_FEATURES, Key
from ...operands import Operands, after
from ...tile import cost
from ...tile.addressing import Tabled
from ...tile.choice import Arithmetic, in_pairs, rounded_arithmetic, rounded_kernels, scaled
from ...tile.epilogue import Epilogue, finish
from ...tile.generator import Tile, by_rows
from ...tile.panels import Panels
from ...tile.rounded_panels import RoundedPanels, Slices
from ...tile.rounding import round_rows
from ...tile.walks import InputBlock, Skipping
from .. import staging
from ..geometry import Extents, axes_of, count_blocks, patch_pixels
from .driver import PASS, convolve
from .family import Direct, DirectPlan, shared_fields

MIN_INPUTS = 16  # with fewer, a pass is all epilogue
MAX_TAPS = 1024

_ONE_TAP = np.zeros(1, np.int64)


def cannot_round(node: Node, inputs: int) -> str | None:
    if not node.may_round:
        return "needs float32 operands, and precision 'high' or 'medium'"
    return f"needs at least {MIN_INPUTS} inputs, got {inputs}" if inputs < MIN_INPUTS else None


class RoundedDirect(Direct):
    name = "rounded direct"
    key = Key(
        frozenset({"ConvNode"}), frozenset({"float32"}), features=STAGED_FEATURES - {"strict", "groups"}
    )
    _least_pixels = 192  # twice as quick a tile needs twice as many to hide the weights' way from memory

    def impl_type(self, node: ConvNode, isa: Isa) -> ImplDescType:
        return super().impl_type(node, isa) | (ImplDescType._1x1 if max(node.kernel_size) == 1 else 0)

    def arithmetic(self, node: ConvNode, plan: DirectPlan, target: Target) -> str:
        return "int16"

    def repeats_another(self, node: ConvNode) -> bool:
        return False

    def decline(self, node: ConvNode, target: Target) -> str | None:
        if math.prod(node.kernel_size) > MAX_TAPS:
            return f"needs at most {MAX_TAPS} taps, got {node.kernel_size}"
        return cannot_round(node, node.in_channels) or super().decline(node, target)

    def plans(self, node: ConvNode, target: Target) -> list[DirectPlan]:
        """A few pixels share nothing between panels, so an item's are read from end to end."""
        plans, pixels = super().plans(node, target), math.prod(node.output_shape) // max(1, node.out_channels)
        if pixels > 2:
            return plans
        return [replace(plan, chunk=_side_by_side(plan, target) if pixels == 1 else 1) for plan in plans]

    def variants(self, node: ConvNode, target: Target) -> list[DirectPlan]:
        return list(dict.fromkeys(self._plans(node, target, [0.1, 0.2, 0.4, 0.8], [1], is_thorough=True)))

    def work(self, node: ConvNode, plan: DirectPlan, target: Target) -> tuple[float, int]:
        axes, how, costs, slices = (
            axes_of(node),
            self._how(node, target.isa),
            target.costs,
            Slices.of(node.in_channels),
        )
        block, vectors = plan.block(axes), ceil_div(node.out_channels, how.lanes)
        blocks, passes = count_blocks(axes, block), math.prod(node.kernel_size) * slices.count
        items = max(1, blocks * ceil_div(vectors, plan.vectors * plan.chunk))
        pixels, depth = (
            ceil_div(math.prod(axis.out for axis in axes), blocks),
            ceil_div(node.in_channels, slices.count),
        )
        one_pass = cost.product(costs, how.dot, (plan.rows, plan.vectors), pixels, vectors, depth, 1)
        if node.zeros and (skipping := self._skipping(node, plan, target, 1)):
            one_pass *= skipping.cost(node.zeros**2)
        one_pass += costs.scaling * pixels * vectors
        cycles = cost.overlapped(passes * one_pass, cost.stream(2 * math.prod(node.weight_shape), target))
        inputs = cost.rounding(costs, slices.count, ceil_div(node.in_channels, how.lanes))
        if not self._reads_in_place(node, how):
            inputs += cost.move(
                costs, node.in_channels, node.in_channels, how.lanes, transposes=not node.channels_last
            )
        cycles += inputs * patch_pixels(axes, block) * max(1, min(target.threads, items) / blocks)
        cycles += self.storing(node, pixels, how.lanes, target)
        return cycles * blocks + costs.item * items, items

    def weight_format(self, node: ConvNode, plan: DirectPlan, target: Target) -> RoundedPanels:  # type: ignore[override]
        how = self._how(node, target.isa)
        return RoundedPanels(
            Panels.of(node, how.isa, how.float_dot, plan.vectors * how.lanes, how.weight_dtype)
        )

    def steps(self, node: ConvNode, plan: DirectPlan, target: Target, operands: Operands) -> list[Step]:
        how, weights, views = (
            self._how(node, target.isa),
            self.weight_format(node, plan, target),
            operands.strides,
        )
        axes, plain, slices = axes_of(node, views), weights.plain, Slices.of(node.in_channels)
        block, around = plan.block(axes), staging.Staging(node, how.isa, operands)
        patch, pixels, scratch = self._patch(node, how, views, block), math.prod(block), around.scratch
        sums = staging.interleaved_sums(node, views, block, min(node.out_channels, plan.chunk * plain.width))
        scales_offset = 2 * ceil_div(node.in_channels, how.lanes) * how.lanes
        extents = [axis.patch(size) for axis, size in zip(axes, block, strict=True)]
        strides = dense_strides(extents, odd_lines(scales_offset + 4 * slices.count))
        passes = np.array(list(_passes(plain, staging.tap_offsets(axes, strides), scales_offset)), PASS)
        args = rounded_kernels(plain, how, plan.rows, pixels, around.epilogue)
        rounding = {name: args.pop(name) for name in ("redo_kernel", "last_redo_kernel")} | {
            "kernel": round_rows(how.isa, how.sum_dtype),
            **dict(zip("ndhw", strides, strict=True)),
            "offset": scratch.take(extents[0] * strides[0]),
            "slice": slices.size,
            "scales_offset": scales_offset,
            "row_scales_offset": scratch.take(4 * pixels),
            "plain_weights": operands.weights,
            "plain_bytes": plain.panel_bytes,
            "redo_offset": scratch.take(16 * pixels),
            "taps": table(patch.taps),
            "tap_count": len(patch.taps),
        }
        if surely_equal(pixels, 1) and plan.chunk == _side_by_side(plan, target) > 1:
            rounding |= _all_at_once(plain, how, plan.chunk, around)
        if skipping := self._skipping(node, plan, target, 1):
            pairs, epilogue = in_pairs(plain, how), scaled(around.epilogue)
            types = (pairs.stored_dtype, pairs.stored_dtype)
            tile = Tile(plan.rows, plain.width, Tabled, how.dot, epilogue, *types, plain.width)
            args["walk"] = skipping.record(pairs, tile, pixels, operands)
            args["spare_offset"] = scratch.take(skipping.spare_bytes(pairs, pixels))
            rounding["joined_scales_offset"] = scratch.take(skipping.panels * pairs.row_bytes)
        args |= shared_fields(node, plan, plain, passes, pixels, scratch) | {
            "blocks": around.record(axes, block, patch.layout, sums),
            "weights": after(operands.weights, weights.offset),
            "taps": _ONE_TAP,
            "panel_bytes": weights.panel_bytes,
            "rounding": rounding,
        }
        items = count_blocks(axes, block) * ceil_div(plain.per_group, plan.chunk)
        return [Step(convolve, args, items, self.seconds(node, plan, target), scratch.size)]

    def _how(self, node: ConvNode, isa: Isa) -> Arithmetic:
        return rounded_arithmetic(isa)

    def _skipping(self, node: ConvNode, plan: DirectPlan, target: Target, run: int) -> Skipping | None:
        how, pixels = self._how(node, target.isa), math.prod(plan.block(axes_of(node)))
        # SSE's sums would spill, and Arm would sort the weights' pairs anew for each product.
        if node.zeros == 0 or how.isa.vector_bytes == 16 or pixels == 1:  # which has a kernel of its own
            return None
        pairs = in_pairs(self.weight_format(node, plan, target).plain, how)
        whole, words = min(plan.chunk, pairs.outputs // pairs.width), Slices.of(node.in_channels).size // 2
        return Skipping.best(pairs, InputBlock(pixels, whole, words, (plan.rows, plan.vectors)), target)

    def _patch_bytes(self, node: ConvNode, how: Arithmetic, block: Extents) -> int:
        size = 2 if self._reads_in_place(node, how) else 6
        return patch_pixels(axes_of(node), block) * (node.in_channels * size + 64)


def _side_by_side(plan: DirectPlan, target: Target) -> int:
    """How many panels one pixel reads at once. Parts of one panel would be too short as streams."""
    return min(target.costs.streams, target.isa.registers // 2 // plan.vectors)


def _all_at_once(plain: Panels, how: Arithmetic, panels: int, around: staging.Staging) -> dict[str, Any]:
    """The driver's fields for one pixel times a whole chunk of panels."""
    int16, int32, width = np.dtype(np.int16), np.dtype(np.int32), plain.width
    tile = Tile(1, panels * width, Tabled, how.dot, Epilogue((), int32, int32), int16, int16, width)
    return {
        "chunk_kernel": by_rows(how.isa, int32, tile),
        "finish": finish(how.isa, int32, scaled(around.epilogue)),
        "integers_offset": around.scratch.take(4 * tile.columns),
    }


def _passes(plain: Panels, taps: list[int], scales_offset: int) -> Iterator[tuple[int, ...]]:
    size, offset = Slices.of(plain.inputs).size, 0
    for tap in taps:
        for index, first in enumerate(range(0, plain.inputs, size)):
            words = ceil_div(min(size, plain.inputs - first), 2)
            yield 0, 1, tap + 2 * first, offset, words, 0, 0, 0, tap + scales_offset + 4 * index
            offset += (words + 1) * plain.row_bytes
