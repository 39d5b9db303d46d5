"""8-bit products by `pmaddubsw`: the sums are exact, whatever is set aside."""

import ctypes
import re
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from cases import Case, crowded

import cpudispatch as cd
from cpudispatch.compile.compiler import Generator
from cpudispatch.kernels.tile import outlier_split
from cpudispatch.kernels.tile.dots import multiply_bytes
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.machine.isa import ISAS

AVX2 = ISAS["avx2"]  # without VNNI, whatever the host has
pytestmark = pytest.mark.skipif(not AVX2.requires <= usable_isas()[0].requires, reason="needs AVX2")

NODES = {
    "product": lambda **types: cd.GemmNode(37, 75, 144, is_rhs_constant=True, **renamed(types)),
    "deep product": lambda **types: cd.GemmNode(30, 64, 3200, is_rhs_constant=True, **renamed(types)),
    "changing product": lambda **types: cd.GemmNode(30, 70, 160, batch=(2,), **renamed(types)),
    "pointwise": lambda **types: cd.ConvNode((2, 96, 7, 9), (67, 96, 1, 1), **types),
    "strided": lambda **types: cd.ConvNode(
        (1, 13, 15, 64), (64, 64, 3, 3), stride=2, padding=1, channels_last=True, output_dtype="int8", **types
    ),
}


@pytest.fixture(autouse=True)
def one_thread():
    """More would make the parts too small to split."""
    before = cd.get_num_threads()
    cd.set_num_threads(1)
    yield
    cd.set_num_threads(before)


def renamed(types):
    return {"dtype": types["dtype"], "rhs_dtype": types["weight_dtype"]}


def check(node, x, w=None, isa=AVX2, tile=None, **quantization):
    """Returns the details of the tiles that take split input."""
    case = replace(Case.random(node, np.random.default_rng(0), quantization=quantization), x=x)
    case, generate = case if w is None else replace(case, w=w), Generator.__call__
    with (
        mock.patch("cpudispatch.dispatch.ranking.usable_isas", return_value=(isa,)),
        mock.patch.object(Generator, "__call__", autospec=True, side_effect=generate) as calls,
    ):
        impl = cd.select_impl(node, priority=[f"{kind}_{isa}" for kind in ("jit", "gemm")])
        impl = replace(impl, plan=replace(impl.plan, **tile or {}))
        case.check(impl, case.prepare(impl)())
    tiles = [call.args[-1] for call in calls.call_args_list if call.args[0] is outlier_split.by_split_rows]
    assert tiles, impl
    return tiles


def split_outliers(runs, zero_point):
    zero, target = np.array(zero_point, runs.dtype), np.zeros_like(runs, np.int16)
    code = outlier_split.split_outliers(AVX2, np.int32, runs.dtype, runs.dtype)
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)(code.address)
    places = (array.ctypes.data for array in (runs, target, zero))
    return function(*places, *runs.shape, runs.strides[0], target.strides[0])


@pytest.mark.parametrize("name", NODES)
@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 0), ("uint8", 140), ("int8", -128), ("int8", 0)])
def test_sums_are_exact_with_no_pair_aside_with_few_and_with_too_many(name, dtype, zero_point):
    node, rng = NODES[name](dtype=dtype, weight_dtype="int8"), np.random.default_rng(1)
    for outliers in (0, 0.03, 1):
        x = crowded(rng, node.input_shape, dtype, zero_point, outliers)
        check(node, x, **{"input_zero_point": zero_point} if zero_point else {})
    check(node, crowded(rng, node.input_shape, dtype, 255 if dtype == "uint8" else 127), weight_zero_point=5)


@pytest.mark.parametrize("weight", [-128, 127, -65, -64, 64, 65])
def test_pairs_and_weights_at_the_edge_of_the_proof(weight):
    x = np.tile(np.uint8([128, 127, 255, 0]), (30, 40))
    assert split_outliers(x, 0) == 0
    x[np.arange(30), np.arange(30)] = [129, 128, 255, 1] * 7 + [129, 128]
    assert split_outliers(x, 0) == 23
    node = cd.GemmNode(30, 64, 160, dtype="uint8", rhs_dtype="int8", is_rhs_constant=True)
    check(node, x, np.full((160, 64), weight, np.int8))


@pytest.mark.parametrize("weight", [-128, 127, -65, -64, 64])
@pytest.mark.parametrize("words", [2, 4])
def test_results_are_added_in_int16_only_as_far_as_they_fit(words, weight):
    """Each row has one kind of total, for the inputs that meet in an int16 over so many words."""
    node = cd.GemmNode(48, 64, 176, dtype="uint8", rhs_dtype="int8", is_rhs_constant=True)
    x = np.zeros((48, 176 // (4 * words), words, 2, 2), np.uint8)
    for row, total in enumerate(np.repeat([255, 256, 258, 259, 510, 511, 513, 1020], 6)):
        parts = [min(127 + i % 2, (total + i) // (2 * words)) for i in range(2 * words)]
        x[row, row % x.shape[1], :, row % 2] = np.reshape(parts, (words, 2))
    check(node, x.reshape(48, 176), np.full((176, 64), weight, np.int8))


@pytest.mark.parametrize("name", NODES)
def test_panels_of_seven_bits_mix_with_others(name):
    node, rng = NODES[name](dtype="uint8", weight_dtype="int8"), np.random.default_rng(4)
    w = rng.integers(-64, 65, node.weight_shape, np.int8)
    w.flat[-1] = 127
    check(node, crowded(rng, node.input_shape, "uint8", 90), w, input_zero_point=90)


def test_usual_activations_leave_few_pairs_aside_and_evenly_spread_ones_too_many():
    rng = np.random.default_rng(2)
    for zero_point in (0, 60, 128, 230):
        assert split_outliers(crowded(rng, (100, 256), "uint8", zero_point, 0), zero_point) < 30
    assert split_outliers(crowded(rng, (100, 256), "uint8", 0, 1), 0) == outlier_split.TOO_MANY


def test_a_run_is_filled_to_its_last_byte_and_no_further():
    x = np.zeros((2, 64), np.uint8)
    x[:, :14] = 255
    assert split_outliers(x, 0) == 14
    x[1, -2:] = 255
    assert split_outliers(x, 0) == outlier_split.TOO_MANY


def in_halves(k, x, w):
    half, size = k.with_lanes(8), 32
    half.isa = AVX2
    parts = ([k.shuffle(v, v, range(at, at + size)) for v in (x, w)] for at in (0, size))
    return k.join([multiply_bytes(half, *part) for part in parts], 16)


WITHOUT_AVX512 = {
    "multiply_bytes": in_halves,
    "added_in_place": lambda k, totals, terms: [a + b for a, b in zip(totals, terms, strict=True)],
    "settled": lambda k, x, in_order: x,
}


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_each_width_is_exact_and_keeps_its_sums_in_registers(name):
    """Two halves of AVX2 stand in for AVX-512."""
    real = ISAS[name]
    stand_in = replace(real, requires=AVX2.requires, llvm_cpu=AVX2.llvm_cpu, llvm_features=AVX2.llvm_features)
    node = NODES["pointwise"](dtype="uint8", weight_dtype="int8")
    x = crowded(np.random.default_rng(3), node.input_shape, "uint8", 100)
    with (
        mock.patch("cpudispatch.kernels.tile.walks.has_pmaddubsw", return_value=True),
        mock.patch.multiple(outlier_split, **WITHOUT_AVX512) if name == "avx512" else nullcontext(),
    ):
        tile = check(node, x, isa=stand_in, input_zero_point=100)[0]
    blocks = re.split(r"\n(?=\.?LBB)", outlier_split.by_split_rows.assembly(real, "int32", tile))
    loops = [block for block in blocks if block.count("vpmaddubsw") >= 16]
    assert {"vpaddw" in loop for loop in loops} == {False, True}
    for loop in loops:
        assert re.search(rf"vpmaddubsw.*%{'y' if name == 'avx2' else 'z'}mm", loop)
        assert not re.search(r"mm\d+, -?\d*\(%rsp\)", loop)


@pytest.mark.parametrize(("rows", "vectors"), [(1, 1), (8, 1), (4, 3), (2, 4)])
def test_any_tile_that_a_tuning_file_may_name_is_exact(rows, vectors):
    node, rng = NODES["pointwise"](dtype="uint8", weight_dtype="int8"), np.random.default_rng(5)
    x, w = crowded(rng, node.input_shape, "uint8", 0), rng.integers(-64, 65, node.weight_shape, np.int8)
    check(node, x, w, tile={"rows": rows, "vectors": vectors})
