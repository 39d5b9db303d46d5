"""Views whose bounds are formulas. `tests/view_fuzz.py` runs many more of them."""

from collections import Counter

import numpy as np
import pytest
import view_fuzz
from onnx_support import parse

import cpudispatch as cd


def test_a_slice_that_has_one_row_in_the_buckets_example():
    text = """(float[2, n, 12] x) => (float[2, m, 12] y) {
        sums = CumSum(x, axis)
        size = Shape<start = 1, end = 2>(x)
        less = Sub(size, two)
        start = Mod(less, three)
        part = Slice(sums, start, three, axes)
        y = Neg(part)
    }"""
    model = cd.load(parse(text, axis=1, axes=[1], two=[2], three=[3]))
    for n in range(3, 18):
        x = np.arange(24 * n, dtype=np.float32).reshape(2, n, 12)
        np.testing.assert_array_equal(model.run(None, {"x": x})[0], -x.cumsum(1)[:, (n - 2) % 3 : 3])


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_views(first):
    counts = Counter()
    faults = {seed: view_fuzz.fault_of(seed, counts, most_runs=12) for seed in range(first, first + 10)}
    assert {seed: fault for seed, fault in faults.items() if fault} == {}
    assert counts["runs"] > 50
