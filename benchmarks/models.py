"""Whole models, beside ONNX Runtime and OpenVINO: `python -m benchmarks.models [MODEL...]`.

Each library runs in a process of its own, which is suspended while another is timed. The call that is
timed is the one that a user makes, from a NumPy array to NumPy arrays.

Outputs are checked first, against ONNX Runtime's for the float model. Rounding to 8 bits turns a last bit
into a large difference, so a quantized model is judged by its mean error, which may be a tenth above that of
ONNX Runtime on the same file.
"""

from __future__ import annotations

import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import numpy as np
import psutil

from benchmarks.exports import DERIVED, EXPORTS, T5
from benchmarks.real_inputs import PHOTOGRAPHS, Feed, crops, passages

HUB = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
MODELS = ("vgg16", "resnet18", "resnet50", "mobilenet_v2", "minilm", "unet", "deeplab", "yolo")
QUANTIZED = "_int8"  # after the name of a model
AT_DEFAULTS = "BENCHMARK_PEERS_AT_DEFAULTS"  # tells the contenders' processes that they may round
HIGH_TOLERANCE = 2e-3  # of an output's norm
TOKENS = 128
BURST_SECONDS = 0.15
FLOAT_TOLERANCE = 1e-4  # of an output's norm
# Of the largest output, for any one element. On Whisper's encoder, every library is some 1e-4 from float64.
ELEMENT_TOLERANCE = 1e-3
QUANTIZED_MARGIN = 1.1
ON_REAL_INPUTS = ("resnet50_pretrained", "t5_encoder")  # whose time depends on the zeros that those lead to
INPUTS = 12  # of these and of quantized models, whose mean error is taken over them; each call gets the next

Run = Callable[[], list[np.ndarray]]


def open_cpudispatch(library: Any, path: str, feed: Feed, threads: int) -> Run:
    library.set_num_threads(threads)
    model = library.load(path)
    return lambda: model.run(None, feed)


def open_onnxruntime(library: Any, path: str, feed: Feed, threads: int) -> Run:
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    session = library.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def open_openvino(library: Any, path: str, feed: Feed, threads: int) -> Run:
    core = library.Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in feed.items()})  # it is fastest with fixed shapes
    options = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    if not os.environ.get(AT_DEFAULTS):
        options["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda: list(request.infer(feed, share_inputs=True).values())


LIBRARIES = {"cpudispatch": open_cpudispatch, "onnxruntime": open_onnxruntime, "openvino": open_openvino}


def _refill(feed: Feed, other: Feed) -> None:
    for name, array in other.items():
        feed[name][...] = array


def _outputs(run: Run, feed: Feed, feeds: list[Feed]) -> list[np.ndarray]:
    """Of all `feeds` in turn, each copied into the arrays that `run` reads."""
    outputs = []
    for other in feeds:
        _refill(feed, other)
        outputs += map(np.array, run())
    return outputs


def _serve(connection: Connection, name: str, path: str, feeds: list[Feed], threads: int) -> None:
    feed = {key: array.copy() for key, array in feeds[0].items()}
    start = perf_counter()
    run = LIBRARIES[name](import_module(name), path, feed, threads)
    run()
    connection.send((perf_counter() - start, _outputs(run, feed, feeds)))
    coming = itertools.cycle(feeds)
    while connection.recv():
        run()  # brings the weights back into the cache, and wakes the pool
        samples = []
        while sum(samples) < BURST_SECONDS:
            _refill(feed, next(coming))
            start = perf_counter()
            run()
            samples.append(perf_counter() - start)
        connection.send(statistics.median(samples))
    connection.send(peak_megabytes())


def peak_megabytes() -> float | None:
    """From /proc, since `getrusage` carries the parent's peak over into a new process."""
    status = Path("/proc/self/status")
    if not status.exists():
        return None
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024


class Contender:
    def __init__(self, name: str, path: Path, feeds: list[Feed], threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, name, str(path), feeds, threads))
        self._process.start()
        far_end.close()
        self._control = psutil.Process(self._process.pid)
        self.load_seconds, self.outputs = self._connection.recv()
        self._control.suspend()

    def ask(self, another_burst: bool) -> Any:
        """Seconds a call, or at the end the peak memory."""
        self._control.resume()
        self._connection.send(another_burst)
        answer = self._connection.recv()
        if another_burst:
            self._control.suspend()
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def model_file(name: str, folder: Path) -> Path:
    if name in HUB:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*HUB[name]))

    import onnx

    from benchmarks.model_builders import BUILDERS
    from benchmarks.operator_models import OPERATOR_MODELS

    builders = BUILDERS | OPERATOR_MODELS
    path = Path(name) if name.endswith(".onnx") else folder / f"{name}.onnx"
    if path.exists() or name.endswith(".onnx"):
        return path
    folder.mkdir(parents=True, exist_ok=True)
    stem, mark, last = name.rpartition("_")
    if name in builders:
        onnx.save(builders[name](), path)
    elif name in EXPORTS:
        EXPORTS[name](path)
    elif mark + last in DERIVED:
        DERIVED[mark + last](model_file(stem, folder), path)
    elif mark + last == QUANTIZED:
        original = model_file(stem, folder)
        quantize_statically(original, path, make_feeds(name, original, 4))
    else:
        raise click.UsageError(
            f"{name!r} is no .onnx file, and none of {', '.join([*builders, *HUB, *EXPORTS])}"
        )
    return path


def quantize_statically(original: Path, path: Path, feeds: list[Feed], **options: Any) -> None:
    """By ONNX Runtime's recipe: BatchNorm folded, then uint8 activations and int8 weights per channel."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self) -> Feed | None:
            return next(self.remaining, None)

    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8} | options
    quantization.quant_pre_process(original, path, skip_symbolic_shape=True)
    quantization.quantize_static(path, path, Reader(), **options)


def make_feeds(name: str, path: Path, count: int) -> list[Feed]:
    """Inputs of one shape."""
    from cpudispatch.onnx.model import inspect

    random = np.random.default_rng(0)
    if name.startswith("resnet50_pretrained"):
        return crops(PHOTOGRAPHS * count, 1)[:count]
    if name.startswith("t5_encoder"):
        return [{"input_ids": ids[None]} for ids in passages(T5, count, TOKENS)]
    if name.startswith("minilm"):
        ones = np.ones((1, TOKENS), np.int64)
        texts = random.integers(1000, 30000, (count, *ones.shape))
        return [{"input_ids": text, "attention_mask": ones, "token_type_ids": 0 * ones} for text in texts]
    feed = inspect(path)._inputs.made_up()
    return [
        {key: random.permutation(array.ravel()).reshape(array.shape) for key, array in feed.items()}
        for _ in range(count)
    ]


def check(
    outputs: dict[str, list[np.ndarray]], truths: list[np.ndarray], is_quantized: bool
) -> dict[str, float]:
    """Each library's mean error, relative to an output's norm. Raises ValueError if one is wrong."""
    errors = {}
    for library, results in outputs.items():
        shares = []
        for result, truth in zip(results, truths, strict=True):
            if result.shape != truth.shape:
                raise ValueError(f"{library} gives {result.shape} for {truth.shape}")
            difference = result - truth.astype(np.float64)
            largest = np.abs(difference).max() / np.abs(truth).max()
            shares.append(float(np.linalg.norm(difference) / np.linalg.norm(truth)))
            is_close = largest <= ELEMENT_TOLERANCE and shares[-1] <= FLOAT_TOLERANCE
            if not (is_quantized or os.environ.get(AT_DEFAULTS) or is_close):
                raise ValueError(f"{library} differs from onnxruntime by {largest:.2g}")
        errors[library] = statistics.mean(shares)
    # A peer's 8-bit kernels may saturate. That is not refused, since its error stands beside its time.
    ours, theirs = errors["cpudispatch"], errors["onnxruntime"]
    if is_quantized and not ours <= QUANTIZED_MARGIN * theirs:
        raise ValueError(f"cpudispatch is {ours:.3g} from the float model, and onnxruntime {theirs:.3g}")
    if not is_quantized and not ours <= HIGH_TOLERANCE:
        raise ValueError(f"cpudispatch is {ours:.3g} from float32")
    return errors


def compare(name: str, path: Path, float_path: Path | None, threads: int, rounds: int) -> dict[str, Any]:
    """`float_path` is the model that `path` was quantized from, if it was."""
    feeds = make_feeds(name, path, INPUTS if float_path or name.startswith(ON_REAL_INPUTS) else 1)
    with ExitStack() as stack:

        def start(library: str, model: Path) -> Contender:
            return stack.enter_context(closing(Contender(library, model, feeds, threads)))

        contenders = {library: start(library, path) for library in filter(find_spec, LIBRARIES)}
        judge = start("onnxruntime", float_path) if float_path else contenders["onnxruntime"]
        outputs = {library: contender.outputs for library, contender in contenders.items()}
        try:
            errors = check(outputs, judge.outputs, is_quantized=float_path is not None)
        except ValueError as error:
            raise click.ClickException(f"{name}: {error}") from None

        times: dict[str, list[float]] = {library: [] for library in contenders}
        for turn in range(rounds):
            for library in list(contenders)[:: -1 if turn % 2 else 1]:
                times[library].append(contenders[library].ask(True))
        figures = {
            library: {
                "ms": statistics.median(times[library]) * 1e3,
                "error": errors[library],
                "load_s": contender.load_seconds,
                "peak_mb": contender.ask(False),
            }
            for library, contender in contenders.items()
        }
    best_peer = min(figure["ms"] for library, figure in figures.items() if library != "cpudispatch")
    return {"model": name, "threads": threads, "ratio": best_peer / figures["cpudispatch"]["ms"], **figures}


def _table_row(result: dict[str, Any]) -> str:
    figures = [result.get(library, {}) for library in LIBRARIES]

    def cells(key: str, form: str) -> list[str]:
        return ["-" if figure.get(key) is None else format(figure[key], form) for figure in figures]

    row = [result["model"], str(result["threads"]), *cells("ms", ".1f"), f"{result['ratio']:.2f}×"]
    row += [" / ".join(cells(*cell)) for cell in (("error", ".3g"), ("load_s", ".2f"), ("peak_mb", ".0f"))]
    return f"| {' | '.join(row)} |"


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--threads", "-t", multiple=True, type=int, default=(1, 2), show_default=True)
@click.option("--rounds", default=7, show_default=True)
@click.option("--precision", default="highest", help="Above highest, the peers may round as by default too.")
@click.option("--tuned", is_flag=True, help="Use stored tuning results and the shipped tables.")
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the built models here.")
@click.option(
    "--float-model",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The file that the models were quantized from.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON record for each line.")
def main(
    models: tuple[str, ...],
    threads: tuple[int, ...],
    rounds: int,
    precision: str,
    tuned: bool,
    folder: Path | None,
    float_model: Path | None,
    as_json: bool,
) -> None:
    """Time models: an .onnx file or a name, which may end in _int8, _4bit or _optimized."""
    from cpudispatch.machine.cpu import cpu_brand, detect_cpu

    if not find_spec("onnxruntime"):
        raise click.UsageError("outputs are checked against onnxruntime: pip install 'cpudispatch[peers]'")
    os.environ.update(CPUDISPATCH_TUNING="use" if tuned else "off", ORT_DISABLE_TELEMETRY="1")
    os.environ["CPUDISPATCH_PRECISION"] = precision
    # NumPy's BLAS is nobody's kernel here, so it gets no pool that could spin.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if not find_spec("openvino"):
        click.echo("openvino is not installed, and is left out.", err=True)
    if not as_json:
        click.echo(f"{cpu_brand()} ({detect_cpu().hw_id}, {detect_cpu().isa})\n")
        times = " | ".join(f"{library} ms" for library in LIBRARIES)
        click.echo(
            f"| Model | Threads | {times} | Ratio | Error | Import to first answer, s | Peak memory, MiB |"
        )
        click.echo("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        for name in models or MODELS:
            path = model_file(name, folder)
            is_quantized = name.endswith((QUANTIZED, "_4bit"))
            float_path = model_file(name.rpartition("_")[0], folder) if is_quantized else float_model
            os.environ[AT_DEFAULTS] = "yes" if float_path or precision != "highest" else ""
            for count in threads:
                result = compare(name, path, float_path, count, rounds)
                click.echo(json.dumps(result) if as_json else _table_row(result))


if __name__ == "__main__":
    main()
