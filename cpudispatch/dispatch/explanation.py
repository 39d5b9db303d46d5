"""`explain`: a node's ranking and every refusal, for people and as JSON."""

from dataclasses import dataclass
from typing import Any

from ..kernels.family import LAST_RESORT
from ..machine.isa import ISAS
from ..problem import Node
from .impl import Impl
from .names import ANY_NUMBA, Priority, parse_priority
from .selection import ranking_for


@dataclass(frozen=True, repr=False)
class Explanation:
    """Why a node gets the implementation that it gets. Print it."""

    node: Node
    ranking: list[Impl]
    refusals: dict[str, str]  # the reason, by implementation name
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        """The same as plain data."""
        ranking = [
            {
                "name": impl.name,
                "arithmetic": impl.arithmetic,
                "source": impl.source,
                "estimate_ms": _milliseconds(impl),
                "plan": str(impl.plan),
            }
            for impl in self.ranking
        ]
        refusals = [{"name": name, "reason": reason} for name, reason in self.refusals.items()]
        return {"node": repr(self.node), "ranking": ranking, "refusals": refusals, "notes": self.notes}

    def __str__(self) -> str:
        best, width = self.ranking[0], max(len(impl.name) for impl in self.ranking)
        lines = [f"{self.node.label} runs on {best.name} (by {best.source})", repr(self.node), "", "Ranking:"]
        for place, impl in enumerate(self.ranking, 1):
            milliseconds = _milliseconds(impl)
            how = f"{impl.arithmetic:7}  {impl.source:8}"
            time = "last resort" if milliseconds is None else f"{milliseconds:.3f} ms"
            if not impl.family.is_default(self.node, impl.target) and impl.source == "estimate":
                how, time = f"{impl.arithmetic:7}  if asked", "no estimate" if milliseconds is None else time
            lines.append(f"{place:4}. {impl.name:{width}}  {how}  {time:>12}  {impl.plan}")
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.refusals.items():
            by_reason.setdefault(reason, []).append(name)
        if by_reason:
            lines += [
                "",
                "Refused:",
                *(f"      {', '.join(names)}: {why}" for why, names in by_reason.items()),
            ]
        if self.notes:
            lines += ["", *(f"Note: {note}" for note in self.notes)]
        return "\n".join(lines)

    __repr__ = __str__

    def __contains__(self, text: str) -> bool:
        return text in str(self)


def _milliseconds(impl: Impl) -> float | None:
    return impl.estimate * 1e3 if impl.estimate < LAST_RESORT else None


def explain(node: Node, *, priority: Priority = None, max_isa: str | None = None) -> Explanation:
    """Return the ranking for a node, and the reason why each other implementation cannot run it.

    >>> import cpudispatch as cd
    >>> explain(cd.ConvNode((1, 8, 9, 9), (8, 8, 3, 3), stride=2)).refusals["jit_uni_winograd"]
    'needs stride 1, got (2, 2)'
    """
    ranking = ranking_for(node, max_isa)
    impls = list(ranking.in_order(priority))
    isas = [isa for isa in ISAS.values() if isa.triple is None]  # those of this architecture
    known = [family.impl_name(node, isa) for family in ranking.families for isa in isas]
    ranked = {impl.name for impl in impls} | ({ANY_NUMBA} if ranking.named(ANY_NUMBA) else set())
    refused = [name for name in dict.fromkeys(parse_priority(priority) + known) if name not in ranked]
    refusals = {name: ranking.why_not(name) for name in refused}
    best = impls[0]
    notes = best.family.remarks(node, best.plan, best.target)
    if (other := ranking.for_any_length(best)) is not best:
        notes.append(
            f"a model whose lengths vary takes {other.name} ({other.plan}), to pack its weights once"
        )
    return Explanation(node, impls, refusals, [*notes, *ranking.unused])
