"""The option `--kernels`: import a module whose `cd.kernel`s then take part in the command."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import click

from ..errors import ArgumentError


def _import(context: click.Context, option: click.Parameter, sources: tuple[str, ...]) -> None:
    for source in sources:
        is_file = source.endswith(".py")
        if is_file and not os.path.isfile(source):
            raise ArgumentError(f"--kernels: there is no file {source!r}")
        # As for a script, its neighbours can be imported too.
        sys.path.insert(0, os.path.dirname(os.path.abspath(source)) if is_file else os.getcwd())
        try:
            if is_file:
                spec: Any = importlib.util.spec_from_file_location(Path(source).stem, source)
                module = importlib.util.module_from_spec(spec)
                sys.modules.setdefault(spec.name, module)
                spec.loader.exec_module(module)
            else:
                importlib.import_module(source)
        except ModuleNotFoundError as error:
            raise ArgumentError(f"--kernels {source}: {error}") from None


kernels_option = click.option(
    "--kernels",
    multiple=True,
    metavar="FILE.py|MODULE",
    callback=_import,
    expose_value=False,
    help="Import your own kernels first.",
)
