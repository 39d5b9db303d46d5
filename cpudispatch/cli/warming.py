"""`cpudispatch cache warm`: plans models and runs problems once, for what this leaves in the cache."""

import click
import numpy as np

from ..base.settings import plan_cache_bytes
from ..dispatch.runner import Runner
from ..dispatch.selection import select_impl
from ..dispatch.workload import Workload, fits_in_memory
from ..errors import ArgumentError
from ..planning import disk
from ..problem import Node
from ..runtime import scheduler
from .output import progress
from .problems import ProblemOptions, is_model, read_problems, read_shapes


def warm(problems: tuple[str, ...], options: ProblemOptions) -> None:
    nodes = list(read_problems([text for text in problems if not is_model(text)], options))
    if large := [node.label for node in nodes if not fits_in_memory(node)]:
        raise ArgumentError(f"{large[0]} is too large for this machine's memory")
    if options.constant_weights is None:  # as `prepare` runs a node, and as the one-call functions do
        nodes = [node.with_options(constant_weights=each) for node in nodes for each in (True, False)]
    for path in filter(is_model, problems):
        _warm_model(path, options)
    for node in progress(nodes, "Compiling"):
        _run_node(node, options.max_isa)
    _ = scheduler.serve.code  # the workers' loop, which a build on one core would not reach


def _warm_model(path: str, options: ProblemOptions) -> None:
    from ..onnx import load

    shapes = read_shapes(options.shape, takes_ranges=True)
    has_ranges = any(isinstance(size, range) for shape in shapes.values() for size in shape)
    model = load(path, max_isa=options.max_isa, strict=options.strict)
    model.warm(shapes, progress=has_ranges or None)
    # What programs and the patch ask of a model is stored too.
    model.get_outputs()
    model._slow_operators()
    disk.finish_writing()
    if plan_cache_bytes() and not model._contents.is_stored:
        click.echo(
            f"Only the code of {path!r} was kept. Plans need a private, writable {str(disk.root())!r} "
            "and twice the model's size in CPUDISPATCH_PLAN_CACHE_MIB. They are not stored with --kernels "
            "or CPUDISPATCH_TUNING=tune.",
            err=True,
        )


def _run_node(node: Node, max_isa: str | None) -> None:
    impl, workload = select_impl(node, max_isa=max_isa), Workload(node)
    plain = workload.prepare(impl)
    runners = [plain]
    if bias := node.operands.get("bias"):
        workload.operands["bias"] = np.zeros(bias.shape, bias.dtype)
        runners.append(Runner(impl, plain.packed, takes_bias=True))
    for runner in runners:
        runner.shortcut()
        workload.time(runner, cold=False)
