"""`cpudispatch log --compare`. `describe` makes the JSON document, and `show` prints it as text."""

from collections import Counter

from ..logs.compare import Side, compare
from ..logs.summary import Summary
from .log_report import Document, describe_totals, format_number, show_totals
from .output import print_table, print_text


def describe(before: Summary, after: Summary) -> Document:
    problems = [
        {
            "kind": pair.kind,
            "problem": pair.problem,
            "before": _describe_side(pair.before),
            "after": _describe_side(pair.after),
            "changed_impl": pair.changed_impl,
            "verdict": pair.verdict,
            "ratio": pair.ratio,
            "lost_ms": pair.lost_ms,
        }
        for pair in compare(before, after)
    ]
    return {"before": describe_totals(before), "after": describe_totals(after), "problems": problems}


def _describe_side(side: Side | None) -> Document | None:
    if side is None:
        return None
    tally = side.tally
    return {"impls": side.impl_names, "count": tally.calls, "ms": tally.total_ms, "call_ms": tally.call_ms}


def show(document: Document, top: int) -> None:
    for side in ("before", "after"):
        print_text(side.capitalize(), "bold")
        show_totals(document[side])
        print_text()

    problems = document["problems"]
    verdicts = Counter(entry["verdict"] for entry in problems)
    changed = [entry for entry in problems if entry["changed_impl"]]
    kept = [entry for entry in problems if not entry["changed_impl"]]
    print_text(
        f"Of the problems in both logs, {verdicts['slower']:,} got slower, {verdicts['faster']:,} got faster "
        f"and {verdicts['same']:,} stayed within 10%. {len(changed):,} changed implementation."
    )
    _show_section("Changed implementation", changed, top)
    for verdict, title in (
        ("slower", "Slower on the same implementation"),
        ("faster", "Faster on the same implementation"),
        ("new", "Only after"),
        ("gone", "Only before"),
    ):
        entries = [entry for entry in kept if entry["verdict"] == verdict]
        _show_section(title, sorted(entries, key=lambda entry: -abs(entry["lost_ms"])), top)


def _show_section(title: str, entries: list[Document], top: int) -> None:
    rows = []
    for entry in entries[: top or None]:
        sides = (entry["before"], entry["after"])
        impls = dict.fromkeys(", ".join(side["impls"]) for side in sides if side)
        times = [format_number(side["call_ms"]) if side else "" for side in sides]
        ratio, change = format_number(entry["ratio"]), f"{entry['lost_ms']:+,.3f}"
        rows.append((entry["kind"], " -> ".join(impls), *times, ratio, change, entry["problem"]))
    if rows:
        columns = ("kind", "implementation", ">ms/call before", ">after", ">ratio", ">ms lost", "problem")
        print_table(columns, rows, f"\n{title} ({len(rows):,} of {len(entries):,})")
