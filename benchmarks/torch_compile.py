"""The back end, beside eager PyTorch and Inductor: `python -m benchmarks.torch_compile`.

Both compilers run by default, where they must see every change of a weight, and frozen, where they need not.
Each contender has a process of its own, and they take turns. The models come from `transformers`.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import lru_cache
from itertools import product
from time import perf_counter
from typing import Any

import click
import numpy as np

MODELS = {
    "resnet50": "microsoft/resnet-50",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "vit": "google/vit-base-patch16-224",
}
# Ours and its peers, for each setting.
SETTINGS = {
    "default": ("cpudispatch", "eager", "inductor"),
    "frozen": ("cpudispatch frozen", "eager", "inductor frozen"),
}


@lru_cache(maxsize=1)
def _prepared(name: str, contender: str, threads: int) -> tuple[Any, Any]:
    import torch._inductor.config
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model = AutoModel.from_pretrained(MODELS[name]).eval()
    x = torch.randint(1000, 30000, (1, 128)) if name == "minilm" else torch.randn(1, 3, 224, 224)
    backend, _, frozen = contender.partition(" ")
    if backend == "eager":
        return model, x
    torch.compiler.reset()
    torch._inductor.config.freezing = bool(frozen)
    return torch.compile(model, backend=backend), x


def _timed(name: str, contender: str, threads: int, seconds: float) -> tuple[float, np.ndarray]:
    import torch

    run, x = _prepared(name, contender, threads)
    samples: list[float] = []
    with torch.no_grad():
        y = [run(x)[0] for _ in range(3)][-1]
        while sum(samples) < seconds:
            start = perf_counter()
            run(x)
            samples.append(perf_counter() - start)
    return statistics.median(samples), y.numpy()


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--threads", "-t", multiple=True, type=int, default=(1, 2), show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--seconds", default=2.0, show_default=True, help="For each contender in each round.")
@click.option(
    "--setting", "settings", multiple=True, type=click.Choice(list(SETTINGS)), default=list(SETTINGS)
)
def main(
    names: tuple[str, ...], threads: tuple[int, ...], rounds: int, seconds: float, settings: tuple[str, ...]
) -> None:
    """Time whole calls of the models. The ratio is the faster peer's time over ours."""
    os.environ.update(CPUDISPATCH_TUNING="off", HF_HUB_DISABLE_TELEMETRY="1")
    click.echo("| Model | Threads | Setting | cpudispatch ms | eager ms | inductor ms | Ratio | Error |")
    click.echo("|---" * 8 + "|")
    contenders = list(dict.fromkeys(contender for setting in settings for contender in SETTINGS[setting]))
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {contender: stack.enter_context(ProcessPoolExecutor(1, spawn)) for contender in contenders}
        for name, count in product(names or MODELS, threads):
            runs: dict[str, list[Any]] = {contender: [] for contender in contenders}
            for contender in (each for turn in range(rounds) for each in contenders[:: (-1) ** turn]):
                runs[contender].append(
                    pools[contender].submit(_timed, name, contender, count, seconds).result()
                )
            for setting in settings:
                ms = [statistics.median(time for time, _ in runs[each]) * 1e3 for each in SETTINGS[setting]]
                ours, truth = runs[SETTINGS[setting][0]][0][1], runs["eager"][0][1]
                error = np.linalg.norm(ours - truth) / np.linalg.norm(truth)
                cells = [name, count, setting, *(f"{each:.1f}" for each in ms), f"{min(ms[1:]) / ms[0]:.2f}×"]
                click.echo(f"| {' | '.join(map(str, cells))} | {error:.1g} |")


if __name__ == "__main__":
    main()
