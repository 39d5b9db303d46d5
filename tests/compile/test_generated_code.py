"""Generated code must need no symbol, also on the systems and instruction sets that the host lacks."""

from dataclasses import replace

import pytest
from marks import first
from samples import NODES, run_alone

import cpudispatch as cd
from cpudispatch.compile import compiler, objects
from cpudispatch.dispatch.impl import Impl
from cpudispatch.dispatch.ranking import Ranking, target_for
from cpudispatch.kernels.operands import Operands
from cpudispatch.machine.isa import IS_X86, ISAS, extended
from cpudispatch.runtime import scheduler
from cpudispatch.runtime.program import WORKSPACE, slot

X86 = ("x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc", "x86_64-apple-darwin")
ARM = ("aarch64-unknown-linux-gnu", "aarch64-pc-windows-msvc", "arm64-apple-darwin")


@pytest.mark.parametrize("triple", X86 + ARM)
def test_code_that_calls_a_function_is_refused(triple):
    def write(origin, isa, details, name):
        return f"declare void @abort()\ndefine void @{name}() {{\n call void @abort()\n ret void\n}}"

    with pytest.raises(cd.UnsupportedError, match="needs abort,"):
        compiler.load(write, replace(ISAS["uni"], triple=triple), (), write)


@pytest.mark.parametrize(("triple", "probe"), [(X86[1], "%gs:16"), (ARM[1], "str\txzr, [sp]")])
def test_on_windows_a_large_frame_touches_its_own_pages(triple, probe):
    text = "define void @f(ptr %g) {\n %frame = alloca [17000 x i8]\n call void %g(ptr %frame)\n ret void\n}"
    isa = replace(ISAS["uni"], triple=triple)
    assert objects.imports(compiler._emit(text, isa)) == []
    assert probe in compiler._emit(text, isa, as_assembly=True)


def generate_for(name, triple):
    """Generate every family's code, without loading it. LLVM ends the process on what it cannot do."""
    target = target_for(
        replace(
            extended(ISAS[name], {"avx512vnni", "avxvnni"}) if name == "avx512" else ISAS[name], triple=triple
        )
    )
    has_drivers = triple == (X86 if IS_X86 else ARM)[1]  # they are written for this architecture
    if has_drivers:
        ISAS["uni"] = replace(ISAS["uni"], triple=triple)
    compiler._linker.link = lambda name, code: print(name) or compiler.Code(0, None, name)
    if has_drivers:
        assert scheduler.launch.code and scheduler.serve.code
    half = [replace(NODES["3x3"], dtype=dtype, activation="gelu") for dtype in ("float16", "bfloat16")]
    for node in [*NODES.values(), *(replace(node, weight_dtype=None) for node in half)]:
        ranking = Ranking(node, None)
        for family in ranking.families:
            is_generated = family.is_native and not family.flags & family.flags.numba
            if is_generated and ranking.refusal(family, target) is None:
                impl = Impl(node, family, family.plans(node, target)[0], target, 0.0)
                operands = Operands(
                    **{name: slot(i) for i, name in enumerate(node.operands)}, workspace=WORKSPACE
                )
                for step in impl.steps(operands) * has_drivers:
                    assert step.task.code


@pytest.mark.parametrize(
    ("name", "triple"), first(2, [("avx512", X86[1]), ("asimd", ARM[2]), ("asimd", ARM[1])])
)
def test_every_family_compiles_for_other_systems(name, triple):
    assert f"_{name}_" in run_alone(generate_for, name, triple)
