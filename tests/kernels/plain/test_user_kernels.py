"""`cd.kernel` as a kernel's author meets it."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import onnx.parser
import pytest
from cases import Case

import cpudispatch as cd
from cpudispatch import testing
from cpudispatch.kernels.plain.kernel import REGISTERED, Kernel

A, B = testing.operands(cd.GemmNode(23, 19, 11))
NODE = cd.GemmNode(23, 19, 11)


@pytest.fixture(autouse=True)
def own_kernels_and_tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(tmp_path / "tuning.json"))
    yield
    for family in [family for family in REGISTERED.values() if not family.is_trusted]:
        Kernel(family).unregister()


def naive(a, b, y):
    if a.shape != (len(y), len(b)) or b.shape[1] != y.shape[1]:
        raise ValueError
    for i, j in np.ndindex(y.shape):
        y[i, j] = (a[i] * b[:, j]).sum()  # this allocates


def window(x, w, y):
    y[:] = 0
    for h, v, i, j, c in np.ndindex(y.shape[:2] + w.shape[:3]):
        for o in range(y.shape[2]):
            y[h, v, o] += x[h + i, v + j, c] * w[i, j, c, o]


def run_all(name, nodes):
    rng = np.random.default_rng(0)
    for node in nodes:
        impl, case = cd.select_impl(node, priority=name), Case.random(node, rng)
        assert (impl.name, impl.source) == (name, "priority") and impl.type & cd.ImplDescType.numba
        case.check(impl, case.prepare(impl)())


def test_the_library_adds_every_option_of_a_product():
    cd.kernel(cd.GemmNode, dtypes=["float32"])(naive)
    options = [
        {"transpose_a": True, "transpose_b": True, "batch": (2, 3)},
        {"is_rhs_constant": True, "batch": 2, "residual": True, "activation": "gelu"},
        {"is_rhs_constant": True, "transpose_b": True, "dtype": "float16", "activation": "relu"},
        {"rhs_dtype": "int8"},
    ]
    nodes = [cd.GemmNode(70, 19, 11, **each) for each in options] + [cd.GemmNode(3, 4, 0)]
    run_all("naive", [*nodes, cd.FullyConnectedNode((5, 3, 2, 7), (9, 42), channels_last=True)])
    a, b = A[::2, 1:], np.tile(B, (3, 1, 2))[:, :0:-1, 3:]
    assert np.allclose(cd.matmul(a, b, impl="naive"), a @ b, atol=1e-5)


def test_the_library_adds_every_option_of_a_convolution_but_what_was_not_asked_for():
    cd.kernel(cd.ConvNode, when=lambda node: None if node.rank == 2 else "needs two axes")(window)
    nodes = [
        cd.ConvNode((2, 3, 9, 11), (5, 3, 3, 2), padding=[(1, 2), (4, 0)], residual=True, activation="silu"),
        cd.ConvNode((2, 19, 11, 3), (5, 3, 3, 3), channels_last=True, constant_weights=False),
        cd.ConvNode((2, 9, 11, 3), (5, 3, 1, 1), channels_last=True, dtype="bfloat16"),
    ]
    run_all("window", nodes)
    for options, reason in [({"stride": 2}, "needs stride 1"), ({"dilation": 2}, "needs dilation 1")]:
        assert reason in cd.explain(nodes[0].with_options(**options)).refusals["window"]
    assert "groups 1" in cd.explain(cd.ConvNode((1, 2, 5, 5), (2, 1, 3, 3), groups=2)).refusals["window"]
    with pytest.raises(cd.UnsupportedError, match="window cannot run this call: needs two axes"):
        cd.conv(np.ones((1, 1, 5), "float32"), np.ones((1, 1, 3), "float32"), impl="window")


def test_parameters_ask_for_more():
    @cd.kernel(cd.ConvNode, dtypes=["int64"], rank=1)
    @numba.njit(boundscheck=True)
    def general(x, w, y, groups, dilation, stride, padding, bias):
        for p, t, c, o in np.ndindex(y.shape[:1] + w.shape):
            if t == 0 and c == 0:
                y[p, o] = bias[o]
            at = p * stride[0] + t * dilation[0] - padding[0]
            if 0 <= at < len(x):
                y[p, o] += x[at, o // (y.shape[1] // groups) * w.shape[1] + c] * w[t, c, o]

    shared = {"weight_shape": (6, 2, 3), "groups": 2, "padding": [(5, 9)], "dtype": "int64"}
    nodes = [
        cd.ConvNode((2, 4, 300), stride=2, dilation=4, **shared),
        cd.ConvNode((2, 300, 4), stride=3, dilation=2, channels_last=True, activation="relu", **shared),
    ]
    run_all("general", nodes)


def test_without_an_estimate_it_waits_to_be_asked_and_has_its_name_everywhere(monkeypatch, capsys):
    kernel = cd.kernel(cd.GemmNode)(naive)
    assert (
        cd.select_impl(NODE, priority="numba").name.endswith("_numba")
        and cd.select_impl(NODE).name != "naive"
    )
    assert "naive" in [impl.name for impl in cd.rank_impls(NODE)] and "no estimate" in cd.explain(NODE)
    monkeypatch.setenv("CPUDISPATCH_VERBOSE", "1")
    assert np.allclose(cd.matmul(A, B, impl=kernel), A @ B, atol=1e-5)
    assert ",matmul,naive," in capsys.readouterr().out
    kernel.unregister()
    with pytest.raises(cd.Error, match="no registered kernel"):
        cd.matmul(A, B, impl="naive")


def test_an_estimate_competes():
    cd.kernel(cd.GemmNode, estimate=lambda node: 1e-12, default=lambda node: node.m > 1)(naive)
    assert cd.select_impl(NODE).name == "naive" != cd.select_impl(cd.GemmNode(1, 5, 5)).name


def test_a_wrong_kernel_is_refused_with_the_difference_and_tuning_passes_it_over():
    @cd.kernel(cd.GemmNode, estimate=lambda node: 1e-12)
    def forgets_a_column(a, b, y):
        naive(a, b, y)
        y[:, 18:] += 0.25

    with pytest.raises(
        cd.UnsupportedError, match=r"'forgets_a_column' is refused.* 23 of 437 .* by up to 0.25"
    ):
        cd.matmul(A, B)
    with pytest.raises(AssertionError, match=r"y\[\d+, 18\] is"):
        testing.check(cd.select_impl(NODE))
    with pytest.warns(RuntimeWarning, match="forgets_a_column"):
        assert cd.tune(NODE, budget=0.2).name != "forgets_a_column"


class Overload(Exception):
    pass


def test_an_exception_reaches_the_caller_from_any_thread():
    @cd.kernel(cd.GemmNode)
    def fussy(a, b, y):
        if a.max() > 100:
            raise Overload("too large", int(a.max()))
        naive(a, b, y)

    for rows in (2, 3000):
        a = np.ones((rows, 11), "float32")
        run = cd.select_impl(cd.GemmNode(rows, 19, 11), priority="fussy").prepare()
        a[-1, 0] = 777
        with pytest.raises(Overload) as caught:
            run(a, B)
        assert caught.value.args == ("too large", 777)
        assert np.allclose(run(a / 777, B), a / 777 @ B, atol=1e-5)


def test_a_typing_error_names_the_line():
    @cd.kernel(cd.GemmNode)
    def writes_its_input(a, b, y):
        a[0, 0] = 1

    line = writes_its_input.function.__code__.co_firstlineno + 2
    with pytest.raises(cd.Error, match=rf"(?s)readonly.*{Path(__file__).name}\", line {line}"):
        cd.matmul(A, B, impl="writes_its_input")


def test_a_kernel_of_the_same_name_replaces_the_first():
    def scaled(factor):
        def special(a, b, y):
            naive(a, b, y)
            y *= factor if a[0, 0] == 1000 else 1

        return cd.kernel(cd.GemmNode)(special)

    a = np.full((1, 1), 1000, "float32")
    first = scaled(2)
    assert cd.matmul(a, a, impl="special") == 2e6
    scaled(3)
    first.unregister()
    assert cd.matmul(a, a, impl="special") == 3e6


def test_it_can_win_in_tuning_and_may_then_go_missing(monkeypatch):
    node = cd.GemmNode(40, 40, 40, dtype="int32", is_rhs_constant=True)
    monkeypatch.delitem(REGISTERED, "numba gemm")

    @cd.kernel(cd.GemmNode, dtypes=["int32"], variants=[{"repeats": 200}, {"repeats": 1}])
    def rows(a, b, y, repeats):
        for _, i in np.ndindex(repeats, len(y)):
            y[i] = 0
            for k in range(len(b)):
                for j in range(b.shape[1]):
                    y[i, j] += a[i, k] * b[k, j]

    best = cd.tune(node, budget=1)
    assert (best.name, best.source, best.plan.repeats) == ("rows", "tuned", 1)
    assert cd.select_impl(node).name == "rows"
    a, b = testing.operands(node)
    stored = pickle.dumps(cd.select_impl(node, priority="rows").prepare(b))
    assert pickle.loads(stored).impl.name == "rows"
    rows.unregister()
    assert "'rows' is not used" in cd.explain(node)
    assert np.array_equal(pickle.loads(stored)(a), a @ b)


def test_in_a_model_with_symbolic_sizes():
    kernel = cd.kernel(cd.ConvNode)(window)
    proto = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        net (float[n, 3, h, 8] x) => (float[n, 4, h, 8] y) {
            c = Conv <pads = [1, 1, 1, 1]> (x, w)  y = Relu(c)
        }""")
    _, w = testing.operands(cd.ConvNode((1, 3, 8, 8), (4, 3, 3, 3)))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    model = cd.load(proto, priority="window")
    assert "window" in [row.impl for row in model.explain()]
    stored = pickle.dumps(model)
    for rows in (9, 14, 70):
        x, _ = testing.operands(cd.ConvNode((2, 3, rows, 8), w.shape))
        assert np.allclose(
            model.run(None, {"x": x})[0], cd.conv(x, w, padding=1, activation="relu"), atol=1e-4
        )
    kernel.unregister()
    assert np.allclose(pickle.loads(stored).run(None, {"x": x})[0], model.run(None, {"x": x})[0], atol=1e-4)


@pytest.mark.parametrize(
    ("keywords", "function", "words"),
    [
        ({"dtypes": ["int8"]}, naive, "dtypes must list"),
        ({}, lambda a, b, y: None, "pass name="),
        ({"name": "gemm_avx2"}, naive, "already stands for"),
        ({"name": "f"}, lambda a, b: None, "takes 3 parameters"),
        ({"name": "f"}, lambda a, b, y, stride: None, "then any of bias, bounds, scratch"),
        ({"name": "f"}, lambda a, b, y, scratch: None, "goes with a parameter"),
        ({"pack": lambda b, packed: None}, naive, "go together"),
        ({"flags": "jit_avx2"}, naive, "see isas"),
        ({"isas": ["avx3"]}, naive, "isas must list"),
        ({"variants": [{"a": 1}, {"b": 2}]}, naive, "the same keys"),
        ({"when": lambda node, colour: None}, naive, "when takes 1 parameter"),
    ],
)
def test_a_bad_definition_is_refused_at_once(keywords, function, words):
    with pytest.raises(cd.Error, match=words):
        cd.kernel(cd.GemmNode, **keywords)(function)


def test_commands_take_a_module_and_never_serve_its_old_code(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import cpudispatch as cd, constants\n"
        "@cd.kernel(cd.GemmNode)\n"
        "def mine(a, b, y):\n"
        "    y[:] = a @ b * constants.FACTOR\n"
    )
    command = [sys.executable, "-B", "-m", "cpudispatch", "bench", "8x9:9x10", "--seconds", "0", "--json"]
    command += ["--kernels", str(tmp_path / "mine.py"), "--impl", "mine", "--impl", "gemm_any"]
    variables = {"PYTHONPATH": str(Path(cd.__file__).parents[1]), "NUMBA_DISABLE_JIT": "1"}
    for factor in (1, 2):
        (tmp_path / "constants.py").write_text(f"FACTOR = {factor}")
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
        assert done.stdout, done.stderr
        rows = [(row["impl"], row["ok"]) for row in json.loads(done.stdout)["results"]]
        assert rows == [("mine", factor == 1), ("gemm_any", True)]


@testing.each_impl([NODE, cd.AttentionNode((2, 5, 8), (2, 7, 8), (2, 7, 8))], max_isa="any")
def test_the_testing_module_checks_and_prepares_each_implementation(impl):
    testing.check(impl)
    assert np.allclose(testing.prepared(impl)(), impl.node.reference(*testing.operands(impl.node)), atol=1e-4)
