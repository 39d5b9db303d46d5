"""macOS, through sysctl."""

import ctypes
from collections.abc import Callable

from . import Cache, Topology

_ARM_FEATURES = {"fullfp16": "FP16", "dotprod": "DotProd", "i8mm": "I8MM", "bf16": "BF16"}


def _sysctl(name: str) -> int:
    """A number, or 0 if this release does not know the name."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t()
    )
    return value.value


def topology(sysctl: Callable[[str], int] = _sysctl) -> Topology:
    # Level 0 is the fastest. The plain names describe the slowest cores, and are all that macOS 11 has.
    prefix = "hw.perflevel0" if sysctl("hw.nperflevels") else "hw"
    fast, logical = sysctl(f"{prefix}.physicalcpu"), sysctl(f"{prefix}.logicalcpu")
    caches = {
        level: Cache(size, sysctl(f"{prefix}.cpusperl{level}") * fast // logical or 1)
        for level, name in enumerate(("l1d", "l2", "l3"), 1)
        if (size := sysctl(f"{prefix}.{name}cachesize"))
    }
    return Topology(fast, sysctl("hw.physicalcpu") - fast, caches)


def arm_features(sysctl: Callable[[str], int] = _sysctl) -> set[str]:
    return {name for name, theirs in _ARM_FEATURES.items() if sysctl(f"hw.optional.arm.FEAT_{theirs}")}
