"""Printing, for all commands. Whatever goes through here is shown as text, never as markup or escapes."""

import json
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any, TypeVar

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..base.text import printable

# Output that goes to a file or a pipe is never folded, so that it can be searched.
_UNLIMITED_WIDTH = 10_000

_Item = TypeVar("_Item")


def _reserve_stdout(context: click.Context, _: click.Parameter, as_json: bool) -> bool:
    """Beside JSON, anything else that is printed, such as the verbose log, goes to standard error."""
    if as_json:
        context.meta["json_file"] = sys.stdout
        context.with_resource(redirect_stdout(sys.stderr))
    return as_json


json_option = click.option(
    "--json", "as_json", is_flag=True, callback=_reserve_stdout, help="Print JSON instead of text."
)


def console(stderr: bool = False) -> Console:
    """A rich console with markup, emoji and highlighting off."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = shutil.get_terminal_size().columns if is_terminal else _UNLIMITED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_text(text: object = "", style: str = "", stderr: bool = False) -> None:
    """Print one or more lines in a rich style, such as "bold"."""
    lines = "\n".join(map(printable, str(text).split("\n")))
    console(stderr).print(Text(lines, style), soft_wrap=True)


def print_json(value: Any) -> None:
    """Print the one JSON document that is all of a command's standard output."""
    click.echo(json.dumps(value, indent=2), click.get_current_context().meta["json_file"])


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print a table. A column whose heading starts with ">" holds numbers, and is set to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in columns:
        numeric = heading.startswith(">")
        heading = printable(heading.removeprefix(">"))
        table.add_column(
            Text(heading), justify="right" if numeric else "left", overflow="fold", no_wrap=numeric
        )
    for row in rows:
        table.add_row(*(Text("" if cell is None else printable(cell)) for cell in row))
    if title:
        print_text(title, "bold")
    screen = console()
    # rich pads every line to the table's width.
    with screen.capture() as capture:
        screen.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def progress(items: Sequence[_Item], description: str) -> Iterator[_Item]:
    """Yield the items, with a progress bar on standard error if that is a terminal."""
    from rich.progress import Progress

    screen = console(stderr=True)
    if not screen.is_terminal:  # where even a disabled bar of rich 13 prints an empty line
        yield from items
        return
    # No thread redraws it, since that would disturb whatever is being timed.
    with Progress(console=screen, auto_refresh=False, transient=True, redirect_stderr=False) as bar:
        task = bar.add_task(description, total=len(items))
        for item in items:
            bar.refresh()
            yield item
            bar.advance(task)


def format_bytes(count: float) -> str:
    """A size in the largest binary unit that it fills."""
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"
