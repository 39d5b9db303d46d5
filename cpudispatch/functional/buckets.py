"""Lets a one-call function serve all sizes of a bucket with one program, so that a new size plans nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..base.symbols import Scope, bucket, symbol
from ..dispatch.names import Name
from ..dispatch.primitive import Runner
from ..dispatch.ranking import target_for
from ..dispatch.selection import demand_impl
from ..graph.options import Options
from ..machine.cpu import usable_isas
from ..planning.guards import Guards
from ..problem import Node
from ..tuning.lookup import needs_tuning, stored_choices
from .calls import remember

# A smaller problem gains more from a shortcut into its own program, and a larger one from its own plan.
MIN_FLOPS, MAX_FLOPS = 10**5, 2 * 10**10
MAX_PLANS = 16  # for one bucket, whose sizes may not all meet the same guards


class Sizes(NamedTuple):
    """Which of a node's sizes change from call to call: these places in its argument `name`, or all of it."""

    name: str
    places: Sequence[int] | None = None

    def of(self, argument: Any) -> list[int]:
        return [argument] if self.places is None else [argument[place] for place in self.places]

    def put(self, argument: Any, sizes: Sequence[Any]) -> Any:
        if self.places is None:
            return sizes[0]
        by_place = dict(zip(self.places, sizes, strict=True))
        return tuple(by_place.get(place, size) for place, size in enumerate(argument))


class _Plan(NamedTuple):
    guards: Guards
    runner: Runner | None  # None if the bucket's choice runs in Python


def runner_for(
    node: Node,
    impl: Name | None,
    changing: Sizes | None,
    *,
    is_own: bool = False,
    shape: Any = None,
    **options: Any,
) -> Runner:
    """For a node whose weights come with each call. `shape` and the options are those of a `Runner`.

    The bucket decides the plan, so no result depends on the sizes that came before. With `is_own`, that plan
    gets a program for these sizes alone.
    """
    if impl is None and changing and MIN_FLOPS <= node.flops <= MAX_FLOPS and not _is_measured(node):
        arguments = node.arguments
        sizes = changing.of(arguments[changing.name])
        arguments[changing.name] = changing.put(
            arguments[changing.name], [(n - 1).bit_length() for n in sizes]
        )
        plans = _plans((type(node), *arguments.values(), *options.items()), ())
        plan = next((plan for plan in plans if plan.guards.admits(sizes)), None)
        if plan is None:
            plan = _planned(node, changing, sizes, options)
            plans[:] = [plan, *plans[: MAX_PLANS - 1]]
        if plan.runner and is_own:
            return Runner(replace(plan.runner.impl, node=node), None, shape=shape, **options)
        if plan.runner:
            return plan.runner.at(node, sizes, shape)
    return Runner(demand_impl(node, impl), None, shape=shape, **options)


def _is_measured(node: Node) -> bool:
    target = target_for(usable_isas()[0])
    return needs_tuning(node, target) or any(stored_choices(node, target))


@remember
def _plans(*key: Any) -> list[_Plan]:
    return []


def _planned(node: Node, changing: Sizes, sizes: list[int], options: dict[str, Any]) -> _Plan:
    symbols = [symbol("size") for _ in sizes]
    with Scope(zip(symbols, map(bucket, sizes), strict=True)) as scope:
        given = [item if size > 2 else size for item, size in zip(symbols, sizes, strict=True)]
        symbolic = node.with_options(**{changing.name: changing.put(node.arguments[changing.name], given)})
        chosen = Options(precision=node.precision).select(symbolic)
        runner = Runner(chosen, None, symbols=symbols, **options) if chosen.is_native else None
    return _Plan(Guards.of(scope), runner)
