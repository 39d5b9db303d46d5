"""How many cores to use, and how much cache each can count on."""

import sys
from collections.abc import Iterable

from ..base.cgroups import cpu_quotas
from .systems import Topology, linux, macos, windows

system = {"darwin": macos, "win32": windows}.get(sys.platform, linux)


def usable_cores(found: Topology | None = None, quotas: Iterable[float] | None = None) -> int:
    """The physical cores that are worth a thread, within the cgroup quota."""
    fast, efficient, _ = found or system.topology()
    # Every step waits for its last item, so slow cores pay only where they are much of the machine.
    cores = fast + efficient if efficient >= 2 * fast else fast
    # Rounded down: a thread that the quota stops in the middle of a step holds up all the others.
    return max(1, int(min([cores, *(cpu_quotas() if quotas is None else quotas)])))


def cache_sizes(found: Topology | None = None) -> dict[int, int]:
    """Bytes by level: one core's share of L1 and L2, and the whole of L3, or else of a shared L2."""
    caches = (found or system.topology()).caches
    sizes = {level: cache.nbytes // (cache.cores if level < 3 else 1) for level, cache in caches.items()}
    if 2 in caches and caches[2].cores > 1:
        sizes.setdefault(3, caches[2].nbytes)
    return sizes
