"""A computation for one signature: what a tracer makes, and the part of that which calls need."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from ..base.symbols import Range, Scope
from .buckets import Buckets
from .guards import Guards
from .plan import Plan
from .resources import Resources
from .signature import Port

if TYPE_CHECKING:
    from .planner import Planner


class Outline(NamedTuple):
    """All that is needed of a trace while its plans are at hand. It is data."""

    guards: Guards
    buckets: Buckets
    inputs: Sequence[int]  # the numbers of the call's inputs that its plans take
    # For each output: the number of an input, a constant, or None for the next of a plan's results.
    sources: Sequence[int | np.ndarray | None]
    sizes: Sequence[int]  # for which it was traced
    rest: Sequence[Port] | None  # the inputs of the next stage, if there is one


class Traced(Protocol):
    """A later shape may depend on its results. It is then only a first *stage*, and `rest` runs the others.

    `between(outputs, log)` gives the inputs of `rest` in Python, perhaps by running `bodies`.
    """

    outline: Outline
    rest: Planner | None
    between: Callable[[list[Any], Any], list[Any]] | None
    bodies: Sequence[Planner]

    def plan(
        self, sizes: Sequence[int], buckets: Mapping[int, Range], resources: Resources, *, can_report: bool
    ) -> Plan: ...

    def describe(self, sizes: Sequence[int], buckets: Mapping[int, Range], log: Any) -> None:
        """Report on a plan without making it."""


Tracer = Callable[[Any, Scope], Traced]
"""Traces for a signature, in a scope that has its symbols. The same arguments give the same trace."""
