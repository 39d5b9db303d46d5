"""`padding_mode`, and images with their channels interleaved."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import oracle
import pytest
from cases import Case

import cpudispatch as cd
from cpudispatch import logs
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.problem import log_line
from cpudispatch.problem.descriptor import node_key, parse_key

MODES = ["reflect", "replicate", "circular"]
LAST = {"channels_last": True}
Q8 = {"dtype": "uint8", "weight_dtype": "int8"}

# Each with some of the families that must run it.
LAYERS = [
    (cd.ConvNode((2, 9, 11, 16), (8, 16, 3, 3), padding=1, **LAST), {"direct", "winograd", "im2col", "fft"}),
    (cd.ConvNode((1, 9, 11, 16), (8, 16, 3, 3), padding=[(2, 0), (0, 3)], **LAST, **Q8), {"direct"}),
    (cd.ConvNode((1, 16, 5, 4), (8, 16, 1, 1), 2, 3, precision="high"), {"pointwise", "rounded direct"}),
    (cd.ConvNode((1, 2, 3, 1, 9), (3, 2, 2, 3, 3), (1, 2, 3), (4, 2, 20), (2, 1, 3)), {"rowwise", "fft"}),
    (cd.ConvNode((1, 16, 17, 8), (8, 1, 3, 3), 1, 2, 2, 8, **LAST), {"depthwise", "rowwise depthwise"}),
    (cd.ConvNode((1, 7, 60, 3), (3, 1, 3, 5), 1, "same", 1, 3, **LAST), {"interleaved depthwise"}),
    (cd.ConvNode((1, 1, 3000), (1, 1, 70), padding=[(69, 3)]), {"fft"}),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("layer", "families"), LAYERS, ids=[layer.label for layer, _ in LAYERS])
def test_every_family_repeats_the_input_or_refuses(layer, families, mode):
    node = replace(layer, padding_mode=mode)
    case = Case.random(node, np.random.default_rng(0))
    impls = oracle.without_numba(oracle.every_impl(node))
    impls = [impl for impl in impls if not impl.is_native or impl.target.isa == usable_isas()[0]]
    for impl in impls:
        case.check(impl, case.prepare(impl)())
    assert families | {"reference"} <= {impl.family.name for impl in impls}


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("zeros", "00123400"), ("reflect", "32123432"), ("replicate", "11123444"), ("circular", "34123412")],
)
def test_the_words_are_those_of_pytorch(mode, expected):
    y = cd.conv(np.float32([[[1, 2, 3, 4]]]), np.float32([[[1]]]), padding=2, padding_mode=mode)
    assert y.ravel().tolist() == list(map(int, expected))


def test_a_users_kernel_that_imagines_zeros_gets_the_borders():
    node = cd.ConvNode((1, 9, 11, 8), (8, 1, 3, 3), padding=1, groups=8, padding_mode="circular", **LAST)
    case, impl = Case.random(node, np.random.default_rng(0)), cd.select_impl(node, priority="numba")
    assert "padding" in impl.family.definition.parameters
    case.check(impl, case.prepare(impl)())


def test_the_mode_is_part_of_the_node(tmp_path):
    plain = cd.ConvNode((1, 8, 9, 9), (8, 8, 3, 3), padding=1, activation="relu")
    node = replace(plain, padding_mode="reflect")
    assert len({plain, node, replace(node, padding_mode="circular")}) == 3
    assert pickle.loads(pickle.dumps(node)) == parse_key(node_key(node)) == node.with_batch_size(1) == node
    assert "padding_mode" not in node_key(plain) + repr(plain) + str(pickle.dumps(plain))
    (tmp_path / "log").write_text(log_line.describe(node, "jit_avx2", "float32") + ",1.0\n")
    assert list(logs.problems(tmp_path / "log")) == [(node, 1)]


def test_what_cannot_be_done_is_refused():
    node = cd.ConvNode((1, 8, 9, 9), (8, 8, 3, 3), padding=1, padding_mode="reflect")
    assert cd.explain(node).refusals["gemm_blas"] == "pads only with zeros, got padding_mode 'reflect'"
    for gradient in (cd.ConvBackwardDataNode, cd.ConvBackwardWeightsNode):
        with pytest.raises(cd.Error, match="padded with zeros, got padding_mode 'reflect'"):
            gradient(node)
    for mode in ("edge", None, ["reflect"]):
        with pytest.raises(cd.Error, match="padding_mode must be one of zeros, reflect, replicate, circular"):
            replace(node, padding_mode=mode)
    with pytest.raises(cd.Error, match="nothing to repeat: spatial axis 1"):
        replace(node, input_shape=(1, 8, 9, 0), padding=2)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_an_image_of_integers_is_read_without_a_copy(dtype, channels_last):
    rng, shape = np.random.default_rng(0), (1, 500, 600, 3) if channels_last else (1, 3, 500, 600)
    x = rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    w, y = rng.standard_normal((3, 1, 3, 3), np.float32), np.empty(shape, np.float32)
    options = {"padding": 1, "padding_mode": "reflect", "groups": 3, "channels_last": channels_last}
    node = cd.ConvNode(shape, w.shape, dtype=dtype, weight_dtype=w.dtype, constant_weights=False, **options)
    impl = cd.select_impl(node)
    assert impl.family.name == ("interleaved depthwise" if channels_last else "rowwise depthwise")
    assert impl.family.workspace_bytes(node, impl.plan, impl.target) == 0
    cd.conv(x, w, out=y, **options)
    tracemalloc.start()
    cd.conv(x, w, out=y, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes // 10
    oracle.assert_close(y, oracle.convolve(node, x, w), 1e-6)
