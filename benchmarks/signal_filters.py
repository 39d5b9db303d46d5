"""`cpudispatch.signal.convolve` beside SciPy's direct method, `fftconvolve` and `oaconvolve`, as a table.

Every call gets both arrays anew, so nobody keeps a spectrum. SciPy's FFT has as many workers as we have
threads. The contenders share a process and take turns; only ours has a pool, and a pause lets that sleep.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial

import click
import numpy as np
import scipy.fft
import scipy.signal

import cpudispatch as cd
from benchmarks.contenders import Variant
from benchmarks.stopwatch import Stopwatch
from cpudispatch.machine.cpu import cpu_brand

Shape = tuple[int, ...]

TAPS = (5, 17, 65, 257, 1025, 4097, 16_385, 50_000)
SIDES = (3, 7, 15, 31, 63, 127)
CASES: dict[str, list[tuple[Shape, Shape]]] = {
    "signals": [((length,), (taps,)) for length in (100_000, 1_000_000) for taps in TAPS],
    "short": [((10_000,), (taps,)) for taps in TAPS[:6]],
    "images": [((size, size), (side, side)) for size in (256, 1024) for side in SIDES],
}
# With more taps than this SciPy's direct method is far behind its FFT, and takes up to minutes.
MOST_DIRECT_TAPS = {1: 1025, 2: 49}


def contenders(x: np.ndarray, w: np.ndarray, mode: str) -> dict[str, Callable[[], np.ndarray]]:
    functions = {"ours": cd.signal.convolve, "fftconvolve": scipy.signal.fftconvolve}
    functions["oaconvolve"] = scipy.signal.oaconvolve
    if w.size <= MOST_DIRECT_TAPS[w.ndim]:
        direct = partial(scipy.signal.convolve, method="direct")
        functions["direct"] = direct if w.ndim == 1 else scipy.signal.convolve2d
    return {name: partial(function, x, w, mode) for name, function in functions.items()}


def measure(shapes: tuple[Shape, Shape], dtype: str, mode: str, rounds: int) -> dict[str, float]:
    """Each contender's median seconds."""
    random = np.random.default_rng(0)
    x, w = (random.standard_normal((*shape, 2)).view(complex)[..., 0] for shape in shapes)
    if np.dtype(dtype).kind != "c":
        x, w = x.real, w.real
    truth = scipy.signal.fftconvolve(x, w, mode)
    calls = contenders(x.astype(dtype), w.astype(dtype), mode)
    for name, call in calls.items():
        if not abs(call() - truth).max() <= 200 * np.finfo(dtype).eps * abs(truth).max():
            raise click.ClickException(f"{name} is wrong on {shapes}")
    watches = {name: Stopwatch(Variant(name, call, call, x.max)) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, watch in watches.items():
            time.sleep(0.003)
            times[name].append(watch.burst())
    return {name: statistics.median(samples) for name, samples in times.items()}


@click.command()
@click.argument("kinds", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--threads", default=1, show_default=True)
@click.option(
    "--dtype", default="float32", type=click.Choice(["float32", "float64", "complex64", "complex128"])
)
@click.option("--mode", default="same", type=click.Choice(["full", "same", "valid"]))
@click.option("--rounds", default=5, show_default=True)
def main(kinds: tuple[str, ...], threads: int, dtype: str, mode: str, rounds: int) -> None:
    """Time filters on signals, images or short signals; by default on all."""
    cd.set_num_threads(threads)
    click.echo(f"{cpu_brand()}, {threads} threads, {dtype}, mode {mode!r}, SciPy {scipy.__version__}\n")
    click.echo("| Input | Filter | Ours, ms | SciPy's best, ms | Which | Ratio |\n" + "|---" * 6 + "|")
    ratios = []
    for shapes in (case for kind in kinds or CASES for case in CASES[kind]):
        with scipy.fft.set_workers(threads):
            times = measure(shapes, dtype, mode, rounds)
        ours, best = times.pop("ours"), min(times, key=times.__getitem__)
        ratios.append(times[best] / ours)
        sizes = " | ".join("×".join(f"{size:,}" for size in shape) for shape in shapes)
        click.echo(f"| {sizes} | {ours * 1e3:.2f} | {times[best] * 1e3:.2f} | {best} | {ratios[-1]:.2f}× |")
    click.echo(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×, worst {min(ratios):.2f}×")


if __name__ == "__main__":
    main()
