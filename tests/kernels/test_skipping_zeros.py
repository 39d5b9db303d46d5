"""Products that meet a zero are left out, where that pays, and no bit of a result shows it."""

import pickle
import re
from dataclasses import replace
from functools import partial
from unittest import mock

import fences
import numpy as np
import onnx
import pytest
from cases import Case
from instructions import INSTRUCTIONS, MULTIPLICATION, SPILL, hot_loop
from skipping import assert_same_bits, in_both_forms, with_special_values, with_zeros

import cpudispatch as cd
from cpudispatch.compile.compiler import Generator
from cpudispatch.dispatch.impl import Impl
from cpudispatch.dispatch.ranking import target_for
from cpudispatch.dispatch.registry import families
from cpudispatch.dispatch.workload import Workload
from cpudispatch.kernels.operands import Operands
from cpudispatch.kernels.tile.nonzeros import by_nonzeros
from cpudispatch.machine.costs import ZEN
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.machine.isa import ISAS
from cpudispatch.problem.descriptor import node_key, parse_key

CONSTANT = {"is_rhs_constant": True}
LAST = {"channels_last": True}
# Each with the family that is to run it.
NODES = {
    "product": ("gemm", cd.GemmNode(37, 139, 1000, residual=True, activation="relu", **CONSTANT)),
    "changing product": ("gemm", cd.GemmNode(50, 530, 100, batch=2)),
    "float64": ("gemm", cd.GemmNode(20, 128, 77, dtype="float64", activation="gelu", **CONSTANT)),
    "one row": ("gemm", cd.GemmNode(1, 530, 1100, **CONSTANT)),
    "two rows": ("gemm", cd.GemmNode(2, 530, 1100, **CONSTANT)),
    "pointwise": ("pointwise", cd.ConvNode((1, 600, 5, 6), (136, 600, 1, 1), residual=True)),
    "strided": ("direct", cd.ConvNode((1, 9, 11, 40), (128, 40, 3, 3), stride=2, padding=1, **LAST)),
    "changing layer": ("direct", cd.ConvNode((1, 9, 9, 64), (128, 64, 2, 2), constant_weights=False, **LAST)),
    "int16": ("rounded direct", cd.ConvNode((1, 8, 9, 400), (136, 400, 2, 1), precision="high", **LAST)),
    "int16 product": ("rounded product", cd.GemmNode(40, 128, 511, precision="high", residual=True)),
    "dilated": ("sparse taps", cd.ConvNode((1, 7, 8, 64), (128, 64, 3, 3), padding=4, dilation=4, **LAST)),
}


def stand_in(name):
    """This set's lanes and registers, in the host's instructions."""
    host = usable_isas()[0]
    facts = ("requires", "triple", "llvm_cpu", "llvm_features", "has_f16c")
    return replace(ISAS[name], **{fact: getattr(host, fact) for fact in facts})


def impl_of(family_name, node, isa=None):
    target = replace(
        target_for(isa or usable_isas()[0]), threads=1, l1_bytes=32 << 10, l2_bytes=512 << 10, costs=ZEN
    )
    family = next(each for each in families(node) if each.name == family_name)
    return Impl(node, family, family.plans(node, target)[0], target, 0.0)


def share_skipped(case, impl):
    """Checks the result too."""
    tally = np.zeros(1, np.int64)
    with mock.patch.object(Operands, "tally", tally):
        case.check(impl, case.prepare(impl)())
    return 2 * tally[0] / case.node.flops


def check_both_forms(case, impl, rng):
    for at_end in (False, True, True):
        special = with_special_values(case, rng)

        def run(special=special, at_end=at_end):
            with fences.around_own_memory(at_end=at_end):
                return special.prepare(impl, lambda array: fences.copy(array, at_end=at_end))()

        assert_same_bits(*in_both_forms(run))


@pytest.mark.parametrize("name", NODES)
def test_blocks_with_many_zeros_skip_them_and_others_do_not(name):
    impl, rng = impl_of(*NODES[name]), np.random.default_rng(0)
    if "int16" in name and "avx2" not in impl.target.isa.requires:
        pytest.skip("pairs are skipped from AVX2 on")
    case = Case.random(impl.node, rng)
    assert share_skipped(with_zeros(case, rng, 0.05), impl) == 0
    # The last panels take the plain tile, and the taps that miss the image are not even counted.
    assert (0.25 if name == "dilated" else 0.5) < share_skipped(with_zeros(case, rng, 0.93), impl) < 0.97
    check_both_forms(with_zeros(case, rng, 0.5), impl, rng)


def test_each_block_decides_for_itself():
    node, rng = cd.GemmNode(1200, 128, 128, **CONSTANT), np.random.default_rng(1)
    case = Case.random(node, rng)
    case.x[600:] = 0
    assert share_skipped(case, impl_of("gemm", node)) == pytest.approx(0.5, abs=0.03)
    unseen = node.with_options(zeros=0)
    assert share_skipped(replace(case, node=unseen), impl_of("gemm", unseen)) == 0


@pytest.mark.parametrize("name", ["product", "changing product", "one row", "pointwise", "changing layer"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_zero_times_a_weight_that_is_not_finite_is_nan(name, value):
    impl, rng = impl_of(*NODES[name]), np.random.default_rng(2)
    case = with_zeros(Case.random(impl.node, rng), rng, 1)
    assert share_skipped(case, impl) > 0.5
    case = replace(case, w=case.w.copy())
    case.w.flat[20] = value
    assert np.isnan(case.expected).any()
    case.check(impl, case.prepare(impl)())


def test_a_sum_that_underflows_has_one_sign_in_both_forms():
    node = cd.GemmNode(12, 128, 64, **CONSTANT)
    x, w = np.zeros((12, 64), "float32"), np.full((64, 128), 1e-30, "float32")
    x[:6, 0] = x[6:, -1] = -1e-30
    assert_same_bits(*in_both_forms(lambda: impl_of("gemm", node).prepare(w)(x)))


@pytest.mark.parametrize("name", ["sse42", "avx", "avx2", "avx512", "asimd"])
def test_every_instruction_set_is_right_and_keeps_its_sums_in_registers(name):
    rng, generate = np.random.default_rng(3), Generator.__call__
    with mock.patch.object(Generator, "__call__", autospec=True, side_effect=generate) as calls:
        for each in ("two rows", "strided"):
            impl = impl_of(*NODES[each], stand_in(name))
            case = with_zeros(Case.random(impl.node, rng), rng, 0.93)
            assert share_skipped(case, impl) > 0.6
            check_both_forms(case, impl, rng)
    for details in {call.args[2:] for call in calls.call_args_list if call.args[0] is by_nonzeros}:
        text = by_nonzeros.assembly(ISAS[name], *details)
        loop, (needed, forbidden) = hot_loop(text), INSTRUCTIONS[name]
        assert re.search(needed, loop) and not SPILL.search(loop)
        assert len(MULTIPLICATION.findall(loop)) == details[1].columns // ISAS[name].lanes("float32")
        assert not re.search(rf"{forbidden}|\t(callq?|blr?|popcnt\w?)\t", text)


def test_a_node_keeps_its_share_of_zeros_and_is_tuned_without_it():
    plain = cd.ConvNode((1, 64, 8, 8), (64, 64, 1, 1))
    node = plain.with_options(zeros=0.7)
    assert node != plain == node.typical and "zeros" not in repr(plain)
    assert pickle.loads(pickle.dumps(node)) == parse_key(node_key(node)) == node
    assert node.with_options(activation="relu").zeros == 0.7
    assert np.mean(Workload(node).operands["x"] == 0) == pytest.approx(0.7, abs=0.03)
    for wrong in (1.5, -0.1, np.nan, "half", True):
        with pytest.raises(cd.Error, match="zeros must be"):
            cd.GemmNode(2, 2, 2, zeros=wrong)


def test_a_model_looks_where_zeros_may_come_and_its_profile_shows_them(tmp_path, request):
    request.addfinalizer(partial(cd.set_num_threads, cd.get_num_threads()))
    cd.set_num_threads(1)  # more could make the items too narrow
    rng, path = np.random.default_rng(4), tmp_path / "layers.onnx"
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        layers (float[48, 256] x) => (float[48, 256] y) {
            a = MatMul(x, w)
            b = Relu(a)
            c = MatMul(b, w)
            d = Tanh(c)
            y = MatMul(d, w)
        }
    """)
    w = rng.standard_normal((256, 256), np.float32) / 16 - np.float32(0.005)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(model, path)
    assert [node.zeros for node, _ in cd.onnx.problems(path)] == [None, 0.6, 0]
    x = rng.random((48, 256), np.float32) + 1
    loaded = cd.load(path)
    np.testing.assert_allclose(
        loaded.run(None, {"x": x})[0], np.tanh(np.maximum(x @ w, 0) @ w) @ w, atol=1e-4
    )
    report = loaded.profile({"x": x})
    shares = [row.skipped for row in report if row.flops]
    assert shares == [0, pytest.approx(np.mean(x @ w <= 0), abs=0.01), 0]
    assert "skipped" in repr(report) and report.to_json()["nodes"][1]["skipped"] == shares[1]
