"""Tables of what a pool or an interpolation reads along one axis. Sizes may be symbolic."""

from __future__ import annotations

import numpy as np

from . import tables
from .builder import INT64, GraphBuilder
from .limits import check_table_rows
from .ops import Taps
from .tables import Coordinates, ResizeFilter


def pool_taps(
    g: GraphBuilder,
    length: int,
    outputs: int,
    kernel: int,
    stride: int,
    dilation: int,
    padding: tuple[int, int],
    *,
    average_in: np.dtype | None = None,
    count_padding: bool = False,
) -> Taps:
    """Each window without its padded taps. With `average_in`, also the weight that makes its sum a mean."""
    check_table_rows(outputs)
    windows = (outputs, kernel, stride, dilation, padding[0])
    runs = g.table(tables.runs_inside, (outputs, 2), INT64, 0, length, *windows)
    if average_in is None:
        return Taps(runs, kernel, dilation)
    # A last window that was added by rounding up may reach past the padding too. That part never counts.
    counted = (-padding[0], length + padding[1]) if count_padding else (0, length)
    return Taps(runs, kernel, dilation, g.table(tables.shares, (outputs, 1), average_in, *counted, *windows))


def adaptive_taps(g: GraphBuilder, length: int, outputs: int, dtype: np.dtype) -> Taps:
    """The means of `outputs` equal parts of the axis, each widened to whole elements."""
    check_table_rows(outputs)
    most = int(length // outputs) + (2 if length % outputs else 0)
    runs = g.table(tables.adaptive_runs, (outputs, 2), INT64, length, outputs)
    return Taps(runs, most, 1, g.table(tables.adaptive_shares, (outputs, 1), dtype, length, outputs))


def interpolation_taps(
    g: GraphBuilder,
    length: int,
    outputs: int,
    places: Coordinates,
    dtype: np.dtype,
    kind: ResizeFilter | None,
) -> Taps:
    """Without a filter, the one or two neighbours of each coordinate."""
    most = 2 * kind.reach if kind else 2
    check_table_rows(outputs * (most // 2))
    runs = g.table(tables.interpolation, (outputs, 2), INT64, 0, length, places, kind)
    return Taps(runs, most, 1, g.table(tables.interpolation, (outputs, most), dtype, 1, length, places, kind))
