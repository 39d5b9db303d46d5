"""`cpudispatch.signal` against SciPy."""

import itertools
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import scipy.signal

import cpudispatch as cd
from cpudispatch import signal
from cpudispatch.signal import sums

MODES = ("full", "same", "valid")


@pytest.fixture(autouse=True)
def no_shortcut(monkeypatch):
    monkeypatch.setattr(sums, "_FEW_PRODUCTS", 0)


def draw(shape, dtype, seed=0):
    """Integers take their type's whole range."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = random.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * random.standard_normal(shape)
    return np.asarray(values > 1 if dtype.kind == "b" else values).astype(dtype)


def assert_same(y, expected):
    assert (np.shape(y), y.dtype) == (np.shape(expected), expected.dtype)
    if y.dtype.kind in "fc" and y.size:
        np.testing.assert_allclose(y, expected, 0, 64 * np.finfo(y.dtype).eps * abs(expected).max())
    else:
        np.testing.assert_array_equal(y, expected)


def fits(mode, first, second):
    return (
        mode != "valid" or abs(np.sign(np.subtract(first, second)).sum()) == np.not_equal(first, second).sum()
    )


SHAPES = [
    ((), ()),
    ((1,), (1,)),
    ((70,), (4,)),
    ((70,), (7,)),
    ((9, 12), (4, 3)),
    ((9, 12), (4, 1)),
    ((9, 12), (1, 4)),
    ((2, 12), (5, 3)),
    ((5, 6, 7), (2, 3, 2)),
    ((3, 4, 3, 4, 5), (2, 3, 1, 2, 2)),
    ((3, 4, 3, 5), (1, 1, 2, 2)),
]


@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_every_mode_and_method_with_either_input_the_larger(name, shapes):
    for (first, second), mode in itertools.product((shapes, shapes[::-1]), MODES):
        if fits(mode, first, second):
            x, w = draw(first, "complex128"), draw(second, "complex128", 1)
            for a, b in ((x, w), (x.real, w.real)):
                expected = getattr(scipy.signal, name)(a, b, mode, "direct")
                for method in ("auto", "fft"):
                    assert_same(getattr(signal, name)(a, b, mode, method), expected)


@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_short_signals_give_the_same_without_a_kernel(name, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(sums, "conv", None)
    for n, k, mode, dtype in itertools.product((3, 4), (2, 3, 6), MODES, ("complex64", "int8")):
        x, w = draw(n, dtype), draw(k, dtype, 1)
        assert_same(getattr(signal, name)(x, w, mode), getattr(scipy.signal, name)(x, w, mode, "direct"))


@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
@pytest.mark.parametrize(
    "options",
    [{}, {"fillvalue": 2 - 1j}, {"boundary": "wrap"}, {"boundary": "symm"}, {"boundary": "circular"}],
    ids=str,
)
def test_boundaries(name, options):
    shapes = [((9, 12), (4, 3)), ((2, 3), (7, 8)), ((2, 12), (5, 4)), ((3, 3), (3, 3)), ((1, 1), (2, 2))]
    for (first, second), mode in itertools.product(shapes, MODES):
        if fits(mode, first, second):
            x, w = draw(first, "complex128"), draw(second, "complex128", 1)
            expected = getattr(scipy.signal, name)(x, w, mode, **options)
            assert_same(getattr(signal, name)(x, w, mode, **options), expected)


TYPES = "? i1 u1 i2 u4 i8 u8 f2 f4 f8 g c8 >f4".split()


@pytest.mark.parametrize(
    "types",
    [*zip(TYPES, TYPES, strict=True), ("u1", "i1"), ("u1", "f4"), ("i8", "f4"), ("f8", "c8")],
    ids=str,
)
def test_result_types_and_integers_that_wrap_around(types):
    x, w = draw(300, types[0]), draw(9, types[1], 1)
    for method in ("direct", "fft"):
        assert_same(signal.correlate(x, w, "same", method), scipy.signal.correlate(x, w, "same", "direct"))


@pytest.mark.parametrize("value", [2**13 - 1, -(2**14), 2**24 + 1, -(2**63)])
def test_integers_are_exact_where_the_fft_is_at_its_worst(value):
    x = np.full(30_000, value)
    expected = np.convolve(np.ones(30_000, int), np.ones(4096, int)) * x[0:1] * x[0:1]
    assert_same(signal.convolve(x, x[:4096], method="fft"), expected)


def test_pythons_own_numbers_stay_exact():
    assert signal.convolve([2**70, 1], [3, 1]).tolist() == [3 * 2**70, 2**70 + 3, 1]
    assert signal.correlate2d([[Fraction(1, 3), 1]], [[1, 2]]).tolist() == [
        [Fraction(2, 3), Fraction(7, 3), 1]
    ]


def test_a_fill_value_takes_the_results_type_and_may_be_nan():
    assert signal.convolve2d([[1]], [[1, 1]], fillvalue=2.7).tolist() == [[3, 3]]
    y = signal.convolve2d(np.ones((3, 3)), np.ones((3, 3)), "same", fillvalue=np.nan)
    assert y[1, 1] == 9 and np.isnan(y).sum() == 8


def test_an_empty_matrix_is_all_boundary():
    x, w = np.ones((0, 2)), np.ones((3, 3))
    for options in ({}, {"fillvalue": 2}, {"mode": "same"}):
        assert_same(signal.convolve2d(x, w, **options), scipy.signal.convolve2d(x, w, **options))


@pytest.mark.parametrize(
    ("shapes", "method", "is_fft"),
    [
        ((60_000, 5), "auto", False),
        ((60_000, 8193), "auto", True),
        ((20_000, 2049), "direct", False),
        (((256, 256), (3, 3)), "auto", False),
        (((256, 256), (127, 127)), "auto", True),
    ],
)
def test_long_filters_take_the_fft(shapes, method, is_fft, monkeypatch, capfd):
    monkeypatch.setenv("CPUDISPATCH_VERBOSE", "1")
    x, w = (draw(shape, "float32") for shape in shapes)
    y = signal.convolve(x, w, "same", method)
    assert ("fft_any" in "".join(capfd.readouterr())) == is_fft
    assert_same(y, scipy.signal.fftconvolve(np.float64(x), np.float64(w), "same").astype("float32"))


def test_views_and_tensors_give_the_same_and_are_left_alone():
    torch = pytest.importorskip("torch")
    x, w = draw((20, 30), "complex64"), draw((3, 4), "complex64", 1)
    x.flags.writeable = w.flags.writeable = False
    expected = signal.correlate(x, w)
    assert_same(signal.correlate(np.asfortranarray(x), w.repeat(2, axis=1)[:, ::2]), expected)
    assert_same(signal.correlate(torch.tensor(x), torch.tensor(w.conj()).conj()), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: signal.convolve([1], [[1]]), "same number of axes"),
        (lambda: signal.convolve2d([1], [1]), "must have 2 axes"),
        (lambda: signal.convolve([], [1]), "must not be empty"),
        (lambda: signal.convolve([1], [1], "Full"), "mode must be one of"),
        (lambda: signal.convolve([1], [1], method="oa"), "method must be one of"),
        (lambda: signal.convolve(np.ones((2, 3)), np.ones((3, 2)), "valid"), "at least as large"),
        (lambda: signal.convolve([[1], [1, 2]], [[1]]), "in1 is not an array"),
        (lambda: signal.convolve([1], np.array(["a"])), "in2 must be a numeric type"),
        (lambda: signal.convolve([1], [None]), "in2 must be a numeric type"),
        (lambda: signal.convolve2d([[1]], [[1]], boundary="reflect"), "boundary must be one of"),
        (lambda: signal.convolve2d([[1]], [[1]], fillvalue=[1, 2]), "one number"),
        (lambda: signal.convolve2d([[1]], [[1]], fillvalue=2j), "does not fit"),
        (lambda: signal.convolve2d([[1]], [[1]], fillvalue=np.nan), "does not fit"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(cd.Error, match=message):
        call()


def test_scipy_is_not_needed():
    code = "import sys; sys.modules['scipy'] = None; import cpudispatch as cd; "
    code += "print(cd.signal.convolve([1, 2], [1, 1], method='fft'))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[1 3 2]\n"
