"""Half-precision models under `torch.compile`, beside eager PyTorch: `python -m benchmarks.torch_generate`.

It also times the first call. Run it twice to see what PyTorch's cache spares.
"""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable
from functools import partial, wraps
from time import perf_counter
from typing import Any

import click
import psutil

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}


def _medians(contenders: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """In milliseconds. The contenders take turns."""
    times: dict[str, list[float]] = {each: [] for each in contenders}
    for each in [*contenders] * rounds:
        start = perf_counter()
        contenders[each]()
        times[each].append(perf_counter() - start)
    return {each: statistics.median(samples) * 1e3 for each, samples in times.items()}


def _measure(name: str, dtype: str, tokens: int, rounds: int) -> None:
    import torch
    from torch._inductor import config
    from transformers import AutoModel, AutoModelForCausalLM

    import cpudispatch.torch

    torch.manual_seed(0)
    kind = AutoModelForCausalLM if name == "smollm2" else AutoModel
    model = kind.from_pretrained(MODELS[name], dtype=getattr(torch, dtype)).eval()
    ids, eager = torch.randint(1000, 30000, (1, 2 if name == "smollm2" else 128)), model.forward
    compiled = torch.compile(eager, backend="cpudispatch", dynamic=False)

    @wraps(eager)
    def ours(input_ids: Any, **keywords: Any) -> Any:
        is_prompt = name == "smollm2" and input_ids.shape[1] > 1
        return (eager if is_prompt else compiled)(input_ids=input_ids, **keywords)

    @torch.no_grad()
    def call(forward: Any, *, frozen: bool = False) -> Any:
        """The hidden states, or the logits of the second token."""
        model.forward = forward
        with config.patch(freezing=frozen):
            if name == "minilm":
                return model(ids)[0].float()
            settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
            wanted = {"output_logits": True, "return_dict_in_generate": True}
            cache = None if forward is eager else "static"
            return model.generate(ids, cache_implementation=cache, **settings, **wanted).logits[1]

    contenders = {
        "eager": partial(call, eager),
        "ours": partial(call, ours),
        "frozen": partial(call, ours, frozen=True),
    }
    results = [call(eager)]
    start, before = perf_counter(), psutil.Process().memory_info().rss
    results.append(call(ours))
    grown = (psutil.Process().memory_info().rss - before) / 2**20
    click.echo(f"{name}: the first call took {perf_counter() - start:.1f} s and {grown:.0f} MiB")
    click.echo(cpudispatch.torch.report(clear=True))
    for threads in (1, 2):
        torch.set_num_threads(threads)
        _medians(contenders, 1)  # PyTorch traces again for another number of threads
        ms = _medians(contenders, rounds)
        cells = (f"{each} {ms[each]:.1f} ms ({ms['eager'] / ms[each]:.2f}×)" for each in ms)
        click.echo(f"{name}, {threads} threads: {', '.join(cells)}")
    model.float()
    exact = call(eager)
    errors = [f"{(y - exact).norm() / exact.norm():.1e}" for y in results]
    click.echo(f"{name}: eager is {errors[0]} from float32, and ours {errors[1]}")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--dtype", default="bfloat16", show_default=True)
@click.option("--tokens", default=12, show_default=True, help="Of the reply, after a prompt of two.")
@click.option("--rounds", default=3, show_default=True)
def main(names: tuple[str, ...], dtype: str, tokens: int, rounds: int) -> None:
    os.environ.update(CPUDISPATCH_TUNING="off", HF_HUB_DISABLE_TELEMETRY="1")
    for name in names or MODELS:
        _measure(name, dtype, tokens, rounds)


if __name__ == "__main__":
    main()
