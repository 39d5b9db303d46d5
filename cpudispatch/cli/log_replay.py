"""`cpudispatch log --replay`. `describe` makes the JSON document, and `show` prints it as text."""

import sys
from contextlib import redirect_stdout

from ..logs.rebuild import problem_name
from ..logs.replay import Replay, replay
from ..logs.summary import Summary, total_of
from ..machine.cpu import detect_cpu
from ..machine.threads import get_num_threads
from ..problem.descriptor import node_key
from .log_report import Document, format_number
from .output import print_table, print_text


def describe(summary: Summary) -> Document:
    isa, threads = detect_cpu().isa, get_num_threads()
    warning = (
        f"The log may come from another machine, with other threads and load. This one has {isa}, and ran "
        f"{threads} thread(s) with warm caches and no bias. A problem that was logged once may include "
        "one-off work. The two times are no benchmark."
    )
    # Whoever has just made a log may still have CPUDISPATCH_VERBOSE set. Its lines are not our report.
    with redirect_stdout(sys.stderr):
        problems = [_describe_replay(result) for result in replay(summary)]
    return {"warning": warning, "isa": isa, "threads": threads, "problems": problems}


def _describe_replay(result: Replay) -> Document:
    call, tally = result.logged[0][0], total_of(result.logged)
    return {
        "kind": call.kind,
        "problem": problem_name(call),
        "node": node_key(result.node) if result.node else None,
        "count": tally.calls,
        "logged_impl": call.impl_name,
        "logged_ms": tally.call_ms,
        "impl": result.impl_name or None,
        "ms": result.call_ms,
        "post_ops_left_out": result.post_ops_left_out,
        "skipped": result.skipped or None,
    }


def show(document: Document) -> None:
    if not document["problems"]:
        print_text(
            "\nNothing to replay: that needs convolutions or products with their shapes, "
            "which OpenVINO's counters never have."
        )
        return

    replayed = [entry for entry in document["problems"] if not entry["skipped"]]
    if replayed:
        columns = (">calls", "logged", ">ms/call", "ours", ">ms/call", ">logged/ours", "problem")
        print_table(columns, map(_row, replayed), "\nReplay")
        logged, ours = (sum(e[key] * e["count"] for e in replayed) for key in ("logged_ms", "ms"))
        print_text(f"All their calls, at these times: {logged:,.3f} ms logged, {ours:,.3f} ms ours.")
        print_text(f"Warning: {document['warning']}", "yellow")
    for entry in document["problems"]:
        if entry["skipped"]:
            print_text(f"Skipped {entry['kind']} {entry['problem']}: {entry['skipped']}", "yellow")


def _row(entry: Document) -> tuple[str, ...]:
    left_out = "+".join(entry["post_ops_left_out"])
    return (
        f"{entry['count']:,}",
        entry["logged_impl"] or entry["kind"],
        format_number(entry["logged_ms"]),
        entry["impl"],
        format_number(entry["ms"]),
        format_number(entry["logged_ms"] / entry["ms"]),
        entry["node"] + (f" (without {left_out})" if left_out else ""),
    )
