"""What a plan costs that no process has stored: `python -m benchmarks.planning [MODEL...]`.

Each round is a fresh process with an empty store of plans, and a round before those fills the code cache. The
time is the one that `model.profile` reports: tracing, planning, packing weights and pickling the plan.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np

import cpudispatch as cd
from benchmarks.exports import decoder_feed
from benchmarks.models import Feed, model_file
from cpudispatch.planning import disk

# The sizes of the calls, each in a new bucket. A decoder's are the lengths of prompts.
SIZES = {
    "minilm": (20, 70, 4),
    "minilm_int8": (20, 70, 4),
    "resnet50_any_size": (100, 150, 60),
    "piper": (24, 40, 70),
    "smollm2_4bit": (8, 70, 3),
}


def feed_for(name: str, inputs: list[Any], size: int) -> Feed:
    ids = np.random.default_rng(0).integers(1, 100, (1, size))
    if name.startswith("minilm"):
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    if name == "piper":
        return {"input": ids, "input_lengths": np.array([size]), "scales": np.float32([0, 1, 0])}
    if name.startswith("smollm2"):
        return decoder_feed(inputs, ids[0], None)
    return {"x": np.ones((1, 3, size, size), np.float32)}


def planning_ms(name: str, path: Path) -> list[float]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(disk, "root", lambda: Path(folder, "plans")),
    ):
        cd.set_num_threads(1)
        model, totals = cd.load(path), [0.0]
        for size in SIZES[name]:
            disk.finish_writing()
            model.run(None, feed_for(name, model.get_inputs(), size))
            totals.append(model._resources.planning_seconds * 1e3)
        disk.finish_writing()
    return np.diff(totals).tolist()


@click.command()
@click.argument("models", nargs=-1, type=click.Choice(list(SIZES)))
@click.option("--rounds", default=3, show_default=True)
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the exported models here.")
def main(models: tuple[str, ...], rounds: int, folder: Path | None) -> None:
    """Time a model's first plan and two further ones. A figure is the least of the rounds."""
    os.environ.update(CPUDISPATCH_TUNING="off", OPENBLAS_NUM_THREADS="1")
    click.echo("| Model | The first plan, ms | Two further buckets, ms |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in models or SIZES:
            path, results = model_file(name, folder or Path(scratch)), []
            for _ in range(rounds + 1):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    results.append(pool.submit(planning_ms, name, path).result())
            first, *further = (f"{ms:.0f}" for ms in np.min(results, axis=0))
            click.echo(f"| {name} | {first} | {', '.join(further)} |")


if __name__ == "__main__":
    main()
