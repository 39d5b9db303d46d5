"""Models with block-quantized weights, against ONNX Runtime."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx_support import Sketch, assert_close, computing, parse, peer

import cpudispatch as cd

MICROSOFT = "com.microsoft"


class Blocks(Sketch):
    def __init__(self):
        super().__init__(opset=21)

    def model(self, *outputs):
        model = super().model(*outputs)
        model.ir_version = 10
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
        return model

    def codes(self, dtype, *shape):
        limits = ml_dtypes.iinfo(dtype)
        return self.random.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def n_bits(
        self, x, k, n, *, bits=4, block=32, zeros=None, groups="", bias=False, dtype="float32", **more
    ):
        count, is_fed = -(-k // block), more.pop("is_fed", False)
        data, scales = (
            self.codes("uint8", n, count, block * bits // 8),
            self.normal(n, count, dtype=dtype) / 9,
        )
        points = {None: "", "packed": self.codes("uint8", n, -(-count * bits // 8)), "float": 4 + 9 * scales}
        operands = self.input(data) if is_fed else data, scales, points[zeros], groups
        attributes = {"K": k, "N": n, "bits": bits, "block_size": block, "domain": MICROSOFT}
        return self.node(
            "MatMulNBits", x, *operands, *[self.normal(n, dtype=dtype)] * bias, **attributes, **more
        )

    def formats(self, *outputs, **options):
        return [node.weight_blocks for node, _ in cd.load(self.model(*outputs), **options).problems()]


@pytest.mark.parametrize(
    ("k", "options", "kept"),
    [
        (96, {}, "int4_block32_float32"),
        (96, {"zeros": "packed", "bias": True}, "uint4_block32_float32"),
        (90, {"zeros": "packed", "accuracy_level": 1}, "uint4_block32_float32_level1"),
        (96, {"zeros": "float"}, "offset4_block32_float32"),
        (300, {"bits": 8, "block": 256, "zeros": "packed"}, "uint8_block256_float32"),
        (96, {"bits": 2}, "uint4_block32_float32"),
        (96, {"bits": 2, "zeros": "packed"}, "uint4_block32_float32"),
        (96, {"groups": np.int32(np.arange(96) // 32)}, "int4_block32_float32"),
        (96, {"groups": np.int32(np.arange(96) % 3)}, "int4_block32_float32"),
        (96, {"groups": np.int32(np.arange(96) % 2)}, None),
        (90, {"is_fed": True, "zeros": "packed"}, None),
        (96, {"dtype": "float16", "bias": True}, "int4_block32_float16"),
    ],
)
def test_matmul_n_bits(k, options, kept):
    s, dtype = Blocks(), options.get("dtype", "float32")
    y = s.n_bits(s.input(s.normal(1, 2, k, dtype=dtype)), k, 16, **options)
    s.check(y, tolerance=2e-5 if dtype == "float32" else 3e-3)
    assert s.formats(y) == [kept]


def test_shuffled_features_keep_their_zero_points():
    """ONNX Runtime 1.32 ignores packed zero points beside `g_idx`."""
    s, groups = Blocks(), np.int32(np.arange(96) % 3)
    operands = np.full((2, 3, 16), 0x99, "uint8"), np.float32([[1, 2, 3]] * 2), np.uint8([[0x10, 0x02]] * 2)
    x = s.input(np.eye(96, dtype="float32"))
    y = s.node("MatMulNBits", x, *operands, groups, K=96, N=2, block_size=32, domain=MICROSOFT)
    np.testing.assert_array_equal(cd.load(s.model(y)).run(None, s.feed)[0][:, 0], [9, 16, 21] * 32)


def test_a_bias_a_residual_and_an_activation_are_fused():
    s = Blocks()
    y = s.n_bits(s.input(s.normal(2, 96)), 96, 16, bias=True)
    y = s.node("Relu", s.node("Add", y, s.input(s.normal(2, 16))))
    assert computing(s.check(y)) == ["com.microsoft.MatMulNBits Add Relu"]
    s.check(y, native=False, priority="ref_any")


@pytest.mark.parametrize("shape", [(96,), (0, 96)])
def test_a_vector_no_rows_and_a_constant_input(shape):
    s = Blocks()
    x = s.input(s.normal(*shape))
    s.check(s.n_bits(x, 96, 16), s.n_bits(s.normal(2, 96), 96, 16))


def test_weights_that_are_left_out_give_the_bias():
    s, bias = Blocks(), np.arange(16, dtype="float32")
    operands = s.input(s.normal(2, 96)), np.empty((0, 3, 16), "uint8"), np.empty(0, "float32"), "", "", bias
    y = s.node("MatMulNBits", *operands, K=96, N=16, block_size=32, domain=MICROSOFT)
    np.testing.assert_array_equal(cd.load(s.model(y)).run(None, s.feed)[0], [bias, bias])


@pytest.mark.parametrize("rows", [1, 13])
def test_level_4_is_more_exact_than_onnx_runtimes_and_strict_declines_it(rows):
    s = Blocks()
    x = s.normal(rows, 416)
    x[:, 7] *= 100
    proto = s.model(s.n_bits(s.input(x), 416, 23, zeros="packed", accuracy_level=4))
    ours, theirs, strict = (
        m.run(None, s.feed)[0] for m in (cd.load(proto), peer(proto), cd.load(proto, strict=True))
    )
    next(item for item in proto.graph.node[0].attribute if item.name == "accuracy_level").i = 0
    (exact,) = peer(proto).run(None, s.feed)
    assert_close([strict], [exact])
    assert np.linalg.norm(ours - exact) <= max(np.linalg.norm(theirs - exact), 1e-3 * np.linalg.norm(exact))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"K": 64}, "K is 64, but the input has shape"),
        ({"N": 15}, r"B must have shape \(15, 3, 16\)"),
        ({"bits": 3}, "bits must be 2 or 4 or 8, got 3"),
        ({"block_size": 0}, "block_size must be positive"),
    ],
)
def test_attributes_that_contradict_the_operands_are_named(changes, message):
    s = Blocks()
    proto = s.model(s.n_bits(s.input(s.normal(2, 96)), 96, 16))
    for attribute in proto.graph.node[0].attribute:
        attribute.i = changes.get(attribute.name, attribute.i)
    with pytest.raises(cd.onnx.ModelError, match=message):
        cd.load(proto)


@pytest.mark.parametrize(
    ("dtype", "has_zeros", "axis", "block", "transposes", "kept"),
    [
        (ml_dtypes.int4, False, 0, 32, False, "int4_block32_float32"),
        (ml_dtypes.int4, True, 1, 32, True, "uint4_block32_float32"),
        (ml_dtypes.uint4, True, 0, 32, False, "uint4_block32_float32"),
        (ml_dtypes.uint4, False, 0, 32, False, "uint4_block32_float32"),
        (np.int8, True, 0, 256, False, "uint8_block256_float32"),
        (ml_dtypes.int4, True, 1, 32, False, None),
        (np.uint8, True, 0, 7, False, None),
    ],
)
def test_a_blocked_dequantize_linear_before_a_product(dtype, has_zeros, axis, block, transposes, kept):
    s, shape = Blocks(), (16, 91) if transposes else (91, 16)
    by_block = [-(-length // block) if i == axis else length for i, length in enumerate(shape)]
    operands = s.codes(dtype, *shape), s.normal(*by_block), *[s.codes(dtype, *by_block)] * has_zeros
    weights = s.node("DequantizeLinear", *operands, axis=axis, block_size=block)
    y = s.node("Gemm", s.input(s.normal(2, 91)), weights, transB=int(transposes))
    s.check(y, weights)
    assert s.formats(y) == [kept]


def test_blocks_with_half_scales_stay_quantized():
    s = Blocks()
    operands = s.codes(ml_dtypes.int4, 96, 16), s.normal(3, 16, dtype="float16")
    weights = s.node("DequantizeLinear", *operands, axis=0, block_size=32)
    y = s.node("MatMul", s.input(s.normal(2, 96, dtype="float16")), weights)
    s.check(y, tolerance=3e-3)
    assert s.formats(y) == ["int4_block32_float16"]


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "gathered", "blocked"),
    [(ml_dtypes.int4, 4, 0, 1), (ml_dtypes.uint4, 4, 1, 0), (ml_dtypes.int4, 4, 0, 0)]
    + [(np.uint8, bits, 0, 1) for bits in (2, 4, 8)],
)
def test_gather_block_quantized(dtype, bits, gathered, blocked, has_zeros):
    s, by_block = Blocks(), (3, 48) if blocked == 0 else (40, 3)
    share = bits / 8 if dtype == np.uint8 else 1
    zeros = [s.codes(dtype, by_block[0], int(np.ceil(by_block[1] * share)))] * has_zeros
    operands = s.codes(dtype, 40, int(48 * share)), s.input([[0, 39, -2], [17, 99, -99]]), s.normal(*by_block)
    axes = {"gather_axis": gathered, "quantize_axis": blocked}
    s.check(
        s.node("GatherBlockQuantized", *operands, *zeros, **axes, bits=bits, block_size=16, domain=MICROSOFT)
    )


def test_gather_from_8_bit_floats_with_one_scale():
    s = Blocks()
    operands = s.normal(9, 5, dtype=ml_dtypes.float8_e4m3fn), s.input(np.int32([3, 8])), np.float16([[0.5]])
    s.check(s.node("GatherBlockQuantized", *operands, block_size=0, domain=MICROSOFT))


@pytest.mark.parametrize("kind", [0, 1])
def test_matmul_bnb4(kind):
    s = Blocks()
    weights = s.codes("uint8", 278), s.normal(18)
    attributes = {"K": 37, "N": 15, "block_size": 32, "quant_type": kind, "domain": MICROSOFT}
    y = s.node("MatMulBnb4", s.input(np.eye(37, dtype="float32")), *weights, **attributes)
    s.check(y)
    # ONNX Runtime 1.32 leaves most of this result unwritten.
    z = s.node("MatMulBnb4", s.input(np.eye(15, dtype="float32")), *weights, **attributes, transB=0)
    forwards, backwards = cd.load(s.model(y, z)).run(None, s.feed)
    np.testing.assert_array_equal(backwards, forwards.T)


@pytest.mark.parametrize("bits", [4, 8])
def test_weight_bits_quantizes_constant_products_once_for_all_sizes(bits):
    w, bias = Sketch().normal(160, 96), Sketch().normal(160)
    proto = parse("(float[n, 96] x) => (y) {y = Gemm<transB=1, alpha=2.0>(x, w, bias)}", w=w, bias=bias)
    model = pickle.loads(pickle.dumps(cd.load(proto, weight_bits=bits, strict=True)))
    weights = cd.quantize_weights(w, bits, zero_points=bits == 8)
    for rows in (1, 3, 4):
        x = Sketch().normal(rows, 96)
        assert_close(model.run(None, {"x": x}), [2 * x @ weights.dequantize().T + bias])
    assert [node.weight_blocks for node, _ in model.problems()] == [weights.format]
    held = [item.nbytes for item in model._resources.shared.values() if item.nbytes > 700]
    assert held == [weights.nbytes]
    with pytest.raises(cd.Error, match="weight_bits must be 4, 8 or None"):
        cd.load(proto, weight_bits=3)


def test_4_bit_weights_stay_fine_where_a_small_column_meets_a_large_input():
    s = Sketch()
    x, first, second = s.normal(9, 96), s.normal(96, 160), s.normal(96, 160)
    x[:, ::32] *= 10
    first[::32] /= 10
    given = s.input(x)
    model = cd.load(s.model(*(s.node("MatMul", given, w) for w in (first, second))), weight_bits=4)
    assert {node.weight_blocks for node, _ in model.problems()} == {"int4_block32_level4"}
    y, z = model.run(None, s.feed)
    plain = cd.quantize_weights(first.T, zero_points=False).dequantize().T
    assert np.linalg.norm(y - x @ first) < 0.8 * np.linalg.norm(x @ plain - x @ first)
    assert np.linalg.norm(z - x @ second) < 0.1 * np.linalg.norm(x @ second)
