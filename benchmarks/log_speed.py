"""How fast a long log is read, and in how much memory: `python -m benchmarks.log_speed`.

The log repeats the executions of a sample, each with a timestamp and a time of its own. Every figure is
for a whole process, start-up included.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cpuinfo

SAMPLE = Path(__file__).parents[1] / "tests/logs/samples/onednn_3.12_torch_zoo_avx2.log"
COUNT_RECORDS = "import sys, cpudispatch.logs; print(sum(1 for _ in cpudispatch.logs.read(sys.argv[1])))"


def write_log(path: Path, lines: int) -> None:
    prefix = "onednn_verbose,v1,"
    executions = [line for line in SAMPLE.read_text().splitlines() if ",exec," in line]
    records = itertools.cycle(line.removeprefix(prefix).rpartition(",")[0] for line in executions)
    rng = random.Random(0)
    with path.open("w") as log:
        for number in range(lines):
            log.write(f"{prefix}{1.7e12 + number:f},{next(records)},{rng.expovariate(1):g}\n")


def run(*arguments: str) -> tuple[bytes, str]:
    """The output of a Python process, and its time and peak memory."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return output, f"{time.perf_counter() - start:5.1f} s {usage.ru_maxrss / 1024:5.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[10_000, 1_000_000])
    sizes = parser.parse_args().lines
    print(cpuinfo.get_cpu_info()["brand_raw"])
    for lines in sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "long.log")
            write_log(path, lines)
            report, command_cost = run("-m", "cpudispatch", "log", "--json", str(path))
            count, read_cost = run("-c", COUNT_RECORDS, str(path))
        if not json.loads(report)["executed"] == int(count) == lines:
            sys.exit("records were lost")
        print(f"{lines:>10,} lines   cpudispatch log: {command_cost}   logs.read: {read_cost}")


if __name__ == "__main__":
    main()
