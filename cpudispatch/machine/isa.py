"""Instruction sets as records of facts. Generators ask a record; they never compare its name."""

import os
import sys
from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from ..base.locking import LOCK
from ..impl_type import ImplDescType


@cache
def process_triple() -> str:
    """The process's, not the machine's: an x64 Python also runs on Arm, under Windows and macOS."""
    with LOCK:
        import llvmlite.binding as llvm
    return str(llvm.get_process_triple())


# There a start from stored plans needs no LLVM, so the modules that it imports do not import it at their top.
IS_X86_LINUX = sys.platform == "linux" and os.uname().machine == "x86_64"
ARCHITECTURE = "x86_64" if IS_X86_LINUX else process_triple().partition("-")[0]
IS_X86 = ARCHITECTURE.startswith("x86_64")
IS_ARM = ARCHITECTURE in ("aarch64", "arm64")
CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Isa:
    """What code generation needs to know about one instruction set."""

    name: str
    flag: ImplDescType
    level: int  # the higher one wins a tie
    vector_bytes: int
    registers: int  # vector registers
    has_fma: bool = False
    has_f16c: bool = False  # converts between float16 and float32 in one instruction
    has_vnni: bool = False
    has_dotprod: bool = False  # Arm's `sdot` and `udot`
    has_mmla: bool = False  # Arm's `smmla` and `usmmla`, where they are faster than those
    has_bfloat16_dot: bool = False  # one that is faster than FMA
    multiplies_by_lane: bool = False  # an FMA takes its multiplier from one lane of a register
    requires: frozenset[str] = frozenset()  # LLVM's names for the features that the CPU must have
    triple: str | None = None  # None is this process's
    llvm_cpu: str = ""  # "" is the architecture's baseline
    llvm_features: str = ""

    def lanes(self, dtype: Any) -> int:
        """How many elements of this type fill one vector."""
        return self.vector_bytes // np.dtype(dtype).itemsize

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        # Spelled out, because a set prints in another order in each process and a cache key must not.
        facts = vars(self) | {"flag": int(self.flag), "requires": sorted(self.requires)}
        return f"Isa({', '.join(f'{name}={value!r}' for name, value in facts.items())})"


_SSE42 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2"})
_AVX = _SSE42 | {"avx"}
_AVX2 = _AVX | {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# The x86-64-v* levels bring a scheduling model, and also these scalar extensions. Kernels gain nothing
# from them and a hypervisor may hide them, so they are switched off rather than required.
_NO_SCALAR_EXTENSIONS = "-bmi,-bmi2,-crc32,-cx16,-lzcnt,-movbe,-popcnt,-sahf,-xsave"


def _x86(
    name: str, level: int, vector_bytes: int, registers: int, requires: frozenset[str], llvm_cpu: str
) -> Isa:
    features = [f"+{feature}" for feature in sorted(requires)]
    if vector_bytes == 64:
        features.append("-prefer-256-bit")
    return Isa(
        name=name,
        flag=ImplDescType[name],
        level=level,
        vector_bytes=vector_bytes,
        registers=registers,
        has_fma="fma" in requires,
        has_f16c="f16c" in requires,
        requires=requires,
        triple=None if IS_X86 else "x86_64-unknown-linux-gnu",
        llvm_cpu=llvm_cpu,
        llvm_features=",".join([*features, _NO_SCALAR_EXTENSIONS]),
    )


# Best first.
ISAS: dict[str, Isa] = {
    isa.name: isa
    for isa in (
        _x86("avx512", 4, 64, 32, _AVX512, "x86-64-v4"),
        _x86("avx2", 3, 32, 16, _AVX2, "x86-64-v3"),
        # Not x86-64-v2, whose tuning splits every unaligned 32-byte load in two.
        _x86("avx", 2, 32, 16, _AVX, "x86-64"),
        _x86("sse42", 1, 16, 16, _SSE42, "x86-64-v2"),
        Isa(
            name="asimd",
            flag=ImplDescType.asimd,
            level=1,
            vector_bytes=16,
            registers=32,
            has_fma=True,
            has_f16c=True,
            multiplies_by_lane=True,
            requires=frozenset({"neon"}),
            triple=None if IS_ARM else "aarch64-unknown-linux-gnu",
            llvm_cpu="generic",
            llvm_features="+neon",
        ),
        Isa(name="uni", flag=ImplDescType.any, level=0, vector_bytes=16, registers=16),
    )
}

# What an instruction set may gain: the field that says so, its feature, and others that the CPU must have.
# `vdpbf16ps` has a quarter of the rate on Intel that it has on AMD, and only AMD has SSE4a.
# Apple's `smmla` does no more in a cycle than its `sdot`, and Apple has no SVE.
EXTENSIONS = {
    "avx512": (("has_vnni", "avx512vnni"), ("has_bfloat16_dot", "avx512bf16", "sse4a")),
    "avx2": (("has_vnni", "avxvnni"),),
    "asimd": (("has_dotprod", "dotprod"), ("has_mmla", "i8mm", "sve")),
}


def extended(isa: Isa, features: Set[str]) -> Isa:
    """`isa` with the dot products that these features bring. It keeps its name and its families."""
    for field, feature, *others in EXTENSIONS.get(isa.name, ()):
        if {feature, *others} <= features:
            gains: dict[str, Any] = {field: True, "llvm_features": f"{isa.llvm_features},+{feature}"}
            isa = replace(isa, requires=isa.requires | {feature}, **gains)
    return isa
