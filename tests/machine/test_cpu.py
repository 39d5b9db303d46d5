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


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("membership", "limits", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 4),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "300000 100000"}, 2),
        ("4:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "50000"}, 3),
        ("4:cpu:/a\n0::/", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_cores_are_physical_and_within_the_quota(tmp_path, membership, limits, cores):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write_files(tmp_path, {siblings.format(i): f"{i % 4},{i % 4 + 4}" for i in range(8)})
    write_files(tmp_path, {"proc/self/cgroup": membership})
    write_files(tmp_path / "sys/fs/cgroup", limits)
    assert topology.usable_cores(tmp_path, range(8)) == cores
    assert topology.usable_cores(tmp_path, [1, 5]) == 1


def test_arm_is_described_by_the_system(tmp_path):
    assert (topology.usable_cores(tmp_path, range(3)), topology.arm_hardware_id(tmp_path)) == (3, None)
    cache = {"cache/index0/level": "1", "cache/index0/size": "64K", "cache/index0/type": "Data"}
    write_files(
        tmp_path / "sys/devices/system/cpu/cpu0", {"regs/identification/midr_el1": "0x413fd0c1"} | cache
    )
    assert topology.arm_hardware_id(tmp_path) == "arm-41-d0c"
    assert topology.cache_sizes(tmp_path) == {1: 65536}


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
