"""Which implementations can run a node, and in what order: priority, tuned, table, then estimate."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError
from ..impl_type import ImplDescType, misspelling, parse_impl_name
from ..kernels.family import Family, Key, Target
from ..machine.costs import costs_for
from ..machine.cpu import detect_cpu, usable_isas
from ..machine.isa import ISAS, Isa
from ..machine.threads import get_num_threads
from ..problem import Node
from ..tuning.lookup import Choice, stored_choices
from .impl import Impl
from .registry import FAMILIES

Name = str | ImplDescType
Priority = str | ImplDescType | Sequence[Name] | None


def parse_priority(priority: Priority) -> list[ImplDescType]:
    """The flags of a priority list, without the entries for other devices."""
    if priority is None:
        return []
    if isinstance(priority, str):
        entries: Sequence[Any] = [entry for entry in priority.split(",") if entry.strip()]
    elif isinstance(priority, int):
        entries = [priority]
    elif isinstance(priority, Sequence):
        entries = priority
    else:
        raise ArgumentTypeError(f"priority must be a list of names or flags, or a string, got {priority!r}")
    return [as_flags(entry, "priority") for entry in entries if not _is_for_another_device(entry)]


def _is_for_another_device(entry: Any) -> bool:
    # "jit:avx2" is oneDNN's spelling of a name, so a device is a prefix that is no word of any name.
    if not isinstance(entry, str) or ":" not in entry:
        return False
    device = entry.partition(":")[0].strip().lower()
    return device != "cpu" and parse_impl_name(device) == ImplDescType.unknown


def as_flags(name: Any, argument: str) -> ImplDescType:
    if isinstance(name, Impl):
        return name.type
    if isinstance(name, str) and (hint := misspelling(name)):
        raise ArgumentError(f"{argument} has {name!r}, which names no implementation: {hint}")
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise ArgumentTypeError(f"{argument} takes implementation names or flags, got {name!r}")
    flags = parse_impl_name(name) if isinstance(name, str) else ImplDescType(max(name, 0))
    # "unknown" is a flag's name, so it is allowed, although nothing runs under it.
    is_placeholder = isinstance(name, str) and name.strip().removeprefix("cpu:") == "unknown"
    if flags == ImplDescType.unknown and not is_placeholder:
        raise ArgumentError(
            f"{argument} has {name!r}, which names no implementation; see cpudispatch.explain"
        )
    return flags


def target_for(isa: Isa) -> Target:
    """This machine, with the present thread count."""
    return _target(isa, get_num_threads())


@lru_cache(maxsize=64)
def _target(isa: Isa, threads: int) -> Target:
    cpu = detect_cpu()
    return Target(isa, threads, cpu.l1_bytes, cpu.l2_bytes, cpu.l3_bytes, costs_for(cpu.hw_id))


class Ranking:
    """One node's candidates. They are worked out as they are asked for, since most callers want only one."""

    def __init__(self, node: Node, max_isa: str | None) -> None:
        if not isinstance(node, Node):
            raise ArgumentTypeError(f"node must be a ConvNode, GemmNode or another node, got {node!r}")
        self.node = node
        self.targets = [target_for(isa) for isa in usable_isas(max_isa)]
        self.families = [family for family in FAMILIES if type(node).__name__ in family.key.nodes]
        self.unused: list[str] = []  # stored results that do not fit, and why
        self._required = Key.of(node)
        self._stored: list[Impl] | None = None

    def refusal(self, family: Family, target: Target) -> str | None:
        """Why a family cannot run the node, or None."""
        return family.key.refusal(self._required, self.node, target.isa) or family.decline(self.node, target)

    def runnable(self) -> Iterator[tuple[Family, Target]]:
        """Each family that can run the node, once for every instruction set that it has code for."""
        for family in self.families:
            for target in self.targets if family.is_native else self.targets[:1]:
                if self.refusal(family, target) is None:
                    yield family, target

    def in_order(self, priority: Priority) -> Iterator[Impl]:
        """One implementation per name, best first."""
        seen = set()
        for impl in self._with_repeats(parse_priority(priority)):
            if impl.type not in seen:
                seen.add(impl.type)
                yield impl

    def named(self, flags: ImplDescType) -> Impl | None:
        """The best implementation with exactly these flags."""
        stored = [impl for impl in self.stored() if impl.type == flags]
        pairs = [(f, target) for f, target in self.runnable() if f.impl_type(self.node, target.isa) == flags]
        estimated = sorted((self._best_plan(*pair) for pair in pairs), key=lambda impl: impl.estimate)
        return next(iter(stored + estimated), None)

    def stored(self) -> list[Impl]:
        """The tuned and shipped choices that fit."""
        if self._stored is None:
            self._stored = []
            for choice in stored_choices(self.node, self.targets[0]):
                revived = self._revive(choice)
                if isinstance(revived, Impl):
                    self._stored.append(revived)
                else:
                    self.unused.append(
                        f"the {choice.source} choice {choice.impl_name!r} is not used: {revived}"
                    )
        return self._stored

    def why_not(self, flags: ImplDescType) -> str:
        """Why no implementation with these flags can run the node."""
        usable = {target.isa.name: target for target in self.targets}
        # Of families that share a name, the one for this node's type has the more telling reason.
        families = sorted(self.families, key=lambda family: not self._required.types <= family.key.types)
        for isa in ISAS.values():
            for family in families:
                if family.impl_type(self.node, isa) == flags:
                    if family.is_native and isa.name not in usable:
                        return f"needs {isa.name}, but this CPU and max_isa allow {', '.join(usable)}"
                    if reason := self.refusal(family, usable.get(isa.name, self.targets[0])):
                        return reason
        return f"there is no such implementation for a {type(self.node).__name__}"

    def _with_repeats(self, priority: list[ImplDescType]) -> Iterator[Impl]:
        for flags in priority:
            if impl := self.named(flags):
                yield dataclasses.replace(impl, source="priority")
        yield from self.stored()

        # The same family on a lower instruction set is never faster, so the best of all is among the
        # families' first candidates, and the rest is estimated only for a caller that reads on.
        firsts: dict[Family, Impl] = {}
        for family in self.families:
            # Most families do not depend on the instruction set for whether they can run.
            targets = self.targets if family.key.isas else self.targets[:1]
            target = next((target for target in targets if self.refusal(family, target) is None), None)
            if target is not None:
                firsts[family] = self._best_plan(family, target)
        best = min(firsts.values(), key=_order)
        yield best
        impls = []
        for family, target in self.runnable():
            impl = self._best_plan(family, target)
            impls.append(
                dataclasses.replace(impl, estimate=max(impl.estimate, firsts.get(family, best).estimate))
            )
        yield from sorted(impls, key=_order)

    def _best_plan(self, family: Family, target: Target) -> Impl:
        timed = ((family.estimate(self.node, plan, target), plan) for plan in family.plans(self.node, target))
        estimate, plan = min(timed, key=lambda pair: pair[0])
        return Impl(self.node, family, plan, target, estimate)

    def _revive(self, choice: Choice) -> Impl | str:
        flags = parse_impl_name(choice.impl_name)
        for family, target in self.runnable():
            if family.name == choice.family and family.impl_type(self.node, target.isa) == flags:
                names = [field.name for field in dataclasses.fields(family.plan_type)]
                if set(choice.plan) != set(names):
                    return f"its plan must have the fields {names}"
                plan = family.plan_type(**choice.plan)
                if fault := plan.fault() or family.misfit(self.node, plan, target):
                    return f"its plan does not fit: {fault}"
                return Impl(
                    self.node, family, plan, target, family.estimate(self.node, plan, target), choice.source
                )
        return f"no family {choice.family!r} runs this node under that name"


def _order(impl: Impl) -> tuple[float, int]:
    return impl.estimate, -impl.target.isa.level
