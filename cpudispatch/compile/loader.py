"""Loads objects without LLVM, on x86-64 Linux. LLVM would be a quarter of a small model's start, and 57 MiB.

An object that stands alone is only code and constants, and the addresses of those within them.
"""

import ctypes
import mmap
import struct
import weakref
from functools import cache
from typing import Any

from ..machine.isa import IS_X86_LINUX
from . import elf

_ABSOLUTE_64 = 1  # the one kind of relocation that the large code model needs
_FAILED = ctypes.c_void_p(-1).value


class Pages:
    """Executable memory that holds one object. It is given back with this, but not while Python ends."""

    def __init__(self, size: int) -> None:
        system, writable = _system(), mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = system.mmap(None, size, writable, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if self.address == _FAILED:
            raise MemoryError("the system has no memory for generated code")
        weakref.finalize(self, system.munmap, self.address, size).atexit = False

    def seal(self, content: bytes) -> None:
        ctypes.memmove(self.address, content, len(content))
        if _system().mprotect(self.address, len(content), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "the system does not let this process run generated code")


def load(code: bytes, name: str) -> tuple[int, Pages] | None:
    """The address of the function `name`, and what keeps it there. None if it takes LLVM to load this."""
    if not IS_X86_LINUX:
        return None
    sections = elf.sections(code)
    symbols, image, starts = elf.symbols(sections), bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & elf.ALLOCATED:
            if section.flags & elf.WRITTEN or section.alignment > mmap.PAGESIZE:
                return None
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += section.content
    changes = [
        (starts[section.target] + item.offset, item, symbols[item.symbol])
        for section in sections
        if section.kind == elf.RELOCATIONS and section.target in starts
        for item in elf.relocations(section)
    ]
    if any(item.kind != _ABSOLUTE_64 or symbol.section not in starts for _, item, symbol in changes):
        return None
    pages = Pages(len(image))

    def address_of(symbol: elf.Symbol) -> int:
        return pages.address + starts[symbol.section] + symbol.offset

    for place, item, symbol in changes:
        struct.pack_into("<Q", image, place, address_of(symbol) + item.addend)
    pages.seal(bytes(image))
    return address_of(next(symbol for symbol in symbols if symbol.name == name)), pages


@cache
def _system() -> Any:
    system, address, size, number = (
        ctypes.CDLL(None, use_errno=True),
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
    )
    system.mmap.argtypes, system.mmap.restype = (
        (address, size, number, number, number, ctypes.c_long),
        address,
    )
    system.mprotect.argtypes, system.munmap.argtypes = (address, size, number), (address, size)
    return system
