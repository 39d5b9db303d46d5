"""Laying out a block's patch and sums, and describing them to the helpers in `blocks`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ...base.dtypes import sum_dtype
from ...codegen import moves
from ...machine.isa import Isa
from ...problem import ConvNode
from ...problem.activation import activation_parts
from ...runtime.memory import aligned
from ..family import Operands, Strides
from . import blocks
from .geometry import Axis, Extents, axes_of, dense_strides, merges_pixels

# No plan may want more scratch for a thread than this, beyond what the weights themselves take.
MAX_SCRATCH = 32 << 20

_ZERO = np.zeros(1, np.float64)


class Scratch:
    """Hands out the parts of a thread's scratch memory."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        """The offset of `size` bytes, aligned to a cache line."""
        offset, self.size = self.size, self.size + aligned(size)
        return offset


@dataclass(frozen=True)
class Layout:
    """Strides in bytes of (image, depth, height, width, channel), in scratch or in the caller's array."""

    strides: Extents
    nbytes: int = 0  # of scratch
    is_in_place: bool = False
    is_planar: bool = False  # the width is dense, not the channels


def spread(pitch: int) -> int:
    """A pitch in bytes whose multiples do not all fall into the same few cache sets."""
    return pitch + 64 if pitch % 512 == 0 and pitch else pitch


def interleaved(extents: Extents, pitch: int, itemsize: int) -> Layout:
    """Channels last in scratch, with `pitch` bytes for each pixel."""
    return Layout((*dense_strides(extents, pitch), itemsize), math.prod(extents) * pitch)


def array_strides(node: ConvNode, extents: Sequence[int], channels: int, itemsize: int) -> Extents:
    """The five strides of an input or output in the node's layout."""
    if node.channels_last:
        return (*dense_strides(extents, channels * itemsize), itemsize)
    image, channel, *spatial = dense_strides((extents[0], channels, *extents[1:]), itemsize)
    return image, *spatial, channel


def _view_strides(node: ConvNode, given: tuple[int, ...]) -> Extents | None:
    """The five strides of a view, channels last. None if its pixels should be evenly spaced, and are not."""
    image, *spatial, channel = given
    if not merges_pixels(node):
        return image, *[0] * (3 - len(spatial)), *spatial, channel
    moving = [pair for pair in zip(node.input_shape[:-1], given, strict=False) if pair[0] > 1] or [(1, 0)]
    extents, strides = zip(*moving, strict=True)
    return (0, 0, 0, strides[-1], channel) if strides == dense_strides(extents, strides[-1]) else None


def takes(node: ConvNode, strides: Strides) -> bool:
    """`Family.takes`, for a family that finds its input and output through this module."""
    return all(_view_strides(node, given) for given in (strides.x, strides.y) if given)


def _taken(node: ConvNode, given: tuple[int, ...]) -> Extents:
    strides = _view_strides(node, given)
    assert strides is not None
    return strides


def input_strides(node: ConvNode, views: Strides) -> Extents:
    if views.x:
        return _taken(node, views.x)
    return array_strides(node, [axis.size for axis in axes_of(node)], node.in_channels, node.dtype.itemsize)


def output_strides(node: ConvNode, views: Strides) -> Extents:
    if views.y:
        return _taken(node, views.y)
    extents = [axis.out for axis in axes_of(node)]
    return array_strides(node, extents, node.out_channels, node.output_dtype.itemsize)


@lru_cache(maxsize=64)
def work_dtype(node: ConvNode) -> np.dtype:
    return sum_dtype(node.dtype, node.weight_dtype)


def can_read_in_place(node: ConvNode) -> bool:
    """Whether the input, padding aside, is what a kernel that vectorises over channels reads."""
    return (node.channels_last or node.in_channels == 1) and node.dtype == work_dtype(node)


def can_write_in_place(node: ConvNode) -> bool:
    return (node.channels_last or node.out_channels == 1) and node.output_dtype == work_dtype(node)


def input_in_place(node: ConvNode, views: Strides) -> Layout:
    *strides, _ = input_strides(node, views)
    stepped = [stride * axis.step for stride, axis in zip(strides, axes_of(node), strict=True)]
    return Layout((*stepped, node.dtype.itemsize), is_in_place=True)


def interleaved_sums(node: ConvNode, views: Strides, block: Extents, channels: int) -> Layout:
    """Where a kernel that vectorises over channels puts `channels` of a block's outputs."""
    itemsize = work_dtype(node).itemsize
    if can_write_in_place(node):
        return Layout((*output_strides(node, views)[:4], itemsize), is_in_place=True)
    return interleaved(block, spread(channels * itemsize), itemsize)


def tap_offsets(axes: Sequence[Axis], strides: Extents) -> np.ndarray:
    """From a window's first element to each of its taps, in the weights' order."""
    offsets = np.zeros(1, np.int64)
    for axis, stride in zip(axes, strides, strict=False):
        if axis.kernel > 1:
            offsets = np.add.outer(
                offsets, np.arange(axis.kernel) * (axis.dilation // axis.step * stride)
            ).ravel()
    return offsets


def scratch_misfit(node: ConvNode, size: int) -> str | None:
    limit = MAX_SCRATCH + 8 * math.prod(node.weight_shape)
    return (
        f"needs {size >> 20} MB of scratch for each thread; the limit is {limit >> 20}"
        if size > limit
        else None
    )


def _order(node: ConvNode, is_planar: bool, channels: int, lanes: int) -> int:
    """How to walk a box between the caller's array and scratch: along what is dense in the former."""
    if not node.channels_last or channels == 1:
        return blocks.CHW if is_planar or channels == 1 else blocks.HCW
    return blocks.HCW if is_planar and channels < lanes else blocks.HWC


def describe(
    node: ConvNode,
    isa: Isa,
    operands: Operands,
    scratch: Scratch,
    block: Extents,
    patch: Layout,
    sums: Layout,
    *,
    axes: Sequence[Axis] | None = None,
    pieces: Sequence[Sequence[int]] = ((0, 0, 0, 0),),
    units: Extents = (1, 1, 1, 1),
) -> dict[str, Any]:
    """The `blocks.BLOCKS` record. `axes` are those of one piece. A patch covers whole `units`."""
    dtype, axes = work_dtype(node), axes or axes_of(node)
    x, y = input_strides(node, operands.strides), output_strides(node, operands.strides)
    strides = zip(x, y, patch.strides, sums.strides, strict=True)
    record: dict[str, Any] = {
        name: dict(zip(("x", "y", "patch", "sums"), four, strict=True))
        for name, four in zip("ndhwc", strides, strict=True)
    }
    for name, axis, size, unit in zip("ndhw", axes, block, units, strict=True):
        record[name] |= {"size": axis.size, "out": axis.out, "stride": axis.stride, "before": axis.before}
        record[name] |= {"block": size, "blocks": -(-axis.out // size), "unit": unit}
        record[name] |= {"step": axis.step, "jump": axis.stride // axis.step, "span": axis.patch(1)}
    record |= {"x": operands.x, "y": operands.y, "bias": operands.bias, "residual": operands.residual}
    record |= {
        "reads_in_place": patch.is_in_place,
        "writes_in_place": sums.is_in_place,
        "is_planar": sums.is_planar,
    }

    def move(source: np.dtype, target: np.dtype, layout: Layout, channels: int) -> dict[str, Any]:
        order = _order(node, layout.is_planar, channels, isa.lanes(dtype))
        return {"kernel": moves.copy(isa, dtype, source, target), "order": order}

    if not patch.is_in_place:
        record |= {"patch_offset": scratch.take(patch.nbytes), "zero": _ZERO}
        record |= {"pieces": np.array(pieces, np.int64), "piece_count": len(pieces)}
        record["load"] = move(node.dtype, dtype, patch, node.in_channels)
        record["clear"] = {
            "kernel": moves.copy(isa, dtype, dtype, dtype),
            "order": blocks.CHW if patch.is_planar else blocks.HWC,
        }
        # In a narrow plane, the margins one by one cost more than all of it in whole vectors.
        record["clears_whole"] = patch.is_planar and block[3] < 64 and axes[3].is_padded
    if not sums.is_in_place:
        record["sums_offset"] = scratch.take(sums.nbytes)
        record["store"] = move(dtype, node.output_dtype, sums, node.out_channels)
        if node.residual:
            record["addend_offset"] = scratch.take(sums.nbytes)
            record["load_residual"] = move(node.output_dtype, dtype, sums, node.out_channels)
    return record | activation_fields(node, isa, dtype)


def activation_fields(node: ConvNode, isa: Isa, dtype: np.dtype) -> dict[str, Any]:
    """Kernels clamp by themselves, to `bounds`. Any other activation is a kernel of its own."""
    name, constants = activation_parts(node.activation, dtype)
    if name is None:
        return {}
    if name == "clip":
        return {"bounds": constants}
    return {"activate": moves.activate(isa, dtype, name), "constants": constants}
