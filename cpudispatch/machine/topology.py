"""What the operating system says about the machine: usable cores, the cgroup limits, caches.

All of it comes from Linux's /proc and /sys. Elsewhere the files are missing, and the answers are the
number of logical CPUs and no limits. `root` lets a test supply its own files.
"""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
_CPUS = "sys/devices/system/cpu"


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def usable_cores(root: Path = _ROOT, cpus: Iterable[int] | None = None) -> int:
    """The physical cores among `cpus` (by default this process's affinity), within the cgroup quota."""
    if cpus is None:
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # The hardware threads of one core all name the same siblings.
    cores = len({_read(root / _CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})
    # Rounded down: a thread that the quota stops in the middle of a step holds up all the others.
    return max(1, int(min([cores, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quota, in cores, of each cgroup that holds this process and has one."""
    for folder in _cgroup_folders(root, "cpu"):
        version_2 = _read(folder / "cpu.max").split()
        numbers = version_2 or [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        # No quota is "max" in version 2 and -1 in version 1.
        if len(numbers) == 2 and all(number.isdecimal() and int(number) for number in numbers):
            yield int(numbers[0]) / int(numbers[1])


def memory_bytes(root: Path = _ROOT) -> float:
    """The machine's memory, or the cgroup's limit if that is less. Infinite where the system does not say."""
    physical = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    )
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [_read(folder / name) for folder in _cgroup_folders(root, "memory") for name in names]
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups and all their ancestors.

    A container often has its own group mounted at the top while /proc gives the host's path for it.
    The walk to the top covers that too.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        for mount in {controllers, controller} if controllers else {""}:
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / mount / ancestor


def cache_sizes(root: Path = _ROOT) -> dict[int, int]:
    """Bytes in the first CPU's data cache of each level."""
    sizes = {}
    for folder in (root / _CPUS).glob("cpu0/cache/index*"):
        level, kibibytes = _read(folder / "level"), _read(folder / "size").removesuffix("K")
        if _read(folder / "type") != "Instruction" and level.isdecimal() and kibibytes.isdecimal():
            sizes[int(level)] = int(kibibytes) * 1024
    return sizes


def arm_hardware_id(root: Path = _ROOT) -> str | None:
    """Implementer and part number of an Arm CPU, as in "arm-41-d0c" for a Neoverse N1."""
    text = _read(root / _CPUS / "cpu0/regs/identification/midr_el1")
    if not text:
        return None
    midr = int(text, 16)
    return f"arm-{midr >> 24 & 0xFF:02x}-{midr >> 4 & 0xFFF:03x}"
