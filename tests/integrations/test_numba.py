"""Primitives and matmul inside @njit. Compiling takes seconds, so tests share their functions."""

import gc
import os
import subprocess
import sys
import tomllib
import weakref
from pathlib import Path

import numba
import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.base.precision import using
from cpudispatch.dispatch.primitive import Primitive

ROOT = Path(__file__).parents[2]
rng = np.random.default_rng(0)


def draw(shape, dtype="float32"):
    return rng.integers(0, 4, shape).astype(dtype)


def layer(shape=(1, 8, 20, 20), priority=None, **options):
    node = cd.ConvNode(shape, (8, 8, 3, 3), padding=1, strict=True, **options)
    return cd.select_impl(node, priority=priority).prepare(draw(node.weight_shape), draw(8))


@pytest.fixture
def forbid_python(monkeypatch):
    """After a call of this, a trip through Python fails."""

    def forbid():
        assert cd.matmul  # Numba must have met the real one
        monkeypatch.setattr(Primitive, "__call__", None)
        monkeypatch.setattr("cpudispatch.functional.products.matmul", None)

    return forbid


@numba.njit
def apply(run, x):
    return run(x)


@numba.njit
def apply_into(run, x, out):
    return run(x, out)


@numba.njit
def multiply(a, b):
    return cd.matmul(a, b)


def test_one_compiled_function_runs_layers_of_any_shape_natively(forbid_python):
    runs = [layer(), layer((2, 8, 90, 70))]
    inputs = [draw(run.impl.node.input_shape) for run in runs]
    expected = [run(x) for run, x in zip(runs, inputs, strict=True)]
    forbid_python()
    for run, x, y in zip(runs, inputs, expected, strict=True):
        np.testing.assert_array_equal(apply(run, x), y, strict=True)
        out = np.zeros_like(y)
        assert apply_into(run, x, out) is out
        np.testing.assert_array_equal(out, y)
    assert len(apply.signatures) == 1


def test_wrong_shapes_get_the_usual_errors():
    run, x = layer(), draw((1, 8, 20, 20))
    with pytest.raises(ValueError, match=r"x must have shape \(1, 8, 20, 20\), got \(1, 8, 20, 19\)"):
        apply(run, draw((1, 8, 20, 19)))
    with pytest.raises(ValueError, match="out must have shape"):
        apply_into(run, x, draw((1, 8, 20, 19)))
    with pytest.raises(TypeError, match="x must have type float32, got float64"):
        apply(run, x.astype("float64"))


def test_an_output_that_overlaps_and_the_reference():
    for run in (layer(), layer(priority="ref_any")):
        x = draw((1, 8, 20, 20))
        expected = run(x)
        np.testing.assert_array_equal(apply_into(run, x, x), expected)


def test_a_global_primitive_with_a_residual_and_a_strided_input(forbid_python):
    run, x = layer(residual=True), draw((1, 8, 20, 40))[..., ::2]
    expected = run(x, residual=x)
    forbid_python()
    np.testing.assert_array_equal(numba.njit(lambda x: run(x, residual=x))(x), expected)


def test_a_product_of_two_changing_operands():
    run, a, b = cd.select_impl(cd.GemmNode(9, 7, 5)).prepare(), draw((9, 5)), draw((5, 7))
    np.testing.assert_array_equal(numba.njit(lambda run, a, b: run(a, b))(run, a, b), a @ b)


def test_a_primitive_lives_as_long_as_compiled_code_holds_it():
    run = layer()
    alive, held = weakref.ref(run), numba.typed.List([run])
    del run
    gc.collect()
    assert held[0] is alive()
    del held
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float64", "float64", "float64"),
        ("int8", "int8", "int32"),
        ("uint8", "float32", "float32"),
        ("int64", "int16", "int64"),
        ("complex64", "float64", "complex128"),
        ("bool", "bool", "bool"),
    ],
)
def test_matmul_of_every_kind_of_type(left, right, result):
    a, b = draw((13, 40), left), draw((40, 11), right)
    if left == "int8":
        a, b = a + -128, b + 124
    for _ in range(2):  # the first call goes through Python
        np.testing.assert_array_equal(multiply(a, b), a.astype(result) @ b.astype(result), strict=True)


def test_matmul_needs_python_only_once_for_a_shape(forbid_python):
    shapes = [((m, 17), (17, m + 3)) for m in range(1, 40)] + [((300, 200), (200, 250))]
    pairs = [(draw(a), draw(b)) for a, b in shapes]
    pairs += [
        (draw((9, 30)).T, draw(9)),
        (draw((2, 1, 5, 12))[..., ::2], draw((3, 6, 4))),
        (draw(5), draw(5)),
    ]
    for a, b in pairs:
        multiply(a, b)
    forbid_python()
    for a, b in pairs:
        a += 1
        np.testing.assert_array_equal(multiply(a, b), np.asarray(a @ b), strict=True)


def test_matmul_follows_a_change_of_precision():
    a, b = np.random.default_rng(0).standard_normal((2, 384, 384), np.float32)
    for precision in ("medium", "highest"):
        with using(precision):
            for _ in range(2):
                np.testing.assert_array_equal(multiply(a, b), cd.matmul(a, b))


def test_matmul_with_out_empty_operands_and_wrong_shapes():
    into = numba.njit(lambda a, b, out: cd.matmul(a, b, out=out))
    a, b, out = draw((6, 6)), draw((6, 6)), draw((6, 6))
    expected = a @ b
    for target in (out, out, a):
        out[...] = 0
        np.testing.assert_array_equal(into(a, b, target), expected)
    with pytest.raises(ValueError, match="out must have shape"):
        into(a, b, draw((6, 5)))
    with pytest.raises(ValueError, match="has 6 columns, but b of shape .* has 5 rows"):
        multiply(a, draw((5, 6)))
    for _ in range(2):
        np.testing.assert_array_equal(multiply(draw((3, 0)), draw((0, 2))), np.zeros((3, 2)))


def run_python(script, folder):
    """In a process of its own, where the package's entry points exist even if it is not installed."""
    entry_points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (folder / "entry-0.dist-info").mkdir()
    (folder / "entry-0.dist-info/entry_points.txt").write_text(
        f"[numba_extensions]\ninit = {entry_points['numba_extensions']['init']}\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)])}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)


def test_numba_may_be_imported_last(tmp_path):
    script = """
import sys, numpy as np
from cpudispatch import matmul
assert "numba" not in sys.modules
import numba
a = np.eye(3, dtype="int64")
assert (numba.njit(lambda a: matmul(a, a))(a) == a).all()
"""
    run_python(script, tmp_path)


def test_prange(tmp_path):
    # Not in this process: once Numba's OpenMP threads have run, it could no longer fork.
    script = """
import numba, numpy as np, cpudispatch as cd
rng = np.random.default_rng(0)
x, w = (rng.integers(0, 4, shape).astype("float32") for shape in [(64, 1, 8, 40, 40), (8, 8, 3, 3)])
run = cd.select_impl(cd.ConvNode(x.shape[1:], w.shape, padding=1, strict=True)).prepare(w)

@numba.njit(parallel=True)
def both(run, x, y, sums):
    for i in numba.prange(len(x)):
        run(x[i], y[i])
        sums[i] = cd.matmul(x[i, 0, 0, : 2 + i % 30], x[i, 0, 1]).sum()

y, sums = np.zeros_like(x), np.zeros(len(x))
for _ in range(5):
    both(run, x, y, sums)
    assert all((y[i] == run(x[i])).all() for i in range(len(x)))
    assert all(sums[i] == (x[i, 0, 0, : 2 + i % 30] @ x[i, 0, 1]).sum() for i in range(len(x)))
"""
    run_python(script, tmp_path)
