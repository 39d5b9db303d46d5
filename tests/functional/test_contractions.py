"""`einsum`, `tensordot` and symmetric products give NumPy's results."""

import pickle
from unittest import mock

import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.functional import contractions
from cpudispatch.problem.descriptor import node_key, parse_key


@pytest.fixture
def always_by_products(monkeypatch):
    monkeypatch.setattr(contractions, "_FEW_TERMS", -1)
    monkeypatch.setattr(contractions, "_LEAST_SIDE", 3)
    contractions._plan.cache_clear()
    yield
    contractions._plan.cache_clear()


def in_any_order(rng, shape, dtype):
    order = rng.permutation(len(shape))
    x = rng.integers(-3, 4, [2 * shape[axis] for axis in order]).astype(dtype).transpose(np.argsort(order))
    x = x[(*(slice(None, None, 2) if rng.random() < 0.1 else slice(n) for n in shape), ...)]
    return x.copy("K") if rng.random() < 0.6 else np.flip(x, 0) if shape and rng.random() < 0.2 else x


@pytest.mark.parametrize("dtype", ["float32", "int8", "float16", "bool", "complex128"])
def test_random_equations(dtype, always_by_products):
    rng = np.random.default_rng(0)
    for _ in range(150):
        sizes = dict(zip("abcDe", rng.choice([0, 1, 2, 3, 4], 5, p=[0.02, 0.1, 0.28, 0.3, 0.3]), strict=True))
        terms = ["".join(rng.choice(list(sizes), rng.integers(5))) for _ in range(rng.integers(1, 5))]
        shapes = []
        for term in terms:
            own = {label: 1 if rng.random() < 0.05 else n for label, n in sizes.items()}
            shapes.append([own[label] for label in term])
        dots = "..." * (rng.random() < 0.2)
        shapes = [[2, 1, 3][rng.integers(4) :] * bool(dots) + shape for shape in shapes]
        kept = "".join(label for label in rng.permutation(list(sizes)) if label in "".join(terms))
        result = f"->{kept[: rng.integers(5)]}{dots}" * (rng.random() < 0.8)
        equation = ",".join(dots + term for term in terms) + result
        operands = [in_any_order(rng, shape, dtype) for shape in shapes]
        wide = [x.astype("float64" if dtype == "float16" else dtype) for x in operands]
        with np.errstate(over="ignore"):
            expected = np.einsum(equation, *wide).astype(dtype)
            np.testing.assert_array_equal(cd.einsum(equation, *operands), expected, equation, strict=True)


def test_views_reach_the_product_as_they_lie_and_in_a_cheap_order():
    rng = np.random.default_rng(0)
    q, k = rng.standard_normal((2, 3, 40, 4, 32), "float32")
    with mock.patch.object(contractions, "matmul", wraps=cd.matmul) as product:
        out = np.empty((3, 4, 40, 40), "float32")
        assert cd.einsum("bqhd,bkhd->bhqk", q, k, out=out) is out
        np.testing.assert_allclose(out, np.einsum("bqhd,bkhd->bhqk", q, k), atol=1e-4)
        assert all(map(np.shares_memory, product.call_args.args, (q, k)))
        a = rng.standard_normal((300, 300))
        np.testing.assert_allclose(cd.einsum("ij,jk,k", a, a, a[0]), a @ (a @ a[0]))
        assert all(min(x.size for x in call.args) == 300 for call in product.call_args_list[1:])


@pytest.mark.parametrize("axes", [0, 1, 2, (1, 0), ([-1, 1], [1, 0]), ([], [])])
def test_tensordot(axes, always_by_products):
    a, b = np.arange(32.0).reshape(2, 4, 4), np.arange(48).reshape(4, 4, 3)
    np.testing.assert_array_equal(cd.tensordot(a, b, axes), np.tensordot(a, b, axes), strict=True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a: cd.einsum("ij,jk", a), "2 terms, but there are 1 operands"),
        (lambda a: cd.einsum("ij,jk", a, a), "axis 'j' of 'ij,jk' has several sizes"),
        (lambda a: cd.einsum("ii", a[:1]), "axis 'i'"),
        (lambda a: cd.einsum("ijk", a), "does not fit an operand with 2 axes"),
        (lambda a: cd.einsum("i1", a), "only letters"),
        (lambda a: cd.einsum("ij->k", a), "in some operand"),
        (lambda a: cd.einsum("i...->i", a), r"needs '\.\.\.'"),
        (lambda a: cd.einsum("ij->i", a, out=np.empty(3)), "out"),
        (lambda a: cd.einsum(a, [0, 1]), "must be a str"),
        (lambda a: cd.tensordot(a, a, 1), "do not pair"),
        (lambda a: cd.tensordot(a, a, (2, 0)), "an axis"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(cd.Error, match=words):
        call(np.ones((2, 3)))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(67, 45), (33, 900), (341, 37)])
def test_a_matrix_times_its_transpose_computes_one_triangle(shape, threads):
    x = np.random.default_rng(0).integers(-3, 4, shape).astype("float32")
    usual = cd.get_num_threads()
    cd.set_num_threads(threads)
    try:
        for a in (x, x.T.copy().T, np.pad(x, 1)[1:-1, 1:-1]):
            np.testing.assert_array_equal(cd.matmul(a, a.T), x @ x.T, strict=True)
            np.testing.assert_array_equal(cd.matmul(a, a[::-1].copy("K").T), x @ x[::-1].T, strict=True)
        node = cd.GemmNode(len(x), len(x), x.shape[1], transpose_b=True, symmetric=True, activation="relu")
        assert parse_key(node_key(node)) == pickle.loads(pickle.dumps(node)) == node
        assert node != node.with_options(symmetric=False)
        impl = cd.select_impl(node)
        assert impl.type & cd.ImplDescType.gemm
        cd.testing.check(impl)  # on two sides that differ, so the upper triangle shows what was done
    finally:
        cd.set_num_threads(usual)


def test_objects_are_refused_at_any_size():
    with pytest.raises(cd.Error, match="type of an operand"):
        cd.einsum("i,i", np.ones(3, object), np.ones(3))
