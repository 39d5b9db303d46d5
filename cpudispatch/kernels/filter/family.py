"""`jit_<isa>` for a FilterNode: how its axes become planes, lines and pixels, and the bands and strips."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...base.dtypes import is_half
from ...base.strides import dense_strides
from ...compile.drivers import ceil_div
from ...impl_type import ImplDescType
from ...problem.borders import MODES
from ...problem.filter import BOX, DENSE, FORMS, FilterNode
from ...runtime.memory import odd_lines
from ...runtime.program import Step
from ..copying import moves
from ..extents import balanced, table
from ..family import Family, Plan, Target
from ..key import Key
from ..operands import Operands
from ..tile.finishing import Scratch
from .driver import FEW_TERMS, filter_band
from .generator import VECTORS, weighted_sum

MAX_CHANNELS = 16  # elements in a pixel; more after the last filtered axis make a line of their own
_MAX_SCRATCH = 64 << 20
_ITEM_TERMS = 1 << 27  # about 10 ms, for which Ctrl-C may have to wait


class FilterAxis(NamedTuple):
    """As `driver.AXIS`."""

    size: int
    taps: int = 1
    before: int = 0
    mode: int = 0
    stride: int = 0


class Folded(NamedTuple):
    outer: list[FilterAxis]
    h: FilterAxis
    w: FilterAxis
    channels: int

    @staticmethod
    def of(node: FilterNode) -> "Folded":
        strides = dense_strides(node.input_shape, node.dtype.itemsize)
        sizes = node.input_shape, node.kernel_size, node.before, map(MODES.index, node.mode), strides
        axes = [FilterAxis(*each) for each in zip(*sizes, strict=True) if each[:2] != (1, 1)]
        channels = 1
        while axes and axes[-1].taps == 1:
            channels *= axes.pop().size
        if channels > MAX_CHANNELS or not axes:
            axes, channels = [*axes, FilterAxis(channels)], 1
        *outer, h, w = [FilterAxis(1), *axes]
        return Folded(outer, h, w, channels)

    @property
    def depth(self) -> int:
        return math.prod(axis.taps for axis in self.outer)

    @property
    def planes(self) -> int:
        return math.prod(axis.size for axis in self.outer)


@dataclass(frozen=True)
class FilterPlan(Plan):
    band: int  # lines in an item
    strip: int  # pixels of each line

    ALLOWED: ClassVar = dict.fromkeys(("band", "strip"), range(1, 1 << 24))


def _lines(node: FilterNode, folded: Folded) -> tuple[int, int]:
    """In the scratch: those of the ring, and those of the horizontal pass."""
    return folded.depth * folded.h.taps, 1 + (folded.w.taps.bit_length() // 2 if node.form == BOX else 0)


class LineFilter(Family):
    name = "filter"
    flags = ImplDescType.jit
    key = Key(frozenset({"FilterNode"}))
    plan_type = FilterPlan

    def decline(self, node: FilterNode, target: Target) -> str | None:
        if is_half(node.output_dtype) or node.output_dtype == np.uint64:
            return f"cannot store {node.output_dtype}"
        if node.form != DENSE and Folded.of(node).depth > 1:
            return f"needs its two axes side by side, and at most {MAX_CHANNELS} elements after them"
        return self.validate_plan(node, FilterPlan(1, 1), target)

    def validate_plan(self, node: FilterNode, plan: FilterPlan, target: Target) -> str | None:
        folded = Folded.of(node)
        line = self._pitch(node, folded, plan, target)
        if sum(_lines(node, folded)) * line + 16 * node.weight_shape[0] > _MAX_SCRATCH:
            return f"needs more than {_MAX_SCRATCH >> 20} MB of scratch for each thread"
        return None

    def plans(self, node: FilterNode, target: Target) -> list[FilterPlan]:
        return [self._plan(node, target, target.l2_bytes // 2)]

    def variants(self, node: FilterNode, target: Target) -> list[FilterPlan]:
        rooms = target.l2_bytes // 2, target.l1_bytes, target.l2_bytes // 4, target.l2_bytes
        return list(dict.fromkeys(self._plan(node, target, room) for room in rooms))

    def _plan(self, node: FilterNode, target: Target, room: int) -> FilterPlan:
        """The lines in the scratch take `room` bytes. What a band or a strip repeats is at most a quarter."""
        folded = _, h, w, channels = Folded.of(node)
        elements = room // (sum(_lines(node, folded)) * node.weight_dtype.itemsize)
        strip = balanced(w.size, max(min(max(elements, 256), 4096) // channels, 4 * w.taps))
        band = max(4 * h.taps, _ITEM_TERMS // (strip * channels * node.depth))
        if target.threads > 1:
            bands = ceil_div(4 * target.threads, folded.planes * ceil_div(max(w.size, 1), strip) or 1)
            band = min(band, max(4 * h.taps, ceil_div(h.size, bands)))
        plan = FilterPlan(min(balanced(h.size, band), 1 << 23), min(strip, 1 << 23))
        return FilterPlan(plan.band, 1) if self.validate_plan(node, plan, target) else plan

    def estimate(self, node: FilterNode, plan: FilterPlan, target: Target) -> float:
        vectors = math.prod(node.input_shape) / target.isa.lanes(node.weight_dtype)
        return target.costs.seconds(vectors * (0.7 * node.depth + 6)) / target.threads

    def _pitch(self, node: FilterNode, folded: Folded, plan: FilterPlan, target: Target) -> int:
        """With room for a last whole tile, from any tap on."""
        elements = (min(plan.strip, folded.w.size) + folded.w.taps - 1) * folded.channels
        return odd_lines(elements * node.weight_dtype.itemsize + VECTORS * max(target.isa.vector_bytes, 64))

    def steps(self, node: FilterNode, plan: FilterPlan, target: Target, operands: Operands) -> list[Step]:
        folded, isa, work, result = Folded.of(node), target.isa, node.weight_dtype, node.output_dtype
        pitch, scratch, (ring, lines) = (
            self._pitch(node, folded, plan, target),
            Scratch(),
            _lines(node, folded),
        )
        args: dict[str, Any] = {name: getattr(operands, name) for name in node.operands} | {
            "h": folded.h._asdict(),
            "w": folded.w._asdict(),
            "channels": folded.channels,
            "outer": table(folded.outer) if folded.outer else 0,
            "outer_count": len(folded.outer),
            "depth": folded.depth,
            "form": FORMS.index(node.form),
            "skips": node.skips,
            "one": np.ones(1, work),
            "size": node.dtype.itemsize,
            "y_size": result.itemsize,
            "work_size": work.itemsize,
            "tile": VECTORS * isa.lanes(work),
            "band": plan.band,
            "strip": plan.strip,
            "load": moves.copier(isa, node.dtype, work),
            "copy": moves.copier(isa, work, work),
            "store": moves.copier(isa, result, result),
            "add": weighted_sum(isa, work, work, False),
            "last": weighted_sum(isa, work, result, False),
            "pitch": pitch,
            "planes": scratch.take(8 * folded.depth),
            "table": scratch.take(16 * max(node.weight_shape[0], FEW_TERMS + 4 * lines)),
            "spare": scratch.take(2 * pitch),
            "ring": scratch.take((ring + lines) * pitch),
        }
        args["first"] = (
            weighted_sum(isa, work, result, True) if node.rounds and result != work else args["add"]
        )
        # Without a vertical pass, the horizontal one reads the ring's only line.
        args["line"] = args["ring"] + (ring * pitch if folded.h.taps > 1 else 0)
        items = folded.planes * ceil_div(folded.h.size, plan.band) * ceil_div(folded.w.size, plan.strip)
        return [
            Step(filter_band, args, items, self.estimate(node, plan, target) * target.threads, scratch.size)
        ]
