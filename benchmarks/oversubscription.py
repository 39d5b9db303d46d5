"""Throughput when there are more threads than cores.

    python -m benchmarks.oversubscription

The yardstick is one single-threaded process for each core. Against it run four processes for each core,
every one with the default thread count. The two take turns, since the machine's speed drifts.
"""

import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

import click
import numpy as np

import cpudispatch as cd
from cpudispatch.cli.output import print_table
from cpudispatch.machine.cpu import cpu_brand

PROCESSES_PER_CORE = 4
LAYERS = {
    "3x3, 64 to 64 at 56": cd.ConvNode((1, 56, 56, 64), (64, 64, 3, 3), padding=1, channels_last=True),
    "depthwise, 144 at 28": cd.ConvNode((1, 28, 28, 144), (144, 1, 3, 3), 1, 1, 1, 144, channels_last=True),
    "128x768:768x768": cd.GemmNode(128, 768, 768, is_rhs_constant=True),
}


def _work(node: cd.ConvNode | cd.GemmNode, threads: int, pipe: Connection) -> None:
    """For each (start, end) that arrives, answer with the number of calls finished between the two."""
    cd.set_num_threads(threads)
    x = np.ones(node.input_shape, "float32")
    run = cd.select_impl(node).prepare(np.ones(node.weight_shape, "float32"))
    y = run(x)
    pipe.send("ready")
    while True:
        start, end = pipe.recv()
        calls = 0
        while (now := time.monotonic()) < end:
            calls += now >= start
            run(x, out=y)
        pipe.send(calls)


def _calls_per_second(pipes: list[Connection], seconds: float) -> float:
    start = time.monotonic() + 0.1  # by then every process is running
    for pipe in pipes:
        pipe.send((start, start + seconds))
    return sum(pipe.recv() for pipe in pipes) / seconds


def measure(node: cd.ConvNode | cd.GemmNode, cores: int, rounds: int, seconds: float) -> list[list[float]]:
    """Calls a second in each round: [with one thread for each core, oversubscribed]."""
    pipes, processes = [], []
    for threads in [1] * cores + [cores] * (PROCESSES_PER_CORE * cores):
        ours, theirs = multiprocessing.Pipe()
        processes.append(multiprocessing.Process(target=_work, args=(node, threads, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        ours.recv()
        pipes.append(ours)
    rates = [
        [_calls_per_second(team, seconds) for team in (pipes[:cores], pipes[cores:])] for _ in range(rounds)
    ]
    for process in processes:
        process.terminate()
    return rates


@click.command(help=__doc__)
@click.option("--rounds", default=5, show_default=True)
@click.option("--seconds", default=0.4, show_default=True, help="Of one turn.")
def main(rounds: int, seconds: float) -> None:
    cores, rows = cd.detect_cpu().cores, []
    cd.select_impl(next(iter(LAYERS.values())))  # imports the library once, for all children
    for name, node in LAYERS.items():
        rates = measure(node, cores, rounds, seconds)
        medians = [f"{statistics.median(column):,.0f}" for column in zip(*rates, strict=True)]
        rows.append([name, *medians, f"{statistics.median(crowded / even for even, crowded in rates):.2f}"])
    columns = ["layer", f">{cores} × 1 thread", f">{PROCESSES_PER_CORE * cores} × {cores} threads", ">ratio"]
    print_table(columns, rows, f"Calls a second on {cores} cores of {cpu_brand()}")


if __name__ == "__main__":
    main()
