"""Detection: which CPU this is, and which instruction sets may be used on it.

The choice rests on feature bits, never on a CPU's name: a hypervisor can turn AVX off and keep the name.
"""

import os
import re
import sys
from dataclasses import dataclass
from functools import cache, lru_cache

from ..base.locking import LOCK
from ..errors import ArgumentError, ArgumentTypeError
from . import cpuid, second_opinion, topology
from .isa import ARCHITECTURE, IS_ARM, IS_X86, ISAS, Isa, extended
from .systems import linux

MAX_ISA_VARIABLE = "CPUDISPATCH_MAX_ISA"

_ALIASES = {"any": "uni", "sse41": "sse42", "avx512_core": "avx512", "neon": "asimd"}

# Bytes by level where the machine does not say: the small end of today's CPUs, so that blocks still fit.
_DEFAULT_CACHES = {1: 32 << 10, 2: 256 << 10, 3: 4 << 20}


@dataclass(frozen=True)
class Cpu:
    """The machine that this process runs on."""

    isa: str  # the best instruction set that CPUDISPATCH_MAX_ISA allows; "uni" if only portable code runs
    features: frozenset[str]  # in LLVM's spelling
    hw_id: str  # vendor, family and model: what tuning results are filed under
    cores: int  # physical cores that are worth a thread, within affinity and the cgroup quota
    l1_bytes: int
    l2_bytes: int  # one core's share
    l3_bytes: int


def detect_cpu() -> Cpu:
    """Describe this machine: `isa`, `features`, `hw_id`, `cores`, `l1_bytes`, `l2_bytes`, `l3_bytes`.

    >>> detect_cpu().cores >= 1
    True
    """
    return _describe(usable_isas()[0].name)


def usable_isas(max_isa: str | None = None) -> tuple[Isa, ...]:
    """The instruction sets that the CPU, `max_isa` and its variable all allow: best first, `uni` last."""
    if max_isa is not None and not isinstance(max_isa, str):
        raise ArgumentTypeError(f"max_isa must be a name such as 'avx2', or None, got {max_isa!r}")
    return _usable_isas(max_isa, os.environ.get(MAX_ISA_VARIABLE, ""))


@lru_cache(maxsize=64)
def _usable_isas(argument: str | None, variable: str) -> tuple[Isa, ...]:
    caps = [] if argument is None else [_cap(argument, "max_isa")]
    if variable.strip():
        caps.append(_cap(variable, MAX_ISA_VARIABLE))
    return isas_for(host_features(), caps)


def isas_for(features: frozenset[str], caps: list[Isa]) -> tuple[Isa, ...]:
    """The instruction sets of a CPU with these features that are part of every cap, best first.

    A cap from another architecture therefore leaves only portable code.
    """
    allowed = features.intersection(*(cap.requires for cap in caps))
    isas = [isa for isa in ISAS.values() if isa.requires <= allowed]
    return tuple(extended(isa, features) for isa in isas)


def _cap(text: str, source: str) -> Isa:
    name = text.strip().lower()
    isa = ISAS.get(_ALIASES.get(name, name))
    if isa is None:
        raise ArgumentError(f"{source} must be any, sse42, avx, avx2, avx512 or asimd, got {text!r}")
    return isa


@cache
def host_features() -> frozenset[str]:
    """The features that both the CPU and the operating system support."""
    if IS_ARM:
        # The first two are one feature, which every 64-bit Arm CPU has. LLVM knows none of the others.
        return frozenset({"neon", "asimd", *topology.system.arm_features()})
    if not IS_X86:
        return frozenset()
    with LOCK:
        import llvmlite.binding as llvm

        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


@cache
def _describe(isa: str) -> Cpu:
    hw_id, found = _processor()
    sizes = _DEFAULT_CACHES | {level: size for level, size in found.items() if 4 << 10 <= size <= 4 << 30}
    return Cpu(isa, host_features(), hw_id, topology.usable_cores(), sizes[1], sizes[2], sizes[3])


@cache
def _processor() -> tuple[str, dict[int, int]]:
    if IS_X86:
        with LOCK:
            hw_id, sizes = cpuid.read_processor()
        return hw_id, topology.cache_sizes() or sizes  # only the system knows who shares a cache
    if sys.platform == "linux":
        return linux.arm_hardware_id() or f"{ARCHITECTURE}-unknown", topology.cache_sizes()
    return re.sub(r"\W+", "-", cpu_brand()), topology.cache_sizes()


def cpu_brand() -> str:
    """The CPU's marketing name, for reports."""
    return second_opinion.report().get("brand_raw") or ARCHITECTURE
