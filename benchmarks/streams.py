"""Streams of calls in which no shape comes twice: `python -m benchmarks.streams [STREAM...]`.

Each library runs a stream in a fresh process, in alternating rounds. After a warm-up on three other shapes,
every call counts, with all the planning that it causes. A round before those fills our code cache.
With `--stored-plans` it stores the plans too, as an earlier run of a service would have.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import numpy as np

from benchmarks.exports import decoder_feed
from benchmarks.models import LIBRARIES, Feed, model_file, peak_megabytes

WARM_UP = 3
Run = Callable[[Feed], list[np.ndarray]]


def texts(run: Run, inputs: list[Any], random: np.random.Generator) -> None:
    for length in [64, 4, 61, *random.permutation(np.arange(5, 61))]:
        ids, ones = random.integers(1000, 30000, (1, length)), np.ones((1, length), np.int64)
        run({"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones})


def sentences(run: Run, inputs: list[Any], random: np.random.Generator) -> None:
    """Of random phonemes, without the noise, so that every library makes as many samples."""
    for length in [19, 121, 63, *random.permutation(np.arange(20, 120, 5))]:
        phonemes = random.integers(1, 100, (1, length))
        run({"input": phonemes, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])})


def generation(run: Run, inputs: list[Any], random: np.random.Generator) -> None:
    """A prompt of 40 tokens and then 24 more, one a call. The warm-up is a shorter such text."""
    for counts in ([9, 1, 1], [40, *[1] * 24]):
        past = None
        for count in counts:
            past = run(decoder_feed(inputs, random.integers(100, 30000, count), past))[1:]


def images(run: Run, inputs: list[Any], random: np.random.Generator, low: int = 160, high: int = 320) -> None:
    for height, width in [(224, 224), (150, 330), (330, 150), *random.integers(low, high + 1, (30, 2))]:
        run({"x": random.standard_normal((1, 3, height, width), np.float32)})


STREAMS = {
    "minilm": texts,
    "minilm_int8": texts,
    "piper": sentences,
    "smollm2": generation,
    "smollm2_4bit": generation,
    "resnet18_any_size": images,
    "mobilenet_v2_any_size": partial(images, low=96, high=480),  # short calls, and many new buckets
}


def _open(name: str, path: Path, threads: int) -> Run:
    library = import_module(name)
    if name == "openvino":
        options = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        if not path.stem.endswith(("int8", "4bit", "quantized")):
            options["INFERENCE_PRECISION_HINT"] = "f32"
        request = library.Core().compile_model(str(path), "CPU", options).create_infer_request()
        return lambda feed: list(request.infer(feed, share_inputs=True).values())
    if name == "cpudispatch":
        library.set_num_threads(threads)
        session = library.load(path)
    else:
        options = library.SessionOptions()
        options.intra_op_num_threads = threads
        session = library.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)


def _timed(library: str, stream: str, path: Path, inputs: list[Any], threads: int) -> tuple[Any, ...]:
    """The seconds of each call, the last one's first output, and the peak memory."""
    run, seconds, last = _open(library, path, threads), [], []

    def timed(feed: Feed) -> list[np.ndarray]:
        start = perf_counter()
        last[:] = run(feed)
        seconds.append(perf_counter() - start)
        return list(last)

    STREAMS[stream](timed, inputs, np.random.default_rng(0))
    return seconds[WARM_UP:], last[0], peak_megabytes()


def compare(stream: str, path: Path, threads: int, rounds: int) -> dict[str, Any]:
    """A call's time is its median over the rounds. An error is the distance from ONNX Runtime's output."""
    from types import SimpleNamespace

    from cpudispatch.onnx.model import inspect

    inputs = [SimpleNamespace(**vars(item)) for item in inspect(path).get_inputs()]
    runs: dict[str, list[Any]] = {library: [] for library in filter(find_spec, LIBRARIES)}
    for library in ["cpudispatch", *(name for turn in range(rounds) for name in list(runs)[:: (-1) ** turn])]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            runs[library].append(pool.submit(_timed, library, stream, path, inputs, threads).result())
    figures, truth = {}, runs["onnxruntime"][0][1]
    for library, results in runs.items():
        ms, (_, output, peak) = np.median([r[0] for r in results[-rounds:]], axis=0) * 1e3, results[-1]
        error = (
            np.linalg.norm(output - truth) / np.linalg.norm(truth) if output.shape == truth.shape else np.inf
        )
        p50, p99 = np.percentile(ms, [50, 99])
        figures[library] = {"ms": ms.sum(), "p50": p50, "p99": p99, "error": float(error), "peak_mb": peak}
    best_peer = min(figure["ms"] for library, figure in figures.items() if library != "cpudispatch")
    return {
        "stream": stream,
        "threads": threads,
        "ratio": best_peer / figures["cpudispatch"]["ms"],
        **figures,
    }


@click.command()
@click.argument("streams", nargs=-1, type=click.Choice(list(STREAMS)))
@click.option("--threads", "-t", multiple=True, type=int, default=(1, 2), show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--precision", default="highest", help="Ours. The peers' stays as it is.")
@click.option("--stored-plans", is_flag=True, help="Let our processes use the plans of earlier ones.")
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the exported models here.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON record for each line.")
def main(
    streams: tuple[str, ...],
    threads: tuple[int, ...],
    rounds: int,
    precision: str,
    stored_plans: bool,
    folder: Path | None,
    as_json: bool,
) -> None:
    """Time streams of changing shapes. A cell has our figure, ONNX Runtime's and OpenVINO's."""
    os.environ.update(CPUDISPATCH_TUNING="off", CPUDISPATCH_PRECISION=precision)
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")
    if not stored_plans:
        os.environ["CPUDISPATCH_PLAN_CACHE_MIB"] = "0"
    if not as_json:
        click.echo("| Stream | Threads | Ratio | All, ms | p50, ms | p99, ms | Error | Peak memory, MiB |")
        click.echo("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for stream in streams or STREAMS:
            for count in threads:
                result = compare(stream, model_file(stream, folder or Path(scratch)), count, rounds)
                cells = [
                    " / ".join(format(result[name][key] or 0, form) for name in LIBRARIES if name in result)
                    for key, form in (
                        ("ms", ".0f"),
                        ("p50", ".1f"),
                        ("p99", ".1f"),
                        ("error", ".1g"),
                        ("peak_mb", ".0f"),
                    )
                ]
                row = f"| {stream} | {count} | {result['ratio']:.2f}× | {' | '.join(cells)} |"
                click.echo(json.dumps(result) if as_json else row)


if __name__ == "__main__":
    main()
