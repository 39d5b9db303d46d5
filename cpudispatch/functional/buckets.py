"""Lets a one-call function serve all sizes of a bucket with one program, so that a new size plans nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..base.symbols import Range, Scope, bucket, symbol
from ..dispatch.names import Name
from ..dispatch.ranking import target_for
from ..dispatch.runner import Runner
from ..dispatch.selection import demand_impl, select_for_bucket
from ..machine.cpu import usable_isas
from ..planning.guards import Guards
from ..planning.resources import Budgeted, Plans, Resources
from ..problem import Node
from ..tuning.lookup import needs_tuning, stored_choices
from .calls import remember

# A smaller problem gains more from a shortcut into its own program, and a larger one from its own plan.
MIN_FLOPS, MAX_FLOPS = 10**5, 2 * 10**10


class ChangingSizes(NamedTuple):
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


class _Plan(Budgeted):
    nbytes = 20 << 10

    def __init__(self, guards: Guards, runner: Runner | None) -> None:
        self.guards, self.runner = guards, runner


_RESOURCES = Resources()


@remember
def _plans() -> Plans[_Plan]:
    """Those for the present settings."""
    return Plans(_RESOURCES)


def for_bucket(
    key: tuple[Any, ...], ranges: Sequence[Range], make: Callable[..., Runner | None]
) -> Runner | None:
    """What `make(sizes, scope)` gave for symbolic sizes in these ranges, under guards that their values meet.

    `key` is all else that it depends on. The runner's `at` takes those values.
    """
    plans, resources, since = _plans((), ()), _RESOURCES, _RESOURCES.clock
    key, values = (key, *[known[:2] for known in ranges]), [known.value or 0 for known in ranges]
    if (plan := plans.find(key, values)) is None:
        symbols = [symbol("size") for _ in ranges]
        with Scope(pairs := list(zip(symbols, ranges, strict=True))) as scope:
            runner = make(
                [known.lower if known.lower == known.upper else size for size, known in pairs], scope
            )
        plans.add(key, plan := _Plan(Guards.of(scope), runner))
    plan.last_used = resources.clock = resources.clock + 1
    if resources.has_grown:
        resources.trim(since)
    return plan.runner


def runner_for(
    node: Node,
    impl: Name | None,
    changing: ChangingSizes | None,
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
        sizes = changing.of(given := arguments[changing.name])

        def make(symbolic: list[int], scope: Scope) -> Runner | None:
            general = node.with_options(**{changing.name: changing.put(given, symbolic)})
            scope.fit_example()
            chosen = select_for_bucket(general)
            return Runner(chosen, None, symbols=scope.symbols, **options) if chosen.is_native else None

        arguments[changing.name] = changing.put(given, [None] * len(sizes))
        runner = for_bucket(
            (type(node), *arguments.values(), *options.items()), list(map(bucket, sizes)), make
        )
        if runner and is_own:
            return Runner(replace(runner.impl, node=node), None, shape=shape, **options)
        if runner:
            return runner.at(node, sizes, shape)
    return Runner(demand_impl(node, impl), None, shape=shape, **options)


def _is_measured(node: Node) -> bool:
    target = target_for(usable_isas()[0])
    return needs_tuning(node, target) or any(stored_choices(node, target))
