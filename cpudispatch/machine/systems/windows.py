"""Windows, through kernel32. The numbers and layouts are those of winnt.h."""

import ctypes
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from ...base.locking import LOCK
from . import Cache, Topology

_CORE, _CACHE, _ALL_RELATIONS = 0, 2, 0xFFFF
_INSTRUCTION_CACHE = 1
_CORE_RECORD = struct.Struct("<9xB22xQH")  # efficiency class, mask of CPUs, their group
_CACHE_RECORD = struct.Struct("<8xB3xII20xQH")  # level, bytes, type, mask of CPUs, their group
_ARM_FEATURES = {"dotprod": 43, "sve": 46, "i8mm": 66, "fullfp16": 67, "bf16": 68}


def _kernel32() -> Any:
    return vars(ctypes)["windll"].kernel32


def _records(kernel32: Any) -> Iterator[tuple[int, bytes]]:
    size = ctypes.c_uint32()
    kernel32.GetLogicalProcessorInformationEx(_ALL_RELATIONS, None, ctypes.pointer(size))
    buffer = ctypes.create_string_buffer(size.value)
    kernel32.GetLogicalProcessorInformationEx(_ALL_RELATIONS, buffer, ctypes.pointer(size))
    rest = buffer.raw
    while rest:
        relation, length = struct.unpack_from("<II", rest)
        if not length:  # the call failed
            return
        yield relation, rest[:length]
        rest = rest[length:]


def topology(kernel32: Any = None, cpus: Iterable[int] | None = None) -> Topology:
    """Of `cpus`, which are by default this process's affinity."""
    if cpus is None:
        with LOCK:
            import psutil
        cpus = psutil.Process().cpu_affinity()
    records = list(_records(kernel32 or _kernel32()))
    cores = [_CORE_RECORD.unpack_from(record) for relation, record in records if relation == _CORE]
    # An affinity speaks of one group of 64 CPUs, and does not say which.
    allowed = -1 if any(group for *_, group in cores) else sum(1 << cpu for cpu in cpus)
    usable = [core for core in cores if core[1] & allowed]
    best, own_mask, own_group = max(usable, default=(0, 0, 0))  # the higher class is the faster
    caches = {}
    for record in (record for relation, record in records if relation == _CACHE):
        level, size, kind, mask, group = _CACHE_RECORD.unpack_from(record)
        if kind != _INSTRUCTION_CACHE and group == own_group and mask & own_mask:
            caches[level] = Cache(size, sum(core[2] == group and core[1] & mask != 0 for core in cores))
    fast = sum(core[0] == best for core in usable)
    return Topology(fast, len(usable) - fast, caches)


def arm_features(kernel32: Any = None) -> set[str]:
    is_present = (kernel32 or _kernel32()).IsProcessorFeaturePresent
    return {name for name, number in _ARM_FEATURES.items() if is_present(number)}
