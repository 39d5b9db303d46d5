"""Our Numba families: their results in every type, their instructions, and when they are chosen."""

import os
import pickle
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx.parser
import pytest
from cases import Case
from instructions import INSTRUCTIONS, SPILL, hot_loop

import cpudispatch as cd
from cpudispatch import testing
from cpudispatch.compile import compiler, objects
from cpudispatch.compile.numba_code import NumbaFunction
from cpudispatch.dispatch.impl import Impl
from cpudispatch.dispatch.ranking import Ranking, target_for
from cpudispatch.kernels.operands import Operands
from cpudispatch.kernels.plain.kernel import REGISTERED
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.machine.isa import ISAS

ISA = cd.format_impl_name(cd.ImplDescType.jit | usable_isas()[0].flag).removeprefix("jit_")
LAYER = cd.ConvNode((1, 9, 15, 19), (37, 19, 3, 3), padding=1, channels_last=True, activation="relu")
NODES = {
    "numba gemm": cd.GemmNode(20, 37, 19),
    "numba complex_gemm": cd.GemmNode(20, 37, 19, dtype="complex64"),
    "numba direct": LAYER,
    "numba im2col": LAYER,
    "numba winograd": LAYER,
    "numba pointwise": LAYER.with_options(weight_shape=(37, 19, 1, 1), padding=0),
    "numba depthwise": LAYER.with_options(weight_shape=(19, 1, 3, 3), groups=19),
}


def test_every_family_has_a_case():
    assert NODES.keys() == {name for name, family in REGISTERED.items() if family.is_trusted}


def test_names_and_flags():
    expected = {f"jit_{ISA}_numba", f"jit_{ISA}_winograd_numba", f"gemm_{ISA}_numba", "gemm_any_numba"}
    impls = {impl.name: impl for impl in cd.rank_impls(LAYER)}
    assert expected <= impls.keys() and cd.ImplDescType.numba == 1 << 31
    assert all(cd.parse_impl_name(name) == impl.type for name, impl in impls.items())
    assert cd.select_impl(NODES["numba pointwise"], priority="numba").name == f"jit_{ISA}_1x1_numba"
    assert cd.select_impl(NODES["numba depthwise"], priority="numba").name == f"jit_{ISA}_dw_numba"
    assert (
        not cd.select_impl(LAYER.with_options(dtype="int8", weight_dtype="int8"), priority="numba").type >> 31
    )
    assert "winograd" not in cd.select_impl(LAYER.with_options(strict=True), priority="numba").name


# Each compile takes seconds, so the sets with short vectors get only the product.
@pytest.mark.parametrize(
    ("isa", "name"),
    [
        (isa, name)
        for isa in ISAS
        for name in NODES
        if isa != "uni" and (isa in ("avx2", "avx512") or name == "numba gemm")
    ],
)
def test_right_with_these_lanes_and_made_of_these_instructions(isa, name):
    """It runs with the set's lanes in the host's instructions, and its assembly is the real target's."""
    real, host, node, family = ISAS[isa], usable_isas()[0], NODES[name], REGISTERED[name]
    facts = {fact: getattr(host, fact) for fact in ("requires", "triple", "llvm_cpu", "llvm_features")}
    # Sets with vectors of one size would all run the same code here.
    lanes = replace(ISAS["uni"], vector_bytes=real.vector_bytes, **facts)
    target, calls, load = target_for(lanes), [], NumbaFunction.__call__
    plans = [plan for plan in family.plans(node, target) if getattr(plan, "vectors", 2) == 2]
    impl = Impl(node, family, min(plans, key=lambda plan: family.estimate(node, plan, target)), target, 0.0)
    case = Case.random(node, np.random.default_rng(0))
    with mock.patch.object(NumbaFunction, "__call__", lambda *call: calls.append(call) or load(*call)):
        case.check(impl, case.prepare(impl)())

    (parameters,) = {call[2] for call in calls if call[0] is family.code}
    text, (needed, forbidden) = family.code.assembly(real, parameters), INSTRUCTIONS[isa]
    # The depthwise kernel's loop branches at the padding, so it has no loop without a branch.
    assert re.search(needed, text if name == "numba depthwise" else hot_loop(text)) and not re.search(
        forbidden, text
    )
    assert not SPILL.search(hot_loop(text)) or not real.has_fma


@pytest.mark.parametrize("triple", ["x86_64-pc-windows-msvc", "arm64-apple-darwin"])
def test_the_code_stands_alone_on_other_systems(triple):
    isa = replace(ISAS["avx2" if "x86" in triple else "asimd"], triple=triple)
    with mock.patch.object(compiler._linker, "link", lambda name, code: objects.imports(code)):
        family, node = REGISTERED["numba gemm"], NODES["numba gemm"]
        plan = next(plan for plan in family.plans(node, target_for(isa)) if plan.vectors == 2)
        (step,) = family.steps(node, plan, target_for(isa), Operands(x=1, weights=2, y=3))
    assert step.args["call"]["kernel"] == step.args["parts"]["pack"] == []


def whole_range(rng, shape, dtype):
    if np.dtype(dtype).kind == "c":
        return (rng.integers(-9, 9, shape) + 1j * rng.integers(-9, 9, shape)).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [("int16", "int16"), ("int32", "uint8"), ("uint64", "uint64"), ("c8", "c8"), ("int16", "c16")],
)
def test_large_products_of_other_types_default_to_numba_and_wrap_around_as_in_numpy(left, right):
    rng = np.random.default_rng(0)
    a, b = whole_range(rng, (131, 133), left), whole_range(rng, (128, 133), right).T
    node = cd.GemmNode(131, 128, 133, dtype=left, rhs_dtype=right, transpose_b=True)
    assert cd.select_impl(node).name == f"gemm_{ISA}_numba"
    assert cd.select_impl(node.with_options(m=9)).name == "ref_any"
    np.testing.assert_array_equal(cd.matmul(a, b), a @ b, strict=True)
    if node.output_dtype.kind != "c":
        clip = ("clip", 3, 2**15 if left == "int16" else 2**63 + 2**12)
        expected = np.clip(a @ b + b[0], 3, min(clip[2], np.iinfo(node.output_dtype).max))
        np.testing.assert_array_equal(cd.linear(a, b.T, b[0], activation=clip), expected)


@pytest.mark.parametrize(
    ("dtype", "activation"), [("uint32", ("clip", 5, 2**31 + 1024)), ("complex128", None)]
)
def test_large_convolutions_of_other_types_default_to_numba(dtype, activation):
    rng, options = np.random.default_rng(0), {"dtype": dtype, "activation": activation, "residual": True}
    nodes = [
        cd.ConvNode((2, 18, 30, 31), (64, 9, 3, 3), padding=1, groups=2, **options),
        cd.ConvTransposeNode((2, 18, 30, 31), (18, 32, 3, 1), stride=2, **options),
    ]
    for node in nodes:
        x, w, bias, residual = (whole_range(rng, spec.shape, dtype) for spec in node.inputs.values())
        run = cd.select_impl(node).prepare(w, bias)
        assert run.impl.name == f"jit_{ISA}_numba"
        for each in (run, pickle.loads(pickle.dumps(run))):
            np.testing.assert_array_equal(each(x, residual=residual), node.reference(x, w, bias, residual))


@pytest.mark.parametrize("name", NODES)
def test_an_empty_batch_can_be_ranked(name):
    node = NODES[name]
    empty = {"batch": (0,)} if "gemm" in name else {"input_shape": (0, *node.input_shape[1:])}
    assert any(impl.type & cd.ImplDescType.numba for impl in cd.rank_impls(node.with_options(**empty)))


def test_winograd_confines_an_outlier_to_its_windows():
    node = LAYER.with_options(activation=None)
    (x, w), bias = testing.operands(node), np.arange(37, dtype="float32")
    x[0, 4, 4, 3], x[0, :, 9:] = 1e20, 0
    family, target = REGISTERED["numba winograd"], Ranking(node, None).targets[0]
    plan = next(plan for plan in family.plans(node, target) if plan.vectors == 2)
    y = Impl(node, family, plan, target, 0.0).prepare(w, bias)(x)
    expected = node.with_options(dtype="float64").reference(x, w, bias)
    np.testing.assert_allclose(y[0, :3], expected[0, :3], atol=1e-4)
    assert (y[0, :, 10:] == bias).all()


def test_a_model_runs_on_them_by_one_keyword():
    proto = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        net (float[1, 8, h, 9] x) => (float[1, 32] y) {
            a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w)  b = Relu(a)  c = Conv(b, v)
            d = Add(c, b)  e = GlobalAveragePool(d)  f = Flatten(e)  y = MatMul(f, u)
        }""")
    rng = np.random.default_rng(0)
    for name, shape in {"w": (32, 8, 3, 3), "v": (32, 32, 1, 1), "u": (32, 32)}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(rng.random(shape, "float32"), name))
    model, plain = cd.load(proto, priority="numba"), cd.load(proto)
    assert sum(row.impl.endswith("_numba") for row in model.explain()) == 3
    for rows in (9, 13, 40):
        feed = {"x": rng.random((1, 8, rows, 9), "float32")}
        np.testing.assert_allclose(model.run(None, feed)[0], plain.run(None, feed)[0], rtol=1e-5)


def test_numba_is_imported_only_to_compile(tmp_path):
    program = """if True:
        import sys, numpy as np, cpudispatch as cd
        cd.conv(np.ones((1, 4, 9, 9), "float32"), np.ones((4, 4, 3, 3), "float32"))
        cd.matmul(np.ones((9, 9), "int32"), np.ones((9, 9), "int32"))
        assert "numba" not in sys.modules
        assert (cd.matmul(np.ones((200, 200), "int32"), np.ones((200, 200), "int32")) == 200).all()
        print("numba" in sys.modules)
    """
    variables = os.environ | {
        "PYTHONPATH": str(Path(cd.__file__).parents[1]),
        "CPUDISPATCH_CACHE_DIR": str(tmp_path),
    }
    for imported in ("True", "False"):
        done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
        assert done.stdout.strip() == imported, done.stderr
