"""`cpudispatch exec`: a Python program, with ONNX Runtime and SciPy patched."""

import os
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import click

from ..machine.threads import MAX_THREADS, set_num_threads
from .kernels import kernels_option
from .problems import precision_option


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as for python -m.")
@click.option("--threads", type=click.IntRange(1, MAX_THREADS), help="Threads for sessions that set none.")
@click.option("--priority", help="Implementations to prefer, such as cpu:jit_avx2,cpu:gemm_blas.")
@kernels_option
@precision_option
@click.option("--max-isa", help="The best instruction set to use.")
@click.option(
    "--strict", is_flag=True, default=None, help="Admit only kernels that add up the plain products."
)
def command(
    script: str, arguments: tuple[str, ...], is_module: bool, threads: int | None, **keywords: Any
) -> Callable[[], object]:
    """Run a Python script with its ONNX Runtime sessions and SciPy filters on our kernels.

    All that follows SCRIPT is the script's, and so is the exit status.
    """
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))
    if not (find_spec(script.partition(".")[0] or "?") if is_module else os.path.exists(script)):
        raise click.UsageError(f"there is no {'module' if is_module else 'file'} {script!r}")
    if threads is not None:
        set_num_threads(threads)
    given, has_scipy = (
        {name: value for name, value in keywords.items() if value is not None},
        find_spec("scipy"),
    )
    if has_scipy:
        from ..integrations.scipy_patch import patch_scipy

        patch_scipy()
    if given or not has_scipy or (find_spec("onnxruntime") and find_spec("onnx")):
        from ..onnx import patch_onnxruntime

        patch_onnxruntime(**given)
    sys.argv = [script, *arguments]
    if is_module:
        return partial(runpy.run_module, script, run_name="__main__", alter_sys=True)
    return partial(runpy.run_path, script, run_name="__main__")
