"""`cpudispatch run`: a model on arrays from files."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from ..errors import ArgumentError
from ..machine.threads import MAX_THREADS, set_num_threads
from .kernels import kernels_option
from .output import json_option, print_json, print_table, print_text
from .problems import precision_option, read_shapes, shape_option

if TYPE_CHECKING:
    from ..onnx import Model


@click.command()
@click.argument("model_file", metavar="MODEL.onnx", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("inputs", nargs=-1, metavar="[[NAME=]FILE.npy]...")
@click.option(
    "--input", "-i", "more_inputs", multiple=True, metavar="[NAME=]FILE", help="Another way to give one."
)
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Save to .npy or .npz.")
@click.option("--profile", is_flag=True, help="Show each node's implementation and time.")
@click.option("--threads", type=click.IntRange(1, MAX_THREADS), help="Threads to use.")
@click.option("--priority", help="Implementations to prefer, such as cpu:jit_avx2,cpu:gemm_blas.")
@click.option("--max-isa", help="The best instruction set to use.")
@kernels_option
@precision_option
@shape_option
@json_option
def command(
    model_file: Path,
    inputs: tuple[str, ...],
    more_inputs: tuple[str, ...],
    output: Path | None,
    profile: bool,
    threads: int | None,
    priority: str | None,
    max_isa: str | None,
    precision: str | None,
    shape: tuple[str, ...],
    as_json: bool,
) -> None:
    """Run an ONNX model.

    Files without a NAME go to the model's inputs in order, and a .npz file gives its arrays by name.
    With no file at all the model runs on made-up inputs, of any --shape. That is enough for --profile.
    """
    from ..onnx import load

    if threads is not None:
        set_num_threads(threads)
    model = load(model_file, priority=priority, max_isa=max_isa, precision=precision)
    names = [value.name for value in model.get_outputs()]
    if output and output.suffix != ".npz" and (output.suffix != ".npy" or len(names) > 1):
        raise ArgumentError(
            f"--output must end in .npz, or in .npy for a single output; the model has {names}"
        )

    files = inputs + more_inputs
    if files and shape:
        raise ArgumentError("--shape is for made-up inputs, so give either it or files")
    feed = _read_feed(files, model) if files else model._inputs.made_up(read_shapes(shape))
    results = dict(zip(names, model.run(None, feed), strict=True))
    if output:
        _save(output, results)
    summaries = [_summary(name, value) for name, value in results.items()]
    report = model.profile(feed) if profile else None

    if as_json:
        timings = None if report is None else report.to_json()
        print_json({"made_up_inputs": not files, "outputs": summaries, "profile": timings})
        return
    if feed and not files:
        print_text("No input files were given, so the inputs are made up.", stderr=True)
    print_table(["Output", "Type", "Shape", ">Min", ">Max"], [[*summary.values()] for summary in summaries])
    if report is not None:
        print_text(f"\n{report}")


def _read_feed(files: Sequence[str], model: "Model") -> dict[str, np.ndarray]:
    feed: dict[str, np.ndarray] = {}
    unnamed = []
    for text in files:
        name, _, path = ("", "", text) if Path(text).exists() or "=" not in text else text.partition("=")
        content = _read(path)
        if isinstance(content, np.ndarray) and not name:
            unnamed.append(content)
            continue
        if name and not isinstance(content, np.ndarray):
            raise ArgumentError(f"{path!r} names its arrays itself, so give it without {name}=")
        arrays = {name: content} if isinstance(content, np.ndarray) else content
        if twice := arrays.keys() & feed.keys():
            raise ArgumentError(f"input {min(twice)!r} is given twice")
        feed |= arrays
    open_names = [value.name for value in model.get_inputs() if value.name not in feed]
    if len(unnamed) > len(open_names):
        raise ArgumentError(
            f"there are {len(unnamed)} files without a name, but only the inputs {open_names}"
        )
    return feed | dict(zip(open_names, unnamed, strict=False))


def _read(path: str) -> np.ndarray | dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
        except Exception:  # from NumPy, zipfile, zlib or tokenize, depending on the damage
            raise ArgumentError(f"{path!r} is damaged, or is no .npy or .npz file of numbers") from None


def _save(path: Path, results: dict[str, Any]) -> None:
    for name, value in results.items():
        if not isinstance(value, np.ndarray):
            raise ArgumentError(
                f"output {name!r} is a {type(value).__name__}, which {path.suffix} cannot hold"
            )
    if path.suffix == ".npy":
        np.save(path, *results.values())
    else:
        np.savez(path, **results)


def _summary(name: str, value: Any) -> dict[str, Any]:
    """The minimum and maximum are those of the finite elements."""
    if not isinstance(value, np.ndarray):
        return {"name": name, "type": type(value).__name__, "shape": None, "min": None, "max": None}
    finite = value[np.isfinite(value)] if value.dtype.kind in "biuf" else np.empty(0)
    low, high = (float(f"{end:.6g}") for end in (finite.min(), finite.max())) if finite.size else (None, None)
    return {"name": name, "type": value.dtype.name, "shape": list(value.shape), "min": low, "max": high}
