"""`cpudispatch.signal` is no less accurate than SciPy, and its padding is no operand."""

import itertools

import numpy as np
import pytest

from cpudispatch import signal

scipy_signal = pytest.importorskip("scipy.signal")

RANDOM = np.random.default_rng(0)
SIDE, TAPS = 90, 35  # large enough for the FFT
DISTANCES = np.hypot(*np.ogrid[-17:18, -17:18])
FILTERS = {"mean": np.full((TAPS, TAPS), TAPS**-2.0), "ring": 1.0 * (abs(DISTANCES - 15) < 2)}
FILTERS |= {"gaussian": np.exp(-(DISTANCES**2) / 8), "signed": RANDOM.standard_normal((TAPS, TAPS))}
FILTERS |= {"small ones": np.ones((25, 25))}
IMAGES = {"uniform": RANDOM.random((SIDE, SIDE)), "signed": RANDOM.standard_normal((SIDE, SIDE))}
IMAGES |= {"mask": 1.0 * (RANDOM.random((SIDE, SIDE)) < 0.002), "whole": np.rint(100 * IMAGES["signed"])}
IMAGES |= {"missing": np.where(np.arange(SIDE**2).reshape(SIDE, SIDE) == 1000, 1e20, IMAGES["uniform"])}
IMAGES |= {"nearly whole": np.where(IMAGES["missing"] > 1, 0.1, IMAGES["whole"])}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FILTERS)
def test_2d_results_are_as_good_as_plain_sums(name, dtype):
    w = FILTERS[name].astype(dtype)
    for label, image in IMAGES.items():
        x = image.astype(dtype)
        y, plain = signal.convolve2d(x, w, "same"), scipy_signal.convolve2d(x, w, "same")
        terms = scipy_signal.convolve2d(abs(x), abs(w), "same")
        assert y.dtype == dtype
        limits = np.finfo(dtype)
        assert (abs(y - plain) <= 64 * limits.eps * terms + limits.tiny * (terms > 0)).all(), label
        if (w == np.rint(w)).all():
            is_whole = scipy_signal.convolve2d(1.0 * (x != np.rint(x)), np.ones(w.shape), "same") == 0
            assert (y == plain)[is_whole & (terms < 2**24)].all(), label


@pytest.mark.parametrize("mode", ["same", "full"])
@pytest.mark.parametrize(("x_bits", "w_bits"), [(8, 8), (30, 10), (1, 40)])
def test_2d_sums_are_exact_where_plain_ones_are(x_bits, w_bits, mode):
    random = np.random.default_rng(0)
    x, w = random.integers(-(2**x_bits), 2**x_bits, (70, 400)), random.integers(0, 2**w_bits, (3, 333))
    w[:, 100:] *= random.random((3, 233)) < 0.5
    x[:, 150:] *= random.random((70, 250)) < 0.01
    x = np.tile(x, (1, 2))
    assert np.array_equal(signal.convolve2d(x / 8, w / 1024, mode) * 8192, signal.convolve2d(x, w, mode))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_2d_filter_keeps_odd_numbers_within_their_windows(dtype):
    x, w, limits = IMAGES["uniform"].astype(dtype), FILTERS["ring"].astype(dtype), np.finfo(dtype)
    spoilt = x.copy()
    spoilt[0, 0], spoilt[50, 60], spoilt[60, 50] = np.nan, np.inf, -np.inf
    for image in (spoilt, x * (limits.max / 1000), x * limits.tiny, x * 0):
        y, plain = signal.convolve2d(image, w, "same"), scipy_signal.convolve2d(image, w, "same")
        np.testing.assert_allclose(y, plain, 64 * limits.eps, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("samples", "taps"), [(100_000, 1025), (100_000, 20_000)])
def test_the_fft_rounds_as_little_as_scipys(samples, taps, dtype):
    """Whole numbers, so that the truth is known. Below one ε either may be lucky."""
    x, w = (np.random.default_rng(n).integers(0, 1000, n) for n in (samples, taps))
    exact = signal.convolve(x, w)
    ours, theirs = (
        m.convolve(x.astype(dtype), w.astype(dtype), method="fft") for m in (signal, scipy_signal)
    )
    allowed = max(np.linalg.norm(theirs - exact), np.finfo(dtype).eps * np.linalg.norm(exact))
    assert np.linalg.norm(ours - exact) <= allowed


@pytest.mark.parametrize("method", ["auto", "direct"])
@pytest.mark.parametrize(("samples", "taps"), [(50_000, 5), (3000, 700), (20_000, 400)])
def test_sums_are_plain_where_scipys_are(samples, taps, method):
    x, w = (np.random.default_rng(n).integers(-9, 9, n).astype("float32") for n in (samples, taps))
    assert scipy_signal.choose_conv_method(x, w) == "direct"
    assert np.array_equal(signal.convolve(x, w, method=method), np.convolve(x, w))


def test_a_long_plain_sum_rounds_as_little_as_blas():
    x, w = (np.random.default_rng(n).random(n, "float32") for n in (6000, 4000))
    exact = np.convolve(x.astype("float64"), w.astype("float64"))
    assert (abs(signal.convolve(x, w, method="direct") - exact) <= 6 * 2**-23 * exact).all()


def without_padding(x, w):
    y = np.zeros(np.add(x.shape, w.shape) - 1, x.dtype)
    with np.errstate(all="ignore"):
        for tap in np.ndindex(w.shape):
            y[tuple(slice(t, t + n) for t, n in zip(tap, x.shape, strict=True))] += x * w[tap]
    return y


@pytest.mark.parametrize("dtype", ["float32", "complex128", "longdouble"])
@pytest.mark.parametrize("method", ["auto", "direct", "fft"])
def test_padding_spreads_no_nan(dtype, method):
    for values in itertools.product([1, np.nan, -np.inf], repeat=2):
        x, w = (np.random.default_rng(0).integers(1, 9, shape).astype(dtype) for shape in [(7, 9), (3, 5)])
        x[1, 1], w[0, 4] = values
        full = without_padding(x, w)
        for y, expected in [
            (signal.convolve(x, w, "full", method), full),
            (signal.convolve(w, x, "full", method), full),
            (signal.convolve(w, x, "same", method), full[3:6, 4:9]),
            (signal.convolve(w, x, "valid", method), full[2:7, 4:9]),
            (signal.correlate(x, w[::-1, ::-1], "same", method), full[1:8, 2:11]),
        ]:
            np.testing.assert_allclose(y.real, expected.real, rtol=1e-5)
            np.testing.assert_array_equal(np.isfinite(y), np.isfinite(expected))


@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_in_2d_only_the_first_input_has_a_fill(name, mode):
    for value, shapes, spoilt in itertools.product(
        [np.nan, np.inf], [[(2, 3), (4, 6)], [(4, 6), (2, 3)]], [0, 1]
    ):
        inputs = [np.ones(shape) for shape in shapes]
        inputs[spoilt][0, 0] = value
        np.testing.assert_array_equal(*(getattr(m, name)(*inputs, mode) for m in (signal, scipy_signal)))
    assert signal.convolve2d([[np.nan, 1, 1]], np.ones((1, 4)))[0, -2:].tolist() == [2, 1]
