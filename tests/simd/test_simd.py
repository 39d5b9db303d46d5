"""`cpudispatch.simd` in plain `@njit` functions, against NumPy."""

import fences
import numba
import numpy as np
import pytest

from cpudispatch import simd
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.simd import load, store


@numba.njit
def common(a, b, y):
    for i in range(0, len(a), simd.lanes(a)):
        n = len(a) - i
        u, v = load(a, i, count=n), simd.load(b, i, n)
        w = u
        w += v
        results = (
            u + v, u - v, u * v, -u, 3 * u + 1, w, simd.fma(u, v, u), simd.fma(a[0], v, 2), simd.abs(u),
            simd.minimum(u, v), simd.maximum(u, v), simd.clip(u, 1, 50), simd.where(u < v, u, 7),
            simd.where((u >= v) & ~(u == v) | (u != u), v, u), simd.splat(b[1]), simd.zeros(a),
        )  # fmt: skip
        for row, result in enumerate(results):
            store(y, (row, i), result, count=n)


def draw(dtype, size=37):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind != "f":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, size), dtype, endpoint=True)
    values = rng.integers(-99, 99, (2, size)).astype(dtype)  # so that a fused product rounds alike
    values[0, 5], values[1, 6], values[0, 7] = np.nan, np.nan, np.inf
    return values


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint16", "int32", "uint64"])
def test_operations_agree_with_numpy_and_tails_stay_inside(dtype):
    u, v = (fences.copy(row, at_end=True) for row in draw(dtype))
    y = fences.empty((16, len(u)), u.dtype, at_end=True)
    common(u, v, y)
    with np.errstate(all="ignore"):
        expected = [u + v, u - v, u * v, -u, 3 * u + 1, u + v, u * v + u, u[0] * v + 2, abs(u)]
    expected += [np.minimum(u, v), np.maximum(u, v), np.clip(u, 1, 50), np.where(u < v, u, 7)]
    expected += [np.where((u > v) | (u != u), v, u), np.full_like(u, v[1]), np.zeros_like(u)]
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("dtype", ["int16", "uint32"])
def test_bits(dtype):
    @numba.njit
    def bits(a, b, y):
        u, v = simd.load(a, 0), simd.load(b, 0)
        for row, result in enumerate((u & v, u | 5, u ^ v, ~u, u << 3, u >> 2, u >> 70, u << 70)):
            simd.store(y, (row, 0), result)

    u, v = draw(dtype, usable_isas()[0].lanes(dtype))
    bits(u, v, y := np.empty((8, len(u)), dtype))
    np.testing.assert_array_equal(y, [u & v, u | 5, u ^ v, ~u, u << 3, u >> 2, u >> 70, u << 70])


def test_reductions_conversions_and_wide_vectors():
    @numba.njit
    def reduce(a, y):
        v = simd.load(a, (-1, 0), vectors=2)
        simd.prefetch(a, (1000, 0))
        simd.store(y, 0, simd.convert(simd.sqrt(v * v) / 0.5, y.dtype))
        lanes = len(v), simd.lanes(v), v[1], v[-1]
        return simd.sum(v), simd.min(v), simd.max(v), simd.any(v > 2), simd.all(v > -3), *lanes

    lanes = 2 * usable_isas()[0].lanes("float32")
    a, y = np.arange(-lanes - 3, lanes - 3, dtype="float32").reshape(2, lanes), np.empty(lanes, "int8")
    a[1, 2] = 1000
    assert reduce(a, y) == (a[1].sum(), -3, 1000, True, False, lanes, lanes, -2, a[1, -1])
    np.testing.assert_array_equal(y, np.minimum(2 * abs(a[1]), 127))


def test_times_i():
    z = np.arange(1.0, 129).view("complex128")
    turned, lanes = z.copy(), usable_isas()[0].lanes("float64")
    numba.njit(lambda y: simd.store(y, 0, simd.times_i(simd.load(y, 0, vectors=2))))(turned.view("float64"))
    np.testing.assert_array_equal(turned, [*z[:lanes] * 1j, *z[lanes:]])


def test_a_view_with_gaps_and_checked_bounds_raise():
    total = numba.njit(lambda a, i: simd.sum(simd.load(a, (0, i))), boundscheck=True)
    a = np.ones((2, 200), "float32")
    assert total(a[:, 3:], 0) == usable_isas()[0].lanes("float32")
    with pytest.raises(ValueError, match="dense last axis"):
        total(a[:, ::2], 0)
    with pytest.raises(IndexError):
        total(a[:, 3:], 195)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda a: simd.load(a, 0) + simd.splat(1.0), "vectors of one type"),
        (lambda a: simd.load(a, 0) * 0.5, "cannot combine"),
        (lambda a: simd.load(a, 0) / 2, "not defined for"),
        (lambda a: simd.load(a, (0, 0)), "for each of the array's 1 axes"),
        (lambda a: simd.load(a, 0, vectors=3), "vectors must be 1, 2, 4"),
        (lambda a: simd.store(a, 0, simd.splat(1.0)), "cannot write"),
    ],
)
def test_misuse_is_a_typing_error_that_says_why(function, words):
    with pytest.raises(numba.core.errors.TypingError, match=words):
        numba.njit(function)(np.ones(64, "int32"))
