"""Small nodes that between them reach every family in the registry, and ways to run them all."""

import inspect
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import oracle
import pytest
from attention_cases import AttentionCase
from backward_cases import BackwardCase
from cases import Case

import cpudispatch as cd
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.runtime import program

EIGHT_BIT = {"dtype": "uint8", "weight_dtype": "int8"}
BLOCKS = cd.quantize_weights(np.ones((1, 32), "float32")).format
# No vector or tile divides these extents. The first axis of every input is a batch, or rows.
NODES = {
    "3x3": cd.ConvNode((2, 5, 9, 11), (7, 5, 3, 3), padding=1, activation="relu", residual=True),
    "3x3 last": cd.ConvNode((2, 9, 11, 5), (7, 5, 3, 3), channels_last=True),
    "1x1": cd.ConvNode((2, 9, 11, 5), (7, 5, 1, 1), channels_last=True, activation="relu"),
    "depthwise": cd.ConvNode((2, 7, 9, 11), (7, 1, 3, 3), groups=7, activation="relu"),
    "depthwise last": cd.ConvNode((2, 9, 11, 7), (7, 1, 3, 3), padding=1, groups=7, channels_last=True),
    "dilated depthwise": cd.ConvNode((2, 9, 11, 7), (7, 1, 3, 3), 1, 2, 2, 7, channels_last=True),
    "transposed": cd.ConvTransposeNode((2, 5, 6, 7), (5, 7, 3, 3), stride=2, activation="relu"),
    "strided": cd.ConvNode((2, 6, 7, 64), (64, 64, 3, 3), stride=2, padding=1, channels_last=True),
    "far taps": cd.ConvNode((2, 9, 11, 5), (7, 5, 3, 3), padding=8, dilation=8, channels_last=True),
    "even transposed": cd.ConvTransposeNode((2, 5, 6, 7), (5, 7, 4, 4), stride=2),
    "rounded": cd.ConvNode((2, 9, 11, 35), (7, 35, 3, 3), channels_last=True, precision="high"),
    "rounded product": cd.GemmNode(13, 19, 37, precision="high"),
    "product": cd.GemmNode(13, 19, 23, activation="relu", residual=True),
    "packed product": cd.GemmNode(13, 19, 23, is_rhs_constant=True),
    "fully connected": cd.FullyConnectedNode((3, 2, 3, 5), (19, 30), channels_last=True, activation="relu"),
    "8-bit 3x3": cd.ConvNode((2, 9, 11, 6), (7, 6, 3, 3), channels_last=True, **EIGHT_BIT),
    "8-bit 1x1": cd.ConvNode((2, 9, 11, 5), (7, 5, 1, 1), channels_last=True, **EIGHT_BIT),
    "8-bit depthwise": cd.ConvNode((2, 7, 9, 11), (7, 1, 3, 3), padding=1, groups=7, **EIGHT_BIT),
    "8-bit product": cd.GemmNode(13, 19, 23, dtype="uint8", rhs_dtype="int8"),
}
WITH_BLOCKS = [
    cd.GemmNode(13, 19, 70, is_rhs_constant=True, transpose_b=True, weight_blocks=BLOCKS),
    cd.FullyConnectedNode((2, 70), (19, 70), weight_blocks=BLOCKS),
]
CHAIN = cd.ChainNode((2, 9, 9, 8), [((16, 8, 1, 1), 1, 0, 1, 1, "relu"), ((16, 1, 3, 3), 1, 1, 1, 16)])
ATTENTION = cd.AttentionNode((2, 4, 19, 9), (2, 2, 23, 9), (2, 2, 23, 7), causal=True, precision="high")
GRADIENTS = [
    cd.ConvBackwardWeightsNode(NODES[name].with_options(activation=None))
    for name in ("3x3 last", "1x1", "depthwise last")
]
each_sample = pytest.mark.parametrize("name", NODES)
each_float_sample = pytest.mark.parametrize("name", [name for name in NODES if "8-bit" not in name])


@cache
def sample(name):
    return Case.random(NODES[name], np.random.default_rng(0))


def best_impls(node):
    """Every family that can run `node`, on the best instruction set."""
    return [impl for impl in oracle.every_impl(node) if impl.target.isa == usable_isas()[0]]


def check_every_impl(case, place=np.asarray):
    for impl in oracle.every_impl(case.node):
        case.check(impl, case.prepare(impl, place)())


def in_small_blocks(impl):
    """`impl` with blocks so small that a sample has many items for threads to share."""
    if not impl.is_native:
        return impl
    small = {"images": 1, "height": 4, "row_chunk": getattr(impl.plan, "tile_rows", 1)}
    return replace(impl, plan=replace(impl.plan, **{k: v for k, v in small.items() if hasattr(impl.plan, k)}))


def by_numba(node):
    """One Numba kernel stands for all, which take seconds each to compile."""
    return [cd.select_impl(node, priority="numba")] if node is NODES["packed product"] else []


def prepare_all():
    """(run, result) for each sample on each family, shared between threads however short it is."""
    usual, program._SECONDS_PER_THREAD = program._SECONDS_PER_THREAD, 1e-30
    prepared = []
    try:
        random = np.random.default_rng(0)
        others = [
            AttentionCase.random(ATTENTION, random),
            *(Case.random(node, random) for node in WITH_BLOCKS),
            *(BackwardCase.random(node, random) for node in GRADIENTS),
        ]
        for case in [*map(sample, NODES), *others]:
            for impl in oracle.without_numba(best_impls(case.node)) + by_numba(case.node):
                run = case.prepare(in_small_blocks(impl))
                prepared.append((run, run()))
                case.check(impl, prepared[-1][1])
    finally:
        program._SECONDS_PER_THREAD = usual
    return prepared


def repeat_all(prepared):
    for run, result in prepared:
        np.testing.assert_array_equal(run(), result)


def start_python(code, **variables):
    """Start a fresh interpreter that can import these tests."""
    here = Path(__file__).parent
    path = os.pathsep.join(map(str, [here, Path(cd.__file__).parent.parent]))
    environment = os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"} | variables
    # Python 3.12 and later warn of every fork in a process that has threads.
    command = [sys.executable, "-P", "-X", "faulthandler", "-W", "ignore::DeprecationWarning", "-c", code]
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process):
    """What a process printed. It must end by itself, and without a complaint."""
    try:
        output, complaints = process.communicate(timeout=300)
    finally:
        process.kill()
    assert (process.returncode, complaints) == (0, ""), f"status {process.returncode}: {complaints}"
    return output


def run_alone(function, *arguments, **variables):
    """Call a test module's function in a process of its own."""
    code = f"import sys; sys.path.append({str(Path(inspect.getfile(function)).parent)!r}); "
    code += f"from {function.__module__} import {function.__name__} as function; function(*{arguments!r})"
    return finish(start_python(code, **variables))
