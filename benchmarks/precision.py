"""What `precision="high"` buys over our own "highest", and what it costs: `python -m benchmarks.precision`.

The two take turns in one process. An error is relative to the norm of the float32 output.
"""

from __future__ import annotations

import itertools
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import numpy as np

import cpudispatch as cd
from benchmarks.exports import decoder_feed
from benchmarks.models import make_feeds, model_file

PRECISIONS = ("highest", "high")
MODELS = ("resnet50", "resnet18", "minilm", "vit", "mobilenet_v2", "unet", "smollm2")
LAYERS = [
    *(
        cd.GemmNode(*sizes, is_rhs_constant=True)
        for sizes in ((128, 1536, 384), (197, 768, 3072), (1024,) * 3)
    ),
    *(
        cd.ConvNode((1, side, side, inputs), (outputs, inputs, 1, 1), channels_last=True)
        for side, inputs, outputs in ((28, 512, 256), (14, 256, 1024), (7, 2048, 512))
    ),
]
SECONDS = 2


def _layer(node: Any, precision: str) -> Callable[[], np.ndarray]:
    random = np.random.default_rng(0)
    w, x = (random.standard_normal(shape, np.float32) for shape in (node.weight_shape, node.input_shape))
    return partial(cd.select_impl(node.with_options(precision=precision)).prepare(w), x)


def _model(name: str, folder: Path, precision: str) -> Callable[[], np.ndarray]:
    """SmolLM2 decodes one token after 40."""
    path = model_file(name, folder)
    model = cd.load(path, precision=precision)
    if name == "smollm2":
        tokens = np.random.default_rng(0).integers(100, 30000, 41)
        past = model.run(None, decoder_feed(model.get_inputs(), tokens[:40], None))[1:]
        feed = decoder_feed(model.get_inputs(), tokens[40:], past)
    else:
        (feed,) = make_feeds(name, path, 1)
    return lambda: model.run(None, feed)[0]


def _row(name: str, make: Callable[[str], Callable[[], np.ndarray]]) -> str:
    runs = list(map(make, PRECISIONS))
    exact, rounded = (run() for run in runs)
    samples: list[list[float]] = [[], []]
    while sum(map(sum, samples)) < SECONDS or len(samples[0]) < 6:
        for run, own in zip(runs, samples, strict=True):
            run()  # brings its weights back into the cache
            for _ in range(3):
                start = perf_counter()
                run()
                own.append(perf_counter() - start)
    highest, high = (statistics.median(own) * 1e3 for own in samples)
    error = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
    times = f"{highest:.2f} | {high:.2f} | {highest / high:.2f}×"
    return f"| {name} | {cd.get_num_threads()} | {times} | {error:.1e} |"


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--threads", "-t", multiple=True, type=int, default=(1, 2), show_default=True)
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the built models here.")
def main(models: tuple[str, ...], threads: tuple[int, ...], folder: Path | None) -> None:
    """Time some layers and the models, or only the models that are named."""
    os.environ["CPUDISPATCH_TUNING"] = "off"
    click.echo("| Work | Threads | highest, ms | high, ms | Ratio | Error |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        work = {} if models else {node.label: partial(_layer, node) for node in LAYERS}
        work |= {name: partial(_model, name, folder or Path(scratch)) for name in models or MODELS}
        for (name, make), count in itertools.product(work.items(), threads):
            cd.set_num_threads(count)
            click.echo(_row(name, make))


if __name__ == "__main__":
    main()
