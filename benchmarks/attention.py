"""`cd.attention` beside PyTorch's, and its memory: `python -m benchmarks.attention`.

Each library runs in a process of its own, in alternating rounds, on 12 heads of 64 in float32.
"""

from __future__ import annotations

import itertools
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter
from typing import Any

import click
import numpy as np

from benchmarks.models import peak_megabytes

CASES = list(itertools.product((128, 512, 2048, 4096), (False, True)))
SECONDS = 0.3


def _timed(library: str, threads: int) -> list[tuple[float, np.ndarray, float]]:
    """For each case the seconds, some outputs, and by how many MiB the call raised the peak memory."""
    if library == "cpudispatch":
        import cpudispatch as cd

        cd.set_num_threads(threads)

        def attend(*operands: Any, causal: bool) -> Any:
            return cd.attention(*operands, causal=causal)
    else:
        import torch

        torch.set_num_threads(threads)

        def attend(*operands: Any, causal: bool) -> Any:
            tensors = map(torch.from_numpy, operands)
            return torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal).numpy()

    results = []
    for tokens, causal in CASES:
        operands = np.random.default_rng(0).standard_normal((3, 1, 12, tokens, 64), np.float32)
        before, samples = peak_megabytes() or 0, []
        y = attend(*operands, causal=causal)[0, :, -9:].copy()
        while sum(samples) < SECONDS or len(samples) < 2:
            start = perf_counter()
            attend(*operands, causal=causal)
            samples.append(perf_counter() - start)
        results.append((statistics.median(samples), y, (peak_megabytes() or 0) - before))
    return results


@click.command()
@click.option("--threads", "-t", multiple=True, type=int, default=(1, 2), show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(threads: tuple[int, ...], rounds: int) -> None:
    """Time attention from 128 to 4,096 tokens."""
    os.environ["CPUDISPATCH_TUNING"] = "off"
    click.echo(
        "| Tokens | Causal | Threads | Ours, ms | PyTorch, ms | Ratio | Our peak grew, MiB |\n"
        + "|---" * 7
        + "|"
    )
    for count in threads:
        runs: dict[str, list[Any]] = {"cpudispatch": [], "torch": []}
        for library in (name for turn in range(rounds) for name in list(runs)[:: (-1) ** turn]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                runs[library].append(pool.submit(_timed, library, count).result())
        for at, (tokens, causal) in enumerate(CASES):
            np.testing.assert_allclose(*(side[0][at][1] for side in runs.values()), atol=1e-5)
            ours, theirs = (statistics.median(run[at][0] for run in side) * 1e3 for side in runs.values())
            cells = f"{ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}× | {runs['cpudispatch'][-1][at][2]:.0f}"
            click.echo(f"| {tokens} | {causal} | {count} | {cells} |")


if __name__ == "__main__":
    main()
