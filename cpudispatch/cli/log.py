"""`cpudispatch log`: reads the files, then reports, compares or replays."""

import sys

import click

from ..errors import ArgumentError
from ..logs.summary import HOW_TO_LOG, Summary
from . import log_compare, log_report
from .kernels import kernels_option
from .output import json_option, print_json


@click.command("log")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--compare", is_flag=True, help="Put two logs side by side, matched by problem.")
@click.option("--replay", is_flag=True, help="Run each distinct problem on our kernels.")
@click.option(
    "--top",
    type=click.IntRange(min=0),
    default=15,
    show_default=True,
    help="Problems to list; 0 for all. JSON has all.",
)
@kernels_option
@json_option
def command(files: tuple[str, ...], compare: bool, replay: bool, top: int, as_json: bool) -> None:
    """Report on oneDNN and OpenVINO logs: what ran, and what was slow.

    Several files are added up. The file - is standard input.
    """
    if compare:
        if len(files) != 2:
            raise click.UsageError(f"--compare takes two logs, before and after; got {len(files)}")
        if replay:
            raise click.UsageError("--compare and --replay cannot be combined")
        document = log_compare.describe(_summarise(files[:1]), _summarise(files[1:]))
        if as_json:
            print_json(document)
        else:
            log_compare.show(document, top)
        return

    summary = _summarise(files)
    document = log_report.describe(summary)
    if not as_json:
        log_report.show(document, top)
    if replay:
        from . import log_replay  # only this needs the compiler

        document["replay"] = log_replay.describe(summary)
        if not as_json:
            log_replay.show(document["replay"])
    if as_json:
        print_json(document)


def _summarise(files: tuple[str, ...]) -> Summary:
    summary = Summary()
    for file in files:
        if file == "-":
            summary.add(sys.stdin.buffer, "standard input")
        else:
            summary.add(file, click.format_filename(file))
    if not any(log.has_records for log in summary.files):
        names = ", ".join(log.name for log in summary.files)
        raise ArgumentError(f"no oneDNN or OpenVINO records in {names}. {HOW_TO_LOG}")
    return summary
