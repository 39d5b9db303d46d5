"""`fftconvolve`, `upfirdn` and `resample_poly` give SciPy's results."""

import numpy as np
import pytest
import scipy.signal

import cpudispatch as cd
from cpudispatch import signal

MODES = ["constant", "wrap", "edge", "smooth", "symmetric", "reflect", "antisymmetric", "antireflect", "line"]


def draw(rng, shape, dtype):
    x = 9 * rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def agree(name, *arguments, **keywords):
    ours, theirs = (getattr(module, name)(*arguments, **keywords) for module in (signal, scipy.signal))
    is_single = any(getattr(x, "dtype", None) in (np.float32, np.complex64) for x in arguments)
    tolerance = (2e-5 if is_single else 1e-12) * np.abs(theirs).max(initial=1)
    context = f"{[getattr(x, 'shape', x) for x in arguments]} {keywords}"
    np.testing.assert_allclose(ours, theirs, 0, tolerance, err_msg=context, strict=True)


@pytest.mark.parametrize(("x_type", "h_type"), [("f4", "f4"), ("i2", "f8"), ("c8", "f4"), ("f8", "c16")])
def test_upfirdn(x_type, h_type):
    rng = np.random.default_rng(0)
    for _ in range(40):
        up, down = map(int, rng.choice([1, 1, 2, 3, 4, 7, 24, 147, 160, 300], 2))
        shape = [(int(rng.choice([2, 9, 300])),), (3, 50), (40, 2, 2)][rng.integers(3)]
        h, x = draw(rng, rng.choice([1, 2, 5, 33, 500]), h_type), draw(rng, shape, x_type)
        axis = int(np.argmax(shape))
        # SciPy's reflections of a signal that is shorter than the filter follow no rule.
        mode = str(rng.choice(MODES if len(h) // up + 2 < shape[axis] else MODES[:4]))
        agree("upfirdn", h, x, up, down, axis, mode, cval=int(rng.integers(2)))


@pytest.mark.parametrize("dtype", ["f4", "i4", "c16"])
def test_resample_poly(dtype):
    rng = np.random.default_rng(0)
    for up, down in [(160, 147), (1, 8), (3, 2), (6, 4), (2, 2), (5, 1), (1001, 1000)]:
        x = draw(rng, (400, 2), dtype)
        agree("resample_poly", x, up, down, padtype=str(rng.choice([*MODES, "mean", "median", "maximum"])))
        agree("resample_poly", x[:, 0], up, down, window="hann")
        agree("resample_poly", x[:7].T, up, down, -1, rng.random(10))


def test_a_nan_or_an_outlier_reaches_only_its_own_outputs():
    x, h = np.ones(500, "float32"), np.ones(12, "float32")
    plain = signal.upfirdn(h, x, 3, 2)
    for value in (np.nan, np.inf, 1e20):
        x[100] = value
        changed = np.flatnonzero(signal.upfirdn(h, x, 3, 2) != plain)
        assert changed.tolist() == list(range(150, 156))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(
    ("first", "second", "axes", "types"),
    [
        ((900,), (200,), None, "ff"),
        ((5, 6), (9, 8), None, "if"),
        ((4, 30), (1, 7), 1, "dD"),
        ((1, 30), (4, 7), -1, "dd"),
        ((20, 3), (5, 3), [0], "Ff"),
        ((12, 9), (12, 30), 1, "ff"),
        ((3, 9, 4, 1), (3, 4, 4, 2), 1, "dd"),
        ((4, 1), (4, 1), 1, "ii"),
        ((0,), (3,), None, "ff"),
        ((), (), None, "dd"),
    ],
)
def test_fftconvolve(first, second, axes, types, mode):
    rng = np.random.default_rng(0)
    x, w = (np.asarray(draw(rng, shape, dtype)) for shape, dtype in zip((first, second), types, strict=True))
    agree("fftconvolve", x, w, mode, axes)
    np.testing.assert_array_equal(signal.oaconvolve(x, w, mode, axes), signal.fftconvolve(x, w, mode, axes))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: signal.upfirdn([], [1]), "non-zero length"),
        (lambda: signal.upfirdn([1], [1], 0), "up"),
        (lambda: signal.upfirdn([1], [1], mode="mean"), "mode must be one of"),
        (lambda: signal.resample_poly([1, 2], 1.5, 1), "up"),
        (lambda: signal.resample_poly([1, 2], 2, 1, padtype="edge", cval=1), "no effect"),
        (lambda: signal.fftconvolve(np.ones((2, 3)), np.ones((3, 3)), axes=1), "do not broadcast"),
        (lambda: signal.fftconvolve([1, 2], [1, 2], axes=[]), "not be empty"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(cd.Error, match=words):
        call()


@pytest.mark.parametrize("shape", [(3000,), (100, 30)])
@pytest.mark.parametrize(("up", "down"), [(1, 2**31 - 1), (100_001, 100_000)])
def test_memory_follows_the_signal_whatever_the_factors(shape, up, down):
    h, x = np.arange(1.0, 32), np.random.default_rng(0).random(shape)
    np.testing.assert_allclose(signal.upfirdn(h, x, up, down), scipy.signal.upfirdn(h, x, up, down))
