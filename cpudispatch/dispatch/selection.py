"""Selecting as users do: a ranking, for which the mode "tune" first measures a node that is new."""

from dataclasses import replace
from itertools import chain

from ..base.locking import LOCK
from ..errors import UnsupportedError
from ..kernels.candidates import refusal
from ..problem import Node
from ..problem.sizes import with_example
from ..tuning.lookup import needs_tuning
from .impl import Impl
from .names import Name, Priority, as_name
from .ranking import Ranking


def select_impl(node: Node, *, priority: Priority = None, max_isa: str | None = None) -> Impl:
    """Return the best implementation for a node: the first of `rank_impls`.

    >>> import cpudispatch as cd
    >>> select_impl(cd.ConvNode((1, 32, 28, 28), (32, 1, 3, 3), groups=32), max_isa="any").name
    'jit_uni_dw'
    """
    return next(ranking_for(node, max_isa).in_order(priority))


def rank_impls(node: Node, *, priority: Priority = None, max_isa: str | None = None) -> list[Impl]:
    """Return one implementation per name that can run a node, each with its best plan. The best is first.

    `priority` lists names or flags to prefer. `max_isa` caps the instruction set.

    >>> import cpudispatch as cd
    >>> rank_impls(cd.GemmNode(64, 64, 64))[-1].name
    'ref_any'
    """
    return list(ranking_for(node, max_isa).in_order(priority))


def select_for_bucket(node: Node, priority: Priority = None, max_isa: str | None = None) -> Impl:
    """A symbolic node gets the best implementation for its example that also takes all of its sizes."""
    node, example = with_example(node)
    ranking = ranking_for(example, max_isa)
    best = next(impls := ranking.in_order(priority))
    if example is node:
        return best
    return next(
        replace(impl, node=node)
        for impl in chain([ranking.for_any_length(best), best], impls)
        if not (
            refusal(impl.family, node, impl.target) or impl.family.validate_plan(node, impl.plan, impl.target)
        )
    )


def demand_impl(node: Node, name: Name | None) -> Impl:
    """The implementation that a one-call function's `impl=` asks for, or the best one."""
    if name is None:
        return select_impl(node)
    wanted, ranking = as_name(name, "impl"), ranking_for(node, None)
    impl = ranking.named(wanted)
    if impl is None:
        raise UnsupportedError(f"{wanted} cannot run this call: {ranking.why_not(wanted)}")
    return impl


def ranking_for(node: Node, max_isa: str | None) -> Ranking:
    ranking = Ranking(node, max_isa)
    if needs_tuning(node, ranking.targets[0]):
        with LOCK:
            from .tuner import tune_node
        tune_node(node, max_isa=max_isa)
    return ranking
