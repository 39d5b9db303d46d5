"""A kernel for one padded image with channels last, as a family for every convolution."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base.symbols import example, surely_equal, upper
from ...compile.drivers import Record, address_of, fields, helper, pointer, record_at, task
from ...compile.numba_code import reraise
from ...problem import ConvNode
from ...runtime.program import Step, is_new, resolve
from ..conv import staging
from ..conv.blocks import BLOCKS, close_output, locate, open_output, patch_address, stage
from ..conv.geometry import Axis, Extents, axes_of, count_blocks, dense_strides
from ..extents import table
from ..family import Target
from ..operands import Operands, Strides
from .calling import CALL, PADDING, call_record, run_kernel
from .family import PlainFamily, work_dtype
from .weights import PARTS, KernelWeights, columns_of

_BLOCKS_WORDS = BLOCKS.itemsize // 8


@helper
def _reach(axis: Record, start: int, count: int, clips: int) -> tuple[int, int]:
    """The padding that the kernel must imagine in front of its `x`, and the extent of that."""
    if not clips:
        return 0, (count - 1) * axis.jump + axis.span
    origin = start * axis.stride - axis.before
    first = min(max(origin, 0), axis.size)
    return first - origin, axis.size - first


@helper
def _tightened(args: Record, x: tuple[int, int, int], scratch: int) -> Record:
    """A copy of the blocks' record that stages a dense patch of exactly these extents."""
    source, target = pointer(address_of(args, "blocks"), np.int64), pointer(scratch + args.tight, np.int64)
    for word in range(_BLOCKS_WORDS):
        target[word] = source[word]
    g = record_at(scratch + args.tight, BLOCKS)
    g.d.unit, g.h.unit, g.w.unit = 1, 1, 1
    g.h.patch = x[2] * g.w.patch
    g.d.patch = x[1] * g.h.patch
    return g


@task(fields("weights groups channels pitch clips tight", blocks=BLOCKS, call=CALL, parts=PARTS))
def _convolve(args: Record, frame: int, item: int, scratch: int) -> None:
    """One block of pixels times one chunk of a group's outputs."""
    g, parts = args.blocks, args.parts
    patch, chunk = divmod(item, parts.chunks)
    block, group = divmod(patch, args.groups)
    start, count = locate(g, block)
    d, h = _reach(g.d, start[1], count[1], args.clips), _reach(g.h, start[2], count[2], args.clips)
    across, padding = _reach(g.w, start[3], count[3], args.clips), scratch + args.call.shapes_offset + PADDING
    if is_new(scratch, 0, patch) and not g.reads_in_place:
        tight = _tightened(args, (d[1], h[1], across[1]), scratch)
        stage(tight, frame, start, count, group * args.channels, args.channels, scratch)
    before = pointer(padding, np.int64)
    before[0], before[1], before[2] = d[0], h[0], across[0]
    inside = patch_address(g, frame, start, scratch) + d[0] * g.d.x + h[0] * g.h.x + across[0] * g.w.x
    x = inside, (d[1], h[1], across[1]), args.channels
    w = resolve(frame, args.weights) + (group * parts.chunks + chunk) * parts.part_bytes, chunk
    first, columns = group * parts.outputs + chunk * parts.columns, columns_of(parts, chunk)
    epilogue = open_output(g, frame, start, count, first, columns, scratch)
    run_kernel(args, frame, x, w, ((count[1], count[2], count[3]), args.pitch), epilogue, scratch)
    close_output(g, frame, start, count, first, columns, epilogue.target)


class PlainConvolution(PlainFamily):
    nodes = frozenset({"ConvNode"})

    def _groups(self, node: ConvNode) -> int:
        """That the kernel is called for one by one."""
        return node.groups if self.definition.each_group else 1

    def _rank(self, node: ConvNode) -> int:
        return self.definition.rank or node.rank

    def sizes(self, node: ConvNode) -> tuple[int, int, int]:
        (images, *axes), groups = axes_of(node), self._groups(node)
        return images.out * groups, math.prod(axis.out for axis in axes), node.out_channels // groups

    def row_elements(self, node: ConvNode) -> int:
        return (
            node.in_channels
            // self._groups(node)
            * math.prod(axis.stride // axis.step for axis in axes_of(node))
        )

    def depth(self, node: ConvNode) -> tuple[int, ...]:
        return *[1] * (self._rank(node) - node.rank), *node.kernel_size, node.weight_shape[1]

    def takes(self, node: ConvNode, strides: Strides) -> bool:
        return True

    def decline(self, node: ConvNode, target: Target) -> str | None:
        return super().decline(node, target) or self._too_large(node, 1)

    def validate_plan(self, node: ConvNode, plan: Any, target: Target) -> str | None:
        return super().validate_plan(node, plan, target) or self._too_large(node, plan.block)

    def _plan(self, node: ConvNode, constants: dict[str, int], target: Target, scale: float) -> Any:
        plan = super()._plan(node, constants, target, scale)
        while plan.block > 1 and self._too_large(node, plan.block):
            plan = self.plan_type(plan.block // 2, plan.columns, **constants)
        return plan

    def _too_large(self, node: ConvNode, pixels: int) -> str | None:
        axes = axes_of(node)
        block, _ = self._block(axes, pixels)
        patch = math.prod(upper(axis.patch(size)) for axis, size in zip(axes, block, strict=True))
        elements = patch * node.in_channels + 3 * math.prod(map(upper, block)) * node.out_channels
        return staging.validate_scratch(node, elements * work_dtype(node).itemsize // self._groups(node))

    def _block(self, axes: Sequence[Axis], pixels: int) -> tuple[Extents, Extents]:
        """A block of one image and its units. Only its slowest axis is cut, so it is dense where `y` is."""
        block, units, unit = [1, 1, 1, 1], [1, 1, 1, 1], self.definition.unit
        for i in (3, 2, 1):
            extent = example(axes[i].out)
            # Lines that share inputs stay whole for as long as a few of them would do.
            keeps_lines = i > 1 and axes[i - 1].kernel > 1 and example(axes[i - 1].out) > 1
            if pixels < extent and not (keeps_lines and 8 * pixels >= extent):
                block[i], units[i] = -(-pixels // unit) * unit, unit
                break
            block[i], pixels = axes[i].out, -(-pixels // extent)
        return tuple(block), tuple(units)

    def weight_format(self, node: ConvNode, plan: Any, target: Target) -> KernelWeights:
        size, groups, taps = node.weight_dtype.itemsize, self._groups(node), math.prod(node.kernel_size)
        outputs, filter_bytes = node.out_channels // groups, node.depth * size
        strides = size, taps * size, filter_bytes, outputs * filter_bytes
        return self.weights(node, plan, target, groups, outputs, strides, taps)

    def steps(self, node: ConvNode, plan: Any, target: Target, operands: Operands) -> list[Step]:
        views, dtype, groups = operands.strides, work_dtype(node), self._groups(node)
        axes, weights = axes_of(node, views), self.weight_format(node, plan, target)
        (block, units), channels = self._block(axes, plan.block), node.in_channels // groups
        extents = tuple(axis.patch(size) for axis, size in zip(axes, block, strict=True))

        patch = staging.interleaved(dtype, extents, channels * dtype.itemsize)
        clips = False
        if groups == 1 and staging.can_read_in_place(node, dtype):
            given, sizes = staging.input_in_place(node, views), (1, *(axis.size for axis in axes[1:]))
            # A kernel that takes `padding` gets the rest of the image, so only its slowest axis is cut.
            is_whole = all(
                upper(math.prod(sizes[:i])) == 1 or surely_equal(block[i], axes[i].out) for i in (2, 3)
            )
            clips = "padding" in self.definition.parameters and is_whole and max(a.step for a in axes) == 1
            clips = clips and not node.has_borders  # it would imagine zeros
            clips = clips and _lie_alike(sizes, given.strides, dense_strides(sizes, patch.strides[3]))
            is_plain = not any(a.is_padded for a in axes) and _lie_alike(
                extents, given.strides, patch.strides
            )
            patch = given if clips or is_plain else patch
        sums = staging.interleaved(dtype, block, weights.columns * dtype.itemsize)
        if staging.can_write_in_place(node):
            given = staging.interleaved_sums(node, views, block, weights.columns)
            sums = given if _lie_alike(block, given.strides, dense_strides(block, given.strides[3])) else sums

        around, rank = staging.Staging(node, target.isa, operands), self._rank(node)
        largest = tuple(map(upper, block))
        x = *map(upper, extents[-rank:]), channels
        shapes = x, (*largest[-rank:], weights.columns)
        args = {
            "weights": operands.weights,
            "groups": groups,
            "channels": channels,
            "clips": clips,
            "tight": around.scratch.take(BLOCKS.itemsize),
            "pitch": sums.strides[3],
            "blocks": around.record(axes, largest, patch, sums, units=units),
            "parts": weights.record(packs=False),
            # A patch holds only the inputs that are read, so its stride may be less than the node's.
            "call": call_record(
                self, node, plan, target.isa, shapes, weights, around.epilogue, around.scratch
            )
            | {"stride": table([axis.stride // axis.step for axis in axes[-rank:]]), "groups": node.groups}
            | {"dilation": table([max(1, axis.dilation // axis.step) for axis in axes[-rank:]])},
        }
        items = count_blocks(axes, largest) * groups * weights.chunks
        return [
            Step(
                _convolve, args, items, self.seconds(node, plan, target), around.scratch.size, raises=reraise
            )
        ]


def _lie_alike(extents: Extents, first: Extents, second: Extents) -> bool:
    return all(upper(n) == 1 or surely_equal(a, b) for n, a, b in zip(extents, first, second, strict=False))
