"""`tune`: search for each node's fastest plan, and remember it."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any, overload

from ..base import remembered, settings
from ..errors import ArgumentError, ArgumentTypeError
from ..kernels.family import LAST_RESORT
from ..problem import Node
from ..tuning.files import Entry, EntryKey
from ..tuning.lookup import key_for
from ..tuning.store import open_store
from .impl import Impl
from .ranking import Ranking
from .search import Outcome, Search
from .workload import fits_in_memory

DEFAULT_BUDGET = 2.0  # seconds for a node


@overload
def tune(
    node_or_nodes: Node, *, budget: float = ..., cold: bool = ..., max_isa: str | None = ...
) -> Impl: ...


@overload
def tune(
    node_or_nodes: Iterable[Node], *, budget: float = ..., cold: bool = ..., max_isa: str | None = ...
) -> list[Impl]: ...


def tune(
    node_or_nodes: Any, *, budget: float = DEFAULT_BUDGET, cold: bool = True, max_isa: str | None = None
) -> Impl | list[Impl]:
    """Measure the plans for a node, remember the best for this CPU and thread count, and return it.

    For several nodes the result is a list. Each node gets at most `budget` seconds and is saved when it
    is done, so Ctrl-C loses only the one in hand. With `cold`, weights are out of the caches at each
    call, as they are in a network. A node that cannot be measured, such as one whose single call
    exceeds the budget, keeps its present implementation. One that gives a wrong output is never
    returned, and is replaced however fast it is.

    >>> import cpudispatch as cd
    >>> node = cd.ConvNode((1, 16, 14, 14), (16, 16, 3, 3), padding=1)
    >>> best = cd.tune(node, budget=0.3)
    >>> best.source, cd.select_impl(node).plan == best.plan
    ('tuned', True)
    """
    check_budget(budget)
    is_many = isinstance(node_or_nodes, Iterable) and not isinstance(node_or_nodes, str | bytes)
    nodes = list(node_or_nodes) if is_many else [node_or_nodes]
    for node in nodes:
        if not isinstance(node, Node):
            raise ArgumentTypeError(f"node_or_nodes must be a node or several nodes, got {node!r}")
    best = {}
    for node in dict.fromkeys(nodes):
        outcome = tune_node(node, budget, cold, max_isa)
        best[node] = outcome.after if isinstance(outcome, Outcome) else _present_choice(node, max_isa)
    return [best[node] for node in nodes] if is_many else best[node_or_nodes]


def check_budget(budget: Any) -> None:
    if isinstance(budget, bool) or not isinstance(budget, Real):
        raise ArgumentTypeError(f"budget must be a number of seconds, got {budget!r}")
    if not 0 < float(budget) < math.inf:
        raise ArgumentError(f"budget must be a positive, finite number of seconds, got {budget}")


def tune_node(
    node: Node, budget: float = DEFAULT_BUDGET, cold: bool = True, max_isa: str | None = None
) -> Outcome | str:
    """Measure a node and save the result in the user's store, or say why it cannot be measured."""
    outcome = measure(node, budget, cold, max_isa)
    if isinstance(outcome, str):
        return outcome
    key = key_for(node, Ranking(node, max_isa).targets[0])
    open_store(settings.tuning_file()).put(entry_for(key, outcome))
    remembered.invalidate()
    return replace(outcome, after=replace(outcome.after, source="tuned"))


def measure(node: Node, budget: float, cold: bool = True, max_isa: str | None = None) -> Outcome | str:
    """Search for something better than the present choice, or say why that cannot be done."""
    incumbent, ranking = _present_choice(node, max_isa), Ranking(node, max_isa)
    if 0 in node.output_shape:
        return "its output is empty"
    if not any(family.is_native for family, _ in ranking.runnable()):
        return "no compiled kernel runs it"
    if not fits_in_memory(node):
        return "it is too large for this machine's memory"
    if (seconds := incumbent.estimate % LAST_RESORT) > budget:
        return f"one call takes about {seconds:.2g} s, which is more than the budget"
    outcome = Search(ranking, incumbent, budget, cold).run()
    if outcome.wrong:
        culprits = ", ".join(map(repr, outcome.wrong))
        message = f"{culprits} gave a wrong output for {node!r} and was passed over."
        message += " Please report this." * any(impl.family.is_trusted for impl in outcome.wrong)
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return outcome


def _present_choice(node: Node, max_isa: str | None) -> Impl:
    return next(Ranking(node, max_isa).in_order(None))


def entry_for(key: EntryKey, outcome: Outcome) -> Entry:
    """A result as it is written to a file. The times are notes for people."""
    return key._asdict() | {
        "impl": outcome.after.name,
        "family": outcome.after.family.name,
        "plan": {name: value for name, value in vars(outcome.after.plan).items() if value != ""},
        "time_us": round(outcome.after_seconds * 1e6, 1),
        "before_us": round(outcome.before_seconds * 1e6, 1),
    }
