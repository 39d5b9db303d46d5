"""Pushing weights out of the caches, as the other layers of a network do between two uses of them."""

import ctypes
from dataclasses import replace
from functools import cache

import numpy as np
from llvmlite import ir

from ..compile.compiler import Generator
from ..compile.vector import Builder
from ..machine.cpu import detect_cpu, host_features
from ..machine.isa import CACHE_LINE, IS_X86, ISAS

_FLUSH = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


@Generator
def _flush(k: Builder, intrinsic: str) -> None:
    start, size = k.arguments(pointers=1, integers=1)
    with k.loop(size, step=CACHE_LINE) as offset:
        k.intrinsic(intrinsic, ir.VoidType(), start + offset)
    k.intrinsic("llvm.x86.sse2.mfence", ir.VoidType())


def evict(array: np.ndarray) -> None:
    """Take a dense array out of every cache. On x86 the activations and the code stay where they are."""
    if not IS_X86:
        _ballast().max()
        return
    # On Intel's CPUs each plain CLFLUSH waits for the one before.
    if "clflushopt" in host_features():
        code = _flush(replace(ISAS["uni"], llvm_features="+clflushopt"), np.float32, "llvm.x86.clflushopt")
    else:
        code = _flush(ISAS["uni"], np.float32, "llvm.x86.sse2.clflush")
    _FLUSH(code.address)(array.ctypes.data, array.nbytes)


@cache
def _ballast() -> np.ndarray:
    """Reading this displaces whatever the last-level cache held."""
    return np.ones(2 * detect_cpu().l3_bytes, np.uint8)
