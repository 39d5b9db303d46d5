"""Key-value caches: `python -m benchmarks.caches accuracy|speed|bound`. The text is Python's own help."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any

import click
import numpy as np

import cpudispatch as cd
from benchmarks.exports import SMOLLM2
from benchmarks.models import model_file

TYPES = ("float32", "float16", "int8")
SHORT, LONG, SCORED, CHUNK = 64, 2000, 1024, 256


def _text() -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    text = " ".join(" ".join(topic.split()[:200]) for _, topic in sorted(topics.items()))
    return np.array([Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json")).encode(text).ids])


def _medians(calls: Mapping[Any, Callable[[], Any]], repeats: int, rounds: int = 3) -> dict[Any, float]:
    """The seconds of each call. They take turns."""
    samples: dict[Any, list[float]] = {name: [] for name in calls}
    for name in [name for _ in range(rounds) for name in calls for _ in range(repeats)]:
        start = perf_counter()
        calls[name]()
        samples[name].append(perf_counter() - start)
    return {name: float(np.median(own)) for name, own in samples.items()}


def accuracy(folder: Path) -> None:
    """With float32 weights: how far each type moves the next token's distribution from a float32 cache's."""
    model, tokens = cd.load(model_file("smollm2", folder)), _text()
    chats = {dtype: model.stateful(cache_dtype=dtype) for dtype in TYPES}
    scores = {dtype: np.zeros(2) for dtype in TYPES}
    for start in range(0, SCORED, CHUNK):
        logs = {}
        for dtype, chat in chats.items():
            logits = chat.run(None, {"input_ids": tokens[:, start : start + CHUNK]})[0][0].astype(np.float64)
            logits -= logits.max(-1, keepdims=True)
            logs[dtype] = own = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
            truth = logs[TYPES[0]]
            scores[dtype] += (np.exp(truth) * (truth - own)).sum(), (truth.argmax(-1) == own.argmax(-1)).sum()
    for dtype, (divergence, same) in scores.items():
        click.echo(f"{dtype}: divergence {divergence / SCORED:.1e}, same best token {same / SCORED:.1%}")


def speed(folder: Path) -> None:
    """With 4-bit weights: a step on a short cache and on a long one."""
    model, tokens, chats = cd.load(model_file("smollm2_4bit", folder)), _text(), {}
    for dtype in TYPES:
        chats[dtype, LONG] = chat = model.stateful(cache_dtype=dtype)
        chat.run(None, {"input_ids": tokens[:, :LONG]}, last=True)
        chats[dtype, SHORT] = chat.copy()
        chats[dtype, SHORT].truncate(SHORT)
    sizes = {key: chat.nbytes for key, chat in chats.items()}
    for threads in (1, 2):
        cd.set_num_threads(threads)
        steps = {key: partial(chat.run, None, {"input_ids": tokens[:, :1]}) for key, chat in chats.items()}
        seconds = _medians(steps, 8)
        for dtype in TYPES:
            short, long = seconds[dtype, SHORT], seconds[dtype, LONG]
            rate = (sizes[dtype, LONG] - sizes[dtype, SHORT]) / (long - short) / 1e9
            click.echo(
                f"{dtype} on {threads}: {short * 1e3:.1f} ms at {SHORT}, {long * 1e3:.1f} ms at {LONG}, "
                f"{sizes[dtype, LONG] / 1e6:.0f} MB read at {rate:.1f} GB/s"
            )


def bound(folder: Path) -> None:
    """One GroupQueryAttention whose past and present are one buffer, with 100 of 8,192 places in use."""
    import onnx.parser
    import onnxruntime

    proto = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]>
        g (float[1, 1, 6144] x, float[1, 8, n, 128] k, float[1, 8, n, 128] v, int32[1] last, int32 total)
        => (float[1, 1, 4096] y, float[1, 8, n, 128] new_k, float[1, 8, n, 128] new_v) {
        y, new_k, new_v = com.microsoft.GroupQueryAttention<num_heads = 32, kv_num_heads = 8>
            (x, "", "", k, v, last, total) }""")
    options, calls, results = onnxruntime.SessionOptions(), {}, []
    options.intra_op_num_threads = 1
    for name, load in (("ours", cd.load), ("ONNX Runtime", onnxruntime.InferenceSession)):
        session, random = load(proto.SerializeToString(), options), np.random.default_rng(0)
        binding = session.io_binding()
        feed = {"x": random.standard_normal((1, 1, 6144), np.float32)}
        for item, array in (feed | {"last": np.int32([99]), "total": np.array(100, np.int32)}).items():
            binding.bind_cpu_input(item, array)
        binding.bind_output("y")
        for part in "kv":
            cache = onnxruntime.OrtValue.ortvalue_from_numpy(random.standard_normal((1, 8, 8192, 128), "f"))
            binding.bind_ortvalue_input(part, cache)
            binding.bind_ortvalue_output(f"new_{part}", cache)
            results.append(cache)
        calls[name] = partial(session.run_with_iobinding, binding)
        calls[name]()
        results.append(binding.get_outputs()[0])
    for ours, theirs in zip(results[:3], results[3:], strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)
    ours, theirs = _medians(calls, 50).values()
    click.echo(f"ours {ours * 1e6:.0f} µs, ONNX Runtime {theirs * 1e6:.0f} µs: {theirs / ours:.2f}×")


@click.command()
@click.argument("part", type=click.Choice(["accuracy", "speed", "bound"]))
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the exported models here.")
def main(part: str, folder: Path | None) -> None:
    os.environ |= {"CPUDISPATCH_TUNING": "off", "ORT_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        {"accuracy": accuracy, "speed": speed, "bound": bound}[part](folder or Path(scratch))


if __name__ == "__main__":
    main()
