"""What each kind of rounding costs pretrained models: `python -m benchmarks.model_accuracy`.

An error is the distance from ONNX Runtime's float32 output, as a share of that output's norm. The images are
crops of scikit-image's photographs, and the texts are paragraphs of Python's own help.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.exports import SMOLLM2, decoder_feed
from benchmarks.models import HUB, Feed, model_file, quantize_statically
from benchmarks.real_inputs import crops, paragraphs

Run = Callable[[Feed], np.ndarray]
Case = tuple[Path, Path, list[Feed]]  # the float model, its quantized form, and inputs


def resnet50(folder: Path) -> Case:
    """Calibrated on other photographs than it is judged by."""
    exact, quantized = model_file("resnet50_pretrained", folder), folder / "resnet50_calibrated.onnx"
    quantize_statically(exact, quantized, crops(["astronaut", "coffee", "immunohistochemistry"], 4))
    return exact, quantized, crops(["chelsea", "rocket", "hubble_deep_field"], 8)


def minilm(folder: Path) -> Case:
    feeds = [
        {"input_ids": ids[None], "attention_mask": ids[None] * 0 + 1, "token_type_ids": ids[None] * 0}
        for ids in paragraphs(HUB["minilm"][0], 24)
    ]
    return model_file("minilm", folder), model_file("minilm_int8", folder), feeds


def smollm2(folder: Path) -> Case:
    """Its quantized form has 4-bit weights."""
    from cpudispatch.onnx.model import inspect

    path = model_file("smollm2", folder)
    feeds = [decoder_feed(inspect(path).get_inputs(), ids, None) for ids in paragraphs(SMOLLM2, 12)]
    return path, model_file("smollm2_4bit", folder), feeds


def ours(path: Path, **options: Any) -> Run:
    import cpudispatch as cd

    model = cd.load(path, **options)
    return lambda feed: model.run(None, feed)[0]


def onnx_runtime(path: Path, *, as_written: bool = False) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def openvino_default(path: Path) -> Run:
    """bfloat16 on a CPU that has it."""
    import openvino

    model = openvino.Core().compile_model(str(path), "CPU")
    return lambda feed: model(feed)[0]


CASES = {case.__name__: case for case in (resnet50, minilm, smollm2)}
COLUMNS: dict[str, Callable[[Path, Path], Run]] = {
    '`"highest"`': lambda exact, _: ours(exact),
    '`"high"`': lambda exact, _: ours(exact, precision="high"),
    "OpenVINO's default": lambda exact, _: openvino_default(exact),
    "Quantized: ours": lambda _, quantized: ours(quantized),
    "As written": lambda _, quantized: onnx_runtime(quantized, as_written=True),
    "ONNX Runtime's": lambda _, quantized: onnx_runtime(quantized),
}


def errors(run: Run, feeds: list[Feed], truths: list[np.ndarray]) -> str:
    shares = [
        np.linalg.norm(run(feed) - truth) / np.linalg.norm(truth)
        for feed, truth in zip(feeds, truths, strict=True)
    ]
    return f"{np.mean(shares):.2e} ({max(shares):.2e})"


@click.command()
@click.argument("models", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the exported models here.")
def main(models: tuple[str, ...], folder: Path | None) -> None:
    """Print each model's mean error, and in brackets its largest."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    click.echo(f"| Model | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in models or CASES:
            exact, quantized, feeds = CASES[name](folder)
            truths = list(map(onnx_runtime(exact), feeds))
            cells = [errors(opened(exact, quantized), feeds, truths) for opened in COLUMNS.values()]
            click.echo(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
