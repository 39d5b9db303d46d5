"""What deserves a look in a log, ranked by the time at stake. Each rule is one function."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from ..impl_type import ImplDescType
from .events import Execution
from .rebuild import impl_type_of, problem_name, tensor_of
from .summary import Executions, Summary, Tally, group, total, total_of

# The share of all time from which reorders, or look-ups in oneDNN's cache, are worth a finding.
_LARGE_SHARE = 0.15
# Two layers of a network are often alike, so being created twice means nothing.
_AGAIN_AND_AGAIN = 3
_DETAILS_SHOWN = 5

# The x86 tiers, lowest first, each with the way that a header spells it.
_TIERS = {
    "sse42": r"SSE ?4",
    "avx": r"AVX",
    "avx2": r"AVX2",
    "avx512": r"AVX[- ]?(?:512|10)",
    "amx": r"AMX",
}
_AMX_TYPES = ("bf16", "s8", "u8")


@dataclass(frozen=True)
class Finding:
    """`rule` is a fixed name for programs. `time_ms` is what the work took, and so the most to gain."""

    rule: str
    time_ms: float
    title: str
    advice: str
    details: list[str]


def find(summary: Summary) -> list[Finding]:
    rules = (_slow_code, _below_isa, _reorders, _creations, _refusals, _diagnostics)
    return sorted((finding for rule in rules for finding in rule(summary)), key=lambda f: -f.time_ms)


def isa_of(call: Execution) -> str:
    """The instruction set that an implementation is named for."""
    return _isa_named(call.impl_name, impl_type_of(call))


@lru_cache(maxsize=1024)
def _isa_named(impl_name: str, flags: ImplDescType) -> str:
    for tier in reversed(_TIERS):
        if ImplDescType[tier] in flags:
            return tier
    if other := re.search(r"sve_?\d*|asimd|acl|rvv|kleidiai|mlas|blas|uni", impl_name):
        return other[0]
    return "reference" if ImplDescType.ref in flags else "not named"


def _shortened(lines: list[str]) -> list[str]:
    hidden = len(lines) - _DETAILS_SHOWN
    return lines if hidden <= 1 else [*lines[:_DETAILS_SHOWN], f"and {hidden} more"]


def _cost(tally: Tally) -> str:
    return f"{tally.total_ms:.3f} ms in {tally.calls:,} call{'s' * (tally.calls != 1)}"


def _problem_lines(summary: Summary, executions: Executions) -> list[str]:
    """The costliest problems, each with oneDNN's reasons for not using another kernel."""
    problems = list(group(executions, problem_name).items())
    lines = []
    for name, members in problems[:_DETAILS_SHOWN]:
        lines.append(f"{name}: {_cost(total_of(members))}")
        reasons = {
            f"  not {refusal.candidate}: {refusal.reason}": None
            for call, _ in members
            for refusal in summary.refusals_of.get((call.kind, call.problem, call.propagation), ())
        }
        lines += reasons
    if len(problems) > _DETAILS_SHOWN:
        lines.append(f"and {len(problems) - _DETAILS_SHOWN} more")
    return lines


def _slow_code_rule(call: Execution) -> str:
    """Reference code is routine for a concat or a reorder, and GEMM is what a product should run on."""
    flags = impl_type_of(call)
    if call.multiplies and ImplDescType.ref in flags:
        return "reference"
    if call.is_convolution and ImplDescType.gemm in flags and "indirect" not in call.impl_name:
        return "im2col"
    return ""


def _slow_code(summary: Summary) -> Iterator[Finding]:
    suspects = [(call, tally) for call, tally in summary.executions() if _slow_code_rule(call)]
    groups = group(suspects, lambda call: (_slow_code_rule(call), call.kind, call.impl_name))
    for (rule, kind, impl_name), members in groups.items():
        if rule == "reference":
            title = f"{kind} ran on reference code ({impl_name})"
            advice = "No optimised kernel took it. Look at its data types, layouts and post-ops."
        else:
            title = f"{kind} ran on im2col and GEMM ({impl_name})"
            advice = "No direct kernel took it. Channels-last tensors often get one."
        if not summary.refusals and members[0][0].problem:
            advice += " With ONEDNN_VERBOSE=all, recent releases log why."
        yield Finding(rule, total_of(members).total_ms, title, advice, _problem_lines(summary, members))


def _best_tier(call: Execution, available: str) -> str:
    """The highest tier that the text `available` names and `call` could use; empty off x86."""
    tiers = [tier for tier, spelling in _TIERS.items() if re.search(spelling, available, re.IGNORECASE)]
    if "amx" in tiers:
        is_dense = call.multiplies and ImplDescType._dw not in impl_type_of(call)
        if not (is_dense and tensor_of(call, "src").dtype in _AMX_TYPES):
            return "avx512"
    return tiers[-1] if tiers else ""


def _is_below(call: Execution, best: str) -> bool:
    isa = isa_of(call)
    # AVX2 adds nothing for a kernel that does not multiply, so many releases have only an AVX one.
    if (isa, best) == ("avx", "avx2") and not call.multiplies:
        return False
    order = list(_TIERS)
    return isa in order and best in order and order.index(isa) < order.index(best)


def _below_isa(summary: Summary) -> Iterator[Finding]:
    below: dict[tuple[str, str, str], Executions] = defaultdict(list)
    for run in summary.runs:
        executions = [(call, tally) for call, tally in run.executions.items() if call.on_cpu]
        # Without a header, the kernels that ran still prove what the CPU has.
        available = run.announced_isa or " ".join({isa_of(call) for call, _ in executions})
        evidence = "the header announces" if run.announced_isa else "other kernels use"
        for call, tally in executions:
            best = _best_tier(call, available)
            if _is_below(call, best) and (run.announced_isa or call.multiplies):
                below[call.kind, call.impl_name, f"the {best} that {evidence}"].append((call, tally))

    for (kind, impl_name, better), members in below.items():
        yield Finding(
            "below_isa",
            total_of(members).total_ms,
            f"{kind} ran on {impl_name}, below {better}",
            "Look for a cap such as ONEDNN_MAX_CPU_ISA, a narrow blocked layout, or few channels.",
            _problem_lines(summary, members),
        )


def _reorder_name(call: Execution) -> str:
    if not call.tensors:
        return problem_name(call)
    ends = (tensor_of(call, "src"), tensor_of(call, "dst"))
    return f"{call.problem}, " + " to ".join(f"{end.dtype} {end.layout}" for end in ends)


def _reorders(summary: Summary) -> Iterator[Finding]:
    executions = summary.executions()
    reorders = [(call, tally) for call, tally in executions if call.kind.lower() == "reorder"]
    time_ms, all_ms = total_of(reorders).total_ms, total_of(executions).total_ms
    if time_ms and time_ms >= _LARGE_SHARE * all_ms:
        lines = [f"{name}: {_cost(total_of(some))}" for name, some in group(reorders, _reorder_name).items()]
        yield Finding(
            "reorders",
            time_ms,
            f"reorders take {time_ms / all_ms:.0%} of the time",
            "Keep one layout from layer to layer, and pack weights once, ahead of the calls.",
            _shortened(lines),
        )


def _creations(summary: Summary) -> Iterator[Finding]:
    repeated = [item for item in summary.creations.items() if item[1].calls >= _AGAIN_AND_AGAIN]
    all_ms = total_of(summary.executions()).total_ms
    for from_cache in (False, True):
        members = [(c.call, tally) for c, tally in repeated if c.from_cache == from_cache and c.call.on_cpu]
        cost = total(tally for _, tally in members)
        if from_cache:
            time_ms = cost.total_ms
            title = "primitives are created again and again, from oneDNN's cache"
            advice = "Even a cache hit takes time. Keep the primitives between calls."
        else:
            time_ms = max(cost.total_ms - cost.first_ms, 0.0)
            title = "primitives are created again and again"
            advice = "Keep the primitives between calls, or raise ONEDNN_PRIMITIVE_CACHE_CAPACITY."
        if members and (not from_cache or time_ms >= _LARGE_SHARE * all_ms):
            groups = group(members, lambda call: f"{call.kind} {problem_name(call)}")
            lines = [f"{name}: {_cost(total_of(some))}" for name, some in groups.items()]
            yield Finding("recreated", time_ms, title, advice, _shortened(lines))


def _refusals(summary: Summary) -> Iterator[Finding]:
    """Refusals cost nothing in themselves. Those that led to a slow kernel also stand under its finding."""
    counts: Counter[tuple[str, str]] = Counter()
    for refusal, count in summary.refusals.items():
        counts[refusal.kind, refusal.reason] += count
    if counts:
        ranked = sorted(counts, key=lambda key: (not Execution("cpu", key[0], "").multiplies, -counts[key]))
        yield Finding(
            "refusals",
            0.0,
            f"oneDNN's reasons for passing kernels over ({counts.total():,} in all)",
            "That is routine where a fast kernel ran in the end.",
            [
                f"{kind}: {reason} ({counts[kind, reason]:,}x)"
                for kind, reason in ranked[: 4 * _DETAILS_SHOWN]
            ],
        )


def _diagnostics(summary: Summary) -> Iterator[Finding]:
    if summary.diagnostics:
        yield Finding(
            "diagnostics",
            0.0,
            "oneDNN rejected a problem, or printed an error or a warning",
            "The program may have done that work elsewhere, where the log does not see it.",
            _shortened([f"{text} ({count:,}x)" for text, count in summary.diagnostics.most_common()]),
        )
