"""`cpudispatch.ndimage` gives SciPy's results, and its kernel those of the node's reference."""

import pickle
from dataclasses import replace

import fences
import numpy as np
import oracle
import pytest
import scipy.ndimage
import skimage.filters
import skimage.metrics
from skimage.data import chelsea

import cpudispatch as cd
from cpudispatch import ndimage
from cpudispatch.kernels.filter.family import FilterPlan
from cpudispatch.problem.borders import MODES
from cpudispatch.problem.descriptor import node_key, parse_key


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_shape(rng):
    return pick(rng, [(150,), (1, 9), (23, 70), (2, 40), (19, 31, 3), (7, 9, 20), (3, 4, 1, 5), (30, 1)])


@pytest.mark.parametrize(
    ("dtype", "result"), [("f4", "f4"), ("u1", "u1"), ("i2", "f8"), ("f8", "i2"), ("u2", "u4"), ("f2", "f4")]
)
def test_any_plan_equals_the_reference_and_stays_inside_its_arrays(dtype, result):
    rng = np.random.default_rng(0)
    for _ in range(120):
        shape, form = random_shape(rng), pick(rng, ["dense", "separable", "box"])
        axes = rng.permutation(len(shape))[: rng.integers(1, 4 if form == "dense" else 3)]
        sizes = [2, 3, 5] if form == "dense" else [2, 3, 9, 14, 41]
        taps = [pick(rng, sizes) if axis in axes else 1 for axis in range(len(shape))]
        options = {"before": list(map(rng.integers, taps)), "mode": [pick(rng, MODES) for _ in shape]}
        options |= {"rounds": rng.random() < 0.5, "skips": rng.random() < 0.5}
        node = cd.FilterNode(shape, taps, form=form, dtype=dtype, output_dtype=result, **options)
        assert parse_key(node_key(node)) == pickle.loads(pickle.dumps(node)) == node
        # Small whole numbers, and halves, so that all sums are exact.
        x = rng.integers(0, 9, shape).astype(dtype)
        if x.dtype.kind == np.dtype(result).kind == "f":
            x.flat[rng.integers(x.size)] = pick(rng, [np.nan, np.inf, 1])
        others = [(rng.integers(-2, 3, spec.shape) / 2).astype(spec.dtype) for spec in node.inputs.values()][
            1:
        ]
        if result == "u4":
            others = list(map(abs, others))
        impl = pick(rng, [impl for impl in oracle.every_impl(node) if impl.is_native] or [None])
        if impl is None:
            assert "side by side" in cd.explain(node)
            continue
        plan = pick(rng, [impl.plan, FilterPlan(pick(rng, [1, 4, 50]), pick(rng, [1, 7, 66]))])
        at_end = rng.random() < 0.5
        with fences.around_own_memory(at_end=at_end):
            given, out = (
                [fences.copy(a, at_end=at_end) for a in (x, *others)],
                fences.empty(shape, result, at_end=at_end),
            )
            replace(impl, plan=plan).prepare()(*given, out=out)
        np.testing.assert_array_equal(out, node.reference(x, *others), f"{node} {plan}", strict=True)


def random_call(rng, rank):
    """A function's name, and its arguments after the input."""
    axes = sorted(rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist())
    modes, axis = [pick(rng, MODES) for _ in axes], int(rng.integers(-rank, rank))
    sizes = rng.choice([1, 2, 3, 4, 5], len(axes))
    weights = rng.integers(-3, 4, sizes)
    if len(axes) == 2 and rng.random() < 0.6:
        weights = np.outer(*(rng.integers(-3, 4, n) for n in sizes))
    origins, mode = [int(rng.integers(-(n // 2), (n + 1) // 2)) for n in sizes], modes[0]
    line = {"weights": weights.ravel() + 1, "axis": axis, "mode": mode, "origin": -(weights.size > 1)}
    smooth = {"sigma": rng.uniform(0.3, 3), "mode": modes, "axes": axes}
    calls = {
        "correlate": {"weights": weights, "mode": mode, "origin": origins, "axes": axes},
        "convolve": {"weights": weights / 4, "mode": mode, "origin": origins, "axes": axes},
        "correlate1d": line,
        "convolve1d": line,
        "gaussian_filter": smooth | {"order": rng.integers(0, 3, len(axes))},
        "gaussian_filter1d": {"sigma": 2, "axis": axis, "order": 3, "radius": 5, "mode": mode},
        "uniform_filter": {"size": sizes * pick(rng, [1, 8]), "mode": modes, "origin": origins, "axes": axes},
        "uniform_filter1d": {"size": 11, "axis": axis, "mode": mode, "origin": 2},
        "sobel": {"axis": axis, "mode": mode},
        "prewitt": {"axis": axis, "mode": [pick(rng, MODES) for _ in range(rank)]},
        "laplace": {"mode": modes, "axes": axes},
        "gaussian_laplace": smooth,
        "gaussian_gradient_magnitude": smooth,
    }
    name, keywords = pick(rng, list(calls.items()))
    return name, keywords | {"cval": pick(rng, [0, 3])}


@pytest.mark.parametrize(
    ("dtype", "output"),
    [("f4", None), (">f8", None), ("u1", "f4"), ("u1", None), ("i2", None), ("c16", None)],
)
def test_random_calls_agree_with_scipy(dtype, output):
    rng, exact = np.random.default_rng(1), ("correlate", "convolve", "sobel", "prewitt", "laplace")
    for _ in range(150):
        shape = pick(rng, [(150,), (23, 70), (19, 31, 3), (7, 9, 20), (6, 5, 7, 5)])
        x = rng.uniform(0, 250, shape) + (1j * rng.random(shape) if dtype == "c16" else 0)
        x, (name, keywords) = pick(rng, [np.asarray, np.flip])(x.astype(dtype)), random_call(rng, len(shape))
        if dtype == "c16" and "weights" in keywords:
            keywords["weights"] = keywords["weights"] * (1 + 2j)
            keywords["cval"] = 0
        with np.errstate(invalid="ignore"):
            y, expected = (
                getattr(each, name)(x, output=output, **keywords) for each in (ndimage, scipy.ndimage)
            )
        assert y.dtype == expected.dtype
        if y.dtype.kind in "fc":
            tolerance = 1e-3 if y.dtype == np.float32 else 1e-10
            np.testing.assert_allclose(
                y, expected, 1e3 * np.finfo(y.dtype).eps, tolerance, err_msg=f"{name} {keywords}"
            )
        elif name.startswith(exact):
            np.testing.assert_array_equal(y, expected, f"{name} {keywords}")
        elif name in ("gaussian_filter", "uniform_filter") and keywords["cval"] == 0:
            # A few sums lie within rounding of a step, and each reaches a window of the next pass.
            assert (y != expected).mean() < 0.01, (name, keywords)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i8"])
def test_a_flat_image_stays_flat(dtype):
    limits = np.iinfo("i4" if dtype == "i8" else dtype)
    x = np.repeat(np.linspace(limits.min, limits.max, 256), 36).astype(dtype).reshape(-1, 6, 6)
    for size in (1, 3, 7, 25):
        np.testing.assert_array_equal(ndimage.gaussian_filter(x, size / 3, axes=(1, 2)), x)
        np.testing.assert_array_equal(ndimage.uniform_filter(x, size, axes=(1, 2)), x)


@pytest.mark.parametrize(
    ("dtype", "output", "level"),
    [("i4", "i4", 10**9), ("i4", "i2", 10**9), ("i8", "i8", 2**52), ("f8", "f4", 1e9)],
)
def test_differences_on_a_high_level_are_taken_before_the_smoothing(dtype, output, level):
    x = np.random.default_rng(0).integers(0, 50, (5, 6, 40)).astype(dtype)
    np.testing.assert_array_equal(
        ndimage.sobel(x + level, output=output), scipy.ndimage.sobel(x, output=output)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("column", "cval"), [([1, -1, 2, -2], np.inf), ([1, -1, 2, 3], np.inf), ([1e300] * 4, 0)]
)
def test_an_outer_product_with_extreme_values(column, cval):
    arguments = np.ones((6, 7)), np.outer(column, [1, 2, 3]), None, "constant", cval
    np.testing.assert_allclose(ndimage.correlate(*arguments), scipy.ndimage.correlate(*arguments))


def test_the_gradient_of_booleans():
    x = np.eye(6, dtype=bool)
    ours, theirs = (each.gaussian_gradient_magnitude(x, 1) for each in (ndimage, scipy.ndimage))
    np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("value", [1e20, np.inf, np.nan])
def test_an_input_reaches_only_its_own_boxes(value):
    x = np.random.default_rng(0).random((120, 150), "float32")
    plain, x[40, 50] = ndimage.uniform_filter(x, 37), value
    reached = np.zeros(x.shape, bool)
    reached[22:59, 32:69] = True
    np.testing.assert_array_equal(ndimage.uniform_filter(x, 37) != plain, reached)


def test_an_outer_product_takes_two_passes_and_the_output_may_be_the_input(monkeypatch, capsys):
    monkeypatch.setenv("CPUDISPATCH_VERBOSE", "1")
    x, bell = chelsea().astype("float32"), np.hanning(9)[1:-1]
    expected = scipy.ndimage.convolve(x, weights := np.outer(bell, bell)[..., None] / 7)
    assert ndimage.convolve(x, weights, output=x) is x
    np.testing.assert_allclose(x, expected, 1e-5)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if ",exec," in line)
    assert ",jit_" in line and ":separable:" in line


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: ndimage.correlate(x, [1, 2]), "must have 2 axes"),
        (lambda x: ndimage.correlate1d(x, [1, 2], origin=1), "from -1 to 0"),
        (lambda x: ndimage.sobel(x, mode="edge"), "mode not supported"),
        (lambda x: ndimage.sobel(x, 2), "within an array of 2 axes"),
        (lambda x: ndimage.gaussian_filter(x, [1, 2, 3]), "sigma must be one value, or one for each of 2"),
        (lambda x: ndimage.gaussian_filter(x, None), "sigma must be a real number"),
        (lambda x: ndimage.gaussian_filter1d(x, (1, 2)), "sigma must be a real number"),
        (lambda x: ndimage.uniform_filter(x, np.inf), "size must be an integer"),
        (lambda x: ndimage.laplace(x.astype(int), cval=None), "cval must be a real number"),
        (lambda x: ndimage.correlate(x, np.array([["a"]])), "type of weights"),
        (lambda x: ndimage.gaussian_filter(x, 1e12), "at most"),
        (lambda x: ndimage.uniform_filter(x, output=np.empty(3)), "shape"),
        (lambda x: ndimage.laplace(np.ma.masked_equal(x, 1)), "mask"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(cd.Error, match=words):
        call(np.ones((4, 5)))


def test_the_patch_reaches_scikit_image_and_leaves_errors_to_scipy(monkeypatch, capsys):
    photo, usual = chelsea() / 255, scipy.ndimage.sobel

    def work():
        blurred = skimage.filters.gaussian(photo, 2, channel_axis=-1)
        return blurred, skimage.metrics.structural_similarity(photo, blurred, channel_axis=-1, data_range=1)

    expected = work()
    monkeypatch.setenv("CPUDISPATCH_VERBOSE", "1")
    with cd.patch_scipy():
        for ours, theirs in zip(work(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-10)
        with pytest.raises(np.exceptions.AxisError):
            scipy.ndimage.sobel(photo, 5)
    log = capsys.readouterr().out
    assert ":separable:" in log and ":box:" in log
    work()
    assert scipy.ndimage.sobel is usual and not capsys.readouterr().out
