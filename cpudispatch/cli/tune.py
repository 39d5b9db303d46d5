"""`cpudispatch tune`: measure problems and remember the winners, for the user or in the shipped table."""

import warnings
from typing import Any

import click

from ..base import settings
from ..dispatch import table_making
from ..dispatch.search import Outcome
from ..dispatch.tuner import DEFAULT_BUDGET, check_budget, tune_node
from ..errors import ArgumentError
from ..machine.cpu import detect_cpu
from ..machine.threads import get_num_threads
from ..problem import Node
from ..problem.descriptor import node_key
from ..tuning import shipped
from ..tuning.lookup import forced_mode
from ..tuning.store import open_store
from . import INTERRUPTED
from .output import json_option, print_json, print_table, print_text, progress
from .problems import HELP, ProblemOptions, problem_options, read_problems


@click.command(epilog=HELP)
@click.argument("problems", nargs=-1, metavar="PROBLEM...")
@click.option(
    "--budget", type=float, default=DEFAULT_BUDGET, show_default=True, help="Seconds for each node."
)
@click.option(
    "--cold/--hot", default=True, help="Whether weights come from memory, as in a network.  [default: cold]"
)
@click.option(
    "--table",
    is_flag=True,
    help="Extend this CPU's table in the package instead. With no PROBLEM, measure the standard list.",
)
@problem_options
@json_option
def command(
    problems: tuple[str, ...], budget: float, cold: bool, table: bool, options: ProblemOptions, as_json: bool
) -> int:
    """Measure the plans for problems, and remember the best.

    Results hold for this CPU, instruction set and thread count. Ctrl-C keeps what is finished.
    """
    check_budget(budget)
    if not problems and not table:
        raise click.UsageError("Missing argument 'PROBLEM...'.")
    with forced_mode("off"):  # listing a model's nodes selects for them, which must not start a search
        nodes = list(read_problems(problems, options)) or _standard_nodes(options)
    if table:
        path, nodes = shipped.path_for(detect_cpu().hw_id), table_making.missing(nodes, options.max_isa)
    else:
        path = settings.tuning_file()
        _check_store()

    outcomes: dict[Node, Outcome | str] = {}
    try:
        for node in progress(nodes, "Tuning"):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*the tuning file")  # here that is an error
                outcomes[node] = (table_making.add_to_table if table else tune_node)(
                    node, budget, cold, options.max_isa
                )
            if not table:
                _check_store()
    except KeyboardInterrupt:
        print_text(f"Interrupted after {len(outcomes)} of {len(nodes)} problems.", stderr=True)

    results = [_result(node, outcome) for node, outcome in outcomes.items()]
    if as_json:
        print_json({"file": str(path), "threads": get_num_threads(), "results": results})
    else:
        _print(results)
        print_text(f"\nResults are in {path}")
    return 0 if len(outcomes) == len(nodes) else INTERRUPTED


def _standard_nodes(options: ProblemOptions) -> list[Node]:
    batches = shipped.BATCHES if options.batch is None else (options.batch,)
    layouts = (True, False) if options.channels_last is None else (options.channels_last,)
    return list(table_making.standard_nodes(batches, layouts))


def _check_store() -> None:
    """Results that cannot be saved would end with this process."""
    if problem := open_store(settings.tuning_file()).problem:
        raise ArgumentError(f"{problem}. Set CPUDISPATCH_TUNING_FILE to use another file.")


def _result(node: Node, outcome: Outcome | str) -> dict[str, Any]:
    result: dict[str, Any] = {"problem": node.label, "key": node_key(node)}
    if isinstance(outcome, str):
        return result | {"skipped": outcome}
    sides = {
        "before": (outcome.before, outcome.before_seconds),
        "after": (outcome.after, outcome.after_seconds),
    }
    for name, (impl, seconds) in sides.items():
        result[name] = {
            "impl": impl.name,
            "source": impl.source,
            "plan": str(impl.plan),
            "time_ms": seconds * 1e3,
        }
    return result | {"speedup": outcome.before_seconds / outcome.after_seconds, "plans_timed": outcome.timed}


def _print(results: list[dict[str, Any]]) -> None:
    rows = [
        [
            result["problem"],
            result["plans_timed"],
            *(
                cell
                for side in (result["before"], result["after"])
                for cell in (side["impl"], f"{side['time_ms']:.3f}")
            ),
            f"{result['speedup']:.2f}x",
        ]
        for result in results
        if "skipped" not in result
    ]
    print_table(["Problem", ">Plans", "Before", ">ms", "After", ">ms", ">Speed-up"], rows)
    for result in results:
        if "skipped" in result:
            print_text(f"Skipped {result['problem']}: {result['skipped']}.")
