"""Winograd's weights: plain panels, then `[group][plane][panel][depth tap][input][output]`.

The plain panels give the exact weights back, and serve tiles that must be done by direct convolution.
"""

import math
from dataclasses import dataclass

import numpy as np

from ...codegen.winograd import Filter, to_planes
from ...machine.costs import ZEN
from ...runtime.memory import aligned
from ...runtime.native import Record, call, fields, task
from ...runtime.program import Step, resolve
from ..family import Ref
from ..panels import Panels


@task(fields("weights kernel planes_offset planes per_group depth_taps taps row_taps tap_bytes"))
def transform(args: Record, frame: int, item: int, scratch: int) -> None:
    """One depth tap of one panel."""
    weights = resolve(frame, args.weights)
    per_plane = args.per_group * args.depth_taps
    source = weights + item * args.taps * args.tap_bytes
    target = (
        weights
        + args.planes_offset
        + (item // per_plane * args.planes * per_plane + item % per_plane) * args.tap_bytes
    )
    call(
        args.kernel,
        source,
        target,
        args.tap_bytes,
        args.row_taps * args.tap_bytes,
        args.tap_bytes,
        per_plane * args.tap_bytes,
    )


@dataclass(frozen=True)
class TransformedPanels:
    """A `WeightFormat`."""

    plain: Panels
    filter: Filter

    @property
    def planes(self) -> int:
        return math.prod(self.filter.points)

    @property
    def planes_offset(self) -> int:
        return aligned(self.plain.nbytes)

    @property
    def panel_bytes(self) -> int:
        """Of one panel in one plane."""
        return self.plain.panel_bytes // math.prod(self.filter.taps)

    @property
    def planes_bytes(self) -> int:
        return (
            self.plain.groups
            * self.plain.per_group
            * self.plain.panel_bytes
            // math.prod(self.filter.taps)
            * self.planes
        )

    @property
    def nbytes(self) -> int:
        return self.planes_offset + self.planes_bytes

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        plain, taps = self.plain, math.prod(self.filter.taps)
        depth_taps = math.prod(plain.shape[2:]) // taps
        args = {
            "weights": target,
            "kernel": to_planes(plain.isa, plain.stored_dtype, self.filter, "weight"),
            "planes_offset": self.planes_offset,
            "planes": self.planes,
            "per_group": plain.per_group,
            "depth_taps": depth_taps,
            "taps": taps,
            "row_taps": self.filter.taps[1],
            "tap_bytes": self.panel_bytes // depth_taps,
        }
        items = plain.groups * plain.per_group * depth_taps
        return [
            *plain.steps(source, target),
            Step(transform, args, items, ZEN.seconds(self.planes_bytes / ZEN.packed)),
        ]

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        return self.plain.unpack(packed)
