"""Which implementations can run a node, and in what order: priority, tuned, table, then estimate."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import lru_cache

from ..base import remembered
from ..errors import ArgumentTypeError
from ..impl_type import ImplDescType
from ..kernels.candidates import by_estimate, ranked, refusal, revived
from ..kernels.family import LAST_RESORT, Family, Target
from ..kernels.key import Key
from ..machine.costs import costs_for
from ..machine.cpu import detect_cpu, usable_isas
from ..machine.isa import ISAS, Isa
from ..machine.threads import get_num_threads
from ..problem import Convolution, Node
from ..tuning.lookup import Choice, stored_choices
from .impl import Impl
from .names import ANY_NUMBA, Priority, parse_priority
from .registry import families

_USUAL_LENGTH = 448  # of a sequence
_MAX_COST_OF_SHARING = 1.6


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
        self.node, self._max_isa = node, max_isa
        self.targets = [target_for(isa) for isa in usable_isas(max_isa)]
        self.families = families(node)
        self.unused: list[str] = []  # stored results that do not fit, and why
        self._required = Key.of(node)
        self._stored: list[Impl] | None = None

    def refusal(self, family: Family, target: Target) -> str | None:
        """Why a family cannot run the node, or None."""
        return refusal(family, self.node, target, self._required)

    def runnable(self, only: Callable[[Family, Isa], bool] | None = None) -> Iterator[tuple[Family, Target]]:
        """Each family that can run the node, once for every instruction set that it has code for."""
        for family in self.families:
            for target in self.targets if family.is_native else self.targets[:1]:
                if (only is None or only(family, target.isa)) and self.refusal(family, target) is None:
                    yield family, target

    def in_order(self, priority: Priority) -> Iterator[Impl]:
        """One implementation per name, best first."""
        seen = set()
        for impl in self._with_repeats(parse_priority(priority)):
            if impl.name not in seen:
                seen.add(impl.name)
                yield impl

    def for_any_length(self, best: Impl) -> Impl:
        """What takes the place of `best` where the length of a sequence changes from call to call.

        Lengths span many buckets, which should share one copy of the packed weights. So a layer takes the
        format that is best at a usual length, unless that is much slower at this one.
        """
        node = self.node
        if not (isinstance(node, Convolution) and node.rank == 1 and node.constant_weights):
            return best
        needed = node.dilation[0] * node.kernel_size[0] + node.is_transposed * sum(node.padding[0])
        if best.source != "estimate" or needed >= _USUAL_LENGTH:
            return best
        channels = node.in_channels
        shape = (1, _USUAL_LENGTH, channels) if node.channels_last else (1, channels, _USUAL_LENGTH)
        ranking = Ranking(node.with_options(input_shape=shape), self._max_isa)
        settings = (*ranking.targets, *ranking.families, remembered.generation)
        usual = next(iter(ranking.stored()), None) or _best_estimated(ranking.node, self._max_isa, settings)
        if (wanted := usual.weight_format) in (None, best.weight_format):
            return best
        impls = (Impl(node, *each) for each in ranked([usual.family], node, usual.target))
        found = next((impl for impl in impls if impl.weight_format == wanted), best)
        return found if found.estimate <= _MAX_COST_OF_SHARING * best.estimate else best

    def _answers_to(self, name: str, family: Family, isa: Isa) -> bool:
        if name == ANY_NUMBA:
            return bool(family.flags & ImplDescType.numba)
        return family.impl_name(self.node, isa) == name

    def named(self, name: str) -> Impl | None:
        """The best implementation with this name, as `names.as_name` spells it."""
        stored = [impl for impl in self.stored() if self._answers_to(name, impl.family, impl.target.isa)]
        found: dict[Family, Target] = {}
        for family, target in self.runnable(lambda family, isa: self._answers_to(name, family, isa)):
            found.setdefault(family, target)
        estimated = sorted((self._best_plan(*pair) for pair in found.items()), key=_order)
        if name == ANY_NUMBA:  # which does not ask for a kernel that has no estimate
            estimated = [impl for impl in estimated if impl.estimate < LAST_RESORT]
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

    def why_not(self, name: str) -> str:
        """Why no implementation with this name can run the node."""
        usable = {target.isa.name: target for target in self.targets}
        # Of families that share a name, the one for this node's type has the more telling reason.
        families = sorted(self.families, key=lambda family: not self._required.types <= family.key.types)
        for isa in (*(target.isa for target in self.targets), *ISAS.values()):
            for family in families:
                if self._answers_to(name, family, isa):
                    if family.is_native and isa.name not in usable:
                        return f"needs {isa.name}, but this CPU and max_isa allow {', '.join(usable)}"
                    if reason := self.refusal(family, usable.get(isa.name, self.targets[0])):
                        return reason
        return f"there is no such implementation for a {type(self.node).__name__}"

    def _with_repeats(self, priority: list[str]) -> Iterator[Impl]:
        for name in priority:
            if impl := self.named(name):
                yield dataclasses.replace(impl, source="priority")
        yield from self.stored()

        # The same family on a lower instruction set is never faster, so the best of all is among the
        # families' first candidates, and the rest is estimated only for a caller that reads on.
        firsts: dict[Family, Impl] = {}
        for family in self.families:
            # Most families do not depend on the instruction set for whether they can run.
            targets = self.targets if family.key.isas else self.targets[:1]
            target = next((target for target in targets if self.refusal(family, target) is None), None)
            if target is not None and family.is_default(self.node, target):
                firsts[family] = self._best_plan(family, target)
        best = min(firsts.values(), key=_order)
        yield best
        impls = []
        for family, target in self.runnable():
            impl = self._best_plan(family, target)
            floor = firsts.get(family, best).estimate
            impls.append(
                dataclasses.replace(impl, estimate=max(impl.estimate, floor if floor < math.inf else 0))
            )
        yield from sorted(impls, key=_order)

    def _best_plan(self, family: Family, target: Target) -> Impl:
        return Impl(self.node, *by_estimate(family, self.node, target)[0])

    def _revive(self, choice: Choice) -> Impl | str:
        for family, target in self.runnable(lambda family, _: family.name == choice.family):
            if family.impl_name(self.node, target.isa) == choice.impl_name:
                found = revived(family, self.node, target, choice.plan)
                return found if isinstance(found, str) else Impl(self.node, *found, choice.source)
        return f"no family {choice.family!r} runs this node under that name"


@lru_cache(maxsize=256)
def _best_estimated(node: Node, max_isa: str | None, settings: tuple[object, ...]) -> Impl:
    """For a node with no stored choice, which every bucket of a model asks about."""
    return next(Ranking(node, max_isa).in_order(None))


def _order(impl: Impl) -> tuple[float, int]:
    return impl.estimate, -impl.target.isa.level
