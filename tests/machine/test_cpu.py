"""Detection, instruction set records, usable cores and settings."""

import os
import shutil
import subprocess
import sys

import pytest

from cpudispatch.base import settings
from cpudispatch.errors import ArgumentError, ArgumentTypeError
from cpudispatch.machine import cpu, cpuid, threads, topology
from cpudispatch.machine.isa import IS_X86, ISAS

SKYLAKE = ISAS["avx512"].requires


@pytest.mark.parametrize(
    ("features", "caps", "names"),
    [
        (SKYLAKE, [], "avx512 avx2 avx sse42 uni"),
        (SKYLAKE - {"avx512bw"}, [], "avx2 avx sse42 uni"),
        (SKYLAKE - {"fma"}, [], "avx sse42 uni"),
        (SKYLAKE - {"avx"}, [], "sse42 uni"),
        (SKYLAKE, ["avx2", "avx"], "avx sse42 uni"),
        (SKYLAKE, ["asimd"], "uni"),
        (ISAS["sse42"].requires, ["avx512"], "sse42 uni"),
        (frozenset({"neon"}), [], "asimd uni"),
        (frozenset({"rvv"}), [], "uni"),
    ],
)
def test_feature_bits_decide(features, caps, names):
    assert [isa.name for isa in cpu.isas_for(features, [ISAS[cap] for cap in caps])] == names.split()


def test_vnni_is_a_variant_of_the_same_name():
    avx512, avx2, *_ = cpu.isas_for(SKYLAKE | {"avx512vnni"}, [ISAS["avx512"]])
    assert (avx512.name, avx512.has_vnni, avx2.has_vnni) == ("avx512", True, False)
    assert "+avx512vnni" in avx512.llvm_features
    assert cpu.isas_for(SKYLAKE | {"avxvnni"}, [ISAS["avx2"]])[0].has_vnni


def test_the_variable_caps_every_call(monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_MAX_ISA", " ANY ")
    assert cpu.detect_cpu().isa == "uni"
    assert cpu.usable_isas("avx512") == (ISAS["uni"],)
    monkeypatch.setenv("CPUDISPATCH_MAX_ISA", "avx3")
    with pytest.raises(ArgumentError, match="CPUDISPATCH_MAX_ISA .* 'avx3'"):
        cpu.detect_cpu()
    with pytest.raises(ArgumentTypeError, match="max_isa"):
        cpu.usable_isas(2)


@pytest.mark.skipif(not IS_X86 or not shutil.which("qemu-x86_64"), reason="needs x86 and qemu-user")
def test_an_emulated_cpu_is_seen_as_itself():
    environment = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "CPUDISPATCH_MAX_ISA")
    }
    code = "from cpudispatch.machine.cpu import detect_cpu as d; print(d().isa, d().hw_id)"
    command = ["qemu-x86_64", "-cpu", "Haswell,-avx", sys.executable, "-c", code]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["sse42", "GenuineIntel-6-60"]


def test_cpuid_registers_are_decoded():
    leaves = {
        (0, 0): (16, 0x68747541, 0x444D4163, 0x69746E65),
        (1, 0): (0x00A10F11, 0, 0, 0),
        (0x8000_0000, 0): (0x8000_0020, 0, 0, 0),
        (0x8000_001D, 0): (0x21, 7 << 22 | 63, 63, 0),
        (0x8000_001D, 1): (0x22, 7 << 22 | 63, 127, 0),
        (0x8000_001D, 2): (0x43, 7 << 22 | 63, 2047, 0),
    }

    def instruction(*leaf):
        return leaves.get(leaf, (0, 0, 0, 0))

    assert cpuid.hardware_id(instruction) == "AuthenticAMD-25-17"
    assert cpuid.cache_sizes(instruction) == {1: 32 << 10, 2: 1 << 20}


def test_the_architecture_is_that_of_the_process(tmp_path):
    code = f"""
import os, platform
os.environ["CPUDISPATCH_CACHE_DIR"] = {str(tmp_path)!r}
platform.machine = lambda: {"ARM64" if IS_X86 else "AMD64"!r}
import numpy as np, cpudispatch as cd
ones = np.ones((40, 40), "int8")
bytes_sum = cd.matmul(ones, ones, impl="gemm_any")[0, 0]
print(cd.detect_cpu().isa, cd.matmul([[2.0, 3.0]], [[4.0], [5.0]]).item(), bytes_sum)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == [cpu.detect_cpu().isa, "23.0", "40"]


@pytest.mark.parametrize(
    ("ours", "openmp", "count"), [("3", "5", 3), ("", "5,2", 5), ("", "many", None), ("", "0", None)]
)
def test_default_thread_count(monkeypatch, ours, openmp, count):
    monkeypatch.setattr(threads, "_num_threads", 0)
    monkeypatch.setenv("CPUDISPATCH_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert threads.get_num_threads() == (count or topology.usable_cores())


def test_bad_settings_are_named(monkeypatch):
    for count in (0, 1025):
        with pytest.raises(ArgumentError, match=f"threads.* got {count}"):
            threads.set_num_threads(count)
    monkeypatch.setattr(threads, "_num_threads", 0)
    for variable, read in (("NUM_THREADS", threads.get_num_threads), ("TUNING", settings.tuning_mode)):
        monkeypatch.setenv(f"CPUDISPATCH_{variable}", "lots")
        with pytest.raises(ArgumentError, match=f"CPUDISPATCH_{variable} .* 'lots'"):
            read()
