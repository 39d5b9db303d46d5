"""Integer Winograd at the edge of its proof: the largest transforms, and the largest results of a slice."""

import itertools

import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.dispatch.impl import Impl
from cpudispatch.dispatch.ranking import Ranking
from cpudispatch.kernels.conv.winograd.integer import ExactWinograd


def impls(node):
    target, family = Ranking(node, None).targets[0], ExactWinograd()
    by_points = {plan.points: plan for plan in family.plans(node, target)}
    assert set(by_points) == {4, 6}
    return [Impl(node, family, plan, target, 0.0) for plan in by_points.values()]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("inputs", [226, 228, 452, 3642])
def test_extreme_operands_give_the_bits_of_the_direct_sum(dtype, inputs):
    limits, signs = np.iinfo(dtype), np.array(list(itertools.product([0, 1], repeat=6)))
    # These have the signs of the input transform's rows, and plain images too.
    lines = signs[[0, 5, 9, 10, 18, 24, 34, 39, 63]]
    images = np.where([a[:, None] ^ b for a in lines for b in lines[::4]], limits.max, limits.min)
    x = np.repeat(images[..., None], inputs, axis=3).astype(dtype)
    filters = np.where([a[:3, None] ^ b[:3] for a in signs[::16] for b in signs[::16]], 127, -128)
    w = np.repeat(filters[:, None], inputs, axis=1).astype("int8")
    node = cd.ConvNode(x.shape, w.shape, dtype=dtype, weight_dtype="int8", channels_last=True)
    expected = node.reference(x, w)
    assert np.abs(expected).max() >= 128 * 128 * 9 * inputs
    for impl in impls(node):
        np.testing.assert_array_equal(impl.prepare(w)(x), expected, strict=True)


@pytest.mark.parametrize("priority", [None, "ref_any"])
def test_an_int32_residual_or_bias_never_wraps_silently(priority):
    x, w = np.full((1, 1, 3), 2, "uint8"), np.ones((1, 1, 1), "int8")
    node = cd.ConvNode(x.shape, w.shape, dtype="uint8", weight_dtype="int8", residual=True)
    run, top = cd.select_impl(node, priority=priority).prepare(w), 2**31 - 1
    assert run(x, residual=np.int32([[[top - 2, 0, -top]]])).tolist() == [[[top, 2, 2 - top]]]
    with pytest.raises(cd.Error, match="does not fit in int32"):
        run(x, residual=np.int32([[[top - 1, 0, 0]]]))
    with pytest.raises(cd.Error, match="does not fit in int32"):
        cd.conv(x, w, np.int32([top - 1]), impl=priority)
