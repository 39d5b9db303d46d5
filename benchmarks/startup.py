"""What starting costs: the import, the first call with a cold and a warm cache, and new layers and sizes.

    python -m benchmarks.startup

Every figure comes from fresh processes that use a temporary cache. The yardstick for a warm start is
a process that only loads and calls one cached Numba function; the two take turns.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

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


def run_script(folder: Path, name: str, source: str) -> tuple[float, str]:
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
    }
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    return time.perf_counter() - start, output


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
def main(rounds: int) -> None:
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
