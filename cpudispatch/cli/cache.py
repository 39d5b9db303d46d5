"""`cpudispatch cache`: show or clear the generated code on disk."""

import click

from ..codegen import cache
from .output import format_bytes, json_option, print_json, print_text


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@click.option("--clear", is_flag=True, help="The same as the action clear.")
@json_option
def command(action: str, clear: bool, as_json: bool) -> None:
    """Show or clear the cache of generated code.

    Clearing it is safe at any time, and leaves tuning results alone.
    """
    removed = 0
    if clear or action == "clear":
        removed = cache.usage()[0]
        cache.prune(0)
    files, size = cache.usage()
    if as_json:
        folder = str(cache.folder())
        print_json(
            {
                "folder": folder,
                "files": files,
                "bytes": size,
                "max_bytes": cache.MAX_BYTES,
                "removed": removed,
            }
        )
        return
    if removed:
        print_text(f"Removed {removed} files.")
    print_text(
        f"{cache.folder()}: {files} files, {format_bytes(size)} of at most {format_bytes(cache.MAX_BYTES)}"
    )
