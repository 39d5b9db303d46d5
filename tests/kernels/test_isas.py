"""Every instruction set on any host: emulated CPUs, stand-ins with the same vectors, and real assembly."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import namedtuple
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import isa_cases
import numpy as np
import pytest
from instructions import INSTRUCTIONS, MULTIPLICATION, SPILL, hot_loop
from marks import first

import cpudispatch as cd
from cpudispatch.compile.compiler import Generator
from cpudispatch.dispatch.registry import families
from cpudispatch.kernels.tile.dots import ArmQuads, Octets
from cpudispatch.kernels.tile.generator import by_rows
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.machine.isa import IS_X86, ISAS, extended

NATIVE_FAMILIES = sorted(
    {each.name for each in families() if each.is_native and not each.flags & cd.ImplDescType.numba}
)
VECTOR_ISAS = ["sse42", "avx", "avx2", "avx512", "asimd"]

PRODUCT_GENERATORS = {"by_rows", "by_columns", "depthwise", "rowwise"}

Listing = namedtuple("Listing", "generator dtype details text")


def run_cases(*emulator, **variables):
    # The first of these would make OpenBLAS use instructions that the emulated CPU lacks.
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), **variables}
    command = [*emulator, sys.executable, isa_cases.__file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(not (IS_X86 and shutil.which("qemu-x86_64")), reason="needs x86 and Debian's qemu-user")
@pytest.mark.parametrize(
    ("cpu", "isa"), first(1, [("Nehalem", "sse42"), ("SandyBridge", "avx"), ("Haswell", "avx2")])
)
def test_an_emulated_cpu_chooses_its_instruction_set_and_gets_right_results(cpu, isa):
    run_cases(CPUDISPATCH_MAX_ISA=isa)  # fills the cache, since compiling under qemu takes minutes
    report = run_cases("qemu-x86_64", "-cpu", cpu)
    assert report["isa"] == isa
    assert {name.split("_")[1] for name in report["chosen"]} == {isa}
    assert report["families"] == NATIVE_FAMILIES


@cache
def run_stand_in(name):
    """Check all cases with this set's lanes, registers and so tiles, but in the host's instructions.

    Returns the families that ran, and each kernel as its generator, its type and its details.
    """
    host = usable_isas()[0]
    of_host = {fact: getattr(host, fact) for fact in ("requires", "triple", "llvm_cpu", "llvm_features")}
    stand_in = replace(ISAS[name], has_f16c=ISAS[name].has_f16c and host.has_f16c, **of_host)
    kernels, generate = {}, Generator.__call__

    def record(generator, isa, dtype, *details):
        if isa.name == name:
            kernels[generator, dtype, details] = isa
        return generate(generator, isa, dtype, *details)

    with (
        mock.patch("cpudispatch.dispatch.ranking.usable_isas", return_value=(stand_in,)),
        mock.patch.object(Generator, "__call__", record),
    ):
        impls = [impl for node in isa_cases.NODES for impl in isa_cases.check(node, stand_in)]
    return sorted({impl.family.name for impl in impls}), kernels


@cache
def real_assembly(name):
    """The stand-in's kernels, compiled for the real target."""
    facts = ("requires", "triple", "llvm_cpu", "llvm_features", "has_f16c")
    of_target = {fact: getattr(ISAS[name], fact) for fact in facts}
    listings = []
    for (generator, dtype, details), isa in run_stand_in(name)[1].items():
        text = generator.assembly(replace(isa, **of_target), dtype, *details)
        listings.append(Listing(generator._write.__name__, np.dtype(dtype), details, text))
    return listings


@pytest.mark.parametrize("name", VECTOR_ISAS)
def test_every_family_is_right_with_these_lanes_and_registers(name):
    assert run_stand_in(name)[0] == NATIVE_FAMILIES


@pytest.mark.parametrize("name", VECTOR_ISAS)
def test_kernels_use_the_instructions_they_are_named_for_and_no_helper(name):
    needed, forbidden = INSTRUCTIONS[name]
    for generator, dtype, details, text in real_assembly(name):
        assert not re.search(rf"{forbidden}|\t(callq?|blr?)\t", text), (generator, details)
        if generator in PRODUCT_GENERATORS and dtype.kind == "f":
            assert re.search(needed, text), (generator, details)


@pytest.mark.parametrize("name", VECTOR_ISAS)
def test_hot_loops_keep_their_sums_in_registers(name):
    # Without AVX2, widening 8-bit operands takes spare registers, and a few sums do wait on the stack.
    kinds = "fi" if ISAS[name].has_fma else "f"
    listings = [
        listing
        for listing in real_assembly(name)
        if listing.generator in PRODUCT_GENERATORS and listing.dtype.kind in kinds
    ]
    assert {listing.generator for listing in listings if hot_loop(listing.text)} >= PRODUCT_GENERATORS
    for listing in listings:
        # A product that is not fused takes the last register, and LLVM may then let a sum or two wait.
        loop, dot = hot_loop(listing.text), getattr(listing.details[0], "dot", None)
        allowed = len(MULTIPLICATION.findall(loop)) // 8 if dot and not dot.is_fused else 0
        assert len(SPILL.findall(loop)) <= allowed, listing[:3]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("weight_dtype", first(1, ["int8", "uint8"]))
@pytest.mark.parametrize("features", [{"dotprod", "i8mm"}, {"dotprod", "i8mm", "sve"}], ids=["dot", "mmla"])
def test_arms_dot_products_are_exact_and_reach_their_instruction(dtype, weight_dtype, features):
    """The portable form of the dot stands in for it on the host."""
    real, host = extended(ISAS["asimd"], features), usable_isas()[0]
    of_host = {fact: getattr(host, fact) for fact in ("requires", "triple", "llvm_cpu", "llvm_features")}
    stand_in, tiles, generate = replace(real, **of_host), [], Generator.__call__
    nodes = [
        cd.ConvNode(
            (1, 7, 9, 19),
            (21, 19, 3, 3),
            padding=1,
            channels_last=True,
            dtype=dtype,
            weight_dtype=weight_dtype,
        ),
        cd.GemmNode(20, 70, 64, dtype=dtype, rhs_dtype=weight_dtype, is_rhs_constant=True),
        cd.GemmNode(1, 30, 45, dtype=dtype, rhs_dtype=weight_dtype, is_rhs_constant=True),
        cd.GemmNode(23, 30, 1540, dtype=dtype, rhs_dtype=weight_dtype),
    ]
    with (
        mock.patch("cpudispatch.dispatch.ranking.usable_isas", return_value=(stand_in,)),
        mock.patch.object(Generator, "__call__", lambda *call: tiles.append(call[-1]) or generate(*call)),
    ):
        assert all(isa_cases.check(node, stand_in) for node in nodes)
    instruction = (
        {"uint8": "usmmla", "int8": "smmla"} if "sve" in features else {"uint8": "udot", "int8": "sdot"}
    )
    own = {tile for tile in tiles if isinstance(getattr(tile, "dot", None), ArmQuads | Octets)}
    assert own
    for tile in own:
        blocks = re.split(r"\n(?=\.?LBB)", by_rows.assembly(real, "int32", tile))
        loop = max(blocks, key=lambda block: block.count(instruction[dtype]))
        assert f"\t{instruction[dtype]}\t" in loop and not SPILL.search(loop), tile
