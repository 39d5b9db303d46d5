"""The command line. Each command is a module with a click command named `command`, loaded on demand."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import click

from ..base.text import printable
from ..base.version import __version__
from ..errors import Error

COMMANDS = ("info", "parse", "explain", "bench", "tune", "run", "exec", "log", "cache")

BAD_INPUT = 2
INTERRUPTED = 130


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def group() -> None:
    """Pick and run the fastest convolution or matrix product for this CPU."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit. Bad input is one line on standard error and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the locale cannot spell
    try:
        status = group.main(arguments, "cpudispatch", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = BAD_INPUT
    except click.Abort:
        status = INTERRUPTED
    except click.ClickException as error:
        status = _report(error.format_message())
    except (Error, OSError) as error:
        status = _report(str(error))
    except MemoryError as error:
        status = _report(f"not enough memory. {error}")
    if callable(status):  # the user's program, whose errors are not ours to shorten
        status()
    sys.exit(status if isinstance(status, int) else 0)


def _report(message: str) -> int:
    click.echo(f"cpudispatch: error: {printable(' '.join(message.splitlines()))}", err=True)
    return BAD_INPUT
