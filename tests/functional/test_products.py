"""`matmul`, `linear` and `quantized_matmul` against NumPy, and `gemm_blas` against the reference."""

import ml_dtypes
import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.base import remembered
from cpudispatch.runtime.program import Program

IMPLS = pytest.mark.parametrize("impl", [None, "gemm_blas", "ref_any"])


def small(*shape, dtype="float32"):
    return np.random.default_rng([7, *shape]).integers(-3, 4, shape).astype(dtype)


def views(array):
    """The same values, laid out in memory in many ways."""
    yield array
    yield np.asfortranarray(array)
    yield array.astype(array.dtype.newbyteorder())
    yield np.flip(np.flip(array).copy())
    yield np.repeat(array, 2, -1)[..., ::2]
    yield np.concatenate([array, array], -1)[..., : array.shape[-1]]
    if array.ndim > 1:
        yield array.swapaxes(-1, -2).copy().swapaxes(-1, -2)
        yield np.flip(np.flip(array, 0).copy(), 0)


@IMPLS
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((9,), (9,)),
        ((9,), (9, 19)),
        ((19, 9), (9,)),
        ((19, 9), (9, 1)),
        ((19, 1), (1, 19)),
        ((19, 9), (9, 19)),
        ((2, 3, 19, 9), (9, 19)),
        ((2, 3, 1, 9), (1, 9, 19)),
        ((2, 19, 9), (9,)),
        ((9,), (2, 9, 19)),
        ((2, 1, 19, 9), (3, 9, 19)),
        ((500, 3, 3), (500, 3, 3)),
        ((0, 9), (9, 19)),
        ((19, 0), (0, 19)),
        ((0, 19, 9), (1, 9, 19)),
        ((0,), (0,)),
    ],
    ids=str,
)
def test_matmul_has_numpys_shapes_in_any_layout(left, right, impl):
    a, b = small(*left), small(*right)
    for a_view in views(a):
        for b_view in views(b):
            y = cd.matmul(a_view, b_view, impl=impl)
            assert type(y) is np.ndarray
            np.testing.assert_array_equal(y, a @ b, strict=True)


def test_transposed_and_broadcast_views_are_not_copied():
    import tracemalloc

    a, b = small(512, 512).T, np.broadcast_to(small(512, 1024)[:, :512].T, (2, 512, 512))
    out = cd.matmul(a, b)
    tracemalloc.start()
    cd.matmul(a, b, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 10
    np.testing.assert_array_equal(out, a @ b)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float32", "float64", "float64"),
        ("uint8", "float32", "float32"),
        ("bool", "float32", "float32"),
        ("int64", "float32", "float64"),
        ("int8", "float16", "float16"),
        ("float16", "float64", "float64"),
        (ml_dtypes.bfloat16, "float16", "float32"),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, ml_dtypes.bfloat16),
        ("int8", "int8", "int32"),
        ("int64", "int16", "int64"),
        ("complex64", "float32", "complex64"),
    ],
)
@pytest.mark.parametrize("impl", [None, "ref_any"])
def test_result_types(left, right, result, impl):
    a, b = np.abs(small(19, 9)), np.abs(small(9, 19))
    a, b = a.astype(left), b.astype(right)
    y = cd.matmul(a, b, impl=impl)
    assert y.dtype == result
    np.testing.assert_array_equal(y, (a.astype(result) @ b.astype(result)).astype(result))


def test_out_may_be_an_input_or_a_view():
    a = small(19, 19)
    expected = a @ a
    wide = np.zeros((19, 38), "float32")
    cd.matmul(a, a, out=wide[:, ::2])
    np.testing.assert_array_equal(wide[:, ::2], expected)
    assert cd.matmul(a, a, out=a) is a
    np.testing.assert_array_equal(a, expected)


@IMPLS
@pytest.mark.parametrize("shape", [(9,), (1, 9), (2, 19, 9), (0, 9)])
@pytest.mark.parametrize("outputs", [1, 19])
def test_linear_works_on_the_last_axis(shape, outputs, impl):
    x, w, bias = small(*shape), small(outputs, 9), small(outputs)
    for view in views(x):
        y = cd.linear(view, w, bias, activation="relu", impl=impl)
        np.testing.assert_array_equal(y, np.maximum(x @ w.T + bias, 0), strict=True)


@pytest.mark.parametrize("impl", [None, "ref_any"])
@pytest.mark.parametrize(("left", "right"), [((37,), (37, 19)), ((2, 1, 19, 37), (3, 37, 19))], ids=str)
def test_quantized_matmul_reads_its_numbers_at_every_call(left, right, impl):
    random = np.random.default_rng(0)
    a, b = random.integers(0, 256, left, "uint8"), random.integers(-128, 128, right, "int8")
    for za, zb in [(255, -128), (np.uint8(7), np.arange(19)), (0, 0)]:
        exact = (a.astype("int64") - za) @ (b.astype("int64") - zb)
        options = {"a_zero_point": za, "b_zero_point": zb, "impl": impl}
        for a_view, b_view in zip(views(b) if a.ndim == 1 else views(a), views(b), strict=True):
            y = cd.quantized_matmul(a if a.ndim == 1 else a_view, b_view, bias=np.arange(19), **options)
            np.testing.assert_array_equal(y, (exact + np.arange(19)).astype("int32"), strict=True)
        y = cd.quantized_matmul(a, b, scale=0.25, bias=np.full(19, 0.5), **options)
        np.testing.assert_array_equal(y, (exact / 4 + 0.5).astype("float32"), strict=True)


BYTES = np.ones((2, 2), "uint8")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: cd.matmul(small(2, 3), small(4, 5)), r"\(2, 3\) has 3 columns.*\(4, 5\) has 4 rows"),
        (lambda: cd.matmul(small(2, 3, 3), small(4, 3, 3)), "do not broadcast"),
        (lambda: cd.matmul(2.0, small(3)), "at least one axis"),
        (lambda: cd.matmul(np.array(["a"]), small(1)), "the type of a"),
        (lambda: cd.matmul(small(3), small(3), impl="jit_uni_dw"), "cannot run"),
        (lambda: cd.matmul(small(3), small(3), impl=["gemm_any"]), "impl takes"),
        (lambda: cd.matmul(BYTES, BYTES, impl="gemm_blas"), "computes in float32 or float64"),
        (lambda: cd.linear(small(2, 3), small(3, 2)), r"w \(3, 2\) and x \(2, 3\)"),
        (lambda: cd.linear(small(2, 3), small(2, 3), small(3)), r"bias must have shape \(2,\)"),
        (lambda: cd.linear(BYTES, BYTES, activation="gelu"), "needs a scale"),
        (lambda: cd.quantized_matmul(small(2, 2), BYTES), "a must have type uint8 or int8"),
        (lambda: cd.quantized_matmul(BYTES, BYTES, a_zero_point=-1), "a_zero_point must be from 0 to 255"),
        (lambda: cd.quantized_matmul(BYTES, BYTES, a_zero_point=[1, 2]), "a_zero_point must be a scalar"),
        (lambda: cd.quantized_matmul(BYTES, BYTES, b_zero_point=0.5), "b_zero_point must be an integer"),
        (lambda: cd.quantized_matmul(BYTES, BYTES, scale=[1, 2, 3]), "each of 2 outputs"),
        (lambda: cd.quantized_matmul(BYTES, BYTES, bias=[0.5, 1]), "bias must fit"),
        (lambda: cd.select_impl(cd.GemmNode(1, 1, 1)).prepare(scale=2.0), "scale needs two 8-bit operands"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(cd.Error, match=words):
        call()


@pytest.mark.parametrize(
    "node",
    [
        cd.ConvNode((2, 6, 9, 8), (4, 3, 3, 2), (2, 1), ((1, 2), (0, 3)), (1, 2), 2, activation="relu"),
        cd.ConvNode((2, 4, 5, 6, 3), (5, 3, 2, 2, 2), padding=1, channels_last=True, residual=True),
        cd.ConvNode((1, 0, 5), (2, 0, 3)),
        cd.ConvTransposeNode((2, 6, 5, 4), (6, 2, 3, 3), 2, 1, groups=3, output_padding=1, dtype="float16"),
        cd.FullyConnectedNode((2, 3, 3, 4), (5, 36), channels_last=True, dtype="float64"),
        cd.GemmNode(
            4, 5, 6, batch=2, transpose_a=True, transpose_b=True, is_rhs_constant=True, residual=True
        ),
    ],
)
def test_gemm_blas_agrees_with_the_reference(node):
    impl = cd.select_impl(node, priority="gemm_blas")
    assert impl.name == "gemm_blas"
    x, w = small(*node.input_shape, dtype=node.dtype), small(*node.weight_shape, dtype=node.dtype)
    bias = small(getattr(node, "out_channels", node.output_shape[-1]))
    residual = small(*node.output_shape) if node.residual else None
    y = impl.prepare(w, bias)(x, residual=residual)
    np.testing.assert_array_equal(y, node.reference(x, w, bias, residual), strict=True)


def test_a_new_size_of_a_known_layer_makes_no_program_and_ignores_the_sizes_before(monkeypatch):
    random = np.random.default_rng(0)
    w, filters = (
        random.standard_normal((96, 200), "float32"),
        random.standard_normal((24, 16, 3, 3), "float32"),
    )
    rows, image = (
        random.standard_normal((128, 96), "float32"),
        random.standard_normal((1, 16, 64, 64), "float32"),
    )

    def results(size):
        return cd.matmul(rows[: 2 * size], w), cd.conv(image[..., :size, : 97 - size], filters, padding=1)

    sizes, made, make = range(33, 65), [], Program.__init__
    first = [results(size) for size in sizes]
    remembered.invalidate()
    results(50)
    monkeypatch.setattr(Program, "__init__", lambda *arguments: made.append(1) or make(*arguments))
    for size, (product, convolved) in reversed(list(zip(sizes, first, strict=True))):
        for y, before in zip(results(size), (product, convolved), strict=True):
            np.testing.assert_array_equal(y, before)
        np.testing.assert_allclose(product, rows[: 2 * size] @ w, atol=1e-4)
        node = cd.ConvNode((1, 16, size, 97 - size), filters.shape, padding=1)
        np.testing.assert_allclose(
            convolved, node.reference(image[..., :size, : 97 - size], filters), atol=1e-3
        )
    assert not made
