"""The back end, beside eager PyTorch and Inductor with freezing: `python -m benchmarks.torch_compile`.

Each runs in a process of its own, in alternating rounds. The models come from `transformers`.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter
from typing import Any

import click
import numpy as np

MODELS = {
    "resnet50": "microsoft/resnet-50",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "vit": "google/vit-base-patch16-224",
}
BACKENDS = ("cpudispatch", "eager", "inductor")
SECONDS = 2


def _timed(name: str, backend: str, threads: int) -> tuple[float, np.ndarray]:
    import torch
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model = AutoModel.from_pretrained(MODELS[name]).eval()
    x = torch.randint(1000, 30000, (1, 128)) if name == "minilm" else torch.randn(1, 3, 224, 224)
    run = model if backend == "eager" else torch.compile(model, backend=backend)
    samples: list[float] = []
    with torch.no_grad():
        y = [run(x)[0] for _ in range(3)][-1]
        while sum(samples) < SECONDS:
            start = perf_counter()
            run(x)
            samples.append(perf_counter() - start)
    return statistics.median(samples), y.numpy()


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--threads", "-t", multiple=True, type=int, default=(1, 2), show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(names: tuple[str, ...], threads: tuple[int, ...], rounds: int) -> None:
    """Time whole calls of the models."""
    os.environ.update(CPUDISPATCH_TUNING="off", TORCHINDUCTOR_FREEZING="1", HF_HUB_DISABLE_TELEMETRY="1")
    click.echo(f"| Model | Threads | {' ms | '.join(BACKENDS)} ms | Ratio | Error |\n" + "|---" * 7 + "|")
    for name in names or MODELS:
        for count in threads:
            runs: dict[str, list[Any]] = {backend: [] for backend in BACKENDS}
            for backend in (backend for turn in range(rounds) for backend in BACKENDS[:: (-1) ** turn]):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    runs[backend].append(pool.submit(_timed, name, backend, count).result())
            ms = [statistics.median(seconds for seconds, _ in runs[backend]) * 1e3 for backend in BACKENDS]
            ours, truth = runs["cpudispatch"][0][1], runs["eager"][0][1]
            error, times = (
                np.linalg.norm(ours - truth) / np.linalg.norm(truth),
                [f"{each:.1f}" for each in ms],
            )
            click.echo(
                f"| {name} | {count} | {' | '.join(times)} | {min(ms[1:]) / ms[0]:.2f}× | {error:.1g} |"
            )


if __name__ == "__main__":
    main()
