"""Very short programs take arrays natively, and hand everything unusual to the checks in Python."""

import sys

import numpy as np
import pytest

import cpudispatch as cd

X = np.arange(16, dtype="float32").reshape(4, 4)
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


@pytest.fixture(scope="module")
def run():
    return cd.select_impl(cd.GemmNode(4, 4, 4)).prepare()


@pytest.mark.skipif(not HAS_GIL, reason="shortcuts share their memory under the GIL")
def test_only_exactly_right_arrays_take_the_shortcut(run):
    memory = np.zeros(33, "float32")
    out, beside, overlapping = (memory[start : start + 16].reshape(4, 4) for start in (0, 16, 15))
    assert run._shortcut(out, X, X) is True
    np.testing.assert_array_equal(out, X @ X)
    assert run._shortcut(out, X, beside)
    assert run._shortcut(beside, X, out)
    assert not run._shortcut(overlapping, X, out)
    assert not run._shortcut(out, X)
    unusual = [None, X.tolist(), X.T, X[None], X[:3], X.reshape(2, 8), X.astype(">f4"), X.view("int32")]
    for b in [*unusual, overlapping, out, np.ma.array(X)]:
        assert run._shortcut(out, X, b) is False
    out.flags.writeable = False
    assert not run._shortcut(out, X, X)


def test_unusual_arrays_still_give_the_result_or_the_error(run):
    a = X.copy()
    assert run(a, X.T, out=a) is a
    np.testing.assert_array_equal(a, X @ X.T)
    np.testing.assert_array_equal(run(X.tolist(), X), X @ X)
    with pytest.raises(ValueError, match="b must have shape"):
        run(X, X[:3])
    with pytest.raises(ValueError, match="residual was given"):
        run(X, X, residual=X)


def test_a_long_program_has_no_shortcut():
    assert cd.select_impl(cd.GemmNode(512, 512, 512)).prepare()._shortcut is None
