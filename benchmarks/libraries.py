"""Libraries that are written for ONNX Runtime, with and without the patch: `python -m benchmarks.libraries`.

Each does its usual work from end to end, on inputs of changing sizes, after a warm-up on three others.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import numpy as np

MINILM, VOICE = "Xenova/all-MiniLM-L6-v2", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_TOKENIZER = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
FILES = {
    "fastembed": [(MINILM, name) for name in ("onnx/model.onnx", *_TOKENIZER)],
    "piper": [("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")],
}
WORDS = (
    "the quick river carries seven small boats past an old mill while children watch from the bridge".split()
)
CALLS, WARM_UP = 20, 3
Task = Callable[[int], Any]


def _sentence(number: int) -> str:
    random = np.random.default_rng(number)
    return " ".join(random.choice(WORDS, random.integers(4, 30))) + "."


def _files(name: str) -> list[Path]:
    from huggingface_hub import hf_hub_download

    return [Path(hf_hub_download(*file)) for file in FILES[name]]


def fastembed() -> Task:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    if MINILM not in [model["model"] for model in TextEmbedding.list_supported_models()]:
        TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    model = TextEmbedding(MINILM, specific_model_path=str(_files("fastembed")[1].parent))
    return lambda number: np.array(list(model.embed([_sentence(4 * number + i) for i in range(4)])))


def optimum() -> Task:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    folder = _files("fastembed")[1].parent
    model = ORTModelForFeatureExtraction.from_pretrained(folder, subfolder="onnx", file_name="model.onnx")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return lambda number: model(**tokenizer(_sentence(number), return_tensors="pt"))[0].numpy()


def piper() -> Task:
    from piper import PiperVoice, SynthesisConfig

    voice, quiet = PiperVoice.load(*_files("piper")), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda number: np.concatenate(
        [c.audio_float_array for c in voice.synthesize(_sentence(number), quiet)]
    )


def rapidocr() -> Task:
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    engine = RapidOCR()

    def read(number: int) -> Any:
        page = Image.new("RGB", (800 + 24 * number, 600), "white")
        for line in range(6):
            text = _sentence(6 * number + line)[:45]
            ImageDraw.Draw(page).text((20, 30 + 90 * line), text, "black", font_size=32)
        return engine(np.array(page)).txts

    return read


TASKS = {task.__name__: task for task in (fastembed, optimum, piper, rapidocr)}


def difference(found: Any, expected: Any) -> float:
    """Relative to the norm, for numbers. Texts are equal or not."""
    if not isinstance(expected, np.ndarray) or found.shape != expected.shape:
        return float(not np.array_equal(found, expected))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _timed(name: str, is_patched: bool) -> tuple[float, list[Any]]:
    if is_patched:
        import cpudispatch

        warnings.filterwarnings("error", "cpudispatch leaves")
        cpudispatch.patch_onnxruntime()
    task = TASKS[name]()
    for number in range(WARM_UP):
        task(CALLS + number)
    start = perf_counter()
    results = list(map(task, range(CALLS)))
    return (perf_counter() - start) / CALLS, results


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(TASKS)))
@click.option("--rounds", default=3, show_default=True)
def main(names: tuple[str, ...], rounds: int) -> None:
    """Time libraries at their defaults. A round before the counted ones fills our code cache."""
    os.environ.update(CPUDISPATCH_TUNING="off", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    click.echo(
        "| Library | ONNX Runtime, ms a call | Patched | Ratio | Largest difference |\n" + "|---" * 5 + "|"
    )
    for name in names or TASKS:
        runs: list[list[Any]] = [[], []]
        for is_patched in [True, *[False, True] * rounds]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                runs[is_patched].append(pool.submit(_timed, name, is_patched).result())
        theirs, ours = (statistics.median(seconds for seconds, _ in side[-rounds:]) * 1e3 for side in runs)
        largest = max(map(difference, runs[1][-1][1], runs[0][-1][1]))
        click.echo(f"| {name} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f}× | {largest:.1g} |")


if __name__ == "__main__":
    main()
