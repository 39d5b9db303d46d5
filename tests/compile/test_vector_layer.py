"""The vector layer and the runtime, by way of small programs."""

import ml_dtypes
import numpy as np
import pytest

from cpudispatch.compile.drivers import call, fields, task
from cpudispatch.kernels.copying import moves
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.runtime.program import Program, Step, resolve

ISAS = pytest.mark.parametrize("isa", usable_isas(), ids=str)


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
