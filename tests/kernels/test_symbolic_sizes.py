"""One program of a family serves every size of a bucket."""

import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.base.symbols import Scope, bucket, symbol
from cpudispatch.dispatch.impl import Impl
from cpudispatch.dispatch.ranking import Ranking
from cpudispatch.kernels.extents import sample
from cpudispatch.kernels.operands import Operands, Quantization
from cpudispatch.runtime.program import WORKSPACE, Program, slot

LAST = {"channels_last": True}
Q8 = {"dtype": "uint8", "weight_dtype": "int8"}

NODES = {
    "3x3": lambda a, b: cd.ConvNode((2, a, b, 19), (20, 19, 3, 3), padding=1, residual=True, **LAST),
    "channels first": lambda a, b: cd.ConvNode((1, 5, a, b), (6, 5, 3, 3), activation="relu"),
    "1x1": lambda a, b: cd.ConvNode((a, b, 19), (20, 19, 1), **LAST),
    "stride": lambda a, b: cd.ConvNode((1, a, b, 64), (64, 64, 3, 3), 2, 1, **LAST),
    "depthwise": lambda a, b: cd.ConvNode((1, a, b, 20), (20, 1, 3, 3), 2, 1, 1, 20, **LAST),
    "same": lambda a, b: cd.ConvNode((1, a, b, 20), (20, 1, 3, 3), 2, "same", 1, 20, **LAST),
    "same, 5x5": lambda a, b: cd.ConvNode((1, a, b, 64), (64, 64, 5, 5), 2, "same", **LAST),
    "dilated": lambda a, b: cd.ConvNode((1, a, b, 20), (20, 1, 3, 3), 1, 2, 2, 20, **LAST),
    "borders": lambda a, b: cd.ConvNode(
        (1, a, b, 3), (3, 1, 3, 3), (2, 1), "same", 1, 3, padding_mode="reflect", **LAST
    ),
    "8 bits": lambda a, b: cd.ConvNode((1, a, b, 19), (20, 19, 3, 3), padding=1, **LAST, **Q8),
    "8-bit winograd": lambda a, b: cd.ConvNode((1, a, b, 18), (20, 18, 3, 3), padding=1, **LAST, **Q8),
    "int16": lambda a, b: cd.ConvNode((1, a, b, 19), (20, 19, 3, 3), padding=1, precision="high", **LAST),
    "int16 product": lambda a, b: cd.GemmNode(b, 20, 19, batch=(a,), is_rhs_constant=True, precision="high"),
    "transposed": lambda a, b: cd.ConvTransposeNode((1, a, b, 8), (8, 5, 4, 4), 2, 1, **LAST),
    "constant right side": lambda a, b: cd.GemmNode(a * b, 20, 19, is_rhs_constant=True),
    "scores": lambda a, b: cd.GemmNode(a, b, 16, batch=(3,), transpose_b=True),
    "values": lambda a, b: cd.GemmNode(a, 16, b, batch=(3,)),
    "one query": lambda a, b: cd.GemmNode(1, b, 16, batch=(a,), transpose_b=True),
    "8-bit product": lambda a, b: cd.GemmNode(a, b, 16, dtype="uint8", rhs_dtype="int8"),
}


@pytest.mark.parametrize("make", NODES.values(), ids=NODES)
def test_every_family_serves_a_whole_bucket_with_one_program(make):
    rng, a, b = np.random.default_rng(0), symbol("a"), symbol("b")
    zero = np.array([3], "uint8")
    ranking = Ranking(make(bucket(11).example, bucket(20).example), None)
    for family, target in ranking.runnable():
        if not family.is_native or target is not ranking.targets[0]:
            continue
        plans = family.plans(ranking.node, target)
        if family.flags & cd.ImplDescType.numba:  # one tile, since each takes seconds to compile
            plans = [plan for plan in plans if getattr(plan, "vectors", 2) == 2]
        plan = min(plans, key=lambda p: family.estimate(ranking.node, p, target))
        with Scope({a: bucket(11), b: bucket(20)}) as scope:
            node = make(a, b)
            assert sample(node) == ranking.node
            assert not (family.decline(node, target) or family.validate_plan(node, plan, target))
            impl, given = (
                Impl(node, family, plan, target, 0.0),
                Quantization(zero if node.is_quantized else 0),
            )
            operands = Operands(
                x=slot(0),
                weights=slot(1),
                y=slot(2),
                residual=slot(3) * node.residual,
                workspace=WORKSPACE,
                quantization=given,
            )
            program = Program(impl.steps(operands), impl.workspace_for(packs=True), [a, b])
        for sizes in [(9, 17), (16, 32), (11, 20), (12, 31), (15, 18)]:
            assert scope.admits(dict(zip((a, b), sizes, strict=True))), (family.name, scope.guards)
            node = make(*sizes)
            x, w, residual = (
                rng.integers(0, 4, shape).astype(dtype)
                for shape, dtype in [
                    (node.input_shape, node.dtype),
                    (node.weight_shape, node.weight_dtype),
                    (node.output_shape, node.output_dtype),
                ]
            )
            y = np.empty_like(residual)
            program.run(x, w, y, residual, sizes=sizes)
            zeros = {"input_zero_point": 3} if node.is_quantized else {}
            expected = node.reference(x, w, None, residual if node.residual else None, **zeros)
            np.testing.assert_allclose(
                y,
                expected,
                atol=(1e-3 if node.may_round else 1e-4) * np.abs(expected).max(),
                err_msg=family.name,
            )
