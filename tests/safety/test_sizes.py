"""Sizes that are impossible, absurd, very large or always changing."""

import resource
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cases import Case
from oracle import without_numba
from samples import EIGHT_BIT, best_impls, each_sample, run_alone, sample

import cpudispatch as cd
from cpudispatch.base import capacity
from cpudispatch.compile import compiler

needs_proc = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux's /proc")


def ones(*shape, dtype="float32"):
    """An array that takes no memory."""
    return np.broadcast_to(np.ones((), dtype), shape)


def megabytes(field):
    """This process's address space (0) or resident memory (1)."""
    return int(Path("/proc/self/statm").read_text().split()[field]) * resource.getpagesize() / 2**20


def cap_memory():
    cd.set_num_threads(1)
    cd.conv(ones(1, 1, 8), ones(1, 1, 3))
    resource.setrlimit(resource.RLIMIT_AS, [int(megabytes(0) + 1500) << 20] * 2)


def impossible_calls():
    cap_memory()
    x, w = ones(1, 4, 8, 8), ones(4, 4, 3, 3)
    for options, cause in [
        ({"groups": 0}, "groups"),
        ({"dilation": 3_000_000_000}, "dilation"),
        ({"dilation": 3e9}, "dilation"),
        ({"dilation": 4}, "larger than the padded input"),
        ({"padding": 2_000_000_000}, "output"),
        ({"padding": 500_000}, "output"),
    ]:
        with pytest.raises(cd.Error, match=cause):
            cd.conv(x, w, **options)

    # These are valid nodes, with outputs of 100 GB and more.
    nodes = [
        cd.GemmNode(300_000, 300_000, 1),
        cd.ConvTransposeNode((1, 1, 2, 2), (1, 1, 2, 2), dilation=300_000),
    ]
    for types in ({}, EIGHT_BIT):
        for weights, groups in [((4, 4, 3, 3), 1), ((4, 4, 1, 1), 1), ((4, 1, 3, 3), 4)]:
            nodes.append(cd.ConvNode((1, 4, 8, 8), weights, padding=80_000, groups=groups, **types))
    nodes.append(cd.FullyConnectedNode((300_000, 1), (300_000, 1)))
    for node in nodes:
        case = Case(
            node, ones(*node.input_shape, dtype=node.dtype), ones(*node.weight_shape, dtype=node.weight_dtype)
        )
        for impl in best_impls(node):
            with pytest.raises(cd.Error, match="GB of memory"):
                case.prepare(impl)()

    with pytest.raises(cd.Error, match="x of shape"):
        cd.conv(ones(1, 1, 200_000, 200_000), ones(1, 1, 1, 1), stride=100_000)
    with pytest.raises(cd.Error, match="GB of memory"):
        cd.matmul(ones(1, 10**11), ones(10**11, 1))
    with pytest.raises(cd.Error, match="bias must have shape"):
        cd.conv(x, w, ones(10**11, dtype="float64"))


@needs_proc
def test_impossible_sizes_get_a_clear_error_under_a_memory_cap():
    run_alone(impossible_calls)


def far_apart_taps():
    cap_memory()
    far = 2**31 - 1
    for types in ({}, EIGHT_BIT):
        for inputs, groups in [(2, 1), (1, 2)]:
            for options, outputs in [
                ({"stride": far}, [9]),
                ({"dilation": far, "padding": far}, [1] * 9),
                ({"stride": far, "padding": far}, [0, 0, 0, 0, 9, 0, 0, 0, 0]),
            ]:
                node = cd.ConvNode((1, 2, 3, 3), (2, inputs, 3, 3), groups=groups, **options, **types)
                for impl in best_impls(node):
                    run = impl.prepare(ones(*node.weight_shape, dtype=node.weight_dtype))
                    y = run(ones(*node.input_shape, dtype=node.dtype))
                    np.testing.assert_allclose(
                        y.ravel(), np.tile(outputs, 2) * inputs, atol=1e-4, err_msg=str(impl)
                    )


@needs_proc
def test_the_largest_stride_dilation_and_padding_take_little_memory():
    run_alone(far_apart_taps)


def test_what_a_container_would_be_killed_for_is_refused(monkeypatch):
    monkeypatch.setattr(capacity, "memory_bytes", lambda: capacity._bytes_in_use() + 200e6)
    x, w = ones(1, 1, 8, 8), ones(1, 1, 3, 3)
    for impl in without_numba(cd.rank_impls(cd.ConvNode(x.shape, w.shape, padding=5000))):
        with pytest.raises(MemoryError, match=r"the output .* needs 0.4 GB .* room for 0.2 GB"):
            cd.conv(x, w, padding=5000, impl=impl.name)
    with pytest.raises(MemoryError, match="a dense copy of x"):
        cd.conv(ones(1, 1, 10_000, 10_000), w, stride=1000)
    assert cd.conv(x, w, padding=2100).sum() == 64 * 9


def convolve_5000_sizes():
    w, image, used = np.ones((8, 3, 3, 3), "float32"), np.ones((1, 3, 103, 53), "float32"), []
    for height in range(3, 103):
        for width in range(3, 53):
            assert abs(cd.conv(image[..., :height, :width], w) - 27).max() < 1e-3
        used.append(megabytes(1))
    assert used[-1] - used[49] < 16, used
    assert used[-1] - used[0] < 64, used


@needs_proc
def test_memory_levels_off_over_5000_image_sizes():
    run_alone(convolve_5000_sizes)


@each_sample
def test_a_new_size_does_not_keep_generating_kernels(name, monkeypatch):
    case, loaded, load = sample(name), [], compiler.load
    monkeypatch.setattr(compiler, "load", lambda *arguments: loaded.append(arguments) or load(*arguments))
    for size in range(200, 240):
        if isinstance(case.node, cd.GemmNode):
            node = replace(case.node, m=size)
        else:
            node = replace(case.node, input_shape=(size, *case.node.input_shape[1:]))
        for impl in best_impls(node):
            replace(case, node=node).prepare(impl)
    assert len(loaded) < 40


def pointwise(channels_last, inputs, outputs, taps=1, groups=1, kind=cd.ConvNode, **types):
    def node(length):
        shape = (1, length, inputs) if channels_last else (1, inputs, length)
        weights = (outputs, inputs // groups, taps) if kind is cd.ConvNode else (inputs, outputs, taps)
        return kind(shape, weights, groups=groups, channels_last=channels_last, **types)

    return node


# Nodes by length, and the axis that has it. The longer side has 16 elements for each position.
LONG_NODES = {
    "wide input": (pointwise(False, 16, 1), 2),
    "wide input last": (pointwise(True, 16, 1), 1),
    "wide output": (pointwise(False, 1, 16, dtype="float16"), 2),
    "wide output last": (pointwise(True, 1, 16, dtype="float16"), 1),
    "three taps": (pointwise(False, 16, 1, taps=3), 2),
    "depthwise": (pointwise(True, 16, 16, groups=16, dtype="float16"), 1),
    "transposed": (pointwise(False, 16, 1, kind=cd.ConvTransposeNode), 2),
    "8-bit": (pointwise(False, 16, 1, **EIGHT_BIT), 2),
    "8-bit depthwise": (pointwise(True, 16, 16, groups=16, **EIGHT_BIT), 1),
    "product": (lambda length: cd.GemmNode(length, 1, 16), 0),
    "fully connected": (lambda length: cd.FullyConnectedNode((length, 1), (16, 1), dtype="float16"), 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG_NODES)
def test_sizes_past_2_to_the_31_elements(name):
    make, axis = LONG_NODES[name]
    crop, node = Case.random(make(100), np.random.default_rng(0)), make(2**27 + 2**24)
    x, before = np.zeros(node.input_shape, node.dtype), [slice(None)] * axis
    x[*before, -100:] = crop.x
    for impl in best_impls(node):
        if impl.is_native:  # NumPy does the indexing for the others, which take minutes and several copies
            y = replace(crop, node=node, x=x).prepare(impl)()
            crop.check(impl, y[*before, -crop.expected.shape[axis] :])
            del y
