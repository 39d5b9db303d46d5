"""Turns a graph into launches: chooses each tensor's order in memory, and each operation's kernel.

Convolutions take their input channels last, and every other operation keeps the order that it is
given. A network is thus reordered where it begins and ends, and elsewhere only out of need.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...base.symbols import Size
from ..graph import Graph
from ..ops import Op
from ..options import Options
from ..schedule import Schedule
from . import (  # noqa: F401
    attention,
    caches,
    choosing,
    experts,
    gradients,
    layers,
    movement,
    recurrence,
    sampling,
    sizes,
    vector,
)
from .chains import chained
from .context import Lowering


def lower(graph: Graph, forms: Mapping[Op, int], options: Options, symbols: Sequence[Size]) -> Schedule:
    """This generates no code and packs no weights, so it also serves `explain`."""
    forms, alternatives = chained(graph, forms, options)
    schedule = Lowering(graph, forms, options, symbols).finish()
    schedule.alternatives = alternatives
    return schedule
