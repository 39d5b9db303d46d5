"""The generated elementary functions, against the bounds that docs/guarantees.md states."""

import ctypes
import math
import runpy
from functools import cache
from pathlib import Path

import mpmath
import numpy as np
import pytest
import scipy.special

from cpudispatch.compile import functions
from cpudispatch.compile.compiler import Generator
from cpudispatch.kernels.ops import scalar_functions
from cpudispatch.machine.cpu import usable_isas

ROOT = Path(__file__).parents[2]

# The largest relative error in eps, the function for float32 in float64, and the function for float64.
FUNCTIONS = {
    "exp": (1, np.exp, mpmath.exp),
    "exp_of_negative": (4, np.exp, mpmath.exp),
    "expm1": (3, np.expm1, mpmath.expm1),
    "log": (3, np.log, mpmath.log),
    "tanh": (3, np.tanh, mpmath.tanh),
    "erf": (3, scipy.special.erf, mpmath.erf),
    "sigmoid": (5, scipy.special.expit, mpmath.sigmoid),
    "silu": (5, lambda x: x * scipy.special.expit(x), lambda x: x * mpmath.sigmoid(x)),
    "softplus": (3, lambda x: np.logaddexp(0, x), lambda x: mpmath.log1p(mpmath.exp(x))),
    "gelu": (8, lambda x: x * scipy.special.ndtr(x), lambda x: x * mpmath.ncdf(x)),
}
DOMAINS = {"exp_of_negative": (-math.inf, 0), "expm1": (-math.inf, 40), "log": (5e-324, math.inf)}
# Results below this many times the smallest normal number may be 0.
FLOOR = {"exp_of_negative": 1, "sigmoid": 1, "silu": 512, "gelu": 1}

EACH_ISA = pytest.mark.parametrize("isa", usable_isas(), ids=str)
EACH_TYPE = pytest.mark.parametrize("dtype", ["float32", "float64"])


@Generator
def apply_function(k, name):
    source, target, size = k.arguments(2, 1)
    function = getattr(functions, name, None) or getattr(scalar_functions, name)
    with k.loop(size, step=k.vector_bytes) as offset:
        k.store(function(k, k.load(source + offset)), target + offset)


def generated(isa, name, x):
    padded = np.resize(x, x.size + -x.size % isa.lanes(x.dtype))
    y, code = np.empty_like(padded), apply_function(isa, x.dtype, name)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(code.address)(padded.ctypes.data, y.ctypes.data, y.nbytes)
    return y[: x.size]


def within_domain(name, x):
    low, high = np.float64(DOMAINS.get(name, (-math.inf, math.inf)))
    return x[(x >= low) & (x <= high)]


def every_float32(start, stop, step=1):
    x = np.arange(start, stop, step, dtype=np.int64).astype(np.uint32).view(np.float32)
    return x[np.isfinite(x)]


def with_truth(name, x):
    """The inputs, and the true results as the sum of two float64 arrays."""
    x = within_domain(name, x)
    with np.errstate(all="ignore"), mpmath.workdps(30):
        if x.dtype == np.float32:
            return x, FUNCTIONS[name][1](x.astype(np.float64)), 0
        values = [FUNCTIONS[name][2](mpmath.mpf(number)) for number in x]
        return x, np.float64(values), np.float64([value - float(value) for value in values])


@cache
def samples(name, dtype):
    random, count = np.random.default_rng(0), 40_000 if dtype == "float32" else 300
    x = [random.uniform(-reach, reach, count) for reach in (1, 4, 14, 40, 105, 750)]
    tiny = np.exp(random.uniform(-745, 0, count)) * random.choice([-1, 1], count)
    x.append(every_float32(0, 2**32, 30_011) if dtype == "float32" else tiny)
    return with_truth(name, np.concatenate(x).astype(dtype))


def largest_error(isa, name, x, truth, remainder):
    """In eps of the true result."""
    y, limits = generated(isa, name, x), np.finfo(x.dtype)
    with np.errstate(all="ignore"):
        is_exact = y == truth.astype(x.dtype)
        is_lost = (y == 0) & (abs(truth) < FLOOR.get(name, 0) * limits.smallest_normal)
        error = abs(y - truth - remainder) / np.maximum(abs(truth), limits.smallest_normal) / limits.eps
    return error[~(is_exact | is_lost)].max(initial=0)


@EACH_ISA
@EACH_TYPE
@pytest.mark.parametrize("name", FUNCTIONS)
def test_relative_error(isa, dtype, name):
    assert largest_error(isa, name, *samples(name, dtype)) <= FUNCTIONS[name][0]


@EACH_ISA
@EACH_TYPE
def test_limits_are_exact_and_nan_stays(isa, dtype):
    inf, nan = math.inf, math.nan
    x = np.array([-inf, -1e30, 0, 2.0**100, inf, nan], dtype)
    expected = {
        "exp": [0, 0, 1, inf, inf, nan],
        "tanh": [-1, -1, 0, 1, 1, nan],
        "erf": [-1, -1, 0, 1, 1, nan],
        "sigmoid": [0, 0, 0.5, 1, 1, nan],
        "gelu": [0, 0, 0, 2.0**100, inf, nan],
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(generated(isa, name, x), values, name)
    np.testing.assert_array_equal(generated(isa, "exp_of_negative", x[[0, 1, 2, 5]]), [0, 0, 1, nan])
    for name in ("tanh", "erf", "sigmoid"):
        assert abs(generated(isa, name, np.linspace(-50, 50, 100_000, dtype=dtype))).max() == 1


def test_the_coefficients_are_those_that_the_script_fits():
    script = runpy.run_path(str(ROOT / "tools/fit_functions.py"))
    assert script["module"]() == script["TARGET"].read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_relative_error_of_every_float32(name):
    for start in range(0, 2**32, 2**22):
        cases = with_truth(name, every_float32(start, start + 2**22))
        assert max(largest_error(isa, name, *cases) for isa in usable_isas()) <= FUNCTIONS[name][0]
