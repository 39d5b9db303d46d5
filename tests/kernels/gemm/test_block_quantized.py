"""Products with block-quantized weights: the quantizer, every arithmetic, and the ways in."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from cases import Case

import cpudispatch as cd
from cpudispatch.base.symbols import Scope, bucket, symbol
from cpudispatch.kernels.operands import Operands, Strides
from cpudispatch.kernels.tile.addressing import Strided
from cpudispatch.kernels.tile.block_dots import block_dot
from cpudispatch.kernels.tile.block_inputs import stage_rows
from cpudispatch.kernels.tile.block_tile import by_blocks
from cpudispatch.kernels.tile.epilogue import USUAL, Epilogue
from cpudispatch.kernels.tile.generator import Tile
from cpudispatch.machine.isa import ISAS, extended
from cpudispatch.problem.block_format import BlockFormat
from cpudispatch.problem.descriptor import node_key, parse_key
from cpudispatch.runtime.program import WORKSPACE, Program, slot

SINGLE = np.dtype("float32")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")


def product(m, n, k, weight_blocks, **options):
    return cd.GemmNode(
        m, n, k, transpose_b=True, is_rhs_constant=True, weight_blocks=weight_blocks, **options
    )


def with_each_arithmetic(impl):
    impls = [replace(impl, plan=replace(impl.plan, arithmetic=name)) for name in ("float32", "int16", "int8")]
    return [each for each in impls if not impl.family.validate_plan(impl.node, each.plan, impl.target)]


@pytest.mark.parametrize("zero_points", [True, False])
@pytest.mark.parametrize(("bits", "block"), [(4, 32), (4, 48), (8, 16), (8, 256)])
def test_a_weight_moves_by_at_most_half_a_step(bits, block, zero_points):
    w = normal(19, 301)
    w[1], w[2], w[3] = 0, abs(w[2]), w[3] * 1e-30
    quantized = cd.quantize_weights(w, bits, block, zero_points=zero_points)
    starts = range(0, 301, block)
    high, low = (f.reduceat(f(w, 0), starts, 1).repeat(block, 1)[:, :301] for f in (np.maximum, np.minimum))
    step = (high - low if zero_points else 2 * np.maximum(high, -low)) / (2**bits - 1)
    assert quantized.shape == w.shape
    assert (abs(quantized.dequantize() - w) <= 0.505 * step).all()
    again = pickle.loads(pickle.dumps(quantized))
    assert again.format == quantized.format
    np.testing.assert_array_equal(again.dequantize(), quantized.dequantize())


@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_searched_scales_beat_those_from_the_largest_weight(size):
    w = normal(100, 256)
    blocks = w.reshape(-1, 32)
    steps = np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1) / -8
    plain = np.rint(blocks / steps).clip(-8, 7) * steps
    searched = cd.quantize_weights(w * np.float32(size), zero_points=False).dequantize() / size
    assert np.mean((searched - w) ** 2) < 0.94 * np.mean((plain - blocks) ** 2)


def test_the_search_finds_the_same_scales_without_wide_vectors(monkeypatch):
    w = normal(20, 64)
    stored = cd.quantize_weights(w).stored
    monkeypatch.setenv("CPUDISPATCH_MAX_ISA", "any")
    np.testing.assert_array_equal(cd.quantize_weights(w).stored, stored)


def test_the_search_favours_a_column_that_stands_out():
    w = normal(400, 64)
    w[:, 5] *= 4
    errors = np.square(cd.quantize_weights(w, zero_points=False).dequantize() - w).mean(0)
    assert errors[5] < 0.3 * errors[:32].mean()


@pytest.mark.parametrize(
    ("scale", "zero", "text"),
    [
        (0.5, None, "int4_block16"),
        (0.5, 8, "int4_block16"),
        (1 + 2**-10, 3, "uint4_block16_float16"),
        (0.1, 2.5, "offset4_block16_float32"),
    ],
)
def test_given_codes_are_kept_exactly_in_the_narrowest_format(scale, zero, text):
    weights = cd.QuantizedWeights((1, 3), [[0xF0, 0x07]], [[scale]], zero and [[zero]], block=16)
    assert weights.format == text == str(BlockFormat.parse(text))
    expected = (np.float32([[0, 15, 7]]) - (zero or 8)) * np.float32(scale)
    np.testing.assert_array_equal(weights.dequantize(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cd.quantize_weights(normal(4, 32), 3), "bits must be at least 4"),
        (lambda: cd.quantize_weights(normal(4, 32), 5), "bits must be 4 or 8"),
        (lambda: cd.quantize_weights(normal(4, 32), block=24), "multiple of 16"),
        (lambda: cd.quantize_weights(normal(32)), r"must be \(out, features\)"),
        (lambda: cd.quantize_weights([[np.nan, 1]]), "must be finite"),
        (lambda: cd.quantize_weights([[1j]]), "real numbers"),
        (lambda: cd.QuantizedWeights((1, 2), [[1, 2]], [[1]]), r"codes must have shape \(1, 1\)"),
        (lambda: cd.linear(normal(3), cd.quantize_weights(normal(4, 32))), r"got w \(4, 32\)"),
        (lambda: cd.matmul(normal(4), cd.quantize_weights(normal(4, 32))), "dequantize"),
        (lambda: product(1, 4, 32, "q4"), "a format such as"),
        (lambda: product(1, 4, 32, "int4_block32", dtype="int8"), "stand for floats"),
        (
            lambda: cd.select_impl(cd.GemmNode(1, 4, 4)).prepare(cd.quantize_weights(normal(4, 4))),
            "transpose_b",
        ),
        (
            lambda: cd.select_impl(product(1, 4, 32, None)).prepare(cd.quantize_weights(normal(5, 32))),
            r"must have shape \(4, 32\)",
        ),
        (
            lambda: cd.select_impl(cd.ConvNode((1, 4, 1), (4, 4, 1))).prepare(
                cd.quantize_weights(normal(4, 4))
            ),
            "takes no quantized weights",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(cd.Error, match=message):
        call()


@pytest.mark.parametrize(
    ("m", "k", "weight_blocks", "max_isa"),
    [
        (1, 416, "uint4_block32_float32_level4", None),
        (13, 1700, "int4_block32_level4", None),
        (13, 256, "offset8_block256_float16_level4", None),
        (5, 416, "uint4_block64_level4", "avx2"),
    ],
)
def test_each_arithmetic_is_within_its_bound(m, k, weight_blocks, max_isa):
    node = product(m, 23, k, weight_blocks, residual=True, activation="relu")
    case, best = Case.random(node, np.random.default_rng(0)), cd.select_impl(node, max_isa=max_isa)
    assert best.is_native
    for impl in with_each_arithmetic(best):
        case.check(impl, case.prepare(impl)())


@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize("n", [352, 199])
def test_tiles_that_read_distant_streams_put_each_output_in_its_place(m, n):
    node = product(m, n, 96, "int4_block32_level4", residual=True, activation="relu")
    case, best = Case.random(node, np.random.default_rng(0)), cd.select_impl(node)
    impl = replace(best, plan=replace(best.plan, decode="tile", tile_rows=1, tile_columns=64))
    case.check(impl, case.prepare(impl)())


def test_inputs_are_rounded_only_where_that_is_permitted():
    def offered(weight_blocks, **options):
        impl = cd.select_impl(product(64, 64, 256, weight_blocks, **options))
        return {plan.arithmetic for plan in impl.family.variants(impl.node, impl.target)}

    assert offered("uint4_block32") == offered("uint4_block32_level1") == {"float32"}
    assert (
        offered("uint4_block32_level3")
        == offered("uint4_block32", precision="medium")
        == {"float32", "int16"}
    )


@pytest.mark.parametrize("outlier", [1, 300])
def test_rounding_is_more_exact_than_8_bits_for_each_block(outlier):
    x, w = normal(13, 416), cd.quantize_weights(normal(23, 416), accuracy_level=4)
    x[:, [70, 333]] *= outlier
    blocks = x.reshape(13, -1, 32)
    steps = abs(blocks).max(-1, keepdims=True) / 127
    plainly = (np.rint(blocks / steps) * steps).reshape(x.shape)
    exact = x.astype("float64") @ w.dequantize().T
    plain_error = np.linalg.norm(plainly @ w.dequantize().T - exact)
    for impl in with_each_arithmetic(cd.select_impl(product(13, 23, 416, w.format))):
        assert np.linalg.norm(impl.prepare(w)(x) - exact) < plain_error * (0.95 if outlier == 1 else 0.1)


def test_rounding_keeps_zeros_extremes_and_nan_to_their_rows():
    x, w = normal(13, 416), cd.quantize_weights(normal(23, 416), accuracy_level=4)
    x[0], x[1], x[2], x[3, 5], x[4, 400] = 0, x[1] * 1e-30, x[2] * 1e30, np.nan, np.inf
    exact = np.delete(x, [3, 4], 0).astype("float64") @ w.dequantize().T
    for impl in with_each_arithmetic(cd.select_impl(product(13, 23, 416, w.format))):
        y = impl.prepare(w)(x)
        assert not np.isfinite(y[3:5]).any()
        assert (abs(np.delete(y, [3, 4], 0) - exact) <= 0.02 * abs(exact).max(1, keepdims=True)).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int16"])
@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (0, 64)])
def test_linear(shape, dtype):
    x, w, bias = (4 * normal(*shape)).astype(dtype), cd.quantize_weights(normal(16, 64)), normal(16)
    y = cd.linear(x[..., ::-1], w, bias, activation="relu")
    assert y.dtype == ("float32" if dtype == "int16" else dtype)
    expected = np.maximum(x[..., ::-1].astype("float64") @ w.dequantize().T + bias, 0)
    np.testing.assert_allclose(y, expected, rtol=1e-3 if dtype == "float16" else 0, atol=1e-4)


@pytest.mark.parametrize("priority", [None, "ref_any"])
def test_a_prepared_node_shares_the_weights_and_pickles_them_as_they_are(priority):
    x, w, bias = normal(1, 2, 2, 256), cd.quantize_weights(normal(64, 1024)), normal(64)
    node = cd.FullyConnectedNode(x.shape, w.shape, channels_last=True)
    run = cd.select_impl(node, priority=priority).prepare(w, bias)
    assert run.impl.node.weight_blocks == w.format
    assert run.impl.is_native == (priority is None)
    assert run._runner.packed.data is w.stored
    np.testing.assert_allclose(run(x), node.reference(x, w.dequantize(), bias), atol=1e-4)
    saved = pickle.dumps(run)
    assert len(saved) < 1.3 * w.nbytes
    np.testing.assert_array_equal(pickle.loads(saved)(x), run(x))


def test_a_node_is_explained_tuned_and_read_back_from_its_key_and_its_log(monkeypatch, capsys, tmp_path):
    node = product(1, 16, 64, "uint4_block32")
    assert parse_key(node_key(node)) == node != product(1, 16, 64, "int4_block32")
    assert cd.explain(node).refusals["gemm_blas"] == "takes no block-quantized weights"
    monkeypatch.setenv("CPUDISPATCH_VERBOSE", "1")
    cd.select_impl(node).prepare(normal(16, 64))(normal(1, 64))
    (tmp_path / "log").write_text(capsys.readouterr().out)
    assert cd.logs.problems(tmp_path / "log") == [(node, 1)]
    monkeypatch.delenv("CPUDISPATCH_VERBOSE")
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(tmp_path / "tuning.json"))
    cd.tune(node, budget=0.2)
    assert cd.select_impl(node).source == "tuned"


@pytest.mark.parametrize("rows", [3, 13])
def test_one_program_serves_a_bucket_of_rows_in_a_view(rows):
    w, m, sizes = cd.quantize_weights(normal(23, 416), accuracy_level=4), symbol("m"), bucket(rows)
    for impl in with_each_arithmetic(cd.select_impl(product(sizes.example, 23, 416, w.format, batch=2))):
        with Scope({m: sizes}) as scope:
            symbolic = replace(impl, node=product(m, 23, 416, w.format, batch=2))
            strides = Strides(x=(2000 * (m + 1), 2000, 4))
            operands = Operands(
                x=slot(0), weights=symbolic.pack(w), y=slot(1), workspace=WORKSPACE, strides=strides
            )
            program = Program(symbolic.steps(operands), symbolic.workspace_bytes, [m])
        for size in (sizes.lower, sizes.upper):
            assert scope.admits({m: size}), scope.guards
            x, y = normal(2, size + 1, 500), np.empty((2, size, 23), "float32")
            program.run(x, y, sizes=[size])
            expected = x[:, :size, :416] @ w.dequantize().T
            np.testing.assert_allclose(y, expected, atol=0.02 * abs(expected).max())


@pytest.mark.parametrize(
    ("isa", "arithmetic", "instruction"),
    [
        (extended(ISAS["avx512"], {"avx512vnni", "avxvnni"}), "int8", "vpdpbusd"),
        (ISAS["avx512"], "int8", "vpmaddubsw"),
        (ISAS["sse42"], "int8", "pmaddubsw"),
        (ISAS["asimd"], "int16", "smlal"),
    ],
)
def test_each_instruction_set_uses_its_own_dot(isa, arithmetic, instruction):
    dot = block_dot(arithmetic, BlockFormat(4, 32, "uint8"), isa)
    tile = Tile(1, 16, Strided, dot, Epilogue(USUAL, SINGLE, SINGLE), dot.input_dtype, np.dtype("uint8"), 16)
    assert instruction in by_blocks.assembly(isa, SINGLE, tile)
    assert stage_rows.assembly(isa, SINGLE, dot, SINGLE, 0)
