"""Matrix products and fully connected layers: every kernel type, type and instruction set."""

import itertools
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.compile.compiler import Generator
from cpudispatch.dispatch.impl import Impl
from cpudispatch.dispatch.ranking import target_for
from cpudispatch.kernels.gemm import rules as gemm_rules
from cpudispatch.kernels.gemm.fully_connected import FullyConnected
from cpudispatch.kernels.gemm.matmul import Gemm
from cpudispatch.kernels.gemm.product import KERNEL_TYPES, Product
from cpudispatch.kernels.operands import Operands, Quantization, Strides
from cpudispatch.kernels.tile.addressing import Strided
from cpudispatch.kernels.tile.dots import Pairs, best_dot, for_integers
from cpudispatch.kernels.tile.epilogue import USUAL, Epilogue
from cpudispatch.kernels.tile.generator import BAND, UNROLL, Tile, by_rows
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.machine.isa import ISAS, extended
from cpudispatch.runtime.program import WORKSPACE, Program, slot

BF16 = np.dtype(ml_dtypes.bfloat16)
BEST = usable_isas()[0]
# The widest vectors and VNNI, as code that this host can run whatever it has.
WIDE = replace(BEST, vector_bytes=64, registers=32)
VNNI = replace(BEST, has_vnni=True)
EACH_ISA = pytest.mark.parametrize("isa", usable_isas(), ids=str)
KERNELS = pytest.mark.parametrize("kernel", KERNEL_TYPES)


def impl_for(node, kernel, isa=BEST, threads=2, **changes):
    target = replace(target_for(isa), threads=threads)
    family = Gemm() if isinstance(node, cd.GemmNode) else FullyConnected()
    plan = replace(gemm_rules.plan_for(Product.of(node), kernel, target), **changes)
    assert (plan.fault() or family.validate_plan(node, plan, target)) is None
    return Impl(node, family, plan, target, 0.0)


def integers(shape, dtype, seed=0):
    """Data whose sums are exact in any order: the whole range of 8-bit types, and small values otherwise."""
    dtype = np.dtype(dtype)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.char in "bB" else (-3, 3)
    return np.random.default_rng([seed, *shape]).integers(low, high + 1, shape).astype(dtype)


def check(impl, with_bias=True, **quantization):
    node = impl.node
    x, w = integers(node.input_shape, node.dtype, 1), integers(node.weight_shape, node.weight_dtype, 2)
    is_shared = node.constant_weights or not isinstance(node, cd.GemmNode)
    bias = integers(node.output_shape[-1:], "int32", 3) if with_bias and is_shared else None
    residual = integers(node.output_shape, "int32", 4) if node.residual else None
    if is_shared:
        y = impl.prepare(w, bias, **quantization)(x, residual=residual)
    else:
        y = impl.prepare(**quantization)(x, w, residual=residual)
    expected = node.reference(x, w, bias, residual, **quantization)
    assert y.dtype == expected.dtype
    if node.activation in ("gelu", "sigmoid") or "scale" in quantization:
        tolerance = 1e-2 if y.itemsize == 2 else 1e-5
        np.testing.assert_allclose(y.astype("float64"), expected.astype("float64"), tolerance, tolerance)
    else:
        np.testing.assert_array_equal(y.astype("float64"), expected.astype("float64"))


@pytest.mark.parametrize("isa", [*usable_isas(), WIDE], ids=[*map(str, usable_isas()), "wide"])
@KERNELS
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8"])
def test_every_kernel_type_is_exact_on_every_isa(isa, kernel, dtype):
    node = cd.GemmNode(3, 67, 44, dtype=dtype, is_rhs_constant=True, activation="relu", residual=True)
    check(impl_for(node, kernel, isa))


@KERNELS
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    "types",
    [("float32",) * 2, (BF16, BF16), ("float32", "float16"), ("uint8", "int8"), ("uint8", "float64")],
    ids=str,
)
def test_chunks_batches_and_transposes(kernel, constant, types):
    for transpose_a, transpose_b in itertools.product([False, True], repeat=2):
        options = {"transpose_a": transpose_a, "transpose_b": transpose_b, "is_rhs_constant": constant}
        node = cd.GemmNode(
            31, 51, 52, dtype=types[0], rhs_dtype=types[1], batch=(2, 3), residual=True, **options
        )
        if not Product.of(node).obstacle(kernel, BEST):
            check(impl_for(node, kernel, row_chunk=12, column_chunk=32, depth_chunk=20))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("activation", ["gelu", ("leaky_relu", 0.25), ("clip", -2, 5)], ids=str)
def test_activations_follow_bias_and_residual(dtype, activation):
    node = cd.GemmNode(31, 51, 52, dtype=dtype, is_rhs_constant=True, activation=activation, residual=True)
    check(impl_for(node, "reshaped"))
    check(impl_for(node, "reshaped", depth_chunk=20))


@pytest.mark.parametrize("isa", [BEST, VNNI], ids=["host", "vnni"])
@KERNELS
@pytest.mark.parametrize("types", list(itertools.product(["uint8", "int8"], repeat=2)), ids=str)
def test_zero_points_scale_and_bias(isa, kernel, types):
    each = np.arange(19) * 5
    for constant, k in [(True, 36), (False, 37 if kernel != "reshaped_only_rhs" else 36)]:
        node = cd.GemmNode(2, 19, k, dtype=types[0], rhs_dtype=types[1], is_rhs_constant=constant, batch=2)
        impl = impl_for(node, kernel, isa, tile_rows=2, tile_columns=2 * isa.vector_bytes // 4)
        check(impl)
        check(impl, input_zero_point=101, weight_zero_point=each)
        check(impl, input_zero_point=3, weight_zero_point=127, scale=each / 512)


@pytest.mark.parametrize("kernel", ["native", "reshaped"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("dtype", "channels"), [("float32", 5), ("float16", 5), ("int8", 8), ("int8", 5)])
def test_fully_connected_layers_take_features_in_channels_first_order(kernel, channels_last, dtype, channels):
    shape = (3, 2, 3, channels) if channels_last else (3, channels, 2, 3)
    node = cd.FullyConnectedNode(shape, (67, 6 * channels), dtype=dtype, channels_last=channels_last)
    impl = impl_for(node, kernel)
    check(impl)
    weights = integers(node.weight_shape, dtype)
    np.testing.assert_array_equal(impl.pack(weights).weights(), weights)


def test_weights_that_packing_has_shifted_come_back():
    node = cd.GemmNode(3, 19, 37, dtype="uint8", is_rhs_constant=True)
    weights = integers(node.weight_shape, "uint8")
    np.testing.assert_array_equal(impl_for(node, "reshaped", VNNI).pack(weights).weights(), weights)


@EACH_ISA
@KERNELS
@pytest.mark.parametrize("half", [np.float16, BF16], ids=["float16", "bfloat16"])
def test_every_half_value_survives_a_product_with_one(isa, kernel, half):
    every, one = np.arange(1 << 16, dtype="uint16").view(half), np.ones((1, 1), half)
    impl = impl_for(cd.GemmNode(1, every.size, 1, dtype=half, is_rhs_constant=True), kernel, isa)
    y = impl.prepare(every[None])(one)
    np.testing.assert_array_equal(y[0].astype("float32"), every.astype("float32"))
    impl = impl_for(cd.GemmNode(every.size, 1, 1, dtype=half), kernel, isa, tile_rows=1)
    np.testing.assert_array_equal(
        impl.prepare()(every[:, None], one)[:, 0].astype("float32"), every.astype("float32")
    )


@pytest.mark.parametrize("isa", [*usable_isas(), VNNI], ids=[*map(str, usable_isas()), "vnni"])
@KERNELS
def test_extreme_8_bit_sums_do_not_saturate(isa, kernel):
    k = 65792
    node = cd.GemmNode(1, 2, k, dtype="uint8", rhs_dtype="int8", is_rhs_constant=True)
    run = impl_for(node, kernel, isa).prepare(np.tile(np.int8([127, -128]), (k, 1)))
    assert run(np.full((1, k), 255, "uint8")).tolist() == [[255 * 127 * k, 255 * -128 * k]]


def test_a_depth_that_could_overflow_is_refused_with_the_limit():
    a, b = np.zeros((1, 65794), "uint8"), np.zeros((65794, 1), "int8")
    for call in (cd.matmul, cd.quantized_matmul):
        with pytest.raises(cd.UnsupportedError, match="limit is a depth of 65793"):
            call(a, b)
    assert cd.quantized_matmul(a, b + 1, a_zero_point=128).item() == -128 * 65794
    with pytest.raises(cd.UnsupportedError, match="bias of 2,147,483,647"):
        cd.quantized_matmul(a[:, :1], b[:1], bias=[2**31 - 1])


@KERNELS
def test_bfloat16_is_summed_in_float32(kernel):
    impl = impl_for(cd.GemmNode(3, 67, 4096, dtype=BF16), kernel)
    assert (impl.prepare()(np.ones((3, 4096), BF16), np.ones((4096, 67), BF16)) == 4096).all()


@KERNELS
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("constant", [False, True])
def test_no_depth_gives_the_bias(kernel, dtype, constant):
    check(impl_for(cd.GemmNode(3, 67, 0, dtype=dtype, is_rhs_constant=constant), kernel))


@KERNELS
@pytest.mark.parametrize("transpose_b", [False, True])
def test_nan_around_an_operand_changes_nothing(kernel, transpose_b):
    def surrounded(array):
        memory = np.full(array.size + 128, np.nan, "float32")
        memory[64:-64] = array.ravel()
        return memory[64:-64].reshape(array.shape)

    node = cd.GemmNode(31, 51, 53, transpose_b=transpose_b)
    a, b = integers(node.input_shape, "float32"), integers(node.weight_shape, "float32")
    out = surrounded(np.zeros((31, 51)))
    impl_for(node, kernel).prepare()(surrounded(a), surrounded(b), out=out)
    np.testing.assert_array_equal(out, a @ (b.T if transpose_b else b))
    assert np.isnan(out.base).sum() == 128


@KERNELS
def test_the_thread_count_changes_no_bit(kernel):
    node = cd.GemmNode(131, 307, 900)
    a, b = (np.random.default_rng(0).standard_normal(shape, "float32") for shape in [(131, 900), (900, 307)])
    impl = impl_for(node, kernel, threads=1)
    results = [replace(impl, target=replace(impl.target, threads=n)).prepare()(a, b) for n in (1, 2, 7, 64)]
    assert len({y.tobytes() for y in results}) == 1


@pytest.mark.parametrize(
    "node",
    [cd.GemmNode(31, 51, 52), cd.FullyConnectedNode((1, 300), (130, 300), weight_dtype="float16")],
    ids=["gemm", "fully connected"],
)
def test_every_variant_is_right(node):
    impl = cd.select_impl(node)
    variants = impl.family.variants(node, impl.target)
    assert {plan.kernel for plan in variants} == set(KERNEL_TYPES)
    for plan in variants:
        check(replace(impl, plan=plan))


@pytest.mark.parametrize(
    ("node", "kernel"),
    [
        (cd.GemmNode(4, 4, 4), "native"),
        (cd.GemmNode(1, 4096, 4096), "native"),
        (cd.GemmNode(4096, 1, 4096, is_rhs_constant=True), "native"),
        (cd.GemmNode(1, 4096, 4096, dtype="float16", is_rhs_constant=True), "reshaped_only_rhs"),
        (cd.GemmNode(8, 3072, 768, is_rhs_constant=True), "reshaped_only_rhs"),
        (cd.GemmNode(2048, 2048, 2048), "reshaped"),
        (cd.GemmNode(512, 512, 512, dtype="int8"), "reshaped"),
        (cd.GemmNode(4, 4, 4, transpose_a=True, transpose_b=True), "reshaped"),
    ],
)
def test_explain_shows_the_rule_that_fired(node, kernel):
    impl = cd.select_impl(node)
    assert impl.type & cd.ImplDescType.gemm
    assert impl.plan.kernel == kernel
    assert f"{BEST.name} selector's {Product.of(node).type_class} rule chose" in cd.explain(node)
    assert [other.name for other in cd.rank_impls(cd.GemmNode(9, 9, 9))][-2:] == ["gemm_blas", "ref_any"]


def busiest_block(isa, dtype, tile, instruction):
    blocks = re.split(r"\n(?=\.?LBB)", by_rows.assembly(for_integers(isa), dtype, tile))
    return max(blocks, key=lambda block: block.count(instruction))


@pytest.mark.parametrize(
    ("isa", "types", "group", "instruction", "register"),
    [
        (ISAS["avx512"], ("f4", "f4", "f4"), 1, "vfmadd", "zmm"),
        (ISAS["avx512"], ("i2", "i1", "i4"), 2, "vpmaddwd", "zmm"),
        (extended(ISAS["avx512"], {"avx512vnni", "avxvnni"}), ("u1", "i1", "i4"), 4, "vpdpbusd", "zmm"),
        (extended(ISAS["avx2"], {"avx512vnni", "avxvnni"}), ("i1", "u1", "i4"), 4, "vpdpbusd", "ymm"),
        (extended(ISAS["avx512"], {"avx512vnni", "avxvnni"}), ("i2", "i1", "i4"), 2, "vpdpwssd", "zmm"),
        (extended(ISAS["avx2"], {"avx512vnni", "avxvnni"}), ("i2", "i1", "i4"), 2, "vpdpwssd", "ymm"),
        (ISAS["avx2"], ("i2", "i1", "i4"), 2, "vpmaddwd", "ymm"),
        (ISAS["asimd"], ("f4", "f4", "f4"), 1, "fmla", ".4s"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_real_targets_use_their_instruction_and_keep_the_sums_in_registers(
    isa, types, group, instruction, register
):
    rows, vectors = gemm_rules.SELECTORS[isa.name]["f32" if group == 1 else "q8"].tile
    width = vectors * isa.vector_bytes // 4
    a, b, sums = map(np.dtype, types)
    dot = Pairs(isa.has_vnni) if group == 2 else best_dot(isa, a, b)
    tile = Tile(rows, width, Strided, dot, Epilogue(USUAL, sums, sums), a, b, width)
    loop = busiest_block(isa, sums, tile, instruction)
    lines = loop.splitlines()
    assert sum(instruction in line and register in line for line in lines) == UNROLL * rows * vectors
    assert not [line for line in lines if re.search(r"mm\d.*%rsp|%rsp.*mm\d|q\d.*\[sp", line)]
    assert "pmaddubsw" not in loop


@pytest.mark.parametrize("name", ["asimd", "avx512"])
def test_every_kernel_compiles_for_other_hosts(name, monkeypatch):
    generated = []

    def only_compile(generator, isa, dtype, *details):
        generated.append(generator.assembly(isa, dtype, *details))
        return 1

    monkeypatch.setattr(Generator, "__call__", only_compile)
    zero_points = Quantization(1, 1, 1, 1)
    for kernel, dtype in itertools.product(["native", "reshaped"], ["float64", BF16, "int8"]):
        node = cd.GemmNode(2, 5, 40, dtype=dtype, transpose_b=dtype == "float64", activation="gelu")
        operands = Operands(
            x=1, weights=1, y=1, workspace=1, quantization=zero_points if dtype == "int8" else Quantization()
        )
        assert impl_for(node, kernel, ISAS[name]).steps(operands)
    assert ("zmm" if name == "avx512" else "smlal") in "".join(generated)


@pytest.mark.parametrize("dtype", ["float16", BF16, "int8"], ids=str)
def test_panels_that_are_widened_once_for_many_rows(dtype):
    check(impl_for(cd.GemmNode(50, 51, 301, dtype=dtype, is_rhs_constant=True), "reshaped", depth_chunk=200))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_streams_cover_a_depth_that_they_do_not_divide(dtype):
    check(impl_for(cd.GemmNode(2, 51, 301, dtype=dtype, is_rhs_constant=True), "reshaped", streams=4))


def test_views_and_run_time_quantization_through_refs():
    heads, m, n, k = 3, 7, 19, 12
    x, w = integers((m, heads, k), "uint8"), integers((n, heads, k), "int8")
    y, zero, factor = np.empty((m, heads, n), "float32"), np.uint8([9]), np.float32([0.5])
    node = cd.GemmNode(m, n, k, dtype="uint8", rhs_dtype="int8", batch=heads, transpose_b=True)
    strides = Strides(
        x=x.swapaxes(0, 1).strides, weights=w.swapaxes(0, 1).strides, y=y.swapaxes(0, 1).strides
    )
    numbers = Quantization(slot(3), 0, np.full(n, 0.25, "float32"), slot(4))
    impl = cd.select_impl(node)
    steps = impl.steps(
        Operands(
            y=slot(0), x=slot(1), weights=slot(2), workspace=WORKSPACE, quantization=numbers, strides=strides
        )
    )
    Program(steps, impl.workspace_bytes).run(y, x, w, zero, factor)
    np.testing.assert_array_equal(y, np.einsum("mhk,nhk->mhn", x.astype(int) - 9, w) / 8)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_vector_times_a_large_matrix_goes_band_by_band(dtype):
    impl = cd.select_impl(cd.GemmNode(1, 1003, 301, dtype=dtype, activation="relu", residual=True))
    assert (impl.plan.kernel, impl.plan.depth_chunk) == ("native", BAND)
    check(impl)


@KERNELS
@pytest.mark.parametrize("depth_chunk", [20, 52])
def test_chunks_smaller_than_the_tile_are_rounded_up_in_the_scratch_too(kernel, depth_chunk):
    node = cd.GemmNode(31, 51, 52, dtype="float16", activation=("leaky_relu", 0.25))
    check(impl_for(node, kernel, row_chunk=1, column_chunk=1, depth_chunk=depth_chunk))
