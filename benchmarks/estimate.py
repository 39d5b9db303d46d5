"""How good the untuned choice is: its speed as a share of the tuned one's, on seeded random layers.

    python -m benchmarks.estimate --layers 40 --threads 1

Each layer is tuned with no stored result or table, and nothing is saved. Both choices are then timed
again on new operands, in alternating rounds, so that the tuner does not mark its own work.
"""

import random
import statistics

import click

import cpudispatch as cd
from cpudispatch.cli.output import print_table, print_text, progress
from cpudispatch.dispatch.search import Outcome
from cpudispatch.dispatch.tuner import measure
from cpudispatch.dispatch.workload import Workload
from cpudispatch.machine.cpu import cpu_brand
from cpudispatch.problem import Node
from cpudispatch.tuning.lookup import forced_mode

TARGET = 0.9
ROUNDS = 15
FLOPS = (2e6, 2e9)  # as in the layers of real networks
KINDS = ("3x3", "1x1", "depthwise", "other", "gemm")


def random_layer(rng: random.Random, kind: str) -> Node:
    inputs, outputs = (rng.choice((24, 40, 48, 72, 80, 112, 160, 200, 288, 448, 640)) for _ in range(2))
    if kind == "gemm":
        return cd.GemmNode(
            rng.choice((1, 5, 24, 77, 197, 600)), 4 * outputs, 2 * inputs, is_rhs_constant=True
        )
    height, width = (rng.choice((6, 10, 13, 20, 33, 48, 75, 128)) for _ in range(2))
    kernel, stride, groups = {
        "3x3": (3, 1, 1),
        "1x1": (1, 1, 1),
        "depthwise": (rng.choice((3, 5, 7)), rng.choice((1, 2)), inputs),
        "other": (rng.choice((3, 5)), 2, rng.choice((1, 1, 4))),
    }[kind]
    weights = (inputs if kind == "depthwise" else outputs, inputs // groups, kernel, kernel)
    channels_last = rng.random() < 0.5
    shape = (1, height, width, inputs) if channels_last else (1, inputs, height, width)
    return cd.ConvNode(shape, weights, stride, kernel // 2, groups=groups, channels_last=channels_last)


def random_layers(count: int, seed: int) -> list[Node]:
    rng = random.Random(seed)
    nodes: list[Node] = []
    while len(nodes) < count:
        node = random_layer(rng, KINDS[len(nodes) % len(KINDS)])
        if FLOPS[0] <= node.flops <= FLOPS[1]:
            nodes.append(node)
    return nodes


def untuned_share(outcome: Outcome, cold: bool) -> float:
    """The tuned choice's time over the untuned one's."""
    if outcome.after is outcome.before:
        return 1.0
    workload = Workload(outcome.before.node)
    untuned, tuned = workload.prepare(outcome.before), workload.prepare(outcome.after)
    ratios = []
    for number in range(ROUNDS):
        order = (untuned, tuned) if number % 2 else (tuned, untuned)
        seconds = {runner: workload.time(runner, cold=cold) for runner in order}
        ratios.append(seconds[tuned] / seconds[untuned])
    return statistics.median(ratios)


@click.command(help=__doc__)
@click.option("--layers", type=click.IntRange(min=1), default=40, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--threads", "-t", default=1, show_default=True)
@click.option("--budget", default=2.0, show_default=True)
@click.option("--cold/--hot", default=True)
def main(layers: int, seed: int, threads: int, budget: float, cold: bool) -> None:
    cd.set_num_threads(threads)
    rows, shares = [], []
    for node in progress(random_layers(layers, seed), "Tuning"):
        with forced_mode("off"):
            outcome = measure(node, budget, cold)
        if isinstance(outcome, str):
            raise click.ClickException(f"{node.label} cannot be tuned: {outcome}")
        shares.append(untuned_share(outcome, cold))
        name = node.label + " last" * getattr(node, "channels_last", False)
        before, after = (f"{impl.name} {impl.plan}" for impl in (outcome.before, outcome.after))
        rows.append((name, outcome.timed, f"{shares[-1]:.0%}", before, "" if after == before else after))

    title = f"{cpu_brand()} ({cd.detect_cpu().hw_id}), threads: {threads}"
    print_table(["Layer", ">Plans", ">Share", "Untuned", "Tuned"], rows, title)
    print_text(f"\nUntuned speed: {statistics.geometric_mean(shares):.1%} of tuned (target {TARGET:.0%})")
    print_text(
        f"Lowest: {min(shares):.0%}. Highest, where over 100% is a loss from tuning: {max(shares):.0%}"
    )


if __name__ == "__main__":
    main()
