"""Direct sums of long filters, whose taps share their loads in pairs."""

import numpy as np
import oracle
import pytest
from cases import Case

import cpudispatch as cd


@pytest.mark.parametrize("taps", [64, 65, 95, 257, 2100])
@pytest.mark.parametrize(
    ("sizes", "dtype"), [((3000,), "float32"), ((3, 90), "float32"), ((900,), "float64")]
)
def test_every_tap_counts_once(taps, sizes, dtype):
    ones = [1] * (len(sizes) - 1)
    options = {"dtype": dtype, "strict": True, "residual": True, "activation": "relu"}
    node = cd.ConvNode((2, 2, *sizes), (2, 1, *ones, taps), 1, "same", 1, 2, **options)
    case = Case.random(node, np.random.default_rng(0))
    impl = next(impl for impl in oracle.every_impl(node) if impl.family.name == "rowwise depthwise")
    case.check(impl, case.prepare(impl)())
