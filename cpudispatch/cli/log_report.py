"""The report of `cpudispatch log`. `describe` makes the JSON document, and `show` prints it as text."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ..base.text import printable
from ..logs import events
from ..logs.events import Execution
from ..logs.findings import find, isa_of
from ..logs.rebuild import flops_of, problem_name
from ..logs.summary import HOW_TO_LOG, Executions, Summary, Tally, group, total, total_of
from .output import print_table, print_text

Document = dict[str, Any]

_APART = {
    "gpu": "GPU executions",
    "creation": "creations of primitives",
    events.NESTED_CREATION.name: "creations inside other creations",
    events.GRAPH.name: "graph partitions (their primitives are counted)",
    events.MICRO_KERNEL.name: "micro-kernel calls",
    events.EXTERNAL.name: "kernels of another library, inside primitives",
    events.NOT_RUN.name: "layers fused away or not run",
}


def describe(summary: Summary) -> Document:
    executions, on_gpu = summary.executions(), summary.executions(on_cpu=False)
    apart = {"gpu": total_of(on_gpu), "creation": total(summary.creations.values())}
    apart |= {aside.name: tally for aside, tally in summary.asides.items()}
    problems = group(executions, lambda call: (problem_name(call), flops_of(call), call.kind, call.impl_name))
    return describe_totals(summary) | {
        "findings": [asdict(finding) for finding in find(summary)],
        "kinds": _totals_by(executions, lambda call: call.kind),
        "impls": _totals_by(executions, lambda call: call.impl_name),
        "isas": _totals_by(executions, isa_of),
        "problems": [_describe_problem(*key, total_of(members)) for key, members in problems.items()],
        "gpu": _totals_by(on_gpu, lambda call: f"{call.kind} {call.impl_name}"),
        "apart": {name: _count_and_ms(tally) for name, tally in apart.items() if tally.calls},
        "refusals": [asdict(refusal) | {"count": count} for refusal, count in summary.refusals.items()],
    }


def describe_totals(summary: Summary) -> Document:
    everything = total_of(summary.executions())
    return {
        "files": [asdict(log) for log in summary.files],
        "executed": everything.calls,
        "total_ms": everything.total_ms,
        "incomplete": sum(log.incomplete for log in summary.files),
    }


def _count_and_ms(tally: Tally) -> Document:
    return {"count": tally.calls, "ms": tally.total_ms}


def _totals_by(executions: Executions, key: Callable[[Execution], str]) -> Document:
    return {name: _count_and_ms(total_of(members)) for name, members in group(executions, key).items()}


def _describe_problem(problem: str, flops: int | None, kind: str, impl_name: str, tally: Tally) -> Document:
    return {
        "kind": kind,
        "problem": problem,
        "impl": impl_name,
        **_count_and_ms(tally),
        "call_ms": tally.call_ms,
        "gflops": flops / tally.call_ms / 1e6 if flops and tally.call_ms else None,
    }


def show(document: Document, top: int) -> None:
    show_totals(document)
    for name, totals in document["apart"].items():
        time = f", {totals['ms']:,.3f} ms" if totals["ms"] else ""
        print_text(f"Kept apart, {_APART[name]}: {totals['count']:,}{time}")
    if not document["executed"] and not document["gpu"]:
        print_text(f"Nothing was executed. {HOW_TO_LOG}")

    _show_findings(document)
    _show_totals_by("kind", document["kinds"])
    _show_totals_by("implementation", document["impls"])
    _show_totals_by("ISA", document["isas"])
    _show_problems(document["problems"], top)
    _show_totals_by("GPU kernel", document["gpu"])


def show_totals(document: Document) -> None:
    for log in document["files"]:
        facts = [
            f"{value} thread(s)" if fact == "threads" else value for fact, value in log["header"].items()
        ]
        absent = "no header" if log["has_records"] else f"no records. {HOW_TO_LOG}"
        print_text(f"{log['name']}: {', '.join(facts) or absent}", "bold")
        if log["incomplete"]:
            lines = ", ".join(map(str, log["incomplete_lines"]))
            more = ", ..." if log["incomplete"] > len(log["incomplete_lines"]) else ""
            print_text(f"Incomplete records, left out: {log['incomplete']:,} (line {lines}{more})", "yellow")
    print_text(f"Executed on the CPU: {document['executed']:,}, in {document['total_ms']:,.3f} ms")


def _show_findings(document: Document) -> None:
    if document["findings"]:
        print_text("\nFindings, by the time at stake", "bold")
    elif document["executed"]:
        print_text("\nNo findings.")
    for rank, finding in enumerate(document["findings"], 1):
        time = f"{finding['time_ms']:,.3f} ms: " if finding["time_ms"] else ""
        print_text(f"{rank}. {time}{printable(finding['title'])}", "yellow")
        print_text(
            "\n".join(
                [f"   {finding['advice']}", *(f"     {printable(line)}" for line in finding["details"])]
            )
        )


def _show_totals_by(heading: str, totals: Document) -> None:
    all_ms = sum(entry["ms"] for entry in totals.values())
    rows = [
        (name or "(none)", f"{entry['count']:,}", f"{entry['ms']:,.3f}", f"{entry['ms'] / (all_ms or 1):.1%}")
        for name, entry in totals.items()
    ]
    if rows:
        print_table((heading, ">calls", ">ms", ">share"), rows, f"\nBy {heading}")


def _show_problems(problems: list[Document], top: int) -> None:
    rows = [
        (
            entry["kind"],
            entry["impl"],
            f"{entry['count']:,}",
            f"{entry['ms']:,.3f}",
            format_number(entry["call_ms"]),
            format_number(entry["gflops"]),
            entry["problem"],
        )
        for entry in problems[: top or None]
    ]
    if rows:
        columns = ("kind", "implementation", ">calls", ">ms", ">ms/call", ">GFLOP/s", "problem")
        print_table(columns, rows, f"\nCostliest problems ({len(rows):,} of {len(problems):,})")
        print_text(
            "ms/call and GFLOP/s leave out a first call if others follow: it can include one-off work."
        )


def format_number(value: float | None) -> str:
    """Three significant digits, or more where an exponent would be needed."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 999 else f"{value:.3g}"
