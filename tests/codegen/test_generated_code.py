"""Generated code must need nothing that is missing, also on the instruction sets that the host lacks."""

from dataclasses import replace

import pytest
from samples import NODES, run_alone

import cpudispatch as cd
from cpudispatch.codegen import compiler
from cpudispatch.dispatch.impl import Impl
from cpudispatch.dispatch.ranking import Ranking, target_for
from cpudispatch.kernels.family import Operands
from cpudispatch.machine.isa import ISAS, with_vnni
from cpudispatch.runtime.program import WORKSPACE, slot


def test_code_that_calls_a_missing_function_is_refused():
    def write(name):
        return f"declare void @absent()\ndefine void @{name}() {{\n call void @absent()\n ret void\n}}"

    with pytest.raises(cd.UnsupportedError, match="needs absent"):
        compiler.load(write, ISAS["uni"], (), write)


def generate_for(name):
    """Generate every family's kernels, without loading them. LLVM ends the process on what it cannot do."""
    target = target_for(with_vnni(ISAS[name]) if name == "avx512" else ISAS[name])
    compiler._linker.link = lambda name, code: print(name) or compiler.Code(0, None)
    half = [replace(NODES["3x3"], dtype=dtype, activation="gelu") for dtype in ("float16", "bfloat16")]
    for node in [*NODES.values(), *(replace(node, weight_dtype=None) for node in half)]:
        ranking = Ranking(node, None)
        for family in ranking.families:
            if family.is_native and ranking.refusal(family, target) is None:
                impl = Impl(node, family, family.plans(node, target)[0], target, 0.0)
                impl.steps(Operands(*map(slot, range(5 if node.residual else 4)), workspace=WORKSPACE))


@pytest.mark.parametrize("name", ["avx512", "asimd"])
def test_every_family_compiles_for_other_processors(name):
    assert f"brgemm_{name}_" in run_alone(generate_for, name)
