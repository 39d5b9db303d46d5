"""Half-precision models under `torch.compile`, beside eager PyTorch: `python -m benchmarks.torch_generate`.

It also gives the processor time of the first reply. Run it twice to see what PyTorch's cache spares.
"""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any

import click
import psutil

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"


def _compare(name: str, contenders: dict[str, Callable[[], Any]], rounds: int) -> None:
    """The contenders take turns. The first is eager PyTorch."""
    times: dict[str, list[float]] = {each: [] for each in contenders}
    for each in [*contenders] * rounds:
        start = perf_counter()
        contenders[each]()
        times[each].append(perf_counter() - start)
    ms = {each: statistics.median(samples) * 1e3 for each, samples in times.items()}
    click.echo(
        f"{name}: " + ", ".join(f"{each} {ms[each]:.1f} ms ({ms['eager'] / ms[each]:.2f}×)" for each in ms)
    )


@click.command()
@click.argument("models", nargs=-1, type=click.Choice(["smollm2", "minilm"]))
@click.option("--dtype", default="bfloat16", show_default=True)
@click.option("--tokens", default=16, show_default=True, help="Of the reply, after a prompt of 32.")
@click.option("--rounds", default=3, show_default=True, help="With 0, only the first reply is timed.")
def main(models: tuple[str, ...], dtype: str, tokens: int, rounds: int) -> None:
    os.environ.update(CPUDISPATCH_TUNING="off", HF_HUB_DISABLE_TELEMETRY="1")
    import torch
    from torch._inductor import config
    from transformers import AutoModel, AutoModelForCausalLM, logging

    import cpudispatch.torch

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    for name in models or ("smollm2", "minilm"):
        torch.manual_seed(0)
        kind, source = (AutoModelForCausalLM, DECODER) if name == "smollm2" else (AutoModel, ENCODER)
        model = kind.from_pretrained(source, dtype=getattr(torch, dtype)).eval()
        ids = torch.randint(1000, 30000, (1, 32 if name == "smollm2" else 128))
        eager = model.forward
        ours = torch.compile(eager, backend="cpudispatch", dynamic=name == "smollm2")

        def call(forward: Any, *, frozen: bool = False, model: Any = model, ids: Any = ids) -> Any:
            model.forward = forward
            with config.patch(freezing=frozen):
                if not model.can_generate():
                    return model(ids)
                return model.generate(ids, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)

        call(eager)
        start, before = process_time(), psutil.Process().memory_info().rss
        call(ours)
        grown = (psutil.Process().memory_info().rss - before) / 2**20
        click.echo(f"{name}: the first call took {process_time() - start:.1f} s and {grown:.0f} MiB")
        phases = torch._dynamo.utils.compilation_time_metrics
        whole, backend = (
            sum(phases[each]) for each in ("_compile.compile_inner", "OutputGraph.call_user_compiler")
        )
        hits = torch._dynamo.utils.counters["aot_autograd"].pop("autograd_cache_hit", 0)
        click.echo(f"tracing {whole:.1f} s, of which {backend:.1f} after Dynamo; {hits} graphs were cached")
        phases.clear()
        click.echo(cpudispatch.torch.report(clear=True))
        if not rounds:
            continue
        results = (
            [forward(ids)[0].float() for forward in (eager, ours)]
            if name == "minilm"
            else [eager(ids).logits[0, -1].float(), _first_logits(model, ours, ids)]
        )
        call(ours, frozen=True)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            contenders = {
                "eager": lambda eager=eager, call=call: call(eager),
                "cpudispatch": lambda ours=ours, call=call: call(ours),
                "frozen": lambda ours=ours, call=call: call(ours, frozen=True),
            }
            _compare(f"{name}, {threads} threads", contenders, rounds * (1 if name == "smollm2" else 5))
        model.forward = eager
        exact = model.float()(ids)[0]
        exact = exact if name == "minilm" else exact[0, -1]
        errors = [f"{(y - exact).norm() / exact.norm():.1e}" for y in results]
        click.echo(f"{name}: from float32, eager is {errors[0]} away and cpudispatch {errors[1]}")


def _first_logits(model: Any, forward: Any, ids: Any) -> Any:
    """Through `generate`, whose graphs are compiled already."""
    model.forward = forward
    reply = model.generate(
        ids, do_sample=False, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
    )
    return reply.logits[0][0]


if __name__ == "__main__":
    main()
