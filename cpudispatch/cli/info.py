"""`cpudispatch info`: the CPU, the settings, the versions and the files in use."""

import click

from ..functional.config import describe_config, format_config
from .output import json_option, print_json, print_text


@click.command()
@json_option
def command(as_json: bool) -> None:
    """Show the CPU, threads, versions and caches."""
    if as_json:
        print_json(describe_config())
    else:
        print_text(format_config(describe_config()))
