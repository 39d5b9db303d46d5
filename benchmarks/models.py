"""Whole models, beside ONNX Runtime and OpenVINO: `python -m benchmarks.models [MODEL...]`.

Each library runs in a process of its own, which is suspended while another is timed. The call that is
timed is the one that a user makes, from a NumPy array to NumPy arrays.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import numpy as np
import psutil

MINILM = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}
MODELS = ("vgg16", "resnet18", "resnet50", "mobilenet_v2", "minilm", "unet", "deeplab", "yolo")
TOKENS = 128
BURST_SECONDS = 0.15
# The largest difference from ONNX Runtime, as a share of the largest output. Quantising amplifies rounding.
TOLERANCE = {"minilm_int8": 0.1}
FLOAT_TOLERANCE = 1e-4

Feed = dict[str, np.ndarray]
Run = Callable[[], list[np.ndarray]]


def open_cpudispatch(library: Any, path: str, feed: Feed, threads: int) -> Run:
    library.set_num_threads(threads)
    model = library.load(path)
    return lambda: model.run(None, feed)


def open_onnxruntime(library: Any, path: str, feed: Feed, threads: int) -> Run:
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = library.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def open_openvino(library: Any, path: str, feed: Feed, threads: int) -> Run:
    core = library.Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in feed.items()})  # it is fastest with fixed shapes
    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda: list(request.infer(feed, share_inputs=True).values())


LIBRARIES = {"cpudispatch": open_cpudispatch, "onnxruntime": open_onnxruntime, "openvino": open_openvino}


def _serve(connection: Connection, name: str, path: str, feed: Feed, threads: int) -> None:
    library = import_module(name)
    if name == "cpudispatch":
        import_module("cpudispatch.onnx.model")  # it is imported lazily, and nobody's imports are timed
    start = perf_counter()
    run = LIBRARIES[name](library, path, feed, threads)
    outputs = run()
    connection.send((perf_counter() - start, outputs))
    while connection.recv():
        run()  # brings the weights back into the cache, and wakes the pool
        samples = []
        while sum(samples) < BURST_SECONDS:
            start = perf_counter()
            run()
            samples.append(perf_counter() - start)
        connection.send(statistics.median(samples))
    connection.send(_peak_megabytes())


def _peak_megabytes() -> float | None:
    """From /proc, since `getrusage` carries the parent's peak over into a new process."""
    status = Path("/proc/self/status")
    if not status.exists():
        return None
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024


class Contender:
    def __init__(self, name: str, path: Path, feed: Feed, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, name, str(path), feed, threads))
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


def model_file(name: str, folder: Path) -> tuple[Path, Feed]:
    """A model's file, and an input for it."""
    random = np.random.default_rng(0)
    if name in MINILM:
        from huggingface_hub import hf_hub_download

        ones = np.ones((1, TOKENS), np.int64)
        tokens = random.integers(1000, 30000, ones.shape)
        feed = {"input_ids": tokens, "attention_mask": ones, "token_type_ids": 0 * ones}
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", MINILM[name])), feed

    import onnx

    from benchmarks.model_builders import BUILDERS

    path = Path(name) if name.endswith(".onnx") else folder / f"{name}.onnx"
    if name in BUILDERS and not path.exists():
        onnx.save(BUILDERS[name](), path)
    from cpudispatch.onnx.model import inspect

    return path, inspect(path)._inputs.made_up()


def compare(name: str, path: Path, feed: Feed, threads: int, rounds: int) -> dict[str, Any]:
    with ExitStack() as stack:
        contenders = {}
        for library in filter(find_spec, LIBRARIES):
            contenders[library] = Contender(library, path, feed, threads)
            stack.callback(contenders[library].close)
        expected = contenders["onnxruntime"].outputs
        for library, contender in contenders.items():
            for output, truth in zip(contender.outputs, expected, strict=True):
                if output.shape != truth.shape:
                    raise click.ClickException(f"{library} gives {output.shape} for {truth.shape} on {name}")
                error = np.abs(output - truth).max() / np.abs(truth).max()
                if not error <= TOLERANCE.get(name, FLOAT_TOLERANCE):
                    raise click.ClickException(f"{library} differs from onnxruntime by {error:.2g} on {name}")

        times: dict[str, list[float]] = {library: [] for library in contenders}
        for turn in range(rounds):
            for library in list(contenders)[:: -1 if turn % 2 else 1]:
                times[library].append(contenders[library].ask(True))
        figures = {
            library: {
                "ms": statistics.median(times[library]) * 1e3,
                "load_s": contender.load_seconds,
                "peak_mb": contender.ask(False),
            }
            for library, contender in contenders.items()
        }
    best_peer = min(figure["ms"] for library, figure in figures.items() if library != "cpudispatch")
    return {"model": name, "threads": threads, "ratio": best_peer / figures["cpudispatch"]["ms"], **figures}


def _table_row(result: dict[str, Any]) -> str:
    figures = [result.get(library, {}) for library in LIBRARIES]

    def cells(key: str, digits: int) -> list[str]:
        return [f"{figure[key]:.{digits}f}" if figure.get(key) else "-" for figure in figures]

    row = [result["model"], str(result["threads"]), *cells("ms", 1), f"{result['ratio']:.2f}×"]
    return f"| {' | '.join([*row, ' / '.join(cells('load_s', 2)), ' / '.join(cells('peak_mb', 0))])} |"


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--threads", "-t", multiple=True, type=int, default=(1, 2), show_default=True)
@click.option("--rounds", default=7, show_default=True)
@click.option("--tuned", is_flag=True, help="Use stored tuning results and the shipped tables.")
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the built models here.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON record for each line.")
def main(
    models: tuple[str, ...],
    threads: tuple[int, ...],
    rounds: int,
    tuned: bool,
    folder: Path | None,
    as_json: bool,
) -> None:
    """Time models: an .onnx file, minilm_int8, or one of the default ones."""
    from cpudispatch.machine.cpu import cpu_brand, detect_cpu

    if unknown := [name for name in models if name not in (*MODELS, *MINILM) and not name.endswith(".onnx")]:
        raise click.UsageError(f"{unknown[0]!r} is no .onnx file, and none of {', '.join(MODELS)}")
    if not find_spec("onnxruntime"):
        raise click.UsageError("outputs are checked against onnxruntime: pip install 'cpudispatch[peers]'")
    os.environ.update(CPUDISPATCH_TUNING="use" if tuned else "off", ORT_DISABLE_TELEMETRY="1")
    # NumPy's BLAS is nobody's kernel here, so it gets no pool that could spin.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if not find_spec("openvino"):
        click.echo("openvino is not installed, and is left out.", err=True)
    if not as_json:
        click.echo(f"{cpu_brand()} ({detect_cpu().hw_id}, {detect_cpu().isa})\n")
        times = " | ".join(f"{library} ms" for library in LIBRARIES)
        click.echo(f"| Model | Threads | {times} | Ratio | Load and first run, s | Peak memory, MiB |")
        click.echo("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in models or MODELS:
            path, feed = model_file(name, folder)
            for count in threads:
                result = compare(name, path, feed, count, rounds)
                click.echo(json.dumps(result) if as_json else _table_row(result))


if __name__ == "__main__":
    main()
