"""The x86 CPUID instruction: which processor this is, and the sizes of its caches.

The instruction is asked directly because /proc/cpuinfo describes the host, not an emulated CPU.
"""

import ctypes
import struct
from collections.abc import Callable

# (leaf, subleaf) -> (eax, ebx, ecx, edx)
Cpuid = Callable[[int, int], tuple[int, ...]]

SOURCE = """
define void @cpuid(i32 %leaf, i32 %subleaf, ptr %out) nounwind {
  %registers = call {i32, i32, i32, i32} asm "cpuid", "={ax},={bx},={cx},={dx},0,2"(i32 %leaf, i32 %subleaf)
  store {i32, i32, i32, i32} %registers, ptr %out
  ret void
}
"""
_INSTRUCTION_CACHE = 2


def read_processor() -> tuple[str, dict[int, int]]:
    """Return this processor's hardware id, and the bytes in its data cache of each level."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
    context = llvm.create_context()
    with llvm.create_mcjit_compiler(llvm.parse_assembly(SOURCE, context), machine) as engine:
        engine.finalize_object()
        cpuid = function_at(engine.get_function_address("cpuid"))
        return hardware_id(cpuid), cache_sizes(cpuid)


def function_at(address: int) -> Cpuid:
    """For the code of `SOURCE`."""
    function = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)(address)

    def cpuid(leaf: int, subleaf: int) -> tuple[int, ...]:
        registers = (ctypes.c_uint32 * 4)()
        function(leaf, subleaf, registers)
        return tuple(registers)

    return cpuid


def feature_words(cpuid: Cpuid) -> list[tuple[int, ...]]:
    """The registers with feature bits. Leaf 13 shows which vector registers the system has turned on."""
    later = [cpuid(*at) for at in ((7, 0), (7, 1), (13, 0)) if at[0] <= cpuid(0, 0)[0]]
    return [cpuid(1, 0)[2:], cpuid(0x8000_0001, 0)[2:], *later]


def hardware_id(cpuid: Cpuid) -> str:
    """Vendor, family and model, as in "AuthenticAMD-25-1". A virtual machine may blank the brand."""
    _, ebx, ecx, edx = cpuid(0, 0)
    vendor = "".join(filter(str.isalnum, struct.pack("<3I", ebx, edx, ecx).decode("ascii", "ignore")))
    signature = cpuid(1, 0)[0]
    family, model = signature >> 8 & 0xF, signature >> 4 & 0xF
    if family >= 6:
        model |= signature >> 12 & 0xF0
    if family == 0xF:
        family += signature >> 20 & 0xFF
    return f"{vendor}-{family}-{model}"


def cache_sizes(cpuid: Cpuid) -> dict[int, int]:
    """Bytes by level, from Intel's cache leaf or else AMD's, which has the same layout."""
    sizes: dict[int, int] = {}
    for first_leaf, leaf in ((0, 4), (0x8000_0000, 0x8000_001D)):
        if sizes or cpuid(first_leaf, 0)[0] < leaf:
            continue
        for index in range(8):
            eax, ebx, sets, _ = cpuid(leaf, index)
            kind, level = eax & 0x1F, eax >> 5 & 0x7
            if not kind:
                break
            if kind != _INSTRUCTION_CACHE:
                ways, partitions, line = ebx >> 22, ebx >> 12 & 0x3FF, ebx & 0xFFF
                sizes[level] = (ways + 1) * (partitions + 1) * (line + 1) * (sets + 1)
    return sizes
