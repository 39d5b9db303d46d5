"""Inputs with many zeros, and a check that skipping them changes no bit."""

from dataclasses import replace
from unittest import mock

import numpy as np

from cpudispatch.kernels.tile.walks import Skipping


def with_zeros(case, rng, share):
    """Some of them negative."""
    zeros = np.where(rng.random(case.x.shape) < 0.2, -0.0, 0.0)
    return replace(case, x=np.where(rng.random(case.x.shape) < share, zeros, case.x).astype(case.x.dtype))


def with_special_values(case, rng):
    """NaN, infinities, subnormals and -0 in every operand, and perhaps products that underflow to ±0."""
    limits, is_tiny = np.finfo(case.x.dtype), rng.random() < 0.4
    values = [np.nan, np.inf, -np.inf, limits.smallest_subnormal, -limits.tiny / 4, -0.0]

    def spoiled(array, factor):
        if array is None or not array.size:
            return array
        array = array * array.dtype.type(factor if is_tiny else 1)
        count = rng.integers(4)
        array.flat[rng.integers(array.size, size=count)] = rng.choice(values, count)
        return array

    factors = {"x": limits.tiny, "w": limits.eps**2, "bias": 0, "residual": 0}
    return replace(case, **{name: spoiled(getattr(case, name), each) for name, each in factors.items()})


def in_both_forms(run):
    """The results of `run()` if every block skips zeros and if none does, or None if none could."""
    record, results = Skipping.record, []
    for limit in (1 << 20, -1):
        with mock.patch.object(Skipping, "record", autospec=True) as forced:
            forced.side_effect = lambda *arguments, limit=limit: record(*arguments) | {"limit": limit}
            results.append(run())
        if not forced.called:
            return None
    return results


def assert_same_bits(a, b, impl=None):
    """One NaN is as good as another."""
    a, b = (np.where(np.isnan(y), np.nan, y).astype(y.dtype).view(f"u{y.itemsize}") for y in (a, b))
    assert np.array_equal(a, b), f"skipping zeros changed {np.count_nonzero(a != b)} outputs: {impl}"
