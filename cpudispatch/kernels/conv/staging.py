"""Laying out a block's patch and sums, and describing them to the helpers in `blocks`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ...base.dtypes import sum_dtype
from ...base.strides import dense_strides
from ...machine.isa import Isa
from ...problem import ConvNode
from ...problem.borders import CONSTANT, PADDING_MODES
from ..copying import moves
from ..operands import Operands, Strides, is_given
from ..tile.epilogue import finish
from ..tile.finishing import Centring, Finishing, Scratch
from . import blocks
from .geometry import Axis, Extents, axes_of, merges_pixels, pixel_stride

# No plan may want more scratch for a thread than this, beyond what the weights themselves take.
MAX_SCRATCH = 32 << 20

_ZERO = np.zeros(1, np.complex128)
Piece = tuple[int, ...]  # see `blocks.PIECE`


@dataclass(frozen=True)
class Layout:
    """Strides in bytes of (image, depth, height, width, channel), in scratch or in the caller's array."""

    dtype: np.dtype
    strides: Extents
    nbytes: int = 0  # of scratch
    is_in_place: bool = False
    is_planar: bool = False  # the width is dense, not the channels


def spread(pitch: int) -> int:
    """A pitch in bytes whose multiples do not all fall into the same few cache sets."""
    return pitch + 64 if pitch % 512 == 0 and pitch else pitch


def interleaved(dtype: np.dtype, extents: Extents, pitch: int, copies: int = 1) -> Layout:
    """Channels last in scratch, with `pitch` bytes for each pixel and room for `copies` of each channel."""
    # A kernel may read the rest of the last pixel's last word.
    return Layout(
        dtype, (*dense_strides(extents, pitch), copies * dtype.itemsize), math.prod(extents) * pitch + 8
    )


def _five_strides(
    node: ConvNode, views: Strides, view: Extents | None, extents: Extents, channels: int, size: int
) -> Extents:
    if view and merges_pixels(node, views):
        return 0, 0, 0, pixel_stride(node, view) or 0, size
    if view:
        return view[0], *[0] * (5 - len(view)), *view[1:]
    if node.channels_last:
        return (*dense_strides(extents, channels * size), size)
    image, channel, *spatial = dense_strides((extents[0], channels, *extents[1:]), size)
    return image, *spatial, channel


def input_strides(node: ConvNode, views: Strides) -> Extents:
    extents = tuple(axis.size for axis in axes_of(node, views))
    return _five_strides(node, views, views.x, extents, node.in_channels, node.dtype.itemsize)


def output_strides(node: ConvNode, views: Strides) -> Extents:
    extents = tuple(axis.out for axis in axes_of(node, views))
    return _five_strides(node, views, views.y, extents, node.out_channels, node.output_dtype.itemsize)


@lru_cache(maxsize=64)
def work_dtype(node: ConvNode) -> np.dtype:
    """Of the sums. With a scale they become float32, which lies alike."""
    return sum_dtype(node.dtype, node.weight_dtype)


def sums_dtype(node: ConvNode) -> np.dtype:
    """In which kernels store their results."""
    return node.output_dtype if node.is_requantized else work_dtype(node)


def can_read_in_place(node: ConvNode, patch_dtype: np.dtype) -> bool:
    """Whether the input, padding aside, is what a kernel that vectorises over channels reads."""
    return (node.channels_last or node.in_channels == 1) and node.dtype == patch_dtype


def can_write_in_place(node: ConvNode) -> bool:
    return (node.channels_last or node.out_channels == 1) and node.output_dtype == sums_dtype(node)


def input_in_place(node: ConvNode, views: Strides) -> Layout:
    *strides, _ = input_strides(node, views)
    stepped = [stride * axis.step for stride, axis in zip(strides, axes_of(node, views), strict=True)]
    return Layout(node.dtype, (*stepped, node.dtype.itemsize), is_in_place=True)


def interleaved_sums(node: ConvNode, views: Strides, block: Extents, channels: int) -> Layout:
    """Where a kernel that vectorises over channels puts `channels` of a block's outputs."""
    dtype = sums_dtype(node)
    if can_write_in_place(node):
        return Layout(dtype, (*output_strides(node, views)[:4], dtype.itemsize), is_in_place=True)
    return interleaved(dtype, block, spread(channels * dtype.itemsize))


def tap_offsets(axes: Sequence[Axis], strides: Extents) -> list[int]:
    """From a window's first element to each of its taps, in the weights' order."""
    offsets = [0]
    for axis, stride in zip(axes, strides, strict=False):
        gap = axis.dilation // axis.step * stride
        offsets = [offset + tap * gap for offset in offsets for tap in range(axis.kernel)]
    return offsets


def validate_scratch(node: ConvNode, size: int) -> str | None:
    limit = MAX_SCRATCH + 8 * math.prod(node.weight_shape)
    if size > limit:
        return f"needs {size >> 20} MB of scratch for each thread; the limit is {limit >> 20}"
    return None


def _order(node: ConvNode, is_planar: bool, channels: int, lanes: int) -> int:
    """How to walk a box between the caller's array and scratch: along what is dense in the former."""
    if not node.channels_last or channels == 1:
        return blocks.CHW if is_planar or channels == 1 else blocks.HCW
    return blocks.HCW if is_planar and channels < lanes else blocks.HWC


class Staging:
    """What a step has around its kernels: their `epilogue`, the `scratch`, and the blocks' record."""

    def __init__(
        self, node: ConvNode, isa: Isa, operands: Operands, centring: Centring | None = None
    ) -> None:
        self._node, self._isa, self._operands = node, isa, operands
        whole = Finishing.of(node.activation, operands, work_dtype(node), sums_dtype(node), centring)
        self._early, self._late = (whole, None) if node.is_requantized else whole.split(work_dtype(node))
        self.epilogue, self.scratch = self._early.epilogue, Scratch()

    def record(
        self,
        axes: Sequence[Axis],
        block: Extents,
        patch: Layout,
        sums: Layout,
        pieces: Sequence[Piece] = ((0, 0, 0, 0),),
        units: Extents = (1, 1, 1, 1),
    ) -> dict[str, Any]:
        """`blocks.BLOCKS`. `axes` are those of one piece. A block and its patch cover whole `units`."""
        node, operands, scratch = self._node, self._operands, self.scratch
        x, y = input_strides(node, operands.strides), output_strides(node, operands.strides)
        strides = zip(x, y, patch.strides, sums.strides, strict=True)
        record: dict[str, Any] = {
            name: dict(zip(("x", "y", "patch", "sums"), four, strict=True))
            for name, four in zip("ndhwc", strides, strict=True)
        }
        mode = PADDING_MODES[node.padding_mode] if node.has_borders else CONSTANT
        for name, axis, size, unit in zip("ndhw", axes, block, units, strict=True):
            record[name] |= {"size": axis.size, "out": axis.out, "stride": axis.stride, "before": axis.before}
            record[name] |= {"blocks": -(-axis.out // size), "unit": unit, "mode": mode}
            record[name] |= {"step": axis.step, "jump": axis.stride // axis.step, "span": axis.patch(1)}
        zero = operands.quantization.input_zero_point
        record |= {"x": operands.x, "y": operands.y, "zero": zero if is_given(zero) else _ZERO}
        record |= {"reads_in_place": patch.is_in_place, "writes_in_place": sums.is_in_place}
        record |= {"is_planar": sums.is_planar, "early": self._early.operands}
        if self._late:
            record["finish"] = finish(self._isa, self.epilogue.output_dtype, self._late.epilogue)
            record["late"] = self._late.operands

        load = self._move(node.dtype, patch.dtype, patch, node.in_channels)
        record["clear"] = load | {"order": blocks.CHW if patch.is_planar else blocks.HWC}
        if not patch.is_in_place:
            record |= {"load": load, "patch_offset": scratch.take(patch.nbytes)}
            record |= {"pieces": np.array(pieces, np.int64), "piece_count": len(pieces)}
            # In a narrow plane, the margins one by one cost more than all of it in whole vectors.
            record["clears_whole"] = patch.is_planar and block[3] < 64 and axes[3].is_padded
        if not sums.is_in_place:
            record["sums_offset"] = scratch.take(sums.nbytes)
            record["store"] = self._move(sums.dtype, node.output_dtype, sums, node.out_channels)
            if node.residual:
                record["addend_offset"] = scratch.take(sums.nbytes)
                record["load_residual"] = self._move(node.output_dtype, sums.dtype, sums, node.out_channels)
        return record

    def _move(self, source: np.dtype, target: np.dtype, layout: Layout, channels: int) -> dict[str, Any]:
        order = _order(self._node, layout.is_planar, channels, self._isa.lanes(layout.dtype))
        return {"kernel": moves.copier(self._isa, source, target), "order": order}
