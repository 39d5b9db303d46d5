"""A widely dilated convolution as a 1×1 convolution for each tap, on the pixels that it reaches.

In DeepLab's pyramid the taps are nearly as far apart as the image is wide, so most of them fall on padding.
"""

import math
from collections.abc import Sequence

import numpy as np

from ....problem import ConvNode
from ....runtime.program import Step
from ...extents import balanced
from ...family import Target
from ...key import Key
from ...operands import Operands
from ...tile.choice import Arithmetic
from ...tile.generator import UNROLL
from ...tile.panels import Panels
from .. import layouts, staging
from ..direct.driver import PASS
from ..direct.family import Direct, DirectPlan
from ..geometry import Axis, axes_of, share_on_image, tap_places

MAX_TAPS = 256  # each is a pass over a block's sums


class SparseTaps(Direct):
    name = "sparse taps"
    key = Key(frozenset({"ConvNode"}))
    _clips = True

    def decline(self, node: ConvNode, target: Target) -> str | None:
        if max(node.dilation) == 1 or not any(axis.is_padded for axis in axes_of(node)):
            return "needs dilation and padding"
        if math.prod(node.kernel_size) > MAX_TAPS:
            return f"needs at most {MAX_TAPS} taps, got {node.kernel_size}"
        return (
            None if node.dtype == staging.work_dtype(node) else "needs an input of the type that is summed in"
        )

    def remarks(self, node: ConvNode, plan: DirectPlan, target: Target) -> list[str]:
        return [f"sparse taps: only the {share_on_image(node):.0%} of products that meet the image are made"]

    def work(self, node: ConvNode, plan: DirectPlan, target: Target) -> tuple[float, int]:
        cycles, items = super().work(layouts.channels_last(node), plan, target)
        # Each pass loads and stores the sums, and lists its pixels.
        passes = 2 + math.prod(node.kernel_size) * share_on_image(node)
        vectors = math.prod(node.output_shape) / target.isa.lanes(node.dtype)
        return cycles + 2 * passes * vectors * target.costs.tile_vector + layouts.cycles(node, target), items

    def workspace_bytes(self, node: ConvNode, plan: DirectPlan, target: Target) -> int:
        return layouts.workspace_bytes(node)

    def steps(self, node: ConvNode, plan: DirectPlan, target: Target, operands: Operands) -> list[Step]:
        before, inner, after = layouts.around(node, target.isa, operands)
        return [*before, *super().steps(layouts.channels_last(node), plan, target, inner), *after]

    def _share_computed(self, node: ConvNode) -> float:
        return share_on_image(node)

    def _window_axes(self, node: ConvNode) -> Sequence[Axis]:
        return [axis._replace(kernel=1) for axis in axes_of(node)]

    def _reads_in_place(self, node: ConvNode, how: Arithmetic) -> bool:
        return True

    def _merged_taps(self, node: ConvNode, how: Arithmetic) -> int:
        return 1

    def _passes(
        self, node: ConvNode, how: Arithmetic, panels: Panels, run: int, reduction: int
    ) -> np.ndarray:
        """One tap at a time, between two passes of no depth that begin and end all sums."""
        words, places = node.weight_shape[1], tap_places(axes_of(node))
        part, size = balanced(words, reduction, UNROLL), node.dtype.itemsize
        passes = [
            (8 * tap, 1, at * size, (tap * words + at) * panels.row_bytes, min(part, words - at), *place, 0)
            for tap, place in enumerate(places)
            for at in range(0, words, part)
        ]
        empty = (0,) * len(PASS.descr)
        return np.array([empty, *passes, empty], PASS)
