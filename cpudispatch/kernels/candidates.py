"""The ways in which some families can run a node, in the order of their estimates.

All that ranks goes through here: selection, the tuner, and a decomposition for each of its parts.
"""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields
from typing import Any, NamedTuple

from ..problem import Node
from .family import Family, Target
from .key import Key


class Candidate(NamedTuple):
    family: Family
    plan: Any
    target: Target
    estimate: float  # seconds


def refusal(family: Family, node: Node, target: Target, required: Key | None = None) -> str | None:
    """Why a family cannot run a node, or None. `required` is the node's key."""
    return family.key.refusal(required or Key.of(node), node, target.isa) or family.decline(node, target)


def by_estimate(family: Family, node: Node, target: Target, *, is_thorough: bool = False) -> list[Candidate]:
    """The plans of a family that can run the node, best first. The thorough list is the tuner's."""
    plans: Iterable[Any] = family.plans(node, target)
    if is_thorough:
        plans = dict.fromkeys([*plans, *family.variants(node, target)])
    return _in_order(Candidate(family, plan, target, family.estimate(node, plan, target)) for plan in plans)


def ranked(
    families: Iterable[Family], node: Node, target: Target, *, is_thorough: bool = False
) -> list[Candidate]:
    """Those of all these families that do not refuse. Of two with one estimate, the earlier comes first."""
    required = Key.of(node)
    able = (family for family in families if not refusal(family, node, target, required))
    return _in_order(
        each for family in able for each in by_estimate(family, node, target, is_thorough=is_thorough)
    )


def revived(family: Family, node: Node, target: Target, stored: Mapping[str, Any]) -> Candidate | str:
    """The plan with these fields from a file, or why it cannot be used. One with a default may be missing."""
    known = fields(family.plan_type)
    names = [field.name for field in known]
    if not {field.name for field in known if field.default is MISSING} <= stored.keys() <= set(names):
        return f"its plan must have the fields {names}"
    plan = family.plan_type(**stored)
    if fault := plan.fault() or family.validate_plan(node, plan, target):
        return f"its plan does not fit: {fault}"
    return Candidate(family, plan, target, family.estimate(node, plan, target))


def _in_order(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.estimate)
