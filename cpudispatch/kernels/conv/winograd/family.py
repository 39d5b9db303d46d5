"""Winograd convolution: fewer multiplications for stride 1, for larger weights and more rounding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ....compile.drivers import ceil_div
from ....impl_type import ImplDescType
from ....machine.isa import Isa
from ....problem import ConvNode
from ....runtime.memory import odd_lines
from ....runtime.program import Step
from ...extents import balanced
from ...family import Target
from ...key import STAGED_FEATURES, Key
from ...operands import Operands
from ...tile import cost
from ...tile.choice import TILE_BOUNDS, Arithmetic, best_tile, panel_kernels, register_tiles, validate_tile
from ...tile.finishing import EPILOGUE, Centring
from ...tile.panels import Panels
from ...tile.rounded_panels import Slices
from .. import staging
from ..family import BlockFamily
from ..geometry import BlockPlan, Extents, axes_of, count_blocks, fit_block
from .driver import MASKS, WORK, convolve
from .outliers import screen_tile
from .toom_cook import PAIRS
from .transforms import Filter, from_planes, to_planes
from .weights import TransformedPanels

_MARGIN = 1.1  # in a near tie, the more accurate direct convolution wins
_NO_OPERANDS = np.zeros(1, EPILOGUE)


@dataclass(frozen=True)
class WinogradPlan(BlockPlan):
    points: int  # along each transformed axis: 4 is F(2, 3), 6 is F(4, 3) or F(2, 5)
    rows: int  # tiles in a register tile
    vectors: int  # of output channels in a register tile, and so in a panel
    chunk: int  # panels in an item

    ALLOWED: ClassVar = BlockPlan.ALLOWED | TILE_BOUNDS | {"points": tuple(PAIRS), "chunk": range(1, 1 << 16)}


class _Tiling(NamedTuple):
    filter: Filter
    outputs: tuple[int, ...]  # of one tile, along height and width
    units: Extents  # the outputs that a set of interleaved tiles covers

    def round_up(self, block: Extents) -> Extents:
        return tuple(-(-size // unit) * unit for size, unit in zip(block, self.units, strict=True))

    def count(self, block: Extents) -> int:
        return math.prod(self.round_up(block)) // math.prod(self.outputs)


@lru_cache(maxsize=64)
def _tiling(node: ConvNode, points: int) -> _Tiling:
    _, _, h, w = axes_of(node)
    shape = Filter(
        (points if h.kernel > 1 else 1, points if w.kernel > 1 else 1),
        (h.kernel, w.kernel),
        node.is_quantized,
    )
    outputs = tuple(size - taps + 1 for size, taps in zip(shape.points, shape.taps, strict=True))
    units = [count * axis.dilation if count > 1 else 1 for count, axis in zip(outputs, (h, w), strict=True)]
    return _Tiling(shape, outputs, (1, 1, *units))


@lru_cache(maxsize=64)
def _float_sizes(node: ConvNode) -> list[int]:
    _, d, h, w = axes_of(node)
    sizes = [points for points in PAIRS if points > max(h.kernel, w.kernel)]
    if staging.work_dtype(node).itemsize == 8:
        return sizes
    # The error grows with the root of a plane's reduction. These lengths keep it near half the bound.
    longest = {4: math.inf, 6: 4096, 8: {1: 4096, 2: 16, 3: 32, 4: 32}.get(min(h.kernel, w.kernel), 128)}
    return [points for points in sizes if node.weight_shape[1] * d.kernel <= longest[points]]


class Memory(NamedTuple):
    """One block's arrays in scratch, in bytes."""

    patch: staging.Layout
    data_bytes: int  # of one tile in one plane
    data_pitch: int
    data_plane: int
    products_pitch: int
    products_plane: int
    product_sets: int  # of planes

    @staticmethod
    @lru_cache(maxsize=64)
    def of(node: ConvNode, plan: WinogradPlan, how: Arithmetic, product_sets: int) -> "Memory":
        axes, tiling, panel_bytes = (
            axes_of(node),
            _tiling(node, plan.points),
            plan.vectors * how.isa.vector_bytes,
        )
        block, size = tiling.round_up(plan.block(axes)), how.sum_dtype.itemsize // how.dot.group
        lanes = how.isa.vector_bytes // size if node.is_quantized else how.lanes  # of the input's transform
        channels = ceil_div(node.in_channels, lanes) * lanes
        extents = tuple(axis.patch(size) for axis, size in zip(axes, block, strict=True))
        patch = staging.interleaved(
            how.patch_dtype, extents, staging.spread(channels * how.patch_dtype.itemsize)
        )
        tiles, data_pitch = tiling.count(block), staging.spread(channels * size)
        per_group = ceil_div(node.out_channels // node.groups, plan.vectors * how.lanes)
        products_pitch = staging.spread(min(plan.chunk, per_group) * panel_bytes)
        data_plane, products_plane = (
            odd_lines(tiles // block[1] * extents[1] * data_pitch),
            odd_lines(tiles * products_pitch),
        )
        return Memory(
            patch, channels * size, data_pitch, data_plane, products_pitch, products_plane, product_sets
        )


class Winograd(BlockFamily):
    name = "winograd"
    flags = ImplDescType.jit | ImplDescType.winograd
    key = Key(frozenset({"ConvNode"}), features=STAGED_FEATURES - {"strict", "stride"})
    plan_type = WinogradPlan

    def decline(self, node: ConvNode, target: Target) -> str | None:
        if not 2 <= max(node.kernel_size[-2:]) < max(PAIRS):
            return f"needs a kernel of 2 to {max(PAIRS) - 1} taps along its last axes, got {node.kernel_size}"
        if not self._sizes(node):
            return f"would round too much with {node.weight_shape[1]} inputs and a {node.kernel_size} kernel"
        if node.groups > 1 and node.weight_shape[1] == 1:
            return "needs more than one input channel in each group"
        # Only dilation makes the smallest block large.
        return self.validate_plan(node, self._smallest(node), target) if max(node.dilation) > 1 else None

    def _smallest(self, node: ConvNode) -> WinogradPlan:
        points = self._sizes(node)[0]
        return WinogradPlan.of(
            tuple(min(unit, 1 << 19) for unit in _tiling(node, points).units), points, 4, 1, 1
        )

    def plans(self, node: ConvNode, target: Target) -> list[WinogradPlan]:
        return self._fitting(node, target, self._plans(node, target, (16, 32, 64), (64,), is_thorough=False))

    def variants(self, node: ConvNode, target: Target) -> list[WinogradPlan]:
        plans = self._plans(
            node, target, (6, 12, 18, 24, 32, 48, 64, 100), (32, 64, 128, 256), is_thorough=True
        )
        return self._fitting(node, target, plans)

    def _fitting(self, node: ConvNode, target: Target, plans: Iterator[WinogradPlan]) -> list[WinogradPlan]:
        fitting = [plan for plan in dict.fromkeys(plans) if self.validate_plan(node, plan, target) is None]
        return fitting or [self._smallest(node)]

    def _plans(
        self,
        node: ConvNode,
        target: Target,
        tile_counts: tuple[int, ...],
        chunk_channels: tuple[int, ...],
        *,
        is_thorough: bool,
    ) -> Iterator[WinogradPlan]:
        axes, how = axes_of(node), self._how(node, target.isa)
        isa, dot, lanes = how.isa, how.dot, how.lanes
        needed = ceil_div(node.out_channels // node.groups, lanes)
        for points in self._sizes(node):
            tiling = _tiling(node, points)
            # Fewer points win only where the weights are the cost, and there a block should be large.
            for most in (
                tile_counts if is_thorough or points >= min(6, self._sizes(node)[-1]) else tile_counts[-1:]
            ):
                block = fit_block(axes, most * math.prod(tiling.outputs), tiling.units)
                count = tiling.count(block)
                best = best_tile(isa, target.costs, dot, count, needed)
                for rows, vectors in register_tiles(isa, dot, count)[1:] if is_thorough else [best]:
                    panels = ceil_div(needed, vectors)
                    for channels in chunk_channels:
                        yield WinogradPlan.of(
                            block, points, rows, vectors, balanced(panels, channels // (vectors * lanes))
                        )

    def validate_plan(self, node: ConvNode, plan: WinogradPlan, target: Target) -> str | None:
        if plan.points not in self._sizes(node):
            return f"{plan.points} points do not suit a kernel of {node.kernel_size}"
        memory, planes = self._memory(node, plan, target), math.prod(_tiling(node, plan.points).filter.points)
        size = memory.patch.nbytes + planes * (
            memory.data_plane + (2 + memory.product_sets) * memory.products_plane
        )
        return validate_tile(target.isa, plan.rows, plan.vectors) or staging.validate_scratch(node, size)

    def estimate(self, node: ConvNode, plan: WinogradPlan, target: Target) -> float:
        return _MARGIN * super().estimate(node, plan, target)

    def work(self, node: ConvNode, plan: WinogradPlan, target: Target) -> tuple[float, int]:
        axes, tiling, memory = axes_of(node), _tiling(node, plan.points), self._memory(node, plan, target)
        weights, costs, how = (
            self.weight_format(node, plan, target),
            target.costs,
            self._how(node, target.isa),
        )
        block, planes, plain = tiling.round_up(plan.block(axes)), weights.planes, weights.plain
        blocks, chunks = count_blocks(axes, block), node.groups * ceil_div(plain.per_group, plan.chunk)
        tiles = ceil_div(tiling.count(tuple(axis.out for axis in axes)), blocks)
        share, slices = tiles / tiling.count(block), self._slices(node, tiling.filter).count

        vectors, depth = ceil_div(plain.outputs, how.lanes), ceil_div(node.weight_shape[1], slices)
        product = cost.product(
            costs, how.dot, (plan.rows, plan.vectors), tiles, vectors, depth, axes[1].kernel
        )
        product += costs.scaling * tiles * vectors * weights.is_rounded
        cycles = cost.overlapped(
            node.groups * planes * slices * product, cost.stream(weights.planes_bytes, target)
        )
        data = planes * memory.data_plane * share
        products = planes * memory.products_plane * share * memory.product_sets
        per_vector = costs.transform * (1 if target.isa.has_fma else 1.5) / how.isa.vector_bytes
        patch = memory.patch.nbytes * share / how.patch_dtype.itemsize
        inputs = data * per_vector + cost.move(
            costs, patch, node.in_channels, how.lanes, transposes=not node.channels_last
        )
        if weights.is_rounded:
            inputs += data * per_vector + planes * tiles * cost.rounding(
                costs, slices, ceil_div(node.in_channels, how.lanes)
            )
        cycles += inputs * max(1, min(target.threads, blocks * chunks) / blocks)
        cycles += chunks * (products * per_vector + tiles * 2 * costs.call + costs.item)
        # What L2 cannot hold is written to L3 and read back.
        spilt = max(0.0, 1 - 0.7 * target.l2_bytes / (data + products))
        # What the threads' share of L3 cannot hold either goes all the way to memory.
        held = (data + products + memory.patch.nbytes) * min(target.threads, blocks * chunks)
        spilt *= 1 + 10 * max(0.0, 1 - target.l3_bytes / 6 / max(1, held))
        cycles += spilt * costs.spill * (data * (1 + chunks / node.groups / 2) + products * chunks)
        cycles += self.storing(node, math.prod(block) * share, how.lanes, target)
        return cycles * blocks, max(1, blocks * chunks)

    def weight_format(self, node: ConvNode, plan: WinogradPlan, target: Target) -> TransformedPanels:
        how = self._how(node, target.isa)
        dot = how.float_dot if self._rounds else how.dot
        plain = Panels.of(node, how.isa, dot, plan.vectors * how.lanes, how.weight_dtype)
        return TransformedPanels(plain, _tiling(node, plan.points).filter, self._rounds)

    def steps(self, node: ConvNode, plan: WinogradPlan, target: Target, operands: Operands) -> list[Step]:
        axes, tiling, memory = axes_of(node), _tiling(node, plan.points), self._memory(node, plan, target)
        how, weights = self._how(node, target.isa), self.weight_format(node, plan, target)
        block, plain, shape = tiling.round_up(plan.block(axes)), weights.plain, tiling.filter
        around = staging.Staging(node, how.isa, operands, self._centring(node, plain, operands))
        tiles, scratch, slices = tiling.count(block), around.scratch, self._slices(node, shape)
        sums = staging.interleaved_sums(
            node, operands.strides, block, min(plain.outputs, plan.chunk * plain.width)
        )
        direct_taps = np.array(staging.tap_offsets(axes, memory.patch.strides), np.int64)
        data_dtype, products = (
            np.int16 if shape.is_whole else how.sum_dtype,
            weights.planes * memory.products_plane,
        )
        tail = plain.outputs % how.lanes or how.lanes
        args = self._kernels(weights, how, plan.rows, tiles, around) | {
            "blocks": around.record(axes, block, memory.patch, sums, units=tiling.units),
            "h": {"outputs": tiling.outputs[0], "dilation": tiling.units[2] // tiling.outputs[0]},
            "w": {"outputs": tiling.outputs[1], "dilation": tiling.units[3] // tiling.outputs[1]},
            "weights": operands.weights,
            "to_planes": to_planes(how.isa, data_dtype, shape, "data", how.patch_dtype),
            "from_planes": from_planes(
                how.isa, how.sum_dtype, shape, around.epilogue, how.lanes, self._rounds
            ),
            "from_planes_tail": from_planes(
                how.isa, how.sum_dtype, shape, around.epilogue, tail, self._rounds
            ),
            "rows": np.outer(np.arange(tiles, dtype=np.int64), [memory.data_pitch, memory.products_pitch]),
            "no_operands": _NO_OPERANDS,
            "record_offset": scratch.take(EPILOGUE.itemsize),
            "direct_taps": direct_taps,
            "direct_tap_count": len(direct_taps),
            "direct_panel_bytes": plain.panel_bytes,
            "planes": weights.planes,
            "planes_offset": weights.planes_offset,
            "panel_bytes": weights.panel_bytes,
            "row_bytes": weights.row_bytes,
            "groups": node.groups,
            "inputs": node.weight_shape[1],
            "words": ceil_div(node.weight_shape[1], how.dot.group),
            "slices": slices.count,
            "slice_words": slices.size // how.dot.group,
            "slice_bytes": (slices.size // how.dot.group + self._rounds) * weights.row_bytes,
            "outputs": plain.outputs,
            "width": plain.width,
            "lanes": how.lanes,
            "per_group": plain.per_group,
            "chunk": plan.chunk,
            "itemsize": how.sum_dtype.itemsize,
            "depth_taps": axes[1].kernel,
            "depth_dilation": axes[1].dilation,
            "taps_offset": scratch.take(8 * axes[1].kernel),
            "redo_offset": scratch.take(16 * math.prod(tiling.outputs)),
            "work_offset": scratch.take(WORK.itemsize),
            "data_offset": scratch.take(weights.planes * memory.data_plane),
            "data_bytes": memory.data_bytes,
            "data_pitch": memory.data_pitch,
            "data_plane": memory.data_plane,
            "products_offset": scratch.take(memory.product_sets * products),
            "products_pitch": memory.products_pitch,
            "products_plane": memory.products_plane,
            "products_slice": products if memory.product_sets > 1 else 0,
        }
        if not shape.is_whole:
            input_tiles = tiles // block[1] * axes[1].patch(block[1])
            args |= {
                "screen": screen_tile(how.isa, how.sum_dtype, shape, self._rounds),
                "squares_offset": scratch.take(
                    node.in_channels * how.sum_dtype.itemsize + how.isa.vector_bytes
                ),
                "masks_offset": scratch.take(MASKS.itemsize * node.groups * input_tiles),
                "gains_offset": weights.gains_offset,
                "gains_bytes": weights.gains_bytes,
                "uneven_offset": weights.uneven_offset,
            }
        items = count_blocks(axes, block) * node.groups * ceil_div(plain.per_group, plan.chunk)
        return [Step(convolve, args, items, self.seconds(node, plan, target), scratch.size)]

    def _memory(self, node: ConvNode, plan: WinogradPlan, target: Target) -> Memory:
        sets = self._slices(node, _tiling(node, plan.points).filter).count if node.is_quantized else 1
        return Memory.of(node, plan, self._how(node, target.isa), sets)

    # The arithmetic. `winograd_integer` overrides these.

    _rounds = False

    def _how(self, node: ConvNode, isa: Isa) -> Arithmetic:
        return Arithmetic.of(isa, staging.work_dtype(node), staging.work_dtype(node))

    def _sizes(self, node: ConvNode) -> list[int]:
        """The numbers of points that give at least two outputs, and keep the error within its bound."""
        return _float_sizes(node)

    def _slices(self, node: ConvNode, shape: Filter) -> Slices:
        return Slices(node.weight_shape[1], 1)

    def _centring(self, node: ConvNode, plain: Panels, operands: Operands) -> Centring | None:
        return None

    def _kernels(
        self, weights: TransformedPanels, how: Arithmetic, rows: int, tiles: int, around: staging.Staging
    ) -> dict[str, Any]:
        """The driver's fields for the products of planes, and for redoing a tile."""
        kernels = panel_kernels(weights.plain, rows, tiles, around.epilogue, how.sum_dtype, how.sum_dtype)
        return kernels | {"redo_kernel": kernels["kernel"], "last_redo_kernel": kernels["last_kernel"]}
