"""What the operating system says about the machine: usable cores, the cgroup limits, caches.

All of it comes from Linux's /proc and /sys. Elsewhere the files are missing, and the answers are the
number of logical CPUs and no limits. `root` lets a test supply its own files.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from ..base.cgroups import ROOT, cpu_quotas, read

_CPUS = "sys/devices/system/cpu"


def usable_cores(root: Path = ROOT, cpus: Iterable[int] | None = None) -> int:
    """The physical cores among `cpus` (by default this process's affinity), within the cgroup quota."""
    if cpus is None:
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # The hardware threads of one core all name the same siblings.
    cores = len({read(root / _CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})
    # Rounded down: a thread that the quota stops in the middle of a step holds up all the others.
    return max(1, int(min([cores, *cpu_quotas(root)])))


def cache_sizes(root: Path = ROOT) -> dict[int, int]:
    """Bytes in the first CPU's data cache of each level."""
    sizes = {}
    for folder in (root / _CPUS).glob("cpu0/cache/index*"):
        level, kibibytes = read(folder / "level"), read(folder / "size").removesuffix("K")
        if read(folder / "type") != "Instruction" and level.isdecimal() and kibibytes.isdecimal():
            sizes[int(level)] = int(kibibytes) * 1024
    return sizes


def arm_hardware_id(root: Path = ROOT) -> str | None:
    """Implementer and part number of an Arm CPU, as in "arm-41-d0c" for a Neoverse N1."""
    text = read(root / _CPUS / "cpu0/regs/identification/midr_el1")
    if not text:
        return None
    midr = int(text, 16)
    return f"arm-{midr >> 24 & 0xFF:02x}-{midr >> 4 & 0xFFF:03x}"
