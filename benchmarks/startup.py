"""What starting costs: the import, the first call with a cold and a warm cache, and new layers and sizes.

    python -m benchmarks.startup [MODEL...]

Every figure comes from fresh processes that use a temporary cache. The yardstick for a warm start is
a process that only loads and calls one cached Numba function; the two take turns.

With models, it times a start beside ONNX Runtime and OpenVINO: from before the library's import, with NumPy
loaded, to the first answer. A process before those fills our cache. It also gives each process's peak memory
after three more calls, and our start with the code cached but no plan stored.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np

from benchmarks.exports import decoder_feed
from benchmarks.models import LIBRARIES, make_feeds, model_file
from cpudispatch.cli.output import print_table
from cpudispatch.machine.cpu import cpu_brand, detect_cpu

YARDSTICK = """
import numba, numpy

@numba.njit(cache=True)
def first(x):
    return x[0]

first(numpy.ones(1))
"""

IMPORT = """
import time, numpy
start = time.perf_counter()
import cpudispatch
print(time.perf_counter() - start)
"""

FIRST_CONV = """
import numpy as np, cpudispatch as cd
cd.conv(np.ones((1, 64, 56, 56), "f4"), np.ones((64, 64, 3, 3), "f4"), padding=1)
"""

# Prints what the first call with a shape costs beyond the second.
NEW_SHAPES = """
import json, time, numpy as np, cpudispatch as cd

def extra(size, inputs, outputs, kernel, groups=1):
    x = np.ones((1, inputs, size, size), "f4")
    w = np.ones((outputs, inputs // groups, kernel, kernel), "f4")
    times = []
    for _ in range(2):
        start = time.perf_counter()
        cd.conv(x, w, padding=kernel // 2, groups=groups)
        times.append(time.perf_counter() - start)
    return times[0] - times[1]

kinds = [extra(28, 64, 64, 3), extra(28, 64, 64, 1), extra(28, 64, 64, 5), extra(28, 64, 64, 3, 64)]
layers = [
    extra(23, channels, *rest)
    for channels in (20, 43, 72, 150)
    for rest in ((channels + 9, 3), (2 * channels, 1), (channels - 3, 5), (channels, 5, channels))
]
sizes = [extra(size, 64, 64, 3) for size in range(29, 60)]
print(json.dumps({"kinds": kinds, "layers": layers, "sizes": sizes}))
"""

FIRST_ANSWER = """
import json, sys, time, numpy as np
library, path, threads, feed, output = sys.argv[1:]
threads, feed = int(threads), dict(np.load(feed))
start = time.perf_counter()
if library == "cpudispatch":
    import cpudispatch
    cpudispatch.set_num_threads(threads)
    run = cpudispatch.load(path).run
elif library == "onnxruntime":
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    run = onnxruntime.InferenceSession(path, options).run
else:
    import openvino
    options = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    if not path.endswith(("int8.onnx", "4bit.onnx", "quantized.onnx")):
        options["INFERENCE_PRECISION_HINT"] = "f32"
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    run = lambda _, feed: list(request.infer(feed, share_inputs=True).values())
y = run(None, feed)[0]
seconds = time.perf_counter() - start
np.save(output, y)
del y
for _ in range(3):
    run(None, feed)
peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) / 1024
print(json.dumps([seconds, peak]))
"""


def run_script(
    folder: Path, name: str, source: str, *arguments: object, **variables: str
) -> tuple[float, str]:
    """Run a script in a new process. Return the seconds from its start to its exit, and its output."""
    script = folder / f"{name}.py"
    if not script.exists():  # Numba's cache goes stale when the file is written again
        script.write_text(source)
    environment = os.environ | {
        "CPUDISPATCH_CACHE_DIR": str(folder / "cache"),
        "CPUDISPATCH_TUNING_FILE": str(folder / "tuning.json"),
        "NUMBA_CACHE_DIR": str(folder / "numba"),
        # An installed package has its bytecode, so let the first process write it.
        "PYTHONDONTWRITEBYTECODE": "",
        "ORT_DISABLE_TELEMETRY": "1",
        **variables,
    }
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, script, *map(str, arguments)], env=environment, text=True
    )
    return time.perf_counter() - start, output


def first_feed(name: str, path: Path) -> dict[str, np.ndarray]:
    """A sentence of 60 phonemes, a prompt of 40 tokens, or else the inputs that `benchmarks.models` takes."""
    from cpudispatch.onnx.model import inspect

    random = np.random.default_rng(0)
    if name.startswith("piper"):
        phonemes = random.integers(1, 100, (1, 60))
        return {"input": phonemes, "input_lengths": np.array([60]), "scales": np.float32([0, 1, 0])}
    if name.startswith("smollm2"):
        return decoder_feed(inspect(path).get_inputs(), random.integers(100, 30000, 40), None)
    return make_feeds(name, path, 1)[0]


def first_answers(name: str, folder: Path, threads: int, rounds: int) -> list[str]:
    path, feed = model_file(name, folder), folder / f"{name}.npz"
    if not feed.exists():
        np.savez(feed, **first_feed(name, path))

    def start(library: str, **variables: str) -> list[float]:
        arguments = library, path, threads, feed, folder / f"{library}.npy"
        variables |= {"CPUDISPATCH_TUNING": "off", "OPENBLAS_NUM_THREADS": "1"}
        return json.loads(run_script(folder, "first_answer", FIRST_ANSWER, *arguments, **variables)[1])

    start("cpudispatch")
    runs: dict[str, list[list[float]]] = {library: [] for library in filter(find_spec, LIBRARIES)}
    for turn in range(rounds):
        for library in list(runs)[:: (-1) ** turn]:
            runs[library].append(start(library))
    ours, theirs = (np.load(folder / f"{library}.npy") for library in ("cpudispatch", "onnxruntime"))
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    unplanned = start("cpudispatch", CPUDISPATCH_PLAN_CACHE_MIB="0")
    row = [name]
    for figures, form in zip(np.median(list(runs.values()), axis=1).T, (".2f", ".0f"), strict=True):
        row += [" / ".join(format(x, form) for x in figures), f"{min(figures[1:]) / figures[0]:.2f}×"]
    return [*row, f"{unplanned[0]:.2f} s, {unplanned[1]:.0f} MiB", f"{error:.1g}"]


@click.command(help=__doc__)
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--threads", "-t", type=click.IntRange(min=1), default=2, show_default=True, help="For models.")
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the models and their cache here.")
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
def main(models: tuple[str, ...], threads: int, folder: Path | None, rounds: int) -> None:
    if not models:
        return first_calls(rounds)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        table = [first_answers(name, folder, threads, rounds) for name in models]
    headings = [
        "Model",
        ">First answer, s",
        ">Ratio",
        ">Peak, MiB",
        ">Ratio",
        ">No stored plan",
        ">Difference",
    ]
    libraries = " / ".join(filter(find_spec, LIBRARIES))
    print_table(headings, table, f"{cpu_brand()} ({detect_cpu().hw_id}): {libraries}")


def first_calls(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cold = run_script(folder, "first_conv", FIRST_CONV)[0]
        run_script(folder, "yardstick", YARDSTICK)
        warm, yardstick, imports = [], [], []
        for _ in range(rounds):
            warm.append(run_script(folder, "first_conv", FIRST_CONV)[0])
            yardstick.append(run_script(folder, "yardstick", YARDSTICK)[0])
            imports.append(float(run_script(folder, "bare_import", IMPORT)[1]))
        new = json.loads(run_script(folder, "new_shapes", NEW_SHAPES)[1])

    median = statistics.median
    rows = [
        ("import cpudispatch, beyond NumPy", median(imports), "50"),
        ("process with one cd.conv, empty cache", cold, "10000"),
        ("process with one cd.conv, warm cache", median(warm), "yardstick + 300"),
        ("yardstick: process with one cached Numba function", median(yardstick), ""),
        ("the first layer of another kind, longest", max(new["kinds"][1:]), ""),
        ("a layer not seen before, median", median(new["layers"]), "60"),
        ("a layer not seen before, longest", max(new["layers"]), "60"),
        ("a new image size, median", median(new["sizes"]), "0.2"),
        ("a new image size, longest", max(new["sizes"]), ""),
    ]
    table = [(what, f"{seconds * 1e3:.1f}", target) for what, seconds, target in rows]
    print_table(["Cost of", ">ms", ">Target"], table, f"{cpu_brand()} ({detect_cpu().hw_id})")


if __name__ == "__main__":
    main()
