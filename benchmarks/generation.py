"""Generating text in 4 bits, beside llama.cpp: `python -m benchmarks.generation [MODEL]`.

Each contender has a process of its own, which is suspended while another is timed. They take turns, and a
figure is the median round's. All compute only the last position's logits. The text is Python's own help.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any

import click
import numpy as np
import psutil

from benchmarks.decoders import LlamaCpp, Ours, configuration, write_gguf
from benchmarks.exports import SMOLLM2, SMOLLM2_360M
from benchmarks.models import model_file, peak_megabytes

MODELS = {"smollm2": SMOLLM2, "smollm2_360m": SMOLLM2_360M}
# The end of each one's file name, and how it is opened.
CONTENDERS: dict[str, tuple[str, Callable[[Path], Any]]] = {
    "ours": ("", partial(Ours, weight_bits=4)),
    "ours-f16": ("", partial(Ours, weight_bits=4, cache_dtype="float16")),
    "ours-file": ("_4bit", Ours),
    "llama": ("_q4_0.gguf", partial(LlamaCpp, flash_attention=False)),
    "llama-flash": ("_q4_0.gguf", partial(LlamaCpp, flash_attention=True)),
    "llama-pure": ("_pure.gguf", partial(LlamaCpp, flash_attention=False)),
    "llama-pure-flash": ("_pure.gguf", partial(LlamaCpp, flash_attention=True)),
}
SHORT, PROMPT, LONG, STEPS = 64, 512, 2000, 16
PASSAGES, PASSAGE = 8, 128  # on which the divergence is taken


class _Worker:
    """What a contender's process can be asked."""

    def start(self, name: str, path: Path, tokens: np.ndarray, threads: int) -> float:
        """Seconds from before the library's import to the first token, after a prompt of 8."""
        start = perf_counter()
        self.decoder, self.tokens = CONTENDERS[name][1](path), tokens
        self.decoder.set_threads(threads)
        self.decoder.logits(tokens[:8])
        return perf_counter() - start

    def prompt(self, length: int) -> float:
        self.decoder.truncate(0)
        start = perf_counter()
        self.decoder.logits(self.tokens[:length])
        return length / (perf_counter() - start)

    def decode(self, length: int) -> float:
        self.decoder.truncate(length)
        times = [perf_counter()]
        for at in range(length, length + STEPS):
            self.decoder.logits(self.tokens[at : at + 1])
            times.append(perf_counter())
        return float(1 / np.median(np.diff(times)))

    def passage(self, tokens: np.ndarray) -> np.ndarray:
        self.decoder.truncate(0)
        return self.decoder.logits(tokens, last=False)

    def set_threads(self, count: int) -> None:
        self.decoder.set_threads(count)

    def sizes(self) -> tuple[float | None, int, int]:
        return peak_megabytes(), self.decoder.weight_bytes(), self.decoder.cache_itemsize


def _serve(connection: Any) -> None:
    worker = _Worker()
    while request := connection.recv():
        connection.send(getattr(worker, request[0])(*request[1:]))


@contextmanager
def _process() -> Iterator[Callable[..., Any]]:
    """Gives `ask(method, *arguments)`."""
    context = multiprocessing.get_context("spawn")
    connection, far_end = context.Pipe()
    process = context.Process(target=_serve, args=(far_end,))
    process.start()
    far_end.close()
    control = psutil.Process(process.pid)

    def ask(*request: Any) -> Any:
        control.resume()
        connection.send(request)
        answer = connection.recv()
        control.suspend()
        return answer

    try:
        yield ask
    finally:
        if process.is_alive():
            control.resume()
            connection.send(None)
        process.join()


def _text(repository: str) -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    text = " ".join(" ".join(topic.split()[:200]) for _, topic in sorted(topics.items()))
    return np.array(Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).encode(text).ids)


def _file(model: str, ending: str, folder: Path) -> Path:
    if not ending.endswith(".gguf"):
        return model_file(model + ending, folder)
    if not (path := folder / (model + ending)).exists():
        write_gguf(MODELS[model], path, is_pure="pure" in ending)
    return path


def divergences(model: str, paths: dict[str, Path], tokens: np.ndarray) -> dict[str, list[str]]:
    """The mean Kullback-Leibler divergence of the next token's distribution from PyTorch's in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    passages = np.stack([part[:PASSAGE] for part in np.array_split(tokens, PASSAGES)])
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(MODELS[model], dtype=torch.float32)
        truth = exact(torch.from_numpy(passages)).logits.log_softmax(-1)
    cells = {}
    for name, path in paths.items():
        with _process() as ask:
            ask("start", name, path, tokens, 1)
            found = torch.from_numpy(np.stack([ask("passage", each) for each in passages])).log_softmax(-1)
        cells[name] = [f"{(truth.exp() * (truth - found)).sum(-1).mean():.3f}"]
    return {"": ["Divergence"]} | cells


def first_tokens(paths: dict[str, Path], tokens: np.ndarray, threads: int) -> dict[str, list[str]]:
    """The median of five new processes."""
    seconds: dict[str, list[float]] = {name: [] for name in paths}
    for name, path in [*paths.items()] * 5:
        with _process() as ask:
            seconds[name].append(ask("start", name, path, tokens, threads))
    return {"": ["First token, s"]} | {name: [f"{np.median(each):.2f}"] for name, each in seconds.items()}


def speeds(
    model: str, paths: dict[str, Path], tokens: np.ndarray, threads: tuple[int, ...], rounds: int
) -> dict[str, list[str]]:
    """The first run also plans, so take the memory from a second one."""
    import cpudispatch as cd
    from benchmarks.bandwidth import bytes_per_second

    config, bandwidths = configuration(MODELS[model]), []
    cached = 2 * config["num_hidden_layers"] * config["hidden_size"] * config["num_key_value_heads"]
    cached //= config["num_attention_heads"]  # elements for each token
    for count in threads:
        cd.set_num_threads(count)
        bandwidths.append(bytes_per_second())
    click.echo(f"Memory delivers {' / '.join(f'{each / 1e9:.1f}' for each in bandwidths)} GB/s")

    with ExitStack() as stack:
        asks = {name: stack.enter_context(_process()) for name in paths}
        for name, ask in asks.items():
            ask("start", name, paths[name], tokens, max(threads))

        def race(*request: Any) -> dict[str, np.ndarray]:
            rates = {name: np.empty((len(threads), rounds)) for name in asks}
            for (i, turn), _ in np.ndenumerate(rates[next(iter(asks))]):
                for name in list(asks)[:: -1 if turn % 2 else 1]:
                    asks[name]("set_threads", threads[i])
                    rates[name][i, turn] = asks[name](*request)
            return {name: np.median(each, 1) for name, each in rates.items()}

        for ask in asks.values():
            ask("prompt", LONG)
        rates = {LONG: race("decode", LONG)}
        sizes = {name: ask("sizes") for name, ask in asks.items()}
        rates |= {SHORT: race("decode", SHORT), PROMPT: race("prompt", PROMPT)}

    cells = {"": ["Weights, MB", f"Prompt of {PROMPT}", f"Decoding at {SHORT}", f"At {LONG:,}"]}
    cells[""] += [f"Bandwidth at {SHORT}, %", f"At {LONG:,}, %", "Peak memory, MiB"]
    for name, (peak, weights, itemsize) in sizes.items():
        lists = [rates[length][name] for length in (PROMPT, SHORT, LONG)]
        lists += [
            100 * rates[n][name] * (weights + n * cached * itemsize) / bandwidths for n in (SHORT, LONG)
        ]
        middle = [" / ".join(f"{value:.0f}" for value in values) for values in lists]
        cells[name] = [f"{weights / 1e6:.0f}", *middle, f"{peak or 0:.0f}"]
    return cells


@click.command()
@click.argument("model", default="smollm2", type=click.Choice(list(MODELS)))
@click.option(
    "-c", "--contender", "names", multiple=True, default=list(CONTENDERS), type=click.Choice(list(CONTENDERS))
)
@click.option("-t", "--threads", multiple=True, default=(1, 2), type=int)
@click.option("--rounds", default=3)
@click.option("--only", type=click.Choice(["divergence", "start", "speed"]))
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the exported models here.")
def main(
    model: str,
    names: tuple[str, ...],
    threads: tuple[int, ...],
    rounds: int,
    only: str | None,
    folder: Path | None,
) -> None:
    """Print a table. Speeds are tokens a second, for each number of threads."""
    os.environ |= {"CPUDISPATCH_TUNING": "off", "ORT_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        paths, tokens = (
            {name: _file(model, CONTENDERS[name][0], folder) for name in names},
            _text(MODELS[model]),
        )
        parts = [divergences(model, paths, tokens)] if only in (None, "divergence") else []
        parts += [first_tokens(paths, tokens, max(threads))] if only in (None, "start") else []
        parts += [speeds(model, paths, tokens, threads, rounds)] if only in (None, "speed") else []
    for name in ("", *names):
        cells = [name, *(cell for part in parts for cell in part[name])]
        click.echo(f"| {' | '.join(cells)} |" + ("" if name else f"\n{'|---' * len(cells)}|"))


if __name__ == "__main__":
    main()
