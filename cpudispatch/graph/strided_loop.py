"""A row kernel over views of any rank and strides, as a launch: its loop nest, and its items."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.symbols import example, is_symbolic, least, lower, surely_equal, upper
from ..compile.compiler import Generator
from ..compile.drivers import ceil_div
from ..kernels.copying.driver import ITEM_ELEMENTS, SECONDS_PER_ELEMENT, BoxSide, copy_step
from ..kernels.ops.strided_loop import strided_loop_task
from ..machine.isa import Isa
from ..runtime.program import Step
from .linker import Linker
from .tensors import is_one
from .views import Order, View

ORDERED_ELEMENTS = 1 << 25  # some 50 ms of copying, if a short row, which may miss the cache, counts as 32
_MAX_ORDERED_STEPS = 64


def loop_nest(views: Sequence[View], order: Order, *, whole_rows: bool = False) -> list[View]:
    """Views of one shape, with their axes in `order` and as few as all of them allow.

    With `whole_rows` the innermost axis stays as it is.
    """
    shape = views[0].shape
    extents: list[int] = []
    strides: list[list[int]] = []
    for axis in order:
        is_row = whole_rows and axis == order[-1]
        if is_one(shape[axis]) and not is_row:
            continue
        steps = [view.strides[axis] for view in views]
        if extents and not is_row and surely_equal(strides[-1], [step * shape[axis] for step in steps]):
            extents[-1] *= shape[axis]
            strides[-1] = steps
        else:
            extents.append(shape[axis])
            strides.append(steps)
    if not extents:
        return [view.restrided((), ()).with_unit_axis() for view in views]
    return [
        view.restrided(extents, steps) for view, steps in zip(views, zip(*strides, strict=True), strict=True)
    ]


@dataclass(frozen=True)
class StridedLoop:
    """A kernel over the rows of `views`, the first of which is the result.

    `cost` is the time for an element, in copies of one. `whole_rows` keeps a row from being split.
    Rows that must be done `in_order` are one item, or if they are many, one item in each of several steps.
    """

    generator: Generator
    isa: Isa
    dtype: np.dtype
    details: tuple[Hashable, ...]
    views: Sequence[View]
    parameters: tuple[int, ...] = ()
    cost: float = 1
    whole_rows: bool = False
    in_order: bool = False

    def __post_init__(self) -> None:
        # A kernel is not told the strides along a row, and would silently read the wrong places.
        if not is_one(self.views[0].shape[-1]):
            assert not any(map(_is_strided, self.views)), "a row kernel needs dense or uniform rows"

    def bind(self, linker: Linker) -> list[Step]:
        views = self.views
        extents = [1, *views[0].shape]
        strides = [0] * len(views) + [
            view.strides[axis] for axis in range(len(extents) - 1) for view in views
        ]
        rows, length = math.prod(extents[:-1]), extents[-1]
        item_rows, piece_length = self._item_shape(length)
        pieces = least(length, 1) if piece_length is length else ceil_div(length, piece_length)
        args = self._kernels(length) | {
            "operands": len(views),
            "axes": len(extents),
            "refs": _table([linker.ref(view) for view in views]),
            "extents": _table(extents),
            "strides": _table(strides),
            "parameters": _table(self.parameters) if self.parameters else 0,
            "rows": rows,
            "item_rows": item_rows,
            "pieces": pieces,
            "piece_length": piece_length,
        }
        seconds = max(example(rows), 1) * max(example(length), 8) * self.cost * SECONDS_PER_ELEMENT
        scratch = 8 * len(views)
        if self.in_order and len(starts := range(0, upper(rows), item_rows)) > 1:
            # A step that resumes has a launch of its own, after which Python sees a request to stop.
            return [
                Step(
                    strided_loop_task, args | {"first_row": at}, pieces, seconds / len(starts), scratch, True
                )
                for at in starts
            ]
        return [Step(strided_loop_task, args, ceil_div(rows, item_rows) * pieces, seconds, scratch)]

    def _kernels(self, length: int) -> dict[str, Any]:
        lanes, kernels = self.isa.lanes(self.dtype), {}
        if upper(length) >= lanes:
            kernels["kernel"] = self.generator(self.isa, self.dtype, lanes, *self.details)
        if lower(length) < lanes:
            width = 0 if is_symbolic(length) else length
            kernels["short_kernel"] = self.generator(self.isa, self.dtype, width, *self.details)
        return {"lanes": lanes, **kernels}

    def _item_shape(self, length: int) -> tuple[int, int]:
        """How many rows an item has, and how much of each."""
        if self.in_order:
            rows = upper(math.prod(self.views[0].shape[:-1]))
            return max(
                ORDERED_ELEMENTS // max(upper(length), 32), ceil_div(rows, _MAX_ORDERED_STEPS), 1
            ), length
        usual = max(example(length), 1)
        elements = max(int(ITEM_ELEMENTS / self.cost), 256)
        if self.whole_rows or upper(length) <= elements:
            return max(elements // usual, 1), length
        if usual <= elements:
            return elements // usual, elements // 64 * 64 + 64
        # Near-equal pieces, which start on cache lines.
        return 1, ceil_div(usual, 64 * ceil_div(usual, elements)) * 64


def _table(words: Sequence[Any]) -> np.ndarray:
    return np.fromiter(words, object, len(words))


def _is_strided(view: View) -> bool:
    return not (view.is_dense_along(-1) or view.is_uniform_along(-1))


@dataclass(frozen=True)
class Copy:
    """From the second of `views` to the first."""

    isa: Isa
    views: Sequence[View]

    def bind(self, linker: Linker) -> list[Step]:
        target, source = (BoxSide(linker.ref(view), view.strides) for view in self.views)
        return [copy_step(self.isa, self.views[0].dtype.itemsize, self.views[0].shape, source, target)]


def copy(source: View, target: View, isa: Isa) -> Copy:
    """A copy between any two views of one shape."""
    views = loop_nest([target, source], target.order)
    if _is_strided(views[1]):
        # The kernel transposes if the source is dense along the rows' axis.
        *outer, columns = range(len(views[0].shape))
        outer.sort(key=lambda axis: views[1].is_dense_along(axis))
        views = [view.transposed([*outer, columns]) for view in views]
    return Copy(isa, views)
