"""Linux, through /sys. On a system that lacks those files, each CPU is a fast core of unknown caches."""

import ctypes
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from ...base.cgroups import ROOT, read
from . import Cache, Topology

_CPUS = "sys/devices/system/cpu"
# Of the fastest core's capacity. Arm's little cores have about 0.4, and its middle ones over 0.8.
_EFFICIENCY_BELOW = 0.6
_HWCAP, _HWCAP2 = 16, 26
_ARM_FEATURES = {
    "fullfp16": (_HWCAP, 10),
    "dotprod": (_HWCAP, 20),
    "sve": (_HWCAP, 22),
    "i8mm": (_HWCAP2, 13),
    "bf16": (_HWCAP2, 14),
}


def topology(root: Path = ROOT, cpus: Iterable[int] | None = None) -> Topology:
    """Of `cpus`, which are by default this process's affinity."""
    if cpus is None:
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    folder = root / _CPUS
    capacities = {cpu: int(read(folder / f"cpu{cpu}/cpu_capacity") or 1) for cpu in cpus}
    atoms, least = _listed(root / "sys/devices/cpu_atom/cpus"), _EFFICIENCY_BELOW * max(capacities.values())
    fast = {cpu for cpu, capacity in capacities.items() if cpu not in atoms and capacity >= least}
    fast = fast or set(capacities)

    def cores(among: set[int]) -> int:
        # The hardware threads of one core all name the same siblings.
        return len({read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in among})

    caches = {}
    for cache in folder.glob(f"cpu{min(fast)}/cache/index*"):
        level, kibibytes = read(cache / "level"), read(cache / "size").removesuffix("K")
        if read(cache / "type") != "Instruction" and level.isdecimal() and kibibytes.isdecimal():
            caches[int(level)] = Cache(int(kibibytes) * 1024, cores(_listed(cache / "shared_cpu_list")) or 1)
    return Topology(cores(fast), cores(capacities.keys() - fast), caches)


def _listed(path: Path) -> set[int]:
    """The CPUs in a file such as "0-3,8"."""
    ranges = [part.split("-") for part in read(path).split(",") if part]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _auxiliary_value(key: int) -> int:
    return ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(key)


def arm_features(value_of: Callable[[int], int] = _auxiliary_value) -> set[str]:
    """From the process's own hardware capabilities, since /proc/cpuinfo describes an emulator's host."""
    return {name for name, (key, bit) in _ARM_FEATURES.items() if value_of(key) >> bit & 1}


def arm_hardware_id(root: Path = ROOT) -> str | None:
    """Implementer and part number of an Arm CPU, as in "arm-41-d0c" for a Neoverse N1."""
    text = read(root / _CPUS / "cpu0/regs/identification/midr_el1")
    if not text:
        return None
    midr = int(text, 16)
    return f"arm-{midr >> 24 & 0xFF:02x}-{midr >> 4 & 0xFFF:03x}"
