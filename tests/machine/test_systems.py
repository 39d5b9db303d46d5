"""Cores, caches and Arm's features, from made-up answers of each operating system."""

import struct

import pytest

from cpudispatch.base import cgroups
from cpudispatch.machine.systems import Topology, linux, macos, windows
from cpudispatch.machine.topology import cache_sizes, usable_cores

KB, MB = 1 << 10, 1 << 20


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
    assert usable_cores(linux.topology(tmp_path, range(8)), cgroups.cpu_quotas(tmp_path)) == cores
    assert usable_cores(linux.topology(tmp_path, [1, 5]), cgroups.cpu_quotas(tmp_path)) == 1


@pytest.mark.parametrize(("fast", "slow", "used"), [(6, 8, 6), (2, 8, 10), (4, 0, 4), (0, 0, 1)])
def test_efficiency_cores_count_where_they_are_most_of_the_machine(fast, slow, used):
    assert usable_cores(Topology(fast, slow, {}), []) == used


def write_cpu(root, number, siblings, caches, capacity=1024):
    files = {"topology/thread_siblings_list": siblings, "cpu_capacity": str(capacity)}
    for index, values in enumerate(caches):
        names = (f"cache/index{index}/{name}" for name in ("level", "type", "size", "shared_cpu_list"))
        files |= dict(zip(names, values.split(), strict=True))
    write_files(root / f"sys/devices/system/cpu/cpu{number}", files)


def test_linux_on_a_hybrid_x86(tmp_path):
    for cpu, pair in enumerate(["0-1", "0-1", "2-3", "2-3"]):
        caches = [f"1 Data 48K {pair}", f"1 Instruction 32K {pair}", f"2 Unified 1280K {pair}"]
        write_cpu(tmp_path, cpu, pair, [*caches, "3 Unified 12288K 0-7"])
    for cpu in range(4, 8):
        write_cpu(
            tmp_path, cpu, str(cpu), [f"1 Data 32K {cpu}", "2 Unified 2048K 4-7", "3 Unified 12288K 0-7"]
        )
    write_files(tmp_path, {"sys/devices/cpu_atom/cpus": "4-7"})
    whole, atoms = linux.topology(tmp_path, range(8)), linux.topology(tmp_path, [4, 5])
    assert (whole[:2], cache_sizes(whole)) == ((2, 4), {1: 48 * KB, 2: 1280 * KB, 3: 12 * MB})
    assert (atoms[:2], cache_sizes(atoms)) == ((2, 0), {1: 32 * KB, 2: 512 * KB, 3: 12 * MB})


def test_linux_on_arm(tmp_path):
    assert (linux.topology(tmp_path, range(3)), linux.arm_hardware_id(tmp_path)) == ((3, 0, {}), None)
    for cpu, capacity in enumerate([410, 410, 870, 1024]):
        write_cpu(tmp_path, cpu, str(cpu), [f"1 Data {32 if cpu < 2 else 64}K {cpu}"], capacity)
    write_files(tmp_path, {"sys/devices/system/cpu/cpu0/regs/identification/midr_el1": "0x413fd0c1"})
    found = linux.topology(tmp_path, range(4))
    assert (found[:2], cache_sizes(found)) == ((2, 2), {1: 64 * KB})
    assert linux.arm_hardware_id(tmp_path) == "arm-41-d0c"
    assert linux.arm_features({16: 1 << 20, 26: 1 << 13}.get) == {"dotprod", "i8mm"}


def sysctl_of(text):
    values = {f"hw.{name}": int(value) for name, value in (pair.split("=") for pair in text.split())}
    return lambda name: values.get(name, 0)


def test_macos():
    apple = sysctl_of(
        "nperflevels=2 physicalcpu=14 logicalcpu=14 l1dcachesize=65536 l2cachesize=4194304 "
        "perflevel0.physicalcpu=10 perflevel0.logicalcpu=10 perflevel0.l1dcachesize=131072 "
        "perflevel0.l2cachesize=16777216 perflevel0.cpusperl2=5 optional.arm.FEAT_DotProd=1"
    )
    found = macos.topology(apple)
    assert (usable_cores(found, []), cache_sizes(found)) == (10, {1: 128 * KB, 2: 16 * MB // 5, 3: 16 * MB})
    assert macos.arm_features(apple) == {"dotprod"}
    intel = sysctl_of("physicalcpu=4 logicalcpu=8 l1dcachesize=32768 l2cachesize=262144 l3cachesize=8388608")
    found = macos.topology(intel)
    assert (usable_cores(found, []), cache_sizes(found)) == (4, {1: 32 * KB, 2: 256 * KB, 3: 8 * MB})


class Kernel32:
    def __init__(self, cores, caches):
        """Cores are (class, mask, group), and caches (level, type, bytes, mask)."""
        self.records = struct.pack("<II", 3, 8)  # a relation that is of no interest
        for rank, mask, group in cores:
            self.records += struct.pack("<IIBB20xHQH6x", 0, 48, 0, rank, 1, mask, group)
        for level, kind, size, mask in caches:
            self.records += struct.pack("<IIBBHII18xHQH6x", 2, 56, level, 8, 64, size, kind, 1, mask, 0)

    def GetLogicalProcessorInformationEx(self, relation, buffer, size):
        size.contents.value = len(self.records)
        if buffer is not None:
            buffer.raw = self.records

    def IsProcessorFeaturePresent(self, number):
        return number in (43, 68)


def test_windows():
    cores = [(1, 0b11 << 2 * i, 0) for i in range(4)] + [(0, 0x100 << i, 0) for i in range(4)]
    caches = [(1, kind, size, mask) for _, mask, _ in cores for kind, size in ((2, 48 * KB), (1, 32 * KB))]
    caches += [(2, 0, 2 * MB, mask) for mask in (0x3, 0xC, 0x30, 0xC0, 0xF00)] + [(3, 0, 18 * MB, 0xFFF)]
    kernel32 = Kernel32(cores, caches)
    whole, atoms = windows.topology(kernel32, range(12)), windows.topology(kernel32, [8, 9])
    assert (usable_cores(whole, []), cache_sizes(whole)) == (4, {1: 48 * KB, 2: 2 * MB, 3: 18 * MB})
    assert (usable_cores(atoms, []), cache_sizes(atoms)[2]) == (2, 512 * KB)
    assert windows.arm_features(kernel32) == {"dotprod", "bf16"}
    server = Kernel32([(0, 0b11 << 2 * i, group) for group in (0, 1) for i in range(24)], [])
    assert usable_cores(windows.topology(server, range(48)), []) == 48
