"""Tells this CPU from any other for which code or a choice of kernel could differ."""

import hashlib
from functools import cache
from typing import Any

from ..machine import cpuid, topology
from ..machine.cpu import detect_cpu
from ..machine.isa import IS_X86_LINUX, ISAS
from . import compiler
from .keys import ENVIRONMENT


@cache
def cpu_identity() -> Any:
    """A value with a complete `repr`. Where objects load without LLVM, this does not import it either."""
    if not IS_X86_LINUX:
        cpu = detect_cpu()
        return cpu.hw_id, sorted(cpu.features), cpu.l1_bytes, cpu.l2_bytes, cpu.l3_bytes
    name = f"cpuid_x86_64_linux_{hashlib.sha256((cpuid.SOURCE + ENVIRONMENT).encode()).hexdigest()[:32]}"
    text = cpuid.SOURCE.replace("@cpuid", f"@{name}")
    code = compiler.load_stored(name) or compiler.build(text, ISAS["uni"], name, is_kept=True)
    ask = cpuid.function_at(code.address)
    return cpuid.hardware_id(ask), cpuid.feature_words(ask), topology.cache_sizes() or cpuid.cache_sizes(ask)
