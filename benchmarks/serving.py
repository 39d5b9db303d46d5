"""What planning costs a service, beside ONNX Runtime: `python -m benchmarks.serving [CASE...]`.

| Case | Figure |
|---|---|
| `fresh` | The 99th percentile of the first 400 calls of 8-bit MiniLM, from 4 threads, on 4 to 128 tokens |
| `beside` | That of one thread's calls on 32 tokens, while another meets new buckets with no plan stored |
| `reply` | The step of SmolLM2 in 4 bits that is the slowest beside its neighbours, from 40 to 140 tokens |
| `workers` | The private memory of each of 4 workers that run MiniLM, and were forked after its load |

Each figure is the median of fresh processes, and so is each step of a reply. One process before those fills
our cache.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import numpy as np
import psutil

from benchmarks.exports import decoder_feed
from benchmarks.models import Feed, model_file

CALLERS = 4


def _open(library: str, path: Path, threads: int) -> Any:
    if library == "cpudispatch":
        import cpudispatch

        cpudispatch.set_num_threads(threads)
        return cpudispatch.load(path)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def _text(tokens: int, batch: int = 1) -> Feed:
    ids = np.random.default_rng(tokens).integers(1000, 30000, (batch, tokens))
    ones = np.ones_like(ids)
    return {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones}


def _milliseconds(model: Any, feed: Feed) -> float:
    start = perf_counter()
    model.run(None, feed)
    return (perf_counter() - start) * 1e3


def fresh(model: Any) -> float:
    feeds = list(map(_text, np.random.default_rng(0).integers(4, 129, 400)))
    with ThreadPoolExecutor(CALLERS) as callers:
        return float(np.percentile(list(callers.map(lambda feed: _milliseconds(model, feed), feeds)), 99))


def beside(model: Any) -> float:
    feed, times = _text(32), []
    model.run(None, feed)
    others = [_text(tokens, batch) for batch in (1, 2, 3) for tokens in (1, 2, 3, 9)]
    with ThreadPoolExecutor(1) as other:
        done = other.submit(lambda: [model.run(None, each) for each in others])
        while not done.done() or len(times) < 100:
            times.append(_milliseconds(model, feed))
    return float(np.percentile(times, 99))


def reply(model: Any) -> list[float]:
    """The seconds of each step. The first after the prompt, which needs a plan of its own, is left out."""
    inputs, times = model.get_inputs(), []
    past = model.run(None, decoder_feed(inputs, np.arange(100, 140), None))[1:]
    for token in range(101):
        feed, start = decoder_feed(inputs, np.array([200 + token]), past), perf_counter()
        past = model.run(None, feed)[1:]
        times.append(perf_counter() - start)
    return times[1:]


def _worst_stall(times: np.ndarray) -> float:
    """A step's time over the median of it and the five steps on each side."""
    return max(step / np.median(times[max(at - 5, 0) : at + 6]) for at, step in enumerate(times))


def workers(model: Any) -> float:
    context = multiprocessing.get_context("fork")
    all_ready, sizes = context.Barrier(CALLERS), context.SimpleQueue()

    def work() -> None:
        for tokens in (128, 20, 50):
            model.run(None, _text(tokens))
        all_ready.wait()
        sizes.put(psutil.Process().memory_full_info().uss / 2**20)
        all_ready.wait()

    for _ in range(CALLERS):
        context.Process(target=work).start()
    return float(np.mean([sizes.get() for _ in range(CALLERS)]))


CASES = {
    "fresh": (fresh, "minilm_int8", "ms"),
    "beside": (beside, "minilm_int8", "ms"),
    "reply": (reply, "smollm2_4bit", "times"),
    "workers": (workers, "minilm", "MiB"),
}


def _measure(case: str, library: str, path: Path, threads: int, stores: bool) -> Any:
    if not stores or case == "beside":
        os.environ["CPUDISPATCH_PLAN_CACHE_MIB"] = "0"
    # ONNX Runtime's pool does not survive a fork.
    return CASES[case][0](_open(library, path, 1 if case == "workers" else threads))


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--threads", "-t", default=2, show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the exported models here.")
def main(cases: tuple[str, ...], threads: int, rounds: int, folder: Path | None) -> None:
    os.environ.update(CPUDISPATCH_TUNING="off", ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")
    contenders = [("cpudispatch", True), ("cpudispatch", False), ("onnxruntime", True)]
    click.echo("| Case | Unit | Ours | With no plan stored | ONNX Runtime |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases or CASES:
            path, figures = model_file(CASES[case][1], folder or Path(scratch)), []
            for library, stores in [contenders[0], *contenders * rounds]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    figures.append(pool.submit(_measure, case, library, path, threads, stores).result())
            medians = np.median(np.reshape(figures[1:], (rounds, len(contenders), -1)), axis=0)
            cells = [f"{_worst_stall(x) if case == 'reply' else x.item():.3g}" for x in medians]
            click.echo(f"| {case} | {CASES[case][2]} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
