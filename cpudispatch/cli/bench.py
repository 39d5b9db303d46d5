"""`cpudispatch bench`: run, check and time implementations, beside the arithmetic limit of the machine."""

import math
import time
from dataclasses import asdict, dataclass
from typing import Any

import click
import numpy as np

from ..base.dtypes import sum_dtype
from ..dispatch.impl import Impl
from ..dispatch.names import parse_priority
from ..dispatch.ranking import Ranking
from ..dispatch.selection import rank_impls, select_impl
from ..dispatch.workload import Workload, fits_in_memory
from ..errors import ArgumentError, UnsupportedError
from ..impl_type import ImplDescType
from ..kernels.conv.geometry import share_on_image
from ..machine.cpu import detect_cpu, usable_isas
from ..machine.threads import get_num_threads
from ..problem import ConvNode, FullyConnectedNode, GemmNode, Node
from ..tuning.peak import measure_peak
from .output import json_option, print_json, print_table, print_text, progress
from .problems import HELP, ProblemOptions, is_descriptor, problem_options, read_problems

WRONG_RESULT = 1  # the exit status
_CLOCK_DRIFT = 1.05  # by which a kernel may pass a peak that was measured well
_RUNS_ONCE_MORE = 25  # of a peak that was not


@dataclass
class Timing:
    """One implementation on one problem."""

    problem: str
    count: int
    impl: str
    source: str
    plan: str
    selected: bool  # the first of its problem, which counts towards the total
    sum_dtype: str
    flops: int
    time_ms: float
    gflops: float
    error: float | None  # as a share of the largest output; None if an output was not finite
    ok: bool
    share_of_peak: float | None = None


@click.command(epilog=HELP)
@click.argument("problems", nargs=-1, required=True, metavar="PROBLEM...")
@click.option(
    "--all/--best",
    "every",
    default=None,
    help="Time every implementation, or only the selected one.  [default: all for descriptors]",
)
@click.option("--impl", "names", multiple=True, metavar="NAME", help="Time this implementation.")
@click.option("--priority", help="Implementations to prefer, such as cpu:jit_avx2,cpu:gemm_blas.")
@click.option("--cold", is_flag=True, help="Take the weights out of the caches before each call.")
@click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=0.15, show_default=True, help="Time for each row."
)
@problem_options
@json_option
def command(
    problems: tuple[str, ...],
    every: bool | None,
    names: tuple[str, ...],
    priority: str | None,
    cold: bool,
    seconds: float,
    options: ProblemOptions,
    as_json: bool,
) -> int:
    """Run, check and time implementations.

    Each output is checked against float64. Times are the best of repeated calls, and the FMA peak is
    measured in the same run on the same number of threads. The exit status is 1 if a check fails.
    """
    counts = read_problems(problems, options)
    every = all(map(is_descriptor, problems)) if every is None else every
    work = {node: _implementations(node, every, names, priority, options.max_isa) for node in counts}
    skipped = [node.label for node in counts if not fits_in_memory(node)]
    if len(skipped) == len(counts):
        raise ArgumentError(f"{skipped[0]} is too large for this machine's memory")

    # The clock rate drifts, so the peak is the best of samples from all through the run.
    samples = [_peaks(list(counts), options.max_isa, runs=5)]
    rows, reached = [], dict.fromkeys(samples[0], 0.0)
    for node in progress([node for node in counts if fits_in_memory(node)], "Timing"):
        rows += (timed := _measure(node, counts[node], work[node], seconds, cold))
        for row, impl in zip(timed, work[node], strict=True):
            if impl.arithmetic == row.sum_dtype in reached:
                reached[row.sum_dtype] = max(reached[row.sum_dtype], row.gflops * _share_surely_done(impl))
        samples.append(_peaks(list(counts), options.max_isa, runs=2))
    peaks = _believable(samples, reached)
    if peaks.keys() != reached.keys():
        peaks = _believable([*samples, _peaks(list(counts), options.max_isa, _RUNS_ONCE_MORE)], reached)
    for row in rows:
        row.share_of_peak = row.gflops / peaks[row.sum_dtype] if row.sum_dtype in peaks else None

    report = {
        "hw_id": detect_cpu().hw_id,
        "isa": usable_isas(options.max_isa)[0].name,
        "threads": get_num_threads(),
        "peak_gflops": peaks,
        "disturbed_peaks": sorted(reached.keys() - peaks.keys()),
        "total": _total([row for row in rows if row.selected], peaks),
        "skipped": skipped,
    }
    if as_json:
        print_json(report | {"results": [asdict(row) for row in rows]})
    else:
        _print(report, rows, has_zeros=any(node.zeros for node in counts))
    return 0 if all(row.ok for row in rows) else WRONG_RESULT


def _implementations(
    node: Node, every: bool, names: tuple[str, ...], priority: str | None, max_isa: str | None
) -> list[Impl]:
    if not names:
        choice: dict[str, Any] = {"priority": priority, "max_isa": max_isa}
        found, best = (
            rank_impls(node, **choice) if every else [select_impl(node, **choice)],
            usable_isas(max_isa)[0],
        )
        # Numba takes seconds for each kernel, which its code for older instruction sets is not worth.
        return found[:1] + [
            impl for impl in found[1:] if not impl.type & impl.type.numba or impl.target.isa == best
        ]
    ranking, impls = Ranking(node, max_isa), []
    for name in parse_priority(names):
        impl = ranking.named(name)
        if impl is None:
            raise UnsupportedError(f"{name} cannot run {node.label}: {ranking.why_not(name)}")
        impls.append(impl)
    return impls


def _peaks(nodes: list[Node], max_isa: str | None, runs: int) -> dict[str, float]:
    """GFLOP/s of the best instruction set, for each float type that these nodes are summed in."""
    isa, used = usable_isas(max_isa)[0], {sum_dtype(node.dtype, node.weight_dtype).name for node in nodes}
    names = sorted(used & {"float32", "float64"})
    return {name: measure_peak(isa, np.dtype(name), get_num_threads(), runs) / 1e9 for name in names}


def _share_surely_done(impl: Impl) -> float:
    """Of a node's flops. Fast algorithms do fewer, and products with zeros or padding may be left out."""
    node = impl.node
    if impl.type & (ImplDescType.winograd | ImplDescType.fft) or not node.flops:
        return 0
    share = 1 - (node.zeros or 0)
    if type(node) is ConvNode:
        return share * share_on_image(node)
    return share if isinstance(node, GemmNode | FullyConnectedNode) else 0


def _believable(samples: list[dict[str, float]], reached: dict[str, float]) -> dict[str, float]:
    """The peaks that no kernel has passed. A short call can slip between another process's turns."""
    peaks = {name: max(sample[name] for sample in samples) for name in reached}
    return {name: peak for name, peak in peaks.items() if reached[name] <= _CLOCK_DRIFT * peak}


def _measure(node: Node, count: int, impls: list[Impl], seconds: float, cold: bool) -> list[Timing]:
    workload = Workload(node)
    workload.expect_reference()
    rows = []
    for impl in impls:
        runner = workload.prepare(impl)
        error = workload.check(runner)
        deadline = time.perf_counter() + seconds
        best = workload.time(runner, cold=cold)
        while time.perf_counter() < deadline:
            best = min(best, workload.time(runner, cold=cold))
        row = Timing(
            problem=node.label,
            count=count,
            impl=impl.name,
            source=impl.source,
            plan=str(impl.plan),
            selected=impl is impls[0],
            sum_dtype=sum_dtype(node.dtype, node.weight_dtype).name,
            flops=node.flops,
            time_ms=best * 1e3,
            gflops=node.flops / best / 1e9,
            error=error if math.isfinite(error) else None,
            ok=error <= workload.tolerance,
        )
        rows.append(row)
    return rows


def _total(rows: list[Timing], peaks: dict[str, float]) -> dict[str, Any]:
    """All problems together, each as often as it occurs."""
    time_ms = sum(row.count * row.time_ms for row in rows)
    share = None
    if all(row.sum_dtype in peaks for row in rows):
        share = sum(row.count * row.flops / peaks[row.sum_dtype] for row in rows) / 1e6 / time_ms
    gflops = sum(row.count * row.flops for row in rows) / 1e6 / time_ms
    return {"time_ms": time_ms, "gflops": gflops, "share_of_peak": share}


def _print(report: dict[str, Any], rows: list[Timing], *, has_zeros: bool) -> None:
    def figures(time_ms: float, gflops: float, share_of_peak: float | None) -> list[str]:
        return [f"{time_ms:.3f}", f"{gflops:.1f}", "-" if share_of_peak is None else f"{share_of_peak:.0%}"]

    table = [
        [
            *((row.problem, row.count) if row.selected else ("", "")),
            row.impl,
            *figures(row.time_ms, row.gflops, row.share_of_peak),
            "ok" if row.ok else f"WRONG by {math.inf if row.error is None else row.error:.1e}",
        ]
        for row in rows
    ]
    if sum(row.selected for row in rows) > 1:
        table.append(
            ["total", sum(row.count for row in rows if row.selected), "", *figures(**report["total"]), ""]
        )
    peaks = "".join(
        f", FMA peak {peak:.1f} GFLOP/s in {name}" for name, peak in report["peak_gflops"].items()
    )
    threads = f"{report['threads']} thread{'s' * (report['threads'] > 1)}"
    title = f"{report['hw_id']}, {report['isa']}, {threads}{peaks}"
    print_table(["Problem", ">Count", "Implementation", ">ms", ">GFLOP/s", ">Of peak", "Check"], table, title)
    if any("winograd" in row.impl for row in rows):
        print_text("\nGFLOP/s counts direct convolution. Winograd does less work, so it can pass the peak.")
        print_text("--strict leaves it out.")
    if has_zeros:
        print_text("\nGFLOP/s counts the products with zeros too. Skipping them can pass the peak.")
    for name in report["disturbed_peaks"]:
        print_text(f"\nA kernel ran faster than the {name} peak could be measured, so that is left out.")
        print_text("The machine seems to be busy with other work, which may have slowed these times too.")
    for problem in report["skipped"]:
        print_text(f"Skipped {problem}: it is too large for this machine's memory.")
