"""Object files that stand alone. We load them without a linker, so they may need no symbol on any system."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from . import elf

_MACH_O, _SYMBOL_TABLE, _UNDEFINED = b"\xcf\xfa\xed\xfe", 2, 1


class Dialect(NamedTuple):
    """How code for a triple is emitted."""

    triple: str
    features: str = ""
    appendix: str = ""  # IR for every module


def dialect_for(triple: str) -> Dialect:
    """Windows grows a stack one page at a time, for which LLVM has a large frame call `__chkstk`.

    These neighbours of its triples have the same calling convention, and touch the pages themselves.
    """
    architecture = triple.partition("-")[0]
    if "-windows" not in triple:
        return Dialect(triple)
    if architecture == "x86_64":
        return Dialect("x86_64-pc-windows-coreclr-elf")
    probes = '\n!llvm.module.flags = !{!9999999}\n!9999999 = !{i32 4, !"probe-stack", !"inline-asm"}\n'
    return Dialect(f"{architecture}-unknown-none-elf", "+reserve-x18", probes)


def imports(code: bytes) -> list[str]:
    """The functions that an object calls but does not define, such as LLVM's stand-ins for instructions."""
    if code.startswith(_MACH_O):
        return [name.partition(b"\0")[0].decode() for name in _mach_o_imports(code)]
    return [symbol.name for symbol in elf.symbols(elf.sections(code)) if symbol.name and not symbol.section]


def _mach_o_imports(code: bytes) -> Iterator[bytes]:
    at = 32  # the first load command
    while struct.unpack_from("<I", code, at)[0] != _SYMBOL_TABLE:
        at += struct.unpack_from("<4xI", code, at)[0]
    table, count, names = struct.unpack_from("<8x3I", code, at)
    for start, kind in struct.iter_unpack("<IB11x", code[table : table + 16 * count]):
        if kind == _UNDEFINED:
            yield code[names + start + 1 :]  # without the underscore that Mach-O adds
