"""`cpudispatch cache`: show, clear or fill the generated code and the stored plans."""

import click

from ..base.settings import plan_cache_bytes
from ..compile import cache
from ..errors import ArgumentError
from ..planning import disk
from .output import format_bytes, json_option, print_json, print_text
from .problems import HELP, ProblemOptions, problem_options


@click.command(epilog=HELP)
@click.argument("action", type=click.Choice(["show", "clear", "warm"]), default="show")
@click.argument("problems", nargs=-1, metavar="[PROBLEM]...")
@click.option("--clear", is_flag=True, help="The same as the action clear.")
@problem_options
@json_option
def command(
    action: str, problems: tuple[str, ...], clear: bool, options: ProblemOptions, as_json: bool
) -> None:
    """Show, clear or fill the cache of generated code and stored plans.

    Clearing it is safe at any time, and leaves tuning results alone. To warm it is to compile and plan now
    what each PROBLEM needs, as when building a container's image. For that a model's --shape may hold ranges:
    x=1x3x160-640x160-640.
    """
    if bool(problems) != (action == "warm"):
        raise click.UsageError(f"cache {action} takes {'no' if problems else 'at least one'} PROBLEM")
    removed = removed_models = 0
    if clear or action == "clear":
        removed = cache.usage()[0]
        cache.prune(0)
        removed_models = disk.clear()
    before = cache.usage()[0]
    if problems:
        from .warming import warm  # only this needs the compiler

        warm(problems, options)
    files, size = cache.usage()
    if problems and not files:
        raise ArgumentError(f"nothing could be written to the cache {str(cache.folder())!r}")
    added = max(files - before, 0)
    models, plan_bytes = disk.usage()
    if as_json:
        folder = str(cache.folder())
        print_json(
            {
                "folder": folder,
                "files": files,
                "bytes": size,
                "max_bytes": cache.MAX_BYTES,
                "removed": removed,
                "added": added,
                "plans": {
                    "folder": str(disk.root()),
                    "models": models,
                    "bytes": plan_bytes,
                    "max_bytes": plan_cache_bytes(),
                    "removed": removed_models,
                },
            }
        )
        return
    if removed:
        print_text(f"Removed {removed} files.")
    if removed_models:
        print_text(f"Removed the plans of {removed_models} models.")
    if problems:
        print_text(f"Added {added} files.")
    print_text(
        f"{cache.folder()}: {files} files, {format_bytes(size)} of at most {format_bytes(cache.MAX_BYTES)}"
    )
    limit = format_bytes(plan_cache_bytes())
    print_text(f"{disk.root()}: {models} models, {format_bytes(plan_bytes)} of at most {limit}")
