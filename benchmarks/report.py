"""Markdown tables of a comparison. `python -m benchmarks.report` makes them again from saved results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from benchmarks import results
from benchmarks.contenders import Settings
from benchmarks.results import CaseResult, Score, SuiteResult, Timing


def describe_settings(settings: Settings, brief: bool = False) -> str:
    """`brief` leaves out what is as the targets have it."""
    words = ["1 thread" if settings.threads == 1 else f"{settings.threads} threads"]
    for is_unusual, unusual, usual in (
        (not settings.channels_last, "channels first", "channels last"),
        (settings.cold, "cold weights", "hot weights"),
        (settings.tuned, "tuned", "untuned"),
    ):
        if is_unusual or not brief:
            words.append(unusual if is_unusual else usual)
    return ", ".join(words)


def _ratio(value: float | None) -> str:
    return f"{value:.2f}×" if value else ""


def _microseconds(timing: Timing | None) -> str:
    if timing is None:
        return "none"
    value = timing.seconds * 1e6
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _failures(case: CaseResult) -> list[str]:
    failed = [timing for timing in case.timings if timing.failure]
    return [" ".join(f"{t.contender} {t.variant} failed: {t.failure}".split()) for t in failed]


def describe_case(case: CaseResult) -> str:
    timings = [case.best(case.subject), case.best(*case.peers)]
    words = [f"{t.contender} ({t.variant}) {_microseconds(t)} µs" for t in timings if t]
    return f"{_ratio(case.ratio):>7}  {case.name}: " + "; ".join(words + _failures(case))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _summary_row(score: Score) -> list[str]:
    figures = []
    for name in ("mean", "worst", "total"):
        measured = _ratio(getattr(score, name)) if score.ratios else "none"
        aim = getattr(score.target, name)
        figures.append(f"{measured} ({aim:.2f})" if aim else measured)
    settings = describe_settings(score.run.settings, brief=True)
    return [score.target.title, settings, str(len(score.ratios)), *figures, score.verdict]


def summary(runs: list[SuiteResult]) -> str:
    """A row for each target and setting, for runs on one CPU."""
    versions = dict.fromkeys(f"{name} {version}" for run in runs for name, version in run.versions.items())
    missing = dict.fromkeys(f"{name} ({reason})" for run in runs for name, reason in run.missing.items())
    header = ["Cases", "Settings", "Count", "Geometric mean", "Worst", "Total time", "Target"]
    parts = [
        f"# {runs[0].cpu}",
        "The fastest peer's time over ours, with the target in brackets.",
        _table(header, map(_summary_row, results.scores(runs))),
        f"Ran: {', '.join(versions)}.",
    ]
    if missing:
        parts.append(f"**Missing:** {'; '.join(missing)}.")
    return "\n\n".join(parts)


def _details(run: SuiteResult) -> Iterator[str]:
    peers = list(dict.fromkeys(peer for case in run.cases for peer in case.peers))
    rows = []
    for case in run.cases:
        ours = case.best(case.subject)
        chosen = [ours.variant, f"{case.flops / ours.seconds / 1e9:.1f}"] if ours else ["failed", ""]
        times = [_microseconds(case.best(name)) for name in (case.subject, *peers)]
        rows.append([case.name, *chosen, *times, _ratio(case.ratio)])
    header = ["Case", "Implementation", "GFLOP/s", "Ours, µs", *(f"{peer}, µs" for peer in peers), "Ratio"]
    yield f"## {run.suite}: {describe_settings(run.settings)}"
    yield _table(header, rows)
    for case in run.cases:
        yield from (f"- {case.name}: `{failure}`" for failure in _failures(case))


def write(runs: list[SuiteResult], output: Path) -> None:
    """Write OUTPUT.md and OUTPUT.svg, and print the summary."""
    from benchmarks import chart  # Matplotlib is slow to load, and no contender's process needs it

    parts = []
    for cpu in dict.fromkeys(run.cpu for run in runs):
        on_cpu = [run for run in runs if run.cpu == cpu]
        parts.append(summary(on_cpu))
        click.echo(parts[-1])
        parts += [part for run in on_cpu for part in _details(run)]
    output.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{output}.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    chart.draw(runs, Path(f"{output}.svg"), label=lambda run: describe_settings(run.settings, brief=True))
    click.echo(f"\nWrote {output}.md and {output}.svg", err=True)


@click.command()
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="benchmarks/results/report",
    show_default=True,
    help="Write OUTPUT.md and OUTPUT.svg.",
)
def main(files: tuple[Path, ...], output: Path) -> None:
    """Make the tables and the chart from saved JSON. Of two like runs, the later file's is kept."""
    try:
        runs = {(run.cpu, run.suite, run.settings): run for path in files for run in results.load(path)}
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    write(list(runs.values()), output)


if __name__ == "__main__":
    main()
