"""The vector layer and the runtime, by way of small programs."""

import math

import ml_dtypes
import numpy as np
import pytest

from cpudispatch.codegen import functions, moves
from cpudispatch.codegen.compiler import Generator
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.runtime.native import call, fields, task
from cpudispatch.runtime.program import Program, Step, resolve, slot

ISAS = pytest.mark.parametrize("isa", usable_isas(), ids=str)


@task(fields("kernel source target size"))
def each_vector(args, frame, item, scratch):
    offset = item * args.size
    call(args.kernel, resolve(frame, args.source) + offset, resolve(frame, args.target) + offset)


@Generator
def apply_function(k, name):
    source, target = k.arguments(2)
    k.store(getattr(functions, name)(k, k.load(source)), target)


@task(fields("kernel columns from_size to_size"))
def copy_row(args, frame, item, scratch):
    source, target = resolve(frame, 2 << 50), resolve(frame, 3 << 50)
    call(args.kernel, source, target, 1, 1, args.columns, 0, 0, args.from_size, 0, 0, args.to_size)


def convert(isa, x, dtype):
    y = np.empty(x.shape, dtype)
    kernel = moves.copy(isa, "float32", x.dtype, y.dtype)
    args = {"kernel": kernel, "columns": x.size, "from_size": x.itemsize, "to_size": y.itemsize}
    Program([Step(copy_row, args, 1, 0.0)]).run(x, y)
    return y


EXACT = {
    "exp": np.exp,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
}


@ISAS
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", EXACT)
def test_functions_are_good_to_a_few_bits(isa, dtype, name):
    special = [0, 1e-20, -1e-20, 50, -50, 1e30, -1e30, np.inf, -np.inf, np.nan, 88.5, -87]
    x = np.concatenate([np.linspace(-9, 9, 2048 - len(special)), special]).astype(dtype)
    y = np.empty_like(x)
    args = {
        "kernel": apply_function(isa, dtype, name),
        "source": slot(0),
        "target": slot(1),
        "size": isa.vector_bytes,
    }
    Program([Step(each_vector, args, x.nbytes // isa.vector_bytes, 1e-3)]).run(x, y)
    with np.errstate(all="ignore"):
        expected = EXACT[name](x.astype("float64")).astype(dtype)
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(y, expected, rtol=16 * eps, atol=4 * eps if name == "gelu" else 1e-37)


@ISAS
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_conversions_round_as_numpy_does(isa, half):
    every = np.arange(1 << 16, dtype="uint16").view(half)
    with np.errstate(all="ignore"):
        wide = every.astype("float32")
        np.testing.assert_array_equal(convert(isa, every, "float32"), wide)
        ties = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate(
            [wide, ties, np.nextafter(ties, np.float32(0)), np.float32([65519, 65520, 1e30, 1e-30])]
        )
        np.testing.assert_array_equal(
            convert(isa, x, half).astype("float32"), x.astype(half).astype("float32")
        )
