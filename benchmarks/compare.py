"""`python -m benchmarks.compare`: runs cpudispatch beside its peers, and writes JSON, tables and a chart."""

from __future__ import annotations

import itertools
import os
import tempfile
from pathlib import Path

import click

from benchmarks import report, results
from benchmarks.contenders import Settings
from benchmarks.contest import Contest
from benchmarks.results import SuiteResult
from benchmarks.suites import SUITES, Case
from cpudispatch.machine.cpu import cpu_brand, detect_cpu


def _describe_cpu() -> str:
    cpu = detect_cpu()
    return f"{cpu_brand()} ({cpu.hw_id}, {cpu.isa})"


def _cases(suite: str, channels_last: bool, pattern: str) -> list[Case]:
    def plain(text: str) -> str:
        return text.lower().replace("×", "x")

    return [case for case in SUITES[suite](channels_last) if plain(pattern) in plain(case.name)]


def _run_suite(contest: Contest, suite: str, pattern: str, cpu: str) -> SuiteResult:
    cases = _cases(suite, contest.settings.channels_last, pattern)
    click.echo(f"{suite}: {report.describe_settings(contest.settings)}", err=True)
    found = []
    for case in cases:
        found.append(contest.run(case))
        click.echo(f"  {report.describe_case(found[-1])}", err=True)

    names = {name for case in cases for name in (case.subject, *case.peers)}
    versions = {name.split("-")[0]: version for name, version in contest.versions.items() if name in names}
    missing = {name: reason for name, reason in contest.missing.items() if name in names}
    left_out = len(_cases(suite, contest.settings.channels_last, "")) - len(cases)
    return SuiteResult(suite, cpu, contest.settings, versions, missing, found, left_out)


@click.command(epilog=f"Suites (all by default): {', '.join(SUITES)}.")
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)), metavar="[SUITE]...")
@click.option("-t", "--threads", multiple=True, type=click.IntRange(1), help="Repeatable. [default: 1 and 2]")
@click.option("--layout", type=click.Choice(["last", "first"]), default="last", help="Where our channels go.")
@click.option("--cold", is_flag=True, help="Push the weights out of the cache before each call.")
@click.option("--tuned", is_flag=True, help="Run cd.tune on each problem first, with a temporary store.")
@click.option("-k", "--filter", "pattern", default="", help="Only cases whose name contains this.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="benchmarks/results/compare",
    show_default=True,
    help="Write OUTPUT.json, OUTPUT.md and OUTPUT.svg.",
)
def main(
    suites: tuple[str, ...],
    threads: tuple[int, ...],
    layout: str,
    cold: bool,
    tuned: bool,
    pattern: str,
    rounds: int,
    output: Path,
) -> None:
    """Time cpudispatch beside its peers. The exit status is 1 if it failed on a case."""
    channels_last = layout == "last"
    chosen = [suite for suite in dict.fromkeys(suites or SUITES) if _cases(suite, channels_last, pattern)]
    if not chosen:
        raise click.UsageError(f"no case has {pattern!r} in its name")
    output.parent.mkdir(parents=True, exist_ok=True)
    cpu = _describe_cpu()

    runs: list[SuiteResult] = []
    for count in dict.fromkeys(threads or (1, min(2, detect_cpu().cores))):
        settings = Settings(count, channels_last, cold, tuned)
        with tempfile.TemporaryDirectory() as folder, Contest(settings, rounds) as contest:
            os.environ["CPUDISPATCH_TUNING_FILE"] = str(Path(folder, "tuning.json"))
            for suite in chosen:
                runs.append(_run_suite(contest, suite, pattern, cpu))
                results.save(runs, Path(f"{output}.json"))  # now, so that Ctrl-C loses one suite at most

    report.write(runs, output)
    cases = itertools.chain.from_iterable(run.cases for run in runs)
    if not all(case.best(case.subject) for case in cases):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
