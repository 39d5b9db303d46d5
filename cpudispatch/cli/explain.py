"""`cpudispatch explain`: the ranking for a problem, and the reason for each refusal."""

import click

from ..dispatch.explanation import explain
from ..problem.descriptor import node_key
from ..tuning.lookup import current_mode, forced_mode
from .output import json_option, print_json, print_table, print_text
from .problems import HELP, ProblemOptions, is_descriptor, is_model, problem_options, read_problems


@click.command(epilog=HELP)
@click.argument("problem")
@click.option("--priority", help="Implementations to prefer, such as cpu:jit_avx2,cpu:gemm_blas.")
@problem_options
@json_option
def command(problem: str, priority: str | None, options: ProblemOptions, as_json: bool) -> None:
    """Show which implementation a problem gets, and why.

    A descriptor gets the whole ranking with every refusal; a network, a model or a log gets a line a layer.
    """
    with forced_mode("off" if current_mode() == "off" else "use"):  # explaining never measures
        if is_model(problem):
            _explain_model(problem, priority, options, as_json)
        else:
            _explain_nodes(problem, priority, options, as_json)


def _explain_model(path: str, priority: str | None, options: ProblemOptions, as_json: bool) -> None:
    from ..onnx.model import inspect

    model = inspect(path, priority=priority, max_isa=options.max_isa, strict=options.strict)
    report = model.explain(options.shapes)
    if as_json:
        print_json(report.to_json())
    else:
        print_text(report)


def _explain_nodes(problem: str, priority: str | None, options: ProblemOptions, as_json: bool) -> None:
    counts = read_problems([problem], options)
    explanations = [explain(node, priority=priority, max_isa=options.max_isa) for node in counts]
    if as_json:
        documents = [
            {"problem": each.node.label, "key": node_key(each.node), "count": counts[each.node]}
            | each.to_json()
            for each in explanations
        ]
        print_json(documents[0] if is_descriptor(problem) else documents)
    elif is_descriptor(problem):
        print_text(explanations[0])
    else:
        chosen = [each.ranking[0] for each in explanations]
        rows = [(impl.node.label, counts[impl.node], impl.name, impl.source, impl.plan) for impl in chosen]
        print_table(["Problem", ">Count", "Implementation", "Source", "Plan"], rows)
