"""Winograd's weights: plain panels, then `[group][plane][panel][depth tap][word][output]`.

The plain panels give the exact weights back, and serve tiles that must be done by direct convolution. Planes
of bytes are int16. So are rounded ones, where each slice of the words is followed by its scales.

Floats end with what `outliers.py` finds: each group's gains, the same for each depth tap of each
panel, and for each of those a word that says whether its filters are uneven.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....compile.drivers import Record, call, ceil_div, fields, pointer, task
from ....machine.costs import ZEN
from ....runtime.memory import aligned, odd_lines
from ....runtime.program import Step, resolve
from ...operands import Ref
from ...tile.panels import Panels
from ...tile.rounded_panels import Slices
from ...tile.rounding import round_columns
from .outliers import add_gains, weigh_filters
from .transforms import Filter, to_planes


@task(
    fields(
        "weights kernel planes_offset planes per_plane taps row_taps tap_bytes part_bytes "
        "round inputs slice row_bytes scratch_plane weigh parts_offset gains_bytes uneven_offset"
    )
)
def transform(args: Record, frame: int, item: int, scratch: int) -> None:
    """One depth tap of one panel, which has `part_bytes` in each plane."""
    weights, plane = resolve(frame, args.weights), args.per_plane * args.part_bytes
    source, strides = (
        weights + item * args.taps * args.tap_bytes,
        (args.row_taps * args.tap_bytes, args.tap_bytes),
    )
    group, part = divmod(item, args.per_plane)
    target = weights + args.planes_offset + group * args.planes * plane + part * args.part_bytes
    if args.weigh:
        gains = weights + args.parts_offset + item * args.gains_bytes
        is_uneven = call(args.weigh, source, gains, args.inputs, args.row_bytes, args.tap_bytes)
        pointer(weights + args.uneven_offset, np.int64)[item] = is_uneven
    if not args.round:
        call(args.kernel, source, target, 0, args.part_bytes, *strides, plane)
        return
    for first in range(0, args.inputs, args.slice):
        depth = min(args.slice, args.inputs - first)
        call(
            args.kernel,
            source + first * args.row_bytes,
            scratch,
            0,
            depth * args.row_bytes,
            *strides,
            args.scratch_plane,
        )
        for index in range(args.planes):
            call(
                args.round,
                scratch + index * args.scratch_plane,
                target + index * plane,
                depth,
                args.row_bytes,
                args.row_bytes,
            )
        target += (ceil_div(depth, 2) + 1) * args.row_bytes


@task(fields("weights kernel gains_offset parts_offset gains_bytes per_plane"))
def gather_gains(args: Record, frame: int, item: int, scratch: int) -> None:
    """Of one group."""
    weights, size = resolve(frame, args.weights), args.gains_bytes
    parts = weights + args.parts_offset + item * args.per_plane * size
    call(args.kernel, parts, weights + args.gains_offset + item * size, args.per_plane, size)


@dataclass(frozen=True)
class TransformedPanels:
    """A `WeightFormat`."""

    plain: Panels
    filter: Filter
    is_rounded: bool = False

    @property
    def planes(self) -> int:
        return math.prod(self.filter.points)

    @property
    def planes_offset(self) -> int:
        return aligned(self.plain.nbytes)

    @property
    def row_bytes(self) -> int:
        """Of one word for each output of a panel, in a plane."""
        return self.plain.row_bytes * (2 if self.filter.is_whole else 1)

    @property
    def panel_bytes(self) -> int:
        """Of one panel in one plane."""
        rows = self.plain.words // math.prod(self.filter.taps)
        return self.row_bytes * (ceil_div(rows, 2) + Slices.of(rows).count if self.is_rounded else rows)

    @property
    def planes_bytes(self) -> int:
        return self.plain.groups * self.planes * self.plain.per_group * self.panel_bytes

    @property
    def _per_plane(self) -> int:
        """The depth taps of all of a group's panels."""
        return self.plain.per_group * math.prod(self.plain.shape[2:]) // math.prod(self.filter.taps)

    @property
    def gains_bytes(self) -> int:
        return aligned(self.plain.inputs * self.plain.stored_dtype.itemsize)

    @property
    def gains_offset(self) -> int:
        return aligned(self.planes_offset + self.planes_bytes)

    @property
    def uneven_offset(self) -> int:
        return self.gains_offset + self.plain.groups * (1 + self._per_plane) * self.gains_bytes

    @property
    def nbytes(self) -> int:
        if self.filter.is_whole:
            return self.gains_offset
        return self.uneven_offset + 8 * self.plain.groups * self._per_plane

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        plain, taps = self.plain, math.prod(self.filter.taps)
        depth_taps, dtype = (
            math.prod(plain.shape[2:]) // taps,
            np.int16 if self.filter.is_whole else plain.stored_dtype,
        )
        args = {
            "weights": target,
            "kernel": to_planes(plain.isa, dtype, self.filter, "weight", plain.stored_dtype),
            "planes_offset": self.planes_offset,
            "planes": self.planes,
            "per_plane": self._per_plane,
            "inputs": plain.inputs,
            "row_bytes": plain.row_bytes,
            "taps": taps,
            "row_taps": self.filter.taps[1],
            "tap_bytes": plain.panel_bytes // (taps * depth_taps),
            "part_bytes": self.panel_bytes // depth_taps,
        }
        size = Slices.of(plain.inputs).size
        plane = odd_lines(size * plain.row_bytes) if self.is_rounded else 0
        if self.is_rounded:
            args |= {"round": round_columns(plain.isa, dtype), "slice": size, "scratch_plane": plane}
        gathering = []
        if not self.filter.is_whole:
            gains: dict[str, Any] = {
                "weights": target,
                "gains_bytes": self.gains_bytes,
                "per_plane": self._per_plane,
            }
            gains["parts_offset"] = self.gains_offset + plain.groups * self.gains_bytes
            args |= gains | {
                "weigh": weigh_filters(plain.isa, dtype, taps),
                "uneven_offset": self.uneven_offset,
            }
            gains |= {"kernel": add_gains(plain.isa, dtype), "gains_offset": self.gains_offset}
            gathering = [Step(gather_gains, gains, plain.groups, 0.0)]
        items, seconds = plain.groups * self._per_plane, ZEN.seconds(self.planes_bytes / ZEN.packed)
        transforming = Step(transform, args, items, seconds, self.planes * plane)
        return [*plain.steps(source, target), transforming, *gathering]

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        return self.plain.unpack(packed)
