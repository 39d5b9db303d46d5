"""The limits that Linux's control groups set on this process. Elsewhere there are none.

`root` lets a test supply its own files.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def read(path: Path) -> str:
    """A file of the kernel's, or nothing where it is missing."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def cpu_quotas(root: Path = ROOT) -> Iterator[float]:
    """The CPU quota, in cores, of each cgroup that holds this process and has one."""
    for folder in _folders(root, "cpu"):
        version_2 = read(folder / "cpu.max").split()
        numbers = version_2 or [read(folder / "cpu.cfs_quota_us"), read(folder / "cpu.cfs_period_us")]
        # No quota is "max" in version 2 and -1 in version 1.
        if len(numbers) == 2 and all(number.isdecimal() and int(number) for number in numbers):
            yield int(numbers[0]) / int(numbers[1])


def memory_limits(root: Path = ROOT) -> list[int]:
    """The bytes that each cgroup with a limit allows."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [read(folder / name) for folder in _folders(root, "memory") for name in names]
    return [int(limit) for limit in limits if limit.isdecimal()]


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups and all their ancestors.

    A container often has its own group mounted at the top while /proc gives the host's path for it.
    The walk to the top covers that too.
    """
    for line in read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        for mount in {controllers, controller} if controllers else {""}:
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / mount / ancestor
